//! Finds what differs, in rows and in all else.

use std::collections::BTreeMap;

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    Channel, Difference, DifferenceKind, Error as ReplicationError, SnapshotBoundary,
};

use super::schema::{self, Findings};
use super::{AUDIT_TRIES, Fallible, TableVerifier, Tables};
use crate::apply::state::Role;
use crate::catalog::Table;
use crate::client::{Connection, literal};
use crate::dialogue::Question;
use crate::digest::Total;
use crate::resync::backup::table::{ask, ask_for_boundary, with_timeout};
use crate::{Error, reading};

fn difference((id, table): (ObjectId, &Table), kind: DifferenceKind, detail: String) -> Difference {
    Difference {
        id,
        name: table.object_name().to_string(),
        kind,
        detail,
    }
}

impl TableVerifier {
    /// Leaves `connection` in a transaction that sees just what the totals are of.
    fn primarys_totals(
        &self,
        connection: &mut Connection,
        tables: &Tables<'_>,
    ) -> Fallible<Channel> {
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = '1s'; {} SELECT 1",
            reading::lock(tables.iter().map(|(_, table)| *table))
        );
        let mut channel = ask(
            &self.applier,
            &Question::Totals(tables.iter().map(|(id, _)| *id).collect()),
        )?;
        with_timeout(|| {
            let mut refusal = None;
            let request = || {
                ask_for_boundary(&mut channel)?
                    .map_err(|reason| ReplicationError::Busy(refusal.insert(reason).clone()))
            };
            let look = || {
                if tables.iter().any(|(id, table)| {
                    self.applier.states().diverts(*id) || !self.setup.is_current(*id, table)
                }) {
                    Err(ReplicationError::Busy("a table is no longer active".into()))
                } else {
                    Ok(connection.run(&begin).map(drop)?)
                }
            };
            let met = SnapshotBoundary::meet(&self.applier, &self.replica, request, look);
            refusal.map_or(met.map(Ok), |reason| Ok(Err(reason)))
        })?;
        Ok(channel)
    }

    fn compare_rows(
        &self,
        connection: &mut Connection,
        tables: &Tables<'_>,
    ) -> Fallible<Vec<Difference>> {
        reading::prepare(connection)?;
        let mut recorded = None;
        let channel = if !self.applier.capture().journals_changes() {
            let query = format!(
                "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT totals FROM information_schema.twinlog_groups WHERE name = {}",
                self.setup.group_literal()
            );
            recorded = connection.json::<Option<BTreeMap<ObjectId, Total>>>(&query)?;
            None
        } else {
            Some(self.primarys_totals(connection, tables)?)
        };
        let mut ours = Vec::new();
        for (_, table) in tables {
            ours.push(
                match connection.attempt(|connection| Total::read(connection, table)) {
                    Err(error) if error.is_rejection() => Err(error),
                    total => Ok(total?),
                },
            );
        }
        let bytes = self
            .look_up(connection, tables)?
            .iter()
            .flatten()
            .map(|(_, bytes)| bytes)
            .sum();
        connection.run("ROLLBACK")?;
        let theirs: Vec<Option<Total>> = match channel {
            Some(mut channel) => {
                let totals: Vec<Total> = channel.receive()?;
                // With no lock or snapshot held, it can keep to the rate.
                channel.pace(bytes).and_then(|()| channel.pace(0))?;
                totals.into_iter().map(Some).collect()
            }
            None => tables
                .iter()
                .map(|(id, _)| recorded.as_ref()?.get(id).copied())
                .collect(),
        };
        if theirs.len() != tables.len() {
            return Err(Channel::unexpected());
        }
        let judge = |((&table, ours), theirs): ((_, Result<Total, Error>), Option<Total>)| {
            let detail = match (ours, theirs?) {
                (Ok(ours), theirs) if ours == theirs => return None,
                (Ok(Total::UNPOPULATED), _) => "it is populated only on the primary".into(),
                (Ok(_), Total::UNPOPULATED) => "it is populated only on the backup".into(),
                (Ok(ours), theirs) if ours.rows == theirs.rows => "its rows differ".into(),
                (Ok(ours), theirs) => format!(
                    "it has {} rows on the primary, and {} on the backup",
                    theirs.rows, ours.rows
                ),
                (Err(error), _) => format!("it cannot be read on the backup ({error})"),
            };
            Some(difference(table, DifferenceKind::Rows, detail))
        };
        Ok(tables
            .iter()
            .zip(ours)
            .zip(theirs)
            .filter_map(judge)
            .collect())
    }

    /// For each table that is there, a count of the changes to it and its size.
    pub(crate) fn look_up(
        &self,
        connection: &mut Connection,
        tables: &Tables<'_>,
    ) -> Result<Vec<Option<(u64, u64)>>, Error> {
        let names = tables
            .iter()
            .map(|(_, table)| literal(&table.sql_name))
            .collect::<Vec<_>>()
            .join(", ");
        connection.json(&format!(
            "SELECT coalesce(json_agg(CASE WHEN c.oid IS NOT NULL THEN json_build_array( \
                 relfilenode::bigint + pg_stat_get_tuples_inserted(c.oid) + pg_stat_get_tuples_updated(c.oid) + pg_stat_get_tuples_deleted(c.oid), \
                 greatest(relpages, 1)::bigint * current_setting('block_size')::int) END ORDER BY place), '[]') \
             FROM unnest(ARRAY[{names}]::text[]) WITH ORDINALITY AS t (name, place) LEFT JOIN pg_class AS c ON c.oid = to_regclass(name)"
        ))
    }

    pub(crate) fn compare_tables(&self, ids: &[ObjectId]) -> Fallible<Vec<Difference>> {
        let view = self.setup.view.lock().clone();
        let mut connection = self.setup.connect_as(Role::Beside)?;
        let tables: Vec<_> = ids
            .iter()
            .filter_map(|&id| Some((id, view.catalog.tables.get(&id)?)))
            .collect();
        let mut found = Vec::new();
        let mut present = Vec::new();
        for (&table, is_there) in tables.iter().zip(self.look_up(&mut connection, &tables)?) {
            match is_there {
                None => found.push(difference(
                    table,
                    DifferenceKind::Existence,
                    "it is missing on the backup".into(),
                )),
                Some(_) if self.setup.settings.procedures.contains_key(&table.1.name) => {}
                Some(_) => present.push(table),
            }
        }
        if !present.is_empty() {
            let compared = self.compare_rows(&mut connection, &present);
            drop(connection);
            found.extend(self.unless_migrated(&present, compared)?);
        }
        let is_altered = |&(id, table): &(_, &Table)| {
            found.iter().any(|found| found.id == id) && !self.setup.is_current(id, table)
        };
        if tables.iter().any(is_altered) {
            return Err(ReplicationError::Busy("a table has been altered".into()));
        }
        Ok(found)
    }

    /// `None` if it keeps changing.
    pub(crate) fn compare_schema(&self, tries: u32) -> Fallible<Option<Findings>> {
        let question = Question::Definitions {
            with_schema: self.setup.audits_schema(),
        };
        let connection = &mut self.setup.connect_as(Role::Beside)?;
        Ok(schema::compare(&self.setup, connection, tries, || {
            ask(&self.applier, &question)
        })?)
    }

    pub(crate) fn audit_schema(&self) -> Fallible<Findings> {
        let reason = "it keeps changing, or a migration keeps it locked";
        Ok((self.compare_schema(AUDIT_TRIES)?).ok_or_else(|| Error::Failed(reason.into()))?)
    }
}

//! Compares tables by their totals. The backup applies just the commits that the primary's snapshot sees,
//! takes its own snapshot, and then goes on applying while both sides read.

use std::collections::BTreeMap;

use serde::Deserialize;
use twinlog_journal::ObjectId;
use twinlog_replicator::{
    CaptureMode, Channel, Difference, DifferenceKind, Error as ReplicationError, SnapshotBoundary,
};

use super::{TableVerifier, Tables};
use crate::apply::state::SessionKind;
use crate::catalog::Table;
use crate::client::{Connection, bind, text_array};
use crate::dialogue::{Question, ToBackup};
use crate::digest::Total;
use crate::resync::backup::tables::{ask, ask_for_boundary, retry_snapshot};
use crate::{Result, StoreResult, reading};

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
    ) -> StoreResult<Channel> {
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = '1s'; {} SELECT 1",
            reading::lock(tables.iter().map(|(_, table)| *table))
        );
        let ids = tables.iter().map(|(id, _)| *id).collect();
        let mut channel = ask(&self.applier, Question::Totals(ids))?;
        retry_snapshot(|| {
            let mut refusal = None;
            let request = || {
                ask_for_boundary(&mut channel)?
                    .map_err(|reason| ReplicationError::Busy(refusal.insert(reason).clone()))
            };
            let look = || {
                let states = self.applier.states();
                for &(id, table) in tables {
                    if states.diverts(id) || !self.backup.is_current(id, table) {
                        return Err(ReplicationError::Busy("a table is no longer active".into()));
                    }
                }
                Ok(connection.run(&begin)?)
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
    ) -> StoreResult<Vec<Difference>> {
        reading::prepare(connection, None)?;
        let mut recorded = BTreeMap::<ObjectId, Total>::new();
        let mut channel = None;
        match self.applier.capture() {
            CaptureMode::Journal => channel = Some(self.primarys_totals(connection, tables)?),
            CaptureMode::Snapshot { .. } => {
                let query = format!(
                    "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT totals FROM information_schema.twinlog_groups WHERE name = {}",
                    self.backup.group_literal()
                );
                recorded = connection.json::<Option<_>>(&query)?.unwrap_or_default();
            }
        }
        let mut ours = Vec::new();
        for (_, table) in tables {
            match connection.attempt(|connection| Total::read(connection, table)) {
                Err(error) if !error.is_rejection() => return Err(error.into()),
                total => ours.push(total),
            }
        }
        let activity = read_activity(connection, tables)?;
        let bytes = activity.iter().flatten().map(|table| table.bytes).sum();
        connection.run("ROLLBACK")?;
        let theirs = match channel {
            None => recorded,
            Some(mut channel) => {
                let totals = match channel.receive()? {
                    ToBackup::Totals(totals) if totals.len() == tables.len() => totals,
                    _ => return Err(Channel::unexpected()),
                };
                // With no lock or snapshot held, it can keep to the rate.
                channel.pace(bytes).and_then(|()| channel.pace(0))?;
                tables.iter().map(|(id, _)| *id).zip(totals).collect()
            }
        };
        let mut found = Vec::new();
        for (&table, ours) in tables.iter().zip(ours) {
            if let Some(detail) = theirs.get(&table.0).and_then(|&theirs| judge(ours, theirs)) {
                found.push(difference(table, DifferenceKind::Rows, detail));
            }
        }
        Ok(found)
    }

    pub(super) fn compare_tables(&self, ids: &[ObjectId]) -> StoreResult<Vec<Difference>> {
        let view = self.backup.view();
        let mut connection = self.backup.connect_as(SessionKind::Audit)?;
        let tables: Vec<_> = ids
            .iter()
            .filter_map(|&id| view.catalog.entry(id))
            .collect();
        let mut found = Vec::new();
        let mut present = Vec::new();
        for (&table, is_there) in tables.iter().zip(read_activity(&mut connection, &tables)?) {
            match is_there {
                None => {
                    let detail = "it is missing on the backup".into();
                    found.push(difference(table, DifferenceKind::Existence, detail));
                }
                Some(_) if self.backup.has_procedures(table.1) => {}
                Some(_) => present.push(table),
            }
        }
        if !present.is_empty() {
            let compared = self.compare_rows(&mut connection, &present);
            drop(connection);
            found.extend(self.unless_migrated(&present, compared)?);
        }
        let is_altered = |&(id, table): &(_, &Table)| {
            found.iter().any(|found| found.id == id) && !self.backup.is_current(id, table)
        };
        if tables.iter().any(is_altered) {
            return Err(ReplicationError::Busy("a table has been altered".into()));
        }
        Ok(found)
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
pub(crate) struct Activity {
    pub(crate) version: u64,
    pub(crate) bytes: u64,
}

/// For each table, or `None` if it is missing.
pub(super) fn read_activity(
    connection: &mut Connection,
    tables: &Tables<'_>,
) -> Result<Vec<Option<Activity>>> {
    let names = text_array(tables.iter().map(|(_, table)| &table.sql_name));
    connection.list(&bind(include_str!("../sql/activity.sql"), &[&names]))
}

/// How a table's rows differ, if they do.
fn judge(ours: Result<Total>, theirs: Total) -> Option<String> {
    Some(match (ours, theirs) {
        (Ok(ours), theirs) if ours == theirs => return None,
        (Ok(Total::UNPOPULATED), _) => "it is populated only on the primary".into(),
        (Ok(_), Total::UNPOPULATED) => "it is populated only on the backup".into(),
        (Ok(ours), theirs) if ours.rows == theirs.rows => "its rows differ".into(),
        (Ok(ours), theirs) => format!(
            "it has {} rows on the primary, and {} on the backup",
            theirs.rows, ours.rows
        ),
        (Err(error), _) => format!("it cannot be read on the backup ({error})"),
    })
}

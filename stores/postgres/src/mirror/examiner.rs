//! A database, as the auditor uses it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_auditor::{Batch, Difference, Examiner, Kind, Subject};
use twinlog_journal::{ObjectId, Sequence, StoreKind};
use twinlog_replicator::{
    AfterCheckpoint, Brake, Channel, Claim, Cut, Error as ReplicationError, FlagCause, Lane,
    Pattern,
};
use twinlog_replicator::{Skip, WHOLE_STORE, first_few};

use super::difference::Compared;
use super::fetch::estimate_rows;
use super::schema_audit::{self, Findings};
use super::setup::{Role, Setup, View};
use crate::catalog::Table;
use crate::client::{Connection, literal};
use crate::copy::Question;
use crate::digest::{Total, count_rows};
use crate::error::code;
use crate::{Error, reading};

type Fallible<T> = Result<T, ReplicationError>;
type Tables<'a> = [(ObjectId, &'a Table)];

const SNAPSHOT_TRIES: u32 = 10;
/// For a schema that is being migrated: in an audit, and where the primary will call for another comparison.
const AUDIT_TRIES: u32 = 20;
const VERIFICATION_TRIES: u32 = 3;
const BETWEEN_TRIES: Duration = Duration::from_millis(300);

pub struct TableExaminer {
    lane: Lane,
    setup: Arc<Setup>,
    /// The differences for which the schema was last replaced.
    replaced_for: Mutex<String>,
}

fn difference((id, table): (ObjectId, &Table), kind: Kind, detail: String) -> Difference {
    Difference {
        id,
        name: table.object_name().to_string(),
        kind,
        detail,
    }
}

/// The primary's answer to one try for a snapshot.
fn ask_for_cut(channel: &mut Channel) -> Fallible<Result<Cut, String>> {
    channel.send(&())?;
    channel.receive()
}

/// The inner error of `attempt` is the primary's reason for having no snapshot.
fn with_patience<T>(mut attempt: impl FnMut() -> Fallible<Result<T, String>>) -> Fallible<T> {
    for _ in 1..SNAPSHOT_TRIES {
        match attempt()? {
            Ok(done) => return Ok(done),
            Err(_) => std::thread::sleep(BETWEEN_TRIES),
        }
    }
    Ok(attempt()?.map_err(Error::Failed)?)
}

impl TableExaminer {
    pub(super) fn new(lane: Lane, setup: Arc<Setup>) -> Self {
        Self {
            replaced_for: Mutex::default(),
            lane,
            setup,
        }
    }

    /// Returns once this backup is about where the primary is, so that its snapshot is not kept long.
    fn ask(&self, question: &Question) -> Fallible<Channel> {
        let mut channel = self.lane.compare()?;
        channel.send(question)?;
        self.lane
            .after(channel.receive::<Sequence>()?, |_| Ok(()))?;
        channel.send(&())?;
        channel.receive::<()>().map(|()| channel)
    }

    /// Whether the table is still a member, and as it was.
    fn is_current(&self, id: ObjectId, table: &Table) -> bool {
        let view = self.setup.view.lock();
        view.members.contains(&id)
            && view
                .catalog
                .tables
                .get(&id)
                .is_some_and(|now| now.is_like(table))
    }

    /// A failure is no finding if DDL explains it, though this backup may have yet to replay that.
    fn unless_migrated<T>(&self, tables: &Tables<'_>, outcome: Fallible<T>) -> Fallible<T> {
        match outcome {
            Err(error)
                if !self.lane.takes_snapshots()
                    && self.lane.require_flowing().is_ok()
                    && !matches!(
                        error,
                        ReplicationError::Busy(_) | ReplicationError::Braked(_)
                    ) =>
            {
                self.lane.catch_up()?;
                let is_migrated = tables
                    .iter()
                    .any(|&(id, table)| !self.is_current(id, table));
                Err(if is_migrated {
                    ReplicationError::Busy("a table has been altered".into())
                } else {
                    error
                })
            }
            outcome => outcome,
        }
    }

    fn schema_subject(&self) -> Option<(Subject, String)> {
        let subject = Subject {
            id: WHOLE_STORE,
            version: 0,
            bytes: 0,
            is_suspect: false,
        };
        (!self.lane.takes_snapshots()).then(|| (subject, "the schema".into()))
    }

    /// `None` if it keeps changing.
    fn compare_schema(&self, tries: u32) -> Fallible<Option<Findings>> {
        let question = Question::Definitions {
            with_schema: self.setup.audits_schema(),
        };
        let connection = &mut self.setup.connect_as(Role::Beside)?;
        Ok(schema_audit::compare(
            &self.setup,
            connection,
            tries,
            || self.ask(&question),
        )?)
    }

    fn audit_schema(&self) -> Fallible<Findings> {
        let reason = "it keeps changing, or a migration keeps it locked";
        Ok((self.compare_schema(AUDIT_TRIES)?).ok_or_else(|| Error::Failed(reason.into()))?)
    }

    /// Only a copy of the whole database mends a definition. It is claimed again after that.
    fn mend_schema(&self, claim: &Claim) -> Fallible<()> {
        self.ask(&Question::Restate)?;
        self.lane.catch_up()?;
        let Findings {
            of_schema,
            of_state,
        } = self.audit_schema()?;
        let [of_schema, of_state] = [of_schema, of_state].map(|all| {
            let words =
                |found: Difference| format!("{}: {}", found.name, found.detail.replace('\n', " "));
            first_few(all.into_iter().map(words))
        });
        let replaced_for = std::mem::replace(&mut *self.replaced_for.lock(), of_schema.clone());
        if of_schema.is_empty() && of_state.is_empty() {
            claim.copied(WHOLE_STORE, &Skip::Nothing);
        } else if of_schema.is_empty() {
            return Err(
                Error::Failed(format!("the backup's server does not take it: {of_state}")).into(),
            );
        } else if of_schema == replaced_for {
            return Err(Error::Failed(format!("a copy has left it different: {of_schema}")).into());
        } else {
            self.replace_schema(claim);
        }
        Ok(())
    }

    fn replace_schema(&self, claim: &Claim) {
        self.setup.trusts_schema.store(false, Ordering::Relaxed);
        self.lane.resync_all(claim.brake);
    }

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
        let mut channel = self.ask(&Question::Totals(
            tables.iter().map(|(id, _)| *id).collect(),
        ))?;
        with_patience(|| {
            let mut refusal = None;
            let ask = || {
                ask_for_cut(&mut channel)?
                    .map_err(|reason| ReplicationError::Busy(refusal.insert(reason).clone()))
            };
            let look = || match tables
                .iter()
                .any(|(id, table)| self.lane.roster().diverts(*id) || !self.is_current(*id, table))
            {
                true => Err(ReplicationError::Busy("a table is no longer active".into())),
                false => Ok(connection.run(&begin).map(drop)?),
            };
            let met = Cut::meet(&self.lane, ask, look);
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
        let channel = match self.lane.takes_snapshots() {
            // The primary has moved on, so the backup is compared with what the last snapshot left.
            true => {
                let query = format!(
                    "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT totals FROM information_schema.twinlog_groups WHERE name = {}",
                    self.setup.group_literal()
                );
                recorded = connection.json::<Option<BTreeMap<ObjectId, Total>>>(&query)?;
                None
            }
            false => Some(self.primarys_totals(connection, tables)?),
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
            Some(difference(table, Kind::Rows, detail))
        };
        Ok(tables
            .iter()
            .zip(ours)
            .zip(theirs)
            .filter_map(judge)
            .collect())
    }

    /// For each table that is there, a count of the changes to it and its size.
    fn look_up(
        &self,
        connection: &mut Connection,
        tables: &Tables<'_>,
    ) -> Result<Vec<Option<(u64, u64)>>, Error> {
        let names =
            Vec::from_iter(tables.iter().map(|(_, table)| literal(&table.sql_name))).join(", ");
        connection.json(&format!(
            "SELECT coalesce(json_agg(CASE WHEN c.oid IS NOT NULL THEN json_build_array( \
                 relfilenode::bigint + pg_stat_get_tuples_inserted(c.oid) + pg_stat_get_tuples_updated(c.oid) + pg_stat_get_tuples_deleted(c.oid), \
                 greatest(relpages, 1)::bigint * current_setting('block_size')::int) END ORDER BY place), '[]') \
             FROM unnest(ARRAY[{names}]::text[]) WITH ORDINALITY AS t (name, place) LEFT JOIN pg_class AS c ON c.oid = to_regclass(name)"
        ))
    }

    fn describe_each(
        &self,
        wanted: impl Fn(ObjectId, &Table) -> bool,
    ) -> Fallible<Vec<(Subject, String)>> {
        let view = self.lane.with(|_| Ok(self.setup.view.lock().clone()))?;
        let tables = view
            .members
            .iter()
            .filter_map(|&id| Some((id, view.catalog.tables.get(&id)?)));
        let tables = Vec::from_iter(tables.filter(|&(id, table)| wanted(id, table)));
        let found = self.look_up(&mut self.setup.connect_as(Role::Beside)?, &tables)?;
        let describe = |((id, table), found): ((_, &Table), Option<(u64, u64)>)| {
            let (version, bytes) = found.unwrap_or_default();
            (
                Subject {
                    id,
                    version,
                    bytes,
                    is_suspect: found.is_none(),
                },
                table.object_name().to_string(),
            )
        };
        Ok(tables.into_iter().zip(found).map(describe).collect())
    }

    fn compare_tables(&self, ids: &[ObjectId]) -> Fallible<Vec<Difference>> {
        let (view, mut connection) = (
            self.setup.view.lock().clone(),
            self.setup.connect_as(Role::Beside)?,
        );
        let tables = Vec::from_iter(
            ids.iter()
                .filter_map(|&id| Some((id, view.catalog.tables.get(&id)?))),
        );
        let (mut found, mut present) = (Vec::new(), Vec::new());
        for (&table, is_there) in tables.iter().zip(self.look_up(&mut connection, &tables)?) {
            match is_there {
                None => found.push(difference(
                    table,
                    Kind::Existence,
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
            found.iter().any(|found| found.id == id) && !self.is_current(id, table)
        };
        if tables.iter().any(is_altered) {
            return Err(ReplicationError::Busy("a table has been altered".into()));
        }
        Ok(found)
    }

    fn copy(
        &self,
        claim: &Claim,
        view: &View,
        (id, table): (ObjectId, &Table),
    ) -> Result<(), Error> {
        // A copy would put plain rows in place of whatever the procedures have made.
        if self.setup.settings.procedures.contains_key(&table.name)
            && claim.brake == Brake::On
            && claim.replay(id)?
        {
            return Ok(());
        }
        let mut connection = self.setup.connect_as(Role::Beside)?;
        let others = view
            .members
            .iter()
            .filter(|&&other| other != id)
            .filter_map(|other| view.catalog.tables.get(other));
        let others = estimate_rows(&mut connection, others)?;
        let mut channel = self.ask(&Question::Copy(id))?;
        let cut = with_patience(|| ask_for_cut(&mut channel))?;

        connection.run("BEGIN")?;
        let compared = Compared::read(&mut connection, table, &mut channel)?;
        claim.brake.check(
            StoreKind::Tables,
            others + compared.ours.rows,
            others + compared.theirs.rows,
        )?;
        compared.mend(&mut connection, &mut channel, &mut |bytes| {
            claim.count_bytes(bytes)
        })?;
        drop(channel);
        // Every commit that the copy has is then behind the recorded progress, and so in the queue.
        Ok(self.lane.after(cut.end, |turn| {
            turn.change(|turn| turn.checkpoint(AfterCheckpoint::MoreChanges))?;
            if claim.holds(id) && self.is_current(id, table) {
                claim.overwrite(id)?;
                connection.run("COMMIT")?;
                claim.copied(id, &cut.skip());
            }
            Ok(())
        })?)
    }
}

impl Examiner for TableExaminer {
    fn batch(&self) -> Batch {
        Batch {
            compared: 64,
            copied: 1,
            overlaps: false,
        }
    }

    fn subjects(&self, pattern: Option<&Pattern>) -> Fallible<Vec<Subject>> {
        let found = self.describe_each(|_, table| {
            pattern.is_none_or(|pattern| pattern.matches(&table.object_name()))
        })?;
        let schema = self.schema_subject().filter(|_| pattern.is_none());
        Ok(found
            .into_iter()
            .chain(schema)
            .map(|(subject, _)| subject)
            .collect())
    }

    fn describe(&self, ids: &[ObjectId]) -> Fallible<Vec<(Subject, String)>> {
        let mut found = self.describe_each(|id, _| ids.contains(&id))?;
        found.extend(self.schema_subject().filter(|_| ids.contains(&WHOLE_STORE)));
        found.sort_by_key(|(subject, _)| ids.iter().position(|&id| id == subject.id));
        Ok(found)
    }

    fn compare(&self, ids: &[ObjectId]) -> Fallible<Vec<Difference>> {
        let refreshes = || self.setup.refreshes.load(Ordering::SeqCst);
        let before = refreshes();
        let mut found = self.compare_tables(ids)?;
        // A refresh is no finding, though this backup may have yet to hear of it.
        let catalog = Arc::clone(&self.setup.view.lock().catalog);
        let is_of_view = |found: &Difference| {
            catalog
                .tables
                .get(&found.id)
                .is_some_and(|table| table.is_view)
        };
        if found.iter().any(is_of_view) && !self.lane.takes_snapshots() {
            self.lane.catch_up()?;
            let flags = self.lane.roster().flags();
            let is_refreshed = |id| {
                refreshes() != before
                    || flags
                        .get(&id)
                        .is_some_and(|flag| flag.cause == FlagCause::Rewrite)
            };
            found.retain(|found| !is_of_view(found) || !is_refreshed(found.id));
        }
        if ids.contains(&WHOLE_STORE) {
            found.extend(self.audit_schema()?.all());
        }
        Ok(found)
    }

    fn differs(&self, id: ObjectId) -> Fallible<bool> {
        if id != WHOLE_STORE {
            return Ok(!self.compare_tables(&[id])?.is_empty());
        }
        match self.compare_schema(VERIFICATION_TRIES) {
            Ok(found) => Ok(found.is_some_and(|found| !found.all().is_empty())),
            // Its repair meets the same failure, and reports that.
            Err(ReplicationError::Store(_)) => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Each table's copy has a brake of its own, which knows nothing of what the others delete.
    fn prepare_repair(&self, differences: &[Difference], brake: Brake) -> Fallible<()> {
        if differences.len() < 2 || brake == Brake::Off || self.lane.takes_snapshots() {
            return Ok(());
        }
        let (view, mut connection) = (
            self.setup.view.lock().clone(),
            self.setup.connect_as(Role::Beside)?,
        );
        let members = view
            .members
            .iter()
            .filter_map(|&id| Some((id, view.catalog.tables.get(&id)?)));
        let (repaired, others): (Vec<_>, Vec<_>) =
            members.partition(|(id, _)| differences.iter().any(|found| found.id == *id));
        let others = estimate_rows(&mut connection, others.into_iter().map(|(_, table)| table))?;
        let mut channel = self.ask(&Question::Counts(
            repaired.iter().map(|(id, _)| *id).collect(),
        ))?;
        let (mut before, mut after) = (others, others);
        for (_, table) in repaired {
            if let Some((ours, theirs)) =
                count_rows(&mut connection, table)?.zip(channel.receive::<Option<u64>>()?)
            {
                (before, after) = (before + ours, after + theirs);
            }
        }
        brake.check(StoreKind::Tables, before, after)
    }

    fn resync(&self, claim: &Claim) -> Fallible<()> {
        if self.lane.takes_snapshots() {
            // All tables stay as of one instant.
            self.lane.resync_all(claim.brake);
            return Ok(());
        }
        claim.ids().try_for_each(|id| {
            if id == WHOLE_STORE {
                return self.mend_schema(claim);
            }
            let view = self.lane.with(|_| Ok(self.setup.view.lock().clone()))?;
            let Some(table) = view
                .catalog
                .tables
                .get(&id)
                .filter(|_| view.members.contains(&id))
            else {
                // Its start entry is being applied, or it has just been dropped.
                return Err(ReplicationError::Busy("the table is not known yet".into()));
            };
            let copied = self.copy(claim, &view, (id, table));
            let is_changed = copied.as_ref().is_err_and(|error| {
                error.has_code(code::UNDEFINED_TABLE) || error.has_code(code::UNDEFINED_COLUMN)
            });
            match self.unless_migrated(&[(id, table)], copied.map_err(Into::into)) {
                Err(error @ ReplicationError::Store(_)) if is_changed => {
                    tracing::warn!(
                        "group {}: the backup's schema has been changed, and is replaced: {error}",
                        self.lane.group()
                    );
                    self.replace_schema(claim);
                    Ok(())
                }
                copied => copied,
            }
        })
    }
}

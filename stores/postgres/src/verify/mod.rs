//! Compares a backup's database with the primary's while both go on working, and repairs what differs.
//!
//! A backup that is right is never found to differ. Rows are compared under two snapshots that see the same
//! commits. Where a migration or a refresh could explain a difference, it is no finding, and is tried again.
//!
//! [`serve`] is the primary's half. All else runs on the backup.

mod definitions;
mod repair;
mod rows;
mod schema;
pub(crate) mod serve;

use std::collections::BTreeSet;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    BaseWriter, BatchSizes, Channel, CopyLease, CycleReplica, DEFINITIONS, DeleteGuard, Difference,
    DifferenceKind, Error as ReplicationError, FlagCause, Pattern, ReplicaAccess, StoreApplier,
    StoreKind, Subject, Verifier,
};

use self::rows::{Activity, read_activity};
use crate::apply::dependents::Basis;
use crate::apply::state::{BackupGroup, SessionKind, View};
use crate::bases::TableBases;
use crate::catalog::Table;
use crate::dialogue::{Question, ToBackup};
use crate::digest::count_rows;
use crate::resync::backup::tables::{ask, estimate_rows};
use crate::{Error, StoreResult};

type Tables<'a> = [(ObjectId, &'a Table)];

/// For a schema that is being migrated: in an audit, and where the primary will call for another comparison.
const AUDIT_TRIES: u32 = 20;
const VERIFICATION_TRIES: u32 = 3;
/// More copies at once than this gain nothing on one disk.
const MOST_COPIERS: usize = 8;

pub(crate) struct TableVerifier {
    applier: StoreApplier,
    replica: ReplicaAccess<CycleReplica>,
    backup: Arc<BackupGroup>,
}

impl TableVerifier {
    pub(crate) fn new(
        applier: StoreApplier,
        replica: ReplicaAccess<CycleReplica>,
        backup: Arc<BackupGroup>,
    ) -> Self {
        backup.applier.get_or_init(|| applier.clone());
        Self {
            applier,
            replica,
            backup,
        }
    }

    fn view_between_frames(&self) -> StoreResult<View> {
        let _hold = self.applier.hold()?;
        Ok(self.backup.view())
    }

    /// A failure is no finding if DDL explains it, though this backup may have yet to replay that.
    fn unless_migrated<T>(&self, tables: &Tables<'_>, outcome: StoreResult<T>) -> StoreResult<T> {
        match outcome {
            Err(error)
                if self.applier.capture().journals_changes()
                    && self.applier.require_flowing().is_ok()
                    && !matches!(
                        error,
                        ReplicationError::Busy(_) | ReplicationError::Guarded(_)
                    ) =>
            {
                self.applier.catch_up()?;
                let is_current = |&(id, table): &(_, &Table)| self.backup.is_current(id, table);
                if tables.iter().all(is_current) {
                    return Err(error);
                }
                Err(ReplicationError::Busy("a table has been altered".into()))
            }
            outcome => outcome,
        }
    }

    fn schema_subject(&self) -> Option<(Subject, String)> {
        let subject = Subject {
            id: DEFINITIONS,
            version: 0,
            bytes: 0,
            is_suspect: false,
        };
        (self.applier.capture().journals_changes()).then(|| (subject, "the schema".into()))
    }

    fn describe_each(
        &self,
        wanted: impl Fn(ObjectId, &Table) -> bool,
    ) -> StoreResult<Vec<(Subject, String)>> {
        let view = self.view_between_frames()?;
        let mut tables: Vec<_> = view.member_tables().collect();
        tables.retain(|&(id, table)| wanted(id, table));
        let found = read_activity(&mut self.backup.connect_as(SessionKind::Audit)?, &tables)?;
        let mut described = Vec::new();
        for ((id, table), found) in tables.into_iter().zip(found) {
            let Activity { version, bytes } = found.unwrap_or_default();
            let subject = Subject {
                id,
                version,
                bytes,
                is_suspect: found.is_none(),
            };
            described.push((subject, table.object_name().to_string()));
        }
        Ok(described)
    }
}

impl Verifier for TableVerifier {
    fn batch(&self) -> BatchSizes {
        BatchSizes {
            compared: 64,
            copied: 100,
            overlaps: false,
        }
    }

    fn base_writer(&self) -> Option<Box<dyn BaseWriter>> {
        Some(Box::new(TableBases::new(
            self.applier.clone(),
            self.replica.clone(),
            Arc::clone(&self.backup),
        )))
    }

    fn copiers(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        cores.clamp(2, MOST_COPIERS)
    }

    fn bytes_to_copy(&self, id: ObjectId) -> Option<u64> {
        if id == DEFINITIONS {
            return Some(0);
        }
        let view = self.backup.view.lock();
        view.member(id)
            .filter(|table| !table.is_outdated)
            .map(Table::bytes)
    }

    fn weight(&self, ids: &BTreeSet<ObjectId>) -> StoreResult<u64> {
        let view = self.backup.view();
        let tables = ids.iter().filter_map(|&id| view.member(id));
        Ok(estimate_rows(&mut self.backup.connect()?, tables)?)
    }

    fn kind_of_content(&self) -> DifferenceKind {
        DifferenceKind::Rows
    }

    fn subjects(&self, pattern: Option<&Pattern>) -> StoreResult<Vec<Subject>> {
        let mut found = self.describe_each(|_, table| {
            pattern.is_none_or(|pattern| pattern.matches(&table.object_name()))
        })?;
        if pattern.is_none() {
            found.extend(self.schema_subject());
        }
        Ok(found.into_iter().map(|(subject, _)| subject).collect())
    }

    fn describe(&self, ids: &[ObjectId]) -> StoreResult<Vec<(Subject, String)>> {
        let mut found = self.describe_each(|id, _| ids.contains(&id))?;
        if ids.contains(&DEFINITIONS) {
            found.extend(self.schema_subject());
        }
        found.sort_by_key(|(subject, _)| ids.iter().position(|&id| id == subject.id));
        Ok(found)
    }

    fn compare(&self, ids: &[ObjectId]) -> StoreResult<Vec<Difference>> {
        let before = self.backup.refreshes.lock().clone();
        let mut found = self.compare_tables(ids)?;
        // A refresh is no finding, though this backup may have yet to hear of it.
        let catalog = self.backup.view().catalog;
        let is_of_view = |found: &Difference| catalog.has_view(found.id);
        if found.iter().any(is_of_view) && self.applier.capture().journals_changes() {
            self.applier.catch_up()?;
            let flags = self.applier.states().flags();
            let is_refreshed = |id| {
                self.backup.refreshes.lock().get(&id) != before.get(&id)
                    || flags
                        .get(&id)
                        .is_some_and(|flag| flag.cause.calls_for_verification())
            };
            found.retain(|found| !is_of_view(found) || !is_refreshed(found.id));
        }
        if ids.contains(&DEFINITIONS) {
            let unsteady =
                || Error::Failed("it keeps changing, or a migration keeps it locked".into());
            let findings = self.compare_schema(AUDIT_TRIES)?.ok_or_else(unsteady)?;
            found.extend(findings.differences);
            if findings.has_chores && self.applier.states().repairs_unasked() {
                (self.backup).flag(DEFINITIONS, FlagCause::Unverified, "an audit has been run");
                self.applier.states().sync()?;
            }
        }
        Ok(found)
    }

    fn differs(&self, id: ObjectId) -> StoreResult<bool> {
        let catalog = self.backup.view().catalog;
        if catalog.tables.get(&id).is_some_and(Basis::any_bears) {
            self.backup.require_settled_definitions()?;
        }
        let differs = match catalog.tables.get(&id) {
            // A view is not compared. It is simply fetched.
            Some(view) if view.is_view => self.fetch_view(id, view).map(|()| false),
            _ if id != DEFINITIONS => return Ok(!self.compare_tables(&[id])?.is_empty()),
            _ => (self.compare_schema(VERIFICATION_TRIES).map_err(Into::into))
                .map(|found| found.is_some_and(|it| it.has_chores || !it.differences.is_empty())),
        };
        match differs {
            // Its repair meets the same failure, and reports that.
            Err(ReplicationError::Store(_) | ReplicationError::Unsuitable(_)) => Ok(true),
            differs => differs,
        }
    }

    /// Each table's copy has a delete guard of its own, which knows nothing of what the others delete.
    fn prepare_repair(&self, differences: &[Difference], guard: DeleteGuard) -> StoreResult<()> {
        if differences.len() < 2
            || guard == DeleteGuard::Off
            || !self.applier.capture().journals_changes()
        {
            return Ok(());
        }
        let view = self.backup.view();
        let mut connection = self.backup.connect_as(SessionKind::Audit)?;
        let members = view.member_tables();
        let (repaired, others): (Vec<_>, Vec<_>) =
            members.partition(|(id, _)| differences.iter().any(|found| found.id == *id));
        let others = estimate_rows(&mut connection, others.into_iter().map(|(_, table)| table))?;
        let ids = repaired.iter().map(|(id, _)| *id).collect();
        let mut channel = ask(&self.applier, Question::Counts(ids))?;
        let mut before = others;
        let mut after = others;
        for (_, table) in repaired {
            let ours = count_rows(&mut connection, table)?;
            let ToBackup::Count(theirs) = channel.receive()? else {
                return Err(Channel::unexpected());
            };
            if let Some((ours, theirs)) = ours.zip(theirs) {
                before += ours;
                after += theirs;
            }
        }
        guard.check(StoreKind::Tables, before, after)
    }

    fn resync(&self, lease: &CopyLease) -> StoreResult<()> {
        if !self.applier.capture().journals_changes() {
            // All tables stay as of one instant.
            self.applier.resync_store("a table differs", lease.guard);
            return Ok(());
        }
        if lease.holds(DEFINITIONS) {
            return Ok(self.repair_definitions(lease)?);
        }
        self.repair_tables(lease)
    }
}

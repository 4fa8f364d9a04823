//! A database, as the auditor uses it.

pub(crate) mod repair;
pub(crate) mod rows;
pub(crate) mod schema;
pub(crate) mod serve;

use std::sync::Arc;

use parking_lot::Mutex;
use twinlog_journal::ObjectId;
use twinlog_replicator::{
    BatchSizes, CopyLease, CycleReplica, DEFINITIONS, DeleteGuard, Difference, DifferenceKind,
    Error as ReplicationError, Pattern, ReplicaAccess, Skip, StoreApplier, StoreKind, Subject,
    Verifier,
};

use crate::apply::state::{Role, Setup, View};
use crate::catalog::Table;
use crate::dialogue::Question;
use crate::digest::count_rows;
use crate::error::code;
use crate::resync::backup::table::{ask, copy_table, estimate_rows, fetch_view};

pub(super) type Fallible<T> = Result<T, ReplicationError>;
pub(super) type Tables<'a> = [(ObjectId, &'a Table)];

/// For a schema that is being migrated: in an audit, and where the primary will call for another comparison.
pub(super) const AUDIT_TRIES: u32 = 20;
pub(super) const VERIFICATION_TRIES: u32 = 3;

pub(crate) struct TableVerifier {
    applier: StoreApplier,
    replica: ReplicaAccess<CycleReplica>,
    setup: Arc<Setup>,
    /// The differences for which the schema was last replaced.
    replaced_for: Mutex<String>,
}

impl TableVerifier {
    pub(crate) fn new(
        applier: StoreApplier,
        replica: ReplicaAccess<CycleReplica>,
        setup: Arc<Setup>,
    ) -> Self {
        Self {
            replaced_for: Mutex::default(),
            applier,
            replica,
            setup,
        }
    }

    fn view_between_frames(&self) -> Fallible<View> {
        let _hold = self.applier.hold()?;
        Ok(self.setup.view.lock().clone())
    }

    /// A failure is no finding if DDL explains it, though this backup may have yet to replay that.
    fn unless_migrated<T>(&self, tables: &Tables<'_>, outcome: Fallible<T>) -> Fallible<T> {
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
                let is_migrated = tables
                    .iter()
                    .any(|&(id, table)| !self.setup.is_current(id, table));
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
    ) -> Fallible<Vec<(Subject, String)>> {
        let view = self.view_between_frames()?;
        let tables = view
            .members
            .iter()
            .filter_map(|&id| Some((id, view.catalog.tables.get(&id)?)));
        let tables: Vec<_> = tables.filter(|&(id, table)| wanted(id, table)).collect();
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
}

impl Verifier for TableVerifier {
    fn batch(&self) -> BatchSizes {
        BatchSizes {
            compared: 64,
            copied: 1,
            overlaps: false,
        }
    }

    fn kind_of_content(&self) -> DifferenceKind {
        DifferenceKind::Rows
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
        found.extend(self.schema_subject().filter(|_| ids.contains(&DEFINITIONS)));
        found.sort_by_key(|(subject, _)| ids.iter().position(|&id| id == subject.id));
        Ok(found)
    }

    fn compare(&self, ids: &[ObjectId]) -> Fallible<Vec<Difference>> {
        let before = self.setup.refreshes.lock().clone();
        let mut found = self.compare_tables(ids)?;
        // A refresh is no finding, though this backup may have yet to hear of it.
        let catalog = Arc::clone(&self.setup.view.lock().catalog);
        let is_of_view = |found: &Difference| {
            catalog
                .tables
                .get(&found.id)
                .is_some_and(|table| table.is_view)
        };
        if found.iter().any(is_of_view) && self.applier.capture().journals_changes() {
            self.applier.catch_up()?;
            let flags = self.applier.states().flags();
            let is_refreshed = |id| {
                self.setup.refreshes.lock().get(&id) != before.get(&id)
                    || flags
                        .get(&id)
                        .is_some_and(|flag| flag.cause.calls_for_verification())
            };
            found.retain(|found| !is_of_view(found) || !is_refreshed(found.id));
        }
        if ids.contains(&DEFINITIONS) {
            found.extend(self.audit_schema()?.all());
        }
        Ok(found)
    }

    fn differs(&self, id: ObjectId) -> Fallible<bool> {
        let view = self
            .setup
            .view
            .lock()
            .catalog
            .tables
            .get(&id)
            .filter(|table| table.is_view)
            .cloned();
        if let Some(view) = view {
            return match self.unless_migrated(
                &[(id, &view)],
                fetch_view(&self.setup, &self.applier, id, &view),
            ) {
                // A resync meets the same failure, and reports that.
                Err(ReplicationError::Store(_) | ReplicationError::Unsuitable(_)) => Ok(true),
                fetched => fetched.map(|()| false),
            };
        }
        if id != DEFINITIONS {
            return Ok(!self.compare_tables(&[id])?.is_empty());
        }
        match self.compare_schema(VERIFICATION_TRIES) {
            Ok(found) => Ok(found.is_some_and(|found| !found.all().is_empty())),
            // Its repair meets the same failure, and reports that.
            Err(ReplicationError::Store(_) | ReplicationError::Unsuitable(_)) => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Each table's copy has a delete guard of its own, which knows nothing of what the others delete.
    fn prepare_repair(&self, differences: &[Difference], guard: DeleteGuard) -> Fallible<()> {
        if differences.len() < 2
            || guard == DeleteGuard::Off
            || !self.applier.capture().journals_changes()
        {
            return Ok(());
        }
        let view = self.setup.view.lock().clone();
        let mut connection = self.setup.connect_as(Role::Beside)?;
        let members = view
            .members
            .iter()
            .filter_map(|&id| Some((id, view.catalog.tables.get(&id)?)));
        let (repaired, others): (Vec<_>, Vec<_>) =
            members.partition(|(id, _)| differences.iter().any(|found| found.id == *id));
        let others = estimate_rows(&mut connection, others.into_iter().map(|(_, table)| table))?;
        let mut channel = ask(
            &self.applier,
            &Question::Counts(repaired.iter().map(|(id, _)| *id).collect()),
        )?;
        let mut before = others;
        let mut after = others;
        for (_, table) in repaired {
            if let Some((ours, theirs)) =
                count_rows(&mut connection, table)?.zip(channel.receive::<Option<u64>>()?)
            {
                before += ours;
                after += theirs;
            }
        }
        guard.check(StoreKind::Tables, before, after)
    }

    fn resync(&self, lease: &CopyLease) -> Fallible<()> {
        if !self.applier.capture().journals_changes() {
            // All tables stay as of one instant.
            self.applier.resync_store("a table differs", lease.guard);
            return Ok(());
        }
        lease.ids().try_for_each(|id| {
            if id == DEFINITIONS {
                return self.mend_schema(lease);
            }
            let view = self.view_between_frames()?;
            let Some(table) = view
                .catalog
                .tables
                .get(&id)
                .filter(|_| view.members.contains(&id))
            else {
                // Its start entry is being applied, or it has just been dropped.
                return Err(ReplicationError::Busy("the table is not known yet".into()));
            };
            if table.is_view {
                self.unless_migrated(
                    &[(id, table)],
                    fetch_view(&self.setup, &self.applier, id, table),
                )?;
                lease.copied(id, &Skip::Nothing);
                return Ok(());
            }
            let copied = copy_table(&self.setup, &self.applier, lease, &view, (id, table));
            let is_changed = copied.as_ref().is_err_and(|error| {
                error.has_code(code::UNDEFINED_TABLE) || error.has_code(code::UNDEFINED_COLUMN)
            });
            match self.unless_migrated(&[(id, table)], copied.map_err(Into::into)) {
                Err(error @ ReplicationError::Store(_)) if is_changed => {
                    tracing::warn!(
                        "group {}: the backup's schema has been changed, and is replaced: {error}",
                        self.applier.group()
                    );
                    self.replace_schema(lease);
                    Ok(())
                }
                copied => copied,
            }
        })
    }
}

//! Chooses the copy that repairs a difference: of one table, of one materialized view, or of the whole database.

use std::sync::atomic::Ordering;

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    CopyLease, DEFINITIONS, Difference, Error as ReplicationError, Skip, first_few,
};

use super::TableVerifier;
use super::schema::Findings;
use crate::catalog::Table;
use crate::dialogue::Question;
use crate::error::code;
use crate::resync::backup::table::{self, ask, copy_table};
use crate::{Error, StoreResult};

impl TableVerifier {
    pub(crate) fn repair(&self, lease: &CopyLease, id: ObjectId) -> StoreResult<()> {
        if id == DEFINITIONS {
            return self.repair_schema(lease);
        }
        let view = self.view_between_frames()?;
        let Some(table) = view.member(id) else {
            // Its start entry is being applied, or it has just been dropped.
            return Err(ReplicationError::Busy("the table is not known yet".into()));
        };
        if table.is_view {
            self.fetch_view(id, table)?;
            lease.copied(id, &Skip::Nothing);
            return Ok(());
        }
        let copied = copy_table(&self.backup, &self.applier, lease, &view, (id, table));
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
    }

    pub(crate) fn fetch_view(&self, id: ObjectId, view: &Table) -> StoreResult<()> {
        let fetched = table::fetch_view(&self.backup, &self.applier, id, view);
        self.unless_migrated(&[(id, view)], fetched)
    }

    /// Only a copy of the whole database repairs a definition. It is leased again after that.
    fn repair_schema(&self, lease: &CopyLease) -> StoreResult<()> {
        ask(&self.applier, Question::Restate)?;
        self.applier.catch_up()?;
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
            lease.copied(DEFINITIONS, &Skip::Nothing);
        } else if of_schema.is_empty() {
            let reason = format!("the backup's server does not take it: {of_state}");
            return Err(Error::Failed(reason).into());
        } else if of_schema == replaced_for {
            return Err(Error::Failed(format!("a copy has left it different: {of_schema}")).into());
        } else {
            self.replace_schema(lease);
        }
        Ok(())
    }

    fn replace_schema(&self, lease: &CopyLease) {
        self.backup.trusts_schema.store(false, Ordering::Relaxed);
        self.applier.resync_store("the schema differs", lease.guard);
    }
}

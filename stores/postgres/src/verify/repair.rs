//! Copies the tables and materialized views of one lease. Each that fails is held by itself.

use twinlog_journal::ObjectId;
use twinlog_replicator::{CopyLease, DeleteGuard, Error as ReplicationError, Skip};

use super::TableVerifier;
use crate::apply::dependents::Basis;
use crate::apply::groups::OthersTables;
use crate::apply::state::SessionKind;
use crate::catalog::Table;
use crate::error::code;
use crate::resync::backup::tables::{self, Leftovers, TablesCopy};
use crate::{Result, StoreResult};

impl TableVerifier {
    pub(super) fn repair_tables(&self, lease: &CopyLease) -> StoreResult<()> {
        let backup = &*self.backup;
        let view = self.view_between_frames()?;
        let mut due = Vec::new();
        let others = OthersTables::of(backup);
        for id in lease.ids() {
            match view.member(id).filter(|table| !table.is_outdated) {
                // It has just been dropped or outdated.
                None => {}
                Some(table) if let Some(reason) = others.obstacle(table) => {
                    lease.failed(id, &ReplicationError::Busy(reason))
                }
                Some(table) if table.is_view => {
                    let fetched = self.fetch_view(id, table);
                    settle(
                        lease,
                        id,
                        fetched.map(|()| lease.copied(id, &Skip::Nothing)),
                    )?;
                }
                // A copy would put plain rows in place of whatever the procedures have made.
                Some(table) if backup.has_procedures(table) && lease.guard == DeleteGuard::On => {
                    match lease.replay(id) {
                        Ok(false) => due.push((id, table)),
                        replayed => settle(lease, id, replayed.map(drop))?,
                    }
                }
                Some(table) => due.push((id, table)),
            }
        }
        if due.is_empty() {
            return Ok(());
        }
        if due.iter().any(|(_, table)| Basis::any_bears(table)) {
            backup.await_keeper_for_copy()?;
        }
        let copy = TablesCopy {
            applier: &self.applier,
            view: &view,
            backup,
            lease,
        };
        let copied = copy.run(&due).map_err(Into::into);
        let Leftovers { failed, mut unlike } = self.unless_migrated(&due, copied)?;
        if failed.is_empty() && unlike.is_empty() {
            return Ok(());
        }
        // DDL may explain any of them, though this backup may have yet to replay that.
        self.applier.catch_up()?;
        let is_current = |id: &ObjectId| backup.is_current(*id, &view.catalog.tables[id]);
        for (id, error) in failed.into_iter().filter(|(id, _)| is_current(id)) {
            if error.has_code(code::UNDEFINED_TABLE) || error.has_code(code::UNDEFINED_COLUMN) {
                unlike.push(id);
            } else {
                lease.failed(id, &error.into());
            }
        }
        unlike.retain(is_current);
        Ok(self.outdate(&unlike, lease.guard)?)
    }

    /// Has the definitions of some tables repaired before they are copied.
    fn outdate(&self, ids: &[ObjectId], guard: DeleteGuard) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let backup = &*self.backup;
        let reason = "a table's definition is not the primary's";
        let connection = &mut backup.connect_as(SessionKind::Audit)?;
        let edited = backup.edit_view(connection, |view| {
            ids.iter()
                .for_each(|&id| backup.outdate(view, id, reason, guard));
            backup.request_definitions(reason, guard).map(|()| true)
        });
        edited.map(drop)
    }

    pub(super) fn fetch_view(&self, id: ObjectId, view: &Table) -> StoreResult<()> {
        let fetched = tables::fetch_view(&self.backup, &self.applier, id, view);
        self.unless_migrated(&[(id, view)], fetched.map_err(Into::into))
    }
}

/// Holds one object for its own failure, and passes on any other.
fn settle(lease: &CopyLease, id: ObjectId, outcome: StoreResult<()>) -> StoreResult<()> {
    match outcome {
        Err(ReplicationError::Busy(_)) => {}
        Err(error @ (ReplicationError::Store(_) | ReplicationError::Guarded(_))) => {
            lease.failed(id, &error)
        }
        outcome => outcome?,
    }
    Ok(())
}

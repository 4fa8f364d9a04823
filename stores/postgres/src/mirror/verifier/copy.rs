//! Mends one table, one materialized view, or the schema.

use std::sync::atomic::Ordering;

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    AfterCheckpoint, Cause, CopyLease, DEFINITIONS, DeleteGuard, Difference,
    Error as ReplicationError, FlagCause, Skip, StoreKind, Waived, first_few,
};

use super::{Fallible, TableVerifier, ask_for_boundary, with_timeout};
use crate::Error;
use crate::catalog::Table;
use crate::copy::Question;
use crate::mirror::difference::Compared;
use crate::mirror::fetch::estimate_rows;
use crate::mirror::salvage::Saver;
use crate::mirror::schema_audit::Findings;
use crate::mirror::setup::{Role, View};
use crate::mirror::views;

impl TableVerifier {
    /// Only a copy of the whole database mends a definition. It is claimed again after that.
    pub(super) fn mend_schema(&self, lease: &CopyLease) -> Fallible<()> {
        self.ask(&Question::Restate)?;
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
            return Err(
                Error::Failed(format!("the backup's server does not take it: {of_state}")).into(),
            );
        } else if of_schema == replaced_for {
            return Err(Error::Failed(format!("a copy has left it different: {of_schema}")).into());
        } else {
            self.replace_schema(lease);
        }
        Ok(())
    }

    pub(super) fn replace_schema(&self, lease: &CopyLease) {
        self.setup.trusts_schema.store(false, Ordering::Relaxed);
        self.applier.resync_store("the schema differs", lease.guard);
    }

    /// A materialized view has no changes to queue, so it stays active while its rows are fetched.
    pub(super) fn fetch_view(&self, id: ObjectId, view: &Table) -> Fallible<()> {
        let mut connection = self.setup.connect_as(Role::Beside)?;
        let mut channel = self.ask(&Question::Copy(id))?;
        let refreshes = || self.setup.refreshes.lock().get(&id).copied();
        let before = refreshes();
        let cut = with_timeout(|| ask_for_boundary(&mut channel))?;
        connection.run("BEGIN")?;
        Compared::read(&mut connection, view, &mut channel)?.mend(
            &mut connection,
            &mut channel,
            &mut |_| Ok(()),
        )?;
        drop(channel);
        let hold = self.applier.hold_after(cut.end)?;
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        if !self.is_current(id, view) {
            return Err(ReplicationError::Busy("the view has been altered".into()));
        }
        if refreshes() == before {
            connection.run(&views::note_fresh(view))?;
        }
        Ok(connection.run("COMMIT").map(drop)?)
    }

    /// `None` if the journal or the operator accounts for the rows that the table's copy replaces.
    fn saver(&self, lease: &CopyLease, id: ObjectId, table: &Table) -> Option<Saver> {
        let states = self.applier.states();
        // A table that DDL has rewritten may be held before its verification has asked for the copy.
        let flag = states.flags().remove(&id);
        let is_rewritten = flag.is_some_and(|flag| flag.cause == FlagCause::Rewrite);
        let is_explained = lease.guard == DeleteGuard::Off || is_rewritten;
        if is_explained && !self.setup.calls_procedures(table) {
            return None;
        }
        let mut saver = Saver::new(&self.setup, Cause::Replaced);
        saver.is_waived = states.is_saving_waived(Waived::Object(id));
        Some(saver)
    }

    pub(super) fn copy(
        &self,
        lease: &CopyLease,
        view: &View,
        (id, table): (ObjectId, &Table),
    ) -> Result<(), Error> {
        // A copy would put plain rows in place of whatever the procedures have made.
        if self.setup.settings.procedures.contains_key(&table.name)
            && lease.guard == DeleteGuard::On
            && lease.replay(id)?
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
        let cut = with_timeout(|| ask_for_boundary(&mut channel))?;

        connection.run("BEGIN")?;
        let mut saver = self.saver(lease, id, table);
        let mut compared = Compared::read(&mut connection, table, &mut channel)?;
        compared.saver = saver.as_mut();
        lease.guard.check(
            StoreKind::Tables,
            others + compared.ours.rows,
            others + compared.theirs.rows,
        )?;
        compared.mend(&mut connection, &mut channel, &mut |bytes| {
            lease.count_bytes(bytes)
        })?;
        drop(channel);
        // Outside the hold, so that no other table waits for the disk. A lease that has lapsed never
        // holds again, and commits nothing below.
        if let Some(saver) = saver.filter(|_| lease.holds(id)) {
            saver.commit()?;
        }
        // Every commit that the copy has is then behind the recorded progress, and so in the queue.
        let hold = self.applier.hold_after(cut.end)?;
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        if lease.holds(id) && self.is_current(id, table) {
            lease.overwrite(id)?;
            connection.run("COMMIT")?;
            lease.copied(id, &cut.skip());
        }
        Ok(())
    }
}

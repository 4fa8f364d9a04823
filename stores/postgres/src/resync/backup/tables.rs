//! A backup's half of the copy of some tables, or of a materialized view, which runs beside apply.
//!
//! The rows go into an open transaction, while the tables' changes are diverted to their spill queues. That
//! transaction commits during a hold of apply, once every commit that the copy has is in the queues, where
//! it is then skipped.

use std::time::Duration;

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    AfterCheckpoint, Channel, CopyLease, DeleteGuard, Error as ReplicationError, FlagCause,
    QueueStart, SnapshotBoundary, StoreApplier, StoreKind, Waived,
};

use super::difference::TableCopy;
use super::salvage::Saver;
use crate::apply::state::{BackupGroup, SessionKind, View};
use crate::apply::views;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, text_array};
use crate::dialogue::{Question, ToBackup, ToPrimary, expect, receive_parts};
use crate::{Error, Result, StoreResult};

const SNAPSHOT_TRIES: u32 = 10;

const BETWEEN_TRIES: Duration = Duration::from_millis(300);

/// The primary's answer to one try for a snapshot.
pub(crate) fn ask_for_boundary(
    channel: &mut Channel,
) -> StoreResult<Result<SnapshotBoundary, String>> {
    channel.send(&ToPrimary::TrySnapshot)?;
    match channel.receive()? {
        ToBackup::Snapshot(answer) => Ok(answer),
        _ => Err(Channel::unexpected()),
    }
}

/// The inner error of `attempt` is the primary's reason for having no snapshot.
pub(crate) fn retry_snapshot<T>(
    mut attempt: impl FnMut() -> StoreResult<Result<T, String>>,
) -> StoreResult<T> {
    for _ in 1..SNAPSHOT_TRIES {
        match attempt()? {
            Ok(done) => return Ok(done),
            Err(_) => std::thread::sleep(BETWEEN_TRIES),
        }
    }
    Ok(attempt()?.map_err(Error::Failed)?)
}

/// About how many rows some tables have.
pub(crate) fn estimate_rows<'a>(
    connection: &mut Connection,
    tables: impl Iterator<Item = &'a Table>,
) -> Result<u64> {
    let names = text_array(tables.map(|table| &table.sql_name));
    connection.json(&format!(
        "SELECT coalesce(sum(greatest(pg_stat_get_live_tuples(oid), CASE WHEN pg_stat_get_tuples_inserted(oid) = 0 THEN reltuples END, 0)), 0)::bigint \
         FROM pg_class WHERE oid IN (SELECT to_regclass(name) FROM unnest({names}) AS name)"
    ))
}

/// Returns once this backup is about where the primary is, so that its snapshot is not kept long.
pub(crate) fn ask(applier: &StoreApplier, question: Question) -> StoreResult<Channel> {
    let mut channel = applier.compare()?;
    channel.send(&ToPrimary::Ask(question))?;
    let ToBackup::Position(position) = channel.receive()? else {
        return Err(Channel::unexpected());
    };
    applier.hold_after(position)?;
    channel.send(&ToPrimary::Applied)?;
    expect(&mut channel, ToBackup::Ready)?;
    Ok(channel)
}

/// Returns the line, the snapshot, and those of the tables that the primary can send, as it has them there.
fn begin_copy(
    applier: &StoreApplier,
    ids: Vec<ObjectId>,
    queue_start: QueueStart,
) -> Result<(Channel, SnapshotBoundary, Catalog)> {
    let mut channel = ask(applier, Question::Copy(ids, queue_start))?;
    let boundary = retry_snapshot(|| ask_for_boundary(&mut channel))?;
    let catalog = receive_parts(&mut channel)?;
    Ok((channel, boundary, catalog))
}

/// A materialized view has no changes to queue, so it stays active while its rows are fetched.
pub(crate) fn fetch_view(
    backup: &BackupGroup,
    applier: &StoreApplier,
    id: ObjectId,
    view: &Table,
) -> Result<()> {
    let busy = |reason: &str| Err(ReplicationError::Busy(reason.into()).into());
    let mut connection = backup.connect_as(SessionKind::Copy)?;
    applier.catch_up()?;
    let refreshes = || backup.refreshes.lock().get(&id).copied();
    let before = refreshes();
    // Only a refresh changes it, and the snapshot sees each of those either way.
    let (mut channel, boundary, theirs) = begin_copy(applier, vec![id], QueueStart::StoreCopy)?;
    if !theirs.tables.contains_key(&id) {
        return busy("the view is locked or gone on the primary");
    }
    connection.run("BEGIN")?;
    let mut saver = backup.is_rejoining().then(|| Saver::new(backup, false));
    let mut copy = TableCopy::new(&mut channel, id, view);
    copy.saver = saver.as_mut();
    copy.run(&mut connection, |_, _, _| Ok(()))?;
    drop(channel);
    saver.map_or(Ok(()), Saver::commit)?;
    let hold = applier.hold_after(boundary.end)?;
    hold.checkpoint(AfterCheckpoint::MoreChanges)?;
    if !backup.is_current(id, view) {
        return busy("the view has been altered");
    }
    if refreshes() == before {
        connection.run(&views::note_fresh(view))?;
    }
    backup.context.states.call_for_base(id);
    connection.run("COMMIT")
}

/// What has become of the tables of a copy that it has not made active. The lease has put off any others.
#[derive(Default)]
pub(crate) struct Leftovers {
    pub(crate) failed: Vec<(ObjectId, Error)>,
    /// The primary's has other columns or another name than the catalog here says.
    pub(crate) unlike: Vec<ObjectId>,
}

pub(crate) struct TablesCopy<'a> {
    pub(crate) backup: &'a BackupGroup,
    pub(crate) applier: &'a StoreApplier,
    pub(crate) lease: &'a CopyLease,
    pub(crate) view: &'a View,
}

impl TablesCopy<'_> {
    /// They share one snapshot and one transaction, since those cost more than a small table does.
    pub(crate) fn run(&self, tables: &[(ObjectId, &Table)]) -> Result<Leftovers> {
        let lease = self.lease;
        let mut connection = self.backup.connect_as(SessionKind::Copy)?;
        let ids = tables.iter().map(|(id, _)| *id).collect();
        let (mut channel, boundary, theirs) = begin_copy(self.applier, ids, lease.queue_start)?;
        let mut leftovers = Leftovers::default();
        let mut copied = Vec::new();
        let mut savers = Vec::new();
        connection.run("BEGIN")?;
        let mut rest = tables.iter().filter(|(id, _)| lease.holds(*id)).peekable();
        while let Some(&(id, table)) = rest.next() {
            let Some(primarys) = theirs.tables.get(&id) else {
                continue;
            };
            if !primarys.has_layout_of(table) {
                leftovers.unlike.push(id);
                continue;
            }
            let table = &Table {
                pages: primarys.pages,
                ..table.clone()
            };
            let mut saver = self.saver(id, table);
            let count = |bytes| lease.count_bytes(bytes);
            let mut copy = TableCopy::new(&mut channel, id, table);
            copy.saver = saver.as_mut();
            copy.count = &count;
            let check = |connection: &mut Connection, ours, theirs| {
                self.check_guard(connection, id, ours, theirs)
            };
            match connection.attempt(|connection| copy.run(connection, check)) {
                Ok(_) => {
                    copied.push(id);
                    savers.extend(saver);
                }
                Err(error) if error.is_local() => {
                    leftovers.failed.push((id, error));
                    if rest.peek().is_some() && copy.abandon().is_err() {
                        break;
                    }
                }
                // The tables so far are whole.
                Err(Error::GaveWay) => break,
                Err(error) => return Err(error),
            }
        }
        rest.for_each(|&(id, _)| lease.put_back(id));
        drop(channel);
        // Outside the hold, so that no other table waits for the disk.
        for saver in savers {
            saver.commit()?;
        }
        self.commit(&mut connection, &copied, &boundary)?;
        Ok(leftovers)
    }

    fn commit(
        &self,
        connection: &mut Connection,
        copied: &[ObjectId],
        boundary: &SnapshotBoundary,
    ) -> Result<()> {
        let lease = self.lease;
        // Every commit that the copy has is then behind the recorded progress, and so in the queues.
        let hold = self.applier.hold_after(boundary.end)?;
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        let is_current = |id: &ObjectId| {
            lease.holds(*id) && self.backup.is_current(*id, &self.view.catalog.tables[id])
        };
        // One whose lease has lapsed may be active again, or spilled, and must not get these rows.
        if !copied.iter().all(is_current) {
            copied.iter().for_each(|&id| lease.put_back(id));
            return Ok(());
        }
        lease.overwrite(copied)?;
        connection.run("COMMIT")?;
        let skip = boundary.skip();
        copied.iter().for_each(|&id| lease.copied(id, &skip));
        Ok(())
    }

    /// `ours` and `theirs` count the rows of the table `id`.
    fn check_guard(
        &self,
        connection: &mut Connection,
        id: ObjectId,
        ours: u64,
        theirs: u64,
    ) -> Result<()> {
        if theirs >= ours || self.lease.guard == DeleteGuard::Off {
            return Ok(());
        }
        let others = self.view.member_tables().filter(|&(other, _)| other != id);
        let others = estimate_rows(connection, others.map(|(_, table)| table))?;
        Ok((self.lease.guard).check(StoreKind::Tables, others + ours, others + theirs)?)
    }

    /// `None` if the journal or the operator accounts for the rows that the table's copy replaces.
    fn saver(&self, id: ObjectId, table: &Table) -> Option<Saver> {
        let backup = self.backup;
        let states = &backup.context.states;
        // A table that DDL has rewritten may be held before its verification has asked for the copy.
        let is_rewritten =
            || (states.flags().get(&id)).is_some_and(|flag| flag.cause == FlagCause::Rewrite);
        let is_explained = (self.lease.guard == DeleteGuard::Off || is_rewritten())
            && !backup.calls_procedures(table)
            && !backup.is_rejoining();
        let is_waived = states.is_saving_waived(Waived::Object(id))
            || (self.lease.is_of_store_copy && states.is_saving_waived(Waived::Store));
        (!is_explained).then(|| Saver::new(backup, is_waived))
    }
}

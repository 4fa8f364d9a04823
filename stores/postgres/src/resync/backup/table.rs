//! A backup's half of the copy of one table or one materialized view, which runs beside apply.
//!
//! The rows go into an open transaction, while the table's changes are diverted to its spill queue. That
//! transaction commits during a hold of apply, once every commit that the copy has is in the queue, where
//! it is then skipped.

use std::time::Duration;

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    AfterCheckpoint, Cause, Channel, CopyLease, DeleteGuard, Error as ReplicationError, FlagCause,
    SnapshotBoundary, StoreApplier, StoreKind, Waived,
};

use super::difference::Compared;
use super::salvage::Saver;
use crate::apply::state::{BackupGroup, SessionKind, View};
use crate::apply::views;
use crate::catalog::Table;
use crate::client::{Connection, text_array};
use crate::dialogue::{Question, ToBackup, ToPrimary, expect};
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

/// A materialized view has no changes to queue, so it stays active while its rows are fetched.
pub(crate) fn fetch_view(
    backup: &BackupGroup,
    applier: &StoreApplier,
    id: ObjectId,
    view: &Table,
) -> StoreResult<()> {
    let mut connection = backup.connect_as(SessionKind::Beside)?;
    let mut channel = ask(applier, Question::Copy(id))?;
    let refreshes = || backup.refreshes.lock().get(&id).copied();
    let before = refreshes();
    let boundary = retry_snapshot(|| ask_for_boundary(&mut channel))?;
    connection.run("BEGIN")?;
    let compared = Compared::read(&mut connection, view, &mut channel)?;
    compared.repair(&mut connection, &mut channel, &mut |_| Ok(()))?;
    drop(channel);
    let hold = applier.hold_after(boundary.end)?;
    hold.checkpoint(AfterCheckpoint::MoreChanges)?;
    if !backup.is_current(id, view) {
        return Err(ReplicationError::Busy("the view has been altered".into()));
    }
    if refreshes() == before {
        connection.run(&views::note_fresh(view))?;
    }
    Ok(connection.run("COMMIT")?)
}

/// `None` if the journal or the operator accounts for the rows that the table's copy replaces.
fn saver(backup: &BackupGroup, lease: &CopyLease, id: ObjectId, table: &Table) -> Option<Saver> {
    let states = &backup.context.states;
    // A table that DDL has rewritten may be held before its verification has asked for the copy.
    let flag = states.flags().remove(&id);
    let is_rewritten = flag.is_some_and(|flag| flag.cause == FlagCause::Rewrite);
    let is_explained = lease.guard == DeleteGuard::Off || is_rewritten;
    if is_explained && !backup.calls_procedures(table) {
        return None;
    }
    let is_waived = states.is_saving_waived(Waived::Object(id));
    Some(Saver::new(backup, Cause::Replaced, is_waived))
}

pub(crate) fn copy_table(
    backup: &BackupGroup,
    applier: &StoreApplier,
    lease: &CopyLease,
    view: &View,
    (id, table): (ObjectId, &Table),
) -> Result<()> {
    // A copy would put plain rows in place of whatever the procedures have made.
    if backup.has_procedures(table) && lease.guard == DeleteGuard::On && lease.replay(id)? {
        return Ok(());
    }
    let mut connection = backup.connect_as(SessionKind::Beside)?;
    let others = view.member_tables().filter(|&(other, _)| other != id);
    let others = estimate_rows(&mut connection, others.map(|(_, table)| table))?;
    let mut channel = ask(applier, Question::Copy(id))?;
    let boundary = retry_snapshot(|| ask_for_boundary(&mut channel))?;

    connection.run("BEGIN")?;
    let mut saver = saver(backup, lease, id, table);
    let mut compared = Compared::read(&mut connection, table, &mut channel)?;
    compared.saver = saver.as_mut();
    let before = others + compared.ours.rows;
    let after = others + compared.theirs.rows;
    lease.guard.check(StoreKind::Tables, before, after)?;
    compared.repair(&mut connection, &mut channel, &mut |bytes| {
        lease.count_bytes(bytes)
    })?;
    drop(channel);
    // Outside the hold, so that no other table waits for the disk. A lease that has lapsed never
    // holds again, and commits nothing below.
    if let Some(saver) = saver
        && lease.holds(id)
    {
        saver.commit()?;
    }
    // Every commit that the copy has is then behind the recorded progress, and so in the queue.
    let hold = applier.hold_after(boundary.end)?;
    hold.checkpoint(AfterCheckpoint::MoreChanges)?;
    if lease.holds(id) && backup.is_current(id, table) {
        lease.overwrite(id)?;
        connection.run("COMMIT")?;
        lease.copied(id, &boundary.skip());
    }
    Ok(())
}

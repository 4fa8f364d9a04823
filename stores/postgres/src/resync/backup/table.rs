//! A backup's half of the copy of one table or one materialized view.

use std::time::Duration;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{
    AfterCheckpoint, Cause, Channel, CopyLease, DeleteGuard, Error as ReplicationError, FlagCause,
    SnapshotBoundary, StoreApplier, StoreKind, Waived,
};

use super::difference::Compared;
use super::salvage::Saver;
use crate::Error;
use crate::apply::state::{Role, Setup, View};
use crate::apply::views;
use crate::catalog::Table;
use crate::client::{Connection, literal};
use crate::dialogue::Question;

const SNAPSHOT_TRIES: u32 = 10;

const BETWEEN_TRIES: Duration = Duration::from_millis(300);

/// The primary's answer to one try for a snapshot.
pub(crate) fn ask_for_boundary(
    channel: &mut Channel,
) -> Fallible<Result<SnapshotBoundary, String>> {
    channel.send(&())?;
    channel.receive()
}

/// The inner error of `attempt` is the primary's reason for having no snapshot.
pub(crate) fn with_timeout<T>(
    mut attempt: impl FnMut() -> Fallible<Result<T, String>>,
) -> Fallible<T> {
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
) -> Result<u64, Error> {
    let names = tables
        .map(|table| literal(&table.sql_name))
        .collect::<Vec<_>>()
        .join(", ");
    connection.json(&format!(
        "SELECT coalesce(sum(greatest(pg_stat_get_live_tuples(oid), CASE WHEN pg_stat_get_tuples_inserted(oid) = 0 THEN reltuples END, 0)), 0)::bigint \
         FROM pg_class WHERE oid IN (SELECT to_regclass(name) FROM unnest(ARRAY[{names}]::text[]) AS name)"
    ))
}

/// Returns once this backup is about where the primary is, so that its snapshot is not kept long.
pub(crate) fn ask(applier: &StoreApplier, question: &Question) -> Fallible<Channel> {
    let mut channel = applier.compare()?;
    channel.send(question)?;
    applier.hold_after(channel.receive::<Sequence>()?)?;
    channel.send(&())?;
    channel.receive::<()>().map(|()| channel)
}

/// A materialized view has no changes to queue, so it stays active while its rows are fetched.
pub(crate) fn fetch_view(
    setup: &Setup,
    applier: &StoreApplier,
    id: ObjectId,
    view: &Table,
) -> Fallible<()> {
    let mut connection = setup.connect_as(Role::Beside)?;
    let mut channel = ask(applier, &Question::Copy(id))?;
    let refreshes = || setup.refreshes.lock().get(&id).copied();
    let before = refreshes();
    let cut = with_timeout(|| ask_for_boundary(&mut channel))?;
    connection.run("BEGIN")?;
    Compared::read(&mut connection, view, &mut channel)?.mend(
        &mut connection,
        &mut channel,
        &mut |_| Ok(()),
    )?;
    drop(channel);
    let hold = applier.hold_after(cut.end)?;
    hold.checkpoint(AfterCheckpoint::MoreChanges)?;
    if !setup.is_current(id, view) {
        return Err(ReplicationError::Busy("the view has been altered".into()));
    }
    if refreshes() == before {
        connection.run(&views::note_fresh(view))?;
    }
    Ok(connection.run("COMMIT").map(drop)?)
}

/// `None` if the journal or the operator accounts for the rows that the table's copy replaces.
fn saver(setup: &Setup, lease: &CopyLease, id: ObjectId, table: &Table) -> Option<Saver> {
    let states = &setup.settings.context.states;
    // A table that DDL has rewritten may be held before its verification has asked for the copy.
    let flag = states.flags().remove(&id);
    let is_rewritten = flag.is_some_and(|flag| flag.cause == FlagCause::Rewrite);
    let is_explained = lease.guard == DeleteGuard::Off || is_rewritten;
    if is_explained && !setup.calls_procedures(table) {
        return None;
    }
    let mut saver = Saver::new(setup, Cause::Replaced);
    saver.is_waived = states.is_saving_waived(Waived::Object(id));
    Some(saver)
}

pub(crate) fn copy_table(
    setup: &Setup,
    applier: &StoreApplier,
    lease: &CopyLease,
    view: &View,
    (id, table): (ObjectId, &Table),
) -> Result<(), Error> {
    // A copy would put plain rows in place of whatever the procedures have made.
    if setup.settings.procedures.contains_key(&table.name)
        && lease.guard == DeleteGuard::On
        && lease.replay(id)?
    {
        return Ok(());
    }
    let mut connection = setup.connect_as(Role::Beside)?;
    let others = view
        .members
        .iter()
        .filter(|&&other| other != id)
        .filter_map(|other| view.catalog.tables.get(other));
    let others = estimate_rows(&mut connection, others)?;
    let mut channel = ask(applier, &Question::Copy(id))?;
    let cut = with_timeout(|| ask_for_boundary(&mut channel))?;

    connection.run("BEGIN")?;
    let mut saver = saver(setup, lease, id, table);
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
    let hold = applier.hold_after(cut.end)?;
    hold.checkpoint(AfterCheckpoint::MoreChanges)?;
    if lease.holds(id) && setup.is_current(id, table) {
        lease.overwrite(id)?;
        connection.run("COMMIT")?;
        lease.copied(id, &cut.skip());
    }
    Ok(())
}

type Fallible<T> = Result<T, ReplicationError>;

//! The primary's half of a copy. The application keeps writing throughout.
//!
//! The snapshot comes from a slot of its own, which makes it exactly a place in the order of
//! commits. Making that slot waits out every open transaction, so none straddles the copy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use twinlog_journal::{Body, CommitLsn, Mark, ObjectId, Sequence};
use twinlog_replicator::{CaptureMode, Channel, CopySpan};

use super::snapshot::{Snapshot, begin_at};
use crate::capture::boundary::until_journaled;
use crate::capture::migration::read_roles;
use crate::capture::namespace::Namespace;
use crate::capture::publish::{pending, publish};
use crate::capture::state::Capture;
use crate::capture::{sequences, setup, slot};
use crate::catalog::{Catalog, read_locale};
use crate::client::{Connection, Interrupt, Purpose};
use crate::dialogue::{MOST_STREAMS, Manifest, ToBackup, ToPrimary, expect, parts, unexpected};
use crate::schema::dump::Dumper;
use crate::schema::script::SeenObjects;
use crate::threads::join;
use crate::{Error, Result, StoreResult};

const POLL: Duration = Duration::from_millis(20);
/// A migration that is under way makes `pg_dump` give up, or outdates its snapshot.
const DUMP_TRIES: u32 = 8;
const BETWEEN_TRIES: Duration = Duration::from_secs(1);

pub(crate) fn serve_copy(capture: &Capture, channel: &mut Channel) -> StoreResult<CopySpan> {
    let ToPrimary::CopyDatabase { streams } = channel.receive()? else {
        return Err(Channel::unexpected());
    };
    capture.await_streaming(channel)?;
    let abandoned = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&abandoned);
    let stopping = capture.interrupt();
    let interrupt: Interrupt = Arc::new(move || flag.load(Ordering::Relaxed) || stopping());
    let (manifest, mut snapshot) = relay(channel, &abandoned, |pieces| {
        let mut tries = 1..DUMP_TRIES;
        let (manifest, snapshot) = loop {
            match take_snapshot(capture, &interrupt) {
                Err(Error::Failed(_) | Error::Stale)
                    if tries.next().is_some() && capture.rest(BETWEEN_TRIES) && !interrupt() => {}
                described => break described?,
            }
        };
        for part in parts(&manifest) {
            pieces.send(part).map_err(|_| Error::Interrupted)?;
        }
        Ok((manifest, snapshot))
    })?;
    // No table is locked until the backup can take its rows.
    let ToPrimary::Wanted {
        full,
        by_difference,
    } = channel.receive()?
    else {
        return Err(Channel::unexpected());
    };
    let tables = |ids: Vec<ObjectId>| {
        let table = |id| manifest.catalog.entry(id).ok_or_else(unexpected);
        ids.into_iter().map(table).collect::<Result<Vec<_>>>()
    };
    relay(channel, &abandoned, |pieces| {
        snapshot.read_tables(tables(full)?, streams.clamp(1, MOST_STREAMS), pieces)
    })?;
    channel.send(&ToBackup::EndOfRows)?;
    expect(channel, ToPrimary::Loaded)?;
    snapshot.send_differences(tables(by_difference)?, channel)?;
    Ok(manifest.span)
}

/// Reads the database on another thread, so that this one notices if the backup goes.
fn relay<T: Send>(
    channel: &mut Channel,
    abandoned: &AtomicBool,
    read: impl FnOnce(&SyncSender<ToBackup>) -> Result<T> + Send,
) -> StoreResult<T> {
    let (pieces, to_send) = sync_channel(2);
    std::thread::scope(|scope| {
        let reading = scope.spawn(move || read(&pieces));
        let sent = loop {
            let step = match to_send.recv_timeout(POLL) {
                Ok(piece) => channel.send(&piece),
                Err(RecvTimeoutError::Timeout) => channel.require_open(),
                Err(RecvTimeoutError::Disconnected) => break Ok(()),
            };
            if step.is_err() {
                abandoned.store(true, Ordering::Relaxed);
                break step;
            }
        };
        drop(to_send);
        sent.and(join(reading).map_err(Into::into))
    })
}

fn take_snapshot<'a>(
    capture: &'a Capture,
    interrupt: &'a Interrupt,
) -> Result<(Manifest, Snapshot<'a>)> {
    let connect = |purpose| Connection::open(capture.target(), purpose, interrupt);
    let mut exporter = connect(Purpose::Queries)?;
    setup::require_same_database(capture, &mut exporter)?;
    let mut tries = 1..DUMP_TRIES;
    let (as_of, mut members, lsn) = loop {
        publish(capture, &mut exporter, interrupt)?;
        // No start or end of journaling comes between the members and the entry.
        let mut poller = capture.poller.lock();
        // A call to verify the schema then comes before the copy, which answers it.
        poller.settle(capture)?;
        let mut members = capture.members(capture.group).tables.clone();
        let as_of = capture.appender.append(Body::Mark(Mark::Barrier));
        drop(poller);
        capture.require_durable(as_of)?;
        let lsn = match capture.mode() {
            CaptureMode::Journal => {
                begin_at_a_commit(&mut exporter, connect(Purpose::Replication)?)?
            }
            CaptureMode::Snapshot { .. } => exporter.json(
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT pg_current_wal_lsn() - '0/0'",
            )?,
        };
        // A table that was made meanwhile would miss this copy, and need one of its own.
        let namespace = Namespace::read(capture.rules(), &mut exporter)?;
        if pending(capture, &namespace).is_empty() || tries.next().is_none() {
            // The backup skips the statements that have made these.
            let present: BTreeMap<_, _> = namespace.members(capture.group).collect();
            for (id, token) in namespace.born(capture.group) {
                if present.get(&id) == Some(&token) {
                    members.entry(id).or_insert((token, Vec::new()));
                }
            }
            break (as_of, members, lsn);
        }
        exporter.run("ROLLBACK")?;
    };
    let name = exporter.string("SELECT pg_export_snapshot()")?;
    let dumper = Dumper::new(capture.target(), &mut exporter)?;
    let catalog = Catalog::read(&mut exporter)?;
    let mut side = connect(Purpose::Queries)?;

    members.retain(|id, _| catalog.tables.contains_key(id));
    let mut named = SeenObjects::default();
    let manifest = Manifest {
        members: members
            .into_iter()
            .map(|(id, (_, after))| (id, after))
            .collect(),
        is_accepted: capture.database.is_accepted,
        before_rows: dumper.section(&mut exporter, "pre-data", &name, &mut named)?,
        after_rows: dumper.section(&mut exporter, "post-data", &name, &mut named)?,
        objects: exporter.list("SELECT name FROM twinlog.objects()")?,
        catalog,
        sequences: sequences::read_all(capture, &mut side)?,
        roles: read_roles(&mut exporter)?,
        original_identities: exporter.json(
            "SELECT coalesce(json_object_agg(relation, original), '{}') \
             FROM twinlog.altered JOIN pg_class ON oid = relation",
        )?,
        span: span_from(as_of, capture, &mut side)?,
        lsn,
        version: exporter.version,
        locale: read_locale(&mut exporter)?,
    };
    let snapshot = Snapshot {
        capture,
        interrupt,
        exporter,
        name,
    };
    Ok((manifest, snapshot))
}

/// It ends where the journal has every commit that was made before the call.
fn span_from(as_of: Sequence, capture: &Capture, side: &mut Connection) -> Result<CopySpan> {
    if !capture.mode().journals_changes() {
        return Ok(CopySpan { as_of, end: as_of });
    }
    until_journaled(capture, side, None)?;
    let end = capture.appender.written();
    capture.require_durable(end)?;
    Ok(CopySpan { as_of, end })
}

/// Returns the commit LSN up to which the transaction sees every commit, and past which it sees none.
fn begin_at_a_commit(exporter: &mut Connection, mut replication: Connection) -> Result<CommitLsn> {
    let name = format!("twinlog_copy_{}", replication.pid);
    let created =
        slot::create(&mut replication, &name, "TEMPORARY", "export").inspect_err(|_| {
            // While it waits for a transaction, it would not notice that we have gone.
            let _ = exporter.run(&format!("SELECT pg_terminate_backend({})", replication.pid));
        })?;
    exporter.run(&begin_at(&created.snapshot))?;
    Ok(created.consistent_point)
}

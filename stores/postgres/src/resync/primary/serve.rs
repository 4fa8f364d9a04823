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
use twinlog_replicator::{Channel, CopySpan};

use super::snapshot::{Snapshot, begin_at};
use crate::Error;
use crate::capture::boundary::until_journaled;
use crate::capture::migration::read_roles;
use crate::capture::namespace::Namespace;
use crate::capture::publish::{pending, publish};
use crate::capture::state::Shared;
use crate::capture::stream::require_durable;
use crate::capture::{sequences, setup, slot};
use crate::catalog::{Catalog, read_locale};
use crate::client::{Connection, Interrupt, Purpose};
use crate::dialogue::{Manifest, Piece, Wanted, parts};
use crate::schema::dump::Dumper;
use crate::schema::script::Named;

type Fallible<T> = Result<T, twinlog_replicator::Error>;

const POLL: Duration = Duration::from_millis(20);
const MOST_STREAMS: usize = 8;
/// A migration that is under way makes `pg_dump` give up, or outdates its snapshot.
const DUMP_TRIES: u32 = 8;
const BETWEEN_TRIES: Duration = Duration::from_secs(1);

pub(crate) fn serve_copy(shared: &Shared, channel: &mut Channel) -> Fallible<CopySpan> {
    let streams = channel.receive::<usize>()?.clamp(1, MOST_STREAMS);
    while !shared.flow.lock().is_streaming {
        channel.idle(POLL)?;
    }
    let abandoned = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&abandoned);
    let stopping = shared.interrupt();
    let interrupt: Interrupt = Arc::new(move || flag.load(Ordering::Relaxed) || stopping());
    let (manifest, mut snapshot) = relay(channel, &abandoned, |pieces| {
        let mut tries = 1..DUMP_TRIES;
        let (manifest, snapshot) = loop {
            match describe(shared, &interrupt) {
                Err(Error::Failed(_))
                    if tries.next().is_some() && shared.rest(BETWEEN_TRIES) && !interrupt() => {}
                described => break described?,
            }
        };
        parts(&manifest)
            .into_iter()
            .try_for_each(|part| pieces.send(part))
            .map_err(|_| Error::Interrupted)?;
        Ok((manifest, snapshot))
    })?;
    // No table is locked until the backup can take its rows.
    let Wanted {
        whole,
        by_difference,
    } = channel.receive()?;
    let tables = |ids: Vec<ObjectId>| {
        let table = |id| Some((id, manifest.catalog.tables.get(&id)?));
        ids.into_iter()
            .map(table)
            .collect::<Option<Vec<_>>>()
            .ok_or_else(Channel::unexpected)
    };
    let whole = tables(whole)?;
    relay(channel, &abandoned, |pieces| {
        snapshot.read_tables(whole, streams, pieces)
    })?;
    channel.send(&Piece::End)?;
    channel.receive::<()>()?;
    snapshot.send_differences(tables(by_difference)?, channel)?;
    Ok(manifest.span)
}

/// Reads the database on another thread, so that this one notices if the backup goes.
fn relay<T: Send>(
    channel: &mut Channel,
    abandoned: &AtomicBool,
    read: impl FnOnce(&SyncSender<Piece>) -> Result<T, Error> + Send,
) -> Fallible<T> {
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
        let read = reading.join().unwrap_or(Err(Error::Interrupted));
        sent.and(read.map_err(Into::into))
    })
}

fn describe<'a>(
    shared: &'a Shared,
    interrupt: &'a Interrupt,
) -> Result<(Manifest, Snapshot<'a>), Error> {
    let connect = |purpose| Connection::open(&shared.settings().target, purpose, interrupt);
    let mut keeper = connect(Purpose::Queries)?;
    setup::require_same_database(shared, &mut keeper)?;
    let mut tries = 1..DUMP_TRIES;
    let (as_of, members, lsn) = loop {
        publish(shared, &mut keeper, interrupt)?;
        // No start or end of journaling comes between the members and the entry.
        let mut survey = shared.survey.lock();
        // A call to verify the schema then comes before the copy, which answers it.
        survey.settle(shared)?;
        let mut members = shared.database.members[shared.group.get()]
            .lock()
            .tables
            .clone();
        let as_of = shared.appender.append(Body::Mark(Mark::Barrier));
        drop(survey);
        require_durable(shared, as_of)?;
        let lsn = if shared.takes_snapshots() {
            keeper.json("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT pg_current_wal_lsn() - '0/0'")?
        } else {
            begin_at_a_commit(&mut keeper, connect(Purpose::Replication)?)?
        };
        // A table that was made meanwhile would miss this copy, and need one of its own.
        let namespace = Namespace::read(shared.rules(), &mut keeper)?;
        if pending(shared, &namespace).is_empty() || tries.next().is_none() {
            // The backup skips the statements that have made these.
            let present = BTreeMap::from_iter(namespace.members(shared.group));
            for (id, token) in namespace
                .born(shared.group)
                .filter(|(id, token)| present.get(id) == Some(token))
            {
                members.entry(id).or_insert((token, Vec::new()));
            }
            break (as_of, members, lsn);
        }
        keeper.run("ROLLBACK")?;
    };
    let name = keeper
        .text("SELECT pg_export_snapshot()")?
        .unwrap_or_default();
    let dumper = Dumper::new(&shared.settings().target, &mut keeper)?;
    let catalog = Catalog::read(&mut keeper)?;
    let mut side = connect(Purpose::Queries)?;
    let members = members
        .into_iter()
        .filter(|(id, _)| catalog.tables.contains_key(id));
    let mut named = Named::default();
    let manifest = Manifest {
        members: members.map(|(id, (_, after))| (id, after)).collect(),
        is_accepted: shared.settings().accept_database,
        before_rows: dumper.section(&mut keeper, "pre-data", &name, &mut named)?,
        after_rows: dumper.section(&mut keeper, "post-data", &name, &mut named)?,
        objects: keeper.json("SELECT coalesce(json_agg(name), '[]') FROM twinlog.objects()")?,
        catalog,
        sequences: sequences::read_all(shared, &mut side)?,
        roles: read_roles(&mut keeper)?,
        original_identities: keeper.json(
            "SELECT coalesce(json_object_agg(relation, original), '{}') \
             FROM twinlog.altered JOIN pg_class ON oid = relation",
        )?,
        span: span_from(as_of, shared, &mut side)?,
        lsn,
        version: keeper.version,
        locale: read_locale(&mut keeper)?,
    };
    Ok((
        manifest,
        Snapshot {
            shared,
            interrupt,
            keeper,
            name,
        },
    ))
}

/// It ends where the journal has every commit that was made before the call.
fn span_from(as_of: Sequence, shared: &Shared, side: &mut Connection) -> Result<CopySpan, Error> {
    if shared.takes_snapshots() {
        return Ok(CopySpan { as_of, end: as_of });
    }
    until_journaled(shared, side, None)?;
    let end = shared.appender.written();
    require_durable(shared, end).map(|()| CopySpan { as_of, end })
}

/// Returns the commit LSN up to which the transaction sees every commit, and past which it sees none.
fn begin_at_a_commit(
    keeper: &mut Connection,
    mut replication: Connection,
) -> Result<CommitLsn, Error> {
    let name = format!("twinlog_copy_{}", replication.pid);
    let created =
        slot::create(&mut replication, &name, "TEMPORARY", "export").inspect_err(|_| {
            // While it waits for a transaction, it would not notice that we have gone.
            let _ = keeper.run(&format!("SELECT pg_terminate_backend({})", replication.pid));
        })?;
    keeper.run(&begin_at(&created.snapshot))?;
    Ok(created.consistent_point)
}

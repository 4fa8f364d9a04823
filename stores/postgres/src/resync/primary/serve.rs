//! The primary's half of a copy of the whole database. The application keeps writing throughout.
//!
//! With a journal, it only says where the backup is to begin, and which tables there are at that place. The
//! place comes from a slot of its own. Making that waits out every open transaction, so none straddles it.
//! Where commits wait for the copy itself, the place comes from a [`rewind`] instead.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use twinlog_journal::{Body, CommitLsn, Mark, Sequence};
use twinlog_replicator::{CaptureMode, Channel, CopySpan, QueueStart};

use super::snapshot::{begin_at, serve_snapshot};
use crate::capture::boundary::until_journaled;
use crate::capture::migration::read_roles;
use crate::capture::namespace::Namespace;
use crate::capture::publish::{pending, publish};
use crate::capture::state::Capture;
use crate::capture::{rewind, sequences, setup, slot};
use crate::catalog::{Catalog, read_locale};
use crate::client::Target;
use crate::client::{Connection, Interrupt, Purpose};
use crate::dialogue::{
    Manifest, Schema, SnapshotContents, ToBackup, ToPrimary, expect, send_parts,
};
use crate::digest::count_rows;
use crate::schema::dump::read_definitions;
use crate::schema::synonyms::stored_synonyms;
use crate::threads::watched;
use crate::{Error, Result, StoreResult};

const POLL: Duration = Duration::from_millis(20);
/// A migration that is under way may be in the way of `pg_dump`, or may have made another table.
const TRIES: u32 = 8;
/// A run of DDL can spoil any number of them.
const REWINDS: u32 = 4;
const BETWEEN_TRIES: Duration = Duration::from_secs(1);

pub(crate) fn serve_copy(capture: &Capture, channel: &mut Channel) -> StoreResult<CopySpan> {
    expect(channel, ToPrimary::CopyDatabase)?;
    capture.await_streaming(channel)?;
    let abandoned = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&abandoned);
    let stopping = capture.interrupt();
    let interrupt: Interrupt = Arc::new(move || flag.load(Ordering::Relaxed) || stopping());
    let notice_departure = || {
        let is_open = channel.require_open();
        Ok(is_open.inspect_err(|_| abandoned.store(true, Ordering::Relaxed))?)
    };
    let (manifest, mut exporter) = watched(POLL, notice_departure, || {
        let mut tries = 1..TRIES;
        loop {
            match take_snapshot(capture, &interrupt) {
                Err(Error::Failed(_) | Error::Stale)
                    if tries.next().is_some() && capture.rest(BETWEEN_TRIES) && !interrupt() => {}
                described => return described,
            }
        }
    })?;
    send_parts(channel, &manifest)?;
    let mut request = channel.receive()?;
    if let ToPrimary::CountRows = request {
        let mut reader = Connection::open(capture.target(), Purpose::Queries, &interrupt)?;
        let mut rows = 0;
        for table in (manifest.members.keys()).filter_map(|id| manifest.catalog.tables.get(id)) {
            channel.require_open()?;
            rows += count_rows(&mut reader, table)?.unwrap_or(0);
        }
        channel.send(&ToBackup::Count(Some(rows)))?;
        request = channel.receive()?;
    }
    if !matches!(request, ToPrimary::EndOfTables) {
        serve_snapshot(capture, &mut exporter, &manifest.catalog, request, channel)?;
    }
    Ok(manifest.span)
}

/// As of the snapshot of `connection`. `None` if a lock is in the way.
pub(crate) fn read_schema(target: &Target, connection: &mut Connection) -> Result<Option<Schema>> {
    let Some(definitions) = read_definitions(target, connection)? else {
        return Ok(None);
    };
    Ok(Some(Schema {
        definitions,
        synonyms: stored_synonyms(connection)?,
        original_identities: connection.json(
            "SELECT coalesce(json_object_agg(relation, original), '{}') \
             FROM twinlog.altered JOIN pg_class ON oid = relation",
        )?,
    }))
}

/// The connection is left in a transaction that has the manifest's snapshot.
fn take_snapshot(capture: &Capture, interrupt: &Interrupt) -> Result<(Manifest, Connection)> {
    let connect = |purpose| Connection::open(capture.target(), purpose, interrupt);
    let mut exporter = connect(Purpose::Queries)?;
    setup::require_same_database(capture, &mut exporter)?;
    let mut side = connect(Purpose::Queries)?;
    let mut queue_start =
        (capture.sync_acks.as_ref()).map_or(QueueStart::Lease, |it| it.queue_start());
    let mut rewinds = 0..REWINDS;
    let mut tries = 1..TRIES;
    let (as_of, mut members, lsn) = loop {
        publish(capture, &mut exporter, interrupt)?;
        // No start or end of journaling comes between the members and the entry.
        let mut poller = capture.poller.lock();
        // A call to verify the schema then comes before the copy, which answers it.
        poller.settle(capture)?;
        let mut members = capture.members(capture.group).tables.clone();
        let mut place = None;
        if queue_start == QueueStart::StoreCopy && rewinds.next().is_some() {
            place = rewind::rewind(capture)?;
        }
        if place.is_none() {
            // A commit before a slot's point may still be waiting, and no queue would have it.
            queue_start = QueueStart::Lease;
        }
        let barrier = || capture.appender.append(Body::Mark(Mark::Barrier));
        let as_of = place.map_or_else(barrier, |place| place.as_of);
        drop(poller);
        capture.require_durable(as_of)?;
        let lsn = match (place, capture.mode()) {
            (Some(place), _) => {
                if !rewind::begin_at(capture, place, &mut exporter, &mut side)? {
                    capture.rest(BETWEEN_TRIES);
                    continue;
                }
                place.lsn
            }
            (None, CaptureMode::Journal) => {
                begin_at_a_commit(&mut exporter, connect(Purpose::Replication)?)?
            }
            (None, CaptureMode::Snapshot { .. }) => exporter.json(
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
    let catalog = Catalog::read(&mut exporter)?;
    let mut snapshot = None;
    if !capture.mode().journals_changes() {
        let schema = read_schema(capture.target(), &mut exporter)?;
        let schema = schema.filter(|schema| !schema.definitions.is_partial);
        snapshot = Some(SnapshotContents {
            schema: schema
                .ok_or_else(|| Error::Failed("a migration keeps a table locked".into()))?,
            sequences: sequences::read_all(capture, &mut side)?,
        });
    }
    members.retain(|id, _| catalog.tables.contains_key(id));
    let manifest = Manifest {
        members: members
            .into_iter()
            .map(|(id, (_, after))| (id, after))
            .collect(),
        is_accepted: capture.database.is_accepted,
        catalog,
        snapshot,
        roles: read_roles(&mut exporter)?,
        span: span_from(as_of, capture, &mut side)?,
        lsn,
        queue_start,
        locale: read_locale(&mut exporter)?,
    };
    Ok((manifest, exporter))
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

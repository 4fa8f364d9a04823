//! The primary's half of a copy. The application keeps writing throughout.
//!
//! The snapshot comes from a slot of its own, which makes it exactly a place in the order of
//! commits. Making that slot waits out every open transaction, so none straddles the copy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_journal::{Body, Mark, ObjectId, Sequence};
use twinlog_replicator::state_file::encode;
use twinlog_replicator::{Channel, CopySpan};

use super::dump::Dumper;
use super::publish::{pending, publish};
use super::stream::require_durable;
use super::survey::read_sequences;
use super::{Shared, slot};
use crate::Error;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, Interrupt, Purpose, literal};
use crate::copy::{Manifest, PIECE_BYTES, Piece};

const POLL: Duration = Duration::from_millis(20);
const MOST_STREAMS: usize = 8;

pub(super) fn serve_copy(
    shared: &Shared,
    channel: &mut Channel,
) -> Result<CopySpan, twinlog_replicator::Error> {
    let streams = channel.receive::<usize>()?.clamp(1, MOST_STREAMS);
    while !shared.flow.lock().is_streaming {
        channel.idle(POLL)?;
    }
    let (abandoned, stopping) = (Arc::new(AtomicBool::new(false)), shared.interrupt());
    let flag = Arc::clone(&abandoned);
    let interrupt: Interrupt = Arc::new(move || flag.load(Ordering::Relaxed) || stopping());
    let (pieces, to_send) = sync_channel(streams);
    let copy = Copy {
        shared,
        interrupt,
        pieces,
    };
    // The database is read on other threads, so that this one notices if the backup goes.
    let as_of = std::thread::scope(|scope| {
        let reading = scope.spawn(move || copy.read(streams));
        let sent = loop {
            let step = match to_send.recv_timeout(POLL) {
                Ok(piece) => channel.send(&piece),
                Err(RecvTimeoutError::Timeout) => channel.idle(Duration::ZERO),
                Err(RecvTimeoutError::Disconnected) => break Ok(()),
            };
            if step.is_err() {
                break step;
            }
        };
        abandoned.store(true, Ordering::Relaxed);
        drop(to_send);
        let read = reading.join().unwrap_or(Err(Error::Interrupted));
        sent.and(read.map_err(Into::into))
    })?;
    channel.send(&Piece::End)?;
    Ok(CopySpan { as_of, end: as_of })
}

struct Copy<'a> {
    shared: &'a Shared,
    interrupt: Interrupt,
    pieces: SyncSender<Piece>,
}

fn begin_at(snapshot: &str) -> String {
    format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}",
        literal(snapshot)
    )
}

impl Copy<'_> {
    fn connect(&self, purpose: Purpose) -> Result<Connection, Error> {
        Connection::open(&self.shared.settings.target, purpose, &self.interrupt)
    }

    fn send(&self, piece: Piece) -> Result<(), Error> {
        self.pieces.send(piece).map_err(|_| Error::Interrupted)
    }

    fn read(&self, streams: usize) -> Result<Sequence, Error> {
        // It keeps the snapshot alive, and locks no table.
        let mut keeper = self.connect(Purpose::Queries)?;
        let (manifest, snapshot) = self.describe(&mut keeper)?;
        for piece in encode(&manifest).chunks(PIECE_BYTES).chain([&[][..]]) {
            self.send(Piece::Manifest(piece.to_vec().into()))?;
        }
        let mut tables = Vec::from_iter(&manifest.catalog.tables);
        tables.sort_by_key(|(_, table)| table.pages);
        let streams = streams.min(tables.len());
        let largest_last = Mutex::new(tables);
        let read_tables = || {
            let mut connection = self.connect(Purpose::Queries)?;
            let mut unread = std::iter::from_fn(|| largest_last.lock().pop());
            let read = unread.try_for_each(|(&id, table)| {
                self.read_table(&mut connection, &snapshot, id, table)
            });
            read.inspect_err(|_| largest_last.lock().clear())
        };
        std::thread::scope(|scope| {
            let readers = Vec::from_iter((0..streams).map(|_| scope.spawn(read_tables)));
            readers
                .into_iter()
                .try_for_each(|reader| reader.join().unwrap_or(Err(Error::Interrupted)))
        })?;
        Ok(manifest.as_of)
    }

    fn describe(&self, keeper: &mut Connection) -> Result<(Manifest, String), Error> {
        let shared = self.shared;
        let (as_of, stamp) = loop {
            publish(shared, keeper, &self.interrupt)?;
            let as_of = shared.appender.append(Body::Mark(Mark::Barrier));
            require_durable(shared, as_of)?;
            let mut replication = self.connect(Purpose::Replication)?;
            let name = format!("twinlog_copy_{}", replication.pid);
            let created = slot::create(&mut replication, &name, "TEMPORARY", "export")
                .inspect_err(|_| {
                    // While it waits for a transaction, it would not notice that we have gone.
                    let _ =
                        keeper.run(&format!("SELECT pg_terminate_backend({})", replication.pid));
                })?;
            keeper.run(&begin_at(&created.snapshot))?;
            // A table that was made meanwhile would be copied, and then never change.
            if pending(shared, keeper)?.is_empty() {
                break (as_of, created.consistent_point);
            }
            keeper.run("ROLLBACK")?;
        };
        let snapshot = keeper
            .text("SELECT pg_export_snapshot()")?
            .unwrap_or_default();
        let dumper = Dumper::new(&shared.settings.target, keeper)?;
        let (encoding, database_options) = keeper.json(include_str!("../sql/database.sql"))?;
        let manifest = Manifest {
            roles: dumper.roles()?,
            before_rows: dumper.schema("pre-data", &snapshot)?,
            after_rows: dumper.schema("post-data", &snapshot)?,
            objects: keeper.json("SELECT coalesce(json_agg(name), '[]') FROM twinlog.objects()")?,
            catalog: Catalog::read(keeper)?,
            sequences: read_sequences(&mut self.connect(Purpose::Queries)?)?,
            populated_views: keeper.json(
                "SELECT coalesce(json_agg(oid::bigint ORDER BY oid), '[]') FROM pg_class WHERE relkind = 'm' AND relispopulated",
            )?,
            as_of,
            stamp,
            encoding,
            database_options,
        };
        Ok((manifest, snapshot))
    }

    /// In a transaction of its own, so that the table's lock is held no longer than that.
    fn read_table(
        &self,
        connection: &mut Connection,
        snapshot: &str,
        id: ObjectId,
        table: &Table,
    ) -> Result<(), Error> {
        connection.run(&begin_at(snapshot))?;
        let mut lines = Vec::new();
        let send = |lines: &mut Vec<u8>| {
            let sent = lines
                .chunks(2 * PIECE_BYTES)
                .try_for_each(|piece| self.send(Piece::Rows(id, piece.to_vec().into())));
            lines.clear();
            sent
        };
        connection.copy_out(
            &format!("COPY {} TO STDOUT", table.with_columns()),
            |line| {
                lines.extend_from_slice(line);
                if lines.len() >= PIECE_BYTES {
                    send(&mut lines)
                } else {
                    Ok(())
                }
            },
        )?;
        send(&mut lines)?;
        connection.run("COMMIT").map(drop)
    }
}

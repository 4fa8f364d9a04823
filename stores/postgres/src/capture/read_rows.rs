//! Reads every table as of one snapshot, several at a time.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, channel};
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_journal::ObjectId;

use super::Shared;
use crate::Error;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, Interrupt, Purpose, literal};
use crate::copy::{PIECE_BYTES, Piece};

const WATCH_EVERY: Duration = Duration::from_secs(1);
/// How long a table's copy may keep a TRUNCATE or a migration waiting, and all that queues behind it.
const LONGEST_BLOCK: &str = "5s";
/// After this many copies in a row were overtaken by a TRUNCATE, one is taken as it is. Until the
/// backup gets to that TRUNCATE, the table is then empty there.
const MOST_OVERTAKEN: u32 = 3;

pub(super) struct Snapshot<'a> {
    pub(super) shared: &'a Shared,
    pub(super) interrupt: &'a Interrupt,
    /// Its transaction keeps the snapshot alive, and locks no table.
    pub(super) keeper: Connection,
    pub(super) name: String,
}

pub(super) fn begin_at(snapshot: &str) -> String {
    format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}",
        literal(snapshot)
    )
}

impl Snapshot<'_> {
    pub(super) fn read_tables(
        &mut self,
        catalog: &Catalog,
        streams: usize,
        pieces: &SyncSender<Piece>,
    ) -> Result<(), Error> {
        let (shared, snapshot) = (self.shared, &*self.name);
        let connect =
            |_| Connection::open(&shared.settings.target, Purpose::Queries, self.interrupt);
        let connections = (0..streams.min(catalog.tables.len()))
            .map(connect)
            .collect::<Result<Vec<_>, _>>()?;
        let pids = Vec::from_iter(
            connections
                .iter()
                .map(|connection| connection.pid.to_string()),
        )
        .join(",");
        // Small ones first: those are the ones that are truncated often.
        let mut tables = Vec::from_iter(&catalog.tables);
        tables.sort_by_key(|(_, table)| -table.pages);
        let unread = &Mutex::new(tables);
        let (done, outcomes) = channel();
        let mut outcome = Ok(());
        std::thread::scope(|scope| {
            for (mut connection, done) in connections.into_iter().zip(std::iter::repeat(done)) {
                scope.spawn(move || {
                    let mut tables = std::iter::from_fn(|| unread.lock().pop());
                    let read = tables.try_for_each(|table| {
                        read_table(shared, &mut connection, snapshot, table, pieces)
                    });
                    drop(done.send(read.inspect_err(|_| unread.lock().clear())));
                });
            }
            loop {
                let step = match outcomes.recv_timeout(WATCH_EVERY) {
                    Ok(read) => read,
                    Err(RecvTimeoutError::Timeout) => give_way(&mut self.keeper, &pids),
                    Err(RecvTimeoutError::Disconnected) => break,
                };
                if outcome.is_ok() {
                    outcome = step;
                }
            }
        });
        outcome.inspect(|()| shared.overtaken_copies.store(0, Ordering::Relaxed))
    }
}

/// The application comes first.
fn give_way(keeper: &mut Connection, pids: &str) -> Result<(), Error> {
    let ended = keeper.text(&format!(
        "SELECT pg_terminate_backend(reader) FROM unnest('{{{pids}}}'::int[]) AS reader WHERE EXISTS (SELECT FROM pg_locks \
         WHERE NOT granted AND waitstart < clock_timestamp() - interval '{LONGEST_BLOCK}' \
             AND '{{{pids}}}' && pg_blocking_pids(pid))"
    ))?;
    ended.map_or(Ok(()), |_| {
        Err(Error::Failed(
            "the copy has given way to a statement that needed a table's lock".into(),
        ))
    })
}

/// In a transaction of its own, so that the table's lock is held no longer than that.
fn read_table(
    shared: &Shared,
    connection: &mut Connection,
    snapshot: &str,
    (&id, table): (&ObjectId, &Table),
    pieces: &SyncSender<Piece>,
) -> Result<(), Error> {
    // No snapshot can see what a later TRUNCATE has removed.
    let is_overtaken: bool = connection.json(&format!(
        "{}; LOCK ONLY {1} IN ACCESS SHARE MODE; \
         SELECT to_json(CASE WHEN relfilenode <> pg_relation_filenode(oid) THEN NOT EXISTS (SELECT FROM ONLY {1}) ELSE false END) \
         FROM pg_class WHERE oid = {id}",
        begin_at(snapshot),
        table.sql_name
    ))?;
    if is_overtaken && shared.overtaken_copies.fetch_add(1, Ordering::Relaxed) < MOST_OVERTAKEN {
        return Err(Error::Failed(format!(
            "table:{} was truncated during the copy",
            table.name.escape_debug()
        )));
    }
    let mut lines = Vec::new();
    let send = |lines: &mut Vec<u8>| {
        let sent = lines
            .chunks(2 * PIECE_BYTES)
            .all(|piece| pieces.send(Piece::Rows(id, piece.to_vec().into())).is_ok());
        lines.clear();
        sent.then_some(()).ok_or(Error::Interrupted)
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

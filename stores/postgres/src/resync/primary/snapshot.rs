//! Reads every table as of one snapshot, several at a time.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, channel};
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_journal::ObjectId;
use twinlog_replicator::Channel;

use super::difference::send_difference;
use crate::capture::state::Shared;
use crate::catalog::Table;
use crate::client::{Connection, Interrupt, Purpose, literal};
use crate::dialogue::{PIECE_BYTES, Piece};
use crate::{Error, reading};

const WATCH_EVERY: Duration = Duration::from_millis(100);
/// For this long after DDL, a migration is taken to be under way. It may have a short lock_timeout.
const MIGRATING: Duration = Duration::from_secs(10);
/// How long a table's copy may keep a TRUNCATE or a migration waiting, and all that queues behind it.
const LONGEST_BLOCK: &str = "5s";
/// After this many copies in a row were overtaken by a TRUNCATE, one is taken as it is. Until the
/// backup gets to that TRUNCATE, the table is then empty there.
const MOST_OVERTAKEN: u32 = 3;

pub(crate) struct Snapshot<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) interrupt: &'a Interrupt,
    /// Its transaction keeps the snapshot alive, and locks no table.
    pub(crate) keeper: Connection,
    pub(crate) name: String,
}

pub(crate) fn begin_at(snapshot: &str) -> String {
    format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}",
        literal(snapshot)
    )
}

impl Snapshot<'_> {
    fn connect(&self) -> Result<Connection, Error> {
        let target = &self.shared.settings().target;
        let mut connection = Connection::open(target, Purpose::Queries, self.interrupt)?;
        reading::prepare(&mut connection).map(|()| connection)
    }

    pub(crate) fn read_tables(
        &mut self,
        mut tables: Vec<(ObjectId, &Table)>,
        streams: usize,
        pieces: &SyncSender<Piece>,
    ) -> Result<(), Error> {
        let shared = self.shared;
        let snapshot = &*self.name;
        let connections = (0..streams.min(tables.len()))
            .map(|_| self.connect())
            .collect::<Result<Vec<_>, _>>()?;
        let pids: Vec<_> = connections
            .iter()
            .map(|connection| connection.pid)
            .collect();
        // Small ones first: those are the ones that are truncated often.
        tables.sort_by_key(|(_, table)| -table.pages);
        let unread = &Mutex::new(tables);
        let read_all = |mut connection: Connection| {
            let mut tables = std::iter::from_fn(|| unread.lock().pop());
            let read = tables
                .try_for_each(|table| read_table(shared, &mut connection, snapshot, table, pieces));
            read.inspect_err(|_| unread.lock().clear())
        };
        giving_way(shared, &mut self.keeper, &pids, || {
            std::thread::scope(|scope| {
                let readers: Vec<_> = connections
                    .into_iter()
                    .map(|connection| scope.spawn(|| read_all(connection)))
                    .collect();
                readers
                    .into_iter()
                    .try_for_each(|reader| reader.join().unwrap_or(Err(Error::Interrupted)))
            })
        })
    }

    pub(crate) fn send_differences(
        &mut self,
        tables: Vec<(ObjectId, &Table)>,
        channel: &mut Channel,
    ) -> Result<(), Error> {
        let shared = self.shared;
        let mut connection = self.connect()?;
        giving_way(shared, &mut self.keeper, &[connection.pid], || {
            tables.into_iter().try_for_each(|table| {
                begin_table(shared, &mut connection, &self.name, table)?;
                send_difference(&mut connection, table.1, channel)?;
                connection.run("ROLLBACK").map(drop)
            })
        })?;
        shared.overtaken_copies.store(0, Ordering::Relaxed);
        Ok(())
    }
}

/// Runs `work`, and meanwhile ends any of the sessions `pids` that keeps the application waiting.
pub(crate) fn giving_way(
    shared: &Shared,
    watcher: &mut Connection,
    pids: &[i32],
    work: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let pids = pids
        .iter()
        .map(i32::to_string)
        .collect::<Vec<_>>()
        .join(",");
    let (working, ended) = channel::<()>();
    std::thread::scope(|scope| {
        let watching = scope.spawn(move || {
            while ended.recv_timeout(WATCH_EVERY) == Err(RecvTimeoutError::Timeout) {
                let is_migrating = shared
                    .flow
                    .lock()
                    .last_ddl
                    .is_some_and(|time| time.elapsed() < MIGRATING);
                give_way(
                    watcher,
                    &pids,
                    if is_migrating { "0s" } else { LONGEST_BLOCK },
                )?;
            }
            Ok(())
        });
        let done = work();
        drop(working);
        watching.join().unwrap_or(Err(Error::Interrupted)).and(done)
    })
}

/// The application comes first.
fn give_way(keeper: &mut Connection, pids: &str, timeout: &str) -> Result<(), Error> {
    let ended = keeper.text(&format!(
        "SELECT pg_terminate_backend(reader) FROM unnest('{{{pids}}}'::int[]) AS reader WHERE EXISTS (SELECT FROM pg_locks \
         WHERE NOT granted AND waitstart < clock_timestamp() - interval '{timeout}' \
             AND '{{{pids}}}' && pg_blocking_pids(pid))"
    ))?;
    ended.map_or(Ok(()), |_| {
        Err(Error::Failed(
            "it has given way to a statement that needed a table's lock".into(),
        ))
    })
}

/// In a transaction of its own, so that the table's lock is held no longer than that.
fn begin_table(
    shared: &Shared,
    connection: &mut Connection,
    snapshot: &str,
    (id, table): (ObjectId, &Table),
) -> Result<(), Error> {
    // No snapshot can see what a later TRUNCATE has removed. And a name means what it does now, as these
    // functions show, while the catalogs' rows are those of the snapshot.
    let (has_new_file, is_renamed): (bool, bool) = connection.json(&format!(
        "{}; {} SELECT json_build_array(relfilenode <> pg_relation_filenode(oid), \
             to_regclass({}) <> oid OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = {id} AND attnum > 0 AND NOT attisdropped \
                 AND attname::text IS DISTINCT FROM (pg_identify_object_as_address('pg_class'::regclass, attrelid, attnum)).object_names[3])) \
         FROM pg_class WHERE oid = {id}",
        begin_at(snapshot),
        reading::lock([table].into_iter()),
        literal(&table.sql_name)
    ))?;
    if is_renamed {
        return Err(Error::Failed(format!(
            "table:{} or one of its columns was renamed during the copy",
            table.name.escape_debug()
        )));
    }
    let is_overtaken =
        has_new_file && !table.is_view && !reading::has_rows(connection, &table.sql_name)?;
    if is_overtaken && shared.overtaken_copies.fetch_add(1, Ordering::Relaxed) < MOST_OVERTAKEN {
        return Err(Error::Failed(format!(
            "table:{} was truncated during the copy",
            table.name.escape_debug()
        )));
    }
    Ok(())
}

fn read_table(
    shared: &Shared,
    connection: &mut Connection,
    snapshot: &str,
    (id, table): (ObjectId, &Table),
    pieces: &SyncSender<Piece>,
) -> Result<(), Error> {
    begin_table(shared, connection, snapshot, (id, table))?;
    let mut lines = Vec::new();
    let send = |lines: &mut Vec<u8>| {
        let sent = lines
            .chunks(2 * PIECE_BYTES)
            .all(|piece| pieces.send(Piece::Rows(id, piece.to_vec().into())).is_ok());
        lines.clear();
        sent.then_some(()).ok_or(Error::Interrupted)
    };
    reading::each_line(connection, table, |line| {
        lines.extend_from_slice(line);
        if lines.len() >= PIECE_BYTES {
            send(&mut lines)
        } else {
            Ok(())
        }
    })?;
    send(&mut lines)?;
    connection.run("ROLLBACK").map(drop)
}

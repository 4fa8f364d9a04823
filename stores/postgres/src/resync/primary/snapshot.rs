//! Reads every table as of one snapshot, several at a time.

use std::sync::atomic::Ordering;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use twinlog_journal::ObjectId;
use twinlog_replicator::Channel;

use super::difference::send_difference;
use crate::capture::state::Capture;
use crate::catalog::Table;
use crate::client::{Connection, Interrupt, Purpose, bind, literal, number_array};
use crate::dialogue::{PIECE_BYTES, ToBackup};
use crate::threads::{join, watched};
use crate::{Error, Result, reading};

const WATCH_EVERY: Duration = Duration::from_millis(100);
/// For this long after DDL, a migration is taken to be under way. It may have a short lock_timeout.
const MIGRATING: Duration = Duration::from_secs(10);
/// How long a table's copy may keep a TRUNCATE or a migration waiting, and all that queues behind it.
const LONGEST_BLOCK: &str = "5s";
/// After this many copies in a row were overtaken by a TRUNCATE, one is taken as it is. Until the
/// backup gets to that TRUNCATE, the table is then empty there.
const MOST_OVERTAKEN: u32 = 3;

pub(crate) struct Snapshot<'a> {
    pub(crate) capture: &'a Capture,
    pub(crate) interrupt: &'a Interrupt,
    /// Its transaction keeps the snapshot alive, and locks no table.
    pub(super) exporter: Connection,
    pub(crate) name: String,
}

pub(super) fn begin_at(snapshot: &str) -> String {
    format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}",
        literal(snapshot)
    )
}

impl Snapshot<'_> {
    fn connect(&self) -> Result<Connection> {
        let target = self.capture.target();
        let mut connection = Connection::open(target, Purpose::Queries, self.interrupt)?;
        reading::prepare(&mut connection).map(|()| connection)
    }

    pub(super) fn read_tables(
        &mut self,
        mut tables: Vec<(ObjectId, &Table)>,
        streams: usize,
        pieces: &SyncSender<ToBackup>,
    ) -> Result<()> {
        let capture = self.capture;
        let snapshot = &*self.name;
        let mut connections = Vec::new();
        for _ in 0..streams.min(tables.len()) {
            connections.push(self.connect()?);
        }
        let pids: Vec<_> = connections.iter().map(|reader| reader.pid).collect();
        // Small ones first: those are the ones that are truncated often.
        tables.sort_by_key(|(_, table)| -table.pages);
        let unread = &Mutex::new(tables);
        let read_all = |mut connection: Connection| {
            let mut tables = std::iter::from_fn(|| unread.lock().pop());
            let read = tables.try_for_each(|table| {
                read_table(capture, &mut connection, snapshot, table, pieces)
            });
            read.inspect_err(|_| unread.lock().clear())
        };
        giving_way(capture, &mut self.exporter, &pids, || {
            std::thread::scope(|scope| {
                let spawn = |connection| scope.spawn(|| read_all(connection));
                let readers: Vec<_> = connections.into_iter().map(spawn).collect();
                readers.into_iter().try_for_each(join)
            })
        })
    }

    pub(super) fn send_differences(
        &mut self,
        tables: Vec<(ObjectId, &Table)>,
        channel: &mut Channel,
    ) -> Result<()> {
        let capture = self.capture;
        let mut connection = self.connect()?;
        giving_way(capture, &mut self.exporter, &[connection.pid], || {
            tables.into_iter().try_for_each(|table| {
                begin_table(capture, &mut connection, &self.name, table)?;
                send_difference(&mut connection, table.1, channel)?;
                connection.run("ROLLBACK")
            })
        })?;
        capture.overtaken_copies.store(0, Ordering::Relaxed);
        Ok(())
    }
}

/// Runs `work`, and meanwhile ends any of the sessions `pids` that keeps the application waiting.
pub(crate) fn giving_way(
    capture: &Capture,
    watcher: &mut Connection,
    pids: &[i32],
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let pids = number_array(pids);
    let give_way = || {
        let last_ddl = capture.flow.lock().last_ddl;
        let is_migrating = last_ddl.is_some_and(|time| time.elapsed() < MIGRATING);
        let longest = literal(if is_migrating { "0s" } else { LONGEST_BLOCK });
        let sql = bind(include_str!("../../sql/give_way.sql"), &[&pids, &longest]);
        if watcher.exists(&sql)? {
            return Err(Error::Failed(
                "it has given way to a statement that needed a table's lock".into(),
            ));
        }
        Ok(())
    };
    watched(WATCH_EVERY, give_way, work)
}

#[derive(Deserialize)]
struct SinceSnapshot {
    has_new_file: bool,
    is_renamed: bool,
}

/// In a transaction of its own, so that the table's lock is held no longer than that.
fn begin_table(
    capture: &Capture,
    connection: &mut Connection,
    snapshot: &str,
    (id, table): (ObjectId, &Table),
) -> Result<()> {
    // No snapshot can see what a later TRUNCATE has removed, and a name means what it does now.
    let name = literal(&table.sql_name);
    let check = bind(include_str!("../../sql/since_snapshot.sql"), &[&id, &name]);
    let lock = reading::lock([table].into_iter());
    let since: SinceSnapshot =
        connection.json(&format!("{}; {lock} {check}", begin_at(snapshot)))?;
    if since.is_renamed {
        return Err(Error::Failed(format!(
            "table:{} or one of its columns was renamed during the copy",
            table.name.escape_debug()
        )));
    }
    let is_overtaken =
        since.has_new_file && !table.is_view && !reading::has_rows(connection, &table.sql_name)?;
    if is_overtaken && capture.overtaken_copies.fetch_add(1, Ordering::Relaxed) < MOST_OVERTAKEN {
        return Err(Error::Failed(format!(
            "table:{} was truncated during the copy",
            table.name.escape_debug()
        )));
    }
    Ok(())
}

fn read_table(
    capture: &Capture,
    connection: &mut Connection,
    snapshot: &str,
    (id, table): (ObjectId, &Table),
    pieces: &SyncSender<ToBackup>,
) -> Result<()> {
    begin_table(capture, connection, snapshot, (id, table))?;
    let mut lines = Vec::new();
    let send = |lines: &mut Vec<u8>| {
        for piece in lines.chunks(2 * PIECE_BYTES) {
            let rows = ToBackup::Rows(id, piece.to_vec().into());
            // The relay has ended, and reports its own error in place of this one.
            pieces.send(rows).map_err(|_| Error::Interrupted)?;
        }
        lines.clear();
        Ok::<_, Error>(())
    };
    reading::each_line(connection, table, |line| {
        lines.extend_from_slice(line);
        if lines.len() >= PIECE_BYTES {
            send(&mut lines)?;
        }
        Ok(())
    })?;
    send(&mut lines)?;
    connection.run("ROLLBACK")
}

//! Sends the tables that a backup asks for, one after the other. One that fails affects no other.

use std::time::Duration;

use twinlog_journal::ObjectId;
use twinlog_replicator::Channel;

use super::difference::send_difference;
use crate::capture::state::Capture;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, bind, literal, number_array};
use crate::dialogue::{ToBackup, ToPrimary, Unread, send_parts, unexpected};
use crate::error::code;
use crate::threads::watched;
use crate::{Error, Result};

const WATCH_EVERY: Duration = Duration::from_millis(100);
/// For this long after DDL, a migration is taken to be under way. It may have a short lock_timeout.
const MIGRATING: Duration = Duration::from_secs(10);
/// How long a table's copy may keep a TRUNCATE or a migration waiting, and all that queues behind it.
const LONGEST_BLOCK: &str = "5s";

/// Runs `work`, and meanwhile ends the session `pid` if that keeps the application waiting.
pub(crate) fn giving_way(
    capture: &Capture,
    watcher: &mut Connection,
    pid: i32,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let pids = number_array([pid]);
    let give_way = || {
        let last_ddl = capture.flow.lock().last_ddl;
        let is_migrating = last_ddl.is_some_and(|time| time.elapsed() < MIGRATING);
        let longest = literal(if is_migrating { "0s" } else { LONGEST_BLOCK });
        let sql = bind(include_str!("../../sql/give_way.sql"), &[&pids, &longest]);
        if watcher.exists(&sql)? {
            return Err(Error::GaveWay);
        }
        Ok(())
    };
    watched(WATCH_EVERY, give_way, work)
}

/// `reader` has its snapshot, and has locked the tables of `locked` by their names there.
pub(crate) fn serve_locked_tables(
    capture: &Capture,
    reader: &mut Connection,
    watcher: &mut Connection,
    locked: &Catalog,
    channel: &mut Channel,
) -> Result<()> {
    let oids = locked.tables.keys().filter_map(|id| id.0.try_into().ok());
    let mut catalog = Catalog::read_some(reader, Some(&oids.collect::<Vec<_>>()), reader.version)?;
    (catalog.tables).retain(|id, table| locked.tables[id].sql_name == table.sql_name);
    send_parts(channel, &catalog)?;
    let request = channel.receive()?;
    let pid = reader.pid;
    serve_tables(
        capture,
        watcher,
        pid,
        &catalog,
        request,
        channel,
        |(_, table), has_rows, channel| {
            reader.attempt(|reader| send_difference(reader, table, has_rows, channel))
        },
    )
}

/// `send` reads in the session `pid`. `request` is the backup's first.
pub(super) fn serve_tables(
    capture: &Capture,
    watcher: &mut Connection,
    pid: i32,
    catalog: &Catalog,
    mut request: ToPrimary,
    channel: &mut Channel,
    mut send: impl FnMut((ObjectId, &Table), bool, &mut Channel) -> Result<()>,
) -> Result<()> {
    let served = giving_way(capture, watcher, pid, || {
        while let ToPrimary::Table { id, has_rows } = request {
            let unread = match send(catalog.entry(id).ok_or_else(unexpected)?, has_rows, channel) {
                Ok(()) => None,
                Err(error) if error.has_code(code::UNDEFINED_TABLE) => Some(Unread::Gone),
                Err(Error::Failed(reason)) => Some(Unread::Failed(reason)),
                Err(error) if error.is_rejection() => Some(Unread::Failed(error.to_string())),
                Err(error) => return Err(error),
            };
            if let Some(unread) = unread {
                channel.send(&ToBackup::Unread(unread))?;
            }
            request = channel.receive()?;
        }
        Ok(())
    });
    if let Err(Error::GaveWay) = served {
        channel.send(&ToBackup::Unread(Unread::GaveWay))?;
    }
    served
}

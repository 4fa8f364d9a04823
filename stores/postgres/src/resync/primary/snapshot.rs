//! Reads table after table as of one exported snapshot, for a group that takes snapshots.

use std::sync::atomic::Ordering;

use serde::Deserialize;
use twinlog_journal::ObjectId;
use twinlog_replicator::Channel;

use super::difference::send_difference;
use super::tables::serve_tables;
use crate::capture::state::Capture;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, Purpose, bind, literal};
use crate::dialogue::ToPrimary;
use crate::{Error, Result, reading};

/// After this many copies in a row were overtaken by a TRUNCATE, one is taken as it is. Until the
/// next snapshot, the table is then empty on the backup.
const MOST_OVERTAKEN: u32 = 3;

pub(crate) fn begin_at(snapshot: &str) -> String {
    format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {}",
        literal(snapshot)
    )
}

/// The transaction of `exporter` keeps the snapshot alive, and locks no table. `request` is the backup's first.
pub(super) fn serve_snapshot(
    capture: &Capture,
    exporter: &mut Connection,
    catalog: &Catalog,
    request: ToPrimary,
    channel: &mut Channel,
) -> Result<()> {
    let snapshot = exporter.string("SELECT pg_export_snapshot()")?;
    let mut reader = capture.connect(Purpose::Queries)?;
    reading::prepare(&mut reader, None)?;
    let overtaken = capture.overtaken_copies.load(Ordering::Relaxed);
    let pid = reader.pid;
    serve_tables(
        capture,
        exporter,
        pid,
        catalog,
        request,
        channel,
        |table, has_rows, channel| {
            let sent = begin_table(capture, &mut reader, &snapshot, table)
                .and_then(|()| send_difference(&mut reader, table.1, has_rows, channel));
            if !matches!(sent, Err(Error::Replication(_))) {
                reader.run("ROLLBACK")?;
            }
            sent
        },
    )?;
    if capture.overtaken_copies.load(Ordering::Relaxed) == overtaken || overtaken >= MOST_OVERTAKEN
    {
        capture.overtaken_copies.store(0, Ordering::Relaxed);
    }
    Ok(())
}

#[derive(Deserialize)]
pub(crate) struct SinceSnapshot {
    /// Absent if it has been dropped.
    pub(crate) has_new_file: Option<bool>,
    pub(crate) is_renamed: bool,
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
    let is_overtaken = since.has_new_file == Some(true)
        && !table.is_view
        && !reading::has_rows(connection, &table.sql_name)?;
    if is_overtaken && capture.overtaken_copies.fetch_add(1, Ordering::Relaxed) < MOST_OVERTAKEN {
        return Err(Error::Failed(format!(
            "table:{} was truncated during the copy",
            table.name.escape_debug()
        )));
    }
    Ok(())
}

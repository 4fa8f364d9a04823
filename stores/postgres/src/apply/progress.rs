//! What a backup records of its progress. Each statement here runs in the transaction whose
//! work it records, so the records are never ahead of the rows, nor behind them.

use serde::Deserialize;
use twinlog_journal::{CommitLsn, Sequence};
use twinlog_replicator::{OutOfOrder, Record, Watermark};

use crate::Result;
use crate::catalog::Table;
use crate::client::{Connection, bind, json_literal, lsn, text_array};

/// A row of `twinlog_applied`.
#[derive(Deserialize)]
struct AppliedRow {
    worker: u32,
    workers: u32,
    share: CommitLsn,
    level: CommitLsn,
    needed_after: Sequence,
    entry: Sequence,
    taken: Option<OutOfOrder>,
}

/// `group` is a literal.
pub(crate) fn read_records(connection: &mut Connection, group: &str) -> Result<Vec<Record>> {
    let rows: Vec<AppliedRow> = connection.list(&format!(
        "SELECT to_json(applied) FROM (SELECT worker, workers, share - '0/0' AS share, level - '0/0' AS level, \
         needed_after, entry, taken FROM information_schema.twinlog_applied WHERE group_name = {group}) AS applied"
    ))?;
    let record = |row: AppliedRow| Record {
        worker: row.worker,
        workers: row.workers,
        worker_lsn: row.share,
        low_water: Watermark {
            lsn: row.level,
            needed_after: row.needed_after,
            position: row.entry,
        },
        early: row.taken,
    };
    Ok(rows.into_iter().map(record).collect())
}

/// The statement that stores a record. `group` is a literal.
pub(super) fn store_record(group: &str, record: &Record) -> String {
    let taken = record.early.as_ref().and_then(|all| json_literal(all).ok());
    bind(
        include_str!("../sql/store_record.sql"),
        &[
            &group,
            &record.worker,
            &record.workers,
            &lsn(record.worker_lsn),
            &lsn(record.low_water.lsn),
            &record.low_water.needed_after,
            &record.low_water.position,
            &taken.unwrap_or("NULL".into()),
        ],
    )
}

/// The statements that put `record` in place of all that a group has recorded. `group` is a literal.
pub(crate) fn restart_progress(group: &str, record: Option<&Record>) -> String {
    let position = record.map(|record| record.low_water.position);
    let stored = record.map(|record| store_record(group, record));
    format!(
        "DELETE FROM information_schema.twinlog_drained WHERE group_name = {group}; DELETE FROM information_schema.twinlog_applied WHERE group_name = {group}; \
         UPDATE information_schema.twinlog_groups SET members_as_of = {} WHERE name = {group}; {}",
        position.unwrap_or_default(),
        stored.unwrap_or_default()
    )
}

/// The statement that keeps tables from counting as new, should this node become the primary. One
/// that no group carries then stays so. `group` is a literal.
pub(crate) fn note_known<'a>(group: &str, tables: impl IntoIterator<Item = &'a Table>) -> String {
    let names = text_array(tables.into_iter().map(|table| &table.sql_name));
    format!(
        "SELECT twinlog.note('table', relation::oid::text, jsonb_build_object('group', {group})) \
         FROM unnest({names}) AS name, to_regclass(name) AS relation \
         WHERE relation IS NOT NULL AND twinlog.noted('table', relation::oid::text) IS NULL;"
    )
}

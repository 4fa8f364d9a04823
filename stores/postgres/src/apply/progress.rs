//! The statements that record how far a group has been applied.

use twinlog_replicator::Record;

use crate::catalog::Table;
use crate::client::{literal, lsn};

/// The statement that stores a record. `group` is a literal.
pub(crate) fn store_record(
    group: &str,
    Record {
        worker,
        workers,
        share,
        level,
        taken,
    }: &Record,
) -> String {
    let taken = taken
        .as_ref()
        .and_then(|taken| serde_json::to_string(taken).ok());
    format!(
        "INSERT INTO information_schema.twinlog_applied VALUES ({group}, {worker}, {workers}, '{}', '{}', {}, {}, clock_timestamp(), {}) \
         ON CONFLICT (group_name, worker) DO UPDATE SET (workers, share, level, needed_after, entry, updated_at, taken) = \
         (excluded.workers, excluded.share, excluded.level, excluded.needed_after, excluded.entry, excluded.updated_at, excluded.taken);",
        lsn(*share),
        lsn(level.lsn),
        level.needed_after,
        level.position,
        taken.map_or("NULL".into(), |taken| literal(&taken))
    )
}

/// The statements that put `record` in place of all that a group has recorded. `group` is a literal.
pub(crate) fn restart_progress(group: &str, record: Option<&Record>) -> String {
    format!(
        "DELETE FROM information_schema.twinlog_drained WHERE group_name = {group}; DELETE FROM information_schema.twinlog_applied WHERE group_name = {group}; \
         UPDATE information_schema.twinlog_groups SET members_as_of = {} WHERE name = {group}; {}",
        record
            .map(|record| record.level.position)
            .unwrap_or_default(),
        record
            .map(|record| store_record(group, record))
            .unwrap_or_default()
    )
}

/// By their names here, since the primary's may have changed while it listed them.
pub(crate) const NOTE_OBJECTS: &str = "UPDATE information_schema.twinlog_node SET objects = \
    ARRAY(SELECT name FROM twinlog.objects() WHERE (classid, objid) NOT IN (TABLE information_schema.twinlog_own))";

/// The schema is as a copy has made it, and has the objects that were noted then.
pub(crate) const COPIED: &str = "copied";

pub(crate) const REPLAYED: &str = "replayed";

/// The statement that keeps tables from counting as new, should this node become the primary. One
/// that no group carries then stays so. `group` is a literal.
pub(crate) fn note_known<'a>(group: &str, tables: impl IntoIterator<Item = &'a Table>) -> String {
    let names = tables
        .into_iter()
        .map(|table| literal(&table.sql_name))
        .collect::<Vec<_>>()
        .join(", ");
    format!(
        "SELECT twinlog.note('table', relation::oid::text, jsonb_build_object('group', {group})) \
         FROM unnest(ARRAY[{names}]::text[]) AS name, to_regclass(name) AS relation \
         WHERE relation IS NOT NULL AND twinlog.noted('table', relation::oid::text) IS NULL;"
    )
}

//! The statements that record how far a group has been applied.

use twinlog_replicator::Record;

use crate::client::{literal, lsn};

/// The statement that stores a record. `group` is a literal.
pub(super) fn store_record(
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
pub(super) fn restart_progress(group: &str, record: Option<&Record>) -> String {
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

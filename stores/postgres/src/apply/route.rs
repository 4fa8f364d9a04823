//! Decides which changes may be applied side by side, and which must keep their order.

use twinlog_journal::ObjectId;
use twinlog_replicator::Route;

use super::net::key_of;
use crate::catalog::Table;
use crate::change::Cell;

/// Rows of one table are independent only if nothing but their keys can make them collide.
pub(crate) fn route_row(id: ObjectId, table: &Table, old: &[Cell<'_>], new: &[Cell<'_>]) -> Route {
    let of_table = crc32c::crc32c(&id.0.to_le_bytes());
    if table.has_other_unique || !table.key().all(|(_, column)| column.is_plain) {
        return Route::Hashed(of_table);
    }
    let old = key_of(table, old);
    let new = key_of(table, new);
    if old
        .iter()
        .zip(&new)
        .any(|(old, new)| old != new && *new != Cell::Unchanged)
    {
        return Route::Ordered;
    }
    let texts = old.iter().filter_map(|cell| cell.text());
    Route::Hashed(texts.fold(of_table, crc32c::crc32c_append))
}

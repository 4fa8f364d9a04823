//! Decides which changes may be applied side by side, and which must keep their order.

use crc_fast::{CrcAlgorithm, Digest};
use twinlog_journal::ObjectId;
use twinlog_replicator::Route;
use twinlog_replicator::state_file::decode;

use super::net::key_of;
use super::state::BackupGroup;
use crate::catalog::{Catalog, Table};
use crate::change::{Cell, TableChange};

/// Rows of one table are independent only if nothing but their keys can make them collide.
fn route_row(id: ObjectId, table: &Table, old: &[Cell<'_>], new: &[Cell<'_>]) -> Route {
    let mut hash = Digest::new(CrcAlgorithm::Crc32Iscsi);
    hash.update(&id.0.to_le_bytes());
    if table.has_other_unique || !table.key().all(|(_, column)| column.is_plain) {
        return Route::Hashed(hash.finalize() as u32);
    }
    let old = key_of(table, old);
    let new = key_of(table, new);
    let changes = |(old, new): (&Cell<'_>, &Cell<'_>)| old != new && *new != Cell::Unchanged;
    if old.iter().zip(&new).any(changes) {
        return Route::Ordered;
    }
    let texts = old.iter().filter_map(|cell| cell.text());
    texts.for_each(|text| hash.update(text));
    Route::Hashed(hash.finalize() as u32)
}

pub(crate) fn route(
    backup: &BackupGroup,
    catalog: &Catalog,
    id: ObjectId,
    payload: &[u8],
) -> Route {
    let Some(change) = decode(payload) else {
        return Route::Copy;
    };
    let (old, new) = match &change {
        TableChange::Insert(row) | TableChange::Delete(row) => (row, row),
        TableChange::Update { old, new } => (old.as_ref().unwrap_or(new), new),
        TableChange::Sequence(_) | TableChange::Verify(_) => return Route::Hashed(id.0 as u32),
        TableChange::Refresh { .. }
        | TableChange::Refreshed { .. }
        | TableChange::Roles { .. }
        | TableChange::Overlap => return Route::Exclusive,
        TableChange::Truncate(_) if catalog.awaits_definition(id) => return Route::Unknown,
        TableChange::Truncate(_) => return Route::Exclusive,
        TableChange::Ddl(_) | TableChange::Unsent(_) => return Route::Schema,
        TableChange::Schema => return Route::Copy,
    };
    match catalog.tables.get(&id) {
        None => Route::Unknown,
        Some(table) if table.is_outdated => Route::Unknown,
        // A procedure may touch anything.
        Some(table) if backup.has_procedures(table) => Route::Ordered,
        Some(table) => route_row(id, table, old, new),
    }
}

//! Keeps track of the materialized views whose rows are still to be fetched from the primary.
//!
//! Such a view only lags, so it holds up no failover. It is noted as stale within the transaction that
//! has refreshed it, and a node that takes over refreshes those itself.

use twinlog_journal::ObjectId;
use twinlog_replicator::FlagCause;

use super::state::BackupGroup;
use crate::Result;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, literal};

/// The name of a view's note, in SQL.
fn key(view: &Table) -> String {
    format!("{}::regclass::oid::text", literal(&view.sql_name))
}

pub(super) fn note_stale(
    backup: &BackupGroup,
    connection: &mut Connection,
    catalog: &Catalog,
    id: ObjectId,
    is_populated: bool,
) -> Result<()> {
    if backup.views(catalog).all(|carried| carried != id) {
        return Ok(());
    }
    let view = &catalog.tables[&id];
    *backup.refreshes.lock().entry(id).or_default() += 1;
    connection.run(&format!(
        "SELECT twinlog.note('stale view', {}, to_jsonb({is_populated}))",
        key(view)
    ))?;
    let reason = format!("{} has been refreshed", view.object_name());
    backup.flag(id, FlagCause::Unverified, &reason);
    Ok(backup.context.states.sync()?)
}

/// The statement for a view that has the primary's rows.
pub(crate) fn note_fresh(view: &Table) -> String {
    format!("SELECT twinlog.note('stale view', {}, NULL);", key(view))
}

/// The same, for a snapshot.
pub(crate) fn note_all_fresh(backup: &BackupGroup) -> &'static str {
    if backup.is_keeper() {
        "SELECT twinlog.note('stale view', name, NULL) FROM twinlog.notes('stale view');"
    } else {
        ""
    }
}

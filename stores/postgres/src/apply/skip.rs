//! Goes on past a statement that this group does not replay. It costs only the tables that it is about.

use std::collections::BTreeSet;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::DeleteGuard;

use super::dependents::Basis;
use super::state::{BackupGroup, View};
use crate::Result;
use crate::catalog::Table;
use crate::client::{Connection, bind, text_array};
use crate::schema::ddl::Ddl;
use crate::schema::statements::{Backslash, split};

/// The kinds of objects that a generated column can call on, as statements' tags have them.
const COMPUTING: [&str; 4] = ["FUNCTION", "ROUTINE", "EXTENSION", "TEXT SEARCH"];

/// Whether it has two words in a row, outside quotes.
fn says(ddl: &Ddl, first: &str, second: &str) -> bool {
    let all = split(&ddl.statement, Backslash::Plain).unwrap_or_default();
    (all.iter()).any(|statement| statement.position_of_pair(first, second).is_some())
}

/// Whether later rows still fit the tables that it names, and no stored row has changed.
fn spares_rows(ddl: &Ddl) -> bool {
    matches!(&*ddl.tag, "CREATE INDEX" | "COMMENT" | "SECURITY LABEL")
        || says(ddl, "ATTACH", "PARTITION")
        || says(ddl, "DETACH", "PARTITION")
}

/// Nobody replays it, or its replay has failed. A repair of the definitions takes its place.
pub(super) fn skip(
    backup: &BackupGroup,
    connection: &mut Connection,
    ddl: &Ddl,
    reason: &str,
) -> Result<View> {
    let reason = format!("{} cannot be replayed: {reason}", ddl.tag);
    tracing::info!("group {}: {reason}", backup.group.name);
    backup.request_definitions(&reason, DeleteGuard::Off)?;
    revise(backup, connection, ddl, &reason)
}

/// Another group replays it.
pub(super) fn pass_over(
    backup: &BackupGroup,
    connection: &mut Connection,
    ddl: &Ddl,
) -> Result<View> {
    let reason = format!("another group has replayed {}", ddl.tag);
    let mut view = revise(backup, connection, ddl, &reason)?;
    let is_named = |id: &ObjectId| ddl.relations.iter().any(|named| named.id == *id);
    let members = &view.members;
    if (members.iter()).any(|id| is_named(id) && view.catalog.awaits_definition(*id)) {
        backup.request_pairing(&reason, DeleteGuard::Off);
    }
    // Nothing here could keep their entries right.
    let catalog = Arc::make_mut(&mut view.catalog);
    (catalog.tables).retain(|id, _| members.contains(id) || !is_named(id));
    Ok(view)
}

fn revise(
    backup: &BackupGroup,
    connection: &mut Connection,
    ddl: &Ddl,
    reason: &str,
) -> Result<View> {
    let mut view = backup.view();
    for id in &ddl.dropped {
        // The journal accounts for its rows. If something needs it, the repair drops it.
        if let Some(table) = view.member(*id).filter(|table| !table.is_view) {
            let statement = format!("DROP TABLE IF EXISTS {}", table.sql_name);
            match connection.attempt(|connection| connection.run(&statement)) {
                Err(error) if !error.is_rejection() => return Err(error),
                _ => {}
            }
        }
        view.forget(*id);
    }
    view.admit_born(ddl, &backup.group.name);
    let catalog = Arc::make_mut(&mut view.catalog);
    for sequence in ddl.relations.iter().filter(|named| named.is_sequence) {
        (catalog.others).insert(sequence.id, sequence.sql_name.clone());
    }
    let family = family(connection, &view, ddl)?;
    if !spares_rows(ddl) {
        let is_of_family =
            |(id, table): (&ObjectId, &Table)| family.contains(&table.sql_name).then_some(*id);
        let mut ids: BTreeSet<_> = view
            .catalog
            .tables
            .iter()
            .filter_map(is_of_family)
            .collect();
        ids.extend(ddl.relations.iter().map(|named| named.id));
        for id in ids {
            backup.outdate(&mut view, id, reason, DeleteGuard::Off);
        }
    }
    if may_change_values(connection, ddl, &family)? {
        backup.doubt_dependents(&view, Basis::Types, reason);
    }
    if COMPUTING.iter().any(|kind| ddl.tag.contains(kind)) {
        backup.doubt_dependents(&view, Basis::Functions, reason);
    }
    Ok(view)
}

/// Whether a stored value of a user's type may read otherwise after it.
fn may_change_values(
    connection: &mut Connection,
    ddl: &Ddl,
    family: &BTreeSet<String>,
) -> Result<bool> {
    match &*ddl.tag {
        "ALTER TYPE" => Ok(!says(ddl, "ADD", "VALUE") && !says(ddl, "OWNER", "TO")),
        "ALTER EXTENSION" => Ok(true),
        _ if family.is_empty() => Ok(false),
        _ => {
            let template = include_str!("../sql/row_type_is_used.sql");
            connection.exists(&bind(template, &[&text_array(family)]))
        }
    }
}

/// The names here of the relations whose columns it may have changed.
fn family(connection: &mut Connection, view: &View, ddl: &Ddl) -> Result<BTreeSet<String>> {
    if !matches!(
        &*ddl.tag,
        "ALTER TABLE" | "ALTER FOREIGN TABLE" | "ALTER TYPE"
    ) {
        return Ok(BTreeSet::new());
    }
    let names = ddl.relations.iter().map(|named| {
        let here = view.catalog.tables.get(&named.id);
        here.map_or(&named.sql_name, |table| &table.sql_name)
    });
    let query = bind(include_str!("../sql/family.sql"), &[&text_array(names)]);
    Ok(connection.list(&query)?.into_iter().collect())
}

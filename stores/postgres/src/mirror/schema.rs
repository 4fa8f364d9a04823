//! Replaces the backup's schema with the primary's, within a copy's transaction.

use twinlog_journal::ObjectId;

use super::guard;
use super::relations::refresh;
use crate::Error;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, literal};
use crate::copy::Manifest;
use crate::fence::FENCE;

/// By their names here, since the primary's may have changed while it listed them.
pub(super) const NOTE_OBJECTS: &str = "UPDATE twinlog.node SET objects = \
    ARRAY(SELECT name FROM twinlog.objects() WHERE (classid, objid) NOT IN (TABLE twinlog.own))";
/// In place of a digest, once the schema is no longer what a copy made.
pub(super) const REPLAYED: &str = "replayed";

/// It leaves out what twinlog itself changes when it starts to journal a table.
pub(super) fn digest(manifest: &Manifest) -> String {
    let lines = manifest
        .before_rows
        .lines()
        .chain(manifest.after_rows.lines());
    let mut hasher = blake3::Hasher::new();
    let mut follows_identity = false;
    for line in lines {
        let is_identity =
            line.starts_with("ALTER TABLE ONLY ") && line.ends_with(" REPLICA IDENTITY FULL;");
        if !(is_identity || (follows_identity && line.is_empty())) {
            hasher.update(line.as_bytes()).update(b"\n");
        }
        follows_identity = is_identity;
    }
    hasher.finalize().to_string()
}

/// The statement that keeps tables from counting as new, should this node become the primary. One
/// that no group carries then stays so. `group` is a literal.
pub(super) fn note_known<'a>(group: &str, tables: impl IntoIterator<Item = &'a Table>) -> String {
    let names = Vec::from_iter(tables.into_iter().map(|table| literal(&table.sql_name))).join(", ");
    format!(
        "INSERT INTO twinlog.known SELECT relation, {group} FROM unnest(ARRAY[{names}]::text[]) AS name, to_regclass(name) AS relation \
         WHERE relation IS NOT NULL ON CONFLICT DO NOTHING;"
    )
}

/// So that `twinlog uninstall` can set them back on this node too.
pub(super) fn note_identities(
    connection: &mut Connection,
    manifest: &Manifest,
) -> Result<(), Error> {
    let notes = manifest.original_identities.iter().map(|(table, original)| {
        let (table, original) = (literal(table), literal(original));
        format!("SELECT twinlog.note_identity(id, {original}) FROM to_regclass({table}) AS id WHERE id IS NOT NULL;")
    });
    let forget = "DELETE FROM twinlog.altered WHERE what = 'replica identity';";
    connection
        .run(&(forget.to_owned() + &String::from_iter(notes)))
        .map(drop)
}

/// Makes all but the indexes and constraints.
pub(super) fn begin(connection: &mut Connection, manifest: &Manifest) -> Result<(), Error> {
    let names = Vec::from_iter(manifest.objects.iter().map(|name| literal(name)));
    let objects = format!("ARRAY[{}]::text[]", names.join(", "));
    // Statements may have been replayed since.
    connection.run(&format!(
        "{NOTE_OBJECTS} WHERE schema_digest = '{REPLAYED}'"
    ))?;
    guard::require_no_namesake(connection, &objects)?;
    connection.run(&format!(
        "SELECT twinlog.drop_objects((SELECT objects FROM twinlog.node) || {objects}); UPDATE twinlog.node SET objects = {objects}"
    ))?;
    connection
        .run("DELETE FROM twinlog.own; INSERT INTO twinlog.own SELECT classid, objid FROM twinlog.objects()")?;
    connection.run(include_str!("../sql/reset_rights.sql"))?;
    connection.run(&manifest.before_rows)?;
    connection.run(NOTE_OBJECTS)?;
    connection.run(FENCE).map(drop)
}

pub(super) fn finish(connection: &mut Connection, manifest: &Manifest) -> Result<(), Error> {
    connection.run(&manifest.after_rows)?;
    connection.run(NOTE_OBJECTS).map(drop)
}

/// The rows of tables that this copy does not bring, kept as text while the schema is replaced.
pub(super) struct Stash<'a>(Vec<(ObjectId, &'a Table, &'a Table)>);

impl<'a> Stash<'a> {
    pub(super) fn take(
        connection: &mut Connection,
        old: &'a Catalog,
        new: &'a Catalog,
        copied: &[ObjectId],
    ) -> Result<Self, Error> {
        let (mut kept, is_renumbered) = (Vec::new(), old.origin != new.origin);
        for (&id, new) in new.tables.iter().filter(|(id, _)| !copied.contains(id)) {
            let namesake = || old.tables.values().find(|old| old.sql_name == new.sql_name);
            let Some(old) = (if is_renumbered {
                namesake()
            } else {
                old.tables.get(&id)
            }) else {
                continue;
            };
            let columns = Vec::from_iter(
                old.stored()
                    .map(|(_, column)| format!("{0}::text AS {0}", column.name)),
            )
            .join(", ");
            let stash = format!(
                "CREATE TEMP TABLE twinlog_stash_{id} ON COMMIT DROP AS SELECT {columns} FROM ONLY {}",
                old.sql_name
            );
            if tolerating(connection, new, |connection| {
                connection
                    .run(&format!(
                        "{stash}; GRANT SELECT ON pg_temp.twinlog_stash_{id} TO PUBLIC"
                    ))
                    .map(drop)
            })? {
                kept.push((id, old, new));
            }
        }
        Ok(Self(kept))
    }

    /// Into the columns that have kept their names.
    pub(super) fn restore(self, connection: &mut Connection) -> Result<(), Error> {
        for (id, old, new) in self.0 {
            let common = new
                .stored()
                .map(|(_, column)| column)
                .filter(|column| old.stored().any(|(_, other)| other.name == column.name));
            let (names, values): (Vec<_>, Vec<_>) = common
                .map(|column| {
                    (
                        &*column.name,
                        format!("{}::{}", column.name, column.type_name),
                    )
                })
                .unzip();
            let (table, names, values) = (&new.sql_name, names.join(", "), values.join(", "));
            let restore = [
                format!("DELETE FROM ONLY {table}"),
                format!(
                    "INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM pg_temp.twinlog_stash_{id}"
                ),
            ];
            tolerating(connection, new, |connection| {
                restore.iter().try_for_each(|sql| {
                    super::owner::write(connection, new, sql, Vec::new()).map(drop)
                })
            })?;
        }
        Ok(())
    }
}

fn tolerating(
    connection: &mut Connection,
    table: &Table,
    work: impl FnOnce(&mut Connection) -> Result<(), Error>,
) -> Result<bool, Error> {
    match connection.attempt(work) {
        Err(error) if error.is_rejection() => {
            tracing::warn!(
                "the old rows of {} do not fit the new schema, and are dropped: {error}",
                table.object_name()
            );
            Ok(false)
        }
        other => other.map(|()| true),
    }
}

/// One view may need another, and one that cannot be computed must not hold up the tables.
pub(super) fn refresh_views(connection: &mut Connection, manifest: &Manifest) -> Result<(), Error> {
    let (catalog, mut stale) = (&manifest.catalog, manifest.populated_views.clone());
    for &view in &stale {
        refresh(connection, catalog, view, false)?;
    }
    loop {
        let mut failed = Vec::new();
        for &view in &stale {
            match connection.attempt(|connection| refresh(connection, catalog, view, true)) {
                Err(error) if error.is_rejection() => failed.push((view, error)),
                other => other?,
            }
        }
        if failed.len() == stale.len() {
            for (view, error) in failed {
                tracing::warn!(
                    "the materialized view {} is left unpopulated: {error}",
                    catalog.others[&view]
                );
            }
            return Ok(());
        }
        stale = failed.into_iter().map(|(view, _)| view).collect();
    }
}

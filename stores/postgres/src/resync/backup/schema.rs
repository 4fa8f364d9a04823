//! Replaces the backup's schema with the primary's, within a copy's transaction.

use twinlog_journal::ObjectId;

use super::database;
use crate::apply::owner;
use crate::apply::progress::{NOTE_OBJECTS, REPLAYED};
use crate::catalog::{Catalog, Fields, Table};
use crate::client::{Connection, Parameter, literal, text_array};
use crate::dialogue::Manifest;
use crate::error::code;
use crate::fence::{FENCE, OPEN_LARGE_OBJECTS};
use crate::reading::has_rows;
use crate::schema::script::DumpEntry;
use crate::{Error, Result};

/// So that `twinlog uninstall` can set them back on this node too.
pub(super) fn note_identities(connection: &mut Connection, manifest: &Manifest) -> Result<()> {
    let mut sql = "SELECT twinlog.note('replica identity', name, NULL) FROM twinlog.notes('replica identity');".to_owned();
    for (table, original) in &manifest.original_identities {
        sql += &format!(
            "SELECT twinlog.note_identity(id, {}) FROM to_regclass({}) AS id WHERE id IS NOT NULL;",
            literal(original),
            literal(table)
        );
    }
    connection.run(&sql)
}

fn restore(connection: &mut Connection, entries: &[DumpEntry]) -> Result<()> {
    let tablespaces = database::tablespaces(connection)?;
    let steps: Vec<_> = (entries.iter())
        .flat_map(|entry| entry.steps(&tablespaces))
        .collect();
    let kinds = steps.iter().map(|step| Some(step.kind.as_bytes()));
    let statements = steps.iter().map(|step| Some(&*step.sql));
    let arguments = [
        Parameter::Array(kinds.collect()),
        Parameter::Bytes(statements.collect()),
    ];
    connection
        .execute("SELECT twinlog.restore($1, $2)", &arguments)
        .map(drop)
}

/// Brings the list of the objects that came from the primary up to date with the statements that have
/// been replayed since the last copy.
pub(super) fn note_replayed(connection: &mut Connection) -> Result<()> {
    let note = format!("{NOTE_OBJECTS} WHERE schema_state = '{REPLAYED}'");
    connection.run(&note)
}

/// Drops the objects on that list, and makes all but the indexes and constraints.
pub(crate) fn begin(connection: &mut Connection, manifest: &Manifest) -> Result<()> {
    let objects = text_array(&manifest.objects);
    require_no_own_table(connection, &objects)?;
    connection.run(&format!(
        "SELECT twinlog.drop_objects((SELECT objects FROM information_schema.twinlog_node) || {objects}); UPDATE information_schema.twinlog_node SET objects = {objects}"
    ))?;
    connection
        .run("DELETE FROM information_schema.twinlog_own; INSERT INTO information_schema.twinlog_own SELECT classid, objid FROM twinlog.objects()")?;
    connection.run(OPEN_LARGE_OBJECTS)?;
    connection.run(include_str!("../../sql/reset_rights.sql"))?;
    restore(connection, &manifest.before_rows)?;
    connection.run(NOTE_OBJECTS)?;
    connection.run(FENCE)
}

/// An extension may have filled the table.
pub(super) fn empty(connection: &mut Connection, table: &Table) -> Result<()> {
    match connection.run(&format!("DELETE FROM ONLY {}", table.sql_name)) {
        Err(error) if error.has_code(code::UNDEFINED_TABLE) => Err(Error::Unsuitable(format!(
            "{} belongs to an extension whose script does not make it, so no dump has it; on the \
             primary, run ALTER EXTENSION … DROP TABLE {}",
            table.object_name(),
            table.sql_name.escape_debug()
        ))),
        emptied => emptied,
    }
}

pub(crate) fn finish(connection: &mut Connection, manifest: &Manifest) -> Result<()> {
    restore(connection, &manifest.after_rows)?;
    connection.run(NOTE_OBJECTS)
}

/// The rows of tables that this copy does not bring, kept as text while the schema is replaced.
pub(crate) struct Stash<'a>(Vec<(ObjectId, &'a Table, &'a Table)>);

impl<'a> Stash<'a> {
    pub(crate) fn take(
        connection: &mut Connection,
        old: &'a Catalog,
        new: &'a Catalog,
        copied: &[ObjectId],
    ) -> Result<Self> {
        let mut kept = Vec::new();
        let is_renumbered = old.origin != new.origin;
        for (&id, new) in &new.tables {
            if copied.contains(&id) || new.is_view {
                continue;
            }
            let old = if is_renumbered {
                old.by_sql_name(&new.sql_name)
            } else {
                old.tables.get(&id)
            };
            let Some(old) = old else { continue };
            let fields = common_fields(old, new);
            let name = format!("twinlog_stash_{id}");
            let texts: Vec<_> = (fields.columns.iter())
                .map(|(column, _)| format!("{column}::twinlog.literal::text"))
                .collect();
            let stash = format!(
                "INSERT INTO pg_temp.{name} SELECT {} FROM ONLY {}",
                texts.join(", "),
                old.sql_name
            );
            let take = |connection: &mut Connection| {
                connection.run(&owner::staging(&fields, &name))?;
                owner::write(connection, old, &stash, Vec::new()).map(drop)
            };
            if tolerating(connection, new, take)? {
                kept.push((id, old, new));
            }
        }
        Ok(Self(kept))
    }

    /// Into the columns that have kept their names.
    pub(super) fn restore(self, connection: &mut Connection) -> Result<()> {
        for (id, old, new) in self.0 {
            let stash = format!("pg_temp.twinlog_stash_{id}");
            tolerating(connection, new, |connection| {
                owner::delete(connection, new, "")?;
                let fields = common_fields(old, new);
                owner::insert(connection, new, &fields, &stash, Vec::new()).map(drop)
            })?;
            connection.run(&format!("DROP TABLE {stash}"))?;
        }
        Ok(())
    }
}

/// The columns of `new` that `old` has by the same names.
fn common_fields<'a>(old: &Table, new: &'a Table) -> Fields<'a> {
    let mut fields = new.journaled();
    (fields.columns).retain(|(name, _)| old.stored().any(|(_, other)| other.name == *name));
    fields
}

fn tolerating(
    connection: &mut Connection,
    table: &Table,
    work: impl FnOnce(&mut Connection) -> Result<()>,
) -> Result<bool> {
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

/// A table that someone has made here must not go because the primary now has one of that name.
fn require_no_own_table(connection: &mut Connection, objects: &str) -> Result<()> {
    let same_names: Vec<String> = connection.list(&format!(
        "SELECT objid::regclass FROM twinlog.objects(), information_schema.twinlog_node \
         WHERE name LIKE 'table %' AND name IN (SELECT unnest({objects}) EXCEPT SELECT unnest(objects) FROM information_schema.twinlog_node)"
    ))?;
    for table in same_names {
        if has_rows(connection, &table)? {
            return Err(Error::Refused(format!(
                "the backup has its own table {}, and the primary now has one of that name; \
                 rename or drop the backup's",
                table.escape_debug()
            )));
        }
    }
    Ok(())
}

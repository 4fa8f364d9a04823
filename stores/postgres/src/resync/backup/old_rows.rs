//! Finds the rows that are lost when a copy replaces the schema, and saves those.
//!
//! Such a copy drops every table and loads it in full, so nothing tells it which rows differ. The rows at
//! risk are therefore kept as text in a temporary table, and compared with what the copy has left in
//! their place. That covers a table that is gone, a column that is gone, and rows that no longer fit.

use std::collections::{HashMap, HashSet};

use twinlog_journal::ObjectId;

use super::salvage::{Saver, StoredColumn, stored_columns};
use crate::Result;
use crate::apply::state::BackupGroup;
use crate::catalog::Catalog;
use crate::client::{Connection, Row, joined};
use crate::lines::{copy_options, put_line};
use crate::reading::{Cursor, ROWS_AT_ONCE};
use crate::schema::dump::dump_schema;

/// No other role may read these, since they hold the rows of every owner. One pair serves all tables,
/// because each further one would cost locks.
const CREATE: &str = "CREATE TEMP TABLE twinlog_old (number int, cells text[]) ON COMMIT DROP; \
    CREATE INDEX ON pg_temp.twinlog_old (number); \
    CREATE TEMP TABLE twinlog_new (LIKE pg_temp.twinlog_old) ON COMMIT DROP";

struct OldTable {
    sql_name: String,
    /// Without the generated ones, which follow from the others.
    columns: Vec<StoredColumn>,
}

#[derive(Default)]
pub(crate) struct OldRows {
    /// Each is known in the temporary table by its place here.
    tables: Vec<OldTable>,
    schema: Option<Vec<u8>>,
}

impl OldRows {
    /// Within the copy's transaction, before anything is dropped. Unless it `doubts_all`, it passes over
    /// the tables that hold only what a journal has brought.
    pub(crate) fn keep(
        backup: &BackupGroup,
        connection: &mut Connection,
        doubts_all: bool,
    ) -> Result<Self> {
        let journaled = journaled_columns(backup, connection)?;
        let mut tables = Vec::new();
        let replaced: Vec<String> =
            connection.json(include_str!("../../sql/replaced_tables.sql"))?;
        for sql_name in replaced {
            let mut columns = stored_columns(connection, &sql_name)?;
            columns.retain(|column| !column.is_generated);
            let is_journaled = |column: &StoredColumn| {
                (journaled.get(&sql_name)).is_some_and(|known| known.contains(&column.sql_name))
            };
            if !columns.is_empty() && (doubts_all || !columns.iter().all(is_journaled)) {
                tables.push(OldTable { sql_name, columns });
            }
        }
        if tables.is_empty() && !doubts_all {
            return Ok(Self::default());
        }
        // Before any table is locked here, so that the dump cannot come to wait for this transaction.
        let schema = Some(dump_schema(&backup.options.target, connection)?);
        connection.run(CREATE)?;
        let mut kept = Vec::new();
        for table in tables {
            let cells = table.columns.iter().map(|column| Some(&*column.sql_name));
            let number = kept.len();
            if copy_as_text(connection, &table.sql_name, cells, "twinlog_old", number)? > 0 {
                kept.push(table);
            }
        }
        connection.run("ANALYZE pg_temp.twinlog_old (number)")?;
        Ok(Self {
            tables: kept,
            schema,
        })
    }

    /// Once the tables have their new rows. A column that is gone counts as NULL, so a row is saved
    /// only if it had a value there.
    pub(super) fn save_lost(
        &self,
        connection: &mut Connection,
        old: &Catalog,
        new: &Catalog,
        saver: &mut Saver,
    ) -> Result<()> {
        let new_names = new_names(old, new);
        for (number, table) in self.tables.iter().enumerate() {
            let successor = *new_names.get(&*table.sql_name).unwrap_or(&&*table.sql_name);
            let present = stored_columns(connection, successor)?;
            connection.run("TRUNCATE pg_temp.twinlog_new")?;
            // A materialized view of that name has no rows yet.
            let is_view = new.by_sql_name(successor).is_some_and(|it| it.is_view);
            if !present.is_empty() && !is_view {
                let cells = table.columns.iter().map(|column| {
                    let same_name = present.iter().find(|other| other.name == column.name);
                    same_name.map(|same_name| &*same_name.sql_name)
                });
                copy_as_text(connection, successor, cells, "twinlog_new", number)?;
            }
            let cells = (1..=table.columns.len()).map(|place| format!("cells[{place}]"));
            let lost = format!(
                "SELECT {} FROM (SELECT cells FROM twinlog_source WHERE number OPERATOR(pg_catalog.=) {number} \
                 EXCEPT ALL SELECT cells FROM pg_temp.twinlog_new) AS lost",
                joined(cells, ", ")
            );
            let cursor = Cursor::open(connection, "pg_temp.twinlog_old", &lost)?;
            saver.cursor(connection, cursor, &table.sql_name, &table.columns)?;
        }
        Ok(())
    }

    /// The definitions go with any rows that are saved. With `is_unexplained` they are saved in any
    /// case, since an index, a trigger or a function may have been made here.
    pub(super) fn save_schema(self, saver: &mut Saver, is_unexplained: bool) -> Result<()> {
        match self.schema {
            Some(script) if is_unexplained || !saver.is_empty() => saver.schema(script),
            _ => Ok(()),
        }
    }
}

/// The columns that any group's journal fills, by their tables' names in SQL. What a procedure has put
/// into a table is not the journal's.
fn journaled_columns(
    backup: &BackupGroup,
    connection: &mut Connection,
) -> Result<HashMap<String, HashSet<String>>> {
    let groups: Vec<(Catalog, Vec<ObjectId>)> = connection.list(
        "SELECT json_build_array(catalog, members) \
         FROM information_schema.twinlog_groups WHERE catalog IS NOT NULL",
    )?;
    // Only the group that last replaced the schema has the present definitions, also of the others' tables.
    let members: HashSet<_> = groups.iter().flat_map(|(_, members)| members).collect();
    let mut columns = HashMap::<_, HashSet<_>>::new();
    for (id, table) in groups.iter().flat_map(|(catalog, _)| &catalog.tables) {
        if members.contains(id) && !backup.calls_procedures(table) {
            let names = table.columns.iter().map(|column| column.name.clone());
            let known = columns.entry(table.sql_name.clone()).or_default();
            known.extend(names);
        }
    }
    Ok(columns)
}

/// Each table's new name by its old one, as far as the ids tell.
fn new_names<'a>(old: &'a Catalog, new: &'a Catalog) -> HashMap<&'a str, &'a str> {
    if old.origin != new.origin {
        return HashMap::new();
    }
    (old.tables.iter())
        .filter_map(|(id, table)| Some((&*table.sql_name, &*new.tables.get(id)?.sql_name)))
        .collect()
}

/// Copies a table's rows into a temporary table, and returns how many those were. `cells` names the
/// columns, with `None` for a NULL.
///
/// The rows pass through this process, because only a cursor reads them without running a user's code
/// as the superuser, and with the same settings for every table.
fn copy_as_text<'a>(
    connection: &mut Connection,
    table: &str,
    cells: impl Iterator<Item = Option<&'a str>>,
    temporary: &str,
    number: usize,
) -> Result<u64> {
    let texts = cells.map(|cell| match cell {
        Some(column) => format!("{column}::twinlog.literal::pg_catalog.text COLLATE \"C\""),
        None => "NULL::pg_catalog.text".into(),
    });
    let texts = joined(texts, ", ");
    let query = format!("SELECT {number}, ARRAY[{texts}] FROM twinlog_source");
    let cursor = Cursor::open(connection, table, &query)?;
    let options = copy_options(&cursor.encoding);
    let load = format!("COPY pg_temp.{temporary} FROM STDIN {options}");
    let mut count = 0;
    loop {
        let mut lines = Vec::new();
        let add = |row: Row| {
            put_line(&mut lines, row.iter().map(Option::as_deref));
            Ok(())
        };
        if cursor.fetch(connection, ROWS_AT_ONCE, add)? == 0 {
            return cursor.close(connection).map(|()| count);
        }
        count += connection.copy_in(&load, &lines)?;
    }
}

//! Keeps a table's rows while the table is dropped and made anew, so that it has its last state until its
//! copy ends. What does not fit the new definition is saved.

use super::super::salvage::{Saver, StoredColumn, stored_columns};
use crate::Result;
use crate::apply::owner;
use crate::catalog::Catalog;
use crate::client::{Connection, joined, literal};
use crate::reading::Cursor;

pub(super) struct Stash<'a> {
    table: &'a str,
    /// Without the generated ones, which follow from the others.
    columns: Vec<StoredColumn>,
    /// The temporary table that has the rows, each as one array of texts. A column for each might not fit a page.
    name: String,
}

impl<'a> Stash<'a> {
    /// `None` if the table has no rows. `number` tells the stashes of one transaction apart.
    pub(super) fn take(
        connection: &mut Connection,
        table: &'a str,
        number: usize,
    ) -> Result<Option<Self>> {
        let mut columns = stored_columns(connection, table)?;
        columns.retain(|column| !column.is_generated);
        let name = format!("pg_temp.twinlog_stash_{number}");
        connection.run(&format!(
            "CREATE TEMP TABLE {name} (cells text[]) ON COMMIT DROP; GRANT SELECT ON {name} TO PUBLIC"
        ))?;
        // Only a cursor reads them without running a user's code as the superuser.
        let as_text = |column: &StoredColumn| format!("{}::twinlog.literal", column.sql_name);
        let texts = joined(columns.iter().map(as_text), ", ");
        let query = format!("SELECT ARRAY[{texts}]::twinlog.literal[] FROM twinlog_source");
        let cursor = Cursor::open(connection, table, &query)?;
        let rows: u64 = connection.json(&format!(
            "WITH stashed AS (INSERT INTO {name} SELECT cells::text[] FROM twinlog.fetch_cells() AS cells RETURNING 1) \
             SELECT count(*) FROM stashed"
        ))?;
        cursor.close(connection)?;
        Ok((rows > 0).then_some(Self {
            table,
            columns,
            name,
        }))
    }

    /// Its rows in the columns `v0`, `v1`…, where `source` stands for its table.
    fn unpacked(&self, source: &str) -> String {
        let cell = |place| format!("cells[{}] AS v{place}", place + 1);
        let cells = joined((0..self.columns.len()).map(cell), ", ");
        // A copy is read from the disk once, and not for each cell.
        format!(
            "(SELECT {cells} FROM (SELECT pg_catalog.array_cat(cells, '{{}}') AS cells FROM {source} OFFSET 0) AS packed) AS unpacked"
        )
    }

    /// Into the columns that have kept their names. False if the rows do not fit.
    pub(super) fn restore(&self, connection: &mut Connection) -> Result<bool> {
        let oid = connection.json(&format!("SELECT {}::regclass::oid", literal(self.table)))?;
        let version = connection.version;
        let here = Catalog::read_some(connection, Some(&[oid]), version)?;
        let Some(mut table) = here.tables.into_values().next() else {
            return Ok(false);
        };
        // The default of a new column is the owner's code.
        table.runs_user_code = true;
        let place = |name: &str| self.columns.iter().position(|old| old.sql_name == name);
        let mut kept = table.journaled();
        kept.columns.retain(|(name, _)| place(name).is_some());
        // A new column's default may fail here, as one that reads a session's setting does.
        for fields in [kept, table.journaled()] {
            let cell = |((name, _), number): (&(&str, &str), usize)| match place(name) {
                Some(old) => format!("v{old} AS v{number}"),
                None => format!("NULL AS v{number}"),
            };
            let cells = joined(fields.columns.iter().zip(1..).map(cell), ", ");
            let source = format!(
                "(SELECT {cells} FROM {}) AS stash",
                self.unpacked(&self.name)
            );
            let restored = connection.attempt(|connection| {
                // An extension may have filled it.
                owner::delete(connection, &table, "")?;
                owner::insert(connection, &table, &fields, &source, Vec::new())
            });
            match restored {
                Err(error) if error.is_rejection() => {}
                restored => return restored.map(|_| true),
            }
        }
        Ok(false)
    }

    /// Saves the rows that had a value in a column which is gone or has another type, if that `is_at_risk`.
    pub(super) fn save_lost_values(
        &self,
        connection: &mut Connection,
        saver: &mut Saver,
        is_at_risk: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let now = stored_columns(connection, self.table)?;
        let lost = (self.columns.iter().enumerate())
            .filter(|(_, old)| !now.contains(old) && is_at_risk(&old.sql_name))
            .map(|(place, _)| format!("v{place} IS NOT NULL"));
        match joined(lost, " OR ") {
            condition if condition.is_empty() => Ok(()),
            condition => self.save(connection, saver, &condition),
        }
    }

    pub(super) fn save(
        &self,
        connection: &mut Connection,
        saver: &mut Saver,
        condition: &str,
    ) -> Result<()> {
        let cells = joined(
            (0..self.columns.len()).map(|place| format!("v{place}")),
            ", ",
        );
        let query = format!(
            "SELECT {cells} FROM {} WHERE {condition}",
            self.unpacked("twinlog_source")
        );
        let cursor = Cursor::open(connection, &self.name, &query)?;
        saver.cursor(connection, cursor, self.table, &self.columns)
    }
}

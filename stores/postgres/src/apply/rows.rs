//! Carries out a table's plan, with one statement for each kind of step.
//!
//! Values are sent as arrays of text, one for each column, and never as part of the SQL.

use super::net::{Plan, Revision, RowKey};
use super::owner::{self, Columns};
use crate::catalog::{Table, parsed};
use crate::change::{Cell, Cells};
use crate::client::{Connection, joined};
use crate::error::code;
use crate::lines::put_line;
use crate::{Error, Result};

/// The arrays of one statement, which it sees as the rows of `v`, with the columns `v1`, `v2`…
#[derive(Default)]
struct Arrays<'a>(Columns<'a>);

impl<'a> Arrays<'a> {
    /// Returns the column's name.
    fn add(&mut self, values: impl Iterator<Item = Option<&'a [u8]>>) -> String {
        self.0.push(values.collect());
        format!("v.v{}", self.0.len())
    }

    fn source(&self, table: &Table) -> String {
        owner::source(table, &self.0)
    }

    /// The condition that finds each key's row in `t`.
    fn matching<'k>(
        &mut self,
        table: &Table,
        keys: impl Iterator<Item = &'k RowKey<'a>> + Clone,
    ) -> String
    where
        'a: 'k,
    {
        let conditions = table.key().enumerate().map(|(place, (_, column))| {
            let value = self.add(keys.clone().map(|key| key[place].text()));
            let name = &column.name;
            let base = &column.base_type;
            let equals = column.key_operator.as_deref().unwrap_or("=");
            format!("t.{name}::{base} {equals} {}", parsed(&value, base))
        });
        joined(conditions, " AND ")
    }

    /// The column's new value, which is that of `t` where it is unchanged.
    fn value(&mut self, table: &Table, index: usize, rows: &[Revision<'a>]) -> String {
        let column = &table.columns[index];
        let cells = rows.iter().map(|row| row.cells[index]);
        let given = parsed(&self.add(cells.clone().map(Cell::text)), &column.type_name);
        if cells.clone().all(|cell| cell != Cell::Unchanged) {
            return given;
        }
        let is_given = self.add(cells.map(|cell| (cell != Cell::Unchanged).then_some(&[][..])));
        format!(
            "CASE WHEN {is_given} IS NULL THEN t.{} ELSE {given} END",
            column.name
        )
    }
}

pub(super) fn write_plan(connection: &mut Connection, table: &Table, plan: Plan<'_>) -> Result<()> {
    Writer { connection, table }.write(plan)
}

struct Writer<'a> {
    connection: &'a mut Connection,
    table: &'a Table,
}

impl Writer<'_> {
    fn write(&mut self, mut plan: Plan<'_>) -> Result<()> {
        self.delete(&plan.deleted)?;
        self.remove(&plan.removed)?;
        if !self.try_update(&plan.updated)? {
            plan.moved.append(&mut plan.updated);
        }
        self.reinsert(&plan.moved)?;
        self.insert(&plan.inserted)
    }

    /// A change that finds no row is never skipped.
    fn execute(&mut self, sql: &str, arrays: &Arrays<'_>, expected: usize) -> Result<()> {
        match owner::write(self.connection, self.table, sql, arrays.0.clone())? {
            count if count == expected as u64 => Ok(()),
            count => Err(Error::Mismatch(format!(
                "the backup has {count} of the {expected} rows that were changed on the primary"
            ))),
        }
    }

    fn delete(&mut self, keys: &[RowKey<'_>]) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let mut arrays = Arrays::default();
        let matching = arrays.matching(self.table, keys.iter());
        let sql = format!(
            "DELETE FROM ONLY {} AS t USING {} WHERE {matching}",
            self.table.sql_name,
            arrays.source(self.table)
        );
        self.execute(&sql, &arrays, keys.len())
    }

    /// Rows with no key are found by their text, which every type has and which is exact.
    fn remove(&mut self, rows: &[(RowKey<'_>, u64)]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let counts: Vec<_> = rows.iter().map(|(_, count)| count.to_string()).collect();
        let mut arrays = Arrays::default();
        let count = arrays.add(counts.iter().map(|count| Some(count.as_bytes())));
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        let mut narrowing = String::new();
        for (index, column) in self.table.stored() {
            let cells = rows.iter().map(|(cells, _)| cells[index].text());
            let name = &column.name;
            let base = &column.base_type;
            let value = arrays.add(cells.clone());
            // So that an index can help.
            if column.is_plain && cells.clone().all(|cell| cell.is_some()) {
                narrowing +=
                    &format!(" AND t.{name}::{base} OPERATOR(pg_catalog.=) {value}::{base}");
            }
            ours.push(format!("t.{name}"));
            theirs.push(parsed(&value, base));
        }
        let table = &self.table.sql_name;
        let source = arrays.source(self.table);
        let ours = ours.join(", ");
        let theirs = theirs.join(", ");
        let sql = format!(
            "WITH v AS MATERIALIZED (SELECT v.*, ROW({theirs})::text AS image FROM {source}), \
             found AS (SELECT t.ctid AS place, row_number() OVER (PARTITION BY v.n) <= {count}::bigint AS goes \
                 FROM ONLY {table} AS t JOIN v ON ROW({ours})::text COLLATE \"C\" = v.image{narrowing}) \
             DELETE FROM ONLY {table} WHERE ctid = ANY (ARRAY(SELECT place FROM found WHERE goes))"
        );
        let expected = rows.iter().map(|(_, count)| *count as usize).sum();
        self.execute(&sql, &arrays, expected)
    }

    /// False if the rows got in each other's way, as when two swap a unique value.
    fn try_update(&mut self, rows: &[Revision<'_>]) -> Result<bool> {
        if rows.is_empty() {
            return Ok(true);
        }
        let table = self.table;
        let mut arrays = Arrays::default();
        let matching = arrays.matching(table, rows.iter().map(|row| &row.key));
        let settings = table.settable().map(|(index, column)| {
            format!("{} = {}", column.name, arrays.value(table, index, rows))
        });
        let settings = joined(settings, ", ");
        let sql = format!(
            "UPDATE ONLY {} AS t SET {settings} FROM {} WHERE {matching}",
            table.sql_name,
            arrays.source(self.table)
        );
        if !table.has_other_unique {
            return self.execute(&sql, &arrays, rows.len()).map(|()| true);
        }
        let update = |connection: &mut Connection| {
            Writer { connection, table }.execute(&sql, &arrays, rows.len())
        };
        match self.connection.attempt(update) {
            Err(error)
                if error.has_code(code::UNIQUE_VIOLATION)
                    || error.has_code(code::EXCLUSION_VIOLATION) =>
            {
                Ok(false)
            }
            other => other.map(|()| true),
        }
    }

    /// Takes all the rows out before it puts any back, which the count forces.
    fn reinsert(&mut self, rows: &[Revision<'_>]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let table = self.table;
        let mut arrays = Arrays::default();
        let matching = arrays.matching(table, rows.iter().map(|row| &row.key));
        let values = table
            .stored()
            .map(|(index, _)| format!("{} AS c{index}", arrays.value(table, index, rows)));
        let values = joined(values, ", ");
        let sql = format!(
            "WITH gone AS (DELETE FROM ONLY {} AS t USING {} WHERE {matching} RETURNING {values}) \
             INSERT INTO {} OVERRIDING SYSTEM VALUE SELECT * FROM gone WHERE (SELECT count(*) FROM gone) > 0",
            table.sql_name,
            arrays.source(self.table),
            table.with_columns(&table.journaled())
        );
        self.execute(&sql, &arrays, rows.len())
    }

    fn insert(&mut self, rows: &[Cells<'_>]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut lines = Vec::new();
        for cells in rows {
            let values = self.table.stored().map(|(index, _)| cells[index].text());
            put_line(&mut lines, values);
        }
        owner::load(self.connection, self.table, &self.table.journaled(), &lines).map(drop)
    }
}

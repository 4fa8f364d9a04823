//! Reads a table's rows, on either node, without running a user's code as the superuser.
//!
//! A plain COPY plans nothing. Any other query is planned by the table's owner, under the search path
//! that the owner's code expects, and is then run by the superuser. So a query must name each function
//! and operator with its schema. Values come in the database's own encoding.

use crate::Result;
use crate::catalog::Table;
use crate::client::{Connection, Row, literal, number_array};
use crate::lines::put_line;

pub(crate) const ROWS_AT_ONCE: usize = 4096;

/// For a session that reads in transactions which it then rolls back. To be called before the first,
/// with the oids of what it is to read, if those are known.
pub(crate) fn prepare(connection: &mut Connection, relations: Option<&[u32]>) -> Result<()> {
    let oids = relations.map_or("NULL".into(), number_array);
    connection.run(&format!("SELECT twinlog.prepare_reading({oids})"))
}

/// A connection has one at a time, within a transaction.
pub(crate) struct Cursor {
    /// The database's, unless that is the connection's too.
    pub(crate) encoding: Option<String>,
}

impl Cursor {
    /// `query` reads the table as `twinlog_source`, which has each row's ctid as `twinlog_place`.
    pub(crate) fn open(connection: &mut Connection, sql_name: &str, query: &str) -> Result<Self> {
        let encoding = connection.text(&format!(
            "SELECT twinlog.row_encoding(), twinlog.open_rows({}, {})",
            literal(sql_name),
            literal(query)
        ))?;
        Ok(Self { encoding })
    }

    /// Hands `take` up to `most` rows, and returns how many that was.
    pub(crate) fn fetch(
        &self,
        connection: &mut Connection,
        most: usize,
        mut take: impl FnMut(Row) -> Result<()>,
    ) -> Result<usize> {
        let mut sql = format!("FETCH {most} FROM twinlog_rows");
        if let Some(encoding) = &self.encoding {
            sql = format!(
                "SET LOCAL client_encoding = '{encoding}'; {sql}; SET LOCAL client_encoding = 'UTF8'"
            );
        }
        let mut count = 0;
        connection.each_row(&sql, |row| {
            count += 1;
            take(row)
        })?;
        Ok(count)
    }

    pub(crate) fn close(self, connection: &mut Connection) -> Result<()> {
        connection.run("CLOSE twinlog_rows; SELECT twinlog.require_nothing_deferred()")
    }
}

/// Hands `take` every row of a query, which is as for [`Cursor::open`].
pub(crate) fn each_row(
    connection: &mut Connection,
    sql_name: &str,
    query: &str,
    mut take: impl FnMut(Row) -> Result<()>,
) -> Result<()> {
    let cursor = Cursor::open(connection, sql_name, query)?;
    while cursor.fetch(connection, ROWS_AT_ONCE, &mut take)? == ROWS_AT_ONCE {}
    cursor.close(connection)
}

/// The same, for a query that gives one row or none.
pub(crate) fn only_row(
    connection: &mut Connection,
    sql_name: &str,
    query: &str,
) -> Result<Option<Row>> {
    let mut found = None;
    each_row(connection, sql_name, query, |row| {
        found = Some(row);
        Ok(())
    })?;
    Ok(found)
}

pub(crate) fn has_rows(connection: &mut Connection, sql_name: &str) -> Result<bool> {
    Ok(only_row(connection, sql_name, "SELECT FROM twinlog_source LIMIT 1")?.is_some())
}

/// False for a materialized view that cannot be read.
pub(crate) fn is_populated(connection: &mut Connection, table: &Table) -> Result<bool> {
    if !table.is_view {
        return Ok(true);
    }
    connection.json(&format!(
        "SELECT to_json(relispopulated) FROM pg_class WHERE oid = {}::regclass",
        literal(&table.sql_name)
    ))
}

/// Hands `take` each row as a line of COPY, with the columns of [`Table::copied`].
pub(crate) fn each_line(
    connection: &mut Connection,
    table: &Table,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let fields = table.copied();
    if !table.is_view && table.computed.is_empty() {
        return connection.copy_out(&table.copy_statement(&fields, "TO STDOUT"), take);
    }
    let query = format!("SELECT {} FROM twinlog_source", fields.names());
    let mut line = Vec::new();
    each_row(connection, &table.sql_name, &query, |row| {
        line.clear();
        put_line(&mut line, row.iter().map(Option::as_deref));
        take(&line)
    })
}

/// The statements that lock tables until the transaction ends. They take no snapshot unless there is
/// a materialized view, which LOCK refuses. That is locked by parsing a query on it.
pub(crate) fn lock<'a>(tables: impl Iterator<Item = &'a Table>) -> String {
    let (views, tables): (Vec<_>, Vec<_>) = tables.partition(|table| table.is_view);
    let of_table = |table: &Table| format!("LOCK ONLY {} IN ACCESS SHARE MODE;", table.sql_name);
    let of_view = |view: &Table| {
        format!(
            "PREPARE twinlog_lock AS SELECT FROM {}; DEALLOCATE twinlog_lock;",
            view.sql_name
        )
    };
    let tables = tables.into_iter().map(of_table);
    tables.chain(views.into_iter().map(of_view)).collect()
}

/// The value in one place of a row, if that is a number.
pub(crate) fn number<T: std::str::FromStr>(row: &Row, place: usize) -> Option<T> {
    str::from_utf8(row.get(place)?.as_ref()?).ok()?.parse().ok()
}

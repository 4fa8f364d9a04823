//! Writes to a table as its owner, wherever that could run code which the owner has chosen.
//!
//! Such a statement runs under the search path that the owner's code expects. So it must name with its
//! schema each function and operator that a user's own could fit better.

use crate::Result;
use crate::catalog::{Fields, Table, parsed};
use crate::client::{Connection, Parameter, joined, literal};
use crate::error::protocol;
use crate::lines::parse_lines;
use crate::reading::number;

/// A column of values for each of a statement's `$1`, `$2`…, all of one length.
pub(crate) type Columns<'a> = Vec<Vec<Option<&'a [u8]>>>;

/// Otherwise they are sent as text, which the connection's encoding would change.
fn takes_bytes(table: &Table) -> bool {
    table.runs_user_code || table.encoding.is_some()
}

/// The expression that makes text of one of a table's values, given as `bytea`.
pub(super) fn decoded(table: &Table, bytes: &str) -> String {
    let encoding = match &table.encoding {
        Some(encoding) => literal(encoding),
        None => "pg_catalog.pg_client_encoding()".into(),
    };
    format!("pg_catalog.convert_from({bytes}, {encoding})")
}

/// The columns as the rows of `v`: `v1`, `v2`… as text, and their number `n`.
pub(crate) fn source(table: &Table, columns: &Columns<'_>) -> String {
    let length = columns.first().map_or(0, Vec::len);
    let list = |item: &dyn Fn(usize) -> String| joined((1..=columns.len()).map(item), ", ");
    let arrays = list(&|number| {
        if table.runs_user_code {
            let first = (number - 1) * length + 1;
            format!("pg_catalog.unnest($1[{first}:{}])", number * length)
        } else {
            format!("pg_catalog.unnest(${number})")
        }
    });
    let names = list(&|number| format!("v{number}"));
    let rows = format!("ROWS FROM ({arrays}) WITH ORDINALITY AS v ({names}, n)");
    if !takes_bytes(table) {
        return rows;
    }
    let texts = list(&|number| decoded(table, &format!("v{number}")));
    format!("(SELECT {texts}, n FROM {rows}) AS v ({names}, n)")
}

/// Returns how many rows it has affected.
pub(crate) fn write(
    connection: &mut Connection,
    table: &Table,
    sql: &str,
    columns: Columns<'_>,
) -> Result<u64> {
    write_fields(connection, table, None, sql, columns)
}

pub(crate) fn delete(connection: &mut Connection, table: &Table, clause: &str) -> Result<()> {
    let sql = format!("DELETE FROM ONLY {} {clause}", table.sql_name);
    write(connection, table, &sql, Vec::new()).map(drop)
}

/// `inserted` are the columns that an INSERT gives values.
fn write_fields(
    connection: &mut Connection,
    table: &Table,
    inserted: Option<&Fields<'_>>,
    sql: &str,
    columns: Columns<'_>,
) -> Result<u64> {
    if !table.runs_user_code {
        let array = if takes_bytes(table) {
            Parameter::Bytes
        } else {
            Parameter::Array
        };
        let arrays: Vec<_> = columns.into_iter().map(array).collect();
        return Ok(connection.execute(sql, &arrays)?.count);
    }
    let gives_generated = inserted.is_some_and(|fields| fields.has_generated);
    let call = format!(
        "SELECT twinlog.write({}, {}, {gives_generated}, $1)",
        literal(&table.sql_name),
        literal(sql)
    );
    let answer = connection.execute(&call, &[Parameter::Bytes(columns.concat())])?;
    let count = answer.rows.first().and_then(|row| number(row, 0));
    count.ok_or_else(|| protocol("no count of rows"))
}

/// `source` gives the rows, with each value as text, in the columns `v1`, `v2`…
pub(crate) fn insert(
    connection: &mut Connection,
    table: &Table,
    fields: &Fields<'_>,
    source: &str,
    columns: Columns<'_>,
) -> Result<u64> {
    let values = (fields.columns.iter().zip(1..))
        .map(|((_, type_name), number)| parsed(&format!("v{number}"), type_name));
    let sql = format!(
        "INSERT INTO {} OVERRIDING SYSTEM VALUE SELECT {} FROM {source}",
        table.with_columns(fields),
        joined(values, ", ")
    );
    write_fields(connection, table, Some(fields), &sql, columns)
}

/// The statements that make a temporary table, from which a table's owner can insert into that.
pub(crate) fn staging(fields: &Fields<'_>, name: &str) -> String {
    let columns = (1..=fields.columns.len()).map(|number| format!("v{number} text"));
    format!(
        "CREATE TEMP TABLE {name} ({}); GRANT SELECT, INSERT ON pg_temp.{name} TO PUBLIC;",
        joined(columns, ", ")
    )
}

/// `lines` is in the text format of COPY. Returns how many rows that was.
pub(crate) fn load(
    connection: &mut Connection,
    table: &Table,
    fields: &Fields<'_>,
    lines: &[u8],
) -> Result<u64> {
    if !table.runs_user_code {
        return connection.copy_in(&table.copy_statement(fields, "FROM STDIN"), lines);
    }
    let rows = parse_lines(lines);
    let column = |index: usize| rows.iter().map(|row| row.get(index)?.as_deref()).collect();
    // A table with no columns still needs its rows counted.
    let columns: Columns<'_> = (0..fields.columns.len().max(1)).map(column).collect();
    insert(connection, table, fields, &source(table, &columns), columns)
}

//! Writes to a table as its owner, wherever that could run code which the owner has chosen.

use crate::Error;
use crate::catalog::Table;
use crate::client::{Connection, Parameter, literal};
use crate::error::protocol;

/// A column of `text[]` values for each of a statement's `$1`, `$2`…, all of one length.
pub(super) type Columns<'a> = Vec<Vec<Option<&'a [u8]>>>;

/// What a statement calls each of its columns of values.
pub(super) fn parameters(table: &Table, columns: &Columns<'_>) -> impl Iterator<Item = String> {
    let (length, is_joined) = (columns.first().map_or(0, Vec::len), table.runs_user_code);
    (0..columns.len()).map(move |index| match is_joined {
        true => format!("$1[{}:{}]", index * length + 1, (index + 1) * length),
        false => format!("${}", index + 1),
    })
}

/// Returns how many rows it has affected.
pub(super) fn write(
    connection: &mut Connection,
    table: &Table,
    sql: &str,
    columns: Columns<'_>,
) -> Result<u64, Error> {
    if !table.runs_user_code {
        return Ok(connection
            .execute(
                sql,
                &Vec::from_iter(columns.into_iter().map(Parameter::Array)),
            )?
            .count);
    }
    let call = format!(
        "SELECT twinlog.run_as_owner({}, {}, $1)",
        literal(&table.sql_name),
        literal(sql)
    );
    let mut answer = connection.execute(&call, &[Parameter::Array(columns.concat())])?;
    let count = answer
        .rows
        .pop()
        .and_then(|row| str::from_utf8(row.first()?.as_ref()?).ok()?.parse().ok());
    count.ok_or_else(|| protocol("no count of rows"))
}

/// `source` gives the rows, with each value as text, in the columns `v1`, `v2`…
pub(super) fn insertion(table: &Table, source: &str) -> String {
    let values = table
        .stored()
        .zip(1..)
        .map(|((_, column), number)| format!("v{number}::{}", column.type_name));
    format!(
        "INSERT INTO {} OVERRIDING SYSTEM VALUE SELECT {} FROM {source}",
        table.with_columns(),
        Vec::from_iter(values).join(", ")
    )
}

/// The statements that make a temporary table, from which `table`'s owner can insert into it.
pub(super) fn staging(table: &Table, name: &str) -> String {
    let columns =
        Vec::from_iter((1..=table.stored().count()).map(|number| format!("v{number} text")));
    format!(
        "CREATE TEMP TABLE {name} ({}); GRANT SELECT ON pg_temp.{name} TO PUBLIC;",
        columns.join(", ")
    )
}

/// `lines` is in the text format of COPY. Returns how many rows that was.
pub(super) fn load(connection: &mut Connection, table: &Table, lines: &[u8]) -> Result<u64, Error> {
    if !table.runs_user_code {
        return connection.copy_in(&format!("COPY {} FROM STDIN", table.with_columns()), lines);
    }
    connection.run(&staging(table, "twinlog_lines"))?;
    connection.copy_in("COPY pg_temp.twinlog_lines FROM STDIN", lines)?;
    let count = write(
        connection,
        table,
        &insertion(table, "pg_temp.twinlog_lines"),
        Vec::new(),
    )?;
    connection
        .run("DROP TABLE pg_temp.twinlog_lines CASCADE")
        .map(|_| count)
}

//! Writes to a table as its owner, wherever that could run code which the owner has chosen.

use crate::Error;
use crate::catalog::Table;
use crate::client::{Connection, Parameter, literal};
use crate::error::protocol;

/// A column of `text[]` values for each of a statement's `$1`, `$2`…, all of one length.
pub(super) type Columns<'a> = Vec<Vec<Option<&'a [u8]>>>;

/// The columns as the rows of `v`: `v1`, `v2`… and their number `n`.
pub(super) fn source(table: &Table, columns: &Columns<'_>) -> String {
    let length = columns.first().map_or(0, Vec::len);
    let parameter = |number: usize| match table.runs_user_code {
        true => format!("$1[{}:{}]", (number - 1) * length + 1, number * length),
        false => format!("${number}"),
    };
    let (parameters, names): (Vec<_>, Vec<_>) = (1..=columns.len())
        .map(|number| (parameter(number), format!("v{number}")))
        .unzip();
    format!(
        "unnest({}) WITH ORDINALITY AS v ({}, n)",
        parameters.join(", "),
        names.join(", ")
    )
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
    let rows = Vec::from_iter(lines.split_inclusive(|&byte| byte == b'\n').map(|line| {
        Vec::from_iter(
            line[..line.len() - 1]
                .split(|&byte| byte == b'\t')
                .map(unescape),
        )
    }));
    let column = |index: usize| Vec::from_iter(rows.iter().map(|row| row.get(index)?.as_deref()));
    // A table with no columns still needs its rows counted.
    let columns = Vec::from_iter((0..table.stored().count().max(1)).map(column));
    write(
        connection,
        table,
        &insertion(table, &source(table, &columns)),
        columns,
    )
}

/// One value as COPY writes it.
fn unescape(field: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = field.iter().copied();
    let next = || match bytes.next()? {
        b'\\' => bytes.next().map(|letter| match letter {
            b'b' => 8,
            b't' => 9,
            b'n' => 10,
            b'v' => 11,
            b'f' => 12,
            b'r' => 13,
            other => other,
        }),
        plain => Some(plain),
    };
    (field != b"\\N").then(|| std::iter::from_fn(next).collect())
}

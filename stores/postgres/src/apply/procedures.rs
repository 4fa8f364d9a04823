//! Applies a table's changes through the user's own functions, one call for each, as the function's owner.

use bytes::Bytes;
use serde::Deserialize;

use super::blame::misshapen;
use super::owner::decoded;
use crate::catalog::{Table, parsed};
use crate::change::{Cell, Cells, TableChange, fill_in};
use crate::client::{Connection, Parameter, bind, joined, literal};
use crate::options::Procedures;
use crate::{Error, Result, reading};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum RowOperation {
    Insert,
    Update,
    Delete,
}

impl RowOperation {
    /// Of a change to a row.
    pub(crate) fn of(change: &TableChange<'_>) -> Self {
        match change {
            TableChange::Insert(_) => Self::Insert,
            TableChange::Delete(_) => Self::Delete,
            _ => Self::Update,
        }
    }
}

impl Procedures {
    pub(crate) fn get(&self, operation: RowOperation) -> Option<&str> {
        match operation {
            RowOperation::Insert => self.insert.as_deref(),
            RowOperation::Update => self.update.as_deref(),
            RowOperation::Delete => self.delete.as_deref(),
        }
    }
}

/// How a key or a row is passed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Absent,
    /// One argument of the table's row type.
    Row,
    /// One argument for each column.
    Columns,
}

/// As `sql/routine.sql` gives it.
#[derive(Deserialize)]
struct Routine {
    function: String,
    owner: String,
    owner_oid: u32,
    is_procedure: bool,
    argument_types: Vec<String>,
    row_type: String,
    fields: Vec<String>,
}

/// A function as the backup has it.
pub(crate) struct Call {
    name: String,
    sql: String,
    key: Form,
    row: Form,
    /// For each field of the backup's row type, its place among a change's cells.
    fields: Vec<Option<usize>>,
}

fn key_places(table: &Table) -> Vec<usize> {
    let key: Vec<_> = table.key().map(|(index, _)| index).collect();
    if key.is_empty() {
        row_places(table)
    } else {
        key
    }
}

fn row_places(table: &Table) -> Vec<usize> {
    table.stored().map(|(index, _)| index).collect()
}

/// The user's code expects the database's own search path.
const USERS_PATH: &str = "SET LOCAL search_path TO DEFAULT";
const OWN_PATH: &str = "SET LOCAL search_path = pg_catalog, pg_temp";

pub(super) fn as_user_expects<T>(
    connection: &mut Connection,
    work: impl FnOnce(&mut Connection) -> Result<T>,
) -> Result<T> {
    connection.run(USERS_PATH)?;
    let done = work(connection)?;
    connection.run(OWN_PATH)?;
    Ok(done)
}

impl Call {
    pub(crate) fn find(
        connection: &mut Connection,
        table: &Table,
        name: &str,
        operation: RowOperation,
    ) -> Result<Self> {
        let unfit = |reason: &str| {
            Error::Failed(format!(
                "the procedure {name} for table:{} {reason}",
                table.name
            ))
        };
        let lookup = format!(
            "SELECT pg_catalog.to_regproc({})::pg_catalog.oid",
            literal(name)
        );
        let oid = as_user_expects(connection, |connection| connection.text(&lookup));
        let oid = oid.map_err(|error| {
            error.on_rejection(|reason| unfit(&format!("has a bad name: {reason}")))
        })?;
        let oid = oid.ok_or_else(|| {
            unfit("is not on the backup, or is overloaded; create it there by hand (docs/tables.md), and on the primary too")
        })?;
        let template = include_str!("../sql/routine.sql");
        let query = bind(template, &[&oid, &literal(&table.sql_name)]);
        let routine: Routine = connection.json(&query)?;
        let mut rest = &routine.argument_types[..];
        let mut form = |is_passed: bool, columns: usize| match rest.first() {
            _ if !is_passed => Some(Form::Absent),
            Some(first) if *first == routine.row_type => rest.split_off(..1).map(|_| Form::Row),
            _ => rest.split_off(..columns).map(|_| Form::Columns),
        };
        let key = form(operation != RowOperation::Insert, key_places(table).len());
        let row = form(operation != RowOperation::Delete, row_places(table).len());
        let (key, row) = key.zip(row).filter(|_| rest.is_empty()).ok_or_else(|| {
            unfit(
                "has the wrong arguments; it takes the old key, the new row or both, each as the \
                 table's row type or column by column",
            )
        })?;
        let arguments = (routine.argument_types.iter().zip(1..))
            .map(|(name, number)| parsed(&decoded(table, &format!("$1[{number}]")), name));
        let verb = if routine.is_procedure {
            "CALL"
        } else {
            "SELECT"
        };
        let call = format!("{verb} {}({})", routine.function, joined(arguments, ", "));
        let place = |field: &String| table.columns.iter().position(|one| one.name == *field);
        Ok(Self {
            name: name.to_owned(),
            sql: format!(
                "SELECT twinlog.run_as({}, {}, twinlog.settings_for({}), $1)",
                literal(&routine.owner),
                literal(&call),
                routine.owner_oid
            ),
            fields: routine.fields.iter().map(place).collect(),
            key,
            row,
        })
    }

    pub(crate) fn run(
        &self,
        connection: &mut Connection,
        table: &Table,
        change: TableChange<'_>,
    ) -> Result<()> {
        let (old, mut new) = match change {
            TableChange::Insert(new) => (new.clone(), new),
            TableChange::Update { old, new } => (old.unwrap_or_else(|| new.clone()), new),
            TableChange::Delete(old) => (old.clone(), old),
            _ => return Ok(()),
        };
        if old.len() != table.columns.len() || new.len() != old.len() {
            return Err(misshapen());
        }
        fill_in(&mut new, &old);
        let stored = stored_values(connection, table, &old, &new)?;
        let stored = stored
            .iter()
            .map(|value| value.as_deref().map_or(Cell::Null, Cell::Text));
        fill_in(&mut new, &stored.collect::<Vec<_>>());

        let records = [(self.key, &old), (self.row, &new)]
            .map(|(form, cells)| (form == Form::Row).then(|| self.record(cells)));
        let parts = [
            (self.key, &old, key_places(table)),
            (self.row, &new, row_places(table)),
        ];
        let mut arguments = Vec::new();
        for ((form, cells, places), record) in parts.into_iter().zip(&records) {
            match form {
                Form::Absent => {}
                Form::Row => arguments.push(record.as_deref()),
                Form::Columns => {
                    arguments.extend(places.into_iter().map(|index| cells[index].text()))
                }
            }
        }
        let called = connection.execute(&self.sql, &[Parameter::Bytes(arguments)]);
        called.map(drop).map_err(|error| {
            error.on_rejection(|reason| {
                Error::Failed(format!("the procedure {} failed: {reason}; mend it on the backup by hand (docs/tables.md)", self.name))
            })
        })
    }

    /// The row as the text of a composite value, in which NULL is nothing.
    fn record(&self, cells: &Cells<'_>) -> Vec<u8> {
        let mut fields = Vec::new();
        for place in &self.fields {
            let text = place.and_then(|index| cells[index].text());
            fields.push(text.map(quoted).unwrap_or_default());
        }
        [b"(", &*fields.join(&b','), b")"].concat()
    }
}

/// What the backup's own row has for the values that an update left unchanged.
fn stored_values(
    connection: &mut Connection,
    table: &Table,
    old: &Cells<'_>,
    new: &Cells<'_>,
) -> Result<Vec<Option<Bytes>>> {
    if !new.contains(&Cell::Unchanged) || table.key().next().is_none() {
        return Ok(Vec::new());
    }
    let wanted = table.columns.iter().zip(new).map(|(column, cell)| {
        if *cell == Cell::Unchanged {
            &*column.name
        } else {
            "NULL"
        }
    });
    // As a constant, a key is read while the table's owner plans the query.
    let conditions = table.key().map(|(index, column)| {
        let key = old[index].text().unwrap_or_default();
        let escaped: String = key.iter().map(|byte| format!("\\x{byte:02x}")).collect();
        let equals = column.key_operator.as_deref().unwrap_or("=");
        let base = &column.base_type;
        format!("{}::{base} {equals} E'{escaped}'::{base}", column.name)
    });
    let query = format!(
        "SELECT {} FROM twinlog_source WHERE {}",
        joined(wanted, ", "),
        joined(conditions, " AND ")
    );
    Ok(reading::only_row(connection, &table.sql_name, &query)?.unwrap_or_default())
}

fn quoted(text: &[u8]) -> Vec<u8> {
    let mut field = vec![b'"'];
    for &byte in text {
        if matches!(byte, b'"' | b'\\') {
            field.push(b'\\');
        }
        field.push(byte);
    }
    field.push(b'"');
    field
}

//! Applies a table's changes through the user's own functions, one call for each, as the function's owner.

use bytes::Bytes;

use super::blame::misshapen;
use super::owner::decoded;
use crate::catalog::{Table, parsed};
use crate::change::{Cell, Cells, TableChange, fill_in};
use crate::client::{Connection, Parameter, literal};
use crate::{Error, reading};

/// The functions for one table, each as SQL names it. A kind of change with none is applied plainly.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Procedures {
    pub insert: Option<String>,
    pub update: Option<String>,
    pub delete: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Insert,
    Update,
    Delete,
}

impl Operation {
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
    pub(crate) fn get(&self, operation: Operation) -> Option<&str> {
        match operation {
            Operation::Insert => self.insert.as_deref(),
            Operation::Update => self.update.as_deref(),
            Operation::Delete => self.delete.as_deref(),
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

pub(crate) fn as_user_expects<T>(
    connection: &mut Connection,
    work: impl FnOnce(&mut Connection) -> Result<T, Error>,
) -> Result<T, Error> {
    connection.run(USERS_PATH)?;
    let done = work(connection)?;
    connection.run(OWN_PATH).map(|_| done)
}

impl Call {
    pub(crate) fn find(
        connection: &mut Connection,
        table: &Table,
        name: &str,
        operation: Operation,
    ) -> Result<Self, Error> {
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
        type Routine = (String, String, u32, bool, Vec<String>, String, Vec<String>);
        let (function, owner, owner_oid, is_procedure, types, row_type, fields): Routine = connection.json(&format!(
            "SELECT json_build_array(format('%s.%I', pronamespace::regnamespace, proname), pg_get_userbyid(proowner), proowner::bigint, prokind = 'p', \
                 ARRAY(SELECT format_type(t, -1) FROM unnest(proargtypes) AS t), format_type(c.reltype, -1), \
                 ARRAY(SELECT quote_ident(attname) FROM pg_attribute \
                     WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)) \
             FROM pg_proc AS p, pg_class AS c WHERE p.oid = {oid} AND c.oid = {}::regclass",
            literal(&table.sql_name)
        ))?;
        let mut rest = &types[..];
        let mut form = |is_passed: bool, columns: usize| match rest.first() {
            _ if !is_passed => Some(Form::Absent),
            Some(first) if *first == row_type => rest.split_off(..1).map(|_| Form::Row),
            _ => rest.split_off(..columns).map(|_| Form::Columns),
        };
        let key = form(operation != Operation::Insert, key_places(table).len());
        let row = form(operation != Operation::Delete, row_places(table).len());
        let (key, row) = key.zip(row).filter(|_| rest.is_empty()).ok_or_else(|| {
            unfit(
                "has the wrong arguments; it takes the old key, the new row or both, each as the \
                 table's row type or column by column",
            )
        })?;
        let arguments: Vec<_> = types
            .iter()
            .zip(1..)
            .map(|(name, number)| parsed(&decoded(table, &format!("$1[{number}]")), name))
            .collect();
        let call = format!(
            "{} {function}({})",
            if is_procedure { "CALL" } else { "SELECT" },
            arguments.join(", ")
        );
        let place = |field: &String| {
            table
                .columns
                .iter()
                .position(|column| column.name == *field)
        };
        Ok(Self {
            name: name.to_owned(),
            sql: format!(
                "SELECT twinlog.run_as({}, {}, twinlog.settings_for({owner_oid}), $1)",
                literal(&owner),
                literal(&call)
            ),
            fields: fields.iter().map(place).collect(),
            key,
            row,
        })
    }

    pub(crate) fn run(
        &self,
        connection: &mut Connection,
        table: &Table,
        change: TableChange<'_>,
    ) -> Result<(), Error> {
        let (old, mut new) = match change {
            TableChange::Insert(new) => (new.clone(), new),
            TableChange::Update { old, new } => (old.unwrap_or_else(|| new.clone()), new),
            TableChange::Delete(old) => (old.clone(), old),
            _ => return Ok(()),
        };
        if [&old, &new]
            .iter()
            .any(|cells| cells.len() != table.columns.len())
        {
            return Err(misshapen());
        }
        fill_in(&mut new, &old);
        let stored = stored_values(connection, table, &old, &new)?;
        fill_in(
            &mut new,
            &stored
                .iter()
                .map(|value| value.as_deref().map_or(Cell::Null, Cell::Text))
                .collect::<Vec<_>>(),
        );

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

    fn record(&self, cells: &Cells<'_>) -> Vec<u8> {
        let quoted = |text: &[u8]| {
            let escaped = text.iter().flat_map(|&byte| {
                matches!(byte, b'"' | b'\\')
                    .then_some(b'\\')
                    .into_iter()
                    .chain([byte])
            });
            [b'"']
                .into_iter()
                .chain(escaped)
                .chain([b'"'])
                .collect::<Vec<_>>()
        };
        let field = |place: &Option<usize>| {
            place
                .and_then(|index| cells[index].text())
                .map(quoted)
                .unwrap_or_default()
        };
        [
            &b"("[..],
            &self
                .fields
                .iter()
                .map(field)
                .collect::<Vec<_>>()
                .join(&b','),
            b")",
        ]
        .concat()
    }
}

/// What the backup's own row has for the values that an update left unchanged.
fn stored_values(
    connection: &mut Connection,
    table: &Table,
    old: &Cells<'_>,
    new: &Cells<'_>,
) -> Result<Vec<Option<Bytes>>, Error> {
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
        wanted.collect::<Vec<_>>().join(", "),
        conditions.collect::<Vec<_>>().join(" AND ")
    );
    Ok(reading::only_row(connection, &table.sql_name, &query)?.unwrap_or_default())
}

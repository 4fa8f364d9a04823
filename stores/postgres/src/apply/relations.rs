//! Changes to a relation as a whole: a sequence's state, a refresh and a truncation.

use twinlog_journal::ObjectId;

use super::blame::blame;
use super::owner;
use super::procedures::as_user_expects;
use crate::Result;
use crate::catalog::{Catalog, Table};
use crate::change::SequenceState;
use crate::client::{Connection, bind, joined, literal, text_array};

/// A sequence that the catalog lacks is still to be made, and its state is then sent again.
pub(crate) fn set_sequences(
    catalog: &Catalog,
    states: impl IntoIterator<Item = (ObjectId, SequenceState)>,
) -> String {
    let statement = |(id, state): (ObjectId, SequenceState)| {
        let SequenceState {
            last_value,
            is_called,
        } = state;
        // It may have been read after a change to its bounds that is still to come.
        Some(format!(
            "SELECT setval(seqrelid, '{last_value}', {is_called}) FROM pg_sequence \
             WHERE seqrelid = to_regclass({}) AND '{last_value}' BETWEEN seqmin AND seqmax;",
            literal(catalog.others.get(&id)?)
        ))
    };
    states.into_iter().filter_map(statement).collect()
}

/// PostgreSQL runs the view's query as its owner.
pub(super) fn refresh(connection: &mut Connection, view: &Table, with_data: bool) -> Result<()> {
    let sql = format!(
        "REFRESH MATERIALIZED VIEW {} WITH {} DATA",
        view.sql_name,
        if with_data { "" } else { "NO" }
    );
    as_user_expects(connection, |connection| connection.run(&sql))
}

/// Tables that a foreign key joins can be truncated only together. A key from a table that is not
/// among them forbids it, and CASCADE would empty that table too.
pub(super) fn truncate(connection: &mut Connection, tables: &[(ObjectId, &Table)]) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let names = || tables.iter().map(|(_, table)| &table.sql_name);
    let template = include_str!("../sql/truncate_runs_user_code.sql");
    let is_unsafe = bind(template, &[&text_array(names())]);
    let truncate = |connection: &mut Connection| {
        if connection.json(&is_unsafe)? {
            return Ok(false);
        }
        connection.run(&format!("TRUNCATE ONLY {}", joined(names(), ", ONLY ")))?;
        Ok(true)
    };
    match connection.attempt(truncate) {
        Ok(true) => return Ok(()),
        Err(error) if !error.is_rejection() => return Err(error),
        _ => {}
    }
    for &(id, table) in tables {
        owner::delete(connection, table, "").map_err(blame(id, table))?;
    }
    Ok(())
}

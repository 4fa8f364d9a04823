//! Changes to a relation as a whole: a sequence's state, a refresh and a truncation.

use twinlog_journal::ObjectId;

use super::blame::blame;
use super::owner;
use super::procedures::as_user_expects;
use crate::Error;
use crate::catalog::{Catalog, Table};
use crate::change::SequenceState;
use crate::client::{Connection, literal};

/// A sequence that the catalog lacks is still to be made, and its state is then sent again.
pub(crate) fn set_sequences(
    catalog: &Catalog,
    states: impl IntoIterator<Item = (ObjectId, SequenceState)>,
) -> String {
    let statement = |(
        id,
        SequenceState {
            last_value,
            is_called,
        },
    )| {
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
pub(crate) fn refresh(
    connection: &mut Connection,
    view: &Table,
    with_data: bool,
) -> Result<(), Error> {
    let sql = format!(
        "REFRESH MATERIALIZED VIEW {} WITH {} DATA",
        view.sql_name,
        if with_data { "" } else { "NO" }
    );
    as_user_expects(connection, |connection| connection.run(&sql).map(drop))
}

/// Tables that a foreign key joins can be truncated only together. A key from a table that is not
/// among them forbids it, and CASCADE would empty that table too.
pub(crate) fn truncate(
    connection: &mut Connection,
    tables: &[(ObjectId, &Table)],
) -> Result<(), Error> {
    if tables.is_empty() {
        return Ok(());
    }
    let names: Vec<_> = tables
        .iter()
        .map(|(_, table)| format!("ONLY {}", table.sql_name))
        .collect();
    // A trigger would run a user's code here, and not as that user.
    let sql = format!(
        "SELECT to_json(bool_or(NOT twinlog.is_safe_as_owner(relation) OR EXISTS (SELECT FROM pg_trigger WHERE tgenabled IN ('A', 'R') \
         AND tgfoid <> 'twinlog.fence_rows'::regproc AND tgrelid = relation))) FROM unnest(ARRAY[{}]::regclass[]) AS relation",
        tables
            .iter()
            .map(|(_, table)| literal(&table.sql_name))
            .collect::<Vec<_>>()
            .join(", ")
    );
    let truncate = |connection: &mut Connection| {
        if connection.json(&sql)? {
            Ok(false)
        } else {
            connection
                .run(&format!("TRUNCATE {}", names.join(", ")))
                .map(|_| true)
        }
    };
    match connection.attempt(truncate) {
        Ok(true) => return Ok(()),
        Err(error) if !error.is_rejection() => {
            return Err(error);
        }
        _ => {}
    }
    tables
        .iter()
        .zip(&names)
        .try_for_each(|(&(id, table), name)| {
            owner::write(
                connection,
                table,
                &format!("DELETE FROM {name}"),
                Vec::new(),
            )
            .map(drop)
            .map_err(blame(id, table))
        })
}

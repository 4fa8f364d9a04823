//! Narrows a clone to the tables that some patterns match at its instant.

use twinlog_journal::Body;
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{Pattern, Replay};

use crate::catalog::Catalog;
use crate::change::TableChange;
use crate::client::{Connection, MOST_LOCKED, bind, text_array};
use crate::error::Result;
use crate::schema::ddl::Ddl;

/// The words of a statement that reads another table, or after which a pattern can match one that it did not.
const WIDENING: [&str; 5] = ["REFERENCES", "VALIDATE", "RENAME", "SCHEMA", "ATTACH"];

/// Whether replay needs only the tables that match in the base.
pub(super) fn can_be_narrow(replay: &Replay) -> Result<bool> {
    let mut is_narrow = true;
    replay.scan(
        "following the names",
        replay.base.span().replay_after,
        replay.through,
        |_, entry| {
            if let Body::Change(change) = entry.body
                && change.object.0 == 0
                && change.scope != twinlog_journal::Scope::Content
            {
                is_narrow &= match decode(change.payload) {
                    Some(TableChange::Ddl(json)) => {
                        serde_json::from_str(json).is_ok_and(|ddl: Ddl| {
                            let statement = ddl.statement.to_ascii_uppercase();
                            !ddl.tag.starts_with("ALTER")
                                || !WIDENING.iter().any(|word| statement.contains(word))
                        })
                    }
                    // It may be a part of a long statement.
                    other => other.is_some(),
                };
            }
            Ok(())
        },
    )?;
    Ok(is_narrow)
}

/// Drops every other table and view. The types, functions and sequences stay, since a table may need any of them.
pub(super) fn drop_unwanted(connection: &mut Connection, patterns: &[Pattern]) -> Result<()> {
    let catalog = Catalog::read(connection)?;
    let wanted = catalog
        .tables
        .values()
        .filter(|table| Pattern::any_wants(patterns, &table.object_name()));
    let names = text_array(wanted.map(|table| &table.sql_name));
    let next = bind(
        include_str!("../sql/drop_unwanted.sql"),
        &[&names, &(MOST_LOCKED / 10)],
    );
    while let Some(statements) = connection.text(&next)? {
        connection.run(&statements)?;
    }
    Ok(())
}

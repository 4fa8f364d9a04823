//! Puts every table that can be published into the group's publication.

use super::Shared;
use crate::Error;
use crate::catalog::{Catalog, SENDS_GENERATED, own_name};
use crate::client::{Connection, Interrupt};
use crate::error::code;
use crate::narrator::remember_names;

/// While it waits for a lock, the application's own statements queue behind it.
const LOCK_WAIT: &str = "200ms";
const BETWEEN_TRIES: std::time::Duration = std::time::Duration::from_secs(1);

/// The statements that are still to be run, for a table each.
pub(super) fn pending(shared: &Shared, connection: &mut Connection) -> Result<Vec<String>, Error> {
    let name = own_name(&shared.settings.group);
    connection.json(&format!(
        "SELECT coalesce(json_agg(concat( \
             CASE WHEN lacks_identity THEN format('SELECT twinlog.give_identity(%s);', relid) END, \
             CASE WHEN prrelid IS NULL THEN format('ALTER PUBLICATION {name} ADD TABLE ONLY %s', relid::regclass) END)), '[]') \
         FROM twinlog.tables() LEFT JOIN pg_publication_rel \
             ON prrelid = relid AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = '{name}') \
         WHERE is_publishable AND (lacks_identity OR prrelid IS NULL)"
    ))
}

pub(super) fn publish(
    shared: &Shared,
    connection: &mut Connection,
    interrupt: &Interrupt,
) -> Result<(), Error> {
    let _alone = shared.publishing.lock();
    let name = own_name(&shared.settings.group);
    let mut options =
        "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
            .to_owned();
    if connection.version >= SENDS_GENERATED {
        options += ", publish_generated_columns = stored";
    }
    let existing = connection.text(&format!(
        "SELECT 1 FROM pg_publication WHERE pubname = '{name}'"
    ))?;
    connection.run(&match existing {
        Some(_) => {
            format!("ALTER PUBLICATION {name} SET ({options}); SELECT twinlog.keep_updatable()")
        }
        None => format!("CREATE PUBLICATION {name} WITH ({options})"),
    })?;
    loop {
        let mut is_done = true;
        for statements in pending(shared, connection)? {
            match connection.run(&format!(
                "SET LOCAL lock_timeout = '{LOCK_WAIT}'; {statements}"
            )) {
                Err(error) if error.has_code(code::LOCK_NOT_AVAILABLE) => is_done = false,
                other => drop(other?),
            }
        }
        if is_done {
            return remember_names(
                &shared.settings.state_directory,
                &Catalog::read(connection)?,
            );
        }
        if !shared.rest(BETWEEN_TRIES) || interrupt() {
            return Err(Error::Interrupted);
        }
    }
}

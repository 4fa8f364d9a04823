//! Refuses a database that is not this backup's own. A copy would overwrite it.

use std::path::Path;

use twinlog_replicator::state_file;

use crate::client::Connection;
use crate::installed::Installed;
use crate::{Error, Result, Target};

const TOKEN_FILE: &str = "database.state";

pub(crate) fn stored_token(state_directory: &Path) -> Result<Option<String>> {
    Ok(state_file::load(&state_directory.join(TOKEN_FILE))?)
}

/// Ties a database to this state directory. Its progress means nothing beside another's journal.
pub(crate) fn token(state_directory: &Path) -> Result<String> {
    if let Some(token) = stored_token(state_directory)? {
        return Ok(token);
    }
    let token = format!("{:032x}", fastrand::u128(..));
    state_file::save(&state_directory.join(TOKEN_FILE), &token)?;
    Ok(token)
}

/// `None` for a database that has no tables yet.
pub(crate) fn require_own_database(
    target: &Target,
    token: Option<&str>,
    connection: &mut Connection,
) -> Result<Option<Installed>> {
    let refusal = |finding: String| {
        Error::Refused(format!(
            "the database {target:?} {finding}, and is left as it is. A backup with no state \
             starts from an empty or missing database, so correct `postgres`, rename the \
             database, or run `twinlog rejoin` to save what differs and adopt the rest"
        ))
    };
    if let Some(installed) = Installed::read(connection)? {
        if token.is_some() && installed.token.as_deref() == token {
            return Ok(Some(installed));
        }
        // A stop may have come between making the schema and giving it the token.
        let is_unused = installed.token.is_none()
            && !connection
                .exists("SELECT 1 FROM pg_publication WHERE pubname LIKE 'twinlog\\_%'")?;
        if !is_unused {
            let role = installed.role;
            return Err(refusal(format!("is or was another node's twinlog {role}")));
        }
    }
    // An extension's tables come with it.
    let own = connection.text(
        "SELECT c.oid::regclass FROM pg_class AS c WHERE relkind IN ('r', 'p', 'm') AND relpersistence <> 't' AND c.oid >= 16384 \
         AND relnamespace::regnamespace::text <> 'information_schema' \
         AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')) LIMIT 1",
    )?;
    let Some(table) = own else {
        return Ok(None);
    };
    let table = table.escape_debug();
    Err(refusal(format!("has tables of its own, such as {table}")))
}

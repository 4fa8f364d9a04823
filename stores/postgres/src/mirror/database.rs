//! What a copy needs outside the database: the roles, and the database itself.

use super::setup::Setup;
use crate::Error;
use crate::client::{Connection, identifier};
use crate::copy::Manifest;
use crate::error::code;

/// Returns a connection to the database, which it creates if need be.
pub(super) fn prepare(setup: &Setup, manifest: &Manifest) -> Result<Connection, Error> {
    let target = &setup.settings.target;
    let mut connection = match setup.connect_if_exists()? {
        Some(mut connection) => {
            create_roles(&mut connection, &manifest.roles)?;
            connection
        }
        None => {
            let (_, mut neighbour) = Connection::open_beside(target, &setup.interrupt)?;
            create_roles(&mut neighbour, &manifest.roles)?;
            let created = neighbour.run(&format!(
                "CREATE DATABASE {} {}",
                identifier(&target.database()),
                manifest.database_options
            ));
            created.map_err(|error| {
                error.on_rejection(|reason| {
                    Error::Unsuitable(format!(
                        "cannot create the database {target:?} ({reason}); create it by hand"
                    ))
                })
            })?;
            setup.connect()?
        }
    };
    let encoding = connection.text("SHOW server_encoding")?.unwrap_or_default();
    if encoding != manifest.encoding {
        return Err(Error::Unsuitable(format!(
            "the database {target:?} has the encoding {encoding}, and the primary's has {}; \
             drop it, and twinlog makes one that fits",
            manifest.encoding
        )));
    }
    Ok(connection)
}

/// A role that is already there may serve other databases, and is left as it is.
fn create_roles(connection: &mut Connection, statements: &[String]) -> Result<(), Error> {
    let mut kept = None;
    // One transaction, so that no crash leaves a role without its password.
    connection.run("BEGIN")?;
    for statement in statements {
        if kept
            .as_ref()
            .is_some_and(|prefix| statement.starts_with(prefix))
        {
            continue;
        }
        let mut attempt = |sql: &str| connection.attempt(|connection| connection.run(sql));
        // An older server lacks a membership's options, and the grantor may have no say here.
        let plain = statement
            .split(" WITH INHERIT TRUE")
            .next()
            .and_then(|rest| rest.split(" GRANTED BY ").next());
        let plain =
            plain.filter(|_| statement.starts_with("GRANT ") && !statement.contains("FALSE"));
        let Err(error) = attempt(statement).or_else(|error| plain.map_or(Err(error), attempt))
        else {
            continue;
        };
        match statement.strip_prefix("CREATE ROLE ") {
            Some(name) if error.has_code(code::DUPLICATE_OBJECT) => {
                kept = Some(format!("ALTER ROLE {} ", name.trim_end_matches(';')))
            }
            Some(_) => return Err(error),
            None => tracing::warn!("a role's setting or membership is not copied: {error}"),
        }
    }
    connection.run("COMMIT").map(drop)
}

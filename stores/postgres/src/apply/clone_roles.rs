//! The roles of a clone. They belong to its whole server, so one that is there is never changed.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::client::{Connection, Parameter, identifier, literal};
use crate::error::{Result, protocol};

/// Marks a role that was made only to own what a clone has.
const STAND_IN: &str = "stands in for a role, in a clone of twinlog's";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Made {
    /// They cannot log in, go on following the journal, and are dropped once nothing needs them.
    AsStandIns,
    ForGood,
}

/// Makes the roles that the server lacks, and gives the database its owner, settings and grants. `all` is as
/// `twinlog.roles()` has it.
pub(crate) fn follow_in_clone(connection: &mut Connection, all: &str, made: Made) -> Result<()> {
    let all: Value = serde_json::from_str(all).map_err(protocol)?;
    let query = format!(
        "SELECT rolname FROM pg_roles WHERE shobj_description(oid, 'pg_authid') IS DISTINCT FROM {} UNION SELECT 'public'",
        literal(STAND_IN)
    );
    let present: BTreeSet<String> = connection.list(&query)?.into_iter().collect();
    let mut missing = all["roles"].as_object().cloned().unwrap_or_default();
    missing.retain(|_, role| {
        role["name"]
            .as_str()
            .is_some_and(|name| !present.contains(name))
    });
    for role in missing.values_mut().filter(|_| made == Made::AsStandIns) {
        role["options"] = role["options"]
            .as_str()
            .unwrap_or_default()
            .replace(" LOGIN", " NOLOGIN")
            .into();
        role["comment"] = STAND_IN.into();
    }
    for (sent, object) in [
        (json!({ "server": "", "roles": missing }), "roles"),
        (all, "database"),
    ] {
        let sql = "SELECT twinlog.try(statement) FROM unnest(ARRAY(SELECT statement FROM twinlog.role_differences($1::jsonb) WHERE object = $2)) AS statement";
        // One statement can need another's effect, as a grant needs the new owner.
        for _ in 0..3 {
            connection.execute(
                sql,
                &[Parameter::text(&sent.to_string()), Parameter::text(object)],
            )?;
        }
    }
    Ok(())
}

/// Drops those that no clone needs any more.
pub(crate) fn drop_stand_ins(connection: &mut Connection) -> Result<()> {
    let query = format!(
        "SELECT rolname FROM pg_roles WHERE shobj_description(oid, 'pg_authid') = {}",
        literal(STAND_IN)
    );
    for role in connection.list::<String>(&query)? {
        match connection.run(&format!("DROP ROLE {}", identifier(&role))) {
            Err(error) if !error.is_rejection() => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// A script for `psql` that makes the roles, and leaves any that is there as it is.
pub(crate) fn script(connection: &mut Connection, all: &str) -> Result<String> {
    let answer = connection.execute(
        include_str!("../sql/roles_script.sql"),
        &[Parameter::text(all)],
    )?;
    let lines = answer
        .rows
        .iter()
        .flatten()
        .flatten()
        .map(|line| String::from_utf8_lossy(line) + "\n");
    Ok(lines.collect())
}

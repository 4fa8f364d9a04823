//! What a backup's database needs of its server: to be there, with the primary's locale and tablespaces.

use std::collections::BTreeSet;

use twinlog_replicator::{DEFINITIONS, FlagCause, first_few, printable};

use crate::Error;
use crate::apply::state::Setup;
use crate::catalog::read_locale;
use crate::client::{Connection, identifier, literal};
use crate::dialogue::Manifest;
use crate::error::protocol;
use crate::schema::script::{Entry, bytes_of, raw_json};

/// Returns a connection to the database, which it creates if need be.
pub(crate) fn connect(setup: &Setup, manifest: &Manifest) -> Result<Connection, Error> {
    if let Some(connection) = setup.connect_if_exists()? {
        return Ok(connection);
    }
    let target = &setup.settings.target;
    let (_, mut neighbour) = Connection::open_beside(target, &setup.interrupt)?;
    let created = neighbour.run(&format!(
        "CREATE DATABASE {} TEMPLATE template0 {}",
        identifier(&target.database()),
        manifest.locale
    ));
    created.map_err(|error| {
        error.on_rejection(|reason| {
            Error::Unsuitable(format!(
                "cannot create the database {target:?} with the primary's {} ({reason}); install \
                 that locale on this node, and restart PostgreSQL",
                manifest.locale
            ))
        })
    })?;
    setup.connect()
}

/// How the database's encoding or locale is not the primary's, if it is not.
pub(crate) fn other_locale(
    setup: &Setup,
    connection: &mut Connection,
    primarys: &str,
) -> Result<Option<String>, Error> {
    let own = read_locale(connection)?;
    // The C library takes UTF-8 and utf8 for the same.
    let plain = |locale: &str| {
        let locale = locale.to_ascii_lowercase().replace("utf-8", "utf8");
        locale.replace("'posix'", "'c'")
    };
    let target = &setup.settings.target;
    Ok((plain(&own) != plain(primarys)).then(|| {
        format!(
            "the database {target:?} has {own}, and the primary's has {primarys}, so they would \
             store or sort text differently; drop it, and twinlog makes one that fits"
        )
    }))
}

/// The server's, as SQL writes them.
pub(crate) fn tablespaces(connection: &mut Connection) -> Result<BTreeSet<String>, Error> {
    raw_json(
        connection,
        "SELECT json_agg(quote_ident(spcname)) FROM pg_tablespace",
    )
}

/// Names what the primary has and this server cannot take on, which keeps the pair from being ready.
/// `present` are the tablespaces as of before the comparison or the copy, so that one made meanwhile is noticed.
pub(crate) fn report_unfit(
    setup: &Setup,
    connection: &mut Connection,
    locale: &str,
    entries: &[Entry],
    present: &BTreeSet<String>,
) -> Result<(), Error> {
    let missing: BTreeSet<_> = (entries.iter())
        .filter_map(|entry| entry.tablespace.clone())
        .filter(|name| !present.contains(name))
        .collect();
    let lacks = |name: &String| {
        let name = printable(&bytes_of(name));
        format!(
            "this backup's server lacks the tablespace {name}, so what the primary has in it is in \
             the database's own; run CREATE TABLESPACE {name} there"
        )
    };
    let mut findings: Vec<_> = missing.iter().map(lacks).collect();
    findings.extend(other_locale(setup, connection, locale)?);
    let found = (!findings.is_empty()).then(|| first_few(findings));
    let json = serde_json::to_string(&found).map_err(protocol)?;
    connection.run(&format!(
        "SELECT twinlog.note('unfit', '', nullif({}::jsonb, 'null'))",
        literal(&json)
    ))?;
    match found {
        Some(found) => setup.unprotected.raise(found),
        None => setup.unprotected.clear(),
    }
    *setup.missing_tablespaces.lock() = missing;
    Ok(())
}

/// After a start: names what was found before, and has it looked at again.
pub(crate) fn recall_unfit(setup: &Setup, connection: &mut Connection) -> Result<(), Error> {
    let found: Option<String> = connection.json("SELECT twinlog.noted('unfit', '')")?;
    if let Some(found) = found.filter(|_| setup.audits_schema()) {
        setup.unprotected.raise(found);
        setup.flag(DEFINITIONS, FlagCause::Unverified, "the backup has started");
    }
    Ok(())
}

//! What a backup's database needs of its server: to be there, with the primary's locale and tablespaces.

use std::collections::BTreeSet;

use twinlog_replicator::{DEFINITIONS, FlagCause, first_few, printable};

use crate::apply::state::BackupGroup;
use crate::catalog::read_locale;
use crate::client::{Connection, identifier, json_literal};
use crate::dialogue::Manifest;
use crate::schema::script::{DumpEntry, bytes_of, raw_json};
use crate::{Error, Result};

/// Returns a connection to the database, which it creates if need be.
pub(crate) fn connect(backup: &BackupGroup, manifest: &Manifest) -> Result<Connection> {
    if let Some(connection) = backup.connect_if_exists()? {
        return Ok(connection);
    }
    let target = &backup.options.target;
    let (_, mut other_database) = Connection::open_beside(target, &backup.interrupt)?;
    let created = other_database.run(&format!(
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
    backup.connect()
}

/// How the database's encoding or locale is not the primary's, if it is not.
pub(super) fn other_locale(
    backup: &BackupGroup,
    connection: &mut Connection,
    primarys: &str,
) -> Result<Option<String>> {
    let own = read_locale(connection)?;
    // The C library takes UTF-8 and utf8 for the same.
    let plain = |locale: &str| {
        let locale = locale.to_ascii_lowercase().replace("utf-8", "utf8");
        locale.replace("'posix'", "'c'")
    };
    let target = &backup.options.target;
    Ok((plain(&own) != plain(primarys)).then(|| {
        format!(
            "the database {target:?} has {own}, and the primary's has {primarys}, so they would \
             store or sort text differently; drop it, and twinlog makes one that fits"
        )
    }))
}

/// The server's, as SQL writes them.
pub(crate) fn tablespaces(connection: &mut Connection) -> Result<BTreeSet<String>> {
    raw_json(
        connection,
        "SELECT json_agg(quote_ident(spcname)) FROM pg_tablespace",
    )
}

/// Names what the primary has and this server cannot take on, which keeps the pair from being ready.
/// `present` are the tablespaces as of before the comparison or the copy, so that one made meanwhile is noticed.
pub(crate) fn report_unfit(
    backup: &BackupGroup,
    connection: &mut Connection,
    locale: &str,
    entries: &[DumpEntry],
    present: &BTreeSet<String>,
) -> Result<()> {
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
    findings.extend(other_locale(backup, connection, locale)?);
    let found = (!findings.is_empty()).then(|| first_few(findings));

    connection.run(&format!(
        "SELECT twinlog.note('unfit', '', nullif({}::jsonb, 'null'))",
        json_literal(&found)?
    ))?;
    match found {
        Some(found) => backup.unprotected.raise(found),
        None => backup.unprotected.clear(),
    }
    *backup.missing_tablespaces.lock() = missing;
    Ok(())
}

/// After a start: names what was found before, and has it looked at again.
pub(crate) fn recall_unfit(backup: &BackupGroup, connection: &mut Connection) -> Result<()> {
    let found: Option<String> = connection.json("SELECT twinlog.noted('unfit', '')")?;
    if let Some(found) = found {
        backup.unprotected.raise(found);
        backup.flag(DEFINITIONS, FlagCause::Unverified, "the backup has started");
    }
    Ok(())
}

//! Decides whether a copy can keep the backup's schema, and learns from one that has replaced it.

use std::collections::BTreeSet;
use std::time::Duration;

use twinlog_replicator::{DEFINITIONS, FlagCause};

use super::database;
use crate::Error;
use crate::apply::state::Setup;
use crate::client::Connection;
use crate::dialogue::Manifest;
use crate::schema::definitions::{Comparison, Definitions, Synonyms, Unlike};
use crate::schema::dump::read_definitions;
use crate::schema::synonyms::{store_synonyms, stored_synonyms};

const BETWEEN_TRIES: Duration = Duration::from_millis(200);

/// It waits while someone keeps a table locked.
pub(crate) fn own_definitions(
    setup: &Setup,
    connection: &mut Connection,
) -> Result<Definitions, Error> {
    loop {
        if let Some(definitions) = read_definitions(&setup.settings.target, connection)? {
            return Ok(definitions);
        }
        setup.settings.context.cancel.check()?;
        std::thread::sleep(BETWEEN_TRIES);
    }
}

/// Whether a copy can keep the schema that is here. A copy sets the replica identities that twinlog gives.
pub(crate) fn is_alike(
    setup: &Setup,
    connection: &mut Connection,
    manifest: &Manifest,
) -> Result<bool, Error> {
    let comparison = Comparison {
        primary: &manifest.definitions(),
        backup: &own_definitions(setup, connection)?,
        synonyms: &stored_synonyms(connection)?,
        tablespaces: &database::tablespaces(connection)?,
    };
    let is_of_identity = |unlike: &Unlike<'_>| {
        [&unlike.primarys, &unlike.backups].iter().all(|side| {
            side.as_ref().is_some_and(|statements| {
                (statements.iter()).all(|statement| statement.ends_with(" REPLICA IDENTITY FULL"))
            })
        })
    };
    Ok(comparison.differences().iter().all(is_of_identity))
}

/// To be called just after a copy has replaced the schema.
pub(crate) fn learn_synonyms(
    setup: &Setup,
    connection: &mut Connection,
    manifest: &Manifest,
) -> Result<(), Error> {
    let comparison = Comparison {
        primary: &manifest.definitions(),
        backup: &own_definitions(setup, connection)?,
        synonyms: &Synonyms::new(),
        // Another placement is no rewording.
        tablespaces: &BTreeSet::new(),
    };
    let synonyms = comparison.rewordings();
    let rest = Comparison {
        synonyms: &synonyms,
        ..comparison
    };
    if !rest.differences().is_empty() && !setup.settings.takes_snapshots {
        setup.flag(
            DEFINITIONS,
            FlagCause::Unverified,
            "a copy has left it different",
        );
    }
    store_synonyms(connection, &synonyms)
}

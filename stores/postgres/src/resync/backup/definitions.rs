//! Decides whether a copy can keep the backup's schema, and learns from one that has replaced it.

use std::collections::BTreeSet;
use std::time::Duration;

use twinlog_replicator::{DEFINITIONS, FlagCause};

use super::database;
use crate::Result;
use crate::apply::state::BackupGroup;
use crate::client::Connection;
use crate::dialogue::Manifest;
use crate::schema::definitions::{Comparison, Definitions, ObjectDiff, Synonyms};
use crate::schema::dump::read_definitions;
use crate::schema::synonyms::{store_synonyms, stored_synonyms};

const BETWEEN_TRIES: Duration = Duration::from_millis(200);

/// It waits while someone keeps a table locked.
pub(crate) fn own_definitions(
    backup: &BackupGroup,
    connection: &mut Connection,
) -> Result<Definitions> {
    loop {
        if let Some(definitions) = read_definitions(&backup.options.target, connection)? {
            return Ok(definitions);
        }
        backup.context.cancel.check()?;
        std::thread::sleep(BETWEEN_TRIES);
    }
}

/// Whether a copy can keep the schema that is here. A copy sets the replica identities that twinlog gives.
pub(crate) fn is_alike(
    backup: &BackupGroup,
    connection: &mut Connection,
    manifest: &Manifest,
) -> Result<bool> {
    let comparison = Comparison {
        primary: &manifest.definitions(),
        backup: &own_definitions(backup, connection)?,
        synonyms: &stored_synonyms(connection)?,
        tablespaces: &database::tablespaces(connection)?,
    };
    let is_of_identity = |unlike: &ObjectDiff<'_>| {
        [&unlike.primarys, &unlike.backups].iter().all(|side| {
            side.as_ref().is_some_and(|statements| {
                (statements.iter()).all(|statement| statement.ends_with(" REPLICA IDENTITY FULL"))
            })
        })
    };
    Ok(comparison.differences().iter().all(is_of_identity))
}

/// To be called just after a copy has replaced the schema.
pub(super) fn learn_synonyms(
    backup: &BackupGroup,
    connection: &mut Connection,
    manifest: &Manifest,
) -> Result<()> {
    let comparison = Comparison {
        primary: &manifest.definitions(),
        backup: &own_definitions(backup, connection)?,
        synonyms: &Synonyms::new(),
        // Another placement is no rewording.
        tablespaces: &BTreeSet::new(),
    };
    let synonyms = comparison.rewordings();
    let rest = Comparison {
        synonyms: &synonyms,
        ..comparison
    };
    if !rest.differences().is_empty() && backup.group.capture.journals_changes() {
        let reason = "a copy has left it different";
        backup.flag(DEFINITIONS, FlagCause::Unverified, reason);
    }
    store_synonyms(connection, &synonyms)
}

//! Checks that the server is fit and is the one that was being replicated, and prepares it.

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, Mark, Stamp, StoreKind};

use super::Shared;
use super::slot::Slot;
use crate::Error;
use crate::catalog::Installed;
use crate::client::{Connection, Purpose};
use crate::error::code;

/// One slot and sender for capture, and one more while a copy begins.
const SLOTS_NEEDED: u32 = 2;
const WAL_BOUND: &str = "10GB";

/// Tells a database from one that was made anew, restored or upgraded. It is stored.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Identity {
    system: i64,
    pub(super) database: u32,
    /// Absent on a standby.
    timeline: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Server {
    identity: Identity,
    wal_end: Stamp,
    wal_level: String,
    max_replication_slots: u32,
    max_wal_senders: u32,
    keeps_unlimited_wal: bool,
}

fn refusal(shared: &Shared, finding: &str) -> Error {
    Error::Refused(format!(
        "the database {:?} {finding}. The backup is untouched. To make the backup match the \
         database as it is now, start once with `twinlog run --accept-database`",
        shared.settings.target
    ))
}

/// Changes nothing on the server.
pub(super) fn connect_and_check(
    shared: &Shared,
    slot: &mut Slot,
) -> Result<(Connection, Server), Error> {
    let target = &shared.settings.target;
    let mut connection =
        shared
            .connect(Purpose::Queries)
            .map_err(|error| match slot.identity() {
                _ if !error.has_code(code::NO_SUCH_DATABASE) => error,
                Some(_) => refusal(shared, "is gone"),
                None => Error::Unsuitable(format!(
                    "the database {target:?} does not exist; create it, or correct `postgres`"
                )),
            })?;
    let server: Server = connection.json(include_str!("../sql/server.sql"))?;
    if server.identity.timeline.is_none() {
        return Err(Error::Unsuitable(format!(
            "{target:?} is on a standby; name the server that takes writes"
        )));
    }
    let fixes = [
        (server.wal_level != "logical", "wal_level = logical"),
        (
            server.max_replication_slots < SLOTS_NEEDED,
            "max_replication_slots = 10",
        ),
        (
            server.max_wal_senders < SLOTS_NEEDED,
            "max_wal_senders = 10",
        ),
    ];
    let fixes = fixes.into_iter().filter(|(is_needed, _)| *is_needed);
    let fixes =
        String::from_iter(fixes.map(|(_, setting)| format!(" ALTER SYSTEM SET {setting};")));
    if !fixes.is_empty() {
        return Err(Error::Unsuitable(format!(
            "the server at {} is not set up for logical decoding. Run there:{fixes} and then restart PostgreSQL",
            target.server()
        )));
    }
    if Installed::read(&mut connection)?.is_some_and(|installed| installed.role != "primary") {
        return Err(Error::Refused(format!(
            "the database {target:?} is a twinlog backup; correct `postgres`, or see \
             \"Taking over on a backup\" in docs/operating.md"
        )));
    }
    let finding = match slot.identity() {
        Some(known) if *known != server.identity => {
            Some("is not the one that twinlog last replicated")
        }
        _ if slot.confirmed() > Some(server.wal_end) || slot.has_gone_back(&mut connection)? => {
            Some("has gone back to an earlier state, or has lost the schema twinlog")
        }
        _ => None,
    };
    if let Some(finding) = finding.filter(|_| !slot.may_change_database()) {
        return Err(refusal(shared, finding));
    }
    slot.adopt(&server.identity, finding.is_some())?;
    Ok((connection, server))
}

/// Whether every change to the schema leaves its mark in the stream.
pub(super) fn is_watched(connection: &mut Connection) -> Result<bool, Error> {
    connection.json(
        "SELECT to_json(count(*) = 2) FROM pg_event_trigger \
         WHERE evtname IN ('twinlog_ddl', 'twinlog_drop') AND evtenabled = 'A'",
    )
}

pub(super) fn install(
    shared: &Shared,
    connection: &mut Connection,
    server: &Server,
    slot: &mut Slot,
) -> Result<(), Error> {
    let was_watched = is_watched(connection)?;
    if !was_watched {
        slot.give_up("twinlog's event triggers were dropped or disabled")?;
    }
    connection.run(&Installed::script("primary", &shared.settings.group, ""))?;
    if !was_watched {
        connection.run(include_str!("../sql/watch_ddl.sql"))?;
    }
    // A daemon that stays down must not fill the server's disk.
    if server.keeps_unlimited_wal {
        connection.run("INSERT INTO twinlog.altered VALUES ('setting', 'max_slot_wal_keep_size', '-1') ON CONFLICT DO NOTHING")?;
        let bounded = connection.run(&format!(
            "ALTER SYSTEM SET max_slot_wal_keep_size = '{WAL_BOUND}'"
        ));
        match bounded.and_then(|_| connection.run("SELECT pg_reload_conf()")) {
            Ok(_) => tracing::info!("max_slot_wal_keep_size was unlimited, and is now {WAL_BOUND}"),
            Err(error) => {
                tracing::warn!("cannot bound max_slot_wal_keep_size, so set it by hand: {error}")
            }
        }
    }
    if slot.confirmed().is_none() {
        // Before the new slot exists, so that no crash can leave it without its gap.
        let gap = shared
            .appender
            .append(Body::Mark(Mark::Gap(StoreKind::Tables)));
        super::stream::require_durable(shared, gap)?;
    }
    Ok(())
}

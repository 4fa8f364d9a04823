//! Checks that the server is fit and is the one that was being replicated, and prepares it.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, CommitLsn, Mark};

use super::publish::publish;
use super::slot::Slot;
use super::state::Capture;
use super::{Alarms, standby, wal_bound};
use crate::catalog::own_name;
use crate::change::{Doubt, STORE};
use crate::client::{Connection, Purpose, literal};
use crate::error::code;
use crate::installed::Installed;
use crate::{Error, Result, Target};

const IS_ANOTHER: &str = "is not the one that twinlog last replicated";
const PROBE_EVERY: Duration = Duration::from_secs(2);

/// Tells a database from one that was made anew, restored or upgraded. It is stored.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    system: i64,
    pub(crate) database: u32,
    /// Absent on a standby.
    timeline: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct Server {
    pub(crate) identity: Identity,
    pub(super) wal_end: CommitLsn,
    /// Tells a server from its clone.
    started: String,
    wal_level: String,
    max_replication_slots: u32,
    max_wal_senders: u32,
}

fn refusal(capture: &Capture, finding: &str) -> Error {
    Error::Refused(format!(
        "the database {:?} {finding}. The backup is untouched. To make the backup match the \
         database as it is now, start once with `twinlog run --accept-database`",
        capture.target()
    ))
}

/// Groups that do not know that they share a database would take each other's tables.
fn require_one_name(capture: &Capture, server: &Server) -> Result<()> {
    static FIRST_GROUPS: Mutex<Vec<((Identity, String), String)>> = Mutex::new(Vec::new());
    let mut known = FIRST_GROUPS.lock();
    let this = (server.identity.clone(), server.started.clone());
    match known.iter().find(|(database, _)| *database == this) {
        None => known.push((this, capture.name().to_owned())),
        Some((_, other)) if capture.rules().index_of(other).is_some() => {}
        Some((_, other)) => {
            return Err(Error::Unsuitable(format!(
                "group {other} reaches the same database by another name; give both the same \
                 `postgres`"
            )));
        }
    }
    Ok(())
}

pub(crate) fn read_server(connection: &mut Connection) -> Result<Server> {
    connection.json(include_str!("../sql/server.sql"))
}

impl Server {
    pub(crate) fn require_writable(&self, target: &Target) -> Result<()> {
        match self.identity.timeline {
            Some(_) => Ok(()),
            None => Err(Error::Unsuitable(format!(
                "{target:?} is on a standby; name the server that takes writes"
            ))),
        }
    }
}

pub(crate) fn require_no_backup(connection: &mut Connection, target: &Target) -> Result<()> {
    match Installed::read(connection)? {
        Some(installed) if installed.role != "primary" => Err(Error::Refused(format!(
            "the database {target:?} is a twinlog backup; correct `postgres`, or take over on its \
             node with `twinlog failover`"
        ))),
        _ => Ok(()),
    }
}

pub(crate) fn no_such_database(target: &Target) -> Error {
    Error::Unsuitable(format!(
        "the database {target:?} does not exist; create it, or correct `postgres`"
    ))
}

/// Whether the server can decode for that many groups.
pub(crate) fn require_fit(
    connection: &mut Connection,
    target: &Target,
    groups: usize,
) -> Result<()> {
    let server = read_server(connection)?;
    // A slot and a sender for each group, and one more while a copy begins.
    let needed = groups as u32 + 1;
    let ample = needed.max(5) * 2;
    let mut fixes = String::new();
    if server.wal_level != "logical" {
        fixes += " ALTER SYSTEM SET wal_level = logical;";
    }
    if server.max_replication_slots < needed {
        fixes += &format!(" ALTER SYSTEM SET max_replication_slots = {ample};");
    }
    if server.max_wal_senders < needed {
        fixes += &format!(" ALTER SYSTEM SET max_wal_senders = {ample};");
    }
    if fixes.is_empty() {
        return Ok(());
    }
    Err(Error::Unsuitable(format!(
        "the server at {} is not set up for logical decoding. Run there:{fixes} and then \
         restart PostgreSQL",
        target.server()
    )))
}

/// Leaves the database fenced or not, and commits waiting for a backup or not, as they are to be.
pub(crate) fn connect(capture: &Capture, slot: &mut Slot) -> Result<(Connection, Server)> {
    let (mut connection, server) = connect_and_check(capture, slot)?;
    if capture.mode().journals_changes() {
        slot.check(&mut connection)?;
    }
    let has_slot = slot.confirmed().is_some();
    let had_slot = std::mem::replace(&mut capture.flow.lock().has_slot, has_slot);
    match &capture.sync_acks {
        Some(sync_acks) if !had_slot || !has_slot => {
            let is_wanted = has_slot && !sync_acks.is_degraded();
            standby::set(capture, &mut connection, is_wanted)?;
        }
        None if capture.database.standby.is_none() => standby::stand_down(&mut connection)?,
        _ => {}
    }
    Installed::add_group(&mut connection, capture.name())?;
    capture.follow_fence(&mut connection)?;
    Ok((connection, server))
}

/// Changes nothing on the server.
fn connect_and_check(capture: &Capture, slot: &mut Slot) -> Result<(Connection, Server)> {
    let target = capture.target();
    let connected = capture.connect(Purpose::Queries);
    let mut connection = connected.map_err(|error| match slot.identity() {
        _ if !error.has_code(code::NO_SUCH_DATABASE) => error,
        Some(_) => refusal(capture, "is gone"),
        None => no_such_database(target),
    })?;
    let server = read_server(&mut connection)?;
    server.require_writable(target)?;
    require_one_name(capture, &server)?;
    if capture.mode().journals_changes() {
        require_fit(&mut connection, target, capture.database.members.len())?;
    }
    if capture.sync_acks.is_some() {
        standby::require_free(&mut connection)?;
    }
    require_no_backup(&mut connection, target)?;
    let finding = match slot.identity() {
        Some(known) if *known != server.identity => Some(IS_ANOTHER),
        _ if slot.confirmed() > Some(server.wal_end) || slot.has_gone_back(&mut connection)? => {
            Some("has gone back to an earlier state, or has lost the schema twinlog")
        }
        _ => None,
    };
    if let Some(finding) = finding
        && !slot.may_change_database
    {
        return Err(refusal(capture, finding));
    }
    slot.adopt(&server.identity, finding.is_some())?;
    capture.flow.lock().identity = Some(server.identity.clone());
    Ok((connection, server))
}

/// Capture may not yet have noticed that the database has been replaced.
pub(crate) fn require_same_database(capture: &Capture, connection: &mut Connection) -> Result<()> {
    let server = read_server(connection)?;
    if capture.flow.lock().identity != Some(server.identity) {
        return Err(refusal(capture, IS_ANOTHER));
    }
    Ok(())
}

/// The oid of an event trigger, if every change to the schema leaves its mark in the stream.
pub(crate) fn watcher(connection: &mut Connection) -> Result<Option<u32>> {
    connection.json("SELECT twinlog.watcher()::bigint")
}

pub(crate) fn publication(capture: &Capture, connection: &mut Connection) -> Result<Option<u32>> {
    connection.json(&format!(
        "SELECT oid::bigint FROM pg_publication WHERE pubname = '{}'",
        own_name(capture.name())
    ))
}

pub(crate) fn require_watcher(connection: &mut Connection) -> Result<Option<u32>> {
    if watcher(connection)?.is_none() {
        connection.run("SELECT twinlog.watch_ddl(true)")?;
    }
    watcher(connection)
}

/// After a takeover, takes a backup's tables out of any publication FOR ALL TABLES. A reader of
/// `twinlog.progress` only puts that off until the next call.
pub(crate) fn unlog_own_tables(connection: &mut Connection) -> Result<()> {
    let sql =
        "SET LOCAL lock_timeout = '100ms'; SELECT twinlog.try('SELECT twinlog.set_logged(false)')";
    connection.run(sql)
}

/// What a group with snapshots does in place of streaming.
pub(super) fn stand_by(capture: &Capture, slot: &mut Slot, alarms: &Alarms) -> Result<Infallible> {
    let (mut connection, _) = connect(capture, slot)?;
    slot.give_up("the group has been taking snapshots")?;
    slot.remove(&mut connection)?;
    publish(capture, &mut connection, &capture.interrupt())?;
    capture.appender.append(Body::Mark(Mark::Gap(STORE)));
    alarms.note_start();
    alarms.clear_failures();
    capture.update_flow(|flow| flow.is_streaming = true);
    while capture.rest(PROBE_EVERY) {
        capture.follow_fence(&mut connection)?;
    }
    Err(Error::Interrupted)
}

pub(super) fn install(
    capture: &Capture,
    connection: &mut Connection,
    slot: &mut Slot,
) -> Result<()> {
    let _alone = capture.database.changing.lock();
    let watcher = require_watcher(connection)?;
    slot.require_watcher(watcher)?;
    capture.flow.lock().watcher = watcher;
    slot.require_publication(publication(capture, connection)?)?;
    wal_bound::review(connection, &mut Default::default())?;
    let group = literal(capture.name());
    let (is_unverified, has_own_encoding): (bool, bool) = connection.json(&format!(
        "SELECT json_build_array(twinlog.noted('unverified', {group}) IS NOT NULL, twinlog.row_encoding() IS NOT NULL)"
    ))?;
    // A backup learns the encoding of its rows from a copy.
    if is_unverified && has_own_encoding {
        slot.give_up("rows are journaled in the database's own encoding from now on")?;
    }
    if slot.confirmed().is_none() {
        capture.flow.lock().has_slot = false;
        // Before the new slot exists, so that no crash can leave it without its gap.
        let gap = capture.appender.append(Body::Mark(Mark::Gap(STORE)));
        capture.require_durable(gap)?;
    }
    if is_unverified {
        capture.call_for_verification(Doubt::Everything)?;
        connection.run(&format!("SELECT twinlog.note('unverified', {group}, NULL)"))?;
    }
    Ok(())
}

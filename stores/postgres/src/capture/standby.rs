//! Synchronous delivery: capture acts as the server's synchronous standby.
//!
//! The server then holds each commit until capture confirms it, which capture does once a backup has
//! it. The setting is cleared whenever commits are not to wait.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use twinlog_replicator::{Alarm, SyncAcks};

use super::state::Capture;
use crate::catalog::{database_oid, own_name};
use crate::client::{Connection, Purpose};
use crate::{Error, Result, fence};

pub(super) const POLL: Duration = Duration::from_millis(200);
/// The stream has caught up when it has passed a probe that is no older than this.
const CLOSE_BEHIND: Duration = Duration::from_secs(2);
/// Commits that have waited this long may be what a copy is waiting for.
const STALL: Duration = Duration::from_secs(1);
/// For a new setting to reach the server's processes.
const RELOAD_WAIT: Duration = Duration::from_secs(2);

/// What the valve's connection is called.
pub(super) fn valve_name(database: impl std::fmt::Display) -> String {
    format!("{}_valve", own_name(&database.to_string()))
}

/// The valve comes first, so it decides while it is open. The stream's connection has its slot's name.
fn names(group: &str, connection: &mut Connection) -> Result<String> {
    let database = database_oid(connection)?;
    Ok(format!(
        "{}, {}_{database}",
        valve_name(database),
        own_name(group)
    ))
}

fn setting(connection: &mut Connection) -> Result<String> {
    connection.string("SHOW synchronous_standby_names")
}

/// Whether a setting names a slot of this database's, whatever its group.
fn is_of_this_database(setting: &str, connection: &mut Connection) -> Result<bool> {
    let database = database_oid(connection)?;
    let valve = format!("{}, ", valve_name(database));
    let slot = setting.strip_prefix(&valve).unwrap_or(setting);
    let ending = format!("_{database}");
    Ok(slot.starts_with(&own_name("")) && slot.ends_with(&ending) && !slot.contains(','))
}

fn change(connection: &mut Connection, name: Option<&str>) -> Result<()> {
    let before = setting(connection)?;
    let began = Instant::now();
    connection.run(&match name {
        Some(name) => format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'"),
        None => "ALTER SYSTEM RESET synchronous_standby_names".into(),
    })?;
    connection.run("SELECT pg_reload_conf()")?;
    while setting(connection)? == before {
        if began.elapsed() > RELOAD_WAIT {
            return Err(Error::Failed(
                "a change of synchronous_standby_names has no effect; it may be on the server's \
                 command line"
                    .into(),
            ));
        }
        std::thread::sleep(RELOAD_WAIT / 1000);
    }
    Ok(())
}

/// Whether commits wait for a group of this database.
pub(crate) fn is_set(connection: &mut Connection) -> Result<bool> {
    is_of_this_database(&setting(connection)?, connection)
}

/// Lets commits go on without any group of this database.
pub(crate) fn stand_down(connection: &mut Connection) -> Result<()> {
    if is_set(connection)? {
        change(connection, None)?;
    }
    Ok(())
}

/// The setting is the whole server's, so it can have only one owner.
pub(crate) fn require_free(connection: &mut Connection) -> Result<()> {
    match setting(connection)? {
        taken if taken.is_empty() || is_of_this_database(&taken, connection)? => Ok(()),
        taken => Err(Error::Unsuitable(format!(
            "`delivery = \"sync\"` needs the server's synchronous_standby_names, which is already \
             {taken:?}; only one group on a server can use it, and none beside a standby of your \
             own. Clear that setting, or write `delivery = \"async\"`"
        ))),
    }
}

/// Has commits wait for this group, or not.
pub(crate) fn set(capture: &Capture, connection: &mut Connection, is_wanted: bool) -> Result<()> {
    let wanted = names(capture.name(), connection)?;
    let found = setting(connection)?;
    if !is_wanted {
        if is_of_this_database(&found, connection)? {
            change(connection, None)?;
        }
    } else if found != wanted {
        require_free(connection)?;
        change(connection, Some(&wanted))?;
    }
    capture.update_flow(|flow| flow.is_standby = is_wanted);
    Ok(())
}

/// What is dropped after any error.
struct Watch {
    connection: Connection,
    /// Each commit that waits, and since when.
    waiting: HashMap<String, Instant>,
}

/// Runs until capture stops.
pub(crate) fn keep(capture: &Capture, sync_acks: &SyncAcks, alarm: &Alarm) {
    let mut watch = None;
    loop {
        let was_open = watch.is_some();
        let opened = watch.take().map_or_else(|| Watch::open(capture), Ok);
        match opened.and_then(|mut watch| watch.look(capture, sync_acks, alarm).map(|()| watch)) {
            Ok(kept) => watch = Some(kept),
            // A server that is shutting down would wait for commits that no backup has.
            Err(error) if error.is_transient() => {
                capture.update_flow(|flow| flow.is_stale |= was_open)
            }
            Err(Error::Interrupted) => {}
            Err(error) => alarm.raise(format!("commits do not wait for a backup: {error}")),
        }
        if !capture.rest(POLL) {
            break;
        }
    }
    if capture.flow.lock().awaits_restart {
        return;
    }
    let connect = || Connection::open_plain(capture.target());
    let leave = |mut connection| {
        // A commit that a fence has yet to cut off must not be let through.
        if capture.is_fenced() {
            fence::raise(&mut connection, &connect)?;
        } else if sync_acks.timeout().is_none() {
            connection.run("SELECT pg_terminate_backend(pid, 2000) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND datname = current_database()")?;
        }
        stand_down(&mut connection)
    };
    if let Err(error) = connect().and_then(leave) {
        tracing::warn!(
            "cannot clear synchronous_standby_names, so commits wait until the next start: {error}"
        );
    }
}

impl Watch {
    fn open(capture: &Capture) -> Result<Self> {
        Ok(Self {
            connection: capture.connect(Purpose::Queries)?,
            waiting: HashMap::new(),
        })
    }

    fn look(&mut self, capture: &Capture, sync_acks: &SyncAcks, alarm: &Alarm) -> Result<()> {
        let waiting: Vec<String> = self.connection.list(
            "SELECT pid || ' ' || coalesce(backend_xid::text, '') FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
        )?;
        let passed = capture.probes.pending().passed;
        let is_caught_up = passed.is_some_and(|(began, _)| began.elapsed() < CLOSE_BEHIND);
        let earlier = std::mem::take(&mut self.waiting);
        for commit in waiting {
            let since = earlier.get(&commit).copied().unwrap_or_else(Instant::now);
            self.waiting.insert(commit, since);
        }
        let (was_standby, has_slot, awaits_start) = {
            let flow = capture.flow.lock();
            (flow.is_standby, flow.has_slot, flow.awaits_start)
        };
        if was_standby
            && let Some(timeout) = sync_acks.timeout()
            && self.waiting.values().any(|at| at.elapsed() >= timeout)
        {
            sync_acks.degrade();
        }
        if (sync_acks.is_stalled() || self.waiting.values().any(|at| at.elapsed() >= STALL))
            && (self.connection).exists(include_str!("../sql/copy_is_blocked.sql"))?
        {
            capture.database.waive_copy();
        }
        // Making a slot waits for the commits that would be waiting for it.
        let is_wanted = has_slot && !sync_acks.is_degraded() && (was_standby || is_caught_up);
        set(capture, &mut self.connection, is_wanted)?;
        if is_wanted && awaits_start {
            alarm.update("a failover would lose commits to a table whose journaling has yet to start; that waits for the transactions that were using it")
        } else if is_wanted || sync_acks.is_degraded() {
            alarm.clear()
        } else {
            alarm.update("commits do not wait for a backup until table capture has caught up")
        }
        Ok(())
    }
}

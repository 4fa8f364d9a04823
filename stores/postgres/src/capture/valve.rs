//! Lets synchronous commits go when nothing else can.
//!
//! A commit keeps its locks while it waits for a standby. If one is on a catalog, as in `VACUUM FULL`, the server
//! can neither decode that commit nor run a statement of twinlog's, and so it would wait for good. The *valve* is a
//! spare replication connection, to another database of the server. To open it is to stream the WAL physically and
//! confirm all that comes, which needs no catalog. The timing is its own too, so no lock can hold it up.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use twinlog_journal::CommitLsn;
use twinlog_replicator::{Alarm, SyncAcks};

use super::pgoutput::{Reply, status_update, wal_end};
use super::standby::{POLL, valve_name};
use super::state::Capture;
use crate::Result;
use crate::client::{Connection, Purpose, bind, literal, lsn, number_array};
use crate::error::{Error, code, protocol};

/// How long capture may be locked out while the backup has all that it could be given. It holds with no timeout too.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// After the timeout, how long the usual way of letting commits go is given.
const GRACE: Duration = Duration::from_secs(1);
/// It stays open for a while, since one such lock follows another.
const OPEN_TIME: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(1);

struct Valve<'a> {
    capture: &'a Capture,
    sync_acks: &'a SyncAcks,
    alarm: &'a Alarm,
    /// When it was last closed, until a backup has the commits that it let go.
    closed_at: Option<Instant>,
}

/// Runs until capture stops.
pub(super) fn keep(capture: &Capture, sync_acks: &SyncAcks, alarm: &Alarm) {
    let mut valve = Valve {
        capture,
        sync_acks,
        alarm,
        closed_at: None,
    };
    loop {
        let Err(error) = valve.serve();
        tracing::debug!(
            "group {}: the valve's connection has ended: {error}",
            capture.name()
        );
        if !capture.rest(RETRY) {
            return;
        }
    }
}

impl Valve<'_> {
    fn serve(&mut self) -> Result<Infallible> {
        let capture = self.capture;
        let target = capture.target();
        loop {
            // twinlog may have been admitted to its own database alone.
            let beside = target.with_database("postgres");
            let mut connection =
                Connection::open(&beside, Purpose::Replication, &capture.interrupt())
                    .or_else(|_| capture.connect(Purpose::Replication))?;
            let database: u32 = connection.json(&format!(
                "SELECT oid::bigint FROM pg_database WHERE datname = {}",
                literal(&target.database())
            ))?;
            connection.run(&format!(
                "SET application_name = '{}'; SET lock_timeout = {}",
                valve_name(database),
                POLL.as_millis()
            ))?;
            let end = self.await_lockout(&mut connection, database)?;
            self.alarm.raise(
                "commits do not wait for a backup, because a lock on a catalog, as by VACUUM FULL, \
                 keeps them from being captured; they wait again once that has ended"
                    .into(),
            );
            let drained = self.drain(connection, end);
            self.closed_at = Some(Instant::now());
            drained?;
        }
    }

    /// Returns the end of the WAL. It counts its own rounds rather than the time, so that a server or a daemon which
    /// was frozen opens nothing.
    fn await_lockout(&mut self, connection: &mut Connection, database: u32) -> Result<CommitLsn> {
        let capture = self.capture;
        let mut end = CommitLsn::default();
        let mut waited: HashMap<String, Duration> = HashMap::new();
        let mut deadlocked = Duration::ZERO;
        while capture.rest(POLL) {
            let flow = capture.flow.lock();
            let (pids, journaled) = (number_array(flow.pids), flow.written);
            drop(flow);
            let query = bind(
                include_str!("../sql/waiting_commits.sql"),
                &[&database, &pids],
            );
            let (waiting, is_locked_out): (Vec<String>, bool);
            (end, waiting, is_locked_out) = match connection.json(&query) {
                // So it is locked out itself.
                Err(error) if error.has_code(code::LOCK_NOT_AVAILABLE) => {
                    (end, vec![String::new()], true)
                }
                answer => answer?,
            };
            let add_round = |commit| {
                let time = waited.get(&commit).copied().unwrap_or_default() + POLL;
                (commit, time)
            };
            waited = waiting.into_iter().map(add_round).collect();
            let longest = waited.values().copied().max().unwrap_or_default();
            deadlocked = if is_locked_out
                && self.sync_acks.has_delivered(journaled)
                && self.sync_acks.has_backup()
            {
                (deadlocked + POLL).min(longest)
            } else {
                Duration::ZERO
            };
            let grace = if is_locked_out { Duration::ZERO } else { GRACE };
            let is_overdue = self
                .sync_acks
                .timeout()
                .is_some_and(|timeout| longest > timeout + grace);
            // A commit that a fence has yet to cut off must not be let through.
            if (deadlocked >= DEADLOCK_TIMEOUT || is_overdue) && !capture.is_fenced() {
                return Ok(end);
            }
            self.review_alarm();
        }
        Err(Error::Interrupted)
    }

    fn review_alarm(&mut self) {
        let passed = self.capture.probes.pending().passed;
        let is_delivered = |closed_at: &mut Instant| {
            passed.is_some_and(|(began, entry)| {
                began > *closed_at && self.sync_acks.has_delivered(entry)
            })
        };
        if self.closed_at.take_if(is_delivered).is_some() {
            self.alarm.clear();
        }
    }

    /// Confirms all WAL from `end` on.
    fn drain(&self, mut connection: Connection, mut end: CommitLsn) -> Result<()> {
        let began = Instant::now();
        connection.send_query(&format!("START_REPLICATION PHYSICAL {}", lsn(end)))?;
        while began.elapsed() < OPEN_TIME
            && !self.capture.is_stopping()
            && !self.capture.is_fenced()
        {
            connection.fill()?;
            while let Some(data) = connection.buffered_data()? {
                end = end.max(wal_end(&data).ok_or_else(|| protocol("a malformed piece of WAL"))?);
            }
            connection.send_data(&status_update(end, Reply::Unwanted))?;
        }
        Ok(())
    }
}

//! Lets synchronous commits go when nothing else can.
//!
//! A commit keeps its locks while it waits for a standby. If one is on a catalog, as in `VACUUM FULL`, the server
//! can neither decode that commit nor run a statement of twinlog's, and so it would wait for good. The *valve* is a
//! spare replication connection. To open it is to stream the WAL physically and confirm all that comes, which
//! needs no catalog. The timing is its own too, so nothing in the database can hold it up.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use twinlog_replicator::{Alarm, SyncAcks};

use super::pgoutput::{Reply, status_update, wal_end};
use super::standby::{POLL, valve_name};
use super::state::Capture;
use crate::Result;
use crate::client::{Connection, Purpose, lsn};
use crate::error::{Error, protocol};

/// How long capture may be locked out while the backup has all that it could be given. It holds with no timeout too.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// An open valve stays so until the server has answered for this long, since one such lock follows another.
const CALM: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: Duration = Duration::from_secs(1);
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
        loop {
            let mut connection = capture.connect(Purpose::Replication)?;
            let name = valve_name(&mut connection)?;
            connection.run(&format!("SET application_name = '{name}'"))?;
            self.await_lockout(&mut connection)?;
            self.alarm.raise(
                "commits do not wait for a backup, because a lock on a catalog, as by VACUUM FULL, \
                 keeps them from being captured; they wait again once that has ended"
                    .into(),
            );
            capture.probes.set_valve_open(true);
            let drained = self.drain(connection);
            capture.probes.set_valve_open(false);
            self.closed_at = Some(Instant::now());
            drained?;
        }
    }

    /// It counts its own rounds rather than the time, so that a server or a daemon which was frozen opens nothing.
    fn await_lockout(&mut self, connection: &mut Connection) -> Result<()> {
        let capture = self.capture;
        let mut last_sign = None;
        let mut silence = Duration::ZERO;
        while capture.rest(POLL) {
            let flow = capture.flow.lock();
            let is_silent =
                flow.is_standby && flow.signs_of_life.is_some() && flow.signs_of_life == last_sign;
            let journaled = flow.written;
            last_sign = flow.signs_of_life;
            drop(flow);
            silence = if is_silent {
                silence + POLL
            } else {
                Duration::ZERO
            };
            let is_deadlocked =
                silence >= DEADLOCK_TIMEOUT && self.sync_acks.has_delivered(journaled);
            let timeout = self.sync_acks.timeout().map(|it| it.max(LONGEST_ANSWER));
            if is_deadlocked || timeout.is_some_and(|timeout| silence >= timeout) {
                return Ok(());
            }
            // This reads no catalog, and fails if the session has been ended.
            connection.run("")?;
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

    /// Confirms all WAL, until the stream has caught up.
    fn drain(&self, mut connection: Connection) -> Result<()> {
        let capture = self.capture;
        let mut end = capture.flow.lock().reached;
        connection.send_query(&format!("START_REPLICATION PHYSICAL {}", lsn(end)))?;
        let mut last_sign = (capture.flow.lock().signs_of_life, Instant::now());
        let mut locked_out_at = Instant::now();
        loop {
            connection.fill()?;
            while let Some(data) = connection.buffered_data()? {
                end = end.max(wal_end(&data).ok_or_else(|| protocol("a malformed piece of WAL"))?);
            }
            connection.send_data(&status_update(end, Reply::Unwanted))?;
            let signs = capture.flow.lock().signs_of_life;
            if signs != last_sign.0 {
                last_sign = (signs, Instant::now());
            } else if signs.is_some() && last_sign.1.elapsed() > LONGEST_ANSWER {
                locked_out_at = Instant::now();
            }
            let passed = capture.probes.pending().passed;
            // A server that is shutting down waits for this connection too.
            if signs.is_none()
                || capture.is_stopping()
                || passed.is_some_and(|(began, _)| began > locked_out_at + CALM)
            {
                return Ok(());
            }
        }
    }
}

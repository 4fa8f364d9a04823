//! Proves that the stream keeps up with the server, and finds the consistency points.
//!
//! A *probe* reads the server's WAL position. Once the journal has every commit up to there, that gives a
//! heartbeat, and a point if a file has been removed. It writes nothing, so an idle server stays idle.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use twinlog_journal::{CommitLsn, Sequence, Timestamp};
use twinlog_replicator::{CaptureContext, Covered, HEARTBEAT_EVERY, StoreKind};

use super::clock::ServerClock;
use crate::Result;
use crate::client::Connection;

/// Between two probes for removals. They wait for a probe, so the pause also grows with its time.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const PAUSE_FACTOR: u32 = 20;

struct Probe {
    position: CommitLsn,
    began: Instant,
    as_of: Timestamp,
    covered: Option<Covered>,
}

/// After a change of the catalog there may be a table that its group does not journal yet. Only a poll tells.
#[derive(Default)]
pub(super) struct Coverage {
    /// How many such changes the stream has told of.
    pub(super) changes: u64,
    /// How many of them a poll has dealt with.
    polled: Option<u64>,
    /// No table awaited its start before this time.
    until: Option<Timestamp>,
}

impl Coverage {
    /// For a poll that has left no table waiting. `seen` is how many changes it is sure to have seen.
    pub(super) fn note_poll(&mut self, began: Timestamp, seen: Option<u64>) {
        self.until = self.until.max(Some(began));
        self.polled = self.polled.max(seen);
    }

    fn pass(&mut self, as_of: Timestamp) -> Option<Timestamp> {
        if self.polled == Some(self.changes) {
            self.until = Some(as_of);
        }
        self.until
    }
}

/// Held while a commit is journaled, so that none comes between a probe's end and its place in the queue.
#[derive(Default)]
pub(super) struct Pending {
    probes: VecDeque<Probe>,
    /// Present while there is a stream.
    reached: Option<CommitLsn>,
    /// When the last probe that the stream has passed began, and the journal's last entry by then.
    pub(super) passed: Option<(Instant, Sequence)>,
    is_unprotected: bool,
    /// The last look that found nothing unprotected, or else the first of all.
    protected_at: Option<Timestamp>,
    pub(super) coverage: Coverage,
    /// As the last probe has found it.
    pub(super) clock: ServerClock,
}

pub(crate) struct Probes {
    context: CaptureContext,
    probing: Mutex<()>,
    pending: Mutex<Pending>,
}

impl Probes {
    pub(super) fn new(context: &CaptureContext) -> Self {
        Self {
            context: context.clone(),
            probing: Mutex::default(),
            pending: Mutex::default(),
        }
    }

    pub(super) fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock()
    }

    /// Whether the stream has yet to get to some probe's position.
    pub(super) fn is_behind(&self) -> bool {
        !self.pending().probes.is_empty()
    }

    /// Returns how long to rest before the next.
    pub(super) fn probe(&self, connection: &mut Connection) -> Result<Duration> {
        let _alone = self.probing.lock();
        let began = Instant::now();
        let as_of = Timestamp::now();
        let probe = self.context.order.begin_probe();
        let (position, flushed, time): (CommitLsn, CommitLsn, Timestamp) = connection.json(
            "SELECT json_build_array(pg_current_wal_insert_lsn() - '0/0', pg_current_wal_flush_lsn() - '0/0', \
             (extract(epoch FROM clock_timestamp()) * 1e9)::bigint)",
        )?;
        let clock = ServerClock::measured(as_of, time, Timestamp::now());
        let mut pending = self.pending();
        pending.clock = clock;
        let Some(reached) = pending.reached else {
            return Ok(HEARTBEAT_EVERY);
        };
        let covered = probe.end();
        // A synchronous write that follows a removal waits for the next probe.
        let shortest = if self.context.sync_acks.is_some() {
            Duration::ZERO
        } else {
            SHORTEST_PAUSE
        };
        let pause = (began.elapsed() * PAUSE_FACTOR).clamp(shortest, HEARTBEAT_EVERY);
        // The server sends only what it has flushed, and flushes the rest only with a commit.
        let is_stuck = pending
            .probes
            .back()
            .is_some_and(|last| last.position > flushed)
            || (position > flushed && self.context.order.has_uncovered());
        pending.probes.push_back(Probe {
            position,
            began,
            as_of,
            covered,
        });
        self.pass(&mut pending, reached);
        drop(pending);
        if is_stuck {
            flush_wal(connection)?;
        }
        Ok(pause)
    }

    /// Waits until a probe is due.
    pub(super) fn await_need(&self, timeout: Duration) {
        self.context.order.await_removal(timeout);
    }

    pub(super) fn close(&self) {
        self.context.order.close();
    }

    /// To be called once the journal has every commit up to `reached`, and before it gets a later one.
    pub(super) fn pass(&self, pending: &mut Pending, reached: CommitLsn) {
        let CaptureContext {
            appender,
            heartbeats,
            order,
            ..
        } = &self.context;
        pending.reached = pending.reached.max(Some(reached));
        while let Some(probe) = pending.probes.pop_front_if(|it| it.position <= reached) {
            let mut limit = pending.coverage.pass(probe.as_of);
            if pending.is_unprotected {
                limit = limit.min(pending.protected_at);
            }
            heartbeats.beat_up_to(StoreKind::Tables, probe.as_of, limit);
            probe.covered.into_iter().for_each(|it| order.reach(it));
            pending.passed = Some((probe.began, appender.written()));
        }
    }

    /// The next stream may be from another server.
    pub(super) fn end_stream(&self) {
        let mut pending = self.pending();
        pending.probes.clear();
        pending.reached = None;
        self.context.order.probe_again();
    }

    /// While some table's changes are not journaled, the heartbeats vouch only for the time before.
    pub(super) fn note_protection(&self, is_whole: bool, looked_at: Timestamp) {
        let mut pending = self.pending();
        pending.is_unprotected = !is_whole;
        if is_whole || pending.protected_at.is_none() {
            pending.protected_at = Some(looked_at);
        }
    }
}

/// Commits a transaction that changes nothing, and returns a position within it. That also wakes an idle stream.
pub(super) fn flush_wal(connection: &mut Connection) -> Result<CommitLsn> {
    connection.json("SELECT pg_logical_emit_message(true, 'twinlog', 'wait'::text) - '0/0'")
}

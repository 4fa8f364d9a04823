//! Feeds the work log from the journal, and does what it decides.

mod boundary;
mod entries;
mod rounds;

use std::sync::Arc;
use std::time::{Duration, Instant};

use twinlog_journal::{Body, CommitLsn, Entry, Mark, ObjectId, Sequence};

pub use self::boundary::SnapshotBoundary;
use self::entries::Committed;
use super::deadlock::Deadlocks;
use super::pool::SessionPool;
use super::progress::Progress;
use super::work_log::{Limits, Reader, WorkLog};
use super::{CycleStore, Record, Watermark};
use crate::{
    AfterCheckpoint, Alarm, ApplyContext, ApplySettings, AwaitSpan, Backlog, Channel, DeleteGuard,
    Error, ObjectName, OpenCycle, Pattern, Replica, Spilled, SyncStates,
};

/// How long a cycle must be seen open before a small part of it is worth a transaction.
const LINGER: Duration = Duration::from_millis(50);
const PROBE_EVERY: Duration = Duration::from_secs(1);

pub struct CycleReplica {
    store: Box<dyn CycleStore>,
    states: Arc<SyncStates>,
    workers: u32,
    pool: SessionPool,
    log: WorkLog,
    deadlocks: Deadlocks,
    /// Present once a recovery has found a copy.
    backlog: Option<Backlog>,
    /// As of the last round that was started.
    progress: Progress,
    /// As of the last checkpoint.
    durable: Watermark,
    /// The last entry that was taken in full.
    last_entry: Sequence,
    last_commit: CommitLsn,
    /// While this is present, only these commits are applied, and the low-water mark stays where it is.
    out_of_order: Option<Vec<CommitLsn>>,
    lingering_at: Instant,
    probed_at: Instant,
}

impl CycleReplica {
    /// `records` is what the store holds, if that is known.
    pub fn new(
        store: Box<dyn CycleStore>,
        records: Vec<Record>,
        settings: &ApplySettings,
        context: &ApplyContext,
    ) -> Self {
        let workers = if settings.delayed {
            1
        } else {
            settings.workers
        };
        let limits = Limits {
            bytes: settings.work_log_bytes,
            batch_size: settings.batch_size,
            eager_cycles: if settings.delayed { 0 } else { workers },
        };
        Self {
            workers: workers as u32,
            pool: SessionPool::new(workers, settings.batch_size),
            log: WorkLog::new(limits),
            deadlocks: Deadlocks::new(&context.problems),
            states: Arc::clone(&context.states),
            out_of_order: None,
            backlog: None,
            progress: Progress::default(),
            durable: Progress::recover(records).unwrap_or_default().low_water,
            last_entry: Sequence::NONE,
            last_commit: CommitLsn::default(),
            lingering_at: Instant::now(),
            probed_at: Instant::now(),
            store,
        }
    }

    fn forget_all(&mut self) {
        self.pool.dismiss();
        self.log = WorkLog::new(self.log.limits);
        self.deadlocks.show(&self.log);
        self.backlog = None;
        self.out_of_order = None;
    }

    fn journal(&self) -> Result<Backlog, Error> {
        self.backlog
            .as_ref()
            .map(Backlog::renewed)
            .ok_or(Error::Cancelled)
    }
}

impl Drop for CycleReplica {
    fn drop(&mut self) {
        self.pool.dismiss();
    }
}

impl Replica for CycleReplica {
    fn applied(&self) -> Sequence {
        self.durable.position
    }

    fn needed_after(&self) -> Sequence {
        self.durable.needed_after
    }

    fn recover(&mut self, backlog: &Backlog) -> Result<(), Error> {
        self.forget_all();
        let found = Progress::recover(self.store.recover()?);
        self.backlog = found.as_ref().map(|_| backlog.clone());
        self.progress = found.unwrap_or_default();
        let low_water = self.progress.low_water;
        self.last_entry = low_water.needed_after;
        self.last_commit = low_water.lsn;
        if self.is_consistent() {
            self.release_departed();
            // What a killed daemon committed may not be on the store's disk yet.
            self.start_unsplit(None, Vec::new(), true)?;
            self.finish_round()?;
        }
        self.durable = low_water;
        Ok(())
    }

    fn is_consistent(&self) -> bool {
        self.backlog.is_some()
    }

    fn has_copy(&self) -> bool {
        self.applied() > Sequence::NONE
    }

    fn apply(&mut self, sequence: Sequence, entry: &Entry<'_>) -> Result<(), Error> {
        match entry.body {
            Body::Change(change) => self.take_change(sequence, &change)?,
            Body::Commit { cycle, lsn, .. } => self.commit(
                Committed {
                    sequence,
                    lsn,
                    time: entry.time,
                },
                cycle,
            )?,
            Body::Start { object, detail, .. } => {
                let after =
                    crate::state_file::decode(detail).ok_or(Error::UnknownEntry(sequence))?;
                self.set_member(sequence, object, Some(after))?;
            }
            Body::End { object, .. } => self.set_member(sequence, object, None)?,
            Body::Rollback { cycle, .. } if cycle.savepoint.is_none() => self.discard(cycle.id)?,
            Body::Rollback { cycle, .. } => {
                if self.log.undo(cycle) {
                    self.park(cycle.id)?;
                }
            }
            Body::Mark(Mark::Abandon(_)) => self.abandon()?,
            Body::Holder { cycle, holder, .. } => {
                let holder =
                    crate::state_file::decode(holder).ok_or(Error::UnknownEntry(sequence))?;
                self.log.set_holder(cycle, sequence, holder);
            }
            _ => return Err(Error::UnknownEntry(sequence)),
        }
        self.last_entry = sequence;
        self.make_room(Reader::Busy)
    }

    /// The new primary also has commit LSNs that begin anew.
    fn renumber(&mut self, takeover: Sequence, detail: &[u8]) -> Result<(), Error> {
        self.abandon()?;
        self.checkpoint(takeover.previous(), AfterCheckpoint::Barrier)?;
        self.states.renumber(&self.store.new_ids(detail)?);
        self.states.sync()?;
        self.store.renumber(detail, &Record::after(takeover))
    }

    fn catch_up(&mut self, id: ObjectId, changes: Vec<Spilled>) -> Result<(), Error> {
        self.store.catch_up(id, changes)
    }

    fn objects(&self, pattern: Option<&Pattern>) -> Vec<(ObjectId, ObjectName)> {
        let mut members = self.store.members();
        members.retain(|(_, name)| pattern.is_none_or(|pattern| pattern.matches(name)));
        members
    }

    fn idle(&mut self) -> Result<Option<Duration>, Error> {
        self.make_room(Reader::CaughtUp)?;
        self.finish_round()?;
        if self.probed_at.elapsed() >= PROBE_EVERY {
            self.probed_at = Instant::now();
            self.store.blockers(&[])?;
        }
        let is_due = self.lingering_at.elapsed() >= LINGER;
        if is_due {
            self.lingering_at = Instant::now();
        }
        let is_unsettled =
            self.log.first_open().is_some() && (!is_due || self.log.note_lingering());
        Ok(is_unsettled.then_some(LINGER))
    }

    fn open_cycles(&self) -> Vec<OpenCycle> {
        self.log.shown()
    }

    fn checkpoint(&mut self, through: Sequence, after: AfterCheckpoint) -> Result<(), Error> {
        if after == AfterCheckpoint::Barrier {
            self.park_eager()?;
        }
        self.last_entry = through;
        self.apply_batch()?;
        if self.high_water() != self.durable {
            self.start_unsplit(None, Vec::new(), true)?;
        }
        self.finish_round()?;
        self.durable = self.high_water();
        Ok(())
    }

    fn fetch(
        &mut self,
        channel: &mut Channel,
        progress: &Alarm,
        guard: DeleteGuard,
        await_span: AwaitSpan<'_>,
    ) -> Result<(), Error> {
        self.forget_all();
        self.store.fetch(channel, progress, guard, await_span)
    }

    /// The copy is of one instant, so it was committed as soon as it was complete.
    fn adopt(&mut self, _: Sequence) -> Result<(), Error> {
        Ok(())
    }
}

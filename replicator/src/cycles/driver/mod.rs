//! Feeds the work log from the journal, and does what it decides.

mod cut;
mod entries;
mod rounds;

use std::sync::Arc;
use std::time::{Duration, Instant};

use twinlog_journal::{Body, Cycle, Entry, Mark, ObjectId, Sequence, Stamp, StoreKind};

pub use self::cut::Cut;

use self::entries::Committed;
use super::crew::Crew;
use super::deadlock::Deadlocks;
use super::progress::Progress;
use super::work_log::{Limits, Reader, WorkLog};
use super::{CycleStore, Level, Record};
use crate::{
    AfterCheckpoint, Alarm, AwaitSpan, Backlog, Brake, Channel, Error, Inlet, ObjectName,
    OpenCycle, Pattern, Replica, Roster, Spilled,
};

/// How long a cycle must be seen open before a small part of it is worth a transaction.
const LINGER: Duration = Duration::from_millis(50);
const PROBE_EVERY: Duration = Duration::from_secs(1);

pub struct CycleSettings {
    /// Delayed mode: one worker, and nothing of a cycle is applied before its commit.
    pub delayed: bool,
    pub workers: usize,
    pub batch_size: usize,
    pub work_log_bytes: usize,
}

pub struct CycleReplica {
    store: Box<dyn CycleStore>,
    roster: Arc<Roster>,
    workers: u32,
    crew: Crew,
    log: WorkLog,
    deadlocks: Deadlocks,
    /// Present once a recovery has found a copy.
    backlog: Option<Backlog>,
    /// As of the last round that was started.
    progress: Progress,
    /// As of the last checkpoint.
    durable: Level,
    /// The last entry that was taken in full, and the last commit.
    read: (Sequence, Stamp),
    /// While this is present, only these commits are applied, and the level stays where it is.
    stragglers: Option<Vec<Stamp>>,
    lingering_at: Instant,
    probed_at: Instant,
}

impl CycleReplica {
    /// `records` is what the store holds, if that is known.
    pub fn new(
        store: Box<dyn CycleStore>,
        records: Vec<Record>,
        settings: &CycleSettings,
        inlet: &Inlet,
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
            crew: Crew::new(workers, settings.batch_size),
            log: WorkLog::new(limits),
            deadlocks: Deadlocks::new(&inlet.problems),
            roster: Arc::clone(&inlet.roster),
            stragglers: None,
            backlog: None,
            progress: Progress::default(),
            durable: Progress::recover(records).unwrap_or_default().level,
            read: Default::default(),
            lingering_at: Instant::now(),
            probed_at: Instant::now(),
            store,
        }
    }

    fn forget_all(&mut self) {
        self.crew.dismiss();
        self.log = WorkLog::new(self.log.limits);
        self.deadlocks.show(&self.log);
        self.backlog = None;
        self.stragglers = None;
    }

    fn journal(&self) -> Result<Backlog, Error> {
        self.backlog
            .as_ref()
            .map(Backlog::renewed)
            .ok_or(Error::Halted)
    }
}

impl Drop for CycleReplica {
    fn drop(&mut self) {
        self.crew.dismiss();
    }
}

impl Replica for CycleReplica {
    fn kind(&self) -> StoreKind {
        StoreKind::Tables
    }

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
        let level = self.progress.level;
        self.read = (level.needed_after, level.stamp);
        if self.is_whole() {
            self.release_strangers();
            // What a killed daemon committed may not be on the store's disk yet.
            self.start_whole(None, Vec::new(), true)?;
            self.finish_round()?;
        }
        self.durable = level;
        Ok(())
    }

    fn is_whole(&self) -> bool {
        self.backlog.is_some()
    }

    fn apply(&mut self, sequence: Sequence, entry: &Entry<'_>) -> Result<(), Error> {
        match entry.body {
            Body::Change(change) => self.take_change(sequence, &change)?,
            Body::Commit { cycle, stamp } => self.commit(
                Committed {
                    sequence,
                    stamp,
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
            Body::Rollback(Cycle {
                id,
                savepoint: None,
            }) => self.discard(id)?,
            Body::Rollback(cycle) => {
                if self.log.undo(cycle) {
                    self.park(cycle.id)?;
                }
            }
            Body::Mark(Mark::Abandon) => self.abandon()?,
            Body::Takeover { detail, .. } => return self.renumber(sequence, detail),
            Body::Holder { cycle, holder } => {
                let holder =
                    crate::state_file::decode(holder).ok_or(Error::UnknownEntry(sequence))?;
                self.log.set_holder(cycle, sequence, holder);
            }
            _ => return Err(Error::UnknownEntry(sequence)),
        }
        self.read.0 = sequence;
        self.make_room(Reader::Busy)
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
        self.read.0 = through;
        self.apply_batch()?;
        if self.reach() != self.durable {
            self.start_whole(None, Vec::new(), true)?;
        }
        self.finish_round()?;
        self.durable = self.reach();
        Ok(())
    }

    fn fetch(
        &mut self,
        channel: &mut Channel,
        progress: &Alarm,
        brake: Brake,
        await_span: AwaitSpan<'_>,
    ) -> Result<(), Error> {
        self.forget_all();
        self.store.fetch(channel, progress, brake, await_span)
    }

    /// The copy is of one instant, so it was committed as soon as it was complete.
    fn adopt(&mut self, _: Sequence) -> Result<(), Error> {
        Ok(())
    }
}

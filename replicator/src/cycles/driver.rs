//! Feeds the work log from the journal, and does what it decides.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use twinlog_journal::{Body, Change, Cycle, CycleId, Mark, Sequence, Stamp, StoreKind};

use super::crew::{Crew, Event, Job};
use super::deadlock::{Cause, Deadlocks, Outcome};
use super::progress::{Progress, worker_of};
use super::work_log::{Assembler, Chunk, Limits, Next, Open, Place, Reader, WorkLog};
use super::{CycleStore, Item, Level, Record, Route};
use crate::{AfterCheckpoint, Alarm, Backlog, Channel, Error, OpenCycle, Problems, Replica};

/// How long a cycle must be seen open before a small part of it is worth a transaction.
const LINGER: Duration = Duration::from_millis(50);
/// A smaller batch is not worth a transaction for each worker.
const SPLIT_FROM: usize = 64;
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
    lingering_at: Instant,
    probed_at: Instant,
}

impl CycleReplica {
    /// `records` is what the store holds, if that is known.
    pub fn new(
        store: Box<dyn CycleStore>,
        records: Vec<Record>,
        settings: &CycleSettings,
        problems: &Problems,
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
            deadlocks: Deadlocks::new(problems),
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
    }

    fn journal(&self) -> Result<Backlog, Error> {
        self.backlog
            .as_ref()
            .map(Backlog::renewed)
            .ok_or(Error::Halted)
    }

    /// Where apply stands once the batch is done.
    fn reach(&self) -> Level {
        let (read, stamp) = self.read;
        Level {
            stamp,
            needed_after: self
                .log
                .first_open()
                .map_or(read, |first| first.previous().min(read)),
            position: self.progress.level.position.max(read),
        }
    }

    fn finish_round(&mut self) -> Result<(), Error> {
        for event in self.crew.finish(&mut *self.store)? {
            match event {
                Event::Applied(id, entries) => self.log.note_applied(id, entries),
                // It may yet be rolled back, or turn out to be applied already.
                Event::Failed(id, error) => {
                    tracing::info!(
                        "open transaction {} must wait for its commit: {error}",
                        id.0
                    );
                    self.log.park(id, Place::Parked);
                }
                Event::Blocked(id) => self.resolve_deadlock(id, Cause::Lock)?,
            }
        }
        Ok(())
    }

    fn start_round(&mut self, jobs: Vec<Job>) -> Result<(), Error> {
        self.finish_round()?;
        self.crew.start(&*self.store, jobs)
    }

    /// A round that commits, and leaves all workers level.
    fn start_whole(
        &mut self,
        cycle: Option<CycleId>,
        items: Vec<Item>,
        durable: bool,
    ) -> Result<(), Error> {
        self.progress.level = self.reach();
        let commit = Some(Record::whole(self.progress.level));
        self.start_round(vec![Job {
            cycle,
            items,
            commit,
            durable,
        }])
    }

    fn apply_batch(&mut self) -> Result<(), Error> {
        let items = std::mem::take(&mut self.log.batch).items;
        let worker = |item: &Item| match item.route {
            Route::Hashed(hash) => Some(worker_of(hash, self.workers)),
            _ => None,
        };
        let Some(first) = items.first().map(worker) else {
            return Ok(());
        };
        let is_split = items.len() >= SPLIT_FROM
            && items.iter().all(|item| worker(item).is_some())
            && items.iter().any(|item| worker(item) != first);
        if !is_split || !self.progress.is_level() {
            return self.start_whole(None, items, false);
        }
        let (reach, level) = (self.reach(), self.progress.level);
        let mut jobs = Vec::from_iter((1..=self.workers).map(|worker| Job {
            commit: Some(Record {
                worker,
                workers: self.workers,
                share: reach.stamp,
                level,
            }),
            cycle: None,
            items: Vec::new(),
            durable: false,
        }));
        for item in items {
            jobs[worker(&item).map_or(0, |worker| worker as usize - 1)]
                .items
                .push(item);
        }
        jobs.retain(|job| !job.items.is_empty());
        self.progress.level = reach;
        self.start_round(jobs)
    }

    fn add_to_transaction(&mut self, id: CycleId, chunk: Chunk) -> Result<(), Error> {
        self.start_round(vec![Job {
            cycle: Some(id),
            items: chunk.items,
            commit: None,
            durable: false,
        }])
    }

    fn make_room(&mut self, reader: Reader) -> Result<(), Error> {
        while self.log.next(reader, self.progress.is_level()).is_some() {
            // That may park a cycle, and so change the decision.
            self.finish_round()?;
            match self.log.next(reader, self.progress.is_level()) {
                Some(Next::ApplyBatch) => self.apply_batch()?,
                Some(Next::ApplyChunk(id)) => {
                    let chunk = self.log.take_chunk(id);
                    self.add_to_transaction(id, chunk)?;
                }
                Some(Next::Deadlock(id)) => self.resolve_deadlock(id, Cause::FullWorkLog)?,
                None => {}
            }
        }
        Ok(())
    }

    fn park(&mut self, id: CycleId) -> Result<(), Error> {
        self.finish_round()?;
        self.crew.roll_back(id);
        if self
            .log
            .get(id)
            .is_some_and(|open| open.place != Place::Deadlocked)
        {
            self.log.park(id, Place::Parked);
        }
        Ok(())
    }

    /// Parks the cycle, and looks ahead in the journal for its outcome.
    fn resolve_deadlock(&mut self, id: CycleId, cause: Cause) -> Result<(), Error> {
        let mut outcome = None;
        self.journal()?.scan(self.read.0, |_, body| {
            outcome = Outcome::of(id, body);
            Ok(outcome.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(())))
        })?;
        self.log
            .park(id, outcome.map_or(Place::Deadlocked, |_| Place::Parked));
        self.deadlocks.begin(&self.log, id, cause, outcome);
        Ok(())
    }

    fn item(&self, change: &Change<'_>, payload: Box<[u8]>) -> Item {
        Item {
            object: change.object,
            savepoint: change.cycle.and_then(|cycle| cycle.savepoint),
            route: self.store.route(change.object, &payload),
            payload,
        }
    }

    fn take_change(&mut self, sequence: Sequence, change: &Change<'_>) -> Result<(), Error> {
        let Some((first, payload)) = self.log.assembler.push(sequence, change) else {
            return Ok(());
        };
        let item = self.item(change, payload);
        match change.cycle {
            // It states its result outright, so it may be applied twice.
            None => self.log.batch.push(item),
            Some(Cycle { id, .. }) => {
                if self.log.add(id, first, item) {
                    self.park(id)?;
                }
            }
        }
        Ok(())
    }

    fn close(&mut self, id: CycleId, outcome: Outcome) -> Option<Open> {
        let open = self.log.close(id)?;
        if open.place == Place::Deadlocked {
            self.deadlocks.end(&self.log, id, &open, outcome);
        }
        Some(open)
    }

    fn discard(&mut self, id: CycleId) -> Result<(), Error> {
        if self
            .log
            .get(id)
            .is_some_and(|open| open.place == Place::Eager)
        {
            self.park(id)?;
        }
        self.close(id, Outcome::Rollback);
        Ok(())
    }

    /// Whether an item of a committed cycle is still to be applied.
    fn is_due(&self, open: &Open, stamp: Stamp, item: &Item) -> Result<bool, Error> {
        match open.is_live(item) && !self.progress.has(stamp, item.route) {
            true if item.route == Route::Copy => Err(Error::Outdated(
                "the schema has changed on the primary".into(),
            )),
            is_due => Ok(is_due),
        }
    }

    fn commit(&mut self, sequence: Sequence, id: CycleId, stamp: Stamp) -> Result<(), Error> {
        // Capture may journal a commit twice, and a copy holds some that follow its position.
        if stamp <= self.read.1 {
            return self.discard(id);
        }
        let Some(open) = self.log.get(id) else {
            return Ok(());
        };
        let (is_alone, count) = (open.place != Place::Waiting, open.unapplied.items.len());
        let needs_copy = open
            .unapplied
            .items
            .iter()
            .any(|item| item.route == Route::Copy);
        if is_alone || needs_copy || self.log.batch.items.len() + count > self.log.limits.batch_size
        {
            self.apply_batch()?;
        }
        if is_alone || needs_copy {
            self.finish_round()?;
        }
        let Some(mut open) = self.close(id, Outcome::Commit) else {
            return Ok(());
        };
        let mut rest = Chunk::default();
        for item in std::mem::take(&mut open.unapplied).items {
            if self.is_due(&open, stamp, &item)? {
                if is_alone {
                    rest.push(item)
                } else {
                    self.log.batch.push(item)
                }
            }
        }
        if matches!(open.place, Place::Parked | Place::Deadlocked) {
            rest = self.read_again(id, &open, sequence, stamp)?;
        }
        self.read = (sequence, stamp);
        if is_alone {
            self.start_whole(Some(id), rest.items, false)?;
        }
        Ok(())
    }

    /// Applies a parked cycle from the journal, all but the last chunk, which it returns.
    fn read_again(
        &mut self,
        id: CycleId,
        open: &Open,
        commit: Sequence,
        stamp: Stamp,
    ) -> Result<Chunk, Error> {
        let (mut assembler, mut chunk) = (Assembler::default(), Chunk::default());
        let reached = self
            .journal()?
            .scan(open.first.previous(), |sequence, body| {
                if let Body::Change(change) = body
                    && change.cycle.is_some_and(|cycle| cycle.id == id)
                    && sequence < commit
                    && let Some((_, payload)) = assembler.push(sequence, change)
                    && let item = self.item(change, payload)
                    && self.is_due(open, stamp, &item)?
                {
                    chunk.push(item);
                }
                if chunk.is_full(&self.log.limits) {
                    self.finish_own_chunk()?;
                    self.add_to_transaction(id, std::mem::take(&mut chunk))?;
                }
                Ok(if sequence < commit {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                })
            })?;
        self.finish_own_chunk()?;
        match reached.next() == commit {
            true => Ok(chunk),
            false => Err(Error::Outdated(
                "the journal no longer holds a whole transaction".into(),
            )),
        }
    }

    /// Unlike an open cycle's, a committed cycle's chunk must not fail.
    fn finish_own_chunk(&mut self) -> Result<(), Error> {
        for event in self.crew.finish(&mut *self.store)? {
            match event {
                Event::Applied(..) => {}
                Event::Failed(_, error) => return Err(error),
                Event::Blocked(other) => self.resolve_deadlock(other, Cause::Lock)?,
            }
        }
        Ok(())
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

    fn apply(&mut self, sequence: Sequence, body: &Body<'_>) -> Result<(), Error> {
        match *body {
            Body::Change(change) => self.take_change(sequence, &change)?,
            Body::Commit { cycle, stamp } => self.commit(sequence, cycle, stamp)?,
            Body::Rollback(Cycle {
                id,
                savepoint: None,
            }) => self.discard(id)?,
            Body::Rollback(cycle) => {
                if self.log.undo(cycle) {
                    self.park(cycle.id)?;
                }
            }
            Body::Mark(Mark::Abandon) => {
                self.log.assembler = Assembler::default();
                self.log
                    .ids()
                    .into_iter()
                    .try_for_each(|id| self.discard(id))?;
            }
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

    fn checkpoint(&mut self, through: Sequence, _: AfterCheckpoint) -> Result<(), Error> {
        self.read.0 = through;
        self.apply_batch()?;
        if self.reach() != self.durable {
            self.start_whole(None, Vec::new(), true)?;
        }
        self.finish_round()?;
        self.durable = self.reach();
        Ok(())
    }

    fn fetch(&mut self, channel: &mut Channel, progress: &Alarm) -> Result<(), Error> {
        self.forget_all();
        self.store.fetch(channel, progress)
    }

    /// The copy is of one instant, so it was committed as soon as it was complete.
    fn adopt(&mut self, _: Sequence) -> Result<(), Error> {
        Ok(())
    }
}

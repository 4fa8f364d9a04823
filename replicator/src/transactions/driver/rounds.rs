//! Turns the work log's decisions into rounds, and takes in what comes of them.

use std::ops::ControlFlow;

use twinlog_journal::CycleId;

use super::CycleReplica;
use crate::Error;
use crate::transactions::deadlock::{Cause, Outcome};
use crate::transactions::pool::{Event, Job};
use crate::transactions::progress::worker_of;
use crate::transactions::work_log::{Chunk, Next, Place, Reader};
use crate::transactions::{Item, Record, Route, Watermark};

/// A smaller batch is not worth a transaction for each worker.
const SPLIT_FROM: usize = 64;

impl CycleReplica {
    /// Where apply stands once the batch is done.
    pub(super) fn high_water(&self) -> Watermark {
        if self.out_of_order.is_some() {
            return self.progress.low_water;
        }
        let read = self.last_entry;
        let first_open = self.log.first_open();
        Watermark {
            lsn: self.last_commit,
            needed_after: first_open.map_or(read, |first| first.previous().min(read)),
            position: self.progress.low_water.position.max(read),
        }
    }

    fn is_in_step(&self) -> bool {
        self.progress.is_in_step() && self.out_of_order.is_none()
    }

    pub(super) fn finish_round(&mut self) -> Result<(), Error> {
        for event in self.pool.finish(&mut *self.store)? {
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
        if jobs.iter().any(|job| job.commit.is_some()) {
            self.states.sync()?;
        }
        self.pool.start(&mut *self.store, jobs)
    }

    /// A round that commits, and leaves all workers in step.
    pub(super) fn start_unsplit(
        &mut self,
        cycle: Option<CycleId>,
        items: Vec<Item>,
        durable: bool,
    ) -> Result<(), Error> {
        self.progress.low_water = self.high_water();
        let commit = Some(Record {
            early: self.progress.pending().cloned(),
            ..Record::unsplit(self.progress.low_water)
        });
        self.start_round(vec![Job {
            cycle,
            items,
            commit,
            durable,
        }])
    }

    pub(super) fn apply_batch(&mut self) -> Result<(), Error> {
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
        if !is_split || !self.is_in_step() {
            return self.start_unsplit(None, items, false);
        }
        let high_water = self.high_water();
        let low_water = self.progress.low_water;
        let mut jobs: Vec<_> = (1..=self.workers)
            .map(|worker| Job {
                commit: Some(Record {
                    worker,
                    workers: self.workers,
                    worker_lsn: high_water.lsn,
                    low_water,
                    early: None,
                }),
                cycle: None,
                items: Vec::new(),
                durable: false,
            })
            .collect();
        for item in items {
            jobs[worker(&item).map_or(0, |worker| worker as usize - 1)]
                .items
                .push(item);
        }
        jobs.retain(|job| !job.items.is_empty());
        self.progress.low_water = high_water;
        self.start_round(jobs)
    }

    pub(super) fn add_to_transaction(&mut self, id: CycleId, chunk: Chunk) -> Result<(), Error> {
        self.start_round(vec![Job {
            cycle: Some(id),
            items: chunk.items,
            commit: None,
            durable: false,
        }])
    }

    pub(super) fn make_room(&mut self, reader: Reader) -> Result<(), Error> {
        while self.log.next(reader, self.is_in_step()).is_some() {
            // That may park a cycle, and so change the decision.
            self.finish_round()?;
            match self.log.next(reader, self.is_in_step()) {
                Some(Next::ApplyBatch) => self.apply_batch()?,
                Some(Next::ApplyChunk(id)) if self.has_change_set_aside(id) => self.park(id)?,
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

    /// An object may have been spilled, or have left the group, since its change was read.
    fn has_change_set_aside(&self, id: CycleId) -> bool {
        let items = self.log.get(id).map(|open| &open.unapplied.items);
        items.is_some_and(|items| items.iter().any(|item| self.is_aside(item.object)))
    }

    pub(super) fn place(&self, id: CycleId) -> Option<Place> {
        self.log.get(id).map(|open| open.place)
    }

    pub(super) fn park(&mut self, id: CycleId) -> Result<(), Error> {
        self.finish_round()?;
        self.pool.roll_back(id);
        if self
            .place(id)
            .is_some_and(|place| place != Place::Deadlocked)
        {
            self.log.park(id, Place::Parked);
        }
        Ok(())
    }

    /// Rolls back what has been applied of open cycles.
    pub(super) fn park_eager(&mut self) -> Result<(), Error> {
        self.finish_round()?;
        let mut ids = self.log.ids();
        ids.retain(|&id| self.place(id) == Some(Place::Eager));
        ids.into_iter().try_for_each(|id| self.park(id))
    }

    /// Parks the cycle, and looks ahead in the journal for its outcome.
    fn resolve_deadlock(&mut self, id: CycleId, cause: Cause) -> Result<(), Error> {
        let mut outcome = None;
        self.journal()?.scan(self.last_entry, |_, entry| {
            outcome = Outcome::of(id, &entry.body);
            Ok(outcome.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(())))
        })?;
        self.log
            .park(id, outcome.map_or(Place::Deadlocked, |_| Place::Parked));
        self.log.note_deadlock(id);
        self.deadlocks.begin(&self.log, id, cause, outcome);
        Ok(())
    }

    /// Unlike an open cycle's, a committed cycle's chunk must not fail.
    pub(super) fn finish_own_chunk(&mut self) -> Result<(), Error> {
        for event in self.pool.finish(&mut *self.store)? {
            match event {
                Event::Applied(..) => {}
                Event::Failed(_, error) => return Err(error),
                Event::Blocked(other) => self.resolve_deadlock(other, Cause::Lock)?,
            }
        }
        Ok(())
    }
}

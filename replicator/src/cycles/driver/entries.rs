//! What a change, a commit and a rollback each do.

use std::ops::ControlFlow;

use twinlog_journal::{Body, Change, Cycle, CycleId, Sequence, Stamp};

use super::CycleReplica;
use crate::Error;
use crate::cycles::deadlock::Outcome;
use crate::cycles::work_log::{Assembler, Chunk, Open, Place};
use crate::cycles::{Item, Route};

impl CycleReplica {
    fn item(&self, change: &Change<'_>, payload: Box<[u8]>) -> Item {
        Item {
            object: change.object,
            savepoint: change.cycle.and_then(|cycle| cycle.savepoint),
            route: self.store.route(change.object, &payload),
            payload,
        }
    }

    pub(super) fn take_change(
        &mut self,
        sequence: Sequence,
        change: &Change<'_>,
    ) -> Result<(), Error> {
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

    pub(super) fn discard(&mut self, id: CycleId) -> Result<(), Error> {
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

    pub(super) fn commit(
        &mut self,
        sequence: Sequence,
        id: CycleId,
        stamp: Stamp,
    ) -> Result<(), Error> {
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
}

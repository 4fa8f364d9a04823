//! What a change, a commit and a rollback each do.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use twinlog_journal::{Body, Change, CommitLsn, Cycle, CycleId, ObjectId, Sequence, Timestamp};

use super::CycleReplica;
use crate::transactions::deadlock::Outcome;
use crate::transactions::work_log::{Assembler, Chunk, Open, Place};
use crate::transactions::{Item, Route};
use crate::{
    AfterCheckpoint, DEFINITIONS, Error, Flag, FlagCause, Handover, Replica, Resync, ResyncCause,
    SpillKey, Spilled,
};

/// A commit's entry.
#[derive(Clone, Copy)]
pub(super) struct Committed {
    pub(super) sequence: Sequence,
    pub(super) lsn: CommitLsn,
    pub(super) time: Timestamp,
}

/// Goes through the items of a committed cycle, in their order.
struct Sorting<'a> {
    open: &'a Open,
    commit: Committed,
    count: u64,
    /// The objects of changes that were rolled back to a savepoint.
    undone: BTreeSet<ObjectId>,
}

impl CycleReplica {
    fn item(&self, change: &Change<'_>, payload: Box<[u8]>) -> Item {
        Item {
            object: change.object,
            savepoint: change.cycle.and_then(|cycle| cycle.savepoint),
            route: self.store.route(change.object, &payload),
            payload,
        }
    }

    /// Whether the object's changes are kept from the store.
    pub(super) fn is_aside(&self, object: ObjectId) -> bool {
        self.store.ignores(object) || self.states.diverts(object)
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
            None if self.out_of_order.is_none() => self.log.batch.push(item),
            None => {}
            Some(Cycle { id, .. }) => {
                let is_aside = self.is_aside(item.object);
                if (is_aside && self.log.defer(id, first)) | self.log.add(id, first, item) {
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
        if self.place(id) == Some(Place::Eager) {
            self.park(id)?;
        }
        self.close(id, Outcome::Rollback);
        Ok(())
    }

    pub(super) fn abandon(&mut self) -> Result<(), Error> {
        self.log.assembler = Assembler::default();
        let mut open = self.log.ids().into_iter();
        open.try_for_each(|id| self.discard(id))
    }

    /// `after` is present for a start of journaling, and absent for an end.
    pub(super) fn set_member(
        &mut self,
        sequence: Sequence,
        object: ObjectId,
        after: Option<Vec<Handover>>,
    ) -> Result<(), Error> {
        if sequence <= self.store.members_as_of() || self.out_of_order.is_some() {
            return Ok(());
        }
        self.checkpoint(sequence.previous(), AfterCheckpoint::Barrier)?;
        let is_start = after.is_some();
        if let Some(after) = after {
            let name = self.store.name(object);
            let name = name.map_or_else(|| format!("#{object}"), |name| name.to_string());
            self.states
                .request(Resync::of_object(object, name, ResyncCause::Joined(after)));
            self.states.sync()?;
        }
        self.store.set_member(object, is_start, sequence)?;
        if !is_start {
            self.states.release(object);
        }
        Ok(())
    }

    /// Returns the item if it is to be applied. It may go to a spill queue instead.
    fn sort(&self, sorting: &mut Sorting<'_>, item: Item) -> Result<Option<Item>, Error> {
        let Committed {
            sequence,
            lsn,
            time,
        } = sorting.commit;
        sorting.count += 1;
        if !sorting.open.is_live(&item) {
            sorting.undone.insert(item.object);
            return Ok(None);
        }
        let is_applied =
            self.progress.has(lsn, item.route) || self.progress.has_out_of_order(lsn, &item);
        if is_applied || self.store.ignores(item.object) {
            return Ok(None);
        }
        if item.route == Route::Copy {
            let reason = "the primary has made a change that it could not journal";
            return Err(Error::Outdated(reason.into()));
        }
        if !self.states.diverts(item.object) {
            return Ok(Some(item).filter(|item| item.route != Route::Unknown));
        }
        if self.out_of_order.is_none() {
            let key = SpillKey {
                commit: lsn.0,
                index: sorting.count,
            };
            let change = Spilled {
                key,
                sequence,
                time,
                payload: item.payload,
            };
            self.states.divert(item.object, &change);
        }
        Ok(None)
    }

    pub(super) fn commit(&mut self, commit: Committed, id: CycleId) -> Result<(), Error> {
        let Committed { sequence, lsn, .. } = commit;
        // Capture may journal a commit twice, and a copy holds some that follow its position.
        let is_passed_over = self.out_of_order.iter().any(|only| !only.contains(&lsn));
        if lsn <= self.last_commit || is_passed_over {
            return self.discard(id);
        }
        let Some(open) = self.log.get(id) else {
            return Ok(());
        };
        if open.changes_schema && self.out_of_order.is_some() {
            // It cannot pass other commits, so the audit that asks for that begins again.
            return Err(Error::Cancelled);
        }
        let changes_schema = open.changes_schema;
        let is_alone = open.place != Place::Waiting;
        let items = &open.unapplied.items;
        let needs_copy = items.iter().any(|item| item.route == Route::Copy);
        let overflows = self.log.batch.items.len() + items.len() > self.log.limits.batch_size;
        if is_alone || needs_copy || overflows {
            self.apply_batch()?;
        }
        if is_alone || needs_copy {
            self.finish_round()?;
        }
        if changes_schema {
            // They may hold locks, and their routes would be those of the old schema.
            for id in self.log.ids() {
                self.park(id)?;
            }
            self.store.await_turn(lsn)?;
        }
        let Some(mut open) = self.close(id, Outcome::Commit) else {
            return Ok(());
        };
        let items = std::mem::take(&mut open.unapplied).items;
        let mut rest = Chunk::default();
        let mut sorting = Sorting {
            open: &open,
            commit,
            count: 0,
            undone: BTreeSet::new(),
        };
        for item in items {
            match self.sort(&mut sorting, item)? {
                Some(item) if is_alone => rest.push(item),
                Some(item) => self.log.batch.push(item),
                None => {}
            }
        }
        if matches!(open.place, Place::Parked | Place::Deadlocked) {
            rest = self.read_again(id, &mut sorting)?;
            if open.was_deadlocked && self.log.limits.eager_cycles == 0 {
                let reason = format!(
                    "transaction {} was released from a deadlock, with savepoint rollbacks",
                    id.0
                );
                let flag = Flag {
                    reason,
                    cause: FlagCause::Precaution,
                };
                for &object in &sorting.undone {
                    self.states.flag(object, &flag);
                }
            }
        }
        if changes_schema {
            // What it flags is then stored before the commit.
            self.apply_chunk(id, &mut rest)?;
            self.finish_own_chunk()?;
        }
        self.last_entry = sequence;
        self.last_commit = lsn;
        if self.out_of_order.is_some() {
            self.progress.early.lsns.push(lsn);
            self.apply_batch()?;
        }
        if is_alone {
            self.start_unsplit(Some(id), rest.items, changes_schema)?;
        }
        if changes_schema {
            self.finish_round()?;
            self.release_departed();
        }
        Ok(())
    }

    /// An object that is gone, or that the group no longer carries, is not waited for.
    pub(super) fn release_departed(&self) {
        for id in self.states.diverted() {
            if id != DEFINITIONS && (self.store.ignores(id) || self.store.name(id).is_none()) {
                self.states.release(id);
            }
        }
    }

    fn apply_chunk(&mut self, id: CycleId, chunk: &mut Chunk) -> Result<(), Error> {
        self.finish_own_chunk()?;
        self.add_to_transaction(id, std::mem::take(chunk))
    }

    /// Applies a parked cycle from the journal, all but the last chunk, which it returns.
    fn read_again(&mut self, id: CycleId, sorting: &mut Sorting<'_>) -> Result<Chunk, Error> {
        let mut assembler = Assembler::default();
        let mut chunk = Chunk::default();
        let commit = sorting.commit.sequence;
        let reached = self
            .journal()?
            .scan(sorting.open.first.previous(), |sequence, entry| {
                if let Body::Change(change) = &entry.body
                    && change.cycle.is_some_and(|cycle| cycle.id == id)
                    && sequence < commit
                    && let Some((_, payload)) = assembler.push(sequence, change)
                    && let Some(item) = self.sort(sorting, self.item(change, payload))?
                {
                    let changes_schema = item.route == Route::Schema;
                    if changes_schema && !chunk.items.is_empty() {
                        self.apply_chunk(id, &mut chunk)?;
                    }
                    chunk.push(item);
                    if changes_schema {
                        self.apply_chunk(id, &mut chunk)?;
                        self.finish_own_chunk()?;
                        self.store.revise();
                    }
                }
                if chunk.is_full(&self.log.limits) {
                    self.apply_chunk(id, &mut chunk)?;
                }
                Ok(if sequence < commit {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                })
            })?;
        self.finish_own_chunk()?;
        if reached.next() == commit {
            Ok(chunk)
        } else {
            Err(Error::Outdated(
                "the journal no longer holds a whole transaction".into(),
            ))
        }
    }
}

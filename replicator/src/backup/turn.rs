//! A replica and its place in the journal. The applier and the work beside it take turns at them.

use std::any::Any;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use twinlog_journal::{Body, Journal, Sequence};

use super::cursor::{Cursor, Step};
use crate::spill::Slice;
use crate::{AfterCheckpoint, Error, Halt, Replica, Roster};

/// How long work beside apply waits for an entry that the primary has already written.
const ARRIVAL: Duration = Duration::from_secs(10);

pub(super) enum Phase {
    Recover,
    Follow(Box<Cursor>),
    Resync,
}

pub struct Turn {
    pub(super) replica: Box<dyn Replica>,
    pub(super) phase: Phase,
    /// What went wrong in someone else's turn, for the applier to handle.
    pub(super) failure: Option<Error>,
    /// Someone else has applied entries or taken a checkpoint.
    pub(super) is_disturbed: bool,
    pub(super) roster: Arc<Roster>,
    pub(super) journal: Arc<Journal>,
    pub(super) halt: Halt,
}

fn interrupted() -> Error {
    Error::Busy("apply was interrupted".into())
}

impl Turn {
    /// The last entry that was read.
    pub(super) fn position(&self) -> Sequence {
        match &self.phase {
            Phase::Follow(cursor) => cursor.position(),
            Phase::Recover | Phase::Resync => self.replica.applied(),
        }
    }

    /// For work that cannot leave the replica in doubt.
    pub fn replica<R: Replica>(&mut self) -> &mut R {
        let any: &mut dyn Any = &mut *self.replica;
        any.downcast_mut()
            .expect("a store is given only its own lane")
    }

    /// If `work` fails, the applier recovers.
    pub fn change<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        work(self).map_err(|error| {
            self.failure.get_or_insert(error);
            self.restart();
            interrupted()
        })
    }

    /// Has the applier recover, and read the journal again from what is recorded.
    pub(crate) fn restart(&mut self) {
        self.phase = Phase::Recover;
        self.is_disturbed = true;
    }

    pub(super) fn is_following(&self) -> bool {
        matches!(self.phase, Phase::Follow(_))
    }

    /// Applies the next frame, but no change or commit after `allowed`.
    pub(super) fn step(&mut self, allowed: Sequence) -> Result<Step, Error> {
        let Phase::Follow(cursor) = &mut self.phase else {
            return Err(interrupted());
        };
        cursor.step(|sequence, entry| match entry.body {
            Body::Change(_) | Body::Commit { .. } if sequence > allowed => {
                Ok(ControlFlow::Break(()))
            }
            _ => self
                .replica
                .apply(sequence, entry)
                .map(ControlFlow::Continue),
        })
    }

    pub fn checkpoint(&mut self, after: AfterCheckpoint) -> Result<(), Error> {
        self.is_disturbed = true;
        self.replica.checkpoint(self.position(), after)?;
        self.roster.sync()
    }

    /// Applies every entry up to `end`, and no later change, whatever `apply_every` says.
    pub(crate) fn advance_to(&mut self, end: Sequence) -> Result<(), Error> {
        let mut extent = self.journal.subscribe();
        while self.position() < end {
            self.halt.check()?;
            self.is_disturbed = true;
            match self.change(|turn| turn.step(end))? {
                Step::Passed { .. } | Step::Held => {}
                Step::Broken => {
                    return Err(Error::Busy("the whole store is about to be copied".into()));
                }
                Step::CaughtUp => {
                    let position = self.position();
                    let more = async {
                        tokio::time::timeout(
                            ARRIVAL,
                            extent.wait_for(|extent| extent.durable > position),
                        )
                        .await
                        .is_ok()
                    };
                    if !Handle::current().block_on(more) {
                        return Err(Error::Busy("the journal is not arriving".into()));
                    }
                }
            }
        }
        Ok(())
    }

    /// Applies spill queues for about `time`, or until each has shrunk, and makes those objects
    /// active that have no more. False if nothing could be done.
    pub(super) fn catch_up(&mut self, time: Duration) -> Result<bool, Error> {
        // Only what is behind the recorded progress is applied, so that no crash has it diverted again.
        self.checkpoint(AfterCheckpoint::MoreChanges)?;
        let through = self.replica.applied();
        let began = Instant::now();
        let mut drained = Vec::new();
        let mut has_worked = false;
        for id in self.roster.catching_up() {
            let is_behind = || self.roster.owes(id) && self.halt.check().is_ok();
            while !has_worked || began.elapsed() < time || is_behind() {
                match self.roster.next_slice(id, through) {
                    Some(Slice::Changes(changes, passed)) => {
                        if !changes.is_empty() {
                            self.replica.catch_up(id, changes)?;
                        }
                        if self.roster.pass(id, passed)? {
                            has_worked = true;
                            continue;
                        }
                    }
                    Some(Slice::Drained) => drained.push(id),
                    None => {}
                }
                break;
            }
        }
        if !drained.is_empty() {
            self.checkpoint(AfterCheckpoint::MoreChanges)?;
            let is_due = |id| self.roster.next_slice(id, through).is_some();
            drained
                .iter()
                .filter(|&&id| is_due(id))
                .for_each(|&id| self.roster.release(id));
        }
        self.roster.sync()?;
        Ok(has_worked || !drained.is_empty())
    }
}

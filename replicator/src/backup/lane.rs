//! One store of a backup, as audits, copies of single objects and commands use it.
//!
//! All of these calls block, and must be made within the runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::timeout;
use twinlog_journal::{ObjectId, Sequence, StoreKind};

use super::Backup;
use super::turn::Turn;
use crate::wire::{LinkError, Message, Purpose};
use crate::{
    AfterCheckpoint, Brake, Channel, Chronicle, Error, Listed, ObjectName, Order, Pattern, Roster,
    Skip,
};

const POLL: Duration = Duration::from_millis(20);
/// How long a command waits for its turn while the whole store is being copied.
const PATIENCE: Duration = Duration::from_secs(3);
/// The primary cannot say what it has written while a process bypasses its mount.
const SETTLING: Duration = Duration::from_secs(5);

/// Why the applier is not following the journal.
#[derive(Clone)]
pub(super) enum Hindrance {
    Copying,
    Braked(String),
    Failed(String),
}

pub(super) struct LaneState {
    pub(super) kind: StoreKind,
    pub(super) roster: Arc<Roster>,
    /// Empty once the applier has stopped.
    pub(super) turn: Mutex<Option<Turn>>,
    pub(super) hindrance: Mutex<Option<Hindrance>>,
    pub(super) wake: Notify,
    pub(super) wants_copy: AtomicBool,
    /// The operator's word, for the next copy of the whole store.
    pub(super) is_forced: AtomicBool,
    /// The applier waits for a copy, and has no link.
    pub(super) needs_primary: AtomicBool,
    /// Counts the rounds of `apply_every`.
    pub(super) rounds: AtomicU64,
}

#[derive(Clone)]
pub struct Lane {
    pub(super) backup: Arc<Backup>,
    pub(super) index: usize,
}

impl Lane {
    pub(super) fn state(&self) -> &LaneState {
        &self.backup.lanes[self.index]
    }

    pub fn kind(&self) -> StoreKind {
        self.state().kind
    }

    pub fn roster(&self) -> &Arc<Roster> {
        &self.state().roster
    }

    pub fn group(&self) -> &str {
        &self.backup.settings.name
    }

    pub fn chronicle(&self) -> &Chronicle {
        &self.backup.chronicle
    }

    pub fn takes_snapshots(&self) -> bool {
        self.backup.settings.refresh_every.is_some()
    }

    pub fn is_throttled(&self) -> bool {
        self.backup.settings.copy_bytes_per_second.is_some()
    }

    pub fn is_stopping(&self) -> bool {
        self.backup.halt.is_stopping()
    }

    pub fn is_whole(&self) -> bool {
        self.backup.published.borrow()[self.index].is_whole
    }

    /// With `apply_every`, the number of rounds so far.
    pub fn rounds(&self) -> Option<u64> {
        self.backup
            .settings
            .apply_every
            .map(|_| self.state().rounds.load(Ordering::Relaxed))
    }

    /// Fails unless entries are arriving and being applied.
    pub fn require_flowing(&self) -> Result<(), Error> {
        self.backup.halt.check()?;
        match self.state().hindrance.lock().clone() {
            Some(Hindrance::Braked(reason)) => Err(Error::Braked(reason)),
            Some(Hindrance::Failed(reason)) => Err(Error::Unavailable(reason)),
            _ if self.backup.link.borrow().report.is_none() => Err(LinkError::Absent.into()),
            Some(Hindrance::Copying) => Err(Error::Busy(format!(
                "all {} are being copied",
                self.kind().objects()
            ))),
            None if self.is_in_earlier_epoch() => Err(Error::Busy(
                "the last primary's entries are still being applied".into(),
            )),
            None => Ok(()),
        }
    }

    /// Its objects may then have other ids than the primary's.
    fn is_in_earlier_epoch(&self) -> bool {
        let start = self
            .backup
            .remembered
            .lock()
            .history
            .start_of(self.backup.node.term.epoch);
        start.is_some_and(|start| {
            start > Sequence(1) && self.backup.published.borrow()[self.index].applied < start
        })
    }

    /// Runs `work` between two frames of the journal. It never waits for a copy of the whole store.
    pub fn with<T>(&self, work: impl FnOnce(&mut Turn) -> Result<T, Error>) -> Result<T, Error> {
        loop {
            self.require_flowing()?;
            match self.state().turn.try_lock_for(POLL) {
                Some(guard) if guard.as_ref().is_some_and(Turn::is_following) => {
                    return self.take_turn(guard, work);
                }
                Some(guard) => drop(guard),
                None => continue,
            }
            std::thread::sleep(POLL);
        }
    }

    /// As `with`, but also while apply is paused, has failed, or waits for the primary.
    fn at_any_time<T>(&self, work: impl FnOnce(&mut Turn) -> Result<T, Error>) -> Result<T, Error> {
        loop {
            match self.state().turn.try_lock_for(PATIENCE) {
                Some(guard) => return self.take_turn(guard, work),
                None => self.require_flowing()?,
            }
        }
    }

    fn take_turn<T>(
        &self,
        mut guard: MutexGuard<'_, Option<Turn>>,
        work: impl FnOnce(&mut Turn) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let done = guard.as_mut().map_or(Err(Error::Halted), work);
        if guard
            .as_ref()
            .is_some_and(|turn| turn.is_disturbed || turn.roster.is_catching_up())
        {
            self.state().wake.notify_one();
        }
        MutexGuard::unlock_fair(guard);
        done
    }

    /// As `with`, once every entry up to `end` is applied.
    pub fn after<T>(
        &self,
        end: Sequence,
        work: impl FnOnce(&mut Turn) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // The applier does most of that, since it also takes the checkpoints that make room.
        while self.with(|turn| Ok(turn.position()))? < end {
            if self.backup.journal.extent().durable >= end
                && self.backup.settings.apply_every.is_some()
            {
                break;
            }
            if self.backup.link.borrow().journal_full && self.backup.settings.apply_every.is_some()
            {
                self.with(|turn| turn.advance_to(turn.journal.extent().durable))?;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.with(|turn| turn.advance_to(end).and_then(|()| work(turn)))
    }

    fn call(&self, purpose: Purpose) -> Result<Channel, Error> {
        let backup = &self.backup;
        let (connection, ..) =
            Handle::current().block_on(backup.halt.guard(backup.call(purpose)))?;
        Ok(Channel::new(
            connection,
            backup.halt.clone(),
            backup.settings.copy_bytes_per_second,
        ))
    }

    /// A line to [`Source::serve_comparison`](crate::Source::serve_comparison).
    pub fn compare(&self) -> Result<Channel, Error> {
        self.call(Purpose::Compare(self.kind()))
    }

    /// Has the primary change what is journaled.
    pub fn order(&self, order: &Order) -> Result<Vec<Listed>, Error> {
        let mut channel = self.call(Purpose::Order(self.kind()))?;
        let mut changed = Vec::new();
        channel.send(order)?;
        loop {
            match channel.receive::<Vec<Listed>>()? {
                part if part.is_empty() => return Ok(changed),
                part => changed.extend(part),
            }
        }
    }

    /// An entry that follows every change made before the call, as far as the primary can tell.
    fn settled(&self) -> Result<Sequence, Error> {
        let backup = &self.backup;
        let settling = async {
            match backup.call(Purpose::Settle).await?.0.receive().await? {
                Message::Settled(barrier) => Ok(barrier),
                _ => Err(Channel::unexpected()),
            }
        };
        let settled = async {
            timeout(SETTLING, settling)
                .await
                .unwrap_or(Ok(backup.journal.extent().durable))
        };
        Handle::current().block_on(settled)
    }

    /// Applies every change that was made before the call.
    pub fn catch_up(&self) -> Result<(), Error> {
        self.backup.halt.check()?;
        let end = self.settled()?;
        self.persist(|| {
            self.after(end, |turn| {
                turn.change(|turn| turn.checkpoint(AfterCheckpoint::MoreChanges))
            })
        })
    }

    /// Repeats `work` while it is merely put off, as by a copy of the whole store.
    pub fn persist<T>(&self, mut work: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        let mut hindered_since = None;
        loop {
            match work() {
                Err(Error::Busy(_)) => hindered_since = None,
                // It may be that a daemon is just starting.
                Err(error)
                    if error.is_unreachable()
                        && hindered_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE => {
                }
                done => return done,
            }
            std::thread::sleep(POLL * 5);
        }
    }

    pub fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<(ObjectId, ObjectName)>, Error> {
        self.at_any_time(|turn| Ok(turn.replica.objects(pattern)))
    }

    /// Has the whole store copied by difference.
    pub fn resync_all(&self, brake: Brake) {
        let state = self.state();
        state
            .is_forced
            .fetch_or(brake == Brake::Off, Ordering::Relaxed);
        if state.hindrance.lock().replace(Hindrance::Copying).is_none() {
            state.wants_copy.store(true, Ordering::Relaxed);
        }
        state.wake.notify_one();
    }

    /// What has been handed to the workers is applied first, unless apply is not running anyway.
    fn behind_barrier(&self, change: impl FnOnce(&Turn) -> Result<(), Error>) -> Result<(), Error> {
        self.at_any_time(|turn| {
            if turn.is_following() && turn.halt.check().is_ok() {
                turn.change(|turn| turn.checkpoint(AfterCheckpoint::Barrier))?;
            } else if turn.is_following() {
                turn.restart();
            }
            turn.is_disturbed = true;
            change(turn)?;
            turn.roster.sync()
        })
    }

    /// With `discard`, the changes that have been received and not applied are dropped.
    pub fn spill(&self, pattern: &Pattern, discard: bool) -> Result<(), Error> {
        let discarded = discard.then_some(self.backup.journal.extent().durable);
        // Listed within the turn, since nothing could activate an object that had gone meanwhile.
        self.behind_barrier(|turn| {
            turn.replica
                .objects(Some(pattern))
                .into_iter()
                .try_for_each(|(id, name)| turn.roster.spill(id, name.to_string(), discarded))
        })
    }

    pub fn resync(
        &self,
        objects: impl IntoIterator<Item = (ObjectId, String)>,
        reason: &str,
        brake: Brake,
    ) -> Result<(), Error> {
        self.behind_barrier(|turn| {
            objects
                .into_iter()
                .for_each(|(id, name)| turn.roster.resync(id, name, reason, brake));
            Ok(())
        })
    }

    /// As `resync`, but what the operator has spilled stays as it is.
    pub fn repair(
        &self,
        objects: impl IntoIterator<Item = (ObjectId, String)>,
        reason: &str,
        brake: Brake,
    ) -> Result<(), Error> {
        // This is evaluated within the turn.
        self.resync(
            objects
                .into_iter()
                .filter(|(id, _)| !self.roster().stays_out(*id)),
            reason,
            brake,
        )
    }

    /// Returns once none of the objects is on its way any more, with the errors of those that are
    /// not active. `progress` is told how many are done.
    pub fn until_settled(
        &self,
        ids: &[ObjectId],
        mut progress: impl FnMut(usize) -> Result<(), Error>,
    ) -> Result<Vec<(ObjectId, Error)>, Error> {
        let mut failures = Vec::new();
        for (done, &id) in ids.iter().enumerate() {
            let outcome = self.persist(|| {
                loop {
                    if let Some(outcome) = self.roster().outcome(id) {
                        return Ok(outcome);
                    }
                    progress(done).and_then(|()| self.require_flowing())?;
                    self.roster().wait(POLL * 5);
                }
            })?;
            failures.extend(outcome.err().map(|error| (id, error)));
        }
        Ok(failures)
    }

    /// `from` says which changes the objects already have.
    pub fn activate(&self, ids: &[ObjectId], from: Option<&Skip>) -> Result<(), Error> {
        let end = |_| {
            self.settled()
                .unwrap_or(self.backup.journal.extent().durable)
        };
        let horizon = from.map_or(Sequence::NONE, end);
        if matches!(from, Some(Skip::Through(last, _)) if *last > horizon) {
            return Err(Error::Refused(format!(
                "--from lies past the journal's end, entry {horizon}; take it from `twinlog \
                 journal show`"
            )));
        }
        self.at_any_time(|turn| {
            ids.iter()
                .for_each(|&id| turn.roster.activate(id, from, horizon));
            turn.roster.sync()
        })
    }
}

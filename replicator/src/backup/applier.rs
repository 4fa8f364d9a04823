//! The thread that drives one replica. Each store of a group has its own, on the same journal.
//!
//! ```text
//! start, or any error ─► Recover ─ whole ─► Follow
//!                         ▲   │               │ gap mark or hole
//!              copy adopted   └ not whole ─► Resync
//! ```

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use tokio::runtime::Handle;
use tokio::time::{sleep, sleep_until};
use twinlog_journal::{Error as JournalError, Sequence};

use super::cursor::Step;
use super::lane::{Hindrance, Lane};
use super::schedule::{Pace, Rounds, Schedule};
use super::turn::{Phase, Turn};
use super::{Backlog, Backup, Published};
use crate::halt::Wish;
use crate::{AfterCheckpoint, Alarm, Brake, Code, Error};

const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
const IDLE_EVERY: Duration = Duration::from_secs(2);
/// While both have work, spill queues and the journal take turns of at least this long.
const SHARE: Duration = Duration::from_millis(100);

pub(super) struct Applier {
    pub(super) lane: Lane,
    pub(super) backup: Arc<Backup>,
    runtime: Handle,
    schedule: Schedule,
    rounds: Rounds,
    pace: Pace,
    /// When spill queues have their next turn, even if the journal has more.
    queues_due_at: Instant,
    /// When the saved data was last looked at.
    reviewed_at: Instant,
    retry: Duration,
    /// Apply has stopped, and has not yet got past that place.
    has_failed: bool,
    /// Where the store was last found to have drifted.
    drifted_at: Option<Sequence>,
    /// For the next copy.
    pub(super) brake: Brake,
    pub(super) syncing: Alarm,
    pub(super) failed: Alarm,
    mismatched: Alarm,
    down: Alarm,
}

/// What the applier waits for, once it has given up its turn.
enum Wait {
    Nothing,
    Entries { after: Sequence, until: Instant },
    Time(Instant),
    BackOff,
    Copy,
}

pub(super) fn spawn(lane: Lane) {
    let backup = Arc::clone(&lane.backup);
    let applier = Applier {
        syncing: backup.problems.alarm(Code::Syncing),
        failed: backup.problems.alarm(Code::ApplyFailed),
        mismatched: backup.problems.alarm(Code::BackupChanged),
        down: backup.problems.alarm(Code::StoreDown),
        runtime: Handle::current(),
        schedule: Schedule::default(),
        rounds: Rounds::new(backup.settings.apply_every, Instant::now()),
        pace: Pace::default(),
        queues_due_at: Instant::now(),
        reviewed_at: Instant::now(),
        retry: FIRST_RETRY,
        has_failed: false,
        drifted_at: None,
        brake: Brake::On,
        backup,
        lane: lane.clone(),
    };
    applier.syncing.update(&format!(
        "this backup has yet to check its {}",
        lane.kind().objects()
    ));
    let runtime = Handle::current();
    std::thread::spawn(move || {
        let _within = runtime.enter();
        applier.run();
        drop(lane.state().turn.lock().take());
        // Only now, when the replica has been dropped and its mounts are gone.
        lane.backup
            .publish(lane.index, |published| published.obeyed = Wish::Stop);
    });
}

impl Applier {
    pub(super) fn update(&self, change: impl FnOnce(&mut Published)) {
        self.backup.publish(self.lane.index, change);
    }

    pub(super) fn with_turn<T>(&mut self, work: impl FnOnce(&mut Self, &mut Turn) -> T) -> T {
        let lane = self.lane.clone();
        let mut guard = lane.state().turn.lock();
        let done = work(
            self,
            guard
                .as_mut()
                .expect("only this thread takes the turn away"),
        );
        MutexGuard::unlock_fair(guard);
        done
    }

    fn run(mut self) {
        loop {
            let wish = self.backup.halt.wish();
            // Within the same turn, since no one else may use a replica that has just failed.
            let mut next = self.with_turn(|applier, turn| {
                let next = applier.take_turn(turn, wish);
                next.unwrap_or_else(|error| applier.handle(turn, error))
            });
            if let Wait::Copy = next {
                next = match self.resync() {
                    Ok(true) => Wait::Nothing,
                    Ok(false) => Wait::BackOff,
                    Err(error) => self.with_turn(|applier, turn| applier.handle(turn, error)),
                };
            }
            match next {
                _ if wish == Wish::Stop => return,
                _ if wish == Wish::Pause => {
                    self.update(|published| published.obeyed = Wish::Pause);
                    while !self.pause_ends_within(IDLE_EVERY) {
                        self.with_turn(|_, turn| turn.replica.while_paused());
                    }
                    self.update(|published| published.obeyed = Wish::Run);
                }
                Wait::Nothing | Wait::Copy => {}
                Wait::Entries { after, until } => {
                    let mut extent = self.backup.journal.subscribe();
                    self.rest(async {
                        tokio::select! {
                            _ = extent.wait_for(|extent| extent.durable > after) => {}
                            () = sleep_until(until.into()) => {}
                        }
                    });
                }
                Wait::Time(until) => self.rest(async { sleep_until(until.into()).await }),
                Wait::BackOff => {
                    self.rest(async { sleep(self.retry).await });
                    self.retry = LONGEST_RETRY.min(self.retry * 2);
                }
            }
        }
    }

    fn pause_ends_within(&self, time: Duration) -> bool {
        let ended = self.backup.halt.until(|wish| wish != Wish::Pause);
        (self.runtime).block_on(async { tokio::time::timeout(time, ended).await.is_ok() })
    }

    fn take_turn(&mut self, turn: &mut Turn, wish: Wish) -> Result<Wait, Error> {
        if let Some(error) = turn.failure.take() {
            return Err(error);
        }
        match turn.phase {
            Phase::Follow(_) if wish != Wish::Run => self
                .checkpoint(turn, AfterCheckpoint::Rest)
                .map(|()| Wait::Nothing),
            _ if wish != Wish::Run => Ok(Wait::Nothing),
            Phase::Recover => self.recover(turn),
            Phase::Follow(_) => {
                let began = Instant::now();
                let before = turn.position();
                let next = self.follow(turn);
                if turn.position() > before {
                    let is_first = self.pace.entries_per_second().is_none();
                    self.pace
                        .note(turn.position().since(before), began.elapsed());
                    if is_first {
                        self.update(|published| {
                            published.entries_per_second = self.pace.entries_per_second()
                        });
                    }
                }
                next
            }
            Phase::Resync => Ok(Wait::Copy),
        }
    }

    /// The one place that decides whether an error means a retry, a hold, a copy or an alarm.
    fn handle(&mut self, turn: &mut Turn, error: Error) -> Wait {
        turn.phase = Phase::Recover;
        let group = &self.backup.settings.name;
        let hindrance = match error {
            // A pause or a stop may be its cause. If not, it comes again.
            _ if self.backup.halt.check().is_err() => return Wait::Nothing,
            Error::Halted => return Wait::Nothing,
            Error::Journal(JournalError::Damaged(damage)) => {
                self.backup.report_damage(&damage);
                let cut = self.backup.journal.cut_at(&damage);
                return cut
                    .map_or_else(|error| self.handle(turn, error.into()), |()| Wait::Nothing);
            }
            Error::Object { id, name, reason } => {
                turn.roster.hold(id, name, reason, true);
                let held = turn.roster.sync();
                return held.map_or_else(|error| self.handle(turn, error), |()| Wait::Nothing);
            }
            Error::Drifted(reason)
                if self.drifted_at.replace(turn.position()) != Some(turn.position()) =>
            {
                tracing::warn!("group {group}: the store has drifted, and is checked: {reason}");
                return Wait::Nothing;
            }
            Error::Renumbered => {
                turn.is_disturbed = true;
                return Wait::Nothing;
            }
            Error::Outdated(reason) => {
                tracing::info!("group {group}: {reason}");
                self.begin_resync(turn, Brake::Off);
                return Wait::Nothing;
            }
            Error::Mismatch(reason) => {
                let objects = self.lane.kind().objects();
                self.mismatched.raise(format!(
                    "{reason}; the {objects} are copied from the primary again"
                ));
                self.begin_resync(turn, Brake::On);
                return Wait::BackOff;
            }
            Error::Braked(reason) => {
                let reason = format!("a resync is refused: {reason}");
                self.failed.raise(reason.clone());
                turn.phase = Phase::Resync;
                self.has_failed = true;
                Hindrance::Braked(reason)
            }
            Error::Unavailable(reason) => {
                self.down
                    .raise(format!("apply waits: {reason}. Nothing is skipped"));
                self.retry = self.retry.min(LONGEST_RETRY / 10);
                Hindrance::Failed(reason)
            }
            error => {
                self.has_failed = true;
                self.failed.raise(format!(
                    "apply has stopped: {error}. No entry is skipped, and it goes on once that is \
                     mended"
                ));
                Hindrance::Failed(format!("apply has stopped: {error}"))
            }
        };
        let state = self.lane.state();
        let is_overruled =
            matches!(hindrance, Hindrance::Braked(_)) && state.is_forced.load(Ordering::Relaxed);
        *state.hindrance.lock() = Some(if is_overruled {
            Hindrance::Copying
        } else {
            hindrance
        });
        Wait::BackOff
    }

    /// A copy that is refused has cost as much as one that is made, so it is not soon tried again.
    pub(super) fn put_off_retry(&mut self, took: Duration) {
        self.retry = self.retry.max(took * 10);
    }

    fn begin_resync(&mut self, turn: &mut Turn, brake: Brake) {
        turn.phase = Phase::Resync;
        self.brake = brake;
        *self.lane.state().hindrance.lock() = Some(Hindrance::Copying);
        if !(self.lane.takes_snapshots() && turn.replica.is_whole()) {
            let node = &self.backup.node.name;
            let primary = &self.backup.node.primary.name;
            let objects = self.lane.kind().objects();
            self.syncing.raise(format!(
                "{node} needs a copy of {objects} from {primary}; `twinlog wait` returns when it \
                 has that"
            ));
        }
    }

    /// Ends early at a pause or a stop, or if someone has left work.
    fn rest(&self, until: impl Future<Output = ()>) {
        let _halted = self.wait_for(async {
            tokio::select! {
                () = until => {}
                () = self.lane.state().wake.notified() => {}
            }
        });
    }

    pub(super) fn wait_for<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        let guarded = self.backup.halt.guard(async { Ok(work.await) });
        self.runtime.block_on(guarded)
    }

    pub(super) fn backlog(&self) -> Backlog {
        Backlog::new(&self.backup.journal, self.lane.kind())
    }

    fn recover(&mut self, turn: &mut Turn) -> Result<Wait, Error> {
        let backlog = self.backlog();
        turn.replica.recover(&backlog)?;
        turn.roster.sync()?;
        self.schedule = Schedule::default();
        if !turn.replica.is_whole() {
            self.down.clear();
            self.begin_resync(turn, Brake::On);
            return self.publish(turn).map(|()| Wait::BackOff);
        }
        turn.phase = Phase::Follow(Box::new(backlog.cursor_after(turn.replica.needed_after())));
        if !self.has_failed {
            self.syncing.clear();
            *self.lane.state().hindrance.lock() = None;
        }
        self.publish(turn).map(|()| Wait::Nothing)
    }

    /// Applies one frame, or finds that it cannot.
    fn follow(&mut self, turn: &mut Turn) -> Result<Wait, Error> {
        let extent = self.backup.journal.extent();
        let now = Instant::now();
        if self.rounds.is_due(now) {
            self.lane.state().rounds.fetch_add(1, Ordering::Relaxed);
        }
        let awaited = *self.backup.urgent.lock();
        let step = if self.lane.state().wants_copy.swap(false, Ordering::Relaxed) {
            Step::Broken
        } else {
            turn.step(self.rounds.allowed(now, extent.durable).max(awaited))?
        };
        let mut urgent = step == Step::Held || turn.is_disturbed;
        let mut patience = IDLE_EVERY;
        match step {
            Step::Broken => {
                turn.checkpoint(AfterCheckpoint::Rest)?;
                self.begin_resync(turn, Brake::On);
                return self.publish(turn).map(|()| Wait::Nothing);
            }
            Step::Passed { bytes, barrier } => {
                self.schedule.applied(bytes, Instant::now());
                urgent |= barrier;
            }
            Step::CaughtUp | Step::Held => {
                patience = turn.replica.idle()?.unwrap_or(patience);
                self.clear_failures();
                if self.reviewed_at.elapsed() >= IDLE_EVERY / 2 {
                    self.reviewed_at = Instant::now();
                    self.backup.salvage.review();
                }
            }
        }
        urgent |= turn.replica.applied() < awaited && awaited <= turn.position();
        let open_cycles = turn.replica.open_cycles();
        self.update(|published| published.open_cycles = open_cycles);
        let is_busy = matches!(step, Step::Passed { .. });
        if turn.roster.is_catching_up() && (!is_busy || now >= self.queues_due_at) {
            let has_worked = turn.catch_up(SHARE)?;
            self.queues_due_at = Instant::now() + SHARE;
            self.publish(turn)?;
            if has_worked {
                return Ok(Wait::Nothing);
            }
        }
        let due_at = self.schedule.due_at(extent.budget_bytes);
        if urgent || due_at.is_some_and(|at| at <= Instant::now()) {
            self.checkpoint(turn, AfterCheckpoint::MoreChanges)?;
        } else if step == Step::CaughtUp {
            self.require_room(turn)?;
            let until = due_at.map_or(now + patience, |at| at.min(now + patience));
            return Ok(Wait::Entries {
                after: turn.position(),
                until,
            });
        }
        Ok(match step {
            Step::Held => Wait::Time(self.rounds.next_at().min(now + IDLE_EVERY)),
            _ => Wait::Nothing,
        })
    }

    /// An open cycle keeps its entries. If they fill the journal, its outcome can never arrive.
    fn require_room(&self, turn: &Turn) -> Result<(), Error> {
        let marks = self.backup.watermarks();
        let is_pinned =
            turn.replica.needed_after() < marks.applied && marks.applied == marks.received;
        if is_pinned && self.backup.link.borrow().journal_stuck {
            Err(Error::Outdated(
                "an open transaction has outgrown this backup's journal".into(),
            ))
        } else {
            Ok(())
        }
    }

    fn checkpoint(&mut self, turn: &mut Turn, after: AfterCheckpoint) -> Result<(), Error> {
        let began = Instant::now();
        turn.checkpoint(after)?;
        self.schedule.checkpointed(began.elapsed());
        self.publish(turn)
    }

    /// Problems end before the position shows, so that `status` is clean when `wait` returns.
    fn publish(&mut self, turn: &mut Turn) -> Result<(), Error> {
        turn.is_disturbed = false;
        let replica = &turn.replica;
        let applied = replica.applied();
        let is_whole = replica.is_whole();
        if applied > self.backup.published.borrow()[self.lane.index].applied && is_whole {
            self.retry = FIRST_RETRY;
            self.drifted_at = None;
            if turn.is_following() {
                self.clear_failures();
                self.mismatched.mark_mended();
            }
        }
        let is_passed = |lost: &mut _| applied >= *lost;
        if self.backup.first_lost.lock().take_if(is_passed).is_some() {
            self.backup.damaged.mark_mended();
        }
        self.update(|published| {
            published.applied = applied;
            published.needed_after = replica.needed_after();
            published.is_whole = is_whole;
            published.open_cycles = replica.open_cycles();
            published.entries_per_second = self.pace.entries_per_second();
            published.is_adopting &= !turn.is_following();
        });
        self.backup
            .node
            .note_applied(self.lane.group(), self.lane.kind(), applied);
        self.backup.release()
    }

    /// Not at each retry, but only once apply has got past the place of the failure.
    fn clear_failures(&mut self) {
        let state = self.lane.state();
        state
            .hindrance
            .lock()
            .take_if(|_| !state.wants_copy.load(Ordering::Relaxed));
        self.has_failed = false;
        self.syncing.clear();
        self.failed.clear();
        self.down.clear();
    }
}

//! The thread that drives one replica. Each store of a group has its own, on the same journal.
//!
//! ```text
//! start, or any error ─► Recover ─ whole ─► Follow
//!                         ▲   │               │ gap mark or hole
//!              copy adopted   └ not whole ─► Resync
//! ```

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::time::{sleep, sleep_until, timeout_at};
use twinlog_journal::{Body, Error as JournalError, StoreKind};

use super::cursor::{Cursor, Step};
use super::schedule::{Rounds, Schedule};
use super::{Backlog, Backup, Lane};
use crate::halt::Wish;
use crate::wire::{Channel, LinkError, Message, Purpose};
use crate::{AfterCheckpoint, Alarm, Code, CopySpan, Error, Replica};

const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
const IDLE_EVERY: Duration = Duration::from_secs(2);

enum Phase {
    Recover,
    Follow(Box<Cursor>),
    Resync,
}

struct Applier {
    backup: Arc<Backup>,
    lane: usize,
    replica: Box<dyn Replica>,
    runtime: Handle,
    schedule: Schedule,
    rounds: Rounds,
    retry: Duration,
    /// Apply has stopped, and has not yet got past that place.
    has_failed: bool,
    syncing: Alarm,
    failed: Alarm,
    mismatched: Alarm,
    down: Alarm,
}

pub(super) fn spawn(backup: Arc<Backup>, lane: usize, replica: Box<dyn Replica>) {
    let applier = Applier {
        syncing: backup.problems.alarm(Code::Syncing),
        failed: backup.problems.alarm(Code::ApplyFailed),
        mismatched: backup.problems.alarm(Code::BackupChanged),
        down: backup.problems.alarm(Code::StoreDown),
        runtime: Handle::current(),
        schedule: Schedule::default(),
        rounds: Rounds::new(backup.settings.apply_every, Instant::now()),
        retry: FIRST_RETRY,
        has_failed: false,
        backup,
        lane,
        replica,
    };
    let unchecked = format!("this backup has yet to check its {}", applier.objects());
    applier.syncing.update(&unchecked);
    std::thread::spawn(move || {
        let backup = Arc::clone(&applier.backup);
        applier.run();
        // Only now, when the replica has been dropped and its mounts are gone.
        backup.update_lane(lane, |lane| lane.obeyed = Wish::Stop);
    });
}

impl Applier {
    fn objects(&self) -> &'static str {
        match self.replica.kind() {
            StoreKind::Files => "files",
            StoreKind::Tables => "tables",
        }
    }

    fn update_lane(&self, change: impl FnOnce(&mut Lane)) {
        self.backup.update_lane(self.lane, change);
    }

    fn run(mut self) {
        let mut phase = Phase::Recover;
        loop {
            match self.backup.halt.wish() {
                Wish::Stop => return,
                Wish::Pause => {
                    self.update_lane(|lane| lane.obeyed = Wish::Pause);
                    let resumed = self.backup.halt.until(|wish| wish != Wish::Pause);
                    self.runtime.block_on(resumed);
                    self.update_lane(|lane| lane.obeyed = Wish::Run);
                    continue;
                }
                Wish::Run => {}
            }
            let next = match phase {
                Phase::Recover => self.recover(),
                Phase::Follow(cursor) => self.follow(cursor),
                Phase::Resync => self.resync(),
            };
            phase = next.unwrap_or_else(|error| self.handle(error));
        }
    }

    /// The one place that decides whether an error means a retry, a copy or an alarm.
    fn handle(&mut self, error: Error) -> Phase {
        match error {
            // A pause or a stop may be its cause. If not, it comes again.
            _ if self.backup.halt.check().is_err() => return Phase::Recover,
            Error::Halted => return Phase::Recover,
            Error::Journal(JournalError::Damaged(damage)) => {
                self.backup.report_damage(&damage);
                return match self.backup.journal.cut_at(&damage) {
                    Ok(()) => Phase::Recover,
                    Err(error) => self.handle(error.into()),
                };
            }
            Error::Outdated(reason) => {
                tracing::info!("group {}: {reason}", self.backup.settings.name);
                return Phase::Resync;
            }
            Error::Mismatch(reason) => {
                let objects = self.objects();
                self.mismatched.raise(format!(
                    "{reason}; the {objects} are copied from the primary again"
                ));
                self.back_off();
                return Phase::Resync;
            }
            Error::Unavailable(reason) => {
                self.down
                    .raise(format!("apply waits: {reason}. Nothing is skipped"));
                self.retry = self.retry.min(LONGEST_RETRY / 10);
            }
            error => {
                self.has_failed = true;
                self.failed.raise(format!("apply has stopped: {error}. No entry is skipped, and it goes on once that is mended"));
            }
        }
        self.back_off();
        Phase::Recover
    }

    fn back_off(&mut self) {
        let _halted = self.wait_for(async { sleep(self.retry).await });
        self.retry = LONGEST_RETRY.min(self.retry * 2);
    }

    fn wait_for<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        let guarded = self.backup.halt.guard(async { Ok(work.await) });
        self.runtime.block_on(guarded)
    }

    fn backlog(&self) -> Backlog {
        Backlog::new(&self.backup.journal, self.replica.kind())
    }

    fn recover(&mut self) -> Result<Phase, Error> {
        let backlog = self.backlog();
        self.replica.recover(&backlog)?;
        self.schedule = Schedule::default();
        if !self.replica.is_whole() {
            self.down.clear();
            self.publish()?;
            self.back_off();
            return Ok(Phase::Resync);
        }
        if !self.has_failed {
            self.syncing.clear();
        }
        self.publish()?;
        let cursor = backlog.cursor_after(self.replica.needed_after());
        Ok(Phase::Follow(Box::new(cursor)))
    }

    /// Applies entries until the line breaks, or until a pause or a stop.
    fn follow(&mut self, mut cursor: Box<Cursor>) -> Result<Phase, Error> {
        let mut extent = self.backup.journal.subscribe();
        while self.backup.halt.check().is_ok() {
            let allowed = self.rounds.allowed(Instant::now(), extent.borrow().durable);
            let step = cursor.step(|sequence, body| match body {
                Body::Change(_) | Body::Commit { .. } if sequence > allowed => {
                    Ok(ControlFlow::Break(()))
                }
                _ => self
                    .replica
                    .apply(sequence, body)
                    .map(ControlFlow::Continue),
            })?;
            let (mut urgent, mut patience) = (step == Step::Held, None);
            match step {
                Step::Broken => {
                    self.show_syncing();
                    self.checkpoint(&cursor, AfterCheckpoint::Rest)?;
                    return Ok(Phase::Resync);
                }
                Step::Passed { bytes, barrier } => {
                    self.schedule.applied(bytes, Instant::now());
                    urgent = barrier;
                }
                Step::CaughtUp | Step::Held => {
                    patience = self.replica.idle()?;
                    self.clear_failures();
                }
            }
            let open_cycles = self.replica.open_cycles();
            self.update_lane(|lane| lane.open_cycles = open_cycles);
            let due_at = self.schedule.due_at(extent.borrow().budget_bytes);
            if urgent || due_at.is_some_and(|at| at <= Instant::now()) {
                self.checkpoint(&cursor, AfterCheckpoint::MoreChanges)?;
            } else if step == Step::CaughtUp {
                self.require_room()?;
                let wake_at = Instant::now() + patience.unwrap_or(IDLE_EVERY);
                let wake_at = due_at.map_or(wake_at, |at| at.min(wake_at)).into();
                let more = extent.wait_for(|extent| extent.durable > cursor.position());
                let _halted = self.wait_for(async { drop(timeout_at(wake_at, more).await) });
            }
            if step == Step::Held {
                let wake_at = self.rounds.next_at().min(Instant::now() + IDLE_EVERY);
                let _halted = self.wait_for(async { sleep_until(wake_at.into()).await });
            }
        }
        self.checkpoint(&cursor, AfterCheckpoint::Rest)?;
        Ok(Phase::Follow(cursor))
    }

    /// An open cycle keeps its entries. If they fill the journal, its outcome can never arrive.
    fn require_room(&self) -> Result<(), Error> {
        let marks = self.backup.watermarks();
        let is_pinned =
            self.replica.needed_after() < marks.applied && marks.applied == marks.received;
        match is_pinned && self.backup.link.borrow().journal_stuck {
            true => Err(Error::Outdated(
                "an open transaction has outgrown this backup's journal".into(),
            )),
            false => Ok(()),
        }
    }

    fn checkpoint(&mut self, cursor: &Cursor, after: AfterCheckpoint) -> Result<(), Error> {
        let began = Instant::now();
        self.replica.checkpoint(cursor.position(), after)?;
        self.schedule.checkpointed(began.elapsed());
        self.publish()
    }

    /// Problems end before the position shows, so that `status` is clean when `wait` returns.
    fn publish(&mut self) -> Result<(), Error> {
        let (applied, is_whole) = (self.replica.applied(), self.replica.is_whole());
        if applied > self.backup.lanes.borrow()[self.lane].applied && is_whole {
            self.retry = FIRST_RETRY;
            self.clear_failures();
            self.mismatched.mark_mended();
        }
        let is_passed = |lost: &mut _| applied >= *lost;
        if self.backup.first_lost.lock().take_if(is_passed).is_some() {
            self.backup.damaged.mark_mended();
        }
        let (needed_after, open_cycles) = (self.replica.needed_after(), self.replica.open_cycles());
        self.update_lane(|lane| {
            (lane.applied, lane.needed_after) = (applied, needed_after);
            (lane.is_whole, lane.open_cycles) = (is_whole, open_cycles);
        });
        self.backup.release()
    }

    /// Not at each retry, but only once apply has got past the place of the failure.
    fn clear_failures(&mut self) {
        self.has_failed = false;
        self.syncing.clear();
        self.failed.clear();
        self.down.clear();
    }

    fn show_syncing(&self) {
        let (node, primary) = (&self.backup.node.name, &self.backup.node.primary);
        self.syncing.raise(format!(
            "{node} needs a copy of {} from {primary}; `twinlog wait` returns when it has that",
            self.objects()
        ));
    }

    /// A copy is adopted only once this node's own journal can make it exact. From then on the
    /// primary is not needed.
    fn resync(&mut self) -> Result<Phase, Error> {
        self.show_syncing();
        self.update_lane(|lane| lane.open_cycles.clear());
        match self.fetch() {
            Ok(Some(span)) => {
                self.replica.adopt(span.as_of)?;
                return Ok(Phase::Recover);
            }
            Ok(None) => self.syncing.raise(
                "the journal was broken or full during a copy, so what changed is copied again; \
                 if this repeats, raise journal_limit"
                    .into(),
            ),
            Err(error @ Error::Link(LinkError::Failed(_))) => {
                self.failed
                    .raise(format!("the primary cannot serve a copy: {error}"));
            }
            // The receiver reports a lost link.
            Err(Error::Link(_) | Error::Halted) => {}
            Err(error) => return Err(error),
        }
        self.back_off();
        Ok(Phase::Resync)
    }

    fn fetch(&mut self) -> Result<Option<CopySpan>, Error> {
        let backup = Arc::clone(&self.backup);
        let (mut link, mut extent) = (backup.link.subscribe(), backup.journal.subscribe());
        self.wait_for(async { drop(link.wait_for(|link| link.report.is_some()).await) })?;
        // The copy will include all that has been received.
        let received = extent.borrow().durable;
        self.update_lane(|lane| lane.needed_after = received);
        backup.release()?;

        let purpose = Purpose::Copy(self.replica.kind());
        let mut channel = self.wait_for(async {
            let (connection, _) = backup.call(purpose).await?;
            Ok::<_, Error>(Channel::new(connection, backup.halt.clone(), None))
        })??;
        self.replica.fetch(&mut channel, &self.syncing)?;
        let Message::Copied(span) = self.wait_for(channel.into_connection().receive())?? else {
            return Err(LinkError::Unexpected.into());
        };
        self.update_lane(|lane| lane.needed_after = span.as_of);
        backup.release()?;

        self.wait_for(async {
            tokio::select! {
                biased;
                _ = extent.wait_for(|extent| extent.durable >= span.end) => {}
                _ = link.wait_for(|link| link.journal_full) => {}
            }
        })?;
        let backlog = self.backlog().up_to(span.end);
        let reached = backlog.scan(span.as_of, |_, _| Ok(ControlFlow::Continue(())))?;
        Ok((reached >= span.end).then_some(span))
    }
}

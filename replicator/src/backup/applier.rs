//! The thread that drives a replica.
//!
//! ```text
//! start, or any error ─► Recover ─ whole ─► Follow
//!                         ▲   │               │ gap mark or hole
//!              copy adopted   └ not whole ─► Resync
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::time::timeout_at;
use twinlog_journal::Error as JournalError;

use super::cursor::{Cursor, Step};
use super::schedule::Schedule;
use super::{Backlog, Backup};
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
    replica: Box<dyn Replica>,
    runtime: Handle,
    schedule: Schedule,
    retry: Duration,
    syncing: Alarm,
    failed: Alarm,
}

pub(super) fn spawn(backup: Arc<Backup>, replica: Box<dyn Replica>) {
    let applier = Applier {
        syncing: backup.problems.alarm(Code::Syncing),
        failed: backup.problems.alarm(Code::ApplyFailed),
        runtime: Handle::current(),
        schedule: Schedule::default(),
        retry: FIRST_RETRY,
        backup,
        replica,
    };
    applier
        .syncing
        .update("this backup has yet to check its copy; a pause puts that off");
    std::thread::spawn(move || {
        let backup = Arc::clone(&applier.backup);
        applier.run();
        // Only now, when the replica has been dropped and its mounts are gone.
        backup.obeyed.send_replace(Wish::Stop);
    });
}

impl Applier {
    fn run(mut self) {
        let mut phase = Phase::Recover;
        loop {
            match self.backup.halt.wish() {
                Wish::Stop => return,
                Wish::Pause => {
                    self.backup.obeyed.send_replace(Wish::Pause);
                    let resumed = self.backup.halt.until(|wish| wish != Wish::Pause);
                    self.runtime.block_on(resumed);
                    self.backup.obeyed.send_replace(Wish::Run);
                    continue;
                }
                Wish::Run => {}
            }
            let next = match phase {
                Phase::Recover => self.recover(),
                Phase::Follow(cursor) => self.follow(cursor),
                Phase::Resync => self.resync(),
            };
            phase = next.unwrap_or_else(|error| {
                self.handle(error);
                Phase::Recover
            });
        }
    }

    fn handle(&mut self, error: Error) {
        let error = match error {
            // A pause or a stop may be its cause. If not, it comes again.
            _ if self.backup.halt.check().is_err() => return,
            Error::Halted => return,
            Error::Journal(JournalError::Damaged(damage)) => {
                self.backup.report_damage(&damage);
                match self.backup.journal.cut_at(&damage) {
                    Ok(()) => return,
                    Err(error) => error.into(),
                }
            }
            other => other,
        };
        self.failed.raise(format!(
            "apply has stopped: {error}. No entry is skipped, and it goes on once that is mended"
        ));
        self.back_off();
    }

    fn back_off(&mut self) {
        let _halted = self.wait_for(async { tokio::time::sleep(self.retry).await });
        self.retry = LONGEST_RETRY.min(self.retry * 2);
    }

    fn wait_for<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        let guarded = self.backup.halt.guard(async { Ok(work.await) });
        self.runtime.block_on(guarded)
    }

    fn recover(&mut self) -> Result<Phase, Error> {
        let backlog = Backlog::new(&self.backup.journal);
        self.replica.recover(&backlog)?;
        self.schedule = Schedule::default();
        if !self.replica.is_whole() {
            self.back_off();
            return Ok(Phase::Resync);
        }
        self.syncing.clear();
        self.publish()?;
        let cursor = Cursor::after(&self.backup.journal, self.replica.applied());
        Ok(Phase::Follow(Box::new(cursor)))
    }

    /// Applies entries until the line breaks, or until a pause or a stop.
    fn follow(&mut self, mut cursor: Box<Cursor>) -> Result<Phase, Error> {
        let mut extent = self.backup.journal.subscribe();
        while self.backup.halt.check().is_ok() {
            let step = cursor.step(|sequence, change| self.replica.apply(sequence, change))?;
            let mut urgent = false;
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
                Step::CaughtUp => self.replica.idle()?,
            }
            let due_at = self.schedule.due_at(extent.borrow().budget_bytes);
            if urgent || due_at.is_some_and(|at| at <= Instant::now()) {
                self.checkpoint(&cursor, AfterCheckpoint::MoreChanges)?;
            } else if step == Step::CaughtUp {
                let more = extent.wait_for(|extent| extent.durable > cursor.position());
                let wake_at = due_at.unwrap_or(Instant::now() + IDLE_EVERY).into();
                let _halted = self.wait_for(async { drop(timeout_at(wake_at, more).await) });
            }
        }
        self.checkpoint(&cursor, AfterCheckpoint::Rest)?;
        Ok(Phase::Follow(cursor))
    }

    fn checkpoint(&mut self, cursor: &Cursor, after: AfterCheckpoint) -> Result<(), Error> {
        let began = Instant::now();
        self.replica.checkpoint(cursor.position(), after)?;
        self.schedule.checkpointed(began.elapsed());
        self.publish()
    }

    /// Problems end before the position shows, so that `status` is clean when `wait` returns.
    fn publish(&mut self) -> Result<(), Error> {
        let position = self.replica.applied();
        self.failed.clear();
        if position > *self.backup.applied.borrow() {
            self.retry = FIRST_RETRY;
        }
        let is_passed = |lost: &mut _| position >= *lost;
        if self.backup.first_lost.lock().take_if(is_passed).is_some() {
            self.backup.damaged.mark_mended();
        }
        self.backup.applied.send_replace(position);
        Ok(self.backup.journal.release(position)?)
    }

    fn show_syncing(&self) {
        let (node, primary) = (&self.backup.node.name, &self.backup.node.primary);
        self.syncing.raise(format!(
            "{node} is copying what differs from {primary}; `twinlog wait` returns when it is done"
        ));
    }

    /// A copy is adopted only once this node's own journal can make it exact. From then on the
    /// primary is not needed.
    fn resync(&mut self) -> Result<Phase, Error> {
        self.show_syncing();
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
        backup.journal.release(received)?;

        let mut channel = self.wait_for(async {
            let (connection, _) = backup.call(Purpose::Copy).await?;
            Ok::<_, Error>(Channel::new(connection, backup.halt.clone(), None))
        })??;
        self.replica.fetch(&mut channel, &self.syncing)?;
        let Message::Copied(span) = self.wait_for(channel.into_connection().receive())?? else {
            return Err(LinkError::Unexpected.into());
        };
        backup.journal.release(span.as_of)?;

        self.wait_for(async {
            tokio::select! {
                biased;
                _ = extent.wait_for(|extent| extent.durable >= span.end) => {}
                _ = link.wait_for(|link| link.journal_full) => {}
            }
        })?;
        let backlog = Backlog::new(&backup.journal);
        let reached = backlog.replay(span.as_of, |_, _| Ok(()))?;
        Ok((reached >= span.end).then_some(span))
    }
}

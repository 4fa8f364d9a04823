//! The applier's state, and the loop that moves it on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep_until;
use twinlog_journal::Sequence;

use super::cursor::Cursor;
use super::handle::Message;
use super::hold::{HoldRequest, Host};
use super::schedule::{Pace, Rounds, Schedule};
use super::{AfterCheckpoint, Replica, Shared};
use crate::status::ApplyStatus;
use crate::{Alarm, Code, DeleteGuard, Error, RunState};

const FIRST_RETRY: Duration = Duration::from_millis(10);
pub(super) const LONGEST_RETRY: Duration = Duration::from_secs(5);
pub(super) const IDLE_EVERY: Duration = Duration::from_secs(2);

pub(super) enum State {
    /// The store may hold any part of what was applied since its last checkpoint.
    Recovering,
    Following(Box<Cursor>),
    Resyncing,
}

/// What the applier waits for before its next step. It takes messages meanwhile.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    Nothing,
    Entries { after: Sequence, until: Instant },
    Time(Instant),
    Link,
}

pub(super) struct Applier {
    pub(super) host: Box<dyn Host>,
    pub(super) state: State,
    inbox: UnboundedReceiver<Message>,
    /// The holds that cannot be granted yet.
    pub(super) waiting: Vec<HoldRequest>,
    /// Entries up to here are applied at once, whatever `apply_every` says.
    pub(super) hurried_to: Sequence,
    /// The entry after which a resync of the store begins, once that has been asked for.
    pub(super) resync_after: Option<Sequence>,
    /// A hold has moved the position, so a checkpoint is due.
    pub(super) is_disturbed: bool,
    pub(super) schedule: Schedule,
    pub(super) rounds: Rounds,
    pub(super) pace: Pace,
    /// When spill queues are next applied, even if the journal has more.
    pub(super) queues_due_at: Instant,
    /// When the saved data was last looked at.
    pub(super) reviewed_at: Instant,
    pub(super) retry: Duration,
    /// Apply has stopped, and has not yet got past that place.
    pub(super) has_failed: bool,
    /// The store was unavailable to the last copy of it all. A recovery does not show that the cause has gone.
    pub(super) is_down_for_copy: bool,
    /// Where the store was last found to have drifted.
    pub(super) drifted_at: Option<Sequence>,
    pub(super) syncing: Alarm,
    pub(super) failed: Alarm,
    pub(super) mismatched: Alarm,
    pub(super) down: Alarm,
    pub(super) shared: Arc<Shared>,
}

/// The thread ends when its group stops.
pub(crate) fn spawn(shared: Arc<Shared>, host: Box<dyn Host>, inbox: UnboundedReceiver<Message>) {
    let uplink = &shared.uplink;
    let applier = Applier {
        host,
        state: State::Recovering,
        inbox,
        waiting: Vec::new(),
        hurried_to: Sequence::NONE,
        resync_after: None,
        is_disturbed: false,
        schedule: Schedule::default(),
        rounds: Rounds::new(uplink.settings.apply_every, Instant::now()),
        pace: Pace::default(),
        queues_due_at: Instant::now(),
        reviewed_at: Instant::now(),
        retry: FIRST_RETRY,
        has_failed: false,
        is_down_for_copy: false,
        drifted_at: None,
        syncing: uplink.problems.alarm(Code::Syncing),
        failed: uplink.problems.alarm(Code::ApplyFailed),
        mismatched: uplink.problems.alarm(Code::BackupChanged),
        down: uplink.problems.alarm(Code::StoreDown),
        shared: Arc::clone(&shared),
    };
    let objects = shared.kind.objects();
    (applier.syncing).update(&format!("this backup has yet to check its {objects}"));
    Arc::clone(&uplink.node).spawn_thread(move || {
        applier.run();
        // Only now, when the replica has been dropped and has let go of the store.
        shared.publish(|status| status.run_state = RunState::Stop);
    });
}

impl Applier {
    fn run(mut self) {
        loop {
            let run_state = self.shared.cancel.run_state();
            let stepped = self.step(run_state);
            let wait = stepped.unwrap_or_else(|error| self.on_error(error));
            match run_state {
                RunState::Run => self.wait(wait),
                RunState::Pause => self.pause(),
                RunState::Stop => return,
            }
        }
    }

    fn step(&mut self, run_state: RunState) -> Result<Wait, Error> {
        match (&self.state, run_state) {
            (State::Recovering, RunState::Run) => self.recover(),
            (State::Following(_), RunState::Run) => self.follow(),
            (State::Resyncing, RunState::Run) => self.resync(),
            (State::Following(_), _) => {
                self.checkpoint(AfterCheckpoint::Rest)?;
                self.publish_progress().map(|()| Wait::Nothing)
            }
            _ => Ok(Wait::Nothing),
        }
    }

    /// Ends early at a pause or a stop, or when a message has left work to do.
    fn wait(&mut self, mut wait: Wait) {
        loop {
            while let Ok(message) = self.inbox.try_recv() {
                if self.on_message(message) {
                    wait = Wait::Nothing;
                }
            }
            wait = self.grant_holds().unwrap_or(wait);
            let Some(message) = self.next_message(wait, RunState::Run) else {
                return;
            };
            if self.on_message(message) {
                wait = Wait::Nothing;
            }
        }
    }

    fn pause(&mut self) {
        self.publish(|status| status.run_state = RunState::Pause);
        let mut due_at = Instant::now() + IDLE_EVERY;
        while self.shared.cancel.run_state() == RunState::Pause {
            self.grant_holds();
            if Instant::now() >= due_at {
                self.replica().while_paused();
                due_at = Instant::now() + IDLE_EVERY;
            }
            if let Some(message) = self.next_message(Wait::Time(due_at), RunState::Pause) {
                self.on_message(message);
            }
        }
        self.publish(|status| status.run_state = RunState::Run);
    }

    /// `None` once the wait is over, or the run state is no longer `during`.
    fn next_message(&mut self, wait: Wait, during: RunState) -> Option<Message> {
        if let Wait::Nothing = wait {
            return None;
        }
        let uplink = &self.shared.uplink;
        let over = async {
            match wait {
                Wait::Nothing => {}
                Wait::Time(until) => sleep_until(until.into()).await,
                Wait::Link => drop(
                    uplink
                        .link
                        .subscribe()
                        .wait_for(|link| link.report.is_some())
                        .await,
                ),
                Wait::Entries { after, until } => {
                    let more = uplink
                        .lookahead
                        .until_allowed(self.shared.kind, after.next());
                    drop(tokio::time::timeout_at(until.into(), more).await);
                }
            }
        };
        self.shared.runtime.block_on(async {
            tokio::select! {
                biased;
                () = self.shared.cancel.until(|state| state != during) => None,
                () = over => None,
                Some(message) = self.inbox.recv() => Some(message),
            }
        })
    }

    /// True if there is work to do at once.
    fn on_message(&mut self, message: Message) -> bool {
        match message {
            Message::Hold(request) => {
                let needs_entries = self.is_following() && request.after() > self.position();
                self.waiting.push(request);
                needs_entries
            }
            Message::Hurry(end) => {
                self.hurried_to = end;
                true
            }
            Message::Wake => true,
        }
    }

    fn recover(&mut self) -> Result<Wait, Error> {
        self.shared.uplink.look_ahead();
        let allowed = self.shared.uplink.lookahead.limit(self.shared.kind);
        let backlog = self.shared.backlog().through(allowed);
        self.replica().recover(&backlog)?;
        self.shared.states.sync()?;
        self.schedule = Schedule::default();
        let is_consistent = self.replica().is_consistent();
        if !is_consistent || self.shared.states.store_resync().is_some() {
            if !self.is_down_for_copy {
                self.down.clear();
            }
            self.begin_resync(DeleteGuard::On);
            self.publish_progress()?;
            return Ok(if is_consistent {
                Wait::Nothing
            } else {
                self.back_off()
            });
        }
        let cursor = backlog.cursor_after(self.replica().needed_after());
        self.state = State::Following(Box::new(cursor));
        if !self.has_failed {
            self.syncing.clear();
            self.publish(|status| status.blocked = None);
        }
        self.publish_progress().map(|()| Wait::Nothing)
    }

    pub(super) fn back_off(&mut self) -> Wait {
        let until = Instant::now() + self.retry;
        self.retry = LONGEST_RETRY.min(self.retry * 2);
        Wait::Time(until)
    }

    pub(super) fn replica(&mut self) -> &mut dyn Replica {
        self.host.replica()
    }

    pub(super) fn is_following(&self) -> bool {
        matches!(self.state, State::Following(_))
    }

    /// The last entry that was read.
    pub(super) fn position(&mut self) -> Sequence {
        match &self.state {
            State::Following(cursor) => cursor.position(),
            State::Recovering | State::Resyncing => self.replica().applied(),
        }
    }

    pub(super) fn checkpoint(&mut self, after: AfterCheckpoint) -> Result<(), Error> {
        let position = self.position();
        self.replica().checkpoint(position, after)?;
        self.shared.states.sync()
    }

    pub(super) fn publish(&self, change: impl FnOnce(&mut ApplyStatus)) {
        self.shared.publish(change);
    }

    /// Problems end before the position shows, so that `status` is clean when `wait` returns.
    pub(super) fn publish_progress(&mut self) -> Result<(), Error> {
        self.is_disturbed = false;
        let applied = self.replica().applied();
        let is_consistent = self.replica().is_consistent();
        if is_consistent && applied > self.shared.status(|status| status.applied) {
            self.retry = FIRST_RETRY;
            self.drifted_at = None;
            if self.is_following() {
                self.clear_failures();
                self.mismatched.mark_mended();
            }
        }
        let needed_after = self.replica().needed_after();
        let open_cycles = self.replica().open_cycles();
        let uplink = &self.shared.uplink;
        uplink.damage.note_applied(applied);
        self.shared.states.note_applied(applied);
        self.publish(|status| {
            status.applied = applied;
            status.needed_after = needed_after;
            status.is_consistent = is_consistent;
            status.has_copy = is_consistent;
            status.open_cycles = open_cycles;
            status.entries_per_second = self.pace.entries_per_second();
            status.is_adopting &= !self.is_following();
        });
        (uplink.node).note_applied(&uplink.settings.name, self.shared.kind, applied);
        uplink.release()
    }

    /// Not at each retry, but only once apply has got past the place of the failure.
    pub(super) fn clear_failures(&mut self) {
        self.publish(|status| status.blocked = None);
        self.has_failed = false;
        self.syncing.clear();
        self.failed.clear();
        self.down.clear();
    }
}

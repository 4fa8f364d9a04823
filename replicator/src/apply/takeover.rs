//! What a change of role asks of one store on a backup. All of these calls block.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use twinlog_journal::Sequence;

use super::handle::{Message, RECHECK};
use super::hold::When;
use super::{AfterCheckpoint, Hold, Shared, StoreApplier};
use crate::lookahead::Positions;
use crate::status::{ApplyStatus, Blocked};
use crate::{DEFINITIONS, Error, Flag, FlagCause, ObjectState, RunState, first_few};

/// The applier tries again within this time, so a failure that lasts longer is still there.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(6);
/// The sync states announce no change to the wait for a drain, so it also looks this often.
const DRAIN_POLL: Duration = Duration::from_millis(2);

/// How long one store's resync may keep the group's other stores at its downtime mark.
const DOWNTIME_TIMEOUT: Duration = Duration::from_secs(30);

/// Something of which a takeover would have less than the journal.
pub struct Shortfall {
    pub object: String,
    pub reason: String,
    /// The group is a state that the primary passed through all the same, as after a lost link.
    pub is_consistent: bool,
}

impl Shared {
    fn are_all_before(&self, stop: Positions) -> bool {
        let statuses = self.uplink.statuses.borrow();
        let mut stores = statuses.iter().zip(&self.uplink.states);
        stores.all(|(status, states)| status.applied <= stop.of(states.store()))
    }

    /// Whether apply stops at another store's downtime mark. While all stores stand there, the group can take
    /// over, and has no row whose file is missing. Only the time in which a resync can get on counts.
    pub(super) fn waits_at_downtime(&self, stop: Positions, began: &mut Instant) -> bool {
        if !self.uplink.is_connected() {
            *began = Instant::now();
        }
        self.are_all_before(stop) && began.elapsed() < DOWNTIME_TIMEOUT
    }
}

impl StoreApplier {
    /// Whether it has yet to find out how its store stands.
    pub fn is_starting(&self) -> bool {
        (self.0).status(|status| {
            let is_unchecked = !status.is_consistent && status.blocked.is_none();
            status.is_adopting || (is_unchecked && status.run_state == RunState::Run)
        })
    }

    /// Rolls back what has been applied of open cycles. They are read again at their commits.
    pub fn set_cycles_aside(&self) -> Result<(), Error> {
        self.retrying(|| self.hold()?.checkpoint(AfterCheckpoint::Barrier))
    }

    /// Has every spill queue applied, so that an incomplete takeover loses as little as it can.
    pub fn apply_queues(&self, check: impl Fn() -> Result<(), Error>) -> Result<(), Error> {
        let _hold = self.hold_unless(check)?;
        self.states().apply_queues();
        self.states().sync()
    }

    /// Holds apply in whatever state it is, and needs no primary. It gives up as soon as `check` fails.
    pub(crate) fn hold_unless(&self, check: impl Fn() -> Result<(), Error>) -> Result<Hold, Error> {
        self.request_hold_while(When::AnyTime, RECHECK, check)
    }

    /// Has the store's definitions compared with the primary's, and repaired if they differ.
    pub fn verify_definitions(&self) -> Result<(), Error> {
        if self.kind().facts().has_definitions && self.capture().journals_changes() {
            let flag = Flag {
                reason: "a switchover is about to begin".into(),
                cause: FlagCause::Unverified,
            };
            self.states().flag(DEFINITIONS, &flag);
        }
        self.states().sync()
    }

    /// Has the store flag whatever someone else has changed up to now. It fails if the store is no longer
    /// the one that a takeover would serve. One that awaits a copy is passed over, as incomplete anyway.
    pub fn verify_untouched(&self) -> Result<(), Error> {
        while self.kind().facts().is_watched && !self.awaits_copy() {
            match self.request_hold(When::AnyTime, RECHECK) {
                Ok(hold) => match hold.verify_untouched() {
                    // The applier recovers first, or finds that it cannot.
                    Err(Error::Busy(_)) => {}
                    verified => return verified,
                },
                Err(error) if self.is_stopping() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    pub(crate) fn awaits_copy(&self) -> bool {
        matches!(
            self.0.blocked(),
            Some(Blocked::Copying | Blocked::Guarded(_))
        )
    }

    /// Whether an object is being verified, or is on its way back after that.
    pub fn is_verifying(&self) -> bool {
        let states = self.states();
        states.awaits_verification()
            || (self.kind().facts().is_watched && states.has_flags())
            || (states.diverted().into_iter()).any(|id| states.outcome(id).is_none())
    }

    pub(crate) fn hurry_to(&self, end: Sequence) {
        self.tell(Message::Hurry(end));
    }

    /// Returns once all entries up to `end` are applied, or it can get no further without a primary.
    pub(crate) fn await_drain(
        &self,
        end: Sequence,
        check: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut failing_since = None;
        loop {
            let status = self.0.status(Clone::clone);
            let has_drained = match self.0.blocked() {
                Some(Blocked::Failed(reason)) => {
                    if failing_since.get_or_insert_with(Instant::now).elapsed() > FAILURE_TIMEOUT {
                        return Err(Error::Unavailable(reason));
                    }
                    false
                }
                Some(Blocked::Guarded(_)) => true,
                Some(Blocked::Copying) => status.needs_primary,
                None => {
                    let is_stopped =
                        status.is_before_downtime(self.kind()) && !self.0.uplink.is_connected();
                    status.is_consistent
                        && (status.applied >= end || is_stopped)
                        && !status.is_adopting
                        && !self.states().is_catching_up()
                }
            };
            if has_drained {
                return Ok(());
            }
            check().and(self.0.cancel.check())?;
            std::thread::sleep(DRAIN_POLL);
        }
    }

    /// Each object that would be incomplete once all that has been received is applied, with the reason.
    /// It reads the backlog.
    pub fn incomplete(&self) -> Result<Vec<Shortfall>, Error> {
        self.verify_untouched()?;
        self.0.uplink.look_ahead();
        let mut found = Vec::new();
        if !self.0.status(|status| status.has_copy) {
            return Ok(vec![self.of_store("their copy is not finished".into())]);
        } else if self.states().is_copying_store() {
            let names = first_few(self.states().inactive().into_iter().map(|(name, ..)| name));
            let reason = format!("their copy is not finished, and has yet to bring {names}");
            return Ok(vec![self.of_store(reason)]);
        } else if self.capture().journals_changes() {
            found.extend(self.break_in_journal()?);
        }
        for (object, state, reason) in self.states().inactive() {
            if state != ObjectState::CatchingUp {
                found.push(Shortfall {
                    object,
                    reason: format!("it is {}: {reason}", state.name()),
                    is_consistent: false,
                });
            }
        }
        let flags = self.states().flags().into_values();
        let doubts = flags.filter(|flag| flag.cause.blocks_takeover());
        let mut doubts: Vec<_> = doubts.map(|flag| flag.reason).collect();
        doubts.dedup();
        found.extend(doubts.into_iter().map(|reason| self.of_store(reason)));
        Ok(found)
    }

    /// `None` if apply can get to the end of what has been received.
    fn break_in_journal(&self) -> Result<Option<Shortfall>, Error> {
        let began = Instant::now();
        loop {
            // Read before the status, which has the mark by the time that a copy is awaited.
            let awaits_copy = self.awaits_copy();
            let status = self.0.status(Clone::clone);
            let found = self.break_as_of(&status, awaits_copy)?;
            // Apply may have got further meanwhile, and let go of the entries that were to be read.
            let has_moved = |now: &ApplyStatus| now.is_adopting || now.applied != status.applied;
            let is_in_doubt =
                found.as_ref().is_some_and(|it| !it.is_consistent) && self.0.status(has_moved);
            if !is_in_doubt || began.elapsed() > FAILURE_TIMEOUT {
                return Ok(found);
            }
            std::thread::sleep(DRAIN_POLL);
        }
    }

    fn break_as_of(
        &self,
        status: &ApplyStatus,
        awaits_copy: bool,
    ) -> Result<Option<Shortfall>, Error> {
        let downtime = if awaits_copy {
            status.downtime
        } else {
            let received = self.0.uplink.journal.extent().durable;
            let backlog = self.0.backlog();
            let end = backlog.walk(status.applied, |_, _| Ok(ControlFlow::Continue(())))?;
            if end.position() >= received {
                return Ok(None);
            }
            end.downtime()
        };
        let is_consistent = downtime.is_some_and(|stop| self.0.are_all_before(stop));
        let reason = if is_consistent {
            "what has changed since the primary's daemon was last stopped"
        } else {
            "they await a resync, and are as they were before that, however far the rest of the group has got"
        };
        Ok(Some(Shortfall {
            is_consistent,
            ..self.of_store(reason.into())
        }))
    }

    fn of_store(&self, reason: String) -> Shortfall {
        Shortfall {
            object: self.kind().facts().everything.to_owned(),
            reason,
            is_consistent: false,
        }
    }
}

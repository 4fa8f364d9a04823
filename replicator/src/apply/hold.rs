//! Lets an audit, a repair or a command have the applier stand still between two frames.
//!
//! While a [`Hold`] lasts, the applier does just what its holder asks, on its own thread. If any of that
//! fails, the applier deals with the error as with one of its own, and the holder is told to try again.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use tokio::sync::oneshot;
use twinlog_journal::{ObjectId, Sequence};

use super::cursor::Step;
use super::machine::{Applier, State, Wait};
use super::{AfterCheckpoint, Replica};
use crate::cancel::RunState;
use crate::status::Blocked;
use crate::{Error, ObjectName, Pattern};

/// How long a hold waits for an entry that the primary has already written.
const ARRIVAL: Duration = Duration::from_secs(10);

/// When a hold may begin.
#[derive(Clone, Copy)]
pub(super) enum When {
    /// The applier follows the journal, and has read this entry.
    After(Sequence),
    /// Also while it is paused, has failed, or waits for the primary.
    AnyTime,
}

pub(crate) struct HoldRequest {
    pub(super) when: When,
    pub(super) grant: oneshot::Sender<Hold>,
}

/// What a holder can ask for.
enum Action {
    Checkpoint(AfterCheckpoint),
    /// As a checkpoint before an object leaves `active`, in whatever state the applier is.
    Barrier,
    AdvanceTo(Sequence),
    Rewind,
    VerifyUntouched,
    ReadPosition(Sender<Sequence>),
    RequireFollowing,
    /// A checkpoint, unless a pause has taken one. It answers with what is applied.
    Settle(Sender<Sequence>),
    ListObjects(Option<Pattern>, Sender<Vec<(ObjectId, ObjectName)>>),
    /// Runs what the holder has sent through its [`ReplicaAccess`].
    Visit,
}

/// Apply goes on when this is dropped.
pub struct Hold {
    actions: Sender<Action>,
    outcomes: Receiver<Result<(), Error>>,
    has_ended: Cell<bool>,
}

type Visit<R> = Box<dyn FnOnce(&mut R) -> Result<(), Error> + Send>;

/// A store's own way to its replica, for what the contract has no call for. It needs a [`Hold`].
pub struct ReplicaAccess<R>(Sender<Visit<R>>);

impl<R> Clone for ReplicaAccess<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// A replica with the visits that are meant for it.
pub(crate) trait Host: Send {
    fn replica(&mut self) -> &mut dyn Replica;
    fn admit_visit(&mut self) -> Result<(), Error>;
}

impl<R: Replica> Host for (R, Receiver<Visit<R>>) {
    fn replica(&mut self) -> &mut dyn Replica {
        &mut self.0
    }

    fn admit_visit(&mut self) -> Result<(), Error> {
        let (replica, visits) = self;
        visits.try_recv().map_or(Ok(()), |visit| visit(replica))
    }
}

pub(crate) fn host<R: Replica>(replica: R) -> (Box<dyn Host>, ReplicaAccess<R>) {
    let (access, visits) = channel();
    (Box::new((replica, visits)), ReplicaAccess(access))
}

pub(super) fn interrupted() -> Error {
    Error::Busy("apply was interrupted".into())
}

impl Hold {
    fn ask(&self, action: Action) -> Result<(), Error> {
        // If the applier has ended the hold, no outcome comes either.
        let _ = self.actions.send(action);
        self.outcomes.recv().unwrap_or_else(|_| {
            self.has_ended.set(true);
            Err(interrupted())
        })
    }

    /// Makes all that has been read durable.
    pub fn checkpoint(&self, after: AfterCheckpoint) -> Result<(), Error> {
        self.ask(Action::Checkpoint(after))
    }

    /// Applies every entry up to `end`, and no later change, whatever `apply_every` says.
    pub fn advance_to(&self, end: Sequence) -> Result<(), Error> {
        self.ask(Action::AdvanceTo(end))
    }

    /// Has the applier recover, and read the journal again from what is recorded.
    pub fn rewind(self) {
        let _ = self.ask(Action::Rewind);
    }

    /// Runs `work` on the applier's thread. An error means that the replica is in doubt, and is recovered.
    pub fn visit<R, T: Send + 'static>(
        &self,
        access: &ReplicaAccess<R>,
        work: impl FnOnce(&mut R) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        // Only the present holder may leave a visit, or the applier could take it for another's.
        if self.has_ended.get() {
            return Err(interrupted());
        }
        let (reply, answer) = channel();
        let _ = (access.0).send(Box::new(move |replica| {
            work(replica).map(|done| drop(reply.send(done)))
        }));
        self.ask(Action::Visit)?;
        answer.recv().map_err(|_| interrupted())
    }

    pub(super) fn barrier(&self) -> Result<(), Error> {
        self.ask(Action::Barrier)
    }

    /// The last entry that the applier has read.
    pub(crate) fn position(&self) -> Result<Sequence, Error> {
        let (reply, answer) = channel();
        self.ask(Action::ReadPosition(reply))?;
        answer.recv().map_err(|_| interrupted())
    }

    pub(super) fn require_following(&self) -> Result<(), Error> {
        self.ask(Action::RequireFollowing)
    }

    pub(super) fn settle(&self) -> Result<Sequence, Error> {
        let (reply, answer) = channel();
        self.ask(Action::Settle(reply))?;
        answer.recv().map_err(|_| interrupted())
    }

    pub(super) fn verify_untouched(&self) -> Result<(), Error> {
        self.ask(Action::VerifyUntouched)
    }

    pub(super) fn objects(
        &self,
        pattern: Option<&Pattern>,
    ) -> Result<Vec<(ObjectId, ObjectName)>, Error> {
        let (reply, answer) = channel();
        self.ask(Action::ListObjects(pattern.cloned(), reply))?;
        answer.recv().map_err(|_| interrupted())
    }
}

impl HoldRequest {
    pub(super) fn after(&self) -> Sequence {
        match self.when {
            When::After(entry) => entry,
            When::AnyTime => Sequence::NONE,
        }
    }
}

impl Applier {
    /// Serves each hold that is due, one after the other. `None` if that leaves nothing to do.
    pub(super) fn grant_holds(&mut self) -> Option<Wait> {
        let mut wait = None;
        for request in std::mem::take(&mut self.waiting) {
            let is_due = match request.when {
                When::After(entry) => {
                    self.is_following()
                        && self.position() >= entry
                        && self.shared.require_flowing().is_ok()
                }
                When::AnyTime => true,
            };
            if !is_due {
                self.waiting
                    .extend(Some(request).filter(|it| !it.grant.is_closed()));
            } else if let Err(error) = self.serve(request) {
                wait = Some(self.on_error(error));
            } else if self.is_disturbed || self.shared.states.is_catching_up() {
                wait.get_or_insert(Wait::Nothing);
            }
        }
        wait
    }

    /// An error is the applier's to deal with, and ends the hold.
    fn serve(&mut self, request: HoldRequest) -> Result<(), Error> {
        let (actions, asked) = channel();
        let (reply, outcomes) = channel();
        // If the caller has given up, that drops the hold.
        drop(request.grant.send(Hold {
            actions,
            outcomes,
            has_ended: Cell::default(),
        }));
        for action in asked {
            let _ = reply.send(self.act(action)?);
        }
        Ok(())
    }

    /// The inner error is the holder's alone.
    fn act(&mut self, action: Action) -> Result<Result<(), Error>, Error> {
        let is_running = self.shared.cancel.check().is_ok();
        match action {
            Action::Checkpoint(after) => {
                self.is_disturbed = true;
                self.checkpoint(after)?;
            }
            Action::Barrier => {
                self.is_disturbed = true;
                if self.is_following() && is_running {
                    self.checkpoint(AfterCheckpoint::Barrier)?;
                } else if self.is_following() {
                    // Nothing may be applied during a pause, so what is half done is dropped instead.
                    self.state = State::Recovering;
                }
            }
            Action::AdvanceTo(end) => return self.advance_to(end),
            Action::Rewind => {
                self.is_disturbed = true;
                self.state = State::Recovering;
            }
            Action::VerifyUntouched => {
                self.is_disturbed = true;
                if is_running && self.shared.status(|status| status.blocked.is_none()) {
                    if !self.is_following() {
                        return Ok(Err(interrupted()));
                    }
                    self.checkpoint(AfterCheckpoint::MoreChanges)?;
                }
                let verified = self.replica().verify_untouched();
                return Ok(verified.map_err(|error| Error::Refused(error.to_string())));
            }
            Action::ListObjects(pattern, reply) => {
                drop(reply.send(self.replica().objects(pattern.as_ref())));
            }
            Action::ReadPosition(reply) => drop(reply.send(self.position())),
            Action::RequireFollowing if self.is_following() => {}
            Action::RequireFollowing => {
                let reason = match self.shared.blocked() {
                    Some(Blocked::Failed(reason)) => reason,
                    _ if is_running => "apply is recovering".into(),
                    _ => "apply has been paused since the daemon started; run `twinlog resume`"
                        .into(),
                };
                return Ok(Err(Error::Busy(reason)));
            }
            Action::Settle(reply) => {
                if self.shared.status(|status| status.run_state) == RunState::Run {
                    self.is_disturbed = true;
                    self.checkpoint(AfterCheckpoint::MoreChanges)?;
                }
                let _ = reply.send(self.replica().applied());
            }
            Action::Visit => self.host.admit_visit()?,
        }
        Ok(Ok(()))
    }

    fn advance_to(&mut self, end: Sequence) -> Result<Result<(), Error>, Error> {
        let busy = |reason: &str| Ok(Err(Error::Busy(reason.into())));
        while self.position() < end {
            if let Err(cancelled) = self.shared.cancel.check() {
                return Ok(Err(cancelled));
            }
            self.is_disturbed = true;
            match self.apply_frame(end)? {
                // Nothing is wrong with the replica, but the hold must end before the recovery.
                _ if !self.is_following() => return Err(Error::Cancelled),
                Step::Passed { .. } | Step::Held => {}
                Step::Broken => return busy("the whole store is about to be copied"),
                Step::Waiting => return busy("another store of the group is being resynced"),
                Step::CaughtUp => {
                    let next = self.position().next();
                    let more = self
                        .shared
                        .uplink
                        .lookahead
                        .until_allowed(self.shared.kind, next);
                    let arrived = async { tokio::time::timeout(ARRIVAL, more).await.is_ok() };
                    if !self.shared.runtime.block_on(arrived) {
                        return busy("the journal is not arriving");
                    }
                }
            }
        }
        Ok(Ok(()))
    }
}

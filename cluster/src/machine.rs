//! The loop that runs a state machine.

use twinlog_problems::Failure;

use crate::candidate::Candidate;
use crate::consent::GiveConsent;
use crate::demote::Demote;
use crate::failover::Failover;
use crate::rejoin::Rejoin;
use crate::switchover::Switchover;
use crate::{Answer, Effect, Request, View};

/// A node, as the machines see it. The daemon is one, and so is the model in the scenarios.
pub trait Runtime {
    fn view(&self) -> View;

    /// It blocks. It is never given an effect that this crate performs itself.
    fn perform(&mut self, effect: &Effect) -> Result<Answer, Failure>;
}

pub(crate) enum Event {
    /// The last effects have all been performed, in order. This is the last answer that says anything.
    /// A machine also begins with this.
    Done(Answer),
    /// The effects after this one were not performed.
    Failed(Box<Effect>, Failure),
}

/// An error ends the machine.
pub(crate) type Effects = Result<Vec<Effect>, Failure>;

pub(crate) trait Machine {
    fn handle(&mut self, view: &View, event: Event) -> Effects;
}

impl Event {
    /// For an event that the machine's state has no rule for.
    pub(crate) fn give_up(self) -> Effects {
        Err(match self {
            Self::Failed(_, failure) => failure,
            Self::Done(_) => Failure::failed(
                "a node has answered out of turn; run the same release on all nodes",
            ),
        })
    }
}

/// Once begun, it goes on whether or not whoever asked is still there.
pub fn answer(runtime: &mut impl Runtime, request: Request) -> Result<Answer, Failure> {
    match request {
        Request::Switchover { to, epoch, dry_run } => {
            run(runtime, Switchover::new(to, epoch, dry_run))
        }
        Request::Demote { dry_run } => run(runtime, Demote::new(dry_run)),
        Request::Failover {
            force,
            accept_incomplete,
            dry_run,
        } => run(runtime, Failover::new(force, accept_incomplete, dry_run)),
        Request::Rejoin { dry_run } => run(runtime, Rejoin::new(dry_run)),
        Request::Consent { candidate, dry_run } => {
            run(runtime, GiveConsent::new(candidate, dry_run))
        }
        Request::Prepare { epoch, dry_run } => run(runtime, Candidate::Prepare { epoch, dry_run }),
        Request::CatchUp { ends, is_fenced } => {
            run(runtime, Candidate::CatchUp { ends, is_fenced })
        }
        Request::Offer { ends, next } => run(runtime, Candidate::Offered { ends, next }),
        Request::Finish(report) => run(runtime, Candidate::Finish(report)),
    }
}

/// Stops at the first that fails.
pub fn perform_all(runtime: &mut impl Runtime, effects: Vec<Effect>) -> Result<(), Failure> {
    effects
        .iter()
        .try_for_each(|effect| perform(runtime, effect).map(drop))
}

fn run(runtime: &mut impl Runtime, mut machine: impl Machine) -> Result<Answer, Failure> {
    let mut event = Event::Done(Answer::Done);
    loop {
        let effects = machine.handle(&runtime.view(), event)?;
        event = Event::Done(Answer::Done);
        for effect in effects {
            if let Effect::Finish(result) = effect {
                return result;
            }
            match perform(runtime, &effect) {
                Ok(Answer::Done) => {}
                Ok(answer) => event = Event::Done(answer),
                Err(failure) => {
                    event = Event::Failed(Box::new(effect), failure);
                    break;
                }
            }
        }
    }
}

fn perform(runtime: &mut impl Runtime, effect: &Effect) -> Result<Answer, Failure> {
    match effect {
        Effect::Attempt(effect) => Ok(perform(runtime, effect).unwrap_or(Answer::Done)),
        Effect::Call(routine) => run(runtime, routine.clone()),
        effect => runtime.perform(effect),
    }
}

//! The first half of a switchover, for a cluster manager that chooses the candidate later.

use twinlog_problems::{Failure, StoreCondition};

use crate::machine::{Effects, Event, Machine};
use crate::plan::Plan;
use crate::switchover::stop_and_fence;
use crate::{Answer, Effect, FenceReason, Phase, PrimaryEffect, Routine, View};

const DEMOTED: Phase = Phase::Primary(Some(FenceReason::Demoted));

pub(crate) struct Demote {
    plan: Plan,
    state: State,
}

enum State {
    Start,
    Locking,
    Fencing,
    /// To find out what the failure to fence means.
    Inspecting(Failure),
    Ending,
}

impl Machine for Demote {
    fn handle(&mut self, view: &View, event: Event) -> Effects {
        let name = view.name();
        let epoch = &view.role.epoch;
        let phase = &view.role.phase;
        let (state, effects) = match (std::mem::replace(&mut self.state, State::Ending), event) {
            (State::Start, _) => (State::Locking, vec![Effect::Lock]),
            (State::Locking, Event::Done(_)) => {
                if *phase == DEMOTED
                    || !matches!(phase, Phase::Primary(_) | Phase::Promoting { .. })
                {
                    let summary = format!("{name} takes no writes");
                    return Ok(self
                        .plan
                        .outcome(&epoch.primary, epoch, summary)
                        .after(Vec::new()));
                }
                if view.running.is_none() {
                    return Err(view.role.runs_nothing());
                }
                (State::Fencing, stop_and_fence(&mut self.plan, view, ""))
            }
            (State::Fencing, Event::Failed(_, failure)) => (
                State::Inspecting(failure),
                vec![Effect::Primary(PrimaryEffect::InspectStores)],
            ),
            (State::Inspecting(failure), Event::Done(Answer::Stores(StoreCondition::Working))) => {
                (State::Ending, vec![Effect::Call(Routine::Undo(failure))])
            }
            // A store that is down is fenced when it comes back.
            (State::Fencing | State::Inspecting(_), Event::Done(_)) => {
                (State::Ending, self.demote(view))
            }
            (_, event) => return event.give_up(),
        };
        self.state = state;
        Ok(effects)
    }
}

impl Demote {
    pub(crate) fn new(dry_run: bool) -> Self {
        Self {
            plan: Plan::new(dry_run),
            state: State::Start,
        }
    }

    fn demote(&mut self, view: &View) -> Vec<Effect> {
        let name = view.name();
        let role = view.role.clone().in_phase(DEMOTED);
        let effects = [
            // The fence must stay even if the disk refuses the record.
            Effect::Assume(role.clone()),
            Effect::Record(role),
            Effect::Reconcile.attempt(),
            Effect::Primary(PrimaryEffect::AwaitBackups),
        ];
        let effects = self.plan.step(
            "letting the backups receive the last changes".into(),
            effects,
        );
        let summary = if self.plan.dry_run {
            format!("{name} takes no more writes, and no other node does until `twinlog failover`")
        } else {
            format!("{name} is demoted, and takes no writes")
        };
        self.plan
            .outcome(name, &view.role.epoch, summary)
            .after(effects)
    }
}

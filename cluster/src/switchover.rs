//! The primary's part in a switchover, which it leads.
//!
//! Until it has recorded the next epoch, a failure or a crash leaves it the primary. From then on it is a
//! backup, and the candidate, which has every entry by then, takes over as soon as it hears of that.

use twinlog_journal::{Epoch, EpochNumber, Timestamp};
use twinlog_problems::{Exit, Failure};

use crate::machine::{Effects, Event, Machine};
use crate::plan::Plan;
use crate::{
    Answer, Effect, FenceReason, HookKind, Intent, Phase, PrimaryEffect, Request, Routine, View,
};

pub(crate) struct Switchover {
    to: Option<String>,
    /// The one that the command was given in.
    epoch: EpochNumber,
    plan: Plan,
    began: Timestamp,
    state: State,
}

/// Each is named for what the last effects are doing. The epoch is the one that the candidate is to get.
enum State {
    Start,
    Refreshing,
    Checking(Epoch),
    /// The application runs meanwhile, so most of a backlog is gone before it is stopped.
    Preparing(Epoch),
    /// Production is fenced, and the candidate takes the last entries.
    HandingOver(Epoch),
    /// It records the point of no return, and then becomes a backup.
    Demoting(Epoch),
    /// It has the demotion's own result.
    AwaitingCandidate(Epoch, Result<(), Failure>),
    Ending,
}

impl Machine for Switchover {
    fn handle(&mut self, view: &View, event: Event) -> Effects {
        let name = view.name();
        let undo = |failure| vec![Effect::Call(Routine::Undo(failure))];
        let (state, effects) = match (std::mem::replace(&mut self.state, State::Ending), event) {
            (State::Start, _) => (
                State::Refreshing,
                vec![Effect::Lock, Effect::Call(Routine::Refresh)],
            ),
            (State::Refreshing, Event::Done(_)) if self.is_done_already(view) => {
                (State::Ending, self.finish_earlier(view))
            }
            (State::Refreshing, Event::Done(_)) => {
                let next = view.role.epoch.next(self.choose_candidate(view)?, view.now);
                self.began = view.now;
                (
                    State::Checking(next),
                    vec![Effect::Primary(PrimaryEffect::CheckStores)],
                )
            }
            (State::Checking(next), Event::Done(Answer::LeftBehind(objects))) => {
                let effects = self.prepare(view, &next.primary, &objects);
                (State::Preparing(next), effects)
            }
            (State::Checking(_) | State::Preparing(_), Event::Failed(_, failure)) => {
                return Err(failure.because(&format!("{name} stays the primary")));
            }
            (State::Preparing(next), Event::Done(_)) => {
                let effects = self.hand_over(view, &next);
                (State::HandingOver(next), effects)
            }
            (State::HandingOver(_), Event::Failed(_, failure)) => (State::Ending, undo(failure)),
            (State::HandingOver(next), Event::Done(_)) => {
                let effects = self.demote(view, &next);
                (State::Demoting(next), effects)
            }
            (State::Demoting(next), event) => match event {
                Event::Failed(effect, failure) if matches!(*effect, Effect::Record(_)) => {
                    (State::Ending, undo(failure))
                }
                Event::Failed(_, failure) => (
                    State::AwaitingCandidate(next, Err(failure)),
                    vec![Effect::AwaitAnswer],
                ),
                Event::Done(_) => (
                    State::AwaitingCandidate(next, Ok(())),
                    vec![Effect::AwaitAnswer],
                ),
            },
            (State::AwaitingCandidate(next, demoted), event) => {
                (State::Ending, self.conclude(view, &next, demoted, event))
            }
            (_, event) => return event.give_up(),
        };
        self.state = state;
        Ok(effects)
    }
}

impl Switchover {
    pub(crate) fn new(to: Option<String>, epoch: EpochNumber, dry_run: bool) -> Self {
        Self {
            to,
            epoch,
            plan: Plan::new(dry_run),
            began: Timestamp::default(),
            state: State::Start,
        }
    }

    /// A command that is given twice must not switch back.
    fn is_done_already(&self, View { role, .. }: &View) -> bool {
        let is_unfinished = role
            .starts_after
            .as_ref()
            .is_some_and(|old| *old != role.node)
            || matches!(role.phase, Phase::Promoting { .. });
        match &self.to {
            Some(to) => *to == role.epoch.primary,
            None => role.epoch.number != self.epoch || is_unfinished,
        }
    }

    /// The goal holds, but the primary may still owe its last steps.
    fn finish_earlier(&mut self, view: &View) -> Vec<Effect> {
        let role = &view.role;
        let primary = &role.epoch.primary;
        let mut summary = format!("{primary} is the primary, in epoch {}", role.epoch.number.0);
        let mut effects = vec![Effect::Unlock];
        if role.starts_after.is_some() && *primary == role.node {
            effects.extend(
                self.plan
                    .step(format!("finishing the switch to {primary}"), []),
            );
            if self.plan.dry_run {
                summary = format!("the start hook is run on {primary}");
            }
        }
        let finish = Request::Finish(role.report(view.is_blank, Intent::None));
        effects.extend(self.plan.unless_dry([Effect::Ask(primary.clone(), finish)]));
        let old_primary = role.starts_after.as_ref().unwrap_or(primary);
        self.plan
            .outcome(old_primary, &role.epoch, summary)
            .after(effects)
    }

    fn choose_candidate<'a>(&'a self, view: &'a View) -> Result<&'a str, Failure> {
        let refusal = match (&view.role.phase, &self.to, &view.partners[..]) {
            (Phase::Primary(Some(FenceReason::Unconfirmed)), ..) => format!(
                "{} is fenced, because a backup that does not answer may have taken over; run \
                 `twinlog status` there",
                view.name()
            ),
            (Phase::Primary(_), _, []) => "there is no backup".into(),
            (Phase::Primary(_), None, [node]) | (Phase::Primary(_), Some(node), _)
                if view.partners.contains(node) =>
            {
                return view.require_all_groups(node).map(|()| node.as_str());
            }
            (Phase::Primary(_), _, backups) => {
                return Err(Failure::usage(format!(
                    "give --to with one of: {}",
                    backups.join(", ")
                )));
            }
            _ => format!(
                "it is not the primary, which is {}; run `twinlog status`, and then this again",
                view.role.epoch.primary
            ),
        };
        Err(Failure::refused(refusal))
    }

    fn prepare(&mut self, view: &View, candidate: &str, left_behind: &[String]) -> Vec<Effect> {
        let plan = &mut self.plan;
        let mut effects = Vec::new();
        for object in left_behind {
            effects.extend(plan.step(
                format!("leaving {object} behind; make it anew on {candidate}"),
                [],
            ));
        }
        let prepare = |dry_run| {
            let epoch = view.role.epoch.clone();
            Effect::Ask(candidate.into(), Request::Prepare { epoch, dry_run })
        };
        effects.extend(plan.step(
            format!("checking that {candidate} is ready, and letting it catch up"),
            [],
        ));
        effects.push(prepare(true));
        effects.extend(plan.unless_dry([
            Effect::Primary(PrimaryEffect::CatchUp(candidate.into())),
            prepare(false),
        ]));
        effects.push(Effect::Primary(PrimaryEffect::RequireProtected));
        effects
    }

    fn hand_over(&mut self, view: &View, next: &Epoch) -> Vec<Effect> {
        let candidate = &next.primary;
        let mut effects = stop_and_fence(&mut self.plan, view, candidate);
        let last_changes = [
            PrimaryEffect::CatchUp(candidate.clone()),
            PrimaryEffect::RequireProtected,
            PrimaryEffect::Offer(next.clone()),
        ];
        let step = format!("letting {candidate} apply the last changes");
        effects.extend(self.plan.step(step, last_changes.map(Effect::Primary)));
        effects
    }

    fn demote(&mut self, view: &View, next: &Epoch) -> Vec<Effect> {
        let name = view.name();
        let candidate = &next.primary;
        let role = view.role.clone().handing_over(next.clone());
        let finish = Request::Finish(role.report(false, Intent::None));
        let step = format!(
            "making {candidate} the primary, in epoch {}, and {name} its backup",
            next.number.0
        );
        // Production waits only for the candidate, so both convert at once.
        let effects = [
            Effect::Record(role),
            Effect::AskInBackground(candidate.clone(), finish),
            Effect::Reconcile,
        ];
        let effects = self.plan.step(step, effects);
        if !self.plan.dry_run {
            return effects;
        }
        let summary = format!(
            "a switchover from {name} to {candidate} ends the application's connections, and loses nothing"
        );
        self.plan.outcome(name, next, summary).after(effects)
    }

    /// `answer` is the candidate's.
    fn conclude(
        &self,
        view: &View,
        next: &Epoch,
        demoted: Result<(), Failure>,
        answer: Event,
    ) -> Vec<Effect> {
        let name = view.name();
        let candidate = &next.primary;
        // The other backups would find out by themselves, only later.
        let tell_others = Effect::Poll;
        let failure = match (answer, demoted) {
            (Event::Failed(_, failure), _) if failure.exit == Exit::Unreachable => {
                failure.because(&format!(
                    "{name} has handed over, and {candidate} takes writes as soon as its daemon is \
                 back; if it stays away, run `twinlog failover` here"
                ))
            }
            (Event::Failed(_, failure), _) => {
                failure.because(&format!("{name} has handed over to {candidate}"))
            }
            (Event::Done(_), Err(failure)) => failure.because(&format!(
                "{candidate} is the primary, but {name} is not yet its backup"
            )),
            (Event::Done(_), Ok(())) => {
                let summary = format!(
                    "{candidate} is the primary, in epoch {}, after a switchover from {name} to \
                     {candidate} of {:.1} s",
                    next.number.0,
                    view.now.since(self.began).as_secs_f64()
                );
                return self
                    .plan
                    .outcome(name, next, summary)
                    .after(vec![tell_others]);
            }
        };
        vec![tell_others, Effect::Finish(Err(failure))]
    }
}

/// The steps that end the application's writes on the primary.
pub(crate) fn stop_and_fence(plan: &mut Plan, view: &View, candidate: &str) -> Vec<Effect> {
    let name = view.name();
    let fence = [Effect::Primary(PrimaryEffect::Fence)];
    if !view.role.takes_writes() {
        return plan.unless_dry(fence);
    }
    let mut effects = plan.unless_dry([Effect::StopUnits]);
    if view.hooks.contains(&HookKind::Stop) {
        let stop = Routine::StopApplication {
            role: view.role.clone().into(),
            candidate: candidate.into(),
        };
        effects.extend(plan.step(
            format!("running the stop hook on {name}"),
            [Effect::Call(stop)],
        ));
    }
    effects.extend(plan.step(
        format!("fencing {name}, and ending the application's connections"),
        fence,
    ));
    effects
}

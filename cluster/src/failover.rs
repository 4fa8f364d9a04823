//! A takeover without the primary, on the node that is to take its place.
//!
//! It goes ahead only once the old primary is known to take no writes: by its own consent, by the fence hook,
//! or by the operator's `--force`. The point of no return is this node's record of the next epoch.

use twinlog_journal::Epoch;
use twinlog_problems::{Exit, Failure, rounded_up};

use crate::machine::{Effects, Event, Machine};
use crate::plan::Plan;
use crate::{
    Answer, BackupEffect, Consent, Effect, Ends, FenceReason, HookKind, Incomplete, Intent, Links,
    Outcome, Phase, Report, Request, Routine, View,
};

pub(crate) struct Failover {
    force: bool,
    accept_incomplete: bool,
    plan: Plan,
    /// Of the nodes that have answered.
    reports: Vec<Report>,
    /// The old primary answers, and would fence itself.
    has_consent: bool,
    incomplete: Vec<Incomplete>,
    state: State,
}

/// Each is named for what the last effects are doing.
enum State {
    Start,
    /// These three find out whether the primary was demoted, and can hand over with no loss.
    Probing,
    AskingWhetherDemoted,
    AskingForHandover(Epoch),
    Refreshing,
    /// It changes nothing on the old primary yet.
    AskingForConsent,
    Inspecting,
    FencingPrimary,
    /// It runs the fence hook, and applies all that any backup has.
    Draining,
    CheckingFitness,
    TakingOver,
    /// These two are on a node that is the primary already, or is on its way to that.
    Promoting,
    Confirming(FenceReason),
    Ending,
}

type Step = Result<(State, Vec<Effect>), Failure>;

const RECONNECT: Effect = Effect::Backup(BackupEffect::SetCutOff(false));

impl Machine for Failover {
    fn handle(&mut self, view: &View, event: Event) -> Effects {
        let old = &view.role.epoch.primary;
        let (state, effects) = match (std::mem::replace(&mut self.state, State::Ending), event) {
            (State::Start, _) if view.runs_as_backup() && view.links() == Links::All => {
                (State::Probing, vec![Effect::Poll])
            }
            (State::Probing, Event::Done(Answer::Reports(reports)))
                if has_answered(&reports, old) =>
            {
                (State::AskingWhetherDemoted, vec![ask_consent(view, true)])
            }
            (State::AskingWhetherDemoted, Event::Done(Answer::Consent(consent)))
                if consent.can_hand_over =>
            {
                let request = Request::Switchover {
                    to: Some(view.name().into()),
                    epoch: view.role.epoch.number,
                    dry_run: self.plan.dry_run,
                };
                (
                    State::AskingForHandover(view.role.epoch.clone()),
                    vec![Effect::Ask(old.clone(), request)],
                )
            }
            (State::AskingForHandover(_), Event::Done(outcome)) => {
                (State::Ending, vec![Effect::Finish(Ok(outcome))])
            }
            // The switchover was refused or undone. A failover needs less of the primary, so it is tried next.
            (State::AskingForHandover(epoch), Event::Failed(_, failure))
                if epoch == view.role.epoch =>
            {
                (
                    State::Refreshing,
                    [vec![Effect::Warn(failure.message)], refresh()].concat(),
                )
            }
            (State::Start | State::Probing | State::AskingWhetherDemoted, _) => {
                (State::Refreshing, refresh())
            }

            (State::Refreshing, Event::Done(Answer::Reports(reports))) => {
                self.begin(view, reports)?
            }
            (State::AskingForConsent, Event::Done(Answer::Consent(consent))) => {
                self.inspect(view, Some(&consent))?
            }
            (State::AskingForConsent, Event::Failed(_, failure))
                if failure.exit == Exit::Unreachable =>
            {
                self.inspect(view, None)?
            }
            (State::Inspecting, Event::Done(Answer::Incomplete(found))) => {
                self.fence_primary(view, found)?
            }
            (State::FencingPrimary, Event::Done(Answer::Consent(consent))) => {
                self.require_fence(view, Some(&consent))?;
                self.drain(view, consent.ends)
            }
            // In a dry run it has not been asked.
            (State::FencingPrimary, Event::Done(Answer::Done)) => self.drain(view, Ends::new()),
            (State::Draining, Event::Failed(effect, failure))
                if matches!(*effect, Effect::RunHook(_)) =>
            {
                return Err(failure.because(&format!("{} has not taken over", view.name())));
            }
            (State::Draining, Event::Done(answer)) => {
                if let Answer::Incomplete(found) = answer {
                    self.incomplete = found;
                }
                match self.require_accepted(view) {
                    Ok(()) if view.running.is_none() => self.take_over(view, None),
                    Ok(()) => (State::CheckingFitness, vec![Effect::RequireFit]),
                    Err(failure) => (State::Ending, vec![RECONNECT, Effect::Finish(Err(failure))]),
                }
            }
            // The application is served even from a store that cannot be captured.
            (State::CheckingFitness, Event::Failed(_, unfit)) => self.take_over(view, Some(unfit)),
            (State::CheckingFitness, Event::Done(_)) => self.take_over(view, None),
            // It is still a backup.
            (State::Draining | State::TakingOver, Event::Failed(_, failure))
                if view.role.is_backup() =>
            {
                (State::Ending, vec![RECONNECT, Effect::Finish(Err(failure))])
            }

            (State::Promoting, Event::Done(_)) => self.resume(view),
            (State::Confirming(reason), Event::Done(Answer::Reports(reports))) => {
                self.lift_fence(view, reason, &reports)?
            }
            (_, event) => return event.give_up(),
        };
        self.state = state;
        Ok(effects)
    }
}

impl Failover {
    pub(crate) fn new(force: bool, accept_incomplete: bool, dry_run: bool) -> Self {
        Self {
            force,
            accept_incomplete,
            plan: Plan::new(dry_run),
            reports: Vec::new(),
            has_consent: false,
            incomplete: Vec::new(),
            state: State::Start,
        }
    }

    fn begin(&mut self, view: &View, reports: Vec<Report>) -> Step {
        if let Some(rival) = reports.iter().find(|it| it.intent == Intent::TakingOver) {
            return Err(Failure::refused(format!("{} is taking over", rival.node)));
        }
        if matches!(view.role.phase, Phase::Primary(_) | Phase::Promoting { .. }) {
            return Ok(self.resume(view));
        }
        view.require_all_groups(view.name())?;
        let old = &view.role.epoch.primary;
        let is_reachable = has_answered(&reports, old) || view.links() > Links::None;
        self.reports = reports;
        if old != view.name() && is_reachable {
            return Ok((State::AskingForConsent, vec![ask_consent(view, true)]));
        }
        self.inspect(view, None)
    }

    /// All that can refuse the failover comes before anything is fenced.
    fn inspect(&mut self, view: &View, consent: Option<&Consent>) -> Step {
        self.require_fence(view, consent)?;
        self.has_consent = consent.is_some();
        if view.running.is_some() {
            let effects = [BackupEffect::RequireCopies, BackupEffect::FindIncomplete];
            return Ok((State::Inspecting, effects.map(Effect::Backup).into()));
        }
        if !matches!(view.role.phase, Phase::Deposed | Phase::Stateless) {
            let name = view.name();
            return Err(Failure::refused(format!(
                "{name} is not a backup just now; run `twinlog status`"
            )));
        }
        let reason = "this node was not a backup, so it lacks whatever only the others have";
        let groups = view.groups.iter();
        self.fence_primary(
            view,
            groups
                .map(|group| Incomplete::of_group(group, reason.into()))
                .collect(),
        )
    }

    fn fence_primary(&mut self, view: &View, incomplete: Vec<Incomplete>) -> Step {
        self.incomplete = incomplete;
        self.require_accepted(view)?;
        let mut effects = Vec::new();
        if self.has_consent {
            let step = format!("having {} fence itself", view.role.epoch.primary);
            effects = self.plan.step(step, [ask_consent(view, false)]);
        }
        Ok((State::FencingPrimary, effects))
    }

    /// `ends` are the last entries of a primary that has fenced itself.
    fn drain(&mut self, view: &View, ends: Ends) -> (State, Vec<Effect>) {
        let old = &view.role.epoch.primary;
        // From here on, a primary that comes back hears of this, and stays fenced.
        let mut effects = self.plan.unless_dry([
            Effect::Declare(Intent::TakingOver),
            Effect::Backup(BackupEffect::ClearWay),
            Effect::Backup(BackupEffect::AwaitEntries(ends)),
        ]);
        if has_fence_hook(view) {
            let hook = Effect::hook(HookKind::Fence, old, view.name());
            effects.extend(
                self.plan
                    .step(format!("running the fence hook against {old}"), [hook]),
            );
        }
        if view.running.is_some() {
            let others = self
                .reports
                .iter()
                .filter(|it| it.node != *old && !it.is_blank);
            let apply_all = BackupEffect::ApplyAll {
                others: others.map(|report| report.node.clone()).collect(),
                accept_incomplete: self.accept_incomplete,
            };
            let drain = [BackupEffect::SetCutOff(true), apply_all].map(Effect::Backup);
            effects.extend(
                self.plan
                    .step("applying all that any backup has received".into(), drain),
            );
        }
        (State::Draining, effects)
    }

    fn take_over(&mut self, view: &View, unfit: Option<Failure>) -> (State, Vec<Effect>) {
        let name = view.name();
        let old = &view.role.epoch.primary;
        let next = view.role.epoch.next(name, view.now);
        let number = next.number.0;
        let mut lacking = String::new();
        if !self.incomplete.is_empty() {
            lacking = format!(". It is without: {}", Incomplete::list(&self.incomplete));
        }
        if let Some(Failure { message, .. }) = unfit {
            lacking += &format!(". Its tables are not replicated until this is mended: {message}");
        }
        let role = view
            .role
            .clone()
            .taking_over(next.clone(), self.incomplete.is_empty());
        let record = [Effect::Record(role), Effect::Declare(Intent::None)];
        let step =
            format!("undoing open transactions, and making {name} the primary, in epoch {number}");
        let effects = self
            .plan
            .step(step, record.into_iter().chain(take_writes()));
        let loss_seconds = view.running.as_ref().and_then(|it| it.loss_seconds);
        let loss = match loss_seconds {
            Some(seconds) => format!("at most the last {} of changes", rounded_up(seconds)),
            None => "an unknown amount of changes".into(),
        };
        let summary = if self.plan.dry_run {
            format!(
                "{name} takes over from {old}, and loses {loss}, which stay behind there{lacking}"
            )
        } else {
            format!(
                "{name} is the primary, in epoch {number}, after a failover from {old} that has lost {loss}{lacking}"
            )
        };
        let not_whole = self.incomplete.iter().filter(|it| !it.is_consistent);
        let outcome = Outcome {
            incomplete: not_whole.cloned().collect(),
            loss_seconds,
            ..self.plan.outcome(old, &next, summary)
        };
        (State::TakingOver, outcome.after(effects))
    }

    /// On a node that is the primary already, it finishes what is left.
    fn resume(&mut self, view: &View) -> (State, Vec<Effect>) {
        match view.role.phase {
            // That may leave it fenced.
            Phase::Promoting { .. } if !self.plan.dry_run => {
                (State::Promoting, vec![Effect::Reconcile])
            }
            Phase::Primary(Some(reason)) => (State::Confirming(reason), vec![Effect::Poll]),
            _ => self.serve(view, &view.role.epoch, Vec::new()),
        }
    }

    fn lift_fence(&mut self, view: &View, reason: FenceReason, reports: &[Report]) -> Step {
        let name = view.name();
        let unconfirmed = view
            .role
            .clone()
            .in_phase(Phase::Primary(Some(FenceReason::Unconfirmed)));
        let is_confirmed = unconfirmed
            .after_reports(reports, false, &view.partners)
            .takes_writes();
        let epoch = match reason {
            _ if !is_confirmed && !self.force => {
                return Err(Failure::refused(format!(
                    "a backup does not answer, and may have taken over from {name}. Make sure that \
                     it has not, and then add --force"
                )));
            }
            FenceReason::Unconfirmed if !is_confirmed => view.role.epoch.overruling(view.now),
            FenceReason::Unconfirmed | FenceReason::Demoted => view.role.epoch.clone(),
        };
        let record = Effect::Record(view.role.clone().taking_over(epoch.clone(), true));
        let effects = self
            .plan
            .step(format!("lifting the fence on {name}"), [record]);
        if self.plan.dry_run {
            let outcome = self
                .plan
                .outcome(name, &epoch, format!("{name} takes writes again"));
            return Ok((State::Ending, outcome.after(effects)));
        }
        Ok(self.serve(view, &epoch, effects))
    }

    fn serve(&self, view: &View, epoch: &Epoch, mut effects: Vec<Effect>) -> (State, Vec<Effect>) {
        effects.extend(self.plan.unless_dry(take_writes()));
        let summary = format!(
            "{} is the primary, in epoch {}",
            view.name(),
            epoch.number.0
        );
        (
            State::Ending,
            self.plan
                .outcome(view.name(), epoch, summary)
                .after(effects),
        )
    }

    /// The guard against split brain.
    fn require_fence(&self, view: &View, consent: Option<&Consent>) -> Result<(), Failure> {
        let reason = match consent {
            _ if has_fence_hook(view) || self.force => return Ok(()),
            Some(consent) if consent.can_fence => return Ok(()),
            Some(_) => {
                "cannot fence one of its stores, which the application may still be writing to"
            }
            None => "does not answer, which it would not do behind a cut link either",
        };
        Err(Failure::refused(format!(
            "{} {reason}, and no `fence` hook can stop it. Make sure that it takes no more writes, \
             and then add --force",
            view.role.epoch.primary
        )))
    }

    fn require_accepted(&self, view: &View) -> Result<(), Failure> {
        if self.incomplete.iter().all(|it| it.is_consistent) || self.accept_incomplete {
            return Ok(());
        }
        Err(Failure::refused(format!(
            "{} has not taken over, because its copy is not whole: {}. To take over all the same, \
             add --accept-incomplete",
            view.name(),
            Incomplete::list(&self.incomplete)
        )))
    }
}

fn refresh() -> Vec<Effect> {
    vec![
        Effect::Lock,
        Effect::Declare(Intent::Considering),
        Effect::Call(Routine::Refresh),
    ]
}

fn take_writes() -> [Effect; 3] {
    // The other backups would find out by themselves, only later.
    [
        Effect::Reconcile,
        Effect::PollSoon,
        Effect::Call(Routine::StartApplication),
    ]
}

fn ask_consent(view: &View, dry_run: bool) -> Effect {
    let candidate = view.name().into();
    Effect::Ask(
        view.role.epoch.primary.clone(),
        Request::Consent { candidate, dry_run },
    )
}

fn has_answered(reports: &[Report], node: &str) -> bool {
    reports.iter().any(|report| report.node == node)
}

/// A node that has lost its state is named as the primary, and must not shoot itself.
fn has_fence_hook(view: &View) -> bool {
    view.hooks.contains(&HookKind::Fence) && view.role.epoch.primary != view.name()
}

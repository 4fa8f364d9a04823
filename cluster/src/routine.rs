//! The short sequences that several machines share, which are also all the ways in which the application is
//! started and stopped. The role records a hook as owed until it has run.

use twinlog_problems::Failure;

use crate::machine::{Effects, Event, Machine};
use crate::{Answer, Effect, HookKind, Role, Stop, View, on_reports};

#[derive(Clone, Debug, PartialEq)]
pub enum Routine {
    /// Learns what the other nodes know, and finishes whatever that leaves half done. It gives `Reports`.
    Refresh,
    /// Runs the start hook, if this node takes writes and still owes that.
    StartApplication,
    /// Runs the stop hook on a primary that takes writes in that role.
    StopApplication { role: Box<Role>, candidate: String },
    /// Runs it on a node that is fenced already and still owes that, so that its address and its application make
    /// way. A failure stops nothing.
    MakeWay,
    /// Has a primary go on after a switchover has failed before its point of no return. It always fails.
    Undo(Failure),
}

impl Machine for Routine {
    fn handle(&mut self, view: &View, event: Event) -> Effects {
        let name = view.name();
        Ok(match (&*self, event) {
            (Self::Refresh, Event::Done(Answer::Done)) => vec![Effect::Poll],
            (Self::Refresh, Event::Done(Answer::Reports(reports))) => {
                let mut effects = on_reports(view, &reports);
                if !effects.is_empty() {
                    // A failure is in `status`, and may be why this command is given.
                    effects.push(Effect::Reconcile.attempt());
                }
                effects.push(Effect::Finish(Ok(Answer::Reports(reports))));
                effects
            }

            (Self::StartApplication, Event::Done(_)) => {
                let mut effects = Vec::new();
                if let Some(old) = &view.role.starts_after
                    && view.role.takes_writes()
                {
                    let role = view.role.clone().with_stop(Stop::OnLeaving);
                    if role != view.role {
                        effects.push(Effect::Record(role.clone()));
                    }
                    effects.extend(noted_hook(view, HookKind::Start, old, name));
                    effects.push(Effect::ShowHookFailure(None));
                    effects.push(Effect::Record(role.owing_start(None)));
                }
                effects.push(Effect::DONE);
                effects
            }
            (Self::StartApplication, Event::Failed(effect, failure)) if is_hook(&effect) => {
                let message = format!(
                    "{name} is the primary, but {}. It is tried again, and at once by `twinlog \
                     switchover --to {name}`",
                    failure.message
                );
                let shown = Effect::ShowHookFailure(Some(message.clone()));
                vec![shown, Effect::Finish(Err(Failure::failed(message)))]
            }

            (Self::StopApplication { role, candidate }, Event::Done(_)) => {
                // After a crash, the application is started again.
                let stopping = role.clone().owing_start(Some(name.into()));
                vec![
                    Effect::Record(stopping.clone()),
                    Effect::hook(HookKind::Stop, name, candidate),
                    Effect::Assume(stopping.with_stop(Stop::Needless)),
                    Effect::DONE,
                ]
            }
            (Self::StopApplication { role, .. }, Event::Failed(effect, failure))
                if is_hook(&effect) =>
            {
                let advice = "see whether the application is still running";
                vec![
                    // What a hook that was cut short by a stop has done is undone at the next start.
                    Effect::RequireRunning,
                    Effect::Record(*role.clone()),
                    Effect::Finish(Err(Failure::failed(format!(
                        "{}; {advice}",
                        failure.message
                    )))),
                ]
            }

            (Self::MakeWay, Event::Done(_)) => {
                let mut effects = Vec::new();
                if let Stop::Owed { candidate } = &view.role.stop
                    && !view.role.takes_writes()
                {
                    effects.push(Effect::StopUnits.attempt());
                    effects.extend(noted_hook(view, HookKind::Stop, name, candidate));
                    effects.push(Effect::ShowHookFailure(None));
                    effects.push(Effect::Record(view.role.clone().with_stop(Stop::Needless)));
                }
                effects.push(Effect::DONE);
                effects
            }
            (Self::MakeWay, Event::Failed(effect, failure)) if is_hook(&effect) => {
                let message = format!(
                    "{}, so the application and its address may still be up on {name}. It is tried again",
                    failure.message
                );
                vec![
                    Effect::Note(failure.message),
                    Effect::ShowHookFailure(Some(message)),
                    Effect::DONE,
                ]
            }
            (Self::MakeWay, Event::Failed(..)) => vec![Effect::DONE],

            (Self::Undo(cause), event) => {
                let verdict = format!("the switch is undone, and {name} stays the primary");
                let mut failure = cause.clone().because(&verdict);
                if let Event::Failed(_, second) = event {
                    failure.message += &format!(". Besides, {}", second.message);
                    return Err(failure);
                }
                vec![
                    Effect::Note(failure.message.clone()),
                    Effect::RequireRunning,
                    Effect::Reconcile,
                    Effect::Call(Self::StartApplication),
                    Effect::Finish(Err(failure)),
                ]
            }
            (_, event) => return event.give_up(),
        })
    }
}

impl HookKind {
    /// Its key in the configuration.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Start => "start",
            Self::Fence => "fence",
        }
    }
}

fn is_hook(effect: &Effect) -> bool {
    matches!(effect, Effect::RunHook(_))
}

/// Nothing, if that hook is not configured.
fn noted_hook(view: &View, kind: HookKind, old_primary: &str, new_primary: &str) -> Vec<Effect> {
    if !view.hooks.contains(&kind) {
        return Vec::new();
    }
    let note = format!("running the {} hook on {}", kind.name(), view.name());
    vec![
        Effect::Note(note),
        Effect::hook(kind, old_primary, new_primary),
    ]
}

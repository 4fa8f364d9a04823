//! The short sequences that several machines share, which are also all the ways in which the application's
//! hooks are run.

use twinlog_problems::Failure;

use crate::machine::{Effects, Event, Machine};
use crate::{Answer, Effect, HookKind, Role, View, on_reports};

#[derive(Clone, Debug, PartialEq)]
pub enum Routine {
    /// Learns what the other nodes know, and finishes whatever that leaves half done. It gives `Reports`.
    Refresh,
    /// Runs the start hook, if this node takes writes and still owes that.
    StartApplication,
    /// Runs the stop hook on a primary that takes writes in that role.
    StopApplication { role: Box<Role>, candidate: String },
    /// Runs it on a primary that is fenced already, so that its address and its application make way.
    /// A failure stops nothing.
    MakeWay { candidate: String },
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
                    effects.extend(noted_hook(view, HookKind::Start, old, name));
                    effects.push(Effect::ShowStartFailure(None));
                    effects.push(Effect::Record(view.role.clone().owing_start(None)));
                }
                effects.push(Effect::DONE);
                effects
            }
            (Self::StartApplication, Event::Failed(effect, failure)) if is_hook(&effect) => {
                let message = format!(
                    "{name} is the primary, but {}. Mend that, and run `twinlog switchover --to \
                     {name}` to try it again",
                    failure.message
                );
                let shown = Effect::ShowStartFailure(Some(message.clone()));
                vec![shown, Effect::Finish(Err(Failure::failed(message)))]
            }

            (Self::StopApplication { role, candidate }, Event::Done(_)) => vec![
                // After a crash, the application is started again.
                Effect::Record(role.clone().owing_start(Some(name.into()))),
                Effect::hook(HookKind::Stop, name, candidate),
                Effect::DONE,
            ],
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

            (Self::MakeWay { candidate }, Event::Done(_)) => [
                noted_hook(view, HookKind::Stop, name, candidate),
                vec![Effect::DONE],
            ]
            .concat(),
            (Self::MakeWay { .. }, Event::Failed(_, failure)) => {
                vec![Effect::Note(failure.message), Effect::DONE]
            }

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

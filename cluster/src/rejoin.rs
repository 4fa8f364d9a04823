//! Makes a node that has data of its own a backup, and keeps what only it had.

use twinlog_problems::{Exit, Failure, counted};

use crate::machine::{Effects, Event, Machine};
use crate::plan::Plan;
use crate::{Answer, BackupEffect, Effect, Fork, Outcome, Phase, Routine, View};

pub(crate) struct Rejoin {
    plan: Plan,
    state: State,
}

/// Each is named for what the last effects are doing.
enum State {
    Start,
    Refreshing,
    FindingFork,
    /// A backup with no entry of its own may still have data of its own, which refuses its start.
    TryingAsBackup(Fork),
    Ending,
}

impl Machine for Rejoin {
    fn handle(&mut self, view: &View, event: Event) -> Effects {
        let name = view.name();
        let state = std::mem::replace(&mut self.state, State::Ending);
        let (state, effects) = match (state, event, &view.role.phase) {
            (State::Start, ..) => (
                State::Refreshing,
                vec![Effect::Lock, Effect::Call(Routine::Refresh)],
            ),
            (State::Refreshing, Event::Done(_), _) if name == view.role.epoch.primary => {
                return Err(Failure::refused(format!(
                    "{name} is the primary, as far as any node that answers knows; run this on a \
                     node that is to be a backup"
                )));
            }
            (State::Refreshing, Event::Done(_), Phase::Rejoining { folder, .. })
            | (State::FindingFork, Event::Failed(..), Phase::Resyncing { folder }) => {
                (State::Ending, self.copy(view, folder, Vec::new()))
            }
            (State::Refreshing, Event::Done(_), _) => (State::FindingFork, vec![Effect::FindFork]),
            (State::FindingFork, Event::Done(Answer::Fork(fork)), phase) => {
                match (phase, fork.own_entries) {
                    // After another failover, it may have received entries that the new primary lacks.
                    (Phase::Resyncing { folder }, 0) => {
                        (State::Ending, self.copy(view, folder, Vec::new()))
                    }
                    (Phase::Demoting, _) => (State::Ending, self.is_backup_already(view)),
                    (Phase::Backup, 0) => (State::TryingAsBackup(fork), vec![Effect::Reconcile]),
                    _ => (State::Ending, self.begin(view, fork)),
                }
            }
            (State::TryingAsBackup(_), Event::Done(_), _) => {
                (State::Ending, self.is_backup_already(view))
            }
            (State::TryingAsBackup(fork), Event::Failed(_, failure), _)
                if failure.exit == Exit::Refused =>
            {
                (State::Ending, self.begin(view, fork))
            }
            (_, Event::Failed(effect, failure), _)
                if *effect == Effect::Backup(BackupEffect::AwaitRejoin) =>
            {
                return Err(failure.because(
                    "the rejoin is not finished, and goes on for as long as the daemon runs",
                ));
            }
            (_, event, _) => return event.give_up(),
        };
        self.state = state;
        Ok(effects)
    }
}

impl Rejoin {
    pub(crate) fn new(dry_run: bool) -> Self {
        Self {
            plan: Plan::new(dry_run),
            state: State::Start,
        }
    }

    fn is_backup_already(&self, view: &View) -> Vec<Effect> {
        let epoch = &view.role.epoch;
        let summary = format!("{} is a backup of {}", view.name(), epoch.primary);
        self.plan
            .outcome(&epoch.primary, epoch, summary)
            .after(Vec::new())
    }

    fn begin(&mut self, view: &View, fork: Fork) -> Vec<Effect> {
        let entries = counted(fork.own_entries, "entry", "entries");
        let step = format!(
            "finding what {} has changed by itself; it has {entries} past the fork",
            view.name()
        );
        let phase = Phase::Rejoining {
            folder: fork.folder.clone(),
            forks: fork.shared,
        };
        let effects = self
            .plan
            .step(step, [Effect::Record(view.role.clone().in_phase(phase))]);
        self.copy(view, &fork.folder, effects)
    }

    /// The daemon goes on with it by itself, so the lock is not kept for the copy.
    fn copy(&mut self, view: &View, folder: &str, mut effects: Vec<Effect>) -> Vec<Effect> {
        let name = view.name();
        let primary = &view.role.epoch.primary;
        let saved_in = view.saved_in(folder);
        let step = format!("copying what differs from {primary}, and saving what that replaces");
        let copy = [
            Effect::Reconcile,
            Effect::Unlock,
            Effect::Backup(BackupEffect::AwaitRejoin),
        ];
        effects.extend(self.plan.step(step, copy));
        let summary = if self.plan.dry_run {
            format!(
                "the data on {name} is made to match {primary}'s, and what only {name} has is first saved in {saved_in}"
            )
        } else {
            format!("{name} is a backup of {primary}. What only it had is saved in {saved_in}")
        };
        Outcome {
            saved_in: Some(saved_in),
            ..self.plan.outcome(primary, &view.role.epoch, summary)
        }
        .after(effects)
    }
}

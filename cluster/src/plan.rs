//! The steps of an operator's command, which a dry run lists and does not take.

use twinlog_journal::Epoch;

use crate::{Answer, Effect, Outcome};

pub(crate) struct Plan {
    pub(crate) dry_run: bool,
    steps: Vec<String>,
}

impl Plan {
    pub(crate) fn new(dry_run: bool) -> Self {
        Self {
            dry_run,
            steps: Vec::new(),
        }
    }

    /// The effects that take the step. In a dry run there are none.
    pub(crate) fn step(
        &mut self,
        step: String,
        effects: impl IntoIterator<Item = Effect>,
    ) -> Vec<Effect> {
        self.steps.push(step.clone());
        self.unless_dry([Effect::Announce(step)].into_iter().chain(effects))
    }

    pub(crate) fn unless_dry(&self, effects: impl IntoIterator<Item = Effect>) -> Vec<Effect> {
        if self.dry_run {
            Vec::new()
        } else {
            effects.into_iter().collect()
        }
    }

    /// Nothing has changed unless there are steps.
    pub(crate) fn outcome(&self, old_primary: &str, epoch: &Epoch, summary: String) -> Outcome {
        Outcome {
            changed: !self.steps.is_empty(),
            dry_run: self.dry_run,
            old_primary: old_primary.to_owned(),
            primary: epoch.primary.clone(),
            epoch: epoch.number.0,
            steps: self.steps.clone(),
            incomplete: Vec::new(),
            loss_seconds: None,
            saved_in: None,
            summary,
        }
    }
}

impl Outcome {
    /// Ends the machine with this, once `effects` have all been performed.
    pub(crate) fn after(self, mut effects: Vec<Effect>) -> Vec<Effect> {
        if self.changed && !self.dry_run {
            effects.push(Effect::Note(self.summary.clone()));
        }
        effects.push(Effect::Finish(Ok(Answer::Outcome(self))));
        effects
    }
}

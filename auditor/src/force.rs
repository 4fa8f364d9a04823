//! How far the operator's `--force` reaches where a resync of the whole store is refused.
//!
//! The word is about the objects that the command names. The brake is for the loss of most of a store, so it
//! gives way only if those are most of it. What the resync destroys of the others is still saved.

use std::collections::BTreeSet;

use twinlog_replicator::{DeleteGuard, Error, Pattern, Waived, Waiver};

use crate::Auditor;

impl Auditor {
    /// Has the resync go on that was refused for `reason`, or else fails with that. No pattern names everything.
    pub fn overrule(&self, pattern: Option<&Pattern>, reason: &str) -> Result<Waiver<'_>, Error> {
        let applier = &self.applier;
        let list = |pattern| -> Result<BTreeSet<_>, Error> {
            let objects = applier.retrying(|| applier.objects(pattern))?;
            Ok(objects.into_iter().map(|(id, _)| id).collect())
        };
        let named = list(pattern)?;
        let others = &list(None)? - &named;
        let waived = if others.is_empty() {
            Waived::Store
        } else if self.verifier.weight(&named)? > self.verifier.weight(&others)? {
            Waived::Brake
        } else {
            let everything = applier.kind().facts().everything;
            return Err(Error::Guarded(format!(
                "--force holds only for what you have named, and the refusal is about all of {everything}: {reason}"
            )));
        };
        let waiver = applier.states().waive_saving([waived]);
        applier.resync_store("--force was given", DeleteGuard::Off);
        Ok(waiver)
    }
}

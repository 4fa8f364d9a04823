//! Mends one table, one materialized view, or the schema.

use std::sync::atomic::Ordering;

use twinlog_replicator::{CopyLease, DEFINITIONS, Difference, Skip, first_few};

use super::schema::Findings;
use super::{Fallible, TableVerifier};
use crate::Error;
use crate::dialogue::Question;
use crate::resync::backup::table::ask;

impl TableVerifier {
    /// Only a copy of the whole database mends a definition. It is claimed again after that.
    pub(crate) fn mend_schema(&self, lease: &CopyLease) -> Fallible<()> {
        ask(&self.applier, &Question::Restate)?;
        self.applier.catch_up()?;
        let Findings {
            of_schema,
            of_state,
        } = self.audit_schema()?;
        let [of_schema, of_state] = [of_schema, of_state].map(|all| {
            let words =
                |found: Difference| format!("{}: {}", found.name, found.detail.replace('\n', " "));
            first_few(all.into_iter().map(words))
        });
        let replaced_for = std::mem::replace(&mut *self.replaced_for.lock(), of_schema.clone());
        if of_schema.is_empty() && of_state.is_empty() {
            lease.copied(DEFINITIONS, &Skip::Nothing);
        } else if of_schema.is_empty() {
            return Err(
                Error::Failed(format!("the backup's server does not take it: {of_state}")).into(),
            );
        } else if of_schema == replaced_for {
            return Err(Error::Failed(format!("a copy has left it different: {of_schema}")).into());
        } else {
            self.replace_schema(lease);
        }
        Ok(())
    }

    pub(crate) fn replace_schema(&self, lease: &CopyLease) {
        self.setup.trusts_schema.store(false, Ordering::Relaxed);
        self.applier.resync_store("the schema differs", lease.guard);
    }
}

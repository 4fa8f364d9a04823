//! Tables whose stored rows rest on a type or a function, as an enum's labels and a generated column do.
//!
//! Such rows come out right only if they are applied in their place among the statements on those objects. Where
//! a statement is skipped, or another group replays it, the tables are compared once the definitions have settled.

use twinlog_replicator::{DEFINITIONS, Error as ReplicationError, FlagCause};

use super::groups::is_behind;
use super::state::{BackupGroup, View};
use crate::Result;
use crate::catalog::Table;

#[derive(Clone, Copy)]
pub(crate) enum Basis {
    Types,
    Functions,
}

impl Basis {
    fn bears(self, table: &Table) -> bool {
        match self {
            // Only PostgreSQL's own types are written without a schema.
            Self::Types => (table.columns.iter()).any(|column| column.type_name.contains('.')),
            Self::Functions => !table.computed.is_empty(),
        }
    }

    pub(crate) fn any_bears(table: &Table) -> bool {
        Self::Types.bears(table) || Self::Functions.bears(table)
    }
}

impl BackupGroup {
    pub(crate) fn doubt_dependents(&self, view: &View, basis: Basis, reason: &str) {
        for (id, _) in view.member_tables().filter(|(_, it)| basis.bears(it)) {
            self.flag(id, FlagCause::Rewrite, reason);
        }
    }

    /// Returns once the keeper has replayed every statement so far, if that is another group.
    fn await_keeper(&self) -> Result<()> {
        if let Some(keeper) = self.other_keeper() {
            let applier = keeper.applier()?;
            (applier.require_flowing().and_then(|()| applier.catch_up()))
                .map_err(|error| ReplicationError::Busy(error.to_string()))?;
        }
        Ok(())
    }

    /// The same, unless the keeper stands still, and has every statement that this group has come to.
    pub(crate) fn await_keeper_for_copy(&self) -> Result<()> {
        let last = self.turns.lock().last;
        match self.await_keeper() {
            Err(_) if !is_behind(&mut self.connect()?, &self.groups.keeper, last)? => Ok(()),
            awaited => awaited,
        }
    }

    /// Fails while a repair may yet change a type or a function.
    pub(crate) fn require_settled_definitions(&self) -> Result<()> {
        self.await_keeper()?;
        let keeper = self.other_keeper();
        let states = &keeper.as_deref().unwrap_or(self).context.states;
        match states.outcome(DEFINITIONS) {
            Some(_) => Ok(()),
            None => Err(ReplicationError::Busy("the schema is being repaired".into()).into()),
        }
    }
}

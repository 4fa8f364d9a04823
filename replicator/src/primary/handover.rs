//! What a change of role asks of a group on the primary. All of these calls block.

use twinlog_journal::Sequence;

use super::Primary;
use crate::halt::Wish;
use crate::{Error, Problem};

impl Primary {
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// Those of this node alone.
    pub fn own_problems(&self) -> Vec<Problem> {
        self.problems.list()
    }

    pub fn written(&self) -> Sequence {
        self.appender.written()
    }

    /// Ends capture and the journal, and returns its last entry. The backups are still fed.
    pub fn seal(&self) -> Result<Sequence, Error> {
        self.halt.set(Wish::Stop);
        let stopped: Vec<_> = self.sources.iter().map(|source| source.stop()).collect();
        self.appender.close();
        let synced = self.journal.sync_marks();
        stopped.into_iter().collect::<Result<(), _>>()?;
        Ok(synced.map(|()| self.journal.extent().durable)?)
    }
}

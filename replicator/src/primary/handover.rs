//! What a change of role asks of a group on the primary. All of these calls block.

use twinlog_journal::Sequence;

use super::Primary;
use crate::{Error, RunState};

impl Primary {
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn written(&self) -> Sequence {
        self.appender.written()
    }

    /// Ends capture and the journal, and returns its last entry. The backups are still fed.
    pub fn seal(&self) -> Result<Sequence, Error> {
        self.cancel.set(RunState::Stop);
        // The directory is the last, so that no row is journaled whose file was written after that.
        let sources = self.sources.iter().rev();
        let stopped: Vec<_> = sources.map(|source| source.stop()).collect();
        self.appender.close();
        let synced = self.journal.sync_marks();
        stopped.into_iter().collect::<Result<(), _>>()?;
        Ok(synced.map(|()| self.journal.extent().durable)?)
    }
}

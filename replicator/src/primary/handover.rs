//! What a change of role asks of a group on the primary. All of these calls block.

use twinlog_journal::{Body, Mark, Sequence};

use super::{BARRIER_WAIT, Primary};
use crate::lookahead::held_back;
use crate::{Error, RunState};

impl Primary {
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn written(&self) -> Sequence {
        self.appender.written()
    }

    /// Tells the other backups what this node's takeover has left out. It is the epoch's first entry.
    pub fn journal_discard(&self) -> Result<(), Error> {
        let start = self.history.start_of(self.node.epoch.number);
        let last = start.unwrap_or_default().previous();
        if let Some(discard) = held_back(&self.settings.directory, last)? {
            let entry = self.appender.append(Body::Mark(Mark::Discard(discard)));
            // If it is lost, they meet a hole and resync.
            self.appender.wait_durable(entry, BARRIER_WAIT);
        }
        Ok(())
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

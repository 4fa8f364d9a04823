//! The outcome of the last `twinlog rehearse` on this node.

use serde::{Deserialize, Serialize};
use twinlog_config::LocalNode;
use twinlog_journal::Timestamp;
use twinlog_problems::Failure;
use twinlog_replicator::{Error, state_file};

const FILE: &str = "rehearsal.state";

/// Its JSON fields are a promise to users' programs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rehearsal {
    pub time: jiff::Timestamp,
    pub passed: bool,
}

impl Rehearsal {
    /// Nothing depends on it, so one that cannot be read counts as none.
    pub(crate) fn load(local: &LocalNode) -> Option<Self> {
        let (time, passed): (Timestamp, bool) =
            state_file::load(&local.state_dir.join(FILE)).ok()??;
        Some(Self {
            time: time.instant(),
            passed,
        })
    }

    pub fn store(self, local: &LocalNode) -> Result<(), Failure> {
        let stored = (Timestamp::from(self.time), self.passed);
        Ok(state_file::save(&local.state_dir.join(FILE), &stored).map_err(Error::from)?)
    }
}

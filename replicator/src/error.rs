//! What can go wrong in replication.

use crate::{state_file, wire};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Journal(#[from] twinlog_journal::Error),
    #[error(transparent)]
    State(#[from] state_file::Error),
    #[error(transparent)]
    Link(#[from] wire::LinkError),
    /// A store's own error.
    #[error(transparent)]
    Store(Box<dyn std::error::Error + Send + Sync>),
    /// The whole store is down or out of room. It is tried again.
    #[error("{0}")]
    Unavailable(String),
    /// The backup's copy does not fit a change. A new copy mends that.
    #[error("{0}")]
    Mismatch(String),
    /// One object does not take a change. It is held, and the others go on.
    #[error("{name}: {reason}")]
    Object {
        id: twinlog_journal::ObjectId,
        name: String,
        reason: String,
    },
    /// The store is not as apply expected. A recovery finds out how.
    #[error("{0}")]
    Drifted(String),
    /// Going on would delete most of a backup.
    #[error("{0}")]
    Braked(String),
    /// Work beside apply cannot be done just now.
    #[error("{0}")]
    Busy(String),
    /// Nothing is wrong, but only a new copy can go on from here.
    #[error("{0}")]
    Outdated(String),
    /// Nothing is wrong, but what has been read so far means nothing now. A recovery goes on from here.
    #[error("another node has become the primary")]
    Renumbered,
    /// Going on could destroy data. The message says why, and what to do.
    #[error("{0}")]
    Refused(String),
    #[error("entry {0} is of a kind that this release cannot apply; upgrade twinlog on this node")]
    UnknownEntry(twinlog_journal::Sequence),
    /// The work was given up because of a pause or a stop. Nothing is wrong.
    #[error("interrupted by a pause or a stop")]
    Halted,
}

impl Error {
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Link(link) if !matches!(link, wire::LinkError::Failed(_)))
    }
}

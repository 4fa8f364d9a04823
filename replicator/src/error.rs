//! What can go wrong in replication.

use std::io;

use serde::{Deserialize, Serialize};
use twinlog_problems::{Exit, Failure};
use twinlog_state::state_file;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Journal(#[from] twinlog_journal::Error),
    #[error(transparent)]
    State(#[from] state_file::Error),
    #[error(transparent)]
    Link(#[from] LinkError),
    /// A store's own error.
    #[error(transparent)]
    Store(Box<dyn std::error::Error + Send + Sync>),
    /// A store is set up in a way that cannot work. The message says how to change it.
    #[error("{0}")]
    Unsuitable(String),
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
    Guarded(String),
    /// Work beside apply cannot be done just now.
    #[error("{0}")]
    Busy(String),
    /// Nothing is wrong, but only a new copy can go on from here.
    #[error("{0}")]
    Outdated(String),
    /// Going on could destroy data. The message says why, and what to do.
    #[error("{0}")]
    Refused(String),
    #[error("entry {0} is of a kind that this release cannot apply; upgrade twinlog on this node")]
    UnknownEntry(twinlog_journal::Sequence),
    /// A file of the history is not as it was written.
    #[error(
        "the history is damaged: {0}. Try another instant; `twinlog journal verify` lists all damage"
    )]
    Damaged(String),
    /// The work was given up because of a pause or a stop. Nothing is wrong.
    #[error("interrupted by a pause or a stop")]
    Cancelled,
}

impl Error {
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Link(link) if !matches!(link, LinkError::Failed(_)))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let exit = match &error {
            Error::Refused(_) | Error::Guarded(_) | Error::Damaged(_) => Exit::Refused,
            Error::Unsuitable(_) => Exit::Usage,
            _ if error.is_unreachable() => Exit::Unreachable,
            _ => Exit::Failed,
        };
        Self::new(exit, error.to_string())
    }
}

/// Why a node does not serve a backup. It crosses the wire.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("{0}; check that every node has the same configuration")]
    Config(String),
    #[error("the backup holds changes that the primary does not know")]
    Diverged,
    #[error("it is in another epoch")]
    OtherEpoch,
}

/// Why a connection failed. Each message is about the other node.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("{0}")]
    Io(io::Error),
    #[error("it is not connected")]
    Absent,
    #[error("it closed the connection")]
    Closed,
    #[error("it has not answered for {0} s")]
    Silent(u64),
    #[error("it has another key; copy the same key file to every node")]
    OtherKey,
    #[error("it does not speak twinlog's protocol ({0}); check the addresses in the configuration")]
    Foreign(String),
    #[error(
        "it speaks protocol versions {} to {}, and this node {} to {}; upgrade the older node",
        theirs.0, theirs.1, ours.0, ours.1
    )]
    Version {
        ours: (u16, u16),
        theirs: (u16, u16),
    },
    #[error("it sent a message of {bytes} bytes, and the limit is {limit}")]
    Oversized { bytes: usize, limit: usize },
    #[error("it sent a message that is malformed or out of place")]
    Unexpected,
    #[error("it sent a bad frame: {0}")]
    BadFrame(twinlog_journal::Fault),
    #[error("{0}")]
    Refused(Refusal),
    /// The other node's own words for what went wrong there.
    #[error("it reports: {0}")]
    Failed(String),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        use rustls::AlertDescription::{BadCertificate, DecryptError, UnknownCA};
        use rustls::Error::{AlertReceived, InvalidCertificate, NoCertificatesPresented};
        let tls = error.get_ref().and_then(|inner| inner.downcast_ref());
        match (tls, error.kind()) {
            (
                Some(
                    InvalidCertificate(_)
                    | NoCertificatesPresented
                    | AlertReceived(BadCertificate | DecryptError | UnknownCA),
                ),
                _,
            ) => Self::OtherKey,
            (Some(other), _) => Self::Foreign(other.to_string()),
            (None, io::ErrorKind::UnexpectedEof) => Self::Closed,
            (None, _) => Self::Io(error),
        }
    }
}

//! How nodes talk: mutual TLS, a version handshake, then messages with heartbeats.

mod channel;
pub(crate) mod connection;
mod key;
mod message;

pub use channel::Channel;
pub(crate) use connection::{Connection, Incoming, Outgoing};
pub use key::{Key, KeyError};
pub(crate) use message::{Hello, Message, Progress, Purpose, Refusal, Report, Welcome};

use std::io;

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

//! What can go wrong with a database.

use std::io;

use twinlog_replicator::state_file;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// What the store contract's methods return.
pub(crate) type StoreResult<T> = Result<T, twinlog_replicator::Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach PostgreSQL at {server}: {cause}")]
    Unreachable { server: String, cause: io::Error },
    /// `code` is the SQLSTATE.
    #[error("PostgreSQL says: {message}")]
    Server { code: String, message: String },
    #[error("PostgreSQL sent something unexpected: {0}")]
    Protocol(String),
    /// A set-up that cannot work. The message says how to change it.
    #[error("{0}")]
    Unsuitable(String),
    /// Going on could destroy data. The message says why, and what to do.
    #[error("{0}")]
    Refused(String),
    /// The backup's rows do not fit a change.
    #[error("{0}")]
    Mismatch(String),
    /// One table does not take a change.
    #[error("{name}: {reason}")]
    Table {
        id: twinlog_journal::ObjectId,
        name: String,
        reason: String,
    },
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Replication(#[from] twinlog_replicator::Error),
    #[error(transparent)]
    State(#[from] state_file::Error),
    /// Capture must connect and set itself up again. Nothing has failed, so no alarm is raised.
    #[error("table capture is starting again")]
    Stale,
    /// A copy or an audit has let go of its snapshot. It is tried again.
    #[error("it has given way to a statement that needed a table's lock")]
    GaveWay,
    #[error("interrupted by a pause or a stop")]
    Interrupted,
}

pub(crate) mod code {
    pub(crate) const DEADLOCK_DETECTED: &str = "40P01";
    pub(crate) const DISK_FULL: &str = "53100";
    pub(crate) const EXCLUSION_VIOLATION: &str = "23P01";
    pub(crate) const INVALID_AUTHORIZATION: &str = "28000";
    pub(crate) const LOCK_NOT_AVAILABLE: &str = "55P03";
    pub(crate) const NO_SUCH_DATABASE: &str = "3D000";
    pub(crate) const OBJECT_IN_USE: &str = "55006";
    pub(crate) const OUT_OF_MEMORY: &str = "53200";
    pub(crate) const QUERY_CANCELED: &str = "57014";
    pub(crate) const TOO_MANY_CONNECTIONS: &str = "53300";
    pub(crate) const UNDEFINED_COLUMN: &str = "42703";
    pub(crate) const UNDEFINED_OBJECT: &str = "42704";
    pub(crate) const UNDEFINED_TABLE: &str = "42P01";
    pub(crate) const UNIQUE_VIOLATION: &str = "23505";
}

impl Error {
    pub(crate) fn has_code(&self, wanted: &str) -> bool {
        matches!(self, Self::Server { code, .. } if code == wanted)
    }

    /// Whether it is about the server as a whole, and may pass by itself: the connection, a
    /// deadlock, resources, a shutdown, the disk, or an object that is in use.
    pub(crate) fn is_transient(&self) -> bool {
        let classes = [
            "08",
            "40",
            "53",
            "57",
            "58000",
            "58030",
            code::OBJECT_IN_USE,
            code::LOCK_NOT_AVAILABLE,
        ];
        match self {
            Self::Unreachable { .. } => true,
            Self::Server { code, .. } => classes.iter().any(|class| code.starts_with(class)),
            _ => false,
        }
    }

    /// Whether the server has ended the session, for a reason that lies outside it.
    pub(crate) fn is_shutdown(&self) -> bool {
        matches!(self, Self::Server { code, .. } if code.starts_with("57P"))
    }

    /// Whether the server has turned a statement down, and would do so again.
    pub(crate) fn is_rejection(&self) -> bool {
        matches!(self, Self::Server { .. }) && !self.is_transient()
    }

    /// Whether it concerns only the object that was being worked on, and leaves the connection fit for more.
    pub(crate) fn is_local(&self) -> bool {
        self.is_rejection()
            || self.is_guarded()
            || matches!(self, Self::Failed(_) | Self::Mismatch(_))
    }

    pub(crate) fn is_about_a_lock(&self) -> bool {
        self.has_code(code::LOCK_NOT_AVAILABLE) || self.has_code(code::DEADLOCK_DETECTED)
    }

    /// Whether stored rows break a constraint.
    pub(crate) fn is_about_rows(&self) -> bool {
        matches!(self, Self::Server { code, .. } if code.starts_with("23"))
    }

    /// Whether the work was refused, because of what it would destroy.
    pub(crate) fn is_guarded(&self) -> bool {
        matches!(
            self,
            Self::Replication(twinlog_replicator::Error::Guarded(_))
        )
    }

    /// Rewords a statement's lasting failure, and leaves all other errors as they are.
    pub(crate) fn on_rejection(self, reword: impl FnOnce(&str) -> Self) -> Self {
        match &self {
            Self::Server { message, .. } if !self.is_transient() => reword(message),
            _ => self,
        }
    }
}

impl From<Error> for twinlog_replicator::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Interrupted => Self::Cancelled,
            Error::Stale | Error::GaveWay => Self::Busy(error.to_string()),
            Error::Refused(reason) => Self::Refused(reason),
            Error::Unsuitable(reason) => Self::Unsuitable(reason),
            Error::Mismatch(reason) => Self::Mismatch(reason),
            Error::Table { id, name, reason } => Self::Object { id, name, reason },
            Error::Replication(error) => error,
            _ if error.is_transient() => Self::Unavailable(error.to_string()),
            _ => Self::Store(Box::new(error)),
        }
    }
}

/// For the protocol crate's encoders and parsers.
pub(crate) fn protocol(cause: impl ToString) -> Error {
    Error::Protocol(cause.to_string())
}

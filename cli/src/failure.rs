//! Why a command did not do its work, and the exit code that says so.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Exit {
    Fine = 0,
    Failed = 1,
    Usage = 2,
    Degraded = 3,
    Unreachable = 4,
    Refused = 5,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) exit: Exit,
    /// The verdict, the reason, and what to do.
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn new(exit: Exit, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { exit, message }
    }

    pub(crate) fn failed(message: impl Into<String>) -> Self {
        Self::new(Exit::Failed, message)
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(Exit::Usage, message)
    }

    pub(crate) fn refused(message: impl Into<String>) -> Self {
        Self::new(Exit::Refused, message)
    }

    /// Puts a verdict before the message.
    pub(crate) fn because(self, verdict: &str) -> Self {
        Self::new(self.exit, format!("{verdict}: {}", self.message))
    }

    pub(crate) fn in_group(self, group: &str) -> Self {
        self.because(&format!("group {group}"))
    }
}

impl From<twinlog_replicator::Error> for Failure {
    fn from(error: twinlog_replicator::Error) -> Self {
        use twinlog_replicator::Error::{Braked, Refused, Store};
        let exit = match &error {
            Refused(_) | Braked(_) => Exit::Refused,
            _ if error.is_unreachable() => Exit::Unreachable,
            Store(store) => match (store.downcast_ref(), store.downcast_ref()) {
                (Some(twinlog_files::Error::Unsuitable(_)), _)
                | (_, Some(twinlog_postgres::Error::Unsuitable(_))) => Exit::Usage,
                _ => Exit::Failed,
            },
            _ => Exit::Failed,
        };
        Self::new(exit, error.to_string())
    }
}

/// Adds the action and the path to an error.
pub(crate) trait Context<T> {
    fn context(self, action: &str, path: &Path) -> Result<T, Failure>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, action: &str, path: &Path) -> Result<T, Failure> {
        let path = path.display();
        self.map_err(|cause| Failure::failed(format!("cannot {action} {path}: {cause}")))
    }
}

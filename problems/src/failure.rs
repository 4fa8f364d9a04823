//! Why a command did not do its work, and the exit code that says so.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Fine = 0,
    Failed = 1,
    Usage = 2,
    Degraded = 3,
    Unreachable = 4,
    Refused = 5,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub exit: Exit,
    /// The verdict, the reason, and what to do.
    pub message: String,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { exit, message }
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Exit::Failed, message)
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Exit::Usage, message)
    }

    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(Exit::Refused, message)
    }

    /// Puts a verdict before the message.
    pub fn because(self, verdict: &str) -> Self {
        Self::new(self.exit, format!("{verdict}: {}", self.message))
    }

    pub fn in_group(self, group: &str) -> Self {
        self.because(&format!("group {group}"))
    }
}

/// Adds the action and the path to an error.
pub trait Context<T> {
    fn context(self, action: &str, path: &Path) -> Result<T, Failure>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, action: &str, path: &Path) -> Result<T, Failure> {
        let path = path.display();
        self.map_err(|cause| Failure::failed(format!("cannot {action} {path}: {cause}")))
    }
}

//! The result of one attempt to send through a channel.

use serde::{Deserialize, Serialize};

use super::alert::one_line;

#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    Sent,
    /// To some recipients. Trying again would not help the others.
    Partly(String),
    Failed(String),
    /// The channel is not configured, or this machine has none.
    Absent,
}

impl From<Result<(), String>> for Outcome {
    fn from(result: Result<(), String>) -> Self {
        result.map_or_else(Self::Failed, |()| Self::Sent)
    }
}

impl Outcome {
    pub fn fault(&self) -> Option<String> {
        match self {
            Self::Partly(fault) | Self::Failed(fault) => Some(one_line(fault)),
            Self::Sent | Self::Absent => None,
        }
    }
}

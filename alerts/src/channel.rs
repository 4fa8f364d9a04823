//! The ways by which an alert reaches someone.

use serde::{Deserialize, Serialize};
use twinlog_config::{AlertConfig, LocalNode, Run};
use twinlog_problems::Code;

use super::alert::{Alert, one_line};
use super::{journald, mail};

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    Journald,
    Email,
    Command,
}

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

impl Channel {
    pub(super) const ALL: [Self; 3] = [Self::Journald, Self::Email, Self::Command];

    pub fn name(self) -> &'static str {
        match self {
            Self::Journald => "journald",
            Self::Email => "email",
            Self::Command => "command",
        }
    }

    /// The problem that it is while it fails.
    pub(super) fn failure(self) -> Code {
        match self {
            Self::Journald => Code::JournaldFailed,
            Self::Email => Code::MailFailed,
            Self::Command => Code::CommandFailed,
        }
    }

    pub(super) fn is_configured(self, config: &AlertConfig) -> bool {
        match self {
            Self::Journald => config.journald,
            Self::Email => config.email.is_some(),
            Self::Command => config.command.is_some(),
        }
    }

    /// A channel is not told of its own failure, which could then feed itself.
    pub(super) fn wants(self, alert: &Alert, config: &AlertConfig) -> bool {
        let filter = config.email.as_ref().filter(|_| self == Self::Email);
        self.is_configured(config)
            && alert.topic.code != self.failure().name()
            && filter.is_none_or(|email| alert.passes(&email.events))
    }

    pub(super) fn runs_program(self, config: &AlertConfig) -> bool {
        match self {
            Self::Journald => false,
            Self::Email => config.email.iter().any(|email| email.smtp.is_none()),
            Self::Command => true,
        }
    }

    /// How many alerts it takes at once.
    pub(super) fn capacity(self) -> usize {
        match self {
            Self::Email => usize::MAX,
            Self::Journald | Self::Command => 1,
        }
    }

    /// Blocks, for a limited time.
    pub(super) fn send(
        self,
        local: &LocalNode,
        alerts: &[Alert],
        is_called_off: &dyn Fn() -> bool,
    ) -> Outcome {
        let config = &local.config.alerts;
        let run = Run {
            title: "the alert command",
            variables: &[],
            input: &[],
            timeout: config.timeout,
            is_called_off,
        };
        match (self, alerts, &config.email, &config.command) {
            (Self::Journald, [alert], ..) if config.journald => journald::send(alert),
            (Self::Email, _, Some(email), _) => mail::send(email, alerts, run, local),
            (Self::Command, [alert], _, Some(program)) => {
                let input = format!("{}\n", serde_json::json!(alert.json()));
                Run {
                    input: input.as_bytes(),
                    ..run
                }
                .of(program, local)
                .into()
            }
            _ => Outcome::Absent,
        }
    }
}

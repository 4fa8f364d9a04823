//! The ways by which an alert reaches someone.

use serde::{Deserialize, Serialize};
use twinlog_config::{AlertConfig, LocalNode, Run};
use twinlog_problems::Code;

use super::alert::Alert;
use super::outcome::Outcome;
use super::{journald, mail};

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    Journald,
    Email,
    Command,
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

    /// The problem that is raised while this channel fails.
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
        let passes = match (self, &config.email) {
            (Self::Email, Some(email)) => alert.passes(&email.events),
            _ => self.is_configured(config),
        };
        passes && alert.topic.code != self.failure().name()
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
                let input = format!("{}\n", alert.json());
                let input = input.as_bytes();
                Run { input, ..run }.of(program, local).into()
            }
            _ => Outcome::Absent,
        }
    }
}

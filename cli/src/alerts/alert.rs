//! An alert, and what each code means for one.

use std::fmt;

use serde::{Deserialize, Serialize};
use twinlog_journal::Timestamp;
use twinlog_replicator::{Code, Condition, Severity as Health};

use crate::output::instant;

/// Bounds the state file, and keeps an alert within one datagram to journald.
const LONGEST_TEXT_BYTES: usize = 2000;

/// It is stored: add no variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    Info,
    Warning,
    Error,
    Critical,
}

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Raised,
    Cleared,
}

/// What an alert is about. Problems with the same topic are one alert. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Topic {
    /// Text, so that a code from another release can be passed on.
    pub(crate) code: String,
    pub(crate) group: Option<String>,
    pub(crate) peer: Option<String>,
    /// A table can stay unprotected for good, and must not hide that the whole directory has become so.
    pub(crate) is_of_directory: bool,
}

/// Each text is one line with no control character. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Alert {
    pub(crate) topic: Topic,
    pub(crate) severity: Severity,
    pub(crate) state: State,
    pub(crate) node: String,
    pub(crate) object: Option<String>,
    pub(crate) message: String,
    pub(crate) time: Timestamp,
}

/// Its fields are a promise to users' programs.
#[derive(Serialize)]
pub(crate) struct Json<'a> {
    code: &'a str,
    group: Option<&'a str>,
    peer: Option<&'a str>,
    severity: Severity,
    state: State,
    node: &'a str,
    object: Option<&'a str>,
    message: &'a str,
    time: String,
}

/// Passes what is at least as severe as `least`, and whatever has one of `codes`.
#[derive(Debug, PartialEq)]
pub(crate) struct Filter {
    pub(crate) least: Option<Severity>,
    pub(crate) codes: Vec<Code>,
}

impl Severity {
    pub(crate) const ALL: [Self; 4] = [Self::Info, Self::Warning, Self::Error, Self::Critical];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Error => "error",
            Self::Critical => "critical",
        }
    }

    pub(super) fn of(code: Code) -> Self {
        use Code::{ApplyBlocked, CheckpointFailed, HeldRetry, Lag, ObjectSpilled, Syncing};
        match (code, code.severity()) {
            (Code::BackupWritable | Code::DeadlockResolved | Code::Paused, _) => Self::Info,
            // It loses no change. A scan only finds one later.
            (Code::Unwatched, _) => Self::Info,
            // The primary may have lost data, and only a switchover keeps the backup's.
            (Code::DiskFailed, _) => Self::Critical,
            (ApplyBlocked | CheckpointFailed | HeldRetry | Lag | ObjectSpilled | Syncing, _)
            | (_, Health::Notice) => Self::Warning,
            (_, Health::Degraded) => Self::Error,
            (_, Health::Failed) => Self::Critical,
        }
    }
}

impl State {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Raised => "raised",
            Self::Cleared => "cleared",
        }
    }
}

impl Topic {
    pub(super) fn of(condition: &Condition) -> Self {
        Self {
            code: condition.code.name().to_owned(),
            group: condition.group.clone(),
            peer: condition.peer.clone(),
            is_of_directory: condition.code == Code::Unprotected
                && condition.object.as_deref() == Some("file:."),
        }
    }
}

impl Alert {
    pub(super) fn raised(node: &str, condition: &Condition, time: Timestamp) -> Self {
        Self {
            topic: Topic::of(condition),
            severity: Severity::of(condition.code),
            state: State::Raised,
            node: node.to_owned(),
            object: condition.object.as_deref().map(one_line),
            message: one_line(&condition.message),
            time,
        }
    }

    pub(super) fn cleared(self, time: Timestamp) -> Self {
        Self {
            state: State::Cleared,
            time,
            ..self
        }
    }

    pub(super) fn test(node: &str) -> Self {
        Self {
            topic: Topic {
                code: "test".into(),
                group: None,
                peer: None,
                is_of_directory: false,
            },
            severity: Severity::Info,
            state: State::Raised,
            node: node.to_owned(),
            object: None,
            message: "nothing is wrong; someone has run `twinlog alerts test`".into(),
            time: Timestamp::now(),
        }
    }

    pub(crate) fn json(&self) -> Json<'_> {
        Json {
            code: &self.topic.code,
            group: self.topic.group.as_deref(),
            peer: self.topic.peer.as_deref(),
            severity: self.severity,
            state: self.state,
            node: &self.node,
            object: self.object.as_deref(),
            message: &self.message,
            time: instant(self.time).to_string(),
        }
    }
}

/// A headline, such as `error: deadlock (shop on beta)` or `cleared: fenced (on alpha)`.
impl fmt::Display for Alert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.state {
            State::Raised => self.severity.name(),
            State::Cleared => self.state.name(),
        };
        write!(f, "{verdict}: {} (", self.topic.code)?;
        if let Some(group) = &self.topic.group {
            write!(f, "{group} ")?;
        }
        write!(f, "on {})", self.node)
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            least: Some(Severity::Warning),
            codes: Vec::new(),
        }
    }
}

impl Filter {
    pub(super) fn passes(&self, alert: &Alert) -> bool {
        self.least.is_some_and(|least| alert.severity >= least)
            || self
                .codes
                .iter()
                .any(|code| code.name() == alert.topic.code)
    }
}

/// A message may quote a server, a peer or a program.
pub(super) fn one_line(text: &str) -> String {
    let mut line = String::new();
    for character in text.trim().chars() {
        match character {
            _ if line.len() >= LONGEST_TEXT_BYTES => return line + "...",
            '\n' | '\t' => line.push(' '),
            _ if character.is_control() => line.extend(character.escape_debug()),
            _ => line.push(character),
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::alerts::journald::message_id;

    #[test]
    fn a_text_becomes_one_bounded_line() {
        assert_eq!(one_line("é\r\nBcc: x\x1b[2J\0\n"), r"é\r Bcc: x\u{1b}[2J\0");
        assert_eq!(one_line(&"é".repeat(9000)).len(), LONGEST_TEXT_BYTES + 3);
    }

    #[test]
    fn the_manual_has_each_code_as_it_is() {
        let manual = include_str!("../../../docs/alerts.md");
        let rows = Code::ALL.iter().flat_map(|&code| {
            let name = code.name();
            let severity = Severity::of(code).name();
            let after = match code.hold_down().as_secs() {
                0 => String::new(),
                seconds => format!(", {seconds} s"),
            };
            [
                format!("| `{name}` | {severity}{after} |"),
                format!("| `{name}` | `{}` |", message_id(name)),
            ]
        });
        let missing: Vec<_> = rows.filter(|row| !manual.contains(row)).collect();
        assert!(missing.is_empty(), "it lacks:\n{}", missing.join("\n"));
    }
}

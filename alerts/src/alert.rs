//! An alert, and what each code means for one.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::json;
use twinlog_config::Filter;
use twinlog_journal::Timestamp;
use twinlog_problems::{AlertLevel, Code, Condition};

/// Bounds the state file, and keeps an alert within one datagram to journald.
const LONGEST_TEXT_BYTES: usize = 2000;

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Raised,
    Cleared,
}

/// What an alert is about. Problems with the same topic are one alert. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Topic {
    /// Text, so that a code from another release can be passed on.
    pub code: String,
    pub group: Option<String>,
    pub peer: Option<String>,
    /// A table can stay unprotected for good, and must not hide that the whole directory has become so.
    pub(crate) is_of_directory: bool,
}

/// Each text is one line with no control character. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alert {
    pub topic: Topic,
    pub severity: AlertLevel,
    pub state: State,
    pub node: String,
    pub object: Option<String>,
    pub message: String,
    pub time: Timestamp,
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
            severity: condition.code.level(),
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
            severity: AlertLevel::Info,
            state: State::Raised,
            node: node.to_owned(),
            object: None,
            message: "nothing is wrong; someone has run `twinlog alerts test`".into(),
            time: Timestamp::now(),
        }
    }

    /// Whether `events` under `[alerts.email]` lets it through.
    pub(super) fn passes(&self, filter: &Filter) -> bool {
        let is_listed = |code: &Code| code.name() == self.topic.code;
        filter.least.is_some_and(|least| self.severity >= least)
            || filter.codes.iter().any(is_listed)
    }

    /// The fields are a promise to users' programs, unlike those of the stored form.
    pub fn json(&self) -> serde_json::Value {
        json!({
            "code": self.topic.code,
            "group": self.topic.group,
            "peer": self.topic.peer,
            "severity": self.severity,
            "state": self.state,
            "node": self.node,
            "object": self.object,
            "message": self.message,
            "time": self.time.instant().to_string(),
        })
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

/// Bounds a text and escapes its control characters, since it may quote a server, a peer or a program.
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

    #[test]
    fn a_text_becomes_one_bounded_line() {
        assert_eq!(one_line("é\r\nBcc: x\x1b[2J\0\n"), r"é\r Bcc: x\u{1b}[2J\0");
        assert_eq!(one_line(&"é".repeat(9000)).len(), LONGEST_TEXT_BYTES + 3);
    }
}

//! Which objects are eligible for replication, and by which group.
//!
//! An object is *journaled* to at most one group. It is *carried* if that group also admits it.
//! Only the primary decides these. A backup learns them from the entries that start and end
//! journaling, and from copies.

mod kind;
mod name;
mod pattern;
mod rules;

use serde::{Deserialize, Serialize};
use twinlog_journal::{ObjectId, Sequence};

pub use self::kind::{KindFacts, StoreKind};
pub use self::name::{ObjectName, printable, printable_path};
pub use self::pattern::Pattern;
pub use self::rules::{Action, GroupIndex, Journaling, Rules, Selection};
use crate::{Alarm, Code, Problems, first_few};

/// In the order of how much they matter, where backups disagree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ObjectState {
    Active,
    CatchingUp,
    Syncing,
    Spilling,
    HeldRetry,
    Held,
    NotJournaled,
    JournalingError,
    Unprotected,
}

impl ObjectState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::CatchingUp => "catching-up",
            Self::Syncing => "syncing",
            Self::Spilling => "spilling",
            Self::HeldRetry => "held-retry",
            Self::Held => "held",
            Self::NotJournaled => "not-journaled",
            Self::JournalingError => "journaling-error",
            Self::Unprotected => "unprotected",
        }
    }
}

/// How an object stands on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub group: Option<String>,
    pub state: ObjectState,
    /// Why it is not active.
    pub reason: Option<String>,
    /// To `group`. It may still not be eligible there.
    pub is_journaled: bool,
}

/// An object under one of its names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub id: ObjectId,
    pub name: String,
    pub standing: Standing,
}

/// The entry by which another group gave an object up. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    pub group: String,
    pub end: Sequence,
}

/// A change to what is journaled, as asked of one group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JournalingCommand {
    pub action: Action,
    /// Absent, it is for all objects.
    pub pattern: Option<Pattern>,
    pub dry_run: bool,
}

impl JournalingCommand {
    pub fn covers(&self, name: &ObjectName) -> bool {
        self.pattern
            .as_ref()
            .is_none_or(|pattern| pattern.matches(name))
    }
}

/// Reports, in each group that shares a store, the objects that it should journal and does not.
pub struct JournalingErrors(Vec<Alarm>);

impl JournalingErrors {
    pub fn new<'a>(groups: impl Iterator<Item = &'a Problems>) -> Self {
        Self(
            groups
                .map(|group| group.alarm(Code::JournalingError))
                .collect(),
        )
    }

    pub fn show(&self, rules: &Rules, objects: &[Listed]) {
        for ((_, selection), alarm) in rules.all().zip(&self.0) {
            let is_error = |Listed { standing, .. }: &&Listed| {
                standing.state == ObjectState::JournalingError
                    && standing.group.as_ref() == Some(&selection.group)
            };
            let names = || objects.iter().filter(is_error).map(|listed| &*listed.name);
            match first_few(names().map(String::from)) {
                all if all.is_empty() => alarm.clear(),
                all => alarm.raise_about(
                    names().next(),
                    format!(
                        "`entries` matches what is not journaled, and so not replicated: {all}. \
                         Run `twinlog audit --repair`"
                    ),
                ),
            }
        }
    }
}

//! A node's view of the pair. Its JSON fields are a promise to users' programs.

mod gather;
mod verdict;

use crate::rehearsal::Rehearsal;
use serde::{Deserialize, Serialize};
use twinlog_problems::{Code, Exit};
use twinlog_replicator::{BackupStatus, OpenCycle};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Primary,
    Backup,
    Fenced,
    Diverged,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    Degraded,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub node: String,
    pub role: Role,
    pub primary: String,
    pub epoch: u32,
    pub health: Health,
    /// It is the primary, is not fenced, and its database is up.
    pub takes_writes: bool,
    pub switch_ready: bool,
    /// Each reason against that.
    pub switch_blockers: Vec<String>,
    /// These two are for a failover to this node, or on the primary to the backup that would lose the least.
    pub failover_loss_seconds: Option<f64>,
    pub drain_seconds: Option<f64>,
    pub problems: Vec<Problem>,
    /// What is worth knowing, but does not affect the health.
    pub notices: Vec<Problem>,
    pub groups: Vec<Group>,
    /// This node's own.
    pub last_rehearsal: Option<Rehearsal>,
}

#[derive(Serialize, Deserialize)]
pub struct Problem {
    pub code: String,
    /// The node that reports it.
    pub node: String,
    /// Absent for a problem of the whole node.
    pub group: Option<String>,
    pub message: String,
}

#[derive(Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub reader: String,
    pub journal_bytes: u64,
    pub last_entry: u64,
    pub backups: Vec<BackupStatus>,
    pub open_cycles: Vec<OpenCycle>,
    /// These three are about this node's own history.
    pub restorable_from: Option<jiff::Timestamp>,
    pub unrestorable: Vec<Stretch>,
    pub history_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Stretch {
    pub from: jiff::Timestamp,
    /// Absent while it lasts.
    pub to: Option<jiff::Timestamp>,
}

impl Health {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Degraded => "degraded",
            Self::Failed => "failed",
        }
    }
}

impl Status {
    /// The verdict, and the code of each problem, on one line.
    pub fn headline(&self) -> String {
        let mut codes = Vec::new();
        for problem in &self.problems {
            if !codes.contains(&&*problem.code) {
                codes.push(&problem.code);
            }
        }
        let codes = (!codes.is_empty()).then(|| format!(" ({})", codes.join(", ").escape_debug()));
        format!(
            "{}: {}{}",
            self.health.name(),
            self.standing(),
            codes.unwrap_or_default()
        )
    }

    pub fn standing(&self) -> String {
        let role = match self.role {
            Role::Primary => "is the primary".to_owned(),
            Role::Backup => format!("is a backup of {}", self.primary),
            Role::Fenced => "is fenced".to_owned(),
            Role::Diverged => format!("has diverged from {}", self.primary),
        };
        format!("{} {role}, epoch {}", self.node, self.epoch)
    }

    pub fn has_failed(&self) -> bool {
        self.health == Health::Failed
    }

    /// What a caller with no key may know.
    pub fn summary(&self) -> serde_json::Value {
        serde_json::json!({ "node": self.node, "role": self.role, "epoch": self.epoch, "health": self.health })
    }

    pub fn exit(&self) -> Exit {
        match self.health {
            Health::Ok => Exit::Fine,
            Health::Degraded => Exit::Degraded,
            Health::Failed => Exit::Failed,
        }
    }

    /// Each group's name with each of its backups.
    pub fn backups(&self) -> impl Iterator<Item = (&str, &BackupStatus)> {
        self.rows()
            .filter_map(|(group, backup)| Some((&*group.name, backup?)))
    }

    /// The same, and once each group that has no backup.
    pub fn rows(&self) -> impl Iterator<Item = (&Group, Option<&BackupStatus>)> {
        self.groups.iter().flat_map(|group| {
            let backups = group.backups.iter().map(Some);
            backups
                .chain(group.backups.is_empty().then_some(None))
                .map(move |backup| (group, backup))
        })
    }

    /// Whether the backups will not catch up until someone acts.
    pub fn is_stuck(&self) -> bool {
        let is_full = |problem: &Problem| problem.code == Code::DiskFull.name();
        self.health == Health::Failed || self.problems.iter().any(is_full)
    }
}

impl Problem {
    pub fn place(&self) -> String {
        let group = self.group.as_ref().map(|group| format!("{group} "));
        format!("({}on {})", group.unwrap_or_default(), self.node)
    }

    pub fn line(&self) -> String {
        format!("{} {}: {}", self.code, self.place(), self.message)
    }
}

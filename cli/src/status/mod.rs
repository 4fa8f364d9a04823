//! A node's view of the pair. Its JSON fields are a promise to users' programs.

mod gather;
mod text;
mod trend;

use serde::{Deserialize, Serialize};
use twinlog_journal::Epoch;
use twinlog_replicator::{BackupStatus, Code, OpenCycle};

pub(crate) use self::trend::Trends;
use crate::failure::Exit;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    Primary,
    Backup,
    Fenced,
    Diverged,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Health {
    Ok,
    Degraded,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    node: String,
    role: Role,
    primary: String,
    epoch: u32,
    health: Health,
    /// It is the primary, is not fenced, and its database is up.
    takes_writes: bool,
    switch_ready: bool,
    /// Each reason against that.
    switch_blockers: Vec<String>,
    /// These two are for a failover to this node, or on the primary to the backup that would lose the least.
    failover_loss_seconds: Option<f64>,
    drain_seconds: Option<f64>,
    problems: Vec<Problem>,
    /// What is worth knowing, but does not affect the health.
    notices: Vec<Problem>,
    groups: Vec<Group>,
}

#[derive(Serialize, Deserialize)]
struct Problem {
    code: String,
    /// The node that reports it.
    node: String,
    /// Absent for a problem of the whole node.
    group: Option<String>,
    message: String,
}

#[derive(Serialize, Deserialize)]
struct Group {
    name: String,
    reader: String,
    journal_bytes: u64,
    last_entry: u64,
    backups: Vec<BackupStatus>,
    open_cycles: Vec<OpenCycle>,
}

impl Status {
    pub(crate) fn primary(&self) -> &str {
        &self.primary
    }

    pub(crate) fn epoch(&self) -> Epoch {
        Epoch(self.epoch)
    }

    pub(crate) fn takes_writes(&self) -> bool {
        self.takes_writes
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.health == Health::Failed
    }

    /// What a caller with no key may know.
    pub(crate) fn summary(&self) -> serde_json::Value {
        serde_json::json!({ "node": self.node, "role": self.role, "epoch": self.epoch, "health": self.health })
    }

    pub(crate) fn exit(&self) -> Exit {
        match self.health {
            Health::Ok => Exit::Fine,
            Health::Degraded => Exit::Degraded,
            Health::Failed => Exit::Failed,
        }
    }

    /// Each group's name with each of its backups.
    pub(crate) fn backups(&self) -> impl Iterator<Item = (&str, &BackupStatus)> {
        self.rows()
            .filter_map(|(group, backup)| Some((&*group.name, backup?)))
    }

    /// The same, and once each group that has no backup.
    fn rows(&self) -> impl Iterator<Item = (&Group, Option<&BackupStatus>)> {
        self.groups.iter().flat_map(|group| {
            let backups = group.backups.iter().map(Some);
            backups
                .chain(group.backups.is_empty().then_some(None))
                .map(move |backup| (group, backup))
        })
    }

    /// Whether the backups will not catch up until someone acts.
    pub(crate) fn is_stuck(&self) -> bool {
        let is_full = |problem: &Problem| problem.code == Code::DiskFull.name();
        self.health == Health::Failed || self.problems.iter().any(is_full)
    }
}

impl Problem {
    fn place(&self) -> String {
        let group = self.group.as_ref().map(|group| format!("{group} "));
        format!("({}on {})", group.unwrap_or_default(), self.node)
    }

    fn line(&self) -> String {
        format!("{} {}: {}", self.code, self.place(), self.message)
    }
}

//! A node's view of the pair. Its JSON fields are a promise to users' programs.

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use serde::{Deserialize, Serialize};
use twinlog_replicator::{BackupStatus, Code, CycleState, GroupStatus, Node, OpenCycle, Severity};

use crate::failure::Exit;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    Primary,
    Backup,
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
    switch_ready: bool,
    /// Each reason against that.
    switch_blockers: Vec<String>,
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
    group: String,
    message: String,
}

#[derive(Serialize, Deserialize)]
struct Group {
    name: String,
    reader: String,
    journal_bytes: u64,
    backups: Vec<BackupStatus>,
    open_cycles: Vec<OpenCycle>,
}

impl Status {
    pub(crate) fn new(node: &Node, mut groups: Vec<GroupStatus>) -> Self {
        let mut found = Vec::from_iter(groups.iter_mut().flat_map(|g| g.problems.drain(..)));
        found.sort_by_key(|problem| std::cmp::Reverse(problem.severity));
        let health = match found.first().map(|worst| worst.severity) {
            Some(Severity::Failed) => Health::Failed,
            Some(Severity::Degraded) => Health::Degraded,
            Some(Severity::Notice) | None => Health::Ok,
        };
        let diverged = Code::Diverged.name();
        let role = if node.is_primary() {
            Role::Primary
        } else if found
            .iter()
            .any(|p| p.code == diverged && p.node == node.name)
        {
            Role::Diverged
        } else {
            Role::Backup
        };
        let notices = found.split_off(found.partition_point(|p| p.severity > Severity::Notice));
        let mut switch_blockers = Vec::from_iter(
            found
                .iter()
                .map(|p| format!("{} ({} on {}): {}", p.code, p.group, p.node, p.message)),
        );
        if groups.iter().all(|group| group.backups.is_empty()) {
            switch_blockers.push("there is no backup".into());
        }
        Self {
            node: node.name.clone(),
            role,
            primary: node.primary.name.clone(),
            epoch: node.epoch.0,
            health,
            switch_ready: switch_blockers.is_empty(),
            switch_blockers,
            problems: found.into_iter().map(Problem::from).collect(),
            notices: notices.into_iter().map(Problem::from).collect(),
            groups: groups.into_iter().map(Group::from).collect(),
        }
    }

    pub(crate) fn primary(&self) -> &str {
        &self.primary
    }

    pub(crate) fn exit(&self) -> Exit {
        match self.health {
            Health::Ok => Exit::Fine,
            Health::Degraded => Exit::Degraded,
            Health::Failed => Exit::Failed,
        }
    }

    /// Whether the backups will not catch up until someone acts.
    pub(crate) fn is_stuck(&self) -> bool {
        let is_full = |problem: &Problem| problem.code == Code::DiskFull.name();
        self.health == Health::Failed || self.problems.iter().any(is_full)
    }

    /// The verdict first, then the groups, then what to do.
    pub(crate) fn text(&self) -> String {
        let health = match self.health {
            Health::Ok => "ok",
            Health::Degraded => "degraded",
            Health::Failed => "failed",
        };
        let role = match self.role {
            Role::Primary => "is the primary".to_owned(),
            Role::Backup => format!("is a backup of {}", self.primary),
            Role::Diverged => format!("has diverged from {}", self.primary),
        };
        let readiness = match (self.switch_ready, &self.problems[..]) {
            (true, _) => "ready to switch",
            (false, []) => "not ready to switch: there is no backup",
            (false, _) => "not ready to switch, because of the problems below",
        };
        let verdict = format!(
            "{health}: {} {role}, epoch {}\n{readiness}",
            self.node, self.epoch
        );
        let mut parts = vec![verdict, self.table()];
        let cycles = String::from_iter(self.groups.iter().flat_map(Group::cycle_lines));
        parts.extend((!cycles.is_empty()).then(|| format!("Open transactions:{cycles}")));
        for (heading, list) in [("Problems", &self.problems), ("Notices", &self.notices)] {
            if !list.is_empty() {
                parts.push(format!("{heading}:{}", lines(list)));
            }
        }
        parts.join("\n\n")
    }

    /// One line for each problem, each beginning with a line break.
    pub(crate) fn problem_lines(&self) -> String {
        lines(&self.problems)
    }

    fn table(&self) -> String {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header([
            "GROUP",
            "BACKUP",
            "LINK",
            "UNSHIPPED",
            "UNAPPLIED",
            "LAG",
            "JOURNAL",
            "READER",
        ]);
        for group in &self.groups {
            let mut backups = Vec::from_iter(group.backups.iter().map(backup_cells));
            if backups.is_empty() {
                backups.push(["none", "-", "-", "-", "-"].map(String::from));
            }
            for cells in backups {
                let journal = ByteSize(group.journal_bytes).display().iec().to_string();
                let row = [group.name.clone()].into_iter().chain(cells);
                table.add_row(Vec::from_iter(row.chain([journal, group.reader.clone()])));
            }
        }
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((0, 2));
            if (3..=6).contains(&index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.trim_fmt()
    }
}

impl Group {
    fn cycle_lines(&self) -> impl Iterator<Item = String> {
        self.open_cycles.iter().map(|open| {
            let state = match open.state {
                CycleState::Open => "open",
                CycleState::Deadlocked => "deadlocked",
            };
            let holder = open.holder.as_ref().map(|holder| format!("; {holder}"));
            let (applied, all) = (open.applied_entries, open.entries);
            format!(
                "\n  {} ({}): {state}, {applied} of {all} entries applied{}",
                open.id,
                self.name,
                holder.unwrap_or_default()
            )
        })
    }
}

fn backup_cells(backup: &BackupStatus) -> [String; 5] {
    let known = |figure: Option<String>| figure.unwrap_or_else(|| "?".into());
    [
        backup.node.clone(),
        if backup.connected { "up" } else { "down" }.to_owned(),
        known(backup.unshipped_entries.map(|count| count.to_string())),
        known(backup.unapplied_entries.map(|count| count.to_string())),
        known(backup.lag_seconds.map(|lag| format!("{lag:.1} s"))),
    ]
}

fn lines(problems: &[Problem]) -> String {
    let line = |p: &Problem| format!("\n  {} ({} on {}): {}", p.code, p.group, p.node, p.message);
    problems.iter().map(line).collect()
}

impl From<twinlog_replicator::Problem> for Problem {
    fn from(problem: twinlog_replicator::Problem) -> Self {
        Self {
            code: problem.code,
            node: problem.node,
            group: problem.group,
            message: problem.message,
        }
    }
}

impl From<GroupStatus> for Group {
    fn from(group: GroupStatus) -> Self {
        Self {
            name: group.name,
            reader: group.reader.name().to_owned(),
            journal_bytes: group.journal_bytes,
            backups: group.backups,
            open_cycles: group.open_cycles,
        }
    }
}

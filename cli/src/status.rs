//! A node's view of the pair. Its JSON fields are a promise to users' programs.

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use serde::{Deserialize, Serialize};
use twinlog_journal::Epoch;
use twinlog_replicator::{BackupStatus, Code, CycleState, GroupStatus, OpenCycle, Severity};

use crate::daemon::Daemon;
use crate::duty::Writes;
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
    pub(crate) fn of(daemon: &Daemon) -> Self {
        let (duty, stored) = (daemon.duty(), daemon.role());
        let mut groups = Vec::from_iter(
            duty.iter()
                .flat_map(|duty| &duty.groups)
                .map(twinlog_replicator::Group::status),
        );
        let mut found = daemon.problems.list();
        found.extend(groups.iter_mut().flat_map(|group| group.problems.drain(..)));
        found.sort_by_key(|problem| std::cmp::Reverse(problem.severity));
        let health = match found.first().map(|worst| worst.severity) {
            Some(Severity::Failed) => Health::Failed,
            Some(Severity::Degraded) => Health::Degraded,
            Some(Severity::Notice) | None => Health::Ok,
        };
        let (node, primary) = (stored.node, stored.term.primary);
        let role = match &duty {
            Some(duty) if duty.writes() == Writes::Taken => Role::Primary,
            _ if node != primary
                && found.iter().any(|p| p.is(Code::Diverged) && p.node == node) =>
            {
                Role::Diverged
            }
            Some(duty) if !duty.is_primary() => Role::Backup,
            _ => Role::Fenced,
        };
        let notices = found.split_off(found.partition_point(|p| p.severity > Severity::Notice));
        let blocking = found
            .iter()
            .chain(notices.iter().filter(|p| p.is(Code::NotPromotable)));
        let mut switch_blockers = Vec::from_iter(blocking.map(|p| Problem::from(p.clone()).line()));
        if role == Role::Fenced && switch_blockers.is_empty() {
            switch_blockers.push("a switch is under way".into());
        } else if duty.is_some() && groups.iter().all(|group| group.backups.is_empty()) {
            switch_blockers.push("there is no backup".into());
        }
        // What is not being journaled is of an unknown age.
        let is_blind = found.iter().any(|p| {
            p.node == primary
                && [Code::StoreDown, Code::CaptureFailed]
                    .into_iter()
                    .any(|code| p.is(code))
        });
        for backup in groups
            .iter_mut()
            .flat_map(|group| &mut group.backups)
            .filter(|_| is_blind)
        {
            backup.failover_loss_seconds = None;
        }
        let candidates = if node == primary {
            daemon.local.partners()
        } else {
            vec![&*node]
        };
        let outlooks = candidates
            .into_iter()
            .map(|candidate| outlook(&groups, candidate));
        let loss = |(loss, _): &(Option<f64>, _)| loss.unwrap_or(f64::INFINITY);
        let (failover_loss_seconds, drain_seconds) = outlooks
            .min_by(|one, other| loss(one).total_cmp(&loss(other)))
            .unwrap_or_default();
        Self {
            node,
            role,
            primary,
            epoch: stored.term.epoch.0,
            health,
            takes_writes: duty.is_some_and(|duty| duty.takes_writes()),
            switch_ready: switch_blockers.is_empty(),
            switch_blockers,
            failover_loss_seconds,
            drain_seconds,
            problems: found.into_iter().map(Problem::from).collect(),
            notices: notices.into_iter().map(Problem::from).collect(),
            groups: groups.into_iter().map(Group::from).collect(),
        }
    }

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

    /// Whether the backups will not catch up until someone acts.
    pub(crate) fn is_stuck(&self) -> bool {
        let is_full = |problem: &Problem| problem.code == Code::DiskFull.name();
        self.health == Health::Failed || self.problems.iter().any(is_full)
    }

    /// The verdict, and the code of each problem, on one line.
    pub(crate) fn headline(&self) -> String {
        let mut codes = Vec::new();
        for problem in &self.problems {
            if !codes.contains(&&*problem.code) {
                codes.push(&problem.code);
            }
        }
        let codes = (!codes.is_empty()).then(|| format!(" ({})", codes.join(", ").escape_debug()));
        self.verdict() + &codes.unwrap_or_default()
    }

    fn verdict(&self) -> String {
        let health = match self.health {
            Health::Ok => "ok",
            Health::Degraded => "degraded",
            Health::Failed => "failed",
        };
        let role = match self.role {
            Role::Primary => "is the primary".to_owned(),
            Role::Backup => format!("is a backup of {}", self.primary),
            Role::Fenced => "is fenced".to_owned(),
            Role::Diverged => format!("has diverged from {}", self.primary),
        };
        format!("{health}: {} {role}, epoch {}", self.node, self.epoch)
    }

    /// The verdict first, then the groups, then what to do.
    pub(crate) fn text(&self) -> String {
        let readiness = match (&self.switch_blockers[..], &self.problems[..]) {
            ([], _) => "ready to switch".to_owned(),
            ([only], []) if self.notices.is_empty() => format!("not ready to switch: {only}"),
            _ => "not ready to switch, because of what is listed below".to_owned(),
        };
        let mut verdict = format!("{}\n{readiness}", self.verdict());
        if let Some(loss) = self.failover_loss_seconds {
            verdict += &format!("\na failover now would lose {loss:.1} s of changes");
            verdict.extend(
                self.drain_seconds
                    .map(|drain| format!(", and need {drain:.1} s to drain")),
            );
        }
        let mut parts = vec![verdict];
        parts.extend((!self.groups.is_empty()).then(|| self.table()));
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

/// What a failover to a node would lose and need, by its worst group.
fn outlook(groups: &[GroupStatus], node: &str) -> (Option<f64>, Option<f64>) {
    let worst = |figure: fn(&BackupStatus) -> Option<f64>| {
        let own = groups
            .iter()
            .flat_map(|group| &group.backups)
            .filter(|backup| backup.node == node);
        own.map(figure)
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .reduce(f64::max)
    };
    (
        worst(|backup| backup.failover_loss_seconds),
        worst(|backup| backup.drain_seconds),
    )
}

fn lines(problems: &[Problem]) -> String {
    problems
        .iter()
        .map(|problem| format!("\n  {}", problem.line()))
        .collect()
}

impl Problem {
    fn line(&self) -> String {
        let group = self
            .group
            .as_ref()
            .map(|group| format!("{group} "))
            .unwrap_or_default();
        format!("{} ({group}on {}): {}", self.code, self.node, self.message)
    }
}

impl From<twinlog_replicator::Problem> for Problem {
    fn from(problem: twinlog_replicator::Problem) -> Self {
        Self {
            code: problem.code,
            node: problem.node,
            group: Some(problem.group).filter(|group| !group.is_empty()),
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
            last_entry: group.last_entry.0,
            backups: group.backups,
            open_cycles: group.open_cycles,
        }
    }
}

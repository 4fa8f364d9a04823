//! How a daemon comes by its status.

use twinlog_problems::{Code, Severity};
use twinlog_replicator::{BackupStatus, GroupStatus};

use super::{Group, Health, Problem, Role, Status};
use crate::Daemon;
use crate::active_role::Writes;

impl Status {
    pub(crate) fn of(daemon: &Daemon) -> Self {
        let active = daemon.active();
        let stored = daemon.role();
        let running = active.iter().flat_map(|active| &active.groups);
        let mut groups: Vec<_> = running.map(|group| group.status()).collect();
        let mut found = daemon.problems.list();
        found.extend(groups.iter_mut().flat_map(|group| group.problems.drain(..)));
        found.sort_by_key(|problem| std::cmp::Reverse(problem.severity));
        let health = match found.first().map(|worst| worst.severity) {
            Some(Severity::Failed) => Health::Failed,
            Some(Severity::Degraded) => Health::Degraded,
            Some(Severity::Notice) | None => Health::Ok,
        };
        let node = stored.node;
        let primary = stored.epoch.primary;
        let has = |node: &str, code| found.iter().any(|it| it.node == node && it.is(code));
        // What is not being journaled is of an unknown age.
        if has(&primary, Code::StoreDown) || has(&primary, Code::CaptureFailed) {
            for backup in groups.iter_mut().flat_map(|group| &mut group.backups) {
                backup.failover_loss_seconds = None;
            }
        }
        let role = match &active {
            Some(active) if active.writes() == Writes::Taken => Role::Primary,
            _ if node != primary && has(&node, Code::Diverged) => Role::Diverged,
            Some(active) if !active.is_primary() => Role::Backup,
            _ => Role::Fenced,
        };
        let notices = found.split_off(found.partition_point(|p| p.severity > Severity::Notice));
        let unfit = notices.iter().filter(|it| it.is(Code::NotPromotable));
        let blocking = found.iter().chain(unfit).cloned();
        let mut switch_blockers: Vec<_> = blocking.map(|it| Problem::from(it).line()).collect();
        if role == Role::Fenced && switch_blockers.is_empty() {
            switch_blockers.push("a switch is under way".into());
        } else if active.is_some() && groups.iter().all(|group| group.backups.is_empty()) {
            switch_blockers.push("there is no backup".into());
        }
        let candidates = if node == primary {
            daemon.local.partners()
        } else {
            vec![&*node]
        };
        let outlooks = candidates.into_iter().map(|it| outlook(&groups, it));
        let loss = |(loss, _): &(Option<f64>, _)| loss.unwrap_or(f64::INFINITY);
        let (failover_loss_seconds, drain_seconds) = outlooks
            .min_by(|one, other| loss(one).total_cmp(&loss(other)))
            .unwrap_or_default();
        Self {
            node,
            role,
            primary,
            epoch: stored.epoch.number.0,
            health,
            takes_writes: active.is_some_and(|active| active.takes_writes()),
            switch_ready: switch_blockers.is_empty(),
            switch_blockers,
            failover_loss_seconds,
            drain_seconds,
            problems: found.into_iter().map(Problem::from).collect(),
            notices: notices.into_iter().map(Problem::from).collect(),
            groups: groups.into_iter().map(Group::from).collect(),
        }
    }
}

/// What a failover to a node would lose and need, by its worst group.
fn outlook(groups: &[GroupStatus], node: &str) -> (Option<f64>, Option<f64>) {
    let worst = |figure: fn(&BackupStatus) -> Option<f64>| {
        let backups = groups.iter().flat_map(|group| &group.backups);
        let figures: Option<Vec<_>> = backups.filter(|it| it.node == node).map(figure).collect();
        figures?.into_iter().reduce(f64::max)
    };
    (
        worst(|backup| backup.failover_loss_seconds),
        worst(|backup| backup.drain_seconds),
    )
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

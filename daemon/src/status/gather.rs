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
        let mut groups: Vec<_> = active
            .iter()
            .flat_map(|active| &active.groups)
            .map(twinlog_replicator::Group::status)
            .collect();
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
        let role = match &active {
            Some(active) if active.writes() == Writes::Taken => Role::Primary,
            _ if node != primary
                && found.iter().any(|p| p.is(Code::Diverged) && p.node == node) =>
            {
                Role::Diverged
            }
            Some(active) if !active.is_primary() => Role::Backup,
            _ => Role::Fenced,
        };
        let notices = found.split_off(found.partition_point(|p| p.severity > Severity::Notice));
        let blocking = found
            .iter()
            .chain(notices.iter().filter(|p| p.is(Code::NotPromotable)));
        let mut switch_blockers: Vec<_> =
            blocking.map(|p| Problem::from(p.clone()).line()).collect();
        if role == Role::Fenced && switch_blockers.is_empty() {
            switch_blockers.push("a switch is under way".into());
        } else if active.is_some() && groups.iter().all(|group| group.backups.is_empty()) {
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

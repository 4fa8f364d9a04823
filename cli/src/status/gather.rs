//! How a daemon comes by its status.

use twinlog_replicator::{BackupStatus, Code, GroupStatus, Severity};

use super::{Group, Health, Problem, Role, Status};
use crate::daemon::Daemon;
use crate::duty::Writes;

impl Status {
    pub(crate) fn of(daemon: &Daemon) -> Self {
        let duty = daemon.duty();
        let stored = daemon.role();
        let mut groups: Vec<_> = duty
            .iter()
            .flat_map(|duty| &duty.groups)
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
        let primary = stored.term.primary;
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
        let mut switch_blockers: Vec<_> =
            blocking.map(|p| Problem::from(p.clone()).line()).collect();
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

//! How a daemon comes by its status.

use twinlog_journal::Timestamp;
use twinlog_problems::Code;
use twinlog_replicator::GroupStatus;

use super::verdict::Evidence;
use super::{Group, Problem, Role, Status};
use crate::Daemon;
use crate::active_role::Writes;

impl Status {
    pub(crate) fn of(daemon: &Daemon) -> Self {
        let active = daemon.active();
        let stored = daemon.role();
        let running = active.iter().flat_map(|active| &active.groups);
        let mut groups: Vec<_> = running.map(|group| group.status()).collect();
        let mut problems = daemon.problems.list();
        problems.extend(groups.iter_mut().flat_map(|group| group.problems.drain(..)));

        let node = stored.node;
        let primary = stored.epoch.primary;
        let has_diverged = problems
            .iter()
            .any(|it| it.node == node && it.is(Code::Diverged));
        let role = match &active {
            Some(active) if active.writes() == Writes::Taken => Role::Primary,
            _ if node != primary && has_diverged => Role::Diverged,
            Some(active) if !active.is_primary() => Role::Backup,
            _ => Role::Fenced,
        };
        let configured = daemon.local.config.groups.iter();
        let journaled = configured.filter(|(_, nodes)| {
            nodes
                .get(&primary)
                .is_some_and(|it| it.capture.journals_changes())
        });
        let evidence = Evidence {
            node: &node,
            role,
            groups: &groups,
            journaled: journaled.map(|(name, _)| &**name).collect(),
            candidates: if node == primary {
                daemon.local.partners()
            } else {
                vec![&node]
            },
            problems,
        };
        let verdict = evidence.weigh();
        Self {
            node,
            role,
            primary,
            epoch: stored.epoch.number.0,
            health: verdict.health,
            takes_writes: active.is_some_and(|active| active.takes_writes()),
            switch_ready: verdict.switch_blockers.is_empty(),
            switch_blockers: verdict.switch_blockers,
            failover_loss_seconds: verdict.loss_seconds,
            drain_seconds: verdict.drain_seconds,
            problems: verdict.problems,
            notices: verdict.notices,
            groups: groups.into_iter().map(Group::from).collect(),
            last_rehearsal: *daemon.last_rehearsal.lock(),
        }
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
        let history = group.history.as_ref();
        let stretches = history.iter().flat_map(|it| &it.unrestorable);
        Self {
            restorable_from: history
                .and_then(|it| it.restorable_from)
                .map(Timestamp::instant),
            unrestorable: stretches
                .map(|it| super::Stretch {
                    from: it.from.instant(),
                    to: it.to.map(Timestamp::instant),
                })
                .collect(),
            history_bytes: history.map(|it| it.bytes),
            name: group.name,
            reader: group.reader.name().to_owned(),
            journal_bytes: group.journal_bytes,
            last_entry: group.last_entry.0,
            backups: group.backups,
            open_cycles: group.open_cycles,
        }
    }
}

//! Decides the health, whether a switch is possible, and what a failover would lose. No other place does.
//!
//! `ok` needs evidence: a heartbeat of every store must have reached each backup. The lack of an alarm is not enough.

use twinlog_problems::{Code, Problem, Severity};
use twinlog_replicator::{BackupStatus, GroupStatus};

use super::{Health, Role};

/// All that the verdict rests on.
pub(super) struct Evidence<'a> {
    pub(super) node: &'a str,
    pub(super) role: Role,
    /// The running ones.
    pub(super) groups: &'a [GroupStatus],
    /// Those that journal changes, and so have heartbeats.
    pub(super) journaled: Vec<&'a str>,
    /// The nodes that a failover from here is about.
    pub(super) candidates: Vec<&'a str>,
    pub(super) problems: Vec<Problem>,
}

pub(super) struct Verdict {
    pub(super) health: Health,
    pub(super) problems: Vec<super::Problem>,
    pub(super) notices: Vec<super::Problem>,
    pub(super) switch_blockers: Vec<String>,
    pub(super) loss_seconds: Option<f64>,
    pub(super) drain_seconds: Option<f64>,
}

impl Evidence<'_> {
    pub(super) fn weigh(mut self) -> Verdict {
        if self
            .problems
            .iter()
            .all(|it| it.severity == Severity::Notice)
        {
            self.problems.extend(self.missing_heartbeat());
        }
        let mut problems = std::mem::take(&mut self.problems);
        problems.sort_by_key(|problem| std::cmp::Reverse(problem.severity));
        let health = match problems.first().map(|worst| worst.severity) {
            Some(Severity::Failed) => Health::Failed,
            Some(Severity::Degraded) => Health::Degraded,
            Some(Severity::Notice) | None => Health::Ok,
        };
        let notices =
            problems.split_off(problems.partition_point(|it| it.severity > Severity::Notice));
        let faults = notices
            .iter()
            .filter(|it| it.is(Code::NotPromotable) || it.is(Code::CheckFailed));
        let blocking = problems.iter().chain(faults).cloned();
        let mut switch_blockers: Vec<_> =
            blocking.map(|it| super::Problem::from(it).line()).collect();
        if self.role == Role::Fenced && switch_blockers.is_empty() {
            switch_blockers.push("a switch is under way".into());
        } else if self.role == Role::Primary && self.groups.iter().all(|it| it.backups.is_empty()) {
            switch_blockers.push("there is no backup".into());
        }
        let outlooks = self.candidates.iter().map(|node| {
            (
                self.worst(node, |it| it.failover_loss_seconds),
                self.worst(node, |it| it.drain_seconds),
            )
        });
        let loss = |(loss, _): &(Option<f64>, _)| loss.unwrap_or(f64::INFINITY);
        let best = outlooks.min_by(|one, other| loss(one).total_cmp(&loss(other)));
        let (loss_seconds, drain_seconds) = best.unwrap_or_default();
        Verdict {
            health,
            problems: problems.into_iter().map(super::Problem::from).collect(),
            notices: notices.into_iter().map(super::Problem::from).collect(),
            switch_blockers,
            loss_seconds,
            drain_seconds,
        }
    }

    fn missing_heartbeat(&self) -> Option<Problem> {
        let mut groups = self
            .groups
            .iter()
            .filter(|group| self.journaled.contains(&&*group.name));
        groups.find_map(|group| {
            let mut backups = group
                .backups
                .iter()
                .filter(|it| self.candidates.contains(&&*it.node));
            let backup = backups.find(|it| it.failover_loss_seconds.is_none())?;
            let message = format!(
                "no heartbeat has reached {} yet; `twinlog wait` returns when one has",
                backup.node
            );
            Some(Problem::new(Code::Syncing, self.node, &group.name, message))
        })
    }

    /// A figure of that node's worst group.
    fn worst(&self, node: &str, figure: fn(&BackupStatus) -> Option<f64>) -> Option<f64> {
        let backups = self.groups.iter().flat_map(|group| &group.backups);
        let figures: Option<Vec<_>> = backups.filter(|it| it.node == node).map(figure).collect();
        figures?.into_iter().reduce(f64::max)
    }
}

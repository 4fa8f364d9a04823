//! Tells the operator about deadlocks, and about who can end them.

use std::collections::BTreeMap;

use twinlog_journal::{Body, CycleId, Mark};

use super::work_log::{Open, WorkLog};
use crate::{Alarm, Code, Problems};

#[derive(Clone, Copy)]
pub(super) enum Cause {
    FullWorkLog,
    Lock,
}

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Commit,
    Rollback,
}

impl Outcome {
    /// What an entry says of a cycle's end, if anything.
    pub(super) fn of(wanted: CycleId, body: &Body<'_>) -> Option<Self> {
        match *body {
            Body::Commit { cycle, .. } if cycle == wanted => Some(Self::Commit),
            Body::Rollback { cycle, .. } if cycle.id == wanted && cycle.savepoint.is_none() => {
                Some(Self::Rollback)
            }
            Body::Mark(Mark::Abandon(_)) => Some(Self::Rollback),
            _ => None,
        }
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Commit => ("commit", "applied in its turn"),
            Self::Rollback => ("rollback", "discarded"),
        }
    }
}

pub(super) struct Deadlocks {
    /// Those with no outcome yet.
    unresolved: BTreeMap<u64, Cause>,
    deadlock: Alarm,
    resolved: Alarm,
}

fn describe(id: CycleId, open: &Open, cause: Cause) -> String {
    let holder = open.holder.as_ref().map(|holder| format!(" ({holder})"));
    let cause = match cause {
        Cause::FullWorkLog => "filled the work log",
        Cause::Lock => "held a lock on the backup that other changes needed",
    };
    format!(
        "the open transaction {}{} {cause}",
        id.0,
        holder.unwrap_or_default()
    )
}

impl Deadlocks {
    pub(super) fn new(problems: &Problems) -> Self {
        Self {
            unresolved: BTreeMap::new(),
            deadlock: problems.alarm(Code::Deadlock),
            resolved: problems.alarm(Code::DeadlockResolved),
        }
    }

    pub(super) fn begin(
        &mut self,
        log: &WorkLog,
        id: CycleId,
        cause: Cause,
        ahead: Option<Outcome>,
    ) {
        match ahead.map(Outcome::words).zip(log.get(id)) {
            Some(((outcome, fate), open)) => self.resolved.raise(format!(
                "{}; its {outcome} was found ahead in the journal, so it is {fate}",
                describe(id, open, cause)
            )),
            None => {
                self.unresolved.insert(id.0, cause);
                self.show(log);
            }
        }
    }

    /// The cycle has left the work log.
    pub(super) fn end(&mut self, log: &WorkLog, id: CycleId, open: &Open, outcome: Outcome) {
        if let Some(&cause) = self.unresolved.get(&id.0) {
            let (outcome, fate) = outcome.words();
            let what = describe(id, open, cause);
            self.resolved
                .raise(format!("{what}; its {outcome} has come, so it is {fate}"));
        }
        self.show(log);
    }

    pub(super) fn show(&mut self, log: &WorkLog) {
        self.unresolved
            .retain(|&id, _| log.get(CycleId(id)).is_some());
        let each = self
            .unresolved
            .iter()
            .filter_map(|(&id, &cause)| Some(describe(CycleId(id), log.get(CycleId(id))?, cause)));
        match each.collect::<Vec<_>>().join("; ") {
            all if all.is_empty() => self.deadlock.clear(),
            all => self.deadlock.raise(format!(
                "{all}. It is parked, and other commits go on; this clears when it commits or \
                 rolls back on the primary"
            )),
        }
    }
}

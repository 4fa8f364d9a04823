//! What a store is given to rebuild itself: a base, and its entries from there to the instant.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use twinlog_journal::{Body, Entry, ObjectId, Sequence};

use super::locate::unrestorable;
use super::scan::HORIZON;
use crate::history::{Base, Line};
use crate::resync::SyncStatesSettings;
use crate::{
    AfterCheckpoint, ApplyContext, Backlog, Cancel, Error, Problems, Replica, Salvage,
    SalvageSettings, StoreKind, SyncStates,
};

/// One object's failure costs a replay one recovery. This many in a row with no progress end it.
const MOST_RECOVERIES: u32 = 100;

type Report = dyn Fn(&str, u64, u64) + Send + Sync;

/// A command's way to follow long work, and to end it.
#[derive(Clone)]
pub struct Monitor {
    pub cancel: Cancel,
    report: Arc<Report>,
}

impl Monitor {
    /// `report` is told of the task, how much of it is done, and how much there is.
    pub fn new(cancel: Cancel, report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Self {
            cancel,
            report: Arc::new(report),
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        self.cancel.check()
    }

    pub fn report(&self, task: &str, done: u64, total: u64) {
        (self.report)(task, done, total);
    }
}

pub struct Replay {
    pub store: StoreKind,
    pub base: Base,
    /// The store's bases after that, oldest first.
    pub later: Vec<Base>,
    /// The last entry to replay.
    pub through: Sequence,
    pub monitor: Monitor,
    line: Line,
    backlog: Backlog,
}

impl Replay {
    pub(super) fn new(
        line: &Line,
        store: StoreKind,
        base: Base,
        later: Vec<Base>,
        through: Sequence,
        backlog: Backlog,
        monitor: &Monitor,
    ) -> Self {
        Self {
            store,
            base,
            later,
            through,
            monitor: monitor.clone(),
            line: line.clone(),
            backlog,
        }
    }

    pub fn line(&self) -> &Line {
        &self.line
    }

    /// The refusal for what only a copy could have brought.
    pub fn unrestorable(&self, reason: &str) -> Error {
        unrestorable(
            reason,
            self.later
                .iter()
                .find(|base| base.span().exact_from > self.through),
        )
    }

    /// Visits the store's entries after one and up to another. `task` is what the user is told.
    pub fn scan(
        &self,
        task: &str,
        after: Sequence,
        through: Sequence,
        mut visit: impl FnMut(Sequence, &Entry<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let stopped = self.walk(task, after, through, |sequence, entry| {
            visit(sequence, entry).map(ControlFlow::Continue)
        });
        stopped.map(drop)
    }

    /// The objects whose journaling starts a moment after the instant.
    pub fn about_to_start(&self) -> Result<BTreeSet<ObjectId>, Error> {
        let mut objects = BTreeSet::new();
        let mut first_time = None;
        let scanned = self
            .backlog
            .through(Sequence::MAX)
            .scan(self.through, |_, entry| {
                self.monitor.check()?;
                if let Body::Start { object, .. } = entry.body {
                    objects.insert(object);
                }
                let is_far = entry.time.since(*first_time.get_or_insert(entry.time)) > HORIZON;
                Ok(if is_far || matches!(entry.body, Body::Takeover { .. }) {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            });
        scanned
            .map(|_| objects)
            .map_err(|error| self.line.explain(error))
    }

    /// False if `visit` has stopped it.
    fn walk(
        &self,
        task: &str,
        after: Sequence,
        through: Sequence,
        mut visit: impl FnMut(Sequence, &Entry<'_>) -> Result<ControlFlow<()>, Error>,
    ) -> Result<bool, Error> {
        const REPORT_EVERY: u64 = 4096;
        let start = self.base.span().replay_after;
        let mut reported = after;
        let mut is_stopped = false;
        let reached = self
            .backlog
            .through(through)
            .scan(after, |sequence, entry| {
                self.monitor.check()?;
                if sequence.since(reported) >= REPORT_EVERY {
                    reported = sequence;
                    self.monitor
                        .report(task, sequence.since(start), self.through.since(start));
                }
                visit(sequence, entry).inspect(|flow| is_stopped = flow.is_break())
            });
        match reached.map_err(|error| self.line.explain(error))? {
            reached if is_stopped || reached >= through => Ok(!is_stopped),
            reached => {
                Err(self.unrestorable(&format!("the journal lacks what follows entry {reached}")))
            }
        }
    }

    /// What a replica of the clone is opened with. It keeps its sync states in `directory`, and copies nothing.
    pub fn context(&self, directory: &Path) -> Result<ApplyContext, Error> {
        let problems = Problems::of_node("");
        let settings = SyncStatesSettings {
            store: self.store,
            directory: directory.to_owned(),
            limit_bytes: 0,
            segment_bytes: 1 << 20,
            auto_repair: true,
        };
        let salvage = SalvageSettings {
            directory: directory.join("saved"),
            folders_lock: Arc::default(),
            group: String::new(),
            limit_bytes: 0,
        };
        Ok(ApplyContext {
            states: Arc::new(SyncStates::open(
                settings,
                None,
                None,
                &problems,
                Default::default(),
            )?),
            salvage: Salvage::open(salvage, &problems),
            cancel: self.monitor.cancel.clone(),
            problems,
        })
    }

    /// Brings a replica from where it has recorded up to `through`, as its applier would. An object that does not
    /// take a change is held.
    pub fn apply(
        &self,
        replica: &mut dyn Replica,
        states: &SyncStates,
        through: Sequence,
    ) -> Result<(), Error> {
        let mut recoveries = 0;
        loop {
            replica.recover(&self.backlog)?;
            let began_at = replica.applied();
            match self.apply_from_record(replica, through) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(Error::Object { id, name, reason }) if recoveries < MOST_RECOVERIES => {
                    states.hold(id, name, reason, false);
                    states.sync()?;
                }
                // The store has asked for it, to apply a transaction in another way.
                Err(Error::Cancelled) if recoveries < MOST_RECOVERIES => self.monitor.check()?,
                Err(Error::Outdated(reason) | Error::Mismatch(reason)) => {
                    return Err(self.unrestorable(&reason));
                }
                Err(error) => return Err(self.line.explain(error)),
            }
            recoveries = if replica.applied() > began_at {
                0
            } else {
                recoveries + 1
            };
        }
    }

    /// False after a takeover entry, which needs a recovery.
    fn apply_from_record(
        &self,
        replica: &mut dyn Replica,
        through: Sequence,
    ) -> Result<bool, Error> {
        let applied = replica.applied();
        let task = format!("replaying the {}", self.store.objects());
        let is_done =
            self.walk(
                &task,
                replica.needed_after(),
                through,
                |sequence, entry| match entry.body {
                    Body::Takeover { detail, .. } => {
                        replica.renumber(sequence, detail).map(ControlFlow::Break)
                    }
                    // Only open cycles are read again.
                    Body::Change(change) if change.cycle.is_none() && sequence <= applied => {
                        Ok(ControlFlow::Continue(()))
                    }
                    _ => replica.apply(sequence, entry).map(ControlFlow::Continue),
                },
            )?;
        if is_done {
            replica.checkpoint(through, AfterCheckpoint::Barrier)?;
        }
        Ok(is_done)
    }
}

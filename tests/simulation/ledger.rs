//! What the application has committed and been told, and the checks that follow from that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use twinlog_problems::{Code, Problems};

use super::tables::{Change, Rows};
use super::tally::{self, Event};
use super::{NODES, kernel};

/// How firmly a write is promised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Promise {
    Asynchronous,
    Synchronous,
}

/// What the operator has given up. The most is last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Waiver {
    #[default]
    Nothing,
    Failover,
    Incomplete,
}

#[derive(Clone, Copy, Debug)]
struct Acknowledgement {
    promise: Promise,
    at: Duration,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// The value that each committed one has replaced.
    replaced: BTreeMap<u64, u64>,
    /// The commits that the present primary should have, by their ids.
    commits: BTreeMap<u64, (Vec<Change>, Option<Acknowledgement>)>,
    /// The files that it should have. A row with that value names the file.
    files: BTreeMap<u64, Acknowledgement>,
    /// Those too that have been removed.
    filed: BTreeSet<u64>,
    /// The values whose changes rewrite their tables.
    pub(super) rewrites: BTreeSet<u64>,
    /// By the node that has last said so and the backup, the time before which a failover loses nothing.
    claims: BTreeMap<(usize, usize), Duration>,
    /// Each backup's tables that have been damaged there, after it had stored their changes.
    damaged: BTreeSet<(usize, usize)>,
    /// The machine that last took writes, and how often that has changed.
    primary: usize,
    pub(super) moves: u32,
    pub(super) waived: Waiver,
    pub(super) is_failing_over: bool,
    /// With several groups, a transaction is not atomic on a backup.
    pub(super) has_one_group: bool,
}

impl Promise {
    /// For a commit that synchronous delivery lets go just now.
    pub(super) fn of_delivery(problems: &Problems) -> Self {
        if problems.list().iter().any(|it| it.is(Code::SyncDegraded)) {
            Self::Asynchronous
        } else {
            Self::Synchronous
        }
    }

    fn now(self) -> Acknowledgement {
        tally::count(match self {
            Self::Asynchronous => Event::Commit,
            Self::Synchronous => Event::SynchronousCommit,
        });
        Acknowledgement {
            promise: self,
            at: kernel::now(),
        }
    }
}

impl Ledger {
    pub(super) fn commit(&mut self, id: u64, changes: Vec<Change>) {
        self.replaced
            .extend(changes.iter().map(|change| (change.new, change.old)));
        self.commits.insert(id, (changes, None));
    }

    /// Returns the files that no row names any more. The application is to remove them.
    pub(super) fn acknowledge(&mut self, id: u64, promise: Promise) -> Vec<u64> {
        let Some((changes, made)) = self.commits.get_mut(&id) else {
            return Vec::new();
        };
        *made = Some(promise.now());
        let replaced = changes.iter().map(|change| change.old);
        replaced
            .filter(|old| self.files.remove(old).is_some())
            .collect()
    }

    pub(super) fn acknowledge_file(&mut self, name: u64, promise: Promise) {
        self.files.insert(name, promise.now());
        self.filed.insert(name);
    }

    /// `safe_before` is absent where the node has no figure.
    pub(super) fn note_claim(&mut self, by: usize, backup: usize, safe_before: Option<Duration>) {
        self.claims
            .insert((by, backup), safe_before.unwrap_or_default());
    }

    /// For a node that begins anew.
    pub(super) fn forget_claims(&mut self, backup: usize) {
        self.claims.retain(|&(_, about), _| about != backup);
    }

    pub(super) fn note_damage(&mut self, machine: usize, table: usize) {
        self.damaged.insert((machine, table));
    }

    /// Commits a change on a backup.
    pub(super) fn land(&self, change: Change, rows: &mut Rows) {
        assert!(
            self.replaced.contains_key(&change.new),
            "a backup has committed {change:?}, and no primary has"
        );
        let found = std::mem::replace(&mut rows[change.table][change.row], change.new);
        assert!(
            found == change.old,
            "a change has not landed exactly once: a backup has committed {change:?} over {found}"
        );
    }

    /// To be called as a machine begins to take writes.
    pub(super) fn hand_to(&mut self, machine: usize, rows: &Rows, names: &BTreeSet<u64>) {
        let has_moved = std::mem::replace(&mut self.primary, machine) != machine;
        let waived = if has_moved {
            self.waived
        } else {
            Waiver::Nothing
        };
        let claims = self
            .claims
            .iter()
            .filter(|((_, backup), _)| *backup == machine);
        let claim = claims
            .max_by_key(|(_, time)| **time)
            .map(|(&(by, _), &time)| (by, time));
        let judge_loss = |what: String, made: Option<Acknowledgement>| {
            let Some(Acknowledgement { promise, at }) = made else {
                return assert!(has_moved, "the primary has lost {what}");
            };
            assert!(
                waived > Waiver::Nothing && promise == Promise::Asynchronous,
                "the new primary lacks {what}, whose acknowledgement was {promise:?}"
            );
            if let Some((by, safe_before)) = claim {
                assert!(
                    at >= safe_before,
                    "the new primary lacks {what} from {at:?}, and {} said that it had all from before {safe_before:?}",
                    NODES[by]
                );
                tally::count(Event::LossWithinFigure);
            }
        };

        let history = |&last: &u64| {
            std::iter::successors(Some(last), |value| self.replaced.get(value).copied())
        };
        let present: BTreeSet<_> = rows.iter().flatten().flat_map(history).collect();
        let is_atomic = self.has_one_group && self.waived < Waiver::Incomplete;
        self.commits.retain(|id, (changes, made)| {
            let lost: Vec<_> = changes
                .iter()
                .filter(|it| !present.contains(&it.new))
                .collect();
            let is_named = |it: &&Change| {
                waived == Waiver::Incomplete && self.damaged.contains(&(machine, it.table))
            };
            if !lost.iter().all(is_named) {
                judge_loss(format!("transaction {id}: {lost:?}"), *made);
            }
            assert!(
                lost.is_empty() || lost.len() == changes.len() || !is_atomic,
                "the new primary has only a part of transaction {id}"
            );
            lost.is_empty()
        });
        for (name, made) in self.files.extract_if(.., |name, _| !names.contains(name)) {
            judge_loss(format!("file {name}"), Some(made));
        }
        for name in rows.iter().flatten().filter(|it| !names.contains(it)) {
            assert!(
                !self.filed.remove(name) || self.waived == Waiver::Incomplete,
                "the new primary has a row that lacks its file, {name}"
            );
        }

        if has_moved {
            tally::count(if waived == Waiver::Nothing {
                Event::Switchover
            } else {
                Event::Failover
            });
            self.moves += 1;
            self.claims.clear();
            self.damaged.retain(|&(other, _)| other != machine);
        }
        if !self.is_failing_over {
            self.waived = Waiver::Nothing;
        }
    }

    pub(super) fn primary(&self) -> usize {
        self.primary
    }
}

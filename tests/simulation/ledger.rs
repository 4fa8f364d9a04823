//! What the application has committed and been told, and the checks that follow from that.

use std::collections::{BTreeMap, BTreeSet};

use super::tables::{Change, Rows};
use super::tally::{self, Event};

/// How firmly a commit is promised. The firmest is last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Promise {
    #[default]
    Unacknowledged,
    Asynchronous,
    Synchronous,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// The value that each committed one has replaced.
    replaced: BTreeMap<u64, u64>,
    /// The commits that the present primary should have, by their ids.
    commits: BTreeMap<u64, (Vec<Change>, Promise)>,
    /// The machine that last took writes.
    primary: usize,
    /// The firmest promise that the operator has given up, by a failover.
    pub(super) waived: Promise,
    pub(super) is_failing_over: bool,
    /// With several groups, a transaction is not atomic on a backup.
    pub(super) has_one_group: bool,
}

impl Ledger {
    pub(super) fn commit(&mut self, id: u64, changes: Vec<Change>) {
        self.replaced
            .extend(changes.iter().map(|change| (change.new, change.old)));
        self.commits.insert(id, (changes, Promise::Unacknowledged));
    }

    pub(super) fn acknowledge(&mut self, id: u64, promise: Promise) {
        self.commits
            .entry(id)
            .and_modify(|(_, made)| *made = promise);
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
    pub(super) fn hand_to(&mut self, machine: usize, rows: &Rows) {
        let has_moved = std::mem::replace(&mut self.primary, machine) != machine;
        let history = |&last: &u64| {
            std::iter::successors(Some(last), |value| self.replaced.get(value).copied())
        };
        let present = BTreeSet::from_iter(rows.iter().flatten().flat_map(history));
        let waived = self.waived;
        let is_atomic = self.has_one_group && self.waived < Promise::Synchronous;
        self.commits.retain(|id, (changes, promise)| {
            let kept = changes
                .iter()
                .filter(|change| present.contains(&change.new))
                .count();
            assert!(
                kept == changes.len() || (has_moved && *promise <= waived),
                "the new primary lacks transaction {id}, whose acknowledgement was {promise:?}: \
                 {changes:?}"
            );
            assert!(
                kept == changes.len() || kept == 0 || !is_atomic,
                "the new primary has only a part of transaction {id}"
            );
            kept == changes.len()
        });
        if has_moved {
            tally::count(if waived == Promise::Unacknowledged {
                Event::Switchover
            } else {
                Event::Failover
            });
        }
        if !self.is_failing_over {
            self.waived = Promise::Unacknowledged;
        }
    }

    pub(super) fn primary(&self) -> usize {
        self.primary
    }
}

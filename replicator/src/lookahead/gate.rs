//! How far a backup may apply each store, so that no row is without its file. It does no I/O.
//!
//! The files stop before the first removal that no consistency point covers. The tables stop there too, or at the
//! last point if that is later. [`Order`](crate::Order) says why those two go together.

use std::collections::VecDeque;
use std::time::Duration;

use twinlog_journal::{Discard, Sequence, Timestamp};

use crate::StoreKind;

/// How long the files wait for tables that make no progress at all, by the primary's clock.
const PATIENCE: Duration = Duration::from_secs(30);
/// A longer silence is a primary that was down, which does not count.
const LONGEST_STEP: Duration = Duration::from_secs(2);

/// An entry for each store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Positions {
    pub(crate) files: Sequence,
    pub(crate) tables: Sequence,
}

impl Positions {
    pub(crate) fn both(entry: Sequence) -> Self {
        Self {
            files: entry,
            tables: entry,
        }
    }

    pub(crate) fn of(self, store: StoreKind) -> Sequence {
        match store {
            StoreKind::Files => self.files,
            StoreKind::Tables => self.tables,
        }
    }

    fn is_within(self, limits: Self) -> bool {
        self.files <= limits.files && self.tables <= limits.tables
    }
}

/// What one consistency point allows.
#[derive(Clone, Copy, Default)]
struct Stretch {
    point: Sequence,
    /// The first that it does not cover.
    removal: Option<Sequence>,
}

impl Stretch {
    fn limits(self, last: Sequence) -> Positions {
        let files = self.removal.map_or(last, Sequence::previous);
        Positions {
            files,
            tables: files.max(self.point),
        }
    }
}

#[derive(Default)]
pub(crate) struct Gate {
    /// Those that a pause may still stop in, oldest first.
    earlier: VecDeque<Stretch>,
    current: Stretch,
    /// It has given way up to here. That is `Sequence::MAX` until the next point.
    released: Sequence,
    waited: Duration,
    clock: Timestamp,
    discards: Vec<Discard>,
}

impl Gate {
    /// For a backup that had given way when it stopped.
    pub(super) fn open_from(start: Sequence) -> Self {
        let mut gate = Self::default();
        gate.note_removal(start);
        gate.give_way();
        gate
    }

    pub(crate) fn note_removal(&mut self, entry: Sequence) {
        self.current.removal.get_or_insert(entry);
    }

    pub(crate) fn note_point(&mut self, point: Sequence, removal: Option<Sequence>) {
        if self.is_holding() {
            self.earlier.push_back(self.current);
            self.current.point = point;
        }
        self.current.removal = removal;
        self.released = self.released.min(point);
        self.waited = Duration::ZERO;
    }

    /// A backup that may have applied some of those entries cannot just skip the rest.
    pub(super) fn note_discard(&mut self, entry: Sequence, discard: Discard) {
        let kept = Positions {
            files: discard.files_after,
            tables: discard.tables_after,
        };
        if self.limits(discard.through).is_within(kept) {
            self.discards.push(discard);
        }
        self.note_point(entry, None);
    }

    pub(super) fn note_time(&mut self, time: Timestamp) {
        let step = time.since(self.clock).min(LONGEST_STEP);
        self.clock = self.clock.max(time);
        if self.is_holding() {
            self.waited += step;
            if self.waited > PATIENCE {
                self.give_way();
            }
        }
    }

    /// Lets all be applied until the next point. The group is not whole until a point covers that.
    pub(super) fn give_way(&mut self) {
        if self.is_holding() {
            self.released = Sequence::MAX;
        }
    }

    pub(crate) fn is_holding(&self) -> bool {
        self.current.removal.is_some()
    }

    pub(super) fn has_given_way(&self) -> bool {
        self.current.removal.is_some_and(|it| it <= self.released)
    }

    /// `last` is the last entry that it has been told of.
    pub(crate) fn limits(&self, last: Sequence) -> Positions {
        let limits = self.current.limits(last);
        let released = self.released.min(last);
        Positions {
            files: limits.files.max(released),
            tables: limits.tables.max(released),
        }
    }

    /// What a takeover now would leave out.
    pub(super) fn held_back(&self, last: Sequence) -> Option<Discard> {
        let limits = self.current.limits(last);
        (self.is_holding() && !self.has_given_way()).then_some(Discard {
            files_after: limits.files,
            tables_after: limits.tables,
            through: last,
        })
    }

    pub(super) fn discards(&self) -> &[Discard] {
        &self.discards
    }

    /// The first place from `from` on where the stores go together. `None` if they have left the order.
    pub(super) fn next_stop(&self, from: Positions, last: Sequence) -> Option<Positions> {
        let mut all = self.earlier.iter().chain([&self.current]);
        let stretch = all.find(|stretch| from.is_within(stretch.limits(last)))?;
        let tables = from.tables.max(from.files).max(stretch.point);
        Some(Positions {
            files: tables.min(stretch.limits(last).files),
            tables,
        })
    }

    pub(crate) fn forget_before(&mut self, applied: Positions) {
        let is_passed = |stretch: &mut Stretch| !applied.is_within(stretch.limits(Sequence::MAX));
        while self.earlier.pop_front_if(is_passed).is_some() {}
    }
}

#[cfg(test)]
mod tests;

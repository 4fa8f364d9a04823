//! What the journal does to objects while they are being compared. It does no I/O.
//!
//! The two nodes read an object at different moments, and neither stops. Whatever no entry between
//! those moments touches must be equal. The rest is overwritten by those entries anyway.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;
use twinlog_journal::ObjectId;

use crate::change::{ContentChange, FileChange};

/// Ranges that neither overlap nor meet, each end by its start.
#[derive(Debug, Default)]
pub(crate) struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    pub(crate) fn add(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&from, &to)) = self.0.range(..=end).next_back()
            && to >= start
        {
            self.0.remove(&from);
            start = start.min(from);
            end = end.max(to);
        }
        self.0.insert(start, end);
    }

    /// The first offset that `other` lacks.
    pub(crate) fn first_outside(&self, other: &Self) -> Option<u64> {
        self.0.iter().find_map(|(&start, &end)| {
            let before = other.0.range(..=start).next_back();
            let covered_to = before.map_or(start, |(_, &to)| to.max(start));
            (covered_to < end).then_some(covered_to)
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Touches {
    /// By anything but a change of its own name. Its mtime then says nothing.
    pub(crate) is_changed: bool,
    pub(crate) has_new_attributes: bool,
    pub(crate) bytes: Ranges,
    is_truncated: bool,
    /// The file is at least this long afterwards.
    end: u64,
}

impl Touches {
    pub(crate) fn explains_sizes(&self, one: u64, other: u64) -> bool {
        self.is_truncated || one.max(self.end) == other.max(self.end)
    }

    fn note(&mut self, change: &ContentChange<'_>) {
        self.is_changed = true;
        match *change {
            ContentChange::Write { offset, data, .. } => {
                let end = offset.saturating_add(data.len() as u64);
                self.bytes.add(offset..end);
                self.end = self.end.max(end);
            }
            ContentChange::Truncate { size, .. } => {
                self.bytes.add(size..u64::MAX);
                self.is_truncated = true;
            }
            ContentChange::Allocate {
                flags,
                offset,
                length,
                ..
            } => {
                let flags = FallocateFlags::from_bits_retain(flags);
                let end = offset.saturating_add(length);
                if flags.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE) {
                    self.bytes.add(offset..end);
                }
                if !flags.contains(FallocateFlags::KEEP_SIZE) {
                    self.end = self.end.max(end);
                }
            }
            ContentChange::Attributes { .. } | ContentChange::Xattr { .. } => {
                self.has_new_attributes = true
            }
        }
    }
}

/// It is emptied if apply does anything that it cannot follow.
pub(super) type TouchLog = Arc<Mutex<HashMap<ObjectId, Touches>>>;

#[derive(Default)]
pub(crate) struct TouchLogs(Vec<Weak<Mutex<HashMap<ObjectId, Touches>>>>);

impl TouchLogs {
    pub(crate) fn begin(&mut self, ids: &[ObjectId]) -> TouchLog {
        let untouched = ids.iter().map(|&id| (id, Touches::default()));
        let log = Arc::new(Mutex::new(untouched.collect()));
        self.0.push(Arc::downgrade(&log));
        log
    }

    fn each(&mut self, change: impl Fn(&mut HashMap<ObjectId, Touches>)) {
        self.0.retain(|log| log.strong_count() > 0);
        for log in self.0.iter().filter_map(Weak::upgrade) {
            change(&mut log.lock());
        }
    }

    fn touch(&mut self, id: ObjectId, change: impl Fn(&mut Touches)) {
        self.each(|log| {
            if let Some(touches) = log.get_mut(&id) {
                change(touches);
            }
        });
    }

    pub(super) fn note(&mut self, id: ObjectId, change: &FileChange<'_>) {
        match change {
            FileChange::Content(change) => self.touch(id, |touches| touches.note(change)),
            FileChange::Name(change) => {
                for place in change.places() {
                    self.note_names_in(place.link.parent);
                }
            }
        }
    }

    pub(super) fn note_names_in(&mut self, directory: ObjectId) {
        self.touch(directory, |touches| touches.is_changed = true);
    }

    /// For an object that gets its content some other way than from the journal.
    pub(crate) fn drop_object(&mut self, id: ObjectId) {
        self.each(|log| drop(log.remove(&id)));
    }

    pub(super) fn drop_all(&mut self) {
        self.each(HashMap::clear);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_agree_with_a_plain_set_of_offsets() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut make = |count| {
                let mut ranges = Ranges::default();
                let mut offsets = std::collections::BTreeSet::new();
                for _ in 0..count {
                    let start = random.u64(0..40);
                    let range = start..start + random.u64(0..12);
                    offsets.extend(range.clone());
                    ranges.add(range);
                }
                (ranges, offsets)
            };
            let one = make(2);
            let other = make(8);
            assert_eq!(
                one.0.first_outside(&other.0),
                one.1.difference(&other.1).next().copied()
            );
        }
    }
}

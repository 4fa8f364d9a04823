//! Digests of a catalog's names, by which two nodes find the ranges of ids in which they differ.
//!
//! The backup asks about the whole range, and then about the parts of each range that differs. So what crosses
//! the link grows with the differences, and only by a logarithm with the tree.

use std::borrow::Borrow;
use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::state_file::encode;

use crate::catalog::Object;
use crate::change::{Kind, Link, Time};

/// A range that differs is cut into this many, unless it has no more objects than that.
const PARTS: usize = 16;

pub(crate) type IdRange = RangeInclusive<ObjectId>;

pub(crate) const ALL_IDS: IdRange = ObjectId(0)..=ObjectId(u64::MAX);

/// An object with one of its names, so that a file with many names still fits in a batch.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListedName {
    pub(crate) id: ObjectId,
    pub(crate) kind: Kind,
    pub(crate) version: Sequence,
    pub(crate) mtime: Time,
    pub(crate) is_carried: bool,
    /// The root has none.
    pub(crate) link: Option<Link>,
}

impl ListedName {
    pub(crate) fn all_of(
        id: ObjectId,
        object: &Object,
        is_carried: bool,
    ) -> impl Iterator<Item = Self> {
        let links = object.links.iter().cloned().map(Some);
        let links = links.chain(object.links.is_empty().then_some(None));
        links.map(move |link| Self {
            id,
            kind: object.kind,
            version: object.version,
            mtime: object.mtime,
            is_carried,
            link,
        })
    }

    fn hash(&self) -> u128 {
        // No entry keeps these the same for an implied directory.
        let state = self.is_carried.then_some((self.version, self.mtime));
        let hash = blake3::hash(&encode(&(self.id, self.kind, state, &self.link)));
        let mut half = [0; 16];
        half.copy_from_slice(&hash.as_bytes()[..16]);
        u128::from_le_bytes(half)
    }
}

/// Each object's id, in rising order, with the sum of the hashes of all names up to its own.
pub(crate) struct NameDigests(Vec<(ObjectId, u128)>);

impl NameDigests {
    /// `names` must be in the order of their ids.
    pub(crate) fn new(names: impl IntoIterator<Item = impl Borrow<ListedName>>) -> Self {
        let mut sums = Vec::new();
        let mut sum = 0_u128;
        for name in names {
            let name = name.borrow();
            sum = sum.wrapping_add(name.hash());
            sums.pop_if(|(last, _)| *last == name.id);
            sums.push((name.id, sum));
        }
        Self(sums)
    }

    pub(crate) fn of(&self, range: &IdRange) -> u128 {
        let sum_before = |index: usize| index.checked_sub(1).map_or(0, |last| self.0[last].1);
        let Range { start, end } = indices(&self.0, |&(id, _)| id, range);
        sum_before(end).wrapping_sub(sum_before(start))
    }

    /// Cuts a range into parts with as many objects each. `None` if it has too few for that to pay.
    pub(crate) fn split(&self, range: &IdRange) -> Option<Vec<IdRange>> {
        let within = &self.0[indices(&self.0, |&(id, _)| id, range)];
        if within.len() <= PARTS {
            return None;
        }
        let step = within.len().div_ceil(PARTS);
        let mut parts = Vec::new();
        let mut first = *range.start();
        for &(next, _) in within.iter().step_by(step).skip(1) {
            parts.push(first..=ObjectId(next.0 - 1));
            first = next;
        }
        parts.push(first..=*range.end());
        Some(parts)
    }
}

/// Where the items with those ids are, among items in the order of their ids.
pub(crate) fn indices<T>(
    items: &[T],
    id: impl Fn(&T) -> ObjectId,
    range: &IdRange,
) -> Range<usize> {
    let start = items.partition_point(|item| id(item) < *range.start());
    let end = items.partition_point(|item| id(item) <= *range.end());
    start..end.max(start)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Name, ROOT};

    fn name(id: u64, text: &str) -> ListedName {
        ListedName {
            id: ObjectId(id),
            kind: Kind::File,
            version: Sequence(1),
            mtime: Time::default(),
            is_carried: true,
            link: Some(Link::new(ROOT, &Name::own(text))),
        }
    }

    #[test]
    fn the_parts_of_a_range_cover_every_id_and_only_that_of_a_difference_differs() {
        let ours: Vec<_> = (1..100).map(|id| name(id * 10, "a")).collect();
        let digests = NameDigests::new(&ours);
        let parts = digests.split(&ALL_IDS).unwrap();
        // Before the first, a second name, between two, and past the last.
        for id in [0, 500, 505, u64::MAX] {
            let mut theirs = ours.clone();
            theirs.push(name(id, "b"));
            theirs.sort_by_key(|name| name.id);
            let theirs = NameDigests::new(theirs);
            let differs = |part: &&IdRange| digests.of(part) != theirs.of(part);
            let differing: Vec<_> = parts.iter().filter(differs).collect();
            assert!(matches!(differing[..], [part] if part.contains(&ObjectId(id))));
        }
        assert_eq!(digests.of(&(ObjectId(500)..=ObjectId(20))), 0);
    }
}

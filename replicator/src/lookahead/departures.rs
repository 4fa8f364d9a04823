//! Keeps the loss figure true while an object is between two groups. It does no I/O.
//!
//! A group that lets an object go is whole again, whatever the object lacked. The group that takes it counts only from
//! the move. So the first keeps its old figure until every group of that store is whole as of a later time.

use std::collections::BTreeMap;

use twinlog_journal::Timestamp;

use crate::StoreKind;

/// The objects that have left for another group, or may have within a hole.
#[derive(Clone, Copy)]
pub(super) struct Departure {
    /// When the last one left.
    pub(super) at: Timestamp,
    /// They have every change from before this time.
    pub(super) whole_as_of: Option<Timestamp>,
}

/// What a group tells the others.
#[derive(Default)]
pub(super) struct Outlook {
    pub(super) stores: Vec<StoreKind>,
    /// Of the objects that it still has.
    pub(super) as_of: Option<Timestamp>,
    pub(super) departed_at: Option<Timestamp>,
}

/// Of all groups on a backup.
#[derive(Default)]
pub(crate) struct Outlooks(BTreeMap<String, Outlook>);

impl Outlooks {
    /// To be called for each store of every group, before any group starts.
    pub(crate) fn enroll(&mut self, group: &str, store: StoreKind) {
        let outlook = self.0.entry(group.to_owned()).or_default();
        outlook.stores.push(store);
    }

    /// True if no object that has left `group` can still await its copy in another.
    pub(super) fn note(&mut self, group: &str, outlook: Outlook) -> bool {
        let stores = outlook.stores.clone();
        self.0.insert(group.to_owned(), outlook);
        let sharing = (self.0.values()).filter(|it| it.stores.iter().any(|it| stores.contains(it)));
        // An object may have moved on to a third group.
        let latest = sharing.clone().filter_map(|it| it.departed_at).max();
        sharing.clone().count() == 1 || sharing.clone().all(|it| it.as_of > latest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outlook(store: StoreKind, as_of: i64, departed_at: Option<i64>) -> Outlook {
        Outlook {
            stores: vec![store],
            as_of: Some(Timestamp(as_of)),
            departed_at: departed_at.map(Timestamp),
        }
    }

    #[test]
    fn an_object_that_has_moved_twice_counts_until_the_last_group_is_whole() {
        let mut all = Outlooks::default();
        let mut note = |group, as_of, departed_at| {
            all.note(group, outlook(StoreKind::Tables, as_of, departed_at))
        };
        note("second", 30, Some(20));
        note("third", 15, None);
        assert!(!note("first", 30, Some(10)));
        note("third", 25, None);
        assert!(note("first", 30, Some(10)));
        assert!(note("second", 30, Some(20)));
    }

    #[test]
    fn a_group_of_another_store_takes_no_object() {
        let mut all = Outlooks::default();
        all.note("files", outlook(StoreKind::Files, 0, None));
        assert!(all.note("tables", outlook(StoreKind::Tables, 5, Some(10))));
    }
}

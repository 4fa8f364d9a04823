//! What the groups on one database know of each other's copies.
//!
//! A group that replaces the schema drops every group's tables, and the others then take a copy without
//! reading their journals any further. So whether a journal explains the loss is a question for them all.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use twinlog_replicator::StoreGroup;

use crate::options::GroupOptions;

pub(crate) struct CopyCoordinator {
    /// Held by the one group that is copying the whole database.
    pub(crate) copying: Mutex<()>,
    /// Some group calls procedures, which may write to any of the tables.
    pub(crate) has_procedures: bool,
    groups: BTreeSet<String>,
    /// The groups that await a copy which no journal entry explains, as after a gap.
    unexplained: Mutex<BTreeSet<String>>,
}

impl CopyCoordinator {
    pub(crate) fn new(groups: &[StoreGroup], options: &[GroupOptions]) -> Self {
        let calls_procedures = |(group, options): (&StoreGroup, &GroupOptions)| {
            group.capture.journals_changes() && !options.procedures.is_empty()
        };
        Self {
            copying: Mutex::default(),
            has_procedures: groups.iter().zip(options).any(calls_procedures),
            groups: groups.iter().map(|group| group.name.clone()).collect(),
            unexplained: Mutex::default(),
        }
    }

    /// DDL has no order against the rows of another group, so only a group that is alone can replay it.
    pub(super) fn is_alone(&self) -> bool {
        self.groups.len() == 1
    }

    pub(crate) fn note_unexplained(&self, group: &str) {
        self.unexplained.lock().insert(group.to_owned());
    }

    /// For a replacement of the schema that nothing explains, which has each group take a copy.
    pub(crate) fn note_all_unexplained(&self) {
        self.unexplained.lock().clone_from(&self.groups);
    }

    pub(crate) fn note_copied(&self, group: &str) {
        self.unexplained.lock().remove(group);
    }

    pub(crate) fn awaits_unexplained_copy(&self) -> bool {
        !self.unexplained.lock().is_empty()
    }
}

//! Which objects have changed with no journal entry, so that a backup saves those and no others.

use std::collections::HashMap;
use std::sync::Arc;

use twinlog_journal::{Appender, ObjectId, Sequence};
use twinlog_replicator::GroupIndex;

use super::Journals;
use crate::catalog::Catalog;
use crate::dialogue::Unexplained;

/// Beyond this many, a backup that has missed them is told that anything may have changed.
const MOST_OBJECTS: usize = 100_000;

/// An entry of each group's journal.
type Entries = Arc<[Sequence]>;

pub(crate) struct Findings {
    /// Nothing is known of the rescans before these entries.
    known_since: Entries,
    /// The newest versions of the stored catalog. A crash may have taken later changes back.
    stored: Entries,
    /// The gaps of this daemon's first rescan.
    first: Option<Entries>,
    /// What rescans have found changed or gone, each with the gaps of the last that did.
    objects: HashMap<ObjectId, Entries>,
    is_accepted: bool,
}

impl Findings {
    pub(super) fn new(catalog: &Catalog, journals: &Journals) -> Self {
        let mut stored = vec![Sequence::NONE; journals.contexts.len()];
        for (_, object) in catalog.iter() {
            if let Some(group) = object.membership.carrier() {
                stored[group.get()] = stored[group.get()].max(object.version);
            }
        }
        Self {
            known_since: journals.all().map(Appender::written).collect(),
            stored: stored.into(),
            first: None,
            objects: HashMap::new(),
            is_accepted: false,
        }
    }

    /// The operator's word for all that the first rescan finds.
    pub(in crate::capture) fn accept(&mut self) {
        self.is_accepted = true;
    }

    /// For a start that has needed no rescan, so that no backup which has got that far has missed one.
    pub(super) fn note_unbroken(&mut self) {
        self.first = Some(Arc::clone(&self.known_since));
    }

    pub(super) fn note(&mut self, gaps: &[Sequence], changed: &[ObjectId]) {
        let gaps = Entries::from(gaps);
        let is_first = self.first.is_none();
        self.first.get_or_insert_with(|| Arc::clone(&gaps));
        if is_first && self.is_accepted {
            return;
        }
        if self.objects.len() + changed.len() > MOST_OBJECTS {
            self.objects = HashMap::new();
            self.known_since = gaps;
        } else {
            (self.objects).extend(changed.iter().map(|&id| (id, Arc::clone(&gaps))));
        }
    }

    /// For a backup that has applied up to `position`.
    pub(crate) fn after(&self, group: GroupIndex, position: Sequence) -> Unexplained {
        let has_missed = |entries: &Entries| position < entries[group.get()];
        let has_missed_first = self.first.as_ref().is_some_and(has_missed);
        let mut unexplained = Unexplained::default();
        if !(has_missed_first && self.is_accepted) {
            unexplained.everything = has_missed(&self.known_since);
            unexplained.newer_than = has_missed_first.then(|| self.stored[group.get()]);
        }
        let missed = self.objects.iter().filter(|(_, gaps)| has_missed(gaps));
        unexplained.objects = missed.map(|(&id, _)| id).collect();
        unexplained
    }
}

//! Tells the history of whatever reaches the store by another way than the journal.

use std::sync::atomic::Ordering;

use twinlog_journal::{ObjectId, Sequence};

use super::SyncStates;
use crate::history::BreakKind;
use crate::resync::DEFINITIONS;

impl SyncStates {
    /// The definitions stand for the whole store.
    pub(super) fn note_break(&self, kind: BreakKind, id: ObjectId) {
        self.disturbances.fetch_add(1, Ordering::SeqCst);
        if let Some(history) = &self.history {
            history.note_break(kind, Some(id).filter(|&id| id != DEFINITIONS));
        }
    }

    /// Has the history record an object that has been fetched while it stayed active, or with the definitions' id all.
    pub fn call_for_base(&self, id: ObjectId) {
        if let Some(history) = &self.history {
            history.note_break(
                BreakKind::Harmless,
                Some(id).filter(|&id| id != DEFINITIONS),
            );
        }
    }

    /// Says that no clone can replay the change to the definitions that is being applied.
    pub fn note_unreplayable(&self) {
        self.note_break(BreakKind::WrongDefinitions, DEFINITIONS);
    }

    /// While this stays the same, only the journal changes the store.
    pub fn disturbances(&self) -> u64 {
        self.disturbances.load(Ordering::SeqCst)
    }

    pub(crate) fn note_applied(&self, applied: Sequence) {
        if let Some(history) = &self.history {
            history.note_applied(applied);
        }
    }
}

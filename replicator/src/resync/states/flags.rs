//! Calls for an audit.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;

use super::{Inner, SyncStates};
use crate::ObjectState;
use crate::history::BreakKind;
use crate::resync::DEFINITIONS;

/// A call for an audit. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flag {
    pub reason: String,
    pub cause: FlagCause,
}

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FlagCause {
    Precaution,
    /// Someone else is known to have changed the object.
    Tampering,
    /// The backup has worked its content out for itself. It keeps taking changes, so that the next
    /// step of a migration fits, and is resynced unasked if it turns out to differ.
    Rewrite,
    /// It is probably right. `wait`, an audit and a switchover wait for the proof, and a failover does not.
    Unverified,
}

impl FlagCause {
    /// A graver flag takes the place of a lesser one.
    fn gravity(self) -> u8 {
        match self {
            Self::Precaution => 0,
            Self::Unverified => 1,
            Self::Tampering => 2,
            Self::Rewrite => 3,
        }
    }

    /// Whether the object is compared first, and is resynced with no finding if it differs.
    pub fn calls_for_verification(self) -> bool {
        matches!(self, Self::Rewrite | Self::Unverified)
    }

    /// Whether the backup may not take over with it.
    pub fn blocks_takeover(self) -> bool {
        matches!(self, Self::Tampering | Self::Rewrite)
    }
}

impl Inner {
    /// The flag of an object that is on its way back waits until it can be audited.
    fn due_flags(&self) -> impl Iterator<Item = (&ObjectId, &Flag)> {
        let is_due = |id| {
            self.spills
                .get(id)
                .is_none_or(|live| live.spill.state() == ObjectState::Held)
        };
        self.flags.iter().filter(move |(id, _)| is_due(*id))
    }
}

impl SyncStates {
    pub fn flag(&self, id: ObjectId, flag: &Flag) {
        if flag.cause.blocks_takeover() {
            self.note_break(BreakKind::Resync, id);
        }
        let mut inner = self.inner.lock();
        inner.being_audited.remove(&id);
        if inner
            .flags
            .get(&id)
            .is_none_or(|old| old.cause.gravity() <= flag.cause.gravity() && old != flag)
        {
            inner.flags.insert(id, flag.clone());
            inner.unsaved_flags.insert(id);
        }
    }

    /// Returns the flags, which `unflag` can then clear.
    pub fn begin_audit_of_flags(&self) -> BTreeMap<ObjectId, Flag> {
        let flags = self.flags();
        self.inner.lock().being_audited = flags.keys().copied().collect();
        flags
    }

    pub fn unflag(&self, id: ObjectId) {
        let mut inner = self.inner.lock();
        if inner.being_audited.remove(&id) && inner.flags.remove(&id).is_some() {
            inner.unsaved_flags.insert(id);
            if let Some(history) = self.history.as_ref().filter(|_| id == DEFINITIONS) {
                history.note_verified();
            }
        }
    }

    pub fn awaits_verification(&self) -> bool {
        self.inner
            .lock()
            .due_flags()
            .any(|(_, flag)| flag.cause.calls_for_verification())
    }

    pub fn is_flagged(&self, id: ObjectId) -> bool {
        self.inner.lock().flags.contains_key(&id)
    }

    pub fn has_flags(&self) -> bool {
        self.inner.lock().due_flags().next().is_some()
    }

    pub fn flags(&self) -> BTreeMap<ObjectId, Flag> {
        self.inner
            .lock()
            .due_flags()
            .map(|(&id, flag)| (id, flag.clone()))
            .collect()
    }
}

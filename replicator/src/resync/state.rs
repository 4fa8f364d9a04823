//! One object's way back to `active`. It does no I/O. These types are stored: add enum variants at
//! the end, and no fields.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Sequence, Timestamp};

use super::Spilled;
use crate::{Handover, ObjectState};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Step {
    /// At the operator's word.
    Spilling,
    /// Apply has failed.
    Held,
    /// A copy is due.
    Wanted,
    /// A copy has failed, and is due again.
    Retrying,
    CatchingUp,
    /// A copy is due, as a part of one of the whole store.
    InStoreCopy,
}

/// What the queue is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Continuity {
    /// It goes on from what the object holds.
    Contiguous,
    /// It has every change since it was begun, but lacks earlier ones.
    Partial,
    /// Changes are dropped, since only a copy can help.
    Off,
    /// As `Partial`, and it was begun with a copy of the whole store. So it also has each commit that no snapshot sees yet.
    SinceStoreCopy,
}

/// The queued changes that the object already has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Skip {
    #[default]
    Nothing,
    /// Those committed up to an entry, and the commits with these commit LSNs.
    Through(Sequence, Vec<u64>),
    Before(Timestamp),
    /// Those committed up to an entry, but for the commits with these commit LSNs.
    AllBut(Sequence, Vec<u64>),
}

impl Skip {
    pub(super) fn covers(&self, change: &Spilled) -> bool {
        match self {
            Self::Nothing => false,
            Self::Through(last, lsns) => {
                change.sequence <= *last || lsns.contains(&change.key.commit)
            }
            Self::Before(time) => change.time < *time,
            Self::AllBut(last, lsns) => {
                change.sequence <= *last && !lsns.contains(&change.key.commit)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Spill {
    /// For messages.
    pub(super) name: String,
    pub(super) reason: String,
    pub(super) step: Step,
    pub(super) continuity: Continuity,
    pub(super) skip: Skip,
    /// No copy begins until these are applied.
    pub(super) after: Vec<Handover>,
    /// It is not active before this entry is applied, since `skip` may cover any up to that.
    pub(super) horizon: Sequence,
    /// The queue's files that must be on the disk.
    pub(super) segments: Range<u64>,
    /// Its apply has failed since it was last active.
    pub(super) was_held: bool,
    /// Its next copy is not guarded.
    pub(super) is_forced: bool,
}

impl Spill {
    pub(super) fn new(name: String, reason: String, step: Step, continuity: Continuity) -> Self {
        Self {
            name,
            reason,
            step,
            continuity,
            skip: Skip::Nothing,
            after: Vec::new(),
            horizon: Sequence::NONE,
            segments: 0..0,
            is_forced: false,
            was_held: step == Step::Held,
        }
    }

    /// What is left of it under a new primary. It needs a copy, and still waits for whatever it waited for.
    pub(super) fn renumbered(&self) -> Self {
        let step = match self.step {
            Step::Spilling => Step::Spilling,
            _ => Step::Wanted,
        };
        let reason = match self.state() {
            ObjectState::Spilling | ObjectState::HeldRetry => self.reason.clone(),
            _ => "another node has become the primary".into(),
        };
        Self {
            after: self.after.clone(),
            is_forced: true,
            ..Self::new(self.name.clone(), reason, step, Continuity::Off)
        }
    }

    pub(super) fn state(&self) -> ObjectState {
        match self.step {
            Step::Spilling => ObjectState::Spilling,
            _ if !self.after.is_empty() => ObjectState::HeldRetry,
            Step::Held | Step::Retrying => ObjectState::Held,
            Step::Wanted | Step::InStoreCopy => ObjectState::Syncing,
            Step::CatchingUp => ObjectState::CatchingUp,
        }
    }

    /// It awaits a copy, and none has failed.
    pub(super) fn is_syncing(&self) -> bool {
        matches!(self.step, Step::Wanted | Step::InStoreCopy)
    }

    /// If not, any files are an earlier queue's that a power cut has brought back, or else hold
    /// only changes that are read from the journal again.
    pub(super) fn has_stored_queue(&self) -> bool {
        self.continuity != Continuity::Off && self.segments != (0..0)
    }

    pub(super) fn wants_copy(&self, auto_repair: bool) -> bool {
        self.after.is_empty()
            && match self.step {
                Step::Wanted | Step::InStoreCopy | Step::Retrying => true,
                Step::Held => auto_repair,
                Step::Spilling | Step::CatchingUp => false,
            }
    }

    /// `from` is the operator's word on what the object holds.
    pub(super) fn activate(&mut self, from: Option<&Skip>) {
        if let Some(from) = from.filter(|_| self.continuity != Continuity::Off) {
            self.continuity = Continuity::Contiguous;
            self.skip = from.clone();
        }
        self.step = match (self.step, self.continuity) {
            (step, _) if self.is_syncing() && from.is_none() => step,
            (_, Continuity::Contiguous) => Step::CatchingUp,
            _ => Step::Wanted,
        };
    }

    /// For a takeover, after which no copy comes. An object that was to be copied keeps what is wrong with it.
    pub(super) fn apply_queue(&mut self) {
        if self.continuity == Continuity::Contiguous && self.after.is_empty() {
            self.step = Step::CatchingUp;
        }
    }

    pub(super) fn lose_queue(&mut self) {
        self.continuity = Continuity::Off;
        self.skip = Skip::Nothing;
        self.segments = 0..0;
        if self.step == Step::CatchingUp {
            self.step = Step::Wanted;
        }
    }
}

/// How long to wait after a copy has failed. One that is costly is tried less often.
pub(super) fn back_off(failures: u32, took: Duration) -> Duration {
    let longest = (Duration::from_secs(10) + took * 10).min(Duration::from_secs(3600));
    (Duration::from_millis(125) * (1 << failures.min(15))).min(longest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activating_applies_only_a_queue_that_goes_on_from_the_object() {
        let from = Skip::Before(Timestamp(1));
        for (continuity, from, expected) in [
            (Continuity::Contiguous, None, Step::CatchingUp),
            (Continuity::Partial, None, Step::Wanted),
            (Continuity::Partial, Some(&from), Step::CatchingUp),
            (Continuity::Off, Some(&from), Step::Wanted),
        ] {
            let mut spill = Spill::new(String::new(), String::new(), Step::Spilling, continuity);
            spill.activate(from);
            assert_eq!(spill.step, expected, "{continuity:?}");
        }
    }

    #[test]
    fn retries_back_off_up_to_a_bound_that_follows_their_cost() {
        let waits = [1, 2, 3, 50].map(|failures| back_off(failures, Duration::ZERO).as_millis());
        assert_eq!(waits, [250, 500, 1000, 10_000]);
        assert_eq!(back_off(50, Duration::from_secs(9)).as_secs(), 100);
    }
}

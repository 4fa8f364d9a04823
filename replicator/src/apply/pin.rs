//! Holds apply for a base, at a moment when the store is just what the journal says.

use std::sync::atomic::Ordering;

use twinlog_journal::Sequence;

use super::{Hold, StoreApplier};
use crate::lookahead::OUT_OF_ORDER;
use crate::{BaseScope, DEFINITIONS, Error, first_few};

impl StoreApplier {
    /// Unlike most work beside apply, a base goes on during a pause. It gives way to a change of role.
    pub fn require_running(&self) -> Result<(), Error> {
        if self.is_stopping() || self.0.uplink.is_draining.load(Ordering::SeqCst) {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }

    pub(crate) fn applied(&self) -> Sequence {
        self.0.status(|status| status.applied)
    }

    /// Holds apply between two frames, also during a pause or with no primary.
    pub fn hold_for_base(&self) -> Result<Hold, Error> {
        let hold =
            self.hold_unless(|| self.require_running().and_then(|()| self.require_no_copy()))?;
        hold.require_following().map(|()| hold)
    }

    fn require_no_copy(&self) -> Result<(), Error> {
        if self.awaits_copy() || self.states().is_copying_store() {
            return Err(Error::Busy(format!(
                "the {} are being copied from the primary",
                self.kind().objects()
            )));
        }
        Ok(())
    }

    /// As `hold_for_base`, with all that has been read applied, and all that is wanted sound. Also returns the last entry.
    pub fn pin(&self, scope: &BaseScope<'_>) -> Result<(Hold, Sequence), Error> {
        let hold = self.hold_for_base()?;
        let applied = hold.settle()?;
        self.require_no_copy()?;
        if self.0.uplink.lookahead.has_given_way() {
            return Err(Error::Busy(OUT_OF_ORDER.into()));
        }
        let states = self.states();
        let mut faults = Vec::new();
        for (id, flag) in states.flags() {
            if flag.cause.blocks_takeover()
                || (scope.is_for_history && flag.cause.calls_for_verification())
            {
                faults.push((id, flag.reason));
            }
        }
        faults.extend(states.reasons());
        if !faults.is_empty() && !scope.patterns.is_empty() {
            let mut wanted = std::collections::BTreeSet::from([DEFINITIONS]);
            for pattern in scope.patterns {
                wanted.extend(hold.objects(Some(pattern))?.into_iter().map(|(id, _)| id));
            }
            faults.retain(|(id, _)| wanted.contains(id));
        }
        match first_few(faults.into_iter().map(|(_, reason)| reason)) {
            all if all.is_empty() => Ok((hold, applied)),
            all => Err(Error::Busy(all)),
        }
    }
}

//! One node's time as the primary, and which of two such claims wins.

use serde::{Deserialize, Serialize};

use crate::{EpochNumber, Timestamp};

/// The bit of an epoch's id that makes it outrank a takeover in the same epoch.
const OVERRULING: u64 = 1 << 63;

/// Names the primary of the entries that carry its number. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch {
    pub number: EpochNumber,
    /// When it began. If two nodes have taken over with the same number (split brain), the later wins.
    id: u64,
    pub primary: String,
}

impl Epoch {
    pub fn first(primary: &str) -> Self {
        Self {
            number: EpochNumber::FIRST,
            id: 0,
            primary: primary.to_owned(),
        }
    }

    #[must_use]
    pub fn next(&self, primary: &str, now: Timestamp) -> Self {
        Self {
            number: EpochNumber(self.number.0.saturating_add(1)),
            id: now.0.try_into().unwrap_or(0),
            primary: primary.to_owned(),
        }
    }

    /// For a primary that goes on without a backup's word. If that backup took over and then died, its data
    /// is the older by the time it returns, and it must not depose this one.
    #[must_use]
    pub fn overruling(&self, now: Timestamp) -> Self {
        let next = self.next(&self.primary, now);
        Self {
            id: next.id | OVERRULING,
            ..next
        }
    }

    pub fn supersedes(&self, other: &Self) -> bool {
        self.rank() > other.rank()
    }

    pub fn rank(&self) -> (EpochNumber, u64) {
        (self.number, self.id)
    }
}

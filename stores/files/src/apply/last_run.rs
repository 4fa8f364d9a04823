//! When the last daemon had the tree. What changed after that is someone else's doing.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use twinlog_journal::Timestamp;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum LastRun {
    /// It is running, or was killed. In that case its fence has stayed, unless the node rebooted.
    Began(Timestamp),
    Ended(Timestamp),
}

impl LastRun {
    pub(super) fn begin() -> Self {
        Self::Began(Timestamp::now())
    }

    /// To be called before the fence goes.
    pub(super) fn end() -> Self {
        let now = Timestamp::now();
        // File times come from a coarse clock. It must have moved on before others can write.
        std::thread::sleep(Duration::from_millis(20));
        Self::Ended(now)
    }

    pub(super) fn idle_since(self) -> Option<Timestamp> {
        let uptime = clock_gettime(ClockId::Boottime);
        let boot = Timestamp(Timestamp::now().0 - uptime.tv_sec * 1_000_000_000 - uptime.tv_nsec);
        match self {
            Self::Began(began) => (began < boot).then_some(boot),
            Self::Ended(ended) => Some(ended),
        }
    }
}

//! When the next checkpoint is due.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(1);
/// Keeps checkpoints to a fifth of the time where syncing is slow.
const WORK_PER_CHECKPOINT: u32 = 4;

#[derive(Default)]
pub(super) struct Schedule {
    /// When the oldest entry since the last checkpoint was applied.
    oldest: Option<Instant>,
    bytes: u64,
    last_took: Duration,
}

impl Schedule {
    pub(super) fn applied(&mut self, bytes: u64, now: Instant) {
        self.oldest.get_or_insert(now);
        self.bytes += bytes;
    }

    pub(super) fn checkpointed(&mut self, took: Duration) {
        *self = Self {
            last_took: took,
            ..Self::default()
        };
    }

    /// `None` if there is nothing to record. Only a checkpoint frees room in the journal, so one
    /// is due well before that fills.
    pub(super) fn due_at(&self, journal_budget_bytes: u64) -> Option<Instant> {
        let delay = match self.bytes >= journal_budget_bytes / 4 {
            true => Duration::ZERO,
            false => INTERVAL.max(self.last_took * WORK_PER_CHECKPOINT),
        };
        Some(self.oldest? + delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_waits_longer_after_a_slow_one_but_not_until_the_journal_fills() {
        let (mut schedule, start) = (Schedule::default(), Instant::now());
        let seconds = |count| start + Duration::from_secs(count);
        assert_eq!(schedule.due_at(1000), None);
        schedule.applied(10, start);
        schedule.applied(10, seconds(5));
        assert_eq!(schedule.due_at(1000), Some(seconds(1)));

        schedule.checkpointed(Duration::from_secs(2));
        assert_eq!(schedule.due_at(1000), None);
        schedule.applied(249, seconds(10));
        assert_eq!(schedule.due_at(1000), Some(seconds(18)));
        schedule.applied(1, seconds(11));
        assert_eq!(schedule.due_at(1000), Some(seconds(10)));
    }
}

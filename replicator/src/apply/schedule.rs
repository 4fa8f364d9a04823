//! When to apply, and when the next checkpoint is due.

use std::time::{Duration, Instant};

use twinlog_journal::Sequence;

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
        let delay = if self.bytes >= journal_budget_bytes / 4 {
            Duration::ZERO
        } else {
            INTERVAL.max(self.last_took * WORK_PER_CHECKPOINT)
        };
        Some(self.oldest? + delay)
    }
}

/// How fast entries are applied, while there are any. What is recent counts the most.
#[derive(Default)]
pub(super) struct Pace {
    entries: u64,
    busy: Duration,
}

impl Pace {
    const MEMORY: Duration = Duration::from_secs(10);

    pub(super) fn note(&mut self, entries: u64, took: Duration) {
        self.entries += entries;
        self.busy += took;
        if self.busy > Self::MEMORY {
            self.entries /= 2;
            self.busy /= 2;
        }
    }

    pub(super) fn entries_per_second(&self) -> Option<u64> {
        (self.entries > 0).then(|| (self.entries as f64 / self.busy.as_secs_f64()) as u64)
    }
}

/// With `apply_every`, each round applies what had been received when it began.
pub(super) struct Rounds {
    every: Option<Duration>,
    next_at: Instant,
    allowed: Sequence,
}

impl Rounds {
    pub(super) fn new(every: Option<Duration>, now: Instant) -> Self {
        let next_at = now;
        let allowed = Sequence::NONE;
        Self {
            every,
            next_at,
            allowed,
        }
    }

    pub(super) fn next_at(&self) -> Instant {
        self.next_at
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.every.is_some() && now >= self.next_at
    }

    /// The last entry that may be applied now.
    pub(super) fn allowed(&mut self, now: Instant, received: Sequence) -> Sequence {
        let Some(every) = self.every else {
            return Sequence::MAX;
        };
        if now >= self.next_at {
            self.next_at = now + every;
            self.allowed = received;
        }
        self.allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_arrives_during_an_interval_waits_for_its_end() {
        let start = Instant::now();
        let mut rounds = Rounds::new(Some(Duration::from_secs(10)), start);
        let mut allowed = |seconds| {
            rounds
                .allowed(start + Duration::from_secs(seconds), Sequence(seconds))
                .0
        };
        assert_eq!([1, 10, 11, 20, 21].map(&mut allowed), [1, 1, 11, 11, 21]);
    }

    #[test]
    fn a_checkpoint_waits_longer_after_a_slow_one_but_not_until_the_journal_fills() {
        let mut schedule = Schedule::default();
        let start = Instant::now();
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

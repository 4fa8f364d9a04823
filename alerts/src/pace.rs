//! When a channel sends next: back-off after a failure, and batching and a rate limit for mail.
//! It does no I/O.

use std::time::{Duration, Instant};

use super::channel::Channel;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// The command may fail because of what one alert holds, which must not hold up the later ones for ever.
const COMMAND_ATTEMPTS: u32 = 10;

/// A mail waits until no alert has come for this long, but not for longer than `LONGEST_GATHERING`.
const QUIET: Duration = Duration::from_secs(2);
const LONGEST_GATHERING: Duration = Duration::from_secs(10);
/// After a burst of this many mails, there is one in each `MAIL_SPACING`.
const MAIL_BURST: u32 = 5;
const MAIL_SPACING: Duration = Duration::from_secs(60);

pub(super) struct Pace {
    channel: Channel,
    /// When the first and the last of the waiting alerts came.
    gathering: Option<(Instant, Instant)>,
    /// The rate limit: each mail moves this on by `MAIL_SPACING`, and the next mail waits until it is
    /// less than a burst ahead of the clock.
    spaced_until: Instant,
    failures: u32,
    retry_at: Instant,
}

impl Pace {
    pub(super) fn new(channel: Channel, now: Instant) -> Self {
        Self {
            channel,
            gathering: None,
            spaced_until: now,
            failures: 0,
            retry_at: now,
        }
    }

    pub(super) fn note_alert(&mut self, now: Instant) {
        self.gathering = Some((self.gathering.map_or(now, |(first, _)| first), now));
    }

    /// How long until the next send. A daemon that is stopping waits only for the back-off.
    pub(super) fn wait(&self, now: Instant, is_stopping: bool) -> Duration {
        let retry = self.retry_at.saturating_duration_since(now);
        if self.channel != Channel::Email || is_stopping {
            return retry;
        }
        let gathered_at = self.gathering.map_or(now, |(first, last)| {
            (last + QUIET).min(first + LONGEST_GATHERING)
        });
        let spacing = self
            .spaced_until
            .saturating_duration_since(now + MAIL_SPACING * (MAIL_BURST - 1));
        retry
            .max(spacing)
            .max(gathered_at.saturating_duration_since(now))
    }

    pub(super) fn note_attempt(&mut self) {
        self.gathering = None;
    }

    pub(super) fn note_sent(&mut self, now: Instant) {
        self.spaced_until = self.spaced_until.max(now) + MAIL_SPACING;
        self.note_working(now);
    }

    pub(super) fn note_working(&mut self, now: Instant) {
        self.failures = 0;
        self.retry_at = now;
    }

    /// False if the alert is to be given up.
    pub(super) fn note_failure(&mut self, now: Instant) -> bool {
        self.retry_at = now + LONGEST_RETRY.min(FIRST_RETRY * (1 << self.failures.min(16)));
        self.failures = self.failures.saturating_add(1);
        let gives_up = self.channel == Channel::Command && self.failures == COMMAND_ATTEMPTS;
        if gives_up {
            self.note_working(now);
        }
        !gives_up
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds in which a channel that works sends, given those in which alerts come.
    fn sent_at(channel: Channel, alerts: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let start = Instant::now();
        let alerts: Vec<_> = alerts.into_iter().collect();
        let mut pace = Pace::new(channel, start);
        let mut has_unsent = false;
        let sends = |&second: &u64| {
            let now = start + Duration::from_secs(second);
            if alerts.contains(&second) {
                pace.note_alert(now);
                has_unsent = true;
            }
            let sends = has_unsent && pace.wait(now, false).is_zero();
            if sends {
                pace.note_attempt();
                pace.note_sent(now);
                has_unsent = false;
            }
            sends
        };
        (0..2000).filter(sends).collect()
    }

    #[test]
    fn a_storm_is_one_mail_and_a_long_one_is_a_mail_a_minute() {
        assert_eq!(sent_at(Channel::Email, [0, 5]), [2, 7]);
        assert_eq!(sent_at(Channel::Email, 0..7), [8]);
        assert_eq!(
            sent_at(Channel::Email, (0..200).chain([1000, 1005])),
            [10, 21, 32, 43, 54, 70, 130, 190, 250, 1002, 1007]
        );
        assert_eq!(sent_at(Channel::Command, 0..9), (0..9).collect::<Vec<_>>());
    }

    #[test]
    fn retries_back_off_and_only_the_command_gives_up() {
        let waits = |channel| {
            let now = Instant::now();
            let mut pace = Pace::new(channel, now);
            let retry = || {
                pace.note_failure(now)
                    .then(|| pace.wait(now, true).as_secs())
            };
            std::iter::from_fn(retry).take(1000).collect::<Vec<_>>()
        };
        assert_eq!(waits(Channel::Command), [1, 2, 4, 8, 16, 32, 60, 60, 60]);
        assert_eq!(waits(Channel::Email)[999], 60);
    }
}

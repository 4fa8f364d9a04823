//! Sends the outbox's alerts through one channel, in order.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::{Alerts, Channel, Outcome, Pace, Shared, Stage};

/// An alert is stored before it is sent, or a crash would raise it again. But a disk that hangs must
/// not silence it.
const DISK_TIMEOUT: Duration = Duration::from_secs(1);

impl Alerts {
    /// The thread of one channel. Runs until the daemon has stopped.
    pub(super) fn keep_sending(&self, channel: Channel) {
        let mut shared = self.shared.lock();
        while shared.stage != Stage::Stopped {
            match shared.due_in(channel) {
                None => self.changed.wait(&mut shared),
                Some(Duration::ZERO) => self.send(channel, &mut shared),
                Some(wait) => _ = self.changed.wait_for(&mut shared, wait),
            }
        }
    }

    fn send(&self, channel: Channel, shared: &mut MutexGuard<'_, Shared>) {
        let unsent = shared.outbox.unsent(channel).take(channel.capacity());
        let (numbers, alerts): (Vec<_>, Vec<_>) = unsent
            .map(|(number, alert)| (number, alert.clone()))
            .unzip();
        shared.pace(channel).note_attempt();
        shared.sending.insert(channel, Instant::now());
        let version = shared.version;
        self.changed
            .wait_while_for(shared, |shared| shared.written < version, DISK_TIMEOUT);
        let is_called_off = || self.shared.lock().stage == Stage::Stopped;
        let outcome = MutexGuard::unlocked(shared, || {
            channel.send(&self.local, &alerts, &is_called_off)
        });
        shared.sending.remove(&channel);
        let last_number = numbers.last().copied().unwrap_or_default();
        let is_given_up = shared.record_outcome(channel, last_number, &outcome);
        self.announce(shared);
        if is_given_up {
            let name = channel.name();
            MutexGuard::unlocked(shared, || {
                for alert in &alerts {
                    tracing::warn!(
                        "the {name} keeps failing, and goes without this alert: {alert}"
                    );
                }
            });
        }
    }
}

impl Shared {
    /// Takes the alerts out of the channel's queue, unless they are to be retried. True if they are
    /// given up unsent.
    fn record_outcome(&mut self, channel: Channel, through_number: u64, outcome: &Outcome) -> bool {
        let has_failed = matches!(outcome, Outcome::Failed(_));
        // The stop may have killed the program. The alerts stay queued for the next start.
        if has_failed && self.stage == Stage::Stopped {
            return false;
        }
        match outcome.fault() {
            Some(fault) => self.outbox.failures.insert(channel, fault),
            None => self.outbox.failures.remove(&channel),
        };
        let pace = self.pace(channel);
        let now = Instant::now();
        if !has_failed {
            pace.note_sent(now);
        } else if pace.note_failure(now) {
            return false;
        }
        self.outbox.mark_sent(channel, through_number);
        has_failed
    }

    fn pace(&mut self, channel: Channel) -> &mut Pace {
        self.paces
            .get_mut(&channel)
            .expect("only a configured channel has a sender")
    }
}

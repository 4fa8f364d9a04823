//! Turns the server's times into this node's. The two clocks need not agree.

use std::time::Duration;

use twinlog_journal::Timestamp;

/// After this long a measurement no longer counts, since either clock may have been set.
const MEMORY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct ServerClock {
    /// The least by which a recent message has arrived after the time that it bears.
    offset_nanos: i64,
    measured_at: Timestamp,
}

impl ServerClock {
    pub(super) fn note_message(&mut self, sent_micros: i64, arrived: Timestamp) {
        let offset_nanos = arrived.0.saturating_sub(sent_micros.saturating_mul(1000));
        let is_stale = arrived < self.measured_at || arrived.since(self.measured_at) > MEMORY;
        if is_stale || offset_nanos < self.offset_nanos {
            *self = Self {
                offset_nanos,
                measured_at: arrived,
            };
        }
    }

    /// It is late by a message's way here, and so never early.
    pub(super) fn local(&self, micros: i64) -> Timestamp {
        Timestamp(
            micros
                .saturating_mul(1000)
                .saturating_add(self.offset_nanos),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quickest_recent_message_counts() {
        const SECOND: i64 = 1_000_000_000;
        let mut clock = ServerClock::default();
        clock.note_message(5, Timestamp(100 * SECOND + 5_100));
        clock.note_message(6, Timestamp(100 * SECOND + 90_000));
        assert_eq!(clock.local(4), Timestamp(100 * SECOND + 4_100));
        // The server's clock has been set back.
        clock.note_message(7, Timestamp(200 * SECOND + 7_100));
        assert_eq!(clock.local(7), Timestamp(200 * SECOND + 7_100));
    }
}

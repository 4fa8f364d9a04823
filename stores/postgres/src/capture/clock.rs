//! Turns the server's times into this node's. The two clocks need not agree.

use twinlog_journal::Timestamp;

#[derive(Default)]
pub(super) struct ServerClock {
    /// How far this node's clock is ahead.
    offset_nanos: i64,
}

impl ServerClock {
    /// The server has read `time` off its clock between `asked` and `answered`. The clocks count as differing by
    /// the least that this proves, so a server on the same machine has exact times however slowly it answers.
    pub(super) fn measured(asked: Timestamp, time: Timestamp, answered: Timestamp) -> Self {
        let nearest = time.max(asked).min(answered);
        Self {
            offset_nanos: nearest.0.saturating_sub(time.0),
        }
    }

    pub(super) fn local(&self, time: Timestamp) -> Timestamp {
        Timestamp(time.0.saturating_add(self.offset_nanos))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_shifts_nothing_and_another_clock_is_shifted_by_what_is_proved() {
        let local = |time| {
            let clock = ServerClock::measured(Timestamp(1000), Timestamp(time), Timestamp(2000));
            clock.local(Timestamp(time - 50)).0
        };
        assert_eq!(local(1001), 951);
        assert_eq!(local(1999), 1949);
        assert_eq!(local(300), 950);
        assert_eq!(local(9000), 1950);
    }
}

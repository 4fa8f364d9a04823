//! How much disk a journal may use, and which segments go to keep it there.

use crate::Sequence;

/// Left free on the journal's disk for the node's other state.
const RESERVE_BYTES: u64 = 64 << 20;
const LARGEST_SEGMENT_BYTES: u64 = 16 << 20;

/// The bytes that a journal may hold: its limit, or less if its disk is short of room.
pub(crate) fn budget(limit_bytes: u64, used_bytes: u64, free_bytes: u64) -> u64 {
    let room = used_bytes.saturating_add(free_bytes);
    limit_bytes.min(room - RESERVE_BYTES.min(room / 4))
}

/// Segments are a small part of the budget, because space is freed a whole segment at a time.
pub(crate) fn segment_bytes(budget_bytes: u64) -> u64 {
    LARGEST_SEGMENT_BYTES.min(budget_bytes / 8)
}

/// What retention knows of a segment.
#[derive(Clone, Copy)]
pub(crate) struct Held {
    pub(crate) last: Sequence,
    pub(crate) bytes: u64,
}

/// How many of the oldest `segments` to remove so that the rest fit in `allowed_bytes`.
/// Only segments that end by `expendable` may go, so the rest may still not fit.
pub(crate) fn surplus(segments: &[Held], allowed_bytes: u64, expendable: Sequence) -> usize {
    let mut used: u64 = segments.iter().map(|segment| segment.bytes).sum();
    let goes = |segment: &&Held| {
        let over = used > allowed_bytes;
        used -= segment.bytes;
        over && segment.last <= expendable
    };
    segments.iter().take_while(goes).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_small_disk_lowers_the_limit_and_keeps_a_reserve() {
        assert_eq!(budget(100 * MIB, 10 * MIB, 900 * MIB), 100 * MIB);
        assert_eq!(budget(9000 * MIB, 100 * MIB, 900 * MIB), 936 * MIB);
        assert_eq!(budget(9000 * MIB, 8 * MIB, 12 * MIB), 15 * MIB);
        assert_eq!(budget(9000 * MIB, 0, 0), 0);
    }

    #[test]
    fn the_oldest_go_until_the_rest_fit_but_never_one_that_is_needed() {
        let segments = [10, 20, 30].map(|last| Held {
            last: Sequence(last),
            bytes: 100,
        });
        assert_eq!(surplus(&segments, 300, Sequence(30)), 0);
        assert_eq!(surplus(&segments, 199, Sequence(30)), 2);
        assert_eq!(surplus(&segments, 0, Sequence(30)), 3);
        assert_eq!(surplus(&segments, 0, Sequence(19)), 1);
    }
}

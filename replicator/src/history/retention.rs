//! Which of a store's bases may go, and what they take. It does no I/O.

use twinlog_journal::{Sequence, Timestamp};

use super::Base;

/// The places of the whole bases. Replay can begin only at one of those.
fn whole(bases: &[Base]) -> impl DoubleEndedIterator<Item = usize> {
    (0..bases.len()).filter(|&place| !bases[place].info.span.is_partial)
}

pub(super) fn oldest(bases: &[Base]) -> Option<&Base> {
    Some(&bases[whole(bases).next()?])
}

pub(super) fn newest(bases: &[Base]) -> Option<&Base> {
    Some(&bases[whole(bases).next_back()?])
}

/// How many of the oldest serve no instant from `start` on.
pub(super) fn expired(bases: &[Base], start: Timestamp) -> usize {
    let kept = whole(bases).rfind(|&place| bases[place].info.time <= start);
    kept.or(whole(bases).next()).unwrap_or(bases.len())
}

/// How many go with the oldest whole base, and from when the rest would serve. `None` if it is the only one.
pub(super) fn next_step(bases: &[Base]) -> Option<(Timestamp, usize)> {
    whole(bases)
        .nth(1)
        .map(|place| (bases[place].info.time, place))
}

pub(super) fn bytes(bases: &[Base]) -> u64 {
    let later = bases.iter().skip(1).map(|base| base.info.own_bytes);
    later.chain(bases.first().map(|base| base.info.bytes)).sum()
}

/// The journal is needed from this entry on.
pub(super) fn first_needed(bases: &[Base]) -> Option<Sequence> {
    bases.iter().map(|base| base.info.span.replay_after).min()
}

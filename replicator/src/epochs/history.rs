//! Who wrote which entries, so that two nodes can tell whether equal numbers mean equal entries.

use serde::{Deserialize, Serialize};
use twinlog_journal::{EpochNumber, Sequence};

/// The entries that one run of a primary's daemon wrote.
///
/// Each run gets its own random id, rather than each epoch. A primary that was rolled back to a
/// snapshot, or lost its state, then cannot pass off new entries as old ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Timeline {
    pub(crate) epoch: EpochNumber,
    pub(crate) id: u64,
    pub(crate) first: Sequence,
}

/// The last entry that a node holds, and the timeline that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tip {
    pub(crate) timeline: Timeline,
    pub(crate) last: Sequence,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimelineHistory {
    timelines: Vec<Timeline>,
}

impl TimelineHistory {
    pub(crate) fn last_start(&self) -> Option<Sequence> {
        self.timelines.last().map(|timeline| timeline.first)
    }

    pub(crate) fn last_epoch(&self) -> Option<EpochNumber> {
        self.timelines.last().map(|timeline| timeline.epoch)
    }

    pub(crate) fn start_of(&self, epoch: EpochNumber) -> Option<Sequence> {
        Some(
            self.timelines
                .iter()
                .find(|timeline| timeline.epoch == epoch)?
                .first,
        )
    }

    /// The last entry that a node which holds this history up to `last` shares with `other`.
    pub(crate) fn fork(&self, last: Sequence, other: &Self) -> Sequence {
        let end = |history: &Self, timeline: &Timeline| {
            let next = history.timelines.get(
                history
                    .timelines
                    .iter()
                    .position(|known| known == timeline)?
                    + 1,
            );
            Some(next.map_or(last, |next| next.first.previous().min(last)))
        };
        self.timelines
            .iter()
            .rev()
            .find_map(|timeline| Some(end(self, timeline)?.min(end(other, timeline)?)))
            .unwrap_or_default()
    }

    /// Earlier timelines that never got an entry are forgotten.
    pub(crate) fn begin(&mut self, timeline: Timeline) {
        self.timelines
            .retain(|earlier| earlier.first < timeline.first);
        self.timelines.push(timeline);
    }

    /// `None` for a node that holds no entry.
    pub(crate) fn tip(&self, last: Sequence) -> Option<Tip> {
        let timeline = *self
            .timelines
            .iter()
            .rfind(|timeline| timeline.first <= last)?;
        Some(Tip { timeline, last })
    }

    /// Disowns the entries after `kept`, up to the last one. Whoever has applied any has then diverged.
    pub(crate) fn discard(&mut self, kept: Sequence, last: Sequence) {
        if let Some(Tip { timeline, .. }) = self.tip(last) {
            self.begin(Timeline {
                id: !timeline.id,
                first: kept.next(),
                ..timeline
            });
        }
    }

    /// Whether the entry at `tip` is among those.
    pub(crate) fn has_discarded(&self, tip: Tip) -> bool {
        self.tip(tip.last)
            .is_some_and(|own| own.timeline.id == !tip.timeline.id)
    }

    /// Whether a node at `tip` holds only entries of this history, which has got to `written`.
    pub(crate) fn includes(&self, tip: Tip, written: Sequence) -> bool {
        tip.last <= written && self.tip(tip.last) == Some(tip)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(timelines: &[(u64, u64)]) -> TimelineHistory {
        let mut history = TimelineHistory::default();
        for &(id, first) in timelines {
            let epoch = EpochNumber::FIRST;
            let first = Sequence(first);
            history.begin(Timeline { epoch, id, first });
        }
        history
    }

    #[test]
    fn the_fork_is_the_last_entry_that_both_have() {
        let own = history(&[(1, 1), (2, 50), (3, 200)]);
        let fork = |last, other: &[(u64, u64)]| own.fork(Sequence(last), &history(other)).0;
        assert_eq!(fork(300, &[(1, 1), (2, 50), (9, 120)]), 119);
        assert_eq!(fork(300, &[(1, 1), (2, 50), (9, 250)]), 199);
        assert_eq!(fork(100, &[(1, 1), (2, 50), (9, 120)]), 100);
        assert_eq!(fork(300, &[(9, 1)]), 0);
    }

    #[test]
    fn a_backup_follows_across_restarts_but_not_past_a_fork() {
        let backup = history(&[(1, 1)]);
        let follows = |last, primary: &[(u64, u64)]| {
            history(primary).includes(backup.tip(Sequence(last)).unwrap(), Sequence(500))
        };
        assert!(follows(100, &[(1, 1)]));
        assert!(follows(100, &[(1, 1), (2, 101), (3, 200)]));
        assert!(!follows(100, &[(1, 1), (2, 100)]), "rolled back");
        assert!(!follows(100, &[(9, 1)]), "lost its state");
        assert!(!follows(501, &[(1, 1)]), "rolled back while running");
        assert_eq!(backup.tip(Sequence::NONE), None);
    }
}

//! Who wrote which entries, so that two nodes can tell whether equal numbers mean equal entries.

use serde::{Deserialize, Serialize};
use twinlog_journal::{Epoch, Sequence};

/// The entries that one run of a primary's daemon wrote.
///
/// Each run gets its own random id, rather than each epoch. A primary that was rolled back to a
/// snapshot, or lost its state, then cannot pass off new entries as old ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) epoch: Epoch,
    pub(crate) id: u128,
    pub(crate) first: Sequence,
}

/// The last entry that a node holds, and the span that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tip {
    pub(crate) span: Span,
    pub(crate) last: Sequence,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct History {
    spans: Vec<Span>,
}

impl History {
    pub(crate) fn last_start(&self) -> Option<Sequence> {
        self.spans.last().map(|span| span.first)
    }

    /// Earlier spans that never got an entry are forgotten.
    pub(crate) fn begin(&mut self, span: Span) {
        self.spans.retain(|earlier| earlier.first < span.first);
        self.spans.push(span);
    }

    /// `None` for a node that holds no entry.
    pub(crate) fn tip(&self, last: Sequence) -> Option<Tip> {
        let span = *self.spans.iter().rfind(|span| span.first <= last)?;
        Some(Tip { span, last })
    }

    /// Whether a node at `tip` holds only entries of this history, which has got to `written`.
    pub(crate) fn includes(&self, tip: Tip, written: Sequence) -> bool {
        tip.last <= written && self.tip(tip.last) == Some(tip)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(spans: &[(u128, u64)]) -> History {
        let mut history = History::default();
        for &(id, first) in spans {
            let (epoch, first) = (Epoch::FIRST, Sequence(first));
            history.begin(Span { epoch, id, first });
        }
        history
    }

    #[test]
    fn a_backup_follows_across_restarts_but_not_past_a_fork() {
        let backup = history(&[(1, 1)]);
        let follows = |last, primary: &[(u128, u64)]| {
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

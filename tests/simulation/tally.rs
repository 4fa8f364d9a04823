//! Counts what a run has got to do, so that a simulation which does nothing cannot pass.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    Commit,
    SynchronousCommit,
    Switchover,
    Failover,
    Kill,
    PowerCut,
    WholeCopy,
    TableCopy,
    QueueSlice,
    Comparison,
    /// One worker's part of a batch.
    Share,
    Deadlock,
    Straggler,
    Unlink,
    Rewrite,
    ReaderEnded,
    /// A failover has lost a write, and a node had given a figure for that.
    LossWithinFigure,
}

pub(super) const EVENTS: [Event; 17] = {
    use Event::*;
    [
        Commit,
        SynchronousCommit,
        Switchover,
        Failover,
        Kill,
        PowerCut,
        WholeCopy,
        TableCopy,
        QueueSlice,
        Comparison,
        Share,
        Deadlock,
        Straggler,
        Unlink,
        Rewrite,
        ReaderEnded,
        LossWithinFigure,
    ]
};

static COUNTS: [AtomicU64; EVENTS.len()] = [const { AtomicU64::new(0) }; EVENTS.len()];

pub(super) fn count(event: Event) {
    COUNTS[event as usize].fetch_add(1, Relaxed);
}

pub(super) fn total(event: Event) -> u64 {
    COUNTS[event as usize].load(Relaxed)
}

/// In the order of `EVENTS`.
pub(super) fn counts() -> [u64; EVENTS.len()] {
    EVENTS.map(total)
}

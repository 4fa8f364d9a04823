//! Gives a group's files and rows one order, on the primary.
//!
//! A change to a file is journaled as it is made, and a commit only once it has been decoded. So a new file is
//! never behind the row that names it, but an unlink is often ahead of the `DELETE` that came before it. Each
//! such *removal* is therefore marked, and a backup applies none until a *consistency point* covers it.
//!
//! A point is found by a probe. Table capture reads its store's position while no removal is journaled, and
//! journals the point exactly when it has got there. The commits up to the point then include each one from
//! before an earlier removal, and none that names a file from after a later one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use twinlog_journal::{Appender, Body, Change, Mark, Scope, Sequence};

/// How long a removal waits for a probe. One that takes longer is void, so a database that hangs delays one call.
const LONGEST_PROBE: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Inner {
    /// The first removal after each probe, for as long as no point covers it.
    uncovered: VecDeque<Sequence>,
    /// A removal has been journaled since the last probe.
    has_new_removal: bool,
    wants_probe: bool,
    is_probing: bool,
    /// A point is wanted though it may cover nothing.
    owes_point: bool,
    is_closed: bool,
}

pub struct Order {
    appender: Arc<Appender>,
    /// False unless the group journals both files and rows.
    is_needed: bool,
    inner: Mutex<Inner>,
    changed: Condvar,
}

/// The removals that a probe's position covers.
#[derive(Clone, Copy)]
pub struct Covered(Sequence);

/// While it lasts, removals wait. There must be only one at a time.
pub struct Probe<'a>(&'a Order);

impl Order {
    pub(crate) fn new(appender: Arc<Appender>, is_needed: bool) -> Self {
        let inner = Inner {
            // The last daemon may have left some.
            uncovered: is_needed.then_some(Sequence::NONE).into_iter().collect(),
            wants_probe: is_needed,
            ..Inner::default()
        };
        Self {
            appender,
            is_needed,
            inner: Mutex::new(inner),
            changed: Condvar::new(),
        }
    }

    /// Journals a change that takes a name from a file, or a gap mark, which may hide any.
    pub fn append_removal(&self, body: Body<'_>) -> Sequence {
        if !self.is_needed {
            return self.appender.append(body);
        }
        let mut inner = self.inner.lock();
        let body = match body {
            Body::Change(change) => Body::Change(Change {
                scope: Scope::Removal,
                ..change
            }),
            gap => gap,
        };
        self.changed
            .wait_while_for(&mut inner, |inner| inner.is_probing, LONGEST_PROBE);
        inner.is_probing = false;
        let entry = self.appender.append(body);
        if !std::mem::replace(&mut inner.has_new_removal, true) {
            inner.wants_probe = true;
            inner.uncovered.push_back(entry);
            self.changed.notify_all();
        }
        entry
    }

    /// Whether the backups wait for a point.
    pub fn has_uncovered(&self) -> bool {
        let inner = self.inner.lock();
        inner.owes_point || !inner.uncovered.is_empty()
    }

    /// Returns as soon as a removal needs a probe, after `timeout`, or at `close`.
    pub fn await_removal(&self, timeout: Duration) {
        let is_idle = |inner: &mut Inner| !inner.wants_probe && !inner.is_closed;
        self.changed
            .wait_while_for(&mut self.inner.lock(), is_idle, timeout);
    }

    pub fn close(&self) {
        self.inner.lock().is_closed = true;
        self.changed.notify_all();
    }

    /// The caller reads its store's position next.
    pub fn begin_probe(&self) -> Probe<'_> {
        self.inner.lock().is_probing = true;
        Probe(self)
    }

    /// Has another point made, because those that were under way will never be reached.
    pub fn probe_again(&self) {
        let mut inner = self.inner.lock();
        inner.wants_probe |= !inner.uncovered.is_empty();
    }

    /// For a backup that has missed entries, and so cannot tell whether some removal is uncovered.
    pub(crate) fn demand_point(&self) {
        let mut inner = self.inner.lock();
        inner.owes_point = self.is_needed;
        inner.wants_probe |= self.is_needed;
        self.changed.notify_all();
    }

    /// To be called once the journal has every commit up to a probe's position, and before it gets one that is
    /// later than the probe's end.
    pub fn reach(&self, Covered(last): Covered) {
        let mut inner = self.inner.lock();
        let count = inner.uncovered.partition_point(|&removal| removal <= last);
        if std::mem::take(&mut inner.owes_point) || count > 0 {
            inner.uncovered.drain(..count);
            let next_removal = inner.uncovered.front().copied();
            self.appender
                .append(Body::Mark(Mark::ConsistencyPoint { next_removal }));
        }
    }
}

impl Probe<'_> {
    /// `None` if a removal has not waited for it.
    pub fn end(self) -> Option<Covered> {
        let mut inner = self.0.inner.lock();
        let is_exact = std::mem::take(&mut inner.is_probing);
        inner.has_new_removal &= !is_exact;
        inner.wants_probe &= !is_exact;
        is_exact.then(|| Covered(self.0.appender.written()))
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        self.0.inner.lock().is_probing = false;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use twinlog_journal::{EpochNumber, Journal, Position};

    use super::*;

    #[test]
    fn a_removal_stays_uncovered_by_an_earlier_probe_also_when_a_point_has_been_demanded() {
        let directory = tempfile::tempdir().unwrap();
        let (journal, _) = Journal::open(directory.path(), 1 << 20).unwrap();
        let first = Position {
            epoch: EpochNumber::FIRST,
            sequence: Sequence(1),
        };
        let order = Order::new(Appender::start(journal, first), true);
        let earlier = order.begin_probe().end().unwrap();
        order.demand_point();
        order.append_removal(Body::Mark(Mark::Gap(crate::StoreKind::Files.id())));
        order.reach(earlier);
        assert!(order.has_uncovered());
        order.reach(order.begin_probe().end().unwrap());
        assert!(!order.has_uncovered());
        order.appender.close();
    }
}

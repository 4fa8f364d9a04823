//! Synchronous delivery: holds an acknowledgement back until a failover would keep its entry.
//!
//! Where it goes out sooner, `sync-degraded` is raised first. That is after the timeout, and for an entry that a
//! backup has stored while single objects await copies. With no timeout, entries wait for the copy of a whole
//! store, unless their store has *waived* that because they are in the copy's way.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use twinlog_journal::Sequence;

use crate::lookahead::Prospect;
use crate::{Alarm, Code, Problems, QueueStart};

/// A backup has caught up when it gets within this long of the primary.
const CLOSE_BEHIND: Duration = Duration::from_secs(1);

/// A backup that is well reports more often.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);

struct Waiter {
    entry: Sequence,
    since: Instant,
    /// Told whether it may acknowledge.
    release: Box<dyn FnOnce(bool) + Send>,
}

#[derive(Default)]
struct Inner {
    /// The furthest that any backup has got.
    kept: Sequence,
    stored: Sequence,
    /// The same as `stored`, short of the entries that await the copy of a whole store.
    copied: Sequence,
    /// The entries up to here do not wait for such a copy.
    waived: Sequence,
    /// When one last said so.
    heard_at: Option<Instant>,
    /// The last entry that was acknowledged as only stored, until it is kept.
    at_risk: Option<Sequence>,
    /// Present while delivery is asynchronous. It has the primary's last entry at some moment, and that
    /// moment. A backup that gets there within `CLOSE_BEHIND` has caught up. At first no entry will do.
    degraded: Option<(Sequence, Instant)>,
    is_closed: bool,
    waiters: Vec<Waiter>,
}

pub struct SyncAcks {
    timeout: Option<Duration>,
    inner: Mutex<Inner>,
    advanced: Condvar,
    has_waiters: Notify,
    timed_out: Alarm,
    partial: Alarm,
}

impl Inner {
    fn acknowledgeable(&self) -> Sequence {
        self.stored.min(self.waived).max(self.copied)
    }

    fn covers(&self, entry: Sequence) -> bool {
        self.acknowledgeable() >= entry || self.degraded.is_some()
    }
}

impl SyncAcks {
    pub(crate) fn new(timeout: Option<Duration>, problems: &Problems) -> Self {
        let inner = Inner {
            waived: timeout.map_or(Sequence::NONE, |_| Sequence::MAX),
            ..Inner::default()
        };
        Self {
            timeout,
            inner: Mutex::new(inner),
            advanced: Condvar::new(),
            has_waiters: Notify::new(),
            timed_out: problems.alarm(Code::SyncDegraded),
            partial: problems.alarm(Code::SyncDegraded),
        }
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// How a copy of the whole store must queue its objects' changes.
    pub fn queue_start(&self) -> QueueStart {
        self.timeout
            .map_or(QueueStart::StoreCopy, |_| QueueStart::Lease)
    }

    /// Lets the entries up to `entry` go once a backup has stored them, since a copy would wait for their commits.
    pub fn waive_copy(&self, entry: Sequence) {
        self.change(|inner| inner.waived = inner.waived.max(entry));
    }

    pub fn is_degraded(&self) -> bool {
        self.inner.lock().degraded.is_some()
    }

    /// Whether a call to `after` has been waiting for longer than a backup that is well would take.
    pub fn is_stalled(&self) -> bool {
        self.inner
            .lock()
            .waiters
            .first()
            .is_some_and(|oldest| oldest.since.elapsed() > CLOSE_BEHIND)
    }

    /// Calls `release` once `entry` may be acknowledged, or with false if it never may.
    pub fn after(&self, entry: Sequence, release: impl FnOnce(bool) + Send + 'static) {
        self.change(|inner| {
            inner.waiters.push(Waiter {
                entry,
                since: Instant::now(),
                release: Box::new(release),
            })
        });
        self.has_waiters.notify_one();
    }

    /// For a caller that keeps its own time. Waits up to `timeout` for all of `entries`, and returns the last
    /// entry that may be acknowledged.
    pub fn wait(&self, entries: RangeInclusive<Sequence>, timeout: Duration) -> Sequence {
        let (first, entry) = entries.into_inner();
        let mut inner = self.inner.lock();
        self.advanced
            .wait_while_for(&mut inner, |inner| !inner.covers(entry), timeout);
        let last = if inner.covers(entry) {
            entry
        } else {
            inner.acknowledgeable()
        };
        if last >= first {
            self.note_release(&mut inner, last);
        }
        last
    }

    /// Whether a backup has stored it, so that nothing is left to wait for.
    pub fn has_delivered(&self, entry: Sequence) -> bool {
        self.inner.lock().stored >= entry
    }

    pub fn has_backup(&self) -> bool {
        self.inner
            .lock()
            .heard_at
            .is_some_and(|at| at.elapsed() < LONGEST_SILENCE)
    }

    fn note_release(&self, inner: &mut Inner, entry: Sequence) {
        if entry > inner.kept && inner.degraded.is_none() {
            inner.at_risk = inner.at_risk.max(Some(entry));
            self.partial.raise(
                "a failover may lose acknowledged changes to the objects that the backup is still \
                 to copy; run `twinlog wait`, which returns when it has them all"
                    .into(),
            );
        }
    }

    /// To be called when someone has waited for longer than the timeout.
    pub fn degrade(&self) {
        self.change(|inner| {
            inner
                .degraded
                .get_or_insert((Sequence::MAX, Instant::now()));
            self.timed_out.raise(
                "delivery is asynchronous, because no backup has taken a write within sync_timeout, so \
                 a failover may lose what was acknowledged; it is synchronous again once a backup \
                 has caught up"
                    .into(),
            );
        });
    }

    pub(crate) fn advance(&self, prospect: Prospect, written: Sequence, now: Instant) {
        self.change(|inner| {
            let received = prospect.stored;
            inner.heard_at = Some(now);
            inner.kept = inner.kept.max(prospect.kept);
            inner.stored = inner.stored.max(received);
            inner.copied = inner.copied.max(received.min(prospect.copied));
            if inner.at_risk.take_if(|it| *it <= prospect.kept).is_some() {
                self.partial.clear();
            }
            match inner.degraded {
                Some((target, since))
                    if received >= written
                        || (received >= target && now <= since + CLOSE_BEHIND) =>
                {
                    inner.degraded = None;
                    self.timed_out.clear();
                }
                Some((_, since)) if now > since + CLOSE_BEHIND => {
                    inner.degraded = Some((written, now))
                }
                _ => {}
            }
        });
    }

    /// No backup will receive anything more.
    pub(crate) fn close(&self) {
        self.change(|inner| inner.is_closed = true);
    }

    /// Runs until it is dropped.
    pub(crate) async fn keep_time(&self) {
        let Some(timeout) = self.timeout else { return };
        loop {
            let oldest = self.inner.lock().waiters.first().map(|waiter| waiter.since);
            match oldest {
                None => self.has_waiters.notified().await,
                Some(since) if since.elapsed() >= timeout => self.degrade(),
                Some(since) => tokio::time::sleep_until((since + timeout).into()).await,
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut Inner)) {
        let mut inner = self.inner.lock();
        change(&mut inner);
        let mut due = Vec::new();
        for waiter in std::mem::take(&mut inner.waiters) {
            match inner.covers(waiter.entry) {
                false if !inner.is_closed => inner.waiters.push(waiter),
                false => due.push((waiter.release, false)),
                true => {
                    self.note_release(&mut inner, waiter.entry);
                    due.push((waiter.release, true));
                }
            }
        }
        drop(inner);
        self.advanced.notify_all();
        due.into_iter()
            .for_each(|(release, is_covered)| release(is_covered));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delivery_is_synchronous_again_only_once_a_backup_is_close_behind() {
        let sync_acks = SyncAcks::new(None, &Problems::new("", ""));
        let start = Instant::now();
        let (answers, answered) = std::sync::mpsc::channel();
        let ask = |entry| {
            let answers = answers.clone();
            sync_acks.after(Sequence(entry), move |may| {
                answers.send((entry, may)).unwrap()
            });
        };
        let advance = |received, written, millis| {
            sync_acks.advance(
                Prospect {
                    as_of: None,
                    kept: Sequence(received),
                    stored: Sequence(received),
                    copied: Sequence(received),
                },
                Sequence(written),
                start + Duration::from_millis(millis),
            );
            sync_acks.is_degraded()
        };
        ask(5);
        ask(9);
        advance(5, 9, 0);
        assert_eq!(answered.try_iter().collect::<Vec<_>>(), [(5, true)]);
        sync_acks.degrade();
        assert_eq!(answered.try_iter().collect::<Vec<_>>(), [(9, true)]);
        assert_eq!(
            [
                advance(10, 100, 5000),
                advance(100, 200, 7000),
                advance(200, 210, 7500)
            ],
            [true, true, false]
        );
        ask(210);
        sync_acks.close();
        assert_eq!(answered.try_iter().collect::<Vec<_>>(), [(210, false)]);
    }
}

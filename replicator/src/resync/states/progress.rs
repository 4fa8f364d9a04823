//! How far the copies that are under way have got, for the bar and the estimate in `status`.

use std::time::{Duration, Instant};

use twinlog_journal::ObjectId;

use super::{Inner, SyncStates};
use crate::CopyProgress;

/// The primary is told no more often than this.
const REPORT_EVERY: Duration = Duration::from_millis(500);
/// A pace that was measured over less time says nothing.
const SHORTEST_MEASURE: Duration = Duration::from_secs(1);

pub(super) struct Meter {
    began: Instant,
    /// What an earlier try had finished, which says nothing of the pace.
    bytes_at_start: u64,
    reported_at: Instant,
    shown: CopyProgress,
}

impl Meter {
    /// True if the primary is to be told.
    fn update(meter: &mut Option<Self>, done_bytes: u64, total_bytes: u64) -> bool {
        let now = Instant::now();
        let shown = CopyProgress {
            done_bytes: done_bytes.min(total_bytes),
            total_bytes,
            remaining_seconds: None,
        };
        let Some(meter) = meter.as_mut().filter(|it| it.bytes_at_start <= done_bytes) else {
            *meter = Some(Self {
                began: now,
                bytes_at_start: done_bytes,
                reported_at: now,
                shown,
            });
            return true;
        };
        let measured = now - meter.began;
        let brought = done_bytes - meter.bytes_at_start;
        meter.shown = shown;
        meter.shown.remaining_seconds = (brought > 0 && measured >= SHORTEST_MEASURE).then(|| {
            let share = total_bytes.saturating_sub(done_bytes) as f64 / brought as f64;
            (measured.as_secs_f64() * share).ceil() as u64
        });
        let is_due = now - meter.reported_at >= REPORT_EVERY;
        if is_due {
            meter.reported_at = now;
        }
        is_due
    }
}

impl SyncStates {
    pub(crate) fn copy_progress(&self) -> Option<CopyProgress> {
        let meters = [&self.store_meter, &self.objects_meter];
        let shown = meters.map(|meter| meter.lock().as_ref().map(|meter| meter.shown));
        shown.into_iter().flatten().reduce(CopyProgress::beside)
    }

    /// For a store that copies all that differs in [`Replica::fetch`](crate::Replica::fetch).
    pub fn show_store_copy(&self, done_bytes: u64, total_bytes: u64) {
        if Meter::update(&mut self.store_meter.lock(), done_bytes, total_bytes) {
            self.news.send_replace(());
        }
    }

    /// For an object whose copy cannot begin yet, so that the bar has it from the start.
    pub fn expect_bytes(&self, id: ObjectId, bytes: u64) {
        if let Some(live) = self.inner.lock().spills.get_mut(&id) {
            live.size_bytes = bytes;
        }
    }

    pub(crate) fn hide_store_copy(&self) {
        *self.store_meter.lock() = None;
    }

    /// Adds up the objects that await their copies, and those that have had them since none did.
    pub(super) fn measure_copies(&self, inner: &mut Inner) {
        let mut done = inner.finished_bytes;
        let mut total = inner.finished_bytes;
        for live in (inner.spills.values()).filter(|live| live.spill.is_syncing()) {
            done += live.received_bytes.min(live.size_bytes);
            total += live.size_bytes;
        }
        let mut meter = self.objects_meter.lock();
        if total == inner.finished_bytes {
            inner.finished_bytes = 0;
            *meter = None;
        } else if Meter::update(&mut meter, done, total) {
            self.news.send_replace(());
        }
    }
}

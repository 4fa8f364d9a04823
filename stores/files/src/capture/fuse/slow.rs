//! Keeps slow calls from taking all the threads that read the kernel's requests.
//!
//! Any call that moves data can wait long for the disk, though most do not. Handing a call to
//! another thread costs more than a quick one takes. So it runs where it was read for as long as
//! that leaves some threads free, and beyond that on an extra thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

/// How many of the threads that read requests never run a slow call.
const KEPT_FREE: usize = 2;
/// How long an extra thread waits for another call before it ends.
const IDLE: Duration = Duration::from_secs(5);

type Call = Box<dyn FnOnce() + Send>;

pub(super) struct SlowCalls {
    /// How many more may run on the threads that read requests.
    free_slots: AtomicUsize,
    extra: Arc<ExtraThreads>,
}

/// The right to run one slow call on the thread that read it.
pub(super) struct Slot<'a>(&'a AtomicUsize);

/// There is one for each call, so none waits for another. The kernel bounds their number, since
/// each call has a thread of the application waiting for it, or counts as a background request.
#[derive(Default)]
struct ExtraThreads {
    queue: Mutex<Queue>,
    queued: Condvar,
}

#[derive(Default)]
struct Queue {
    calls: VecDeque<Call>,
    idle_threads: usize,
}

impl SlowCalls {
    pub(super) fn new(threads: usize) -> Self {
        Self {
            free_slots: AtomicUsize::new(threads.saturating_sub(KEPT_FREE)),
            extra: Arc::default(),
        }
    }

    pub(super) fn take_slot(&self) -> Option<Slot<'_>> {
        let take = |free: usize| free.checked_sub(1);
        let taken = self
            .free_slots
            .try_update(Ordering::Relaxed, Ordering::Relaxed, take);
        taken.ok().map(|_| Slot(&self.free_slots))
    }

    /// Runs a call that got no slot.
    pub(super) fn hand_over(&self, call: impl FnOnce() + Send + 'static) {
        let mut queue = self.extra.queue.lock();
        if queue.idle_threads <= queue.calls.len() {
            let extra = Arc::clone(&self.extra);
            let thread = std::thread::Builder::new().name("fuse-extra".into());
            if thread.spawn(move || extra.work()).is_err() {
                // Holding others up is better than failing the call.
                drop(queue);
                return call();
            }
            queue.idle_threads += 1;
        }
        queue.calls.push_back(Box::new(call));
        self.extra.queued.notify_one();
    }
}

impl ExtraThreads {
    /// The thread has been counted as idle by the one that started it.
    fn work(&self) {
        let mut queue = self.queue.lock();
        loop {
            self.queued
                .wait_while_for(&mut queue, |queue| queue.calls.is_empty(), IDLE);
            queue.idle_threads -= 1;
            let Some(call) = queue.calls.pop_front() else {
                return;
            };
            MutexGuard::unlocked(&mut queue, call);
            queue.idle_threads += 1;
        }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

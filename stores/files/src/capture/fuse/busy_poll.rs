//! Keeps one thread awake for a caller that makes one call after another.
//!
//! Waking a thread for each request costs more than most requests do. But the kernel wakes one for as long
//! as any is waiting in `read`, and fuser's threads return there after each request. So during a *run*, all
//! but one stay behind in the request that they last served, and that one looks for the next without sleeping.
//!
//! This decides only who waits where. A run ends when another caller is seen, when no request comes, and
//! when one takes long, so that no other call waits behind it.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec};

/// How many calls in a row begin a run.
const RUN_FROM: u32 = 16;
/// How long a thread looks for the next request, and so the most time that is wasted for each run.
const LOOKING: Duration = Duration::from_micros(200);
/// A run ends when nothing has been answered for this long, which is checked as often.
const STALL: Duration = Duration::from_millis(1);

pub(in crate::capture) struct BusyPoll {
    threads: usize,
    /// Absent until the mount is served, and with one core, which the caller needs.
    device: OnceLock<OwnedFd>,
    state: Mutex<PollState>,
    ended: Condvar,
}

struct PollState {
    caller: u32,
    calls_in_a_row: u32,
    answered_at: Instant,
    /// Threads that are within a request, and those that stay behind.
    serving: usize,
    resting: usize,
    /// Tells those that their run is over.
    run: u64,
}

/// One request. To be dropped after its answer is sent.
pub(super) struct Serving<'a>(&'a BusyPoll);

impl BusyPoll {
    pub(in crate::capture) fn new(threads: usize) -> Self {
        Self {
            threads,
            device: OnceLock::new(),
            state: Mutex::new(PollState {
                caller: 0,
                calls_in_a_row: 0,
                answered_at: Instant::now(),
                serving: 0,
                resting: 0,
                run: 0,
            }),
            ended: Condvar::new(),
        }
    }

    pub(in crate::capture) fn begin(&self, device: BorrowedFd<'_>) {
        if std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1)
            && let Ok(device) = device.try_clone_to_owned()
        {
            self.device.get_or_init(|| device);
        }
    }

    /// `caller` is the id of its thread.
    pub(super) fn serve(&self, caller: u32) -> Serving<'_> {
        let mut state = self.state.lock();
        let has_paused = state.serving == 0 && state.answered_at.elapsed() > 2 * LOOKING;
        if std::mem::replace(&mut state.caller, caller) != caller || has_paused {
            self.end_run(&mut state);
        }
        state.calls_in_a_row = state.calls_in_a_row.saturating_add(1);
        state.serving += 1;
        Serving(self)
    }

    pub(super) fn is_in_run(&self) -> bool {
        self.state.lock().calls_in_a_row >= RUN_FROM
    }

    /// For a request of a kind that one caller has several of at once.
    pub(super) fn need_all_threads(&self) {
        self.end_run(&mut self.state.lock());
    }

    fn end_run(&self, state: &mut PollState) {
        state.calls_in_a_row = 0;
        if std::mem::take(&mut state.resting) > 0 {
            state.run += 1;
            self.ended.notify_all();
        }
    }

    /// The first to stay behind also sees to it that the run is getting on.
    fn rest(&self, mut state: MutexGuard<'_, PollState>) {
        let run = state.run;
        let is_first = state.resting == 0;
        state.resting += 1;
        while state.run == run {
            if !is_first {
                self.ended.wait(&mut state);
            } else if self.ended.wait_for(&mut state, STALL).timed_out()
                && state.run == run
                && state.answered_at.elapsed() > STALL
            {
                self.end_run(&mut state);
            }
        }
    }
}

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        let busy_poll = self.0;
        let mut state = busy_poll.state.lock();
        let now = Instant::now();
        state.serving -= 1;
        state.answered_at = now;
        let (Some(device), RUN_FROM..) = (busy_poll.device.get(), state.calls_in_a_row) else {
            return;
        };
        if state.resting + 1 < busy_poll.threads {
            return busy_poll.rest(state);
        }
        drop(state);
        let mut polled = [PollFd::new(device, PollFlags::IN)];
        while rustix::event::poll(&mut polled, Some(&Timespec::default())) == Ok(0) {
            if now.elapsed() > LOOKING {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    /// Of two threads, in the middle of a run of caller 1. No request ever waits at its device.
    fn in_a_run() -> BusyPoll {
        let busy_poll = BusyPoll::new(2);
        busy_poll
            .device
            .get_or_init(|| UnixDatagram::unbound().unwrap().into());
        let mut state = busy_poll.state.lock();
        state.caller = 1;
        state.calls_in_a_row = RUN_FROM;
        // As if a request were being served, so that no pause can end the run.
        state.serving = 1;
        drop(state);
        busy_poll
    }

    #[test]
    fn a_thread_that_stays_behind_comes_back_while_a_request_hangs() {
        let busy_poll = in_a_run();
        drop(busy_poll.serve(1));
        let state = busy_poll.state.lock();
        assert_eq!((state.run, state.resting, state.calls_in_a_row), (1, 0, 0));
    }

    #[test]
    fn the_last_thread_never_stays_behind_and_another_caller_brings_all_back() {
        let busy_poll = in_a_run();
        busy_poll.state.lock().resting = 1;
        drop(busy_poll.serve(1));
        assert!(busy_poll.is_in_run());
        assert_eq!(busy_poll.state.lock().resting, 1);

        drop(busy_poll.serve(2));
        assert!(!busy_poll.is_in_run());
        assert_eq!(busy_poll.state.lock().resting, 0);
    }
}

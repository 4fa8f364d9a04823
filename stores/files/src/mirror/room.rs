//! Waits out a full disk. No change is skipped, and apply goes on by itself once there is room.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_replicator::{Alarm, Halt};

const RETRY: Duration = Duration::from_millis(250);

pub(super) struct Room {
    path: PathBuf,
    halt: Halt,
    full: Alarm,
    waiting_threads: Mutex<usize>,
}

fn is_full<T>(outcome: &io::Result<T>) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    matches!(outcome, Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded))
}

impl Room {
    pub(super) fn new(path: PathBuf, halt: Halt, full: Alarm) -> Self {
        let waiting_threads = Mutex::new(0);
        Self {
            path,
            halt,
            full,
            waiting_threads,
        }
    }

    /// Repeats `step` for as long as the disk is full, or until a pause or a stop.
    pub(super) fn wait_for<T>(&self, mut step: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let mut outcome = step();
        if !is_full(&outcome) {
            return outcome;
        }
        *self.waiting_threads.lock() += 1;
        self.full.raise(format!(
            "apply waits, because the disk of {} is full; free space or enlarge it. \
             Nothing is skipped",
            self.path.display()
        ));
        while is_full(&outcome) && self.halt.check().is_ok() {
            std::thread::sleep(RETRY);
            outcome = step();
        }
        let mut waiting = self.waiting_threads.lock();
        *waiting -= 1;
        if *waiting == 0 {
            self.full.clear();
        }
        outcome
    }
}

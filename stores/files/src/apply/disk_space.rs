//! Waits out a full disk. No change is skipped, and apply goes on by itself once there is room.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use twinlog_replicator::{Alarm, ApplyContext, Cancel, Code};

const RETRY: Duration = Duration::from_millis(250);
const AMPLE_BYTES: u64 = 1 << 30;

/// Shared by all threads that write to one group's tree.
pub(crate) struct DiskSpace {
    path: PathBuf,
    pub(crate) cancel: Cancel,
    full: Alarm,
    waiting_threads: Mutex<usize>,
}

pub(crate) fn is_full<T>(outcome: &io::Result<T>) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    matches!(outcome, Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded))
}

impl DiskSpace {
    pub(super) fn new(path: PathBuf, context: &ApplyContext) -> Self {
        Self {
            path,
            cancel: context.cancel.clone(),
            full: context.problems.alarm(Code::DiskFull),
            waiting_threads: Mutex::new(0),
        }
    }

    pub(crate) fn has_space(&self) -> bool {
        rustix::fs::statvfs(&self.path).is_ok_and(|disk| {
            let has_inodes = disk.f_files == 0 || disk.f_favail > 0;
            has_inodes && disk.f_bavail.saturating_mul(disk.f_frsize) > AMPLE_BYTES
        })
    }

    /// Fails as a write would, unless that much is free.
    pub(crate) fn require_free(&self, bytes: u64) -> io::Result<()> {
        let disk = rustix::fs::statvfs(&self.path)?;
        // A file system that has no size says that it has no blocks.
        if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < bytes {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        Ok(())
    }

    /// As opposed to a fault of the whole disk or the daemon, which holds nothing.
    pub(crate) fn is_objects_fault(&self, error: &io::Error) -> bool {
        use libc::{EDQUOT, EINTR, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC, EROFS, ESHUTDOWN, EUCLEAN};
        match error.raw_os_error() {
            Some(ENOSPC) => self.has_space(),
            Some(EDQUOT | EINTR | EIO | EMFILE | ENFILE | ENOMEM | EROFS | ESHUTDOWN | EUCLEAN) => {
                false
            }
            _ => true,
        }
    }

    /// Repeats `step` for as long as the disk is full, or until a pause or a stop.
    pub(crate) fn wait_for<T>(&self, step: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.wait_at_most(Duration::MAX, step)
    }

    pub(crate) fn wait_at_most<T>(
        &self,
        timeout: Duration,
        mut step: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let mut outcome = step();
        if !is_full(&outcome) {
            return outcome;
        }
        if self.has_space() {
            // As with an xattr that is too large for this file system. Waiting would not help.
            outcome = step();
            let is_quota =
                matches!(&outcome, Err(error) if error.kind() == io::ErrorKind::QuotaExceeded);
            if !is_full(&outcome) || (!is_quota && self.has_space()) {
                return outcome;
            }
        }
        let began = Instant::now();
        *self.waiting_threads.lock() += 1;
        self.full.raise(format!(
            "apply waits, because the disk of {} is full; free space or enlarge it. \
             Nothing is skipped",
            self.path.display()
        ));
        while is_full(&outcome) && self.cancel.check().is_ok() && began.elapsed() < timeout {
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

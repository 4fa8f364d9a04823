//! Files that a repair has unlinked while someone else was writing them. What they write later is saved too.

use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::OFlags;
use twinlog_replicator::Salvage;

use super::salvage::Loss;
use crate::change::{Kind, Time};
use crate::disk::{Handle, Stat};

/// Linux's number for it, which the crate `libc` lacks.
const F_SETSIG: libc::c_int = 10;

struct Orphan {
    handle: Arc<Handle>,
    path: PathBuf,
    /// Its size and modification time when it was last saved.
    saved: (u64, Time),
}

pub(crate) struct Orphans {
    salvage: Arc<Salvage>,
    files: Mutex<Vec<Orphan>>,
}

impl Orphans {
    pub(super) fn new(salvage: &Arc<Salvage>) -> Self {
        Self {
            salvage: Arc::clone(salvage),
            files: Mutex::default(),
        }
    }

    /// For a file that has just lost its name. `saved` is how it was when it was saved.
    pub(crate) fn keep(&self, handle: Arc<Handle>, path: PathBuf, saved: &Stat) {
        let orphan = Orphan {
            saved: (saved.size, saved.mtime),
            handle,
            path,
        };
        if saved.kind == Kind::File && (has_writers(&orphan.handle) || orphan.has_changed()) {
            self.files.lock().push(orphan);
        }
    }

    /// Saves and forgets those that nobody can write any more.
    pub(super) fn save_closed(&self) {
        let mut files = self.files.lock();
        for orphan in files.extract_if(.., |orphan| !has_writers(&orphan.handle)) {
            orphan.save(&self.salvage);
        }
    }
}

impl Drop for Orphans {
    fn drop(&mut self) {
        for orphan in self.files.get_mut().drain(..) {
            orphan.save(&self.salvage);
        }
    }
}

impl Orphan {
    fn has_changed(&self) -> bool {
        (self.handle.stat()).is_ok_and(|stat| (stat.size, stat.mtime) != self.saved)
    }

    fn save(self, salvage: &Arc<Salvage>) {
        if !self.has_changed() {
            return;
        }
        let Ok(loss) = Loss::full(self.handle, self.path) else {
            return;
        };
        if let Err(error) = loss.save_alone(salvage) {
            let path = twinlog_replicator::printable_path(&loss.path);
            tracing::error!("what was written to {path} after its repair is lost: {error}");
        }
    }
}

/// The kernel refuses a read lease on a file that is open for writing. The lease ends with its descriptor.
#[expect(unsafe_code, reason = "no crate of ours wraps leases")]
pub(crate) fn has_writers(file: &Handle) -> bool {
    let Ok(file) = file.reopen(OFlags::RDONLY | OFlags::NONBLOCK) else {
        return false;
    };
    // SAFETY: both calls are given only numbers. An open that breaks the lease then sends a signal which
    // is ignored, and not SIGIO.
    let leased = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG);
        libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK)
    };
    leased != 0 && std::io::Error::last_os_error().kind() == std::io::ErrorKind::WouldBlock
}

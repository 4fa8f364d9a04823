//! Has the kernel pass on stores to shared mappings. A child process asks it, because the daemon must
//! not use its own mount.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use twinlog_journal::ObjectId;

use super::tree::CapturedTree;
use crate::processes::Process;

const POLL: Duration = Duration::from_millis(50);

/// The files on the mount that may have stores which the kernel has not yet passed on. A mapping
/// that is read-only now may not always have been.
fn mapped_objects(mount_device: u64) -> BTreeSet<ObjectId> {
    let mappings = Process::others().flat_map(Process::shared_mappings);
    let ours = mappings.filter(|mapping| mapping.device == mount_device);
    ours.map(|mapping| ObjectId(mapping.inode)).collect()
}

/// `mapped_objects`, for a caller that may ask thousands of times in a row.
#[derive(Default)]
pub(super) struct RecentlyMapped(Mutex<Option<(Instant, BTreeSet<ObjectId>)>>);

impl RecentlyMapped {
    const FRESH: Duration = Duration::from_millis(20);

    pub(super) fn contains(&self, mount_device: u64, id: ObjectId) -> bool {
        if let Some((at, mapped)) = &*self.0.lock()
            && at.elapsed() < Self::FRESH
        {
            return mapped.contains(&id);
        }
        // Not under the lock: a process's maps can wait for another request to the mount.
        let mapped = mapped_objects(mount_device);
        let contains = mapped.contains(&id);
        *self.0.lock() = Some((Instant::now(), mapped));
        contains
    }
}

impl CapturedTree {
    /// False if some may be left.
    pub(super) fn flush_mappings(&self) -> bool {
        // The fence would refuse them, and the kernel would then drop them.
        if self.mount_device.get().is_none() || self.is_fenced() {
            return true;
        }
        let mut mapped = mapped_objects(self.mount_device());
        mapped.retain(|&id| self.state.lock().catalog.get(id).is_some());
        mapped
            .into_iter()
            .all(|id| self.answers_syncs() && self.flush(id))
    }

    /// The child's sync waits for a backup, or for the next daemon, as any other does.
    fn answers_syncs(&self) -> bool {
        let contexts = self.journals.contexts.iter();
        let mut acks = contexts.filter_map(|context| context.sync_acks.as_ref());
        !self.awaits_restart() && !acks.any(|acks| acks.is_stalled())
    }

    /// A file that is renamed or deleted meanwhile is not found under its old path, which is no failure.
    fn flush(&self, id: ObjectId) -> bool {
        loop {
            let path = self.path(id);
            if self.sync_through_mount(&path) || self.state.lock().catalog.get(id).is_none() {
                return true;
            }
            if self.path(id) == path {
                return false;
            }
        }
    }

    fn sync_through_mount(&self, path: &Path) -> bool {
        let mut sync = Command::new("sync");
        let (done, ended) = mpsc::channel();
        sync.arg("--")
            .arg(path)
            .stdin(Stdio::null())
            .stderr(Stdio::null());
        std::thread::spawn(move || {
            let status = sync
                .status()
                .inspect_err(|error| tracing::warn!("cannot run `sync`: {error}"));
            done.send(status.is_ok_and(|status| status.success()))
        });
        loop {
            match ended.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) if self.answers_syncs() => {}
                ended => return ended == Ok(true),
            }
        }
    }
}

//! Keeps a backup's directory read-only. Apply works through a descriptor that is not.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::StatVfsMountFlags;
use twinlog_replicator::Alarm;

use crate::Error;
use crate::disk::fence;
use crate::disk::mounts::MountTable;

const CHECK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Fence {
    path: PathBuf,
    checked: Instant,
}

impl Fence {
    /// A daemon that may not mount goes on without a fence, and says so through `writable`.
    pub(super) fn raise(path: &Path, writable: &Alarm) -> Result<Option<Self>, Error> {
        if !fence::raise(path)? {
            writable.raise(format!(
                "{} is not read-only, because this daemon may not mount; run it as root",
                path.display()
            ));
            return Ok(None);
        }
        Ok(Some(Self {
            path: path.to_owned(),
            checked: Instant::now(),
        }))
    }

    /// Puts the fence back if someone has removed it. That is an error, so that the tree is checked.
    pub(super) fn keep_up(&mut self) -> Result<(), Error> {
        if self.checked.elapsed() < CHECK_EVERY {
            return Ok(());
        }
        self.checked = Instant::now();
        // On a host with many mounts, their table is slow to read.
        let is_read_only = rustix::fs::statvfs(&self.path)
            .is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY));
        if is_read_only || MountTable::own()?.fence_on(&self.path).is_some() {
            return Ok(());
        }
        fence::raise(&self.path)?;
        Err(Error::Unfenced(self.path.clone()))
    }
}

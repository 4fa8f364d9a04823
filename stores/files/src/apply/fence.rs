//! Keeps a backup's directory read-only, and under its path. Apply works through a descriptor that is not.

use std::path::{Path, PathBuf};

use twinlog_replicator::Alarm;

use crate::Error;
use crate::catalog::identity;
use crate::disk::mounts::TableWatch;
use crate::disk::{Handle, dir_lock, fence};

pub(super) struct Fence {
    path: PathBuf,
    /// False for a daemon that may not mount.
    is_raised: bool,
    table: TableWatch,
}

impl Fence {
    /// A daemon that may not mount goes on without a fence, and says so through `writable`.
    pub(super) fn raise(path: &Path, writable: &Alarm) -> Result<Self, Error> {
        let is_raised = fence::raise(path)?;
        if !is_raised {
            writable.raise(format!(
                "{} is not read-only, because this daemon may not mount; run it as root",
                path.display()
            ));
        }
        Ok(Self {
            path: path.to_owned(),
            is_raised,
            table: TableWatch::default(),
        })
    }

    /// Fails for as long as the path does not lead to all of `root`, since a takeover would then serve other
    /// files than apply has written. A fence that someone has removed is put back. That is an error too,
    /// so that the tree is checked.
    pub(super) fn keep_up(&mut self, root: &Handle) -> Result<(), Error> {
        identity::require_at(&self.path, root)?;
        let Some(table) = self.table.if_changed() else {
            return Ok(());
        };
        let mut kept = dir_lock::require_one_file_system(&table, &self.path);
        if kept.is_ok() && self.is_raised && table.fence_on(&self.path).is_none() {
            kept = fence::raise(&self.path).and(Err(Error::Unfenced(self.path.clone())));
        }
        kept.inspect_err(|_| self.table = TableWatch::default())
    }
}

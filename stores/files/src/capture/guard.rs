//! Refuses to start on a directory that is not the one that was being replicated.
//!
//! A disk that failed to mount leaves an empty directory. Replicating that would empty the backup.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use twinlog_replicator::Error as ReplicationError;

use super::CaptureSettings;
use crate::Error;
use crate::catalog::Catalog;
use crate::change::ROOT;
use crate::disk::{Handle, Stat, claim};
use crate::error::Context;

pub(crate) const OCCUPIED: &str = "occupied";

/// Whether the tree holds anything. Unlike the stored catalog, it is up to date after a kill.
pub(super) struct Occupancy {
    file: File,
    occupied: bool,
}

impl Occupancy {
    pub(super) fn open(state_directory: &Path) -> Result<Self, Error> {
        let path = state_directory.join(OCCUPIED);
        let open = || {
            let mut options = File::options();
            let file = options
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)?;
            let mut flag = [b'0'];
            file.read_at(&mut flag, 0)?;
            file.write_all_at(&flag, 0)?;
            let occupied = flag == [b'1'];
            io::Result::Ok(Self { file, occupied })
        };
        open().context("open", &path)
    }

    pub(super) fn set(&mut self, occupied: bool) {
        let flag = if occupied { b"1" } else { b"0" };
        // After a failure the next change tries again.
        if occupied != self.occupied && self.file.write_all_at(flag, 0).is_ok() {
            self.occupied = occupied;
        }
    }
}

fn refusal(settings: &CaptureSettings, finding: &str) -> ReplicationError {
    ReplicationError::Refused(format!(
        "{} {finding}; is its disk mounted? The backup is untouched. To make the backup match the \
         directory as it is now, make sure that it exists and start once with `twinlog run \
         --accept-directory`",
        settings.path.display()
    ))
}

pub(super) fn require_directory(
    settings: &CaptureSettings,
    catalog: &Catalog,
) -> Result<(), ReplicationError> {
    if !claim::is_missing(&settings.path) {
        return Ok(());
    }
    if catalog.get(ROOT).is_some() && !settings.accept_directory {
        return Err(refusal(settings, "is gone"));
    }
    let path = settings.path.display();
    let message = format!("the directory {path} does not exist; create it, or correct `path`");
    Err(Error::Unsuitable(message).into())
}

/// Returns the root's attributes.
pub(super) fn require_same_tree(
    settings: &CaptureSettings,
    root: &Handle,
    catalog: &Catalog,
    occupancy: &Occupancy,
) -> Result<Stat, ReplicationError> {
    let stat = root.stat().context("read", &settings.path)?;
    if settings.accept_directory {
        return Ok(stat);
    }
    if occupancy.occupied && root.is_empty().context("list", &settings.path)? {
        return Err(refusal(
            settings,
            "is empty, but it held files when twinlog last ran",
        ));
    }
    let known = catalog.get(ROOT).and_then(|known| known.inode);
    if known.is_some_and(|inode| inode.key != stat.key) {
        return Err(refusal(
            settings,
            "is not the directory that twinlog last replicated",
        ));
    }
    Ok(stat)
}

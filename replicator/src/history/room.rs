//! How much of a disk is left free, since the backup itself may be on it.
//!
//! A clone is refused before the history would give way to it, and old bases give way before a new one is refused.

use std::path::Path;

use crate::state_file::io_error;
use crate::{Error, printable_path};

/// That many bytes, or that fraction of a small disk.
#[derive(Clone, Copy)]
pub(super) struct Reserve {
    bytes: u64,
    one_in: u64,
}

impl Reserve {
    pub(super) const CLONE: Self = Self {
        bytes: 1 << 30,
        one_in: 5,
    };
    pub(super) const HISTORY: Self = Self {
        bytes: 768 << 20,
        one_in: 6,
    };
    pub(super) const NEW_BASE: Self = Self {
        bytes: 256 << 20,
        one_in: 16,
    };

    /// Whether it is still free after that much more.
    pub(super) fn is_left(self, disk: &rustix::fs::StatVfs, bytes: u64) -> bool {
        let reserve = self
            .bytes
            .min(disk.f_blocks.saturating_mul(disk.f_frsize) / self.one_in);
        // A file system that has no size says that it has no blocks.
        disk.f_blocks == 0
            || disk.f_bavail.saturating_mul(disk.f_frsize) >= bytes.saturating_add(reserve)
    }

    pub(super) fn require(self, directory: &Path, bytes: u64) -> Result<(), Error> {
        let disk = rustix::fs::statvfs(directory)
            .map_err(|cause| io_error("read", directory, cause.into()))?;
        if self.is_left(&disk, bytes) {
            return Ok(());
        }
        let real = directory.canonicalize().unwrap_or(directory.to_owned());
        Err(Error::Refused(format!(
            "the disk of {} is too full; free space there",
            printable_path(&real)
        )))
    }
}

/// Fails unless the disk of `directory` can take that much of a clone.
pub fn require_room(directory: &Path, bytes: u64) -> Result<(), Error> {
    Reserve::CLONE.require(directory, bytes)
}

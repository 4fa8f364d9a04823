//! A directory as `twinlog check` and `twinlog uninstall` see it, which is with or without a daemon.

use std::fs;
use std::path::{Path, PathBuf};

use twinlog_journal::Sequence;

use crate::Error;
use crate::apply::Stored;
use crate::catalog::file::REPLICA_CATALOG;
use crate::disk::Handle;
use crate::disk::dir_lock::{self, real_path};
use crate::disk::mounts::{self, Mount, MountTable};
use crate::error::Context;

/// What the mount table says of a directory. Nothing is opened for that, so a dead mount does no harm.
pub struct Placement {
    /// The type of the one that holds the files.
    pub file_system: String,
    pub is_read_only: bool,
    /// A primary's mount covers it, or a directory above it.
    pub is_captured: bool,
}

impl Placement {
    /// Fails for a directory that has another file system within it.
    pub fn of(path: &Path) -> Result<Self, Error> {
        let path = resolved(path);
        let table = MountTable::own()?;
        dir_lock::require_one_file_system(&table, &path)?;
        let disk = table.beneath_ours(&path);
        Ok(Self {
            file_system: disk
                .map(|mount| mount.file_system.clone())
                .unwrap_or_default(),
            is_read_only: disk.is_some_and(|mount| mount.has_option("ro")),
            is_captured: table.holding(&path).is_some_and(Mount::is_capture),
        })
    }
}

fn resolved(path: &Path) -> PathBuf {
    real_path(path).unwrap_or_else(|_| path.to_owned())
}

/// Whether a primary's mount or a fence is on the directory.
pub fn is_covered(path: &Path) -> Result<bool, Error> {
    let path = resolved(path);
    let table = MountTable::own()?;
    Ok(table.capture_on(&path).or(table.fence_on(&path)).is_some())
}

/// Removes the mounts that this node's daemon has left, also one that is being kept for the next.
/// Another node's stay.
pub fn remove_mounts(path: &Path, group_directory: &Path) -> Result<(), Error> {
    let path = resolved(path);
    let source = mounts::capture_source(group_directory);
    match MountTable::own()?.capture_on(&path) {
        Some(top) if !top.is_capture_from(&source) => Ok(()),
        Some(_) => mounts::sever(&path).and_then(|()| dir_lock::uncover(&path)),
        None => dir_lock::uncover(&path),
    }
}

/// What a backup's stopped daemon has left of one group.
pub struct Remains {
    pub applied: Sequence,
    /// The hidden directory of a copy that was cut short.
    pub stage: Option<PathBuf>,
}

impl Remains {
    /// `None` unless the group has been a backup here.
    pub fn of(
        path: &Path,
        state_directory: &Path,
    ) -> Result<Option<Self>, twinlog_replicator::Error> {
        // Loading would make one.
        if !state_directory.join(REPLICA_CATALOG).exists() {
            return Ok(None);
        }
        Ok(Stored::load(state_directory)?.map(|stored| Self {
            applied: stored.applied,
            stage: Some(path.join(stored.stage.as_os_str())).filter(|stage| stage.exists()),
        }))
    }
}

/// The directory above it must be plain, and keeps its modification time.
pub fn remove_stage(stage: &Path) -> Result<(), Error> {
    let remove = || {
        let root = Handle::open_root(&stage.with_file_name("."))?;
        root.keeping_mtime(|| fs::remove_dir_all(stage))
    };
    remove().context("remove", stage)
}

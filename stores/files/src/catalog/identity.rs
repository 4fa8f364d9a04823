//! Tells a node's directory from any other that may come to have its path.
//!
//! The catalog knows it by its inode. A btrfs snapshot has the same inodes, and so has the top of any
//! ext4 disk that was made in the same second, so the file system's own id is kept too.

use std::io;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags};
use twinlog_replicator::{Error, state_file};

use super::Catalog;
use crate::change::ROOT;
use crate::disk::{Handle, InodeKey, device_of, lasting_volume_id};
use crate::error::Context;

pub(crate) const VOLUME: &str = "volume.state";
/// The inode too, for a boot that must not wait for a catalog to load.
const TOP: &str = "top.state";

/// How a directory stands to the one that a catalog describes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Identity {
    Same,
    /// It has the same inode, on another volume.
    Snapshot,
    Other,
}

/// `state_directory` is that of the catalog's group.
pub(crate) fn identify(
    root: &Handle,
    catalog: &Catalog,
    state_directory: &Path,
) -> Result<Identity, Error> {
    let path = || root.path().unwrap_or_default();
    let key = root.stat().with_path("read", path)?.key;
    if !catalog.has_inode(ROOT, key) {
        return Ok(Identity::Other);
    }
    let recorded: Option<u64> = state_file::load(&state_directory.join(VOLUME))?.flatten();
    let volume = lasting_volume_id(root).with_path("read", path)?;
    if recorded.is_some() && recorded != volume {
        return Ok(Identity::Snapshot);
    }
    Ok(Identity::Same)
}

/// Takes the directory's volume as the right one from now on.
pub(crate) fn record(root: &Handle, state_directory: &Path) -> Result<(), Error> {
    let volume = lasting_volume_id(root).with_path("read", || root.path().unwrap_or_default())?;
    let file = state_directory.join(VOLUME);
    if state_file::load(&file)? != Some(volume) {
        state_file::save(&file, &volume)?;
    }
    if !is_recorded(root, state_directory)? {
        state_file::save(&state_directory.join(TOP), &key_of(root)?)?;
    }
    Ok(())
}

fn key_of(root: &Handle) -> Result<InodeKey, Error> {
    Ok(root
        .stat()
        .with_path("read", || root.path().unwrap_or_default())?
        .key)
}

/// Whether `record` was last called for this directory.
pub(crate) fn is_recorded(root: &Handle, state_directory: &Path) -> Result<bool, Error> {
    Ok(state_file::load(&state_directory.join(TOP))? == Some(key_of(root)?))
}

/// Fails unless `path` still leads to the open directory. No mount of the primary's may cover it.
pub(crate) fn require_at(path: &Path, root: &Handle) -> Result<(), crate::Error> {
    let number = root.stat().context("read", path)?.key.number;
    let found = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::INO);
    let found = found.map(|it| (device_of(&it), it.stx_ino));
    match found.map_err(io::Error::from) {
        Ok(found) if found == (root.device(), number) => Ok(()),
        Err(error) if !crate::error::is_drift(&error) => Err(error).context("read", path),
        _ => Err(crate::Error::Displaced(path.to_owned())),
    }
}

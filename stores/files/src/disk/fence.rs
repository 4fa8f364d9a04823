//! Makes a directory read-only, by mounting it on itself.
//!
//! A fence outlives a killed daemon, and stays through a change of role: the primary's mount goes on
//! top of it. So the directory is never plain and writable in between.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use libc::MOUNT_ATTR_RDONLY;
use rustix::fs::{AtFlags, CWD};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::Handle;
use super::mounts::{self, MountTable, mount_setattr};
use crate::Error;
use crate::error::Context;

const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);

/// Groups that share a directory may all raise or lift its fence at once.
static CHANGING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

pub(crate) fn is_on_top(path: &Path) -> Result<bool, Error> {
    let table = MountTable::own()?;
    Ok(table
        .holding(path)
        .is_some_and(|top| top.point == path && table.is_fence(top)))
}

/// False if this daemon may not mount. The mount is read-only before it appears, so a crash cannot
/// leave a writable one.
pub(crate) fn raise(path: &Path) -> Result<bool, Error> {
    let _alone = CHANGING.lock();
    if is_on_top(path)? {
        return Ok(true);
    }
    let mount = || {
        let copy = open_tree(CWD, path, CLONE)?;
        change_flags(&copy, MOUNT_ATTR_RDONLY, 0)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        io::Result::Ok(move_mount(&copy, "", CWD, path, flags)?)
    };
    match mount() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(false),
        other => other.context("put a read-only mount on", path)?,
    }
    Ok(true)
}

/// Puts a fence in the place of the primary's mount, and breaks what is open on that. Given the
/// directory that it covers, and Linux 6.5, there is no moment in between.
pub(crate) fn replace_mount(path: &Path, root: Option<&Handle>) -> Result<(), Error> {
    if let Some(root) = root
        && super::is_root_user()
        && let Err(error) = raise_beneath(path, root)
    {
        tracing::info!(
            "{} is plain for a moment, since this kernel cannot mount beneath a mount: {error}",
            path.display()
        );
    }
    mounts::sever(path)?;
    raise(path).map(drop)
}

fn raise_beneath(path: &Path, root: &Handle) -> io::Result<()> {
    if MountTable::own().is_ok_and(|table| table.fence_on(path).is_some()) {
        return Ok(());
    }
    let copy = open_tree(root.as_fd(), "", CLONE | OpenTreeFlags::AT_EMPTY_PATH)?;
    change_flags(&copy, MOUNT_ATTR_RDONLY, 0)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_BENEATH;
    Ok(move_mount(&copy, "", CWD, path, flags)?)
}

pub(crate) fn lift(path: &Path) -> Result<(), Error> {
    let _alone = CHANGING.lock();
    while is_on_top(path)? {
        mounts::detach(path)?;
    }
    Ok(())
}

/// Opens a fenced directory for writing, through a copy of the fence that is mounted nowhere.
pub(super) fn open_through(path: &Path) -> io::Result<Handle> {
    let copy = open_tree(CWD, path, CLONE)?;
    change_flags(&copy, 0, MOUNT_ATTR_RDONLY)?;
    Handle::open_root(format!("/proc/self/fd/{}", copy.as_raw_fd()).as_ref())
}

/// It also makes the mount private.
fn change_flags(mount: &OwnedFd, set: u64, clear: u64) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: set,
        attr_clr: clear,
        propagation: libc::MS_PRIVATE as _,
        userns_fd: 0,
    };
    mount_setattr(mount.as_fd(), "".as_ref(), AtFlags::EMPTY_PATH, &change)
}

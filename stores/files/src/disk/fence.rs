//! Makes a directory read-only, by mounting it on itself.
//!
//! A fence outlives a killed daemon, and stays through a change of role: the primary's mount goes on
//! top of it. So the directory is never plain and writable in between.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::Handle;
use super::mounts::{self, MountTable};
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
    let mount = || {
        let copy = open_tree(CWD, path, CLONE)?;
        set_read_only(&copy, true)?;
        io::Result::Ok(move_mount(
            &copy,
            "",
            CWD,
            path,
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
        )?)
    };
    match if is_on_top(path)? { Ok(()) } else { mount() } {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(false),
        other => other
            .context("put a read-only mount on", path)
            .map(|()| true),
    }
}

/// Puts a fence in the place of the primary's mount, and breaks what is open on that. Given the
/// directory that it covers, and Linux 6.5, there is no moment in between.
pub(crate) fn replace_mount(path: &Path, root: Option<&Handle>) -> Result<(), Error> {
    if let Some(Err(error)) = root
        .filter(|_| super::is_root_user())
        .map(|root| raise_beneath(path, root))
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
    set_read_only(&copy, true)?;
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
    set_read_only(&copy, false)?;
    Handle::open_root(format!("/proc/self/fd/{}", copy.as_raw_fd()).as_ref())
}

/// It also makes the mount private.
#[expect(unsafe_code, reason = "no crate of ours wraps mount_setattr")]
fn set_read_only(mount: &OwnedFd, is_read_only: bool) -> io::Result<()> {
    let flag = |is_wanted| {
        if is_wanted {
            libc::MOUNT_ATTR_RDONLY
        } else {
            0
        }
    };
    let attributes = libc::mount_attr {
        attr_set: flag(is_read_only),
        attr_clr: flag(!is_read_only),
        propagation: libc::MS_PRIVATE as _,
        userns_fd: 0,
    };
    // SAFETY: the kernel only reads the path and the attributes, which outlive the call, and it
    // is given their true size.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

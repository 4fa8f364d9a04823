//! Makes a backup's directory read-only, by mounting it on itself.
//!
//! Apply works through a descriptor from before the mount. The fence outlives a killed daemon.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use twinlog_replicator::Alarm;

use crate::Error;
use crate::disk::mounts::{self, MountTable};
use crate::error::Context;

const CHECK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Fence {
    path: PathBuf,
    mount_id: Option<u64>,
    checked: Instant,
}

impl Fence {
    /// A daemon that may not mount goes on without a fence, and says so through `writable`.
    pub(super) fn raise(path: &Path, writable: &Alarm) -> Result<Option<Self>, Error> {
        match mount_read_only(path) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                writable.raise(format!(
                    "{} is not read-only, because this daemon may not mount; run it as root",
                    path.display()
                ));
                return Ok(None);
            }
            other => other.context("put a read-only mount on", path)?,
        }
        let (path, mount_id) = (path.to_owned(), top_mount(path));
        Ok(Some(Self {
            path,
            mount_id,
            checked: Instant::now(),
        }))
    }

    /// Puts the fence back if someone has removed it. That is an error, so that the tree is checked.
    pub(super) fn keep_up(&mut self) -> Result<(), Error> {
        if self.checked.elapsed() < CHECK_EVERY {
            return Ok(());
        }
        self.checked = Instant::now();
        if MountTable::own()?.fence_on(&self.path).is_some() {
            return Ok(());
        }
        mount_read_only(&self.path).context("put a read-only mount on", &self.path)?;
        self.mount_id = top_mount(&self.path);
        Err(Error::Unfenced(self.path.clone()))
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if top_mount(&self.path) == self.mount_id
            && let Err(error) = mounts::detach(&self.path)
        {
            tracing::warn!("{error}");
        }
    }
}

fn top_mount(path: &Path) -> Option<u64> {
    Some(MountTable::own().ok()?.holding(path)?.id)
}

/// The mount is read-only before it appears, so a crash cannot leave a writable one.
fn mount_read_only(path: &Path) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let copy = open_tree(CWD, path, flags)?;
    set_read_only_and_private(&copy)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    Ok(move_mount(&copy, "", CWD, path, flags)?)
}

#[expect(unsafe_code, reason = "no crate of ours wraps mount_setattr")]
fn set_read_only_and_private(mount: &OwnedFd) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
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

//! Keeps the flags of the FUSE mount equal to those of the mount beneath it.
//!
//! The kernel goes by the flags of the top mount, so without this the directory would allow what
//! its disk forbids. Only changes are passed up. A flag that an administrator has set on the FUSE
//! mount itself stays, as it must where the directory is the disk's own mount point.

use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};

use libc::{MOUNT_ATTR__ATIME, MOUNT_ATTR_RDONLY};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, fstatvfs};

use crate::Error;
use crate::disk::Handle;
use crate::disk::mounts::{Mount, MountTable, mount_setattr};
use crate::error::Context;

/// As the mount table names them. `relatime` is the value 0 of the bits for access times.
const FLAGS: [(&str, u64); 7] = [
    ("ro", MOUNT_ATTR_RDONLY),
    ("nosuid", libc::MOUNT_ATTR_NOSUID),
    ("nodev", libc::MOUNT_ATTR_NODEV),
    ("noexec", libc::MOUNT_ATTR_NOEXEC),
    ("noatime", libc::MOUNT_ATTR_NOATIME),
    ("nodiratime", libc::MOUNT_ATTR_NODIRATIME),
    ("nosymfollow", libc::MOUNT_ATTR_NOSYMFOLLOW),
];

pub(super) struct MountFlags {
    /// Weak, so that this alone does not keep the disk busy.
    root: Weak<Handle>,
    /// The flags beneath, as far as they have been passed up.
    followed: Mutex<u64>,
}

impl MountFlags {
    pub(super) fn new(root: &Arc<Handle>) -> Self {
        Self {
            root: Arc::downgrade(root),
            followed: Mutex::new(0),
        }
    }

    /// The FUSE mount must be the top one on `path`.
    pub(super) fn follow(&self, path: &Path) -> Result<(), Error> {
        let mut followed = self.followed.lock();
        let Some(mut wanted) = MountTable::own()?.beneath_ours(path).map(flags_of) else {
            return Ok(());
        };
        if self.is_disk_read_only() {
            wanted |= MOUNT_ATTR_RDONLY;
        }
        // Read-only goes last and alone, since it is refused while a file is open for writing.
        for part in [!MOUNT_ATTR_RDONLY, MOUNT_ATTR_RDONLY] {
            let changed = (*followed ^ wanted) & part;
            if changed != 0 {
                set_flags(path, changed, wanted).context("give the disk's mount flags to", path)?;
                *followed ^= changed;
            }
        }
        Ok(())
    }

    /// A whole file system can be read-only though its mount is not.
    fn is_disk_read_only(&self) -> bool {
        let disk = self.root.upgrade().and_then(|root| fstatvfs(&*root).ok());
        disk.is_some_and(|disk| disk.f_flag.contains(StatVfsMountFlags::RDONLY))
    }
}

fn flags_of(mount: &Mount) -> u64 {
    let named = FLAGS.iter().filter(|(name, _)| mount.has_option(name));
    let flags = named.fold(0, |flags, (_, flag)| flags | flag);
    if mount.has_option("noatime") || mount.has_option("relatime") {
        flags
    } else {
        flags | libc::MOUNT_ATTR_STRICTATIME
    }
}

/// Makes the `changed` bits as they are in `wanted`. It asks the mount's daemon nothing.
fn set_flags(path: &Path, mut changed: u64, wanted: u64) -> io::Result<()> {
    // The bits for access times are one value, which is replaced whole.
    if changed & MOUNT_ATTR__ATIME != 0 {
        changed |= MOUNT_ATTR__ATIME;
    }
    let attributes = libc::mount_attr {
        attr_set: wanted & changed,
        attr_clr: changed,
        propagation: 0,
        userns_fd: 0,
    };
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    mount_setattr(CWD, path, flags, &attributes)
}

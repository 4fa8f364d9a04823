//! Acts for the process that made a request.
//!
//! The kernel has already checked that process's rights. So a thread takes on only its file owner
//! and umask, and keeps the daemon's privileges. The disk's own file system then works out the
//! owner, group, mode and ACL of a new object, exactly as it would without twinlog.

use std::cell::Cell;
use std::io;

use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::thread::{
    CapabilitiesSecureBits, capabilities_secure_bits, set_capabilities_secure_bits,
};

use crate::change::Owner;
use crate::disk::is_root_user;

#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) uid: Option<u32>,
    pub(super) gid: Option<u32>,
    pub(super) pid: u32,
}

impl Caller {
    pub(super) fn is_root(self) -> bool {
        self.uid == Some(0)
    }

    /// Whether it may keep a set-group-id bit for this group.
    pub(super) fn acts_for(self, gid: u32) -> bool {
        self.is_root() || self.gid == Some(gid) || self.has_supplementary_group(gid)
    }

    fn has_supplementary_group(self, gid: u32) -> bool {
        let status = std::fs::read(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let groups = status.lines().find_map(|line| line.strip_prefix("Groups:"));
        groups.is_some_and(|groups| {
            groups
                .split_whitespace()
                .any(|group| group.parse() == Ok(gid))
        })
    }
}

/// Makes this thread create objects as `owner` would with `mask`. That lasts until the next call.
pub(super) fn create_as(owner: Owner, mask: u32) -> io::Result<()> {
    thread_local! {
        static CURRENT: Cell<Option<(Owner, u32)>> = const { Cell::new(None) };
    }
    let current = CURRENT.get();
    if current == Some((owner, mask)) {
        return Ok(());
    }
    if current.is_none() {
        // A umask of its own.
        unshare(CloneFlags::CLONE_FS)?;
        if is_root_user() {
            let bits = capabilities_secure_bits()? | CapabilitiesSecureBits::NO_SETUID_FIXUP;
            set_capabilities_secure_bits(bits)?;
        }
    }
    umask(Mode::from_bits_truncate(mask));
    setfsgid(Gid::from_raw(owner.gid));
    setfsuid(Uid::from_raw(owner.uid));
    CURRENT.set(Some((owner, mask)));
    Ok(())
}

/// Fails unless `create_as` will work, so that the daemon says so before it mounts.
pub(super) fn check() -> io::Result<()> {
    let owner = Owner {
        uid: Uid::effective().as_raw(),
        gid: Gid::effective().as_raw(),
    };
    let trial = std::thread::spawn(move || create_as(owner, 0));
    trial
        .join()
        .unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
}

//! Acts for the process that made a request.
//!
//! The kernel has already checked that process's rights. So a thread takes on only its file owner
//! and umask, and keeps the daemon's privileges, except the one to exceed limits. The disk's own
//! file system then works out the owner, group, mode and ACL of a new object, and applies its
//! quotas and reserved blocks, exactly as it would without twinlog.
//!
//! A thread stays as it is until its next change, which is nearly always for the same user.

use std::cell::Cell;
use std::io;

use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::thread::{
    CapabilitiesSecureBits, CapabilitySet, capabilities, capabilities_secure_bits,
    set_capabilities, set_capabilities_secure_bits,
};

use crate::change::Owner;
use crate::disk::{Stat, is_root_user};
use crate::processes::Process;

#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) uid: Option<u32>,
    pub(super) gid: Option<u32>,
    pub(super) pid: u32,
}

impl Caller {
    /// Stands in for a caller that is not known.
    pub(super) fn owning(object: &Stat) -> Self {
        Self {
            uid: Some(object.owner.uid),
            gid: Some(object.owner.gid),
            pid: 0,
        }
    }

    /// To be called before anything that can take space on the disk.
    pub(super) fn assume(self) -> io::Result<()> {
        match self.uid.zip(self.gid) {
            Some((uid, gid)) => act_as(Owner { uid, gid }),
            None => act_as(daemon()),
        }
    }

    pub(super) fn is_root(self) -> bool {
        self.uid == Some(0)
    }

    /// Whether it may keep a set-group-id bit for this group.
    pub(super) fn acts_for(self, gid: u32) -> bool {
        self.is_root() || self.gid == Some(gid) || Process(self.pid).has_supplementary_group(gid)
    }
}

fn daemon() -> Owner {
    Owner {
        uid: Uid::effective().as_raw(),
        gid: Gid::effective().as_raw(),
    }
}

fn act_as(owner: Owner) -> io::Result<()> {
    thread_local! {
        static CURRENT: Cell<Option<Owner>> = const { Cell::new(None) };
    }
    let current = CURRENT.get();
    if current == Some(owner) {
        return Ok(());
    }
    if current.is_none() && is_root_user() {
        let bits = capabilities_secure_bits()? | CapabilitiesSecureBits::NO_SETUID_FIXUP;
        set_capabilities_secure_bits(bits)?;
    }
    // This capability opens the reserved blocks, and lifts quotas.
    let mut sets = capabilities(None)?;
    if sets.permitted.contains(CapabilitySet::SYS_RESOURCE) {
        sets.effective
            .set(CapabilitySet::SYS_RESOURCE, owner.uid == 0);
        set_capabilities(None, sets)?;
    }
    setfsgid(Gid::from_raw(owner.gid));
    setfsuid(Uid::from_raw(owner.uid));
    CURRENT.set(Some(owner));
    Ok(())
}

/// Makes this thread create objects as `owner` would with `mask`.
pub(super) fn create_as(owner: Owner, mask: u32) -> io::Result<()> {
    thread_local! {
        static MASK: Cell<Option<u32>> = const { Cell::new(None) };
    }
    if MASK.get().is_none() {
        // A umask of its own.
        unshare(CloneFlags::CLONE_FS)?;
    }
    if MASK.replace(Some(mask)) != Some(mask) {
        umask(Mode::from_bits_truncate(mask));
    }
    act_as(owner)
}

/// Fails unless `create_as` will work, so that the daemon says so before it mounts.
pub(super) fn check() -> io::Result<()> {
    let trial = std::thread::spawn(|| create_as(daemon(), 0));
    trial
        .join()
        .unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
}

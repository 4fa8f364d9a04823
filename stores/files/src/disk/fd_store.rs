//! Leaves a mount's descriptors with another process, so that the mount outlives this one.
//!
//! A mount that is *kept* like that makes every call wait until a daemon serves it again. That goes
//! for the daemon's own calls too, `stat` included.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::{Handle, fd_message};
use crate::change::ROOT;

/// A process that holds descriptors by name, and hands them to the next daemon.
pub trait FdStore: Send + Sync {
    fn put(&self, name: &str, descriptor: BorrowedFd<'_>) -> io::Result<()>;
    fn remove(&self, name: &str);
}

static FD_STORE: OnceLock<Box<dyn FdStore>> = OnceLock::new();
/// What the last daemon left, until its mount is served or removed.
static INHERITED: Mutex<BTreeMap<String, OwnedFd>> = Mutex::new(BTreeMap::new());

/// In the order in which they are put, so that there is never a device without all the rest.
const PARTS: [&str; 4] = ["notes", "bag-in", "bag-out", "device"];

/// All that serving a mount again takes.
pub(crate) struct MountFds<Descriptor> {
    pub(crate) id_log: Descriptor,
    pub(crate) unlinked: [Descriptor; 2],
    pub(crate) device: Descriptor,
}

impl MountFds<OwnedFd> {
    /// The directory beneath the mount.
    pub(crate) fn root(&self) -> Option<Handle> {
        fd_message::peek(self.unlinked[0].as_fd())
            .and_then(|(_, root)| Handle::adopt_root(root))
            .ok()
    }
}

/// To be called before any store is opened. `inherited` is what `fd_store` has handed to this process.
pub fn keep_mounts_in(fd_store: Box<dyn FdStore>, inherited: Vec<(String, OwnedFd)>) {
    FD_STORE.get_or_init(|| fd_store);
    INHERITED.lock().extend(inherited);
}

fn names(path: &Path) -> [String; 4] {
    let digest = blake3::hash(path.as_os_str().as_bytes()).to_hex();
    PARTS.map(|part| format!("{}-{part}", &digest[..16]))
}

pub(crate) fn exists() -> bool {
    FD_STORE.get().is_some()
}

/// `root` travels the other way through the sockets of unlinked files. Held open by the descriptor store,
/// it would be a way around the mount.
pub(crate) fn put(path: &Path, root: &Handle, fds: MountFds<BorrowedFd<'_>>) -> io::Result<()> {
    let fd_store = FD_STORE.get().ok_or(io::ErrorKind::Unsupported)?;
    let MountFds {
        id_log,
        unlinked,
        device,
    } = fds;
    let [sender, receiver] = unlinked;
    fd_message::send(receiver, ROOT, root)?;
    withdraw(path);
    for (name, descriptor) in names(path).iter().zip([id_log, sender, receiver, device]) {
        fd_store.put(name, descriptor)?;
    }
    Ok(())
}

/// The mount then ends with this process.
pub(crate) fn withdraw(path: &Path) {
    accept(path);
    for name in names(path).iter().rev() {
        remove(name);
    }
}

/// Whether the last daemon has left a mount there that this one does not serve yet.
pub(crate) fn is_inherited(path: &Path) -> bool {
    names(path)
        .iter()
        .any(|name| INHERITED.lock().contains_key(name))
}

pub(crate) fn inherited(path: &Path) -> Option<MountFds<OwnedFd>> {
    let [id_log, sender, receiver, device] =
        names(path).map(|name| INHERITED.lock().get(&name)?.try_clone().ok());
    Some(MountFds {
        id_log: id_log?,
        unlinked: [sender?, receiver?],

        device: device?,
    })
}

/// The mount is being served again. Its descriptors stay in the descriptor store.
pub(crate) fn accept(path: &Path) {
    let names = names(path);
    INHERITED.lock().retain(|name, _| !names.contains(name));
}

pub(crate) fn withdraw_inherited() {
    for name in std::mem::take(&mut *INHERITED.lock()).into_keys() {
        remove(&name);
    }
}

fn remove(name: &str) {
    if let Some(fd_store) = FD_STORE.get() {
        fd_store.remove(name);
    }
}

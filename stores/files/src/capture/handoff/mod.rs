//! Lets the next daemon serve this one's mount, so that the application's calls only pause.
//!
//! The kernel goes on using the ids that it was told. The stored catalog has those from before the last
//! checkpoint, and the [`NodeIdLog`] has the rest, so listing the tree finds where each of them now is. What
//! has no name any more is held by [`UnlinkedFiles`]. Calls that were not answered are sent again.

mod device;
mod id_log;
mod unlinked;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::Error;

pub(super) use self::device::{Device, Handshake, RequestId};
pub(super) use self::id_log::{LogRecord, NodeIdLog};
use self::unlinked::UnlinkedFiles;
use crate::disk::Handle;
use crate::disk::dir_lock::{DirLock, real_path};
use crate::disk::fd_store::{self, MountFds};

/// What a daemon keeps up for the next one.
pub(super) struct Handoff {
    pub(super) id_log: Arc<NodeIdLog>,
    pub(super) unlinked: UnlinkedFiles,
    /// The mount is older than this daemon, which so cannot tell what the kernel knows.
    pub(super) is_inherited: bool,
}

/// A mount that the last daemon has left, with what the kernel may still ask about.
pub(super) struct KeptMount {
    pub(super) device: Device,
    pub(super) handshake: Handshake,
    pub(super) records: Vec<LogRecord>,
    pub(super) nameless: Vec<(ObjectId, Arc<Handle>)>,
}

/// A directory that this daemon is in charge of.
pub(super) struct LockedRoot {
    pub(super) dir_lock: DirLock,
    pub(super) root: Handle,
    pub(super) handoff: Option<Handoff>,
    pub(super) kept_mount: Option<KeptMount>,
}

impl LockedRoot {
    /// For a directory that is not going to be mounted.
    pub(super) fn plain(path: &Path, state: &Path) -> Result<Self, Error> {
        let (dir_lock, root) = DirLock::take(path, state)?;
        Ok(Self {
            dir_lock,
            root,
            handoff: None,
            kept_mount: None,
        })
    }

    /// Takes over the last daemon's mount if it can. `last_id` is the stored catalog's.
    pub(super) fn for_mount(path: &Path, state: &Path, last_id: ObjectId) -> Result<Self, Error> {
        if let Some(taken) = Self::inherit(path, state, last_id) {
            return Ok(taken);
        }
        let mut taken = Self::plain(path, state)?;
        if fd_store::exists() {
            match Handoff::new(&taken.dir_lock.path, last_id) {
                Ok(handoff) => taken.handoff = Some(handoff),
                Err(cause) => warn_of_loss(&taken.dir_lock.path, &cause),
            }
        }
        Ok(taken)
    }

    fn inherit(path: &Path, state: &Path, last_id: ObjectId) -> Option<Self> {
        let path = real_path(path).ok()?;
        let fds = fd_store::inherited(&path)?;
        let root = fds.root()?;
        let device = Device::connected(fds.device)?;
        let dir_lock = DirLock::take_kept(&path, state, &root)?;
        let (kept, handshake, records) = NodeIdLog::open(fds.id_log, &path, last_id)?;
        let is_wanted = |id, handle: &Handle| {
            handle.stat().is_ok_and(|stat| stat.links == 0) && device.knows(id)
        };
        let (unlinked, nameless) = UnlinkedFiles::open(fds.unlinked, &root, is_wanted).ok()?;
        Some(Self {
            handoff: Some(Handoff {
                id_log: Arc::new(kept),
                unlinked,
                is_inherited: true,
            }),
            kept_mount: Some(KeptMount {
                device,
                handshake,
                records,
                nameless,
            }),
            dir_lock,
            root,
        })
    }
}

impl Handoff {
    fn new(path: &Path, last_id: ObjectId) -> io::Result<Self> {
        Ok(Self {
            id_log: Arc::new(NodeIdLog::new(path, last_id)?),
            unlinked: UnlinkedFiles::new()?,
            is_inherited: false,
        })
    }

    /// To be called before a new mount is served.
    pub(super) fn store_fds(&self, handshake: Handshake, root: &Handle, device: BorrowedFd<'_>) {
        let path = self.id_log.path();
        let put = || {
            handshake.require_resend()?;
            self.id_log.begin(handshake)?;
            let fds = MountFds {
                id_log: self.id_log.as_fd(),
                unlinked: self.unlinked.ends(),
                device,
            };
            fd_store::put(path, root, fds)
        };
        if let Err(cause) = put() {
            self.id_log.give_up(&cause);
        }
    }

    /// To be called before an object loses its last name, or when it is made with none.
    pub(super) fn hold(&self, id: ObjectId, handle: &Arc<Handle>) {
        if let Err(cause) = self.unlinked.put(id, handle) {
            tracing::warn!(
                "a deleted file that is open in {} would break at a restart: {cause}",
                self.id_log.path().display()
            );
        }
    }
}

fn warn_of_loss(path: &Path, cause: &io::Error) {
    tracing::warn!(
        "the mount on {} will not outlive this daemon: {cause}",
        path.display()
    );
}

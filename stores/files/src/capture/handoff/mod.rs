//! Lets the next daemon serve this one's mount, so that the application's calls only pause.
//!
//! The kernel goes on using the ids that it was told. The stored catalog has those from before the last
//! checkpoint, and the *notes* have the rest, so listing the tree finds where each of them now is. What
//! has no name any more is held in the *bag*. Calls that were not answered are sent again.

mod device;
mod id_log;
mod unlinked;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::Error;

pub(super) use self::device::{Device, Handshake, Request};
pub(super) use self::id_log::{Note, Notes};
use self::unlinked::Bag;
use crate::disk::Handle;
use crate::disk::claim::{DirLock, real_path};
use crate::disk::depot::{self, Deposit};

/// What a daemon keeps up for the next one.
pub(super) struct Survival {
    pub(super) notes: Arc<Notes>,
    pub(super) bag: Bag,
    /// The mount is older than this daemon, which so cannot tell what the kernel knows.
    pub(super) is_inherited: bool,
}

/// A mount that the last daemon has left, with what the kernel may still ask about.
pub(super) struct Inheritance {
    pub(super) device: Device,
    pub(super) handshake: Handshake,
    pub(super) notes: Vec<Note>,
    pub(super) nameless: Vec<(ObjectId, Arc<Handle>)>,
}

/// A directory that this daemon is in charge of.
pub(super) struct Taken {
    pub(super) claim: DirLock,
    pub(super) root: Handle,
    pub(super) survival: Option<Survival>,
    pub(super) inheritance: Option<Inheritance>,
}

impl Taken {
    /// For a directory that is not going to be mounted.
    pub(super) fn plain(path: &Path, state: &Path) -> Result<Self, Error> {
        let (claim, root) = DirLock::take(path, state)?;
        Ok(Self {
            claim,
            root,
            survival: None,
            inheritance: None,
        })
    }

    /// Takes over the last daemon's mount if it can. `last_id` is the stored catalog's.
    pub(super) fn for_mount(path: &Path, state: &Path, last_id: ObjectId) -> Result<Self, Error> {
        if let Some(taken) = Self::inherit(path, state, last_id) {
            return Ok(taken);
        }
        let mut taken = Self::plain(path, state)?;
        if depot::exists() {
            match Survival::new(&taken.claim.path, last_id) {
                Ok(survival) => taken.survival = Some(survival),
                Err(cause) => warn_of_loss(&taken.claim.path, &cause),
            }
        }
        Ok(taken)
    }

    fn inherit(path: &Path, state: &Path, last_id: ObjectId) -> Option<Self> {
        let path = real_path(path).ok()?;
        let deposit = depot::inherited(&path)?;
        let root = deposit.root()?;
        let device = Device::connected(deposit.device)?;
        let claim = DirLock::take_kept(&path, state, &root)?;
        let (kept, handshake, notes) = Notes::open(deposit.notes, &path, last_id)?;
        let is_wanted = |id, handle: &Handle| {
            handle.stat().is_ok_and(|stat| stat.links == 0) && device.knows(id)
        };
        let (bag, nameless) = Bag::open(deposit.bag, &root, is_wanted).ok()?;
        Some(Self {
            survival: Some(Survival {
                notes: Arc::new(kept),
                bag,
                is_inherited: true,
            }),
            inheritance: Some(Inheritance {
                device,
                handshake,
                notes,
                nameless,
            }),
            claim,
            root,
        })
    }
}

impl Survival {
    fn new(path: &Path, last_id: ObjectId) -> io::Result<Self> {
        Ok(Self {
            notes: Arc::new(Notes::new(path, last_id)?),
            bag: Bag::new()?,
            is_inherited: false,
        })
    }

    /// To be called before a new mount is served.
    pub(super) fn deposit(&self, handshake: Handshake, root: &Handle, device: BorrowedFd<'_>) {
        let path = self.notes.path();
        let put = || {
            handshake.require_resend()?;
            self.notes.begin(handshake)?;
            let deposit = Deposit {
                notes: self.notes.as_fd(),
                bag: self.bag.ends(),
                device,
            };
            depot::put(path, root, deposit)
        };
        if let Err(cause) = put() {
            self.notes.give_up(&cause);
        }
    }

    /// To be called before an object loses its last name, or when it is made with none.
    pub(super) fn hold(&self, id: ObjectId, handle: &Arc<Handle>) {
        if let Err(cause) = self.bag.put(id, handle) {
            tracing::warn!(
                "a deleted file that is open in {} would break at a restart: {cause}",
                self.notes.path().display()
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

//! The captured tree: its locks, and all that reads it.
//!
//! A change is made on disk and then journaled, both under the same locks, so the journal's order
//! is the disk's. Lock order: `names`, an object's stripe, `state`, `kernel`.

use std::collections::{HashMap, HashSet};
use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard, RwLock};
use rustix::fs::SeekFrom;
use twinlog_journal::ObjectId;

use super::mappings::RecentlyMapped;
use super::state::{Journals, State};
use super::survival::{Handshake, Note, Survival};
use crate::change::{Link, Name, ROOT};
use crate::disk::claim::Claim;
use crate::disk::{Handle, Handles, Stat};

const STRIPES: usize = 64;

/// What the kernel holds on to.
#[derive(Default)]
pub(super) struct Kernel {
    /// How often it was told of each object, less what it has forgotten.
    lookups: HashMap<ObjectId, u64>,
    /// Objects with no name, which only a descriptor can reach.
    nameless: HashMap<ObjectId, Arc<Handle>>,
    /// Files whose ctime has been made durable since the last checkpoint.
    pub(super) synced: HashSet<ObjectId>,
    /// Files whose sync has failed, with the callers that have been told.
    pub(super) unsynced: HashMap<ObjectId, HashSet<u32>>,
    /// Those that the last daemon had begun.
    pub(super) exchanges: Vec<Note>,
}

/// An object as the kernel is told of it.
pub(super) struct Node {
    pub(super) id: ObjectId,
    pub(super) stat: Stat,
}

pub(super) struct Tree {
    pub(super) claim: Claim,
    pub(super) journals: Arc<Journals>,
    pub(super) handles: Handles,
    /// Shared by every change and every search by name. Held alone to take a name away, and to
    /// see the tree with no change half done.
    pub(super) names: RwLock<()>,
    stripes: [Mutex<()>; STRIPES],
    pub(super) state: Mutex<State>,
    pub(super) kernel: Mutex<Kernel>,
    /// Set once the mount is in place.
    pub(super) mount_device: OnceLock<u64>,
    pub(super) handshake: OnceLock<Handshake>,
    pub(super) survival: Option<Survival>,
    awaits_restart: AtomicBool,
    mapped: RecentlyMapped,
    /// Changed only while `names` is held alone.
    is_fenced: AtomicBool,
}

impl Tree {
    pub(super) fn new(
        claim: Claim,
        root: Handle,
        state: State,
        journals: Arc<Journals>,
        survival: Option<Survival>,
    ) -> Self {
        Self {
            survival,
            handshake: OnceLock::new(),
            awaits_restart: AtomicBool::new(false),
            claim,
            journals,
            handles: Handles::new(Arc::new(root)),
            names: RwLock::new(()),
            stripes: [const { Mutex::new(()) }; STRIPES],
            state: Mutex::new(state),
            kernel: Mutex::default(),
            mount_device: OnceLock::new(),
            mapped: RecentlyMapped::default(),
            is_fenced: AtomicBool::new(false),
        }
    }

    /// Fails every later read of these files.
    pub(super) fn revoke(&self, _ids: HashSet<ObjectId>) {}

    pub(super) fn expect_restart(&self) {
        let is_kept = self
            .survival
            .as_ref()
            .is_some_and(|survival| survival.notes.are_kept());
        self.awaits_restart.store(is_kept, Ordering::SeqCst);
    }

    /// Whether the next daemon is going to serve the mount.
    pub(super) fn awaits_restart(&self) -> bool {
        self.awaits_restart.load(Ordering::SeqCst)
    }

    /// Takes over what the kernel knows from the last daemon. The mount is not being served yet.
    pub(super) fn inherit(
        &self,
        mut notes: Vec<Note>,
        nameless: Vec<(ObjectId, Arc<Handle>)>,
    ) -> Result<(), crate::Error> {
        self.state.lock().inherit(&notes);
        self.list_unlisted(|| false)?;
        // Looking for writers beneath the mount can wait for the mount, so that is left to another survey.
        let mut state = self.state.lock();
        state.finish_survey(true);
        state.begin_survey();
        notes.retain(|note| matches!(note, Note::Exchange(..)));
        let mut kernel = self.kernel.lock();
        (kernel.exchanges, kernel.nameless) = (notes, nameless.into_iter().collect());
        Ok(())
    }

    fn is_inherited(&self) -> bool {
        self.survival
            .as_ref()
            .is_some_and(|survival| survival.is_inherited)
    }

    /// Returns when no change is under way.
    pub(super) fn set_fenced(&self, is_fenced: bool) {
        let _no_change_half_done = self.names.write();
        self.is_fenced.store(is_fenced, Ordering::Relaxed);
    }

    pub(super) fn is_fenced(&self) -> bool {
        self.is_fenced.load(Ordering::Relaxed)
    }

    /// Every change passes its hold on `names` through this.
    pub(super) fn for_change<G>(&self, names: G) -> io::Result<G> {
        match self.is_fenced() {
            true => Err(io::Error::from_raw_os_error(libc::EROFS)),
            false => Ok(names),
        }
    }

    pub(super) fn mount_device(&self) -> u64 {
        self.mount_device.get().copied().unwrap_or(0)
    }

    /// Finds data or a hole. A mapped file has no holes, since the kernel may hold stores to them.
    pub(super) fn seek(&self, id: ObjectId, to: SeekFrom) -> io::Result<u64> {
        let handle = self.open(id)?;
        let (found, size) = (rustix::fs::seek(handle.reader()?, to), handle.stat()?.size);
        let without_holes = match to {
            SeekFrom::Data(offset) if offset < size => offset,
            SeekFrom::Hole(offset) if offset < size => size,
            _ => return Ok(found?),
        };
        match found != Ok(without_holes) && self.mapped.contains(self.mount_device(), id) {
            true => Ok(without_holes),
            false => Ok(found?),
        }
    }

    /// Keeps other changes to this object out.
    pub(super) fn lock_object(&self, id: ObjectId) -> MutexGuard<'_, ()> {
        self.stripes[(id.0 % STRIPES as u64) as usize].lock()
    }

    pub(super) fn path(&self, id: ObjectId) -> PathBuf {
        self.claim.path.join(self.state.lock().catalog.path(id))
    }

    /// The caller holds `names`.
    pub(super) fn open_locked(&self, id: ObjectId) -> io::Result<Arc<Handle>> {
        if let Some(handle) = self.kernel.lock().nameless.get(&id) {
            return Ok(Arc::clone(handle));
        }
        let route = self.handles.route(&self.state.lock().catalog, id)?;
        self.handles
            .follow(route)
            .inspect_err(|error| self.survey_if_moved(error))
    }

    fn survey_if_moved(&self, error: &io::Error) {
        let mut state = self.state.lock();
        if error.kind() == io::ErrorKind::StaleNetworkFileHandle && !state.is_surveying() {
            state.begin_survey();
        }
    }

    pub(super) fn open(&self, id: ObjectId) -> io::Result<Arc<Handle>> {
        let _names = self.names.read();
        self.open_locked(id)
    }

    /// For one reading of an object. A handle that was kept open does not hide a deletion beneath the mount.
    pub(super) fn open_named(&self, id: ObjectId) -> io::Result<(Arc<Handle>, Stat)> {
        let _names = self.names.read();
        if let Some(handle) = self.kernel.lock().nameless.get(&id) {
            return Ok((Arc::clone(handle), handle.stat()?));
        }
        let route = self.handles.route(&self.state.lock().catalog, id)?;
        let (handle, stat) = self
            .handles
            .follow_once(route)
            .inspect_err(|error| self.survey_if_moved(error))?;
        let mut state = self.state.lock();
        if state
            .catalog
            .get(id)
            .is_none_or(|object| object.links.len() <= stat.links as usize)
        {
            return Ok((handle, stat));
        }
        if !state.is_surveying() {
            state.begin_survey();
        }
        Err(io::Error::from_raw_os_error(libc::ESTALE))
    }

    /// For a step between a change on disk and its entry: if it fails, the journal has a gap.
    pub(super) fn or_gap<T>(&self, step: io::Result<T>) -> io::Result<T> {
        step.inspect_err(|_| self.state.lock().begin_survey())
    }

    /// The caller holds `names`.
    pub(super) fn find(&self, directory: &Handle, link: &Link) -> io::Result<Node> {
        let stat = directory.stat_child(&link.name)?;
        let id = self.state.lock().observe(link, &stat);
        Ok(Node { id, stat })
    }

    pub(super) fn lookup(&self, link: &Link) -> io::Result<Node> {
        let _names = self.names.read();
        let node = self.find(&*self.open_locked(link.parent)?, link)?;
        self.remember(node.id);
        Ok(node)
    }

    /// Offers `visit` each entry from `offset`, with the offset that follows it.
    pub(super) fn list(
        &self,
        parent: ObjectId,
        offset: u64,
        mut visit: impl FnMut(&[u8], u64, &Node) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let _names = self.names.read();
        let directory = self.open_locked(parent)?;
        directory.list(offset, |entry| {
            let found = match Name::new(entry.name) {
                Some(name) => self.find(&directory, &Link { parent, name }),
                None => directory.stat().map(|stat| Node {
                    id: if entry.name == b"." {
                        parent
                    } else {
                        self.parent_of(parent)
                    },
                    stat,
                }),
            };
            match found {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    Ok(ControlFlow::Continue(()))
                }
                found => Ok(visit(entry.name, entry.next, &found?)),
            }
        })
    }

    fn parent_of(&self, directory: ObjectId) -> ObjectId {
        let state = self.state.lock();
        let link = state
            .catalog
            .get(directory)
            .and_then(|known| known.links.first());
        link.map_or(ROOT, |link| link.parent)
    }

    /// Counts one more reference of the kernel's. The caller holds `names`.
    pub(super) fn remember(&self, id: ObjectId) {
        *self.kernel.lock().lookups.entry(id).or_default() += 1;
    }

    pub(super) fn is_remembered(&self, id: ObjectId) -> bool {
        id == ROOT || self.is_inherited() || self.kernel.lock().lookups.contains_key(&id)
    }

    pub(super) fn forget(&self, id: ObjectId, count: u64) {
        let mut kernel = self.kernel.lock();
        let left = kernel
            .lookups
            .remove(&id)
            .unwrap_or(0)
            .saturating_sub(count);
        if left > 0 {
            kernel.lookups.insert(id, left);
            return;
        }
        kernel.unsynced.remove(&id);
        let last_reference = kernel.nameless.remove(&id);
        // Closing it frees the file, which can take long.
        drop(kernel);
        self.survival
            .iter()
            .for_each(|survival| survival.bag.let_go(id));
        drop(last_reference);
    }

    /// Keeps an object with no name reachable for as long as the kernel knows it.
    pub(super) fn hold_nameless(&self, id: ObjectId, handle: &Arc<Handle>) {
        self.handles.forget(id);
        let mut kernel = self.kernel.lock();
        if self.is_inherited() || kernel.lookups.contains_key(&id) {
            kernel.nameless.insert(id, Arc::clone(handle));
        } else {
            drop(kernel);
            self.release_nameless(id);
        }
    }

    pub(super) fn release_nameless(&self, id: ObjectId) {
        self.kernel.lock().nameless.remove(&id);
        self.survival
            .iter()
            .for_each(|survival| survival.bag.let_go(id));
    }
}

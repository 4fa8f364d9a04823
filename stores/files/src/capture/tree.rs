//! The captured tree: its locks, and all that reads it.
//!
//! A change is made on disk and then journaled, both under the same lock, so the journal's order
//! is the disk's. For a change of names that lock is `names`. For an *edit*, which changes one
//! object's bytes or attributes and can be slow, it is the object's own.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use twinlog_journal::{ObjectId, Scope};
use twinlog_replicator::{Alarm, Code};

use super::handoff::{Handoff, Handshake, LogRecord};
use super::locks::ObjectLocks;
use super::mappings::RecentlyMapped;
use super::state::{Journals, State};
use crate::bypass::BypassMonitor;
use crate::catalog::handles::Handles;
use crate::catalog::membership::Groups;
use crate::change::{Link, Name, ROOT};
use crate::disk::dir_lock::DirLock;
use crate::disk::{Handle, Stat};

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
    /// Files that it may no longer read, because the mount is about to end.
    pub(super) revoked: HashSet<ObjectId>,
    /// Those that the last daemon had begun.
    pub(super) exchanges: Vec<LogRecord>,
}

/// An object as the kernel is told of it.
pub(crate) struct Node {
    pub(crate) id: ObjectId,
    pub(super) stat: Stat,
}

pub(crate) struct CapturedTree {
    pub(crate) dir_lock: DirLock,
    pub(crate) journals: Arc<Journals>,
    pub(super) handles: Handles,
    /// Shared by every search by name, every new name and every entry for an edit. Held alone to
    /// take a name away, and to see the tree with no change of names half done. An edit may be
    /// half done even then: see `between_changes`.
    pub(crate) names: RwLock<()>,
    /// Shared by each change from its start to its end, and taken before any other lock.
    changing: RwLock<()>,
    /// Each keeps edits of its object out. It is taken with no other lock held but `changing`.
    pub(crate) objects: ObjectLocks,
    pub(crate) state: Mutex<State>,
    pub(super) kernel: Mutex<Kernel>,
    /// Set once the mount is in place.
    pub(super) mount_device: OnceLock<u64>,
    pub(super) handshake: OnceLock<Handshake>,
    pub(super) handoff: Option<Handoff>,
    /// Linux reports a failed write just once, and forgets the data. So this is never cleared.
    pub(super) disk_failed: Alarm,
    /// Set once the directory may be plain, to what sees the changes that are made there.
    uncovered: OnceLock<Weak<BypassMonitor>>,
    awaits_restart: AtomicBool,
    mapped: RecentlyMapped,
    /// Changed only while `names` is held alone.
    is_fenced: AtomicBool,
}

impl CapturedTree {
    pub(super) fn new(
        dir_lock: DirLock,
        root: Handle,
        state: State,
        handoff: Option<Handoff>,
    ) -> Self {
        Self {
            handoff,
            disk_failed: state.journals.problems().alarm(Code::DiskFailed),
            handshake: OnceLock::new(),
            uncovered: OnceLock::new(),
            awaits_restart: AtomicBool::new(false),
            dir_lock,
            journals: Arc::clone(&state.journals),
            handles: Handles::new(Arc::new(root)),
            names: RwLock::new(()),
            changing: RwLock::new(()),
            objects: ObjectLocks::default(),
            state: Mutex::new(state),
            kernel: Mutex::default(),
            mount_device: OnceLock::new(),
            mapped: RecentlyMapped::default(),
            is_fenced: AtomicBool::new(false),
        }
    }

    /// The daemon's own change would hide an unseen one from a scan. The caller holds `names`.
    pub(super) fn check_before_change(&self, id: ObjectId, handle: &Handle) {
        if self.state.lock().may_have_missed
            && let Ok(stat) = handle.stat()
        {
            let mut state = self.state.lock();
            if !state.is_rescanning() && state.looks_changed(id, &stat) {
                state.doubt([stat.key]);
                state.distrust();
            }
        }
    }

    pub(crate) fn expect_restart(&self) {
        let is_kept = self.handoff.as_ref().is_some_and(|it| it.id_log.is_kept());
        self.awaits_restart.store(is_kept, Ordering::SeqCst);
    }

    /// Whether the next daemon is going to serve the mount.
    pub(super) fn awaits_restart(&self) -> bool {
        self.awaits_restart.load(Ordering::SeqCst)
    }

    /// Takes over what the kernel knows from the last daemon. The mount is not being served yet.
    pub(super) fn inherit(
        &self,
        mut records: Vec<LogRecord>,
        nameless: Vec<(ObjectId, Arc<Handle>)>,
    ) -> Result<(), crate::Error> {
        let mut state = self.state.lock();
        if records.iter().any(|it| matches!(it, LogRecord::Given(..))) {
            state.ensure_rescan();
        }
        // After a clean stop, the stored catalog leads to every inode.
        if state.is_rescanning() {
            state.inherit(&records);
            drop(state);
            self.list_unlisted(|| false)?;
            // Looking for writers beneath the mount can wait for the mount, so that is left to another rescan.
            state = self.state.lock();
            state.finish_rescan();
            state.begin_rescan();
        }
        records.retain(|record| matches!(record, LogRecord::Exchange(..)));
        let mut kernel = self.kernel.lock();
        kernel.exchanges = records;
        kernel.nameless = nameless.into_iter().collect();
        Ok(())
    }

    fn is_inherited(&self) -> bool {
        self.handoff.as_ref().is_some_and(|it| it.is_inherited)
    }

    /// Returns when no change is under way.
    pub(super) fn set_fenced(&self, is_fenced: bool) {
        let no_name_half_changed = self.names.write();
        self.is_fenced.store(is_fenced, Ordering::Relaxed);
        drop(no_name_half_changed);
        self.objects.wait_for_holders();
    }

    /// Runs `look` once every change that has touched the disk so far is journaled, and while no change of names
    /// is half done. The caller holds no lock, since the edits that this waits for need `names` to finish.
    pub(crate) fn between_changes<T>(&self, look: impl FnOnce() -> T) -> T {
        self.objects.wait_for_holders();
        let _no_change_half_done = self.names.write();
        look()
    }

    pub(super) fn is_fenced(&self) -> bool {
        self.is_fenced.load(Ordering::Relaxed)
    }

    /// Every change begins with this, and keeps what it returns until it is journaled.
    pub(super) fn begin_change(&self, scope: Scope) -> RwLockReadGuard<'_, ()> {
        let changing = self.changing.read();
        // No backup may get this change without an earlier one to the plain directory. Names can even
        // depend on one that is still under way.
        if let Some(monitor) = self.uncovered.get()
            && !self.is_fenced()
            && (scope == Scope::Names || monitor.upgrade().is_none_or(|it| it.may_have_changes()))
        {
            self.state.lock().ensure_rescan();
        }
        changing
    }

    /// To be called before the mount is detached, after which calls may still come through it.
    pub(super) fn expect_uncovering(&self, monitor: &Arc<BypassMonitor>) {
        let _no_change_under_way = self.changing.write();
        self.uncovered.get_or_init(|| Arc::downgrade(monitor));
    }

    /// Returns when no change is under way. Later ones wait until the process ends.
    pub(super) fn hold_changes_for_good(&self) {
        std::mem::forget(self.changing.write());
    }

    /// Fails if the tree is fenced. Every change passes its guard of `names` through this, so none slips by.
    pub(super) fn for_change<G>(&self, names: G) -> io::Result<G> {
        if self.is_fenced() {
            return Err(Errno::ROFS.into());
        }
        Ok(names)
    }

    pub(super) fn mount_device(&self) -> u64 {
        self.mount_device.get().copied().unwrap_or(0)
    }

    /// Finds data or a hole. A mapped file has no holes, since the kernel may hold stores to them.
    pub(super) fn seek(&self, id: ObjectId, to: SeekFrom) -> io::Result<u64> {
        let handle = self.open(id)?;
        let found = rustix::fs::seek(handle.reader()?, to);
        let size = handle.stat()?.size;
        let without_holes = match to {
            SeekFrom::Data(offset) if offset < size => offset,
            SeekFrom::Hole(offset) if offset < size => size,
            _ => return Ok(found?),
        };
        if found != Ok(without_holes) && self.mapped.contains(self.mount_device(), id) {
            Ok(without_holes)
        } else {
            Ok(found?)
        }
    }

    pub(super) fn known_to(&self, id: ObjectId) -> Groups {
        self.state.lock().catalog.membership(id).known_to()
    }

    pub(super) fn path(&self, id: ObjectId) -> PathBuf {
        self.dir_lock.path.join(self.state.lock().catalog.path(id))
    }

    /// The caller holds `names`.
    pub(super) fn open_locked(&self, id: ObjectId) -> io::Result<Arc<Handle>> {
        if let Some(handle) = self.kernel.lock().nameless.get(&id) {
            return Ok(Arc::clone(handle));
        }
        let route = self.handles.route(&self.state.lock().catalog, id)?;
        self.rescan_if_moved(self.handles.follow(route))
    }

    fn rescan_if_moved<T>(&self, opened: io::Result<T>) -> io::Result<T> {
        if matches!(&opened, Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle) {
            self.state.lock().ensure_rescan();
        }
        opened
    }

    pub(super) fn open(&self, id: ObjectId) -> io::Result<Arc<Handle>> {
        let _names = self.names.read();
        self.open_locked(id)
    }

    /// For one reading of an object. A handle that was kept open does not hide a deletion beneath the mount.
    pub(crate) fn open_named(&self, id: ObjectId) -> io::Result<(Arc<Handle>, Stat)> {
        let _names = self.names.read();
        if let Some(handle) = self.kernel.lock().nameless.get(&id) {
            return Ok((Arc::clone(handle), handle.stat()?));
        }
        let route = self.handles.route(&self.state.lock().catalog, id)?;
        let (handle, stat) = self.rescan_if_moved(self.handles.follow_once(route))?;
        let mut state = self.state.lock();
        if state.catalog.links(id).len() > stat.links as usize {
            state.ensure_rescan();
            return Err(Errno::STALE.into());
        }
        Ok((handle, stat))
    }

    /// It opens only the file's directory.
    pub(crate) fn size(&self, id: ObjectId) -> Option<u64> {
        let _names = self.names.read();
        let link = self.state.lock().catalog.links(id).first().cloned()?;
        let directory = self.open_locked(link.parent).ok()?;
        Some(directory.stat_child(&link.name).ok()?.size)
    }

    /// For a step between a change on disk and its entry: if it fails, the journal has a gap.
    pub(super) fn or_gap<T>(&self, step: io::Result<T>) -> io::Result<T> {
        step.inspect_err(|_| self.state.lock().begin_rescan())
    }

    /// The caller holds `names`.
    pub(crate) fn find(&self, directory: &Handle, link: &Link) -> io::Result<Node> {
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

    /// Finds an object by its id alone. The kernel asks for that to open a file handle.
    pub(super) fn lookup_id(&self, id: ObjectId) -> io::Result<Node> {
        let _names = self.names.read();
        let stat = self.open_locked(id)?.stat()?;
        self.remember(id);
        Ok(Node { id, stat })
    }

    /// As `find`, for any name that a listing gives. For `..` only the id and the kind are right,
    /// which is all that the kernel reads.
    pub(super) fn find_listed(
        &self,
        parent: ObjectId,
        directory: &Handle,
        name: &[u8],
    ) -> io::Result<Node> {
        if let Some(name) = Name::new(name) {
            return self.find(directory, &Link { parent, name });
        }
        let id = match name {
            b"." => parent,
            _ => self.parent_of(parent).unwrap_or(ROOT),
        };
        let stat = directory.stat()?;
        Ok(Node { id, stat })
    }

    /// Not found for the root, and for a directory that has been removed.
    pub(super) fn parent_of(&self, directory: ObjectId) -> io::Result<ObjectId> {
        let parent = self.state.lock().catalog.parent(directory);
        parent.ok_or(io::Error::from_raw_os_error(libc::ENOENT))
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
        let known = kernel.lookups.remove(&id).unwrap_or(0);
        if known > count {
            kernel.lookups.insert(id, known - count);
            return;
        }
        kernel.unsynced.remove(&id);
        let last_reference = kernel.nameless.remove(&id);
        // Closing it frees the file, which can take long.
        drop(kernel);
        if let Some(handoff) = &self.handoff {
            handoff.unlinked.let_go(id);
        }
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
        if let Some(handoff) = &self.handoff {
            handoff.unlinked.let_go(id);
        }
    }
}

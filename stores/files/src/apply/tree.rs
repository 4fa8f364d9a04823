//! The backup's tree: its catalog, and the means to change it on disk.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence, Timestamp};
use twinlog_replicator::{
    ApplyContext, ApplySettings, Cancel, Error as ReplicationError, GroupIndex, ObjectName,
    Salvage, SyncStates, Workers,
};

use super::disk_space::DiskSpace;
use super::orphans::Orphans;
use super::shared_root::SharedRoot;
use crate::Error;
use crate::catalog::handles::Handles;
use crate::catalog::membership::Groups;
use crate::catalog::{Catalog, Inode};
use crate::change::{Description, FileChange, Kind, Link, Name, ROOT};
use crate::disk::walk::walk;
use crate::disk::{Handle, InodeKey, Stat};
use crate::error::Context;

pub(crate) struct ReplicaTree {
    pub(crate) root_path: PathBuf,
    pub(crate) catalog: Catalog,
    pub(crate) handles: Handles,
    pub(crate) workers: Workers,
    pub(crate) space: Arc<DiskSpace>,
    pub(crate) cancel: Cancel,
    pub(crate) states: Arc<SyncStates>,
    pub(crate) group: GroupIndex,
    pub(crate) salvage: Arc<Salvage>,
    /// Objects that may differ for a known reason, such as someone else's change, until an audit clears them.
    pub(crate) suspects: HashSet<ObjectId>,
    /// Those among them that someone has written, and that are not saved yet.
    pub(super) unsaved_strays: HashSet<ObjectId>,
    pub(crate) orphans: Orphans,
    /// Files that an audit has found to differ for no known reason.
    pub(crate) disputed: HashSet<ObjectId>,
    /// Someone else's files that are saved as they were at that ctime, and have yet to be removed or repaired.
    pub(super) saved: HashMap<InodeKey, Timestamp>,
    /// Directories that were taken over with what they held. Their resync clears that out.
    pub(crate) unswept: BTreeSet<ObjectId>,
    pub(crate) shared: Arc<SharedRoot>,
}

impl ReplicaTree {
    pub(super) fn new(
        shared: &Arc<SharedRoot>,
        group: GroupIndex,
        settings: ApplySettings,
        context: &ApplyContext,
    ) -> Self {
        let root_path = shared.dir_lock.path.clone();
        Self {
            catalog: Catalog::default(),
            handles: Handles::new(Arc::clone(&shared.root)),
            workers: Workers::start(settings.workers, settings.work_log_bytes),
            space: Arc::new(DiskSpace::new(root_path.clone(), context)),
            cancel: context.cancel.clone(),
            states: Arc::clone(&context.states),
            salvage: Arc::clone(&context.salvage),
            suspects: HashSet::new(),
            unsaved_strays: HashSet::new(),
            orphans: Orphans::new(&context.salvage),
            disputed: HashSet::new(),
            saved: HashMap::new(),
            unswept: BTreeSet::new(),
            root_path,
            group,
            shared: Arc::clone(shared),
        }
    }

    pub(crate) fn carries(&self, id: ObjectId) -> bool {
        self.catalog.membership(id).is_carried
    }

    pub(crate) fn is_on_disk(&self, id: ObjectId) -> bool {
        self.catalog.inode(id).is_some()
    }

    /// Whether this group's catalog has the inode.
    pub(super) fn is_own(&self, key: InodeKey) -> bool {
        self.shared.holders(key).has(self.group)
    }

    /// Whether no group's catalog has the inode.
    pub(crate) fn is_unowned(&self, key: InodeKey) -> bool {
        self.shared.holders(key) == Groups::NONE
    }

    /// Whether the inode is the object's present one, or is left from an earlier time of journaling.
    pub(crate) fn is_old_copy(&self, id: ObjectId, key: InodeKey) -> bool {
        self.catalog.has_inode(id, key) || self.shared.is_detached(key)
    }

    pub(super) fn is_other_groups(&self, key: InodeKey) -> bool {
        self.shared.holders(key).without(self.group) != Groups::NONE
    }

    /// Whether an inode that this group does not know has a right to be there.
    pub(super) fn is_foreign(&self, key: InodeKey) -> bool {
        self.is_other_groups(key) || self.shared.is_detached(key)
    }

    /// Whether anything under this name would be this group's.
    pub(crate) fn answers_for(&self, link: &Link) -> bool {
        let selection = self.shared.rules.get(self.group);
        let name = ObjectName::File(self.catalog.path_of(link));
        selection.admits(&name) && (self.carries(link.parent) || selection.claims(&name))
    }

    /// Whether an inode has no right to a name that this group answers for.
    pub(crate) fn is_extraneous(&self, key: InodeKey, link: &Link) -> bool {
        let is_known = !self.is_unowned(key)
            || self.shared.is_detached(key)
            || (link.parent == ROOT && self.shared.is_stage(&link.name));
        !is_known && self.answers_for(link)
    }

    pub(crate) fn is_saved(&self, stat: &Stat) -> bool {
        self.saved.get(&stat.key) == Some(&stat.ctime)
    }

    /// Whether the name in `directory` leads to one of this group's inodes.
    pub(super) fn owns_child(&self, directory: &Handle, name: &Name) -> bool {
        directory
            .stat_child(name)
            .is_ok_and(|it| self.is_own(it.key))
    }

    /// For an object that only a copy can repair.
    pub(crate) fn hold(&self, id: ObjectId, reason: String) {
        self.states
            .hold(id, self.catalog.name(id).to_string(), reason, false);
    }

    pub(crate) fn set_inode(&mut self, id: ObjectId, inode: Option<Inode>) {
        if let Some(old) = self.catalog.inode(id) {
            self.shared.release(self.group, old.key);
        }
        if let Some(new) = inode {
            self.shared.hold(self.group, new.key);
        }
        self.catalog.set_inode(id, inode);
    }

    pub(crate) fn path(&self, id: ObjectId) -> PathBuf {
        self.root_path.join(self.catalog.path(id))
    }

    pub(super) fn path_of(&self, link: &Link) -> PathBuf {
        self.path(link.parent).join(link.name.as_os_str())
    }

    /// Fails with `ESTALE` unless the object is where the catalog says.
    pub(crate) fn handle(&self, id: ObjectId) -> io::Result<Arc<Handle>> {
        self.handles.open(&self.catalog, id)
    }

    pub(super) fn open(&self, id: ObjectId) -> Result<Arc<Handle>, Error> {
        self.handle(id).with_path("open", || self.path(id))
    }

    /// The regular file at a path, unless another group may be changing it.
    pub(crate) fn file_at(&self, path: &Path) -> Option<Arc<Handle>> {
        let mut found = Arc::clone(self.handles.root());
        for name in path {
            found = Arc::new(found.child(&Name::new(name.as_encoded_bytes())?).ok()?);
        }
        let stat = found.stat().ok()?;
        (stat.kind == Kind::File && !self.is_other_groups(stat.key)).then_some(found)
    }

    /// Finds objects by their inodes, wherever they are. Each comes with the names that lead to it from the root.
    pub(super) fn find_on_disk(
        &self,
        ids: impl IntoIterator<Item = ObjectId>,
    ) -> Result<HashMap<ObjectId, Vec<Name>>, ReplicationError> {
        let with_key = |id| Some((self.catalog.inode(id)?.key, id));
        let mut sought: HashMap<_, _> = ids.into_iter().filter_map(with_key).collect();
        let mut places = HashMap::new();
        if sought.is_empty() {
            return Ok(places);
        }
        // The walk goes depth first, so this is the path to the name that it is at.
        let mut path = Vec::new();
        walk(self.handles.root(), 0, |found| {
            path.truncate(found.within);
            path.push(found.name.clone());
            if let Some(id) = sought.remove(&found.stat.key) {
                places.insert(id, path.clone());
            }
            let is_others = !self.is_own(found.stat.key) && self.is_foreign(found.stat.key);
            Ok((!sought.is_empty() && !is_others).then_some(path.len()))
        })?;
        Ok(places)
    }

    pub(super) fn open_by_names(&self, names: &[Name]) -> io::Result<Arc<Handle>> {
        let step = |at: Arc<Handle>, name| at.child(name).map(Arc::new);
        names.iter().try_fold(Arc::clone(self.handles.root()), step)
    }

    /// Whether a file has just the names that the catalog gives it, so that changing it changes nothing else.
    pub(crate) fn is_in_place(&self, id: ObjectId, stat: &Stat) -> bool {
        let links = self.catalog.links(id);
        let leads_to_it = |link: &Link| {
            let found = self
                .handle(link.parent)
                .and_then(|it| it.stat_child(&link.name));
            found.is_ok_and(|found| found.key == stat.key)
        };
        self.is_old_copy(id, stat.key)
            && links.len() == stat.links as usize
            && links.iter().all(leads_to_it)
    }

    /// Enters a change that has been applied, or that a recovery is to apply. Returns the object
    /// that it leaves with no name.
    pub(super) fn record(
        &mut self,
        sequence: Sequence,
        id: ObjectId,
        change: &FileChange<'_>,
    ) -> Option<ObjectId> {
        let gone = self.catalog.replay(sequence, id, change);
        if matches!(change, FileChange::Name(_)) && self.states.diverts(id) {
            self.states.rename(id, self.catalog.name(id).to_string());
        }
        let (gone, object) = gone?;
        if let Some(inode) = object.inode {
            self.shared.release(self.group, inode.key);
        }
        self.forget(gone);
        Some(gone)
    }

    /// For an object that has left the catalog.
    pub(super) fn forget(&mut self, id: ObjectId) {
        self.handles.forget(id);
        self.unswept.remove(&id);
        self.clear_suspicion(id);
        self.states.release(id);
    }

    /// For an object that has proved equal to the primary's, or has been replaced.
    pub(crate) fn clear_suspicion(&mut self, id: ObjectId) {
        self.suspects.remove(&id);
        self.unsaved_strays.remove(&id);
        self.disputed.remove(&id);
    }

    /// The objects that were changed since the last checkpoint, and are on the disk.
    fn changed(&mut self) -> Vec<ObjectId> {
        let mut ids: Vec<_> = self.catalog.unsaved().iter().copied().collect();
        ids.retain(|&id| self.is_on_disk(id));
        // Objects with close ids tend to share open directories.
        ids.sort_unstable();
        ids
    }

    /// Notes how apply has left each object, so that a later change by someone else shows.
    pub(super) fn note_ctimes(&mut self) -> Result<(), ReplicationError> {
        for id in self.changed() {
            match self.stat(id) {
                Ok(stat) => self.catalog.set_inode(id, Some(Inode::from(&stat))),
                Err(_) if self.states.diverts(id) => {}
                Err(error) => Err(error).with_path("read", || self.path(id))?,
            }
        }
        Ok(())
    }

    /// Fails unless the object is where the catalog says.
    pub(crate) fn stat(&self, id: ObjectId) -> io::Result<Stat> {
        let object = self.catalog.get(id).ok_or(io::ErrorKind::NotFound)?;
        let stat = match object.links.first() {
            Some(link) => self.handle(link.parent)?.stat_child(&link.name)?,
            None => self.handles.root().stat()?,
        };
        if !self.catalog.has_inode(id, stat.key) {
            let reason = "someone else has replaced it";
            return Err(io::Error::new(io::ErrorKind::NotFound, reason));
        }
        Ok(stat)
    }

    /// Whether the ctime of an object that apply has not touched since the last checkpoint has moved.
    pub(crate) fn was_changed_by_others(&self, id: ObjectId) -> bool {
        !self.catalog.is_unsaved(id) && self.stat(id).is_ok_and(|it| self.looks_changed(id, &it))
    }

    pub(super) fn restore_directory_mtimes(&mut self) -> Result<(), ReplicationError> {
        for id in self.changed() {
            if let Some(object) = self.catalog.get(id).filter(|o| o.is_directory()) {
                let restored = self.open(id)?.set_mtime(object.mtime);
                self.holding_on_fault(id, "set the time of", restored)?;
            }
        }
        Ok(())
    }

    /// A fault of this one object holds it, and is no error.
    pub(super) fn holding_on_fault(
        &self,
        id: ObjectId,
        action: &'static str,
        outcome: io::Result<()>,
    ) -> Result<(), ReplicationError> {
        match outcome {
            Err(error) if self.space.is_objects_fault(&error) => {
                self.hold(id, cannot_change(&error))
            }
            other => other.with_path(action, || self.path(id))?,
        }
        Ok(())
    }

    /// Waits for disk space if need be.
    pub(crate) fn set_description(&self, object: &Handle, wanted: &Description) -> io::Result<()> {
        self.space.wait_for(|| object.set_description(wanted))
    }

    /// Tells the other groups which inodes this one has.
    pub(super) fn publish(&self) {
        self.shared.publish(self.group, &self.catalog);
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        let synced = self.handles.root().sync_file_system();
        synced.context("sync", &self.root_path)
    }
}

pub(super) fn cannot_change(error: &io::Error) -> String {
    format!("it cannot be changed here ({error})")
}

//! A backup's directory, as the groups that share it see one another.
//!
//! Each group has its own catalog and goes at its own pace. None moves or removes an inode that
//! another holds, or one that is *detached*: the copy of an object whose journaling has ended.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, ReentrantMutex};
use twinlog_journal::ObjectId;
use twinlog_replicator::state_table::StateTable;
use twinlog_replicator::{
    Alarm, Code, Error, GroupIndex, Problems, Rules, StoreGroup, StoreSettings, first_few,
};

use super::DETACHED_INODES;
use super::fence::Fence;
use crate::bypass::{BypassMonitor, Changes, Effort, TreeInodes};
use crate::catalog::membership::Groups;
use crate::catalog::{Catalog, DenseMap};
use crate::change::{Link, Name};
use crate::disk::dir_lock::DirLock;
use crate::disk::{Handle, InodeKey};

#[derive(Default)]
struct InodeOwners {
    holders: DenseMap<InodeKey, Groups>,
    /// By inode number, which is how they are stored.
    detached: HashMap<u64, InodeKey>,
    unsaved_detached: Vec<u64>,
    /// Names that an object has lost in its new group, while its old group has yet to let it go.
    outdated: HashSet<(ObjectId, Link)>,
    /// These may have made inodes that they do not know of yet.
    unrecovered: Groups,
}

impl TreeInodes for Arc<Mutex<InodeOwners>> {
    fn contains(&self, key: InodeKey) -> bool {
        self.lock().holders.contains_key(&key)
    }

    fn with_number(&self, number: u64) -> Vec<InodeKey> {
        let inodes = self.lock();
        let keys = inodes.holders.keys().filter(|key| key.number == number);
        keys.copied().collect()
    }
}

pub(crate) struct SharedRoot {
    pub(super) rules: Rules,
    pub(super) root: Arc<Handle>,
    /// Held for every change of names, and every walk.
    pub(crate) names_lock: ReentrantMutex<()>,
    pub(super) fence: Mutex<Option<Fence>>,
    pub(super) monitor: BypassMonitor,
    /// What others have changed, for each group that has yet to hear of it.
    changes: Mutex<Vec<Changes>>,
    silent_writers: Alarm,
    stages: Vec<Name>,
    inodes: Arc<Mutex<InodeOwners>>,
    /// One in each group's directory, so that any can be taken out of the configuration.
    detached_files: Vec<StateTable<InodeKey>>,
    pub(super) dir_lock: DirLock,
}

impl SharedRoot {
    pub(super) fn new(
        dir_lock: DirLock,
        root: Handle,
        settings: &StoreSettings,
        stages: Vec<Name>,
        problems: &Problems,
    ) -> Result<Self, Error> {
        let table = |group: &StoreGroup| StateTable::new(group.directory.join(DETACHED_INODES));
        let detached_files: Vec<_> = settings.groups.iter().map(table).collect();
        let mut inodes = InodeOwners::default();
        for file in &detached_files {
            inodes.detached.extend(file.load()?);
        }
        let root = Arc::new(root);
        let inodes = Arc::new(Mutex::new(inodes));
        let watched = Box::new(Arc::clone(&inodes));
        Ok(Self {
            monitor: BypassMonitor::start(&dir_lock, &root, watched, problems),
            changes: Mutex::new(vec![Changes::default(); stages.len()]),
            silent_writers: problems.alarm(Code::BackupChanged),
            names_lock: ReentrantMutex::new(()),
            inodes,
            fence: Mutex::new(None),
            rules: settings.rules.clone(),
            root,
            stages,
            detached_files,
            dir_lock,
        })
    }

    pub(super) fn check_placement(&self) -> Result<(), crate::Error> {
        let mut fence = self.fence.lock();
        fence.iter_mut().try_for_each(|it| it.keep_up(&self.root))
    }

    /// What others have changed since the group last asked.
    pub(super) fn take_changes(&self, group: GroupIndex) -> Changes {
        let mut waiting = self.changes.lock();
        let changes = self.monitor.take_changes();
        if !changes.is_empty() {
            waiting.iter_mut().for_each(|all| all.add(changes.clone()));
        }
        std::mem::take(&mut waiting[group.get()])
    }

    /// It is cheap enough for every entry, and may be a moment behind.
    pub(super) fn has_changes(&self, group: GroupIndex) -> bool {
        self.monitor.has_changes() || !self.changes.lock()[group.get()].is_empty()
    }

    pub(super) fn search_if_due(&self, effort: Effort) {
        self.monitor.catch_up();
        if self.monitor.is_search_due(effort) {
            self.find_silent_writers();
        }
    }

    /// What they change is heard of only when they close the file.
    pub(super) fn find_silent_writers(&self) {
        match first_few(self.monitor.search(&self.dir_lock).silent_writers) {
            all if all.is_empty() => self.silent_writers.clear(),
            all => self.silent_writers.raise(format!(
                "this backup's files can be changed unseen, by a way around its read-only mount: \
                 {all}. End that"
            )),
        }
    }

    pub(crate) fn has_detached(&self) -> bool {
        !self.inodes.lock().detached.is_empty()
    }

    pub(super) fn is_shared(&self) -> bool {
        self.stages.len() > 1
    }

    pub(crate) fn is_stage(&self, name: &Name) -> bool {
        self.stages.contains(name)
    }

    /// Makes what `group` holds just the inodes of its catalog.
    pub(super) fn publish(&self, group: GroupIndex, catalog: &Catalog) {
        let holders = &mut self.inodes.lock().holders;
        holders.retain(|_, groups| {
            *groups = groups.without(group);
            *groups != Groups::NONE
        });
        for inode in catalog.iter().filter_map(|(_, object)| object.inode) {
            holders.entry(inode.key).or_default().add(group);
        }
    }

    pub(super) fn hold(&self, group: GroupIndex, key: InodeKey) {
        let mut inodes = self.inodes.lock();
        inodes.holders.entry(key).or_default().add(group);
        if inodes.detached.remove(&key.number).is_some() {
            inodes.unsaved_detached.push(key.number);
        }
    }

    pub(super) fn release(&self, group: GroupIndex, key: InodeKey) {
        let holders = &mut self.inodes.lock().holders;
        let others = holders.swap_remove(&key).unwrap_or_default().without(group);
        if others != Groups::NONE {
            holders.insert(key, others);
        }
    }

    /// The inode stays where it is, and is nobody's concern.
    pub(crate) fn detach_inode(&self, group: GroupIndex, key: InodeKey) {
        self.release(group, key);
        let mut inodes = self.inodes.lock();
        if !inodes.holders.contains_key(&key) {
            inodes.detached.insert(key.number, key);
            inodes.unsaved_detached.push(key.number);
        }
    }

    pub(super) fn note_outdated(&self, id: ObjectId, link: &Link) {
        self.inodes.lock().outdated.insert((id, link.clone()));
    }

    pub(super) fn take_outdated(&self, id: ObjectId, link: &Link) -> bool {
        self.inodes.lock().outdated.remove(&(id, link.clone()))
    }

    pub(super) fn holders(&self, key: InodeKey) -> Groups {
        let holders = &self.inodes.lock().holders;
        holders.get(&key).copied().unwrap_or_default()
    }

    pub(crate) fn is_detached(&self, key: InodeKey) -> bool {
        self.inodes.lock().detached.get(&key.number) == Some(&key)
    }

    pub(super) fn save_detached(&self) -> Result<(), Error> {
        let mut inodes = self.inodes.lock();
        for file in &self.detached_files {
            let numbers = inodes.unsaved_detached.iter();
            file.store(numbers.map(|number| (*number, inodes.detached.get(number))))?;
        }
        inodes.unsaved_detached.clear();
        Ok(())
    }

    pub(super) fn set_recovered(&self, group: GroupIndex, is_recovered: bool) {
        let unrecovered = &mut self.inodes.lock().unrecovered;
        *unrecovered = if is_recovered {
            unrecovered.without(group)
        } else {
            *unrecovered | group.into()
        };
    }

    pub(super) fn is_recovered(&self, group: GroupIndex) -> bool {
        !self.inodes.lock().unrecovered.has(group)
    }

    pub(super) fn has_unrecovered_besides(&self, group: GroupIndex) -> bool {
        self.inodes.lock().unrecovered.without(group) != Groups::NONE
    }

    /// For a change of names that the directory's time on the primary does not show.
    pub(crate) fn keeping_mtime<T>(
        &self,
        directory: &Handle,
        change: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let _names = self.names_lock.lock();
        directory.keeping_mtime(change)
    }
}

//! Every object of a tree, by id. Both roles keep it with the same rules, which is what makes
//! their versions comparable.
//!
//! An object that is changed through [`Catalog::get_mut`] counts as *unsaved* until the next checkpoint has
//! stored it. On a backup that also means that apply may have moved its ctime.

pub(crate) mod file;
pub(crate) mod handles;
pub(crate) mod identity;
pub(crate) mod membership;

use std::collections::HashMap;
use std::path::PathBuf;

use foldhash::{HashSet, HashSetExt};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use twinlog_journal::{ObjectId, Sequence, Timestamp};
use twinlog_replicator::ObjectName;
use twinlog_replicator::state_file::encode;

use self::membership::Membership;
use crate::change::{Description, FileChange, Kind, Link, NameChange, ROOT, Time};
use crate::disk::{InodeKey, Stat};

/// The version of what a node that rejoins may have changed by itself. No primary has it.
pub(crate) const OWN_VERSION: Sequence = Sequence(u64::MAX);

/// For a map with an entry for every object. A hash table can be half empty, and this one holds only
/// small indices there.
pub(crate) type DenseMap<K, V> = indexmap::IndexMap<K, V, foldhash::fast::RandomState>;

/// Nearly every object has just one.
pub(crate) type Links = SmallVec<[Link; 1]>;

/// Where an object is on this node's disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Inode {
    pub(crate) key: InodeKey,
    /// As twinlog left it. Any other value means that someone else has changed the object.
    pub(crate) ctime: Timestamp,
}

impl From<&Stat> for Inode {
    fn from(stat: &Stat) -> Self {
        let key = stat.key;
        let ctime = stat.ctime;
        Self { key, ctime }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Object {
    pub(crate) kind: Kind,
    /// The last entry that changed its content or attributes. A new name does not.
    pub(crate) version: Sequence,
    /// Kept for directories, whose mtime a reconciliation disturbs.
    pub(crate) mtime: Time,
    pub(crate) links: Links,
    /// Absent on a backup that has yet to get a copy.
    pub(crate) inode: Option<Inode>,
    pub(crate) membership: Membership,
}

impl Object {
    pub(crate) fn found(stat: &Stat, version: Sequence) -> Self {
        Self {
            kind: stat.kind,
            version,
            mtime: stat.mtime,
            links: Links::new(),
            inode: Some(stat.into()),
            membership: Membership::default(),
        }
    }

    /// One that is not yet on a backup's disk.
    pub(crate) fn awaited(
        kind: Kind,
        version: Sequence,
        mtime: Time,
        membership: Membership,
    ) -> Self {
        Self {
            kind,
            version,
            mtime,
            links: Links::new(),
            inode: None,
            membership,
        }
    }

    pub(crate) fn is_directory(&self) -> bool {
        self.kind == Kind::Directory
    }
}

/// Objects as they are to be stored, in the order of their ids. One that is gone has no bytes.
#[derive(Default)]
pub(crate) struct Rows {
    bytes: Vec<u8>,
    ends: Vec<(ObjectId, usize)>,
}

impl Rows {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (ObjectId, &[u8])> {
        self.ends.iter().scan(0, |start, &(id, end)| {
            Some((id, &self.bytes[std::mem::replace(start, end)..end]))
        })
    }
}

#[derive(Default)]
pub(crate) struct Catalog {
    objects: DenseMap<ObjectId, Object>,
    /// Changed or removed since the catalog was last stored.
    unsaved: HashSet<ObjectId>,
}

impl From<DenseMap<ObjectId, Object>> for Catalog {
    fn from(objects: DenseMap<ObjectId, Object>) -> Self {
        Self {
            objects,
            unsaved: HashSet::default(),
        }
    }
}

impl Catalog {
    pub(crate) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(crate) fn last_id(&self) -> ObjectId {
        self.objects.keys().copied().max().unwrap_or(ROOT)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ObjectId, &Object)> {
        self.objects.iter().map(|(&id, object)| (id, object))
    }

    pub(crate) fn get(&self, id: ObjectId) -> Option<&Object> {
        self.objects.get(&id)
    }

    /// In the order in which they were made. Objects that are close in it tend to be close on the disk, and to
    /// share open directories.
    pub(crate) fn ids(&self) -> Vec<ObjectId> {
        let mut ids = self.ids_where(|_, _| true);
        ids.sort_unstable();
        ids
    }

    pub(crate) fn ids_where(&self, wanted: impl Fn(ObjectId, &Object) -> bool) -> Vec<ObjectId> {
        let found = self.iter().filter(|&(id, object)| wanted(id, object));
        found.map(|(id, _)| id).collect()
    }

    pub(crate) fn kind(&self, id: ObjectId) -> Option<Kind> {
        Some(self.get(id)?.kind)
    }

    pub(crate) fn is_file(&self, id: ObjectId) -> bool {
        self.kind(id) == Some(Kind::File)
    }

    pub(crate) fn inode(&self, id: ObjectId) -> Option<Inode> {
        self.get(id)?.inode
    }

    pub(crate) fn has_inode(&self, id: ObjectId, key: InodeKey) -> bool {
        self.inode(id).is_some_and(|inode| inode.key == key)
    }

    /// Empty for the root, and for an unknown object.
    pub(crate) fn links(&self, id: ObjectId) -> &[Link] {
        self.get(id).map_or(&[], |object| &object.links)
    }

    /// The directory that has the object's first name.
    pub(crate) fn parent(&self, id: ObjectId) -> Option<ObjectId> {
        Some(self.links(id).first()?.parent)
    }

    /// The object, and then each directory above it. It ends even if a change that went unseen has made a circle.
    pub(crate) fn upward(&self, id: ObjectId) -> impl Iterator<Item = ObjectId> {
        std::iter::successors(Some(id), |&id| self.parent(id)).take(self.len())
    }

    /// Takes away the object's names in directories that are gone.
    pub(crate) fn drop_dangling_links(&mut self, id: ObjectId) {
        let mut links = Links::from(self.links(id));
        links.retain(|link| self.get(link.parent).is_some());
        if let Some(object) = self.get_mut(id) {
            object.links = links;
        }
    }

    pub(crate) fn get_mut(&mut self, id: ObjectId) -> Option<&mut Object> {
        let object = self.objects.get_mut(&id)?;
        self.unsaved.insert(id);
        Some(object)
    }

    /// For a change that need not be stored, because whoever loads the catalog works it out again.
    pub(crate) fn get_mut_quietly(&mut self, id: ObjectId) -> Option<&mut Object> {
        self.objects.get_mut(&id)
    }

    pub(crate) fn insert(&mut self, id: ObjectId, object: Object) {
        self.unsaved.insert(id);
        self.objects.insert(id, object);
    }

    pub(crate) fn remove(&mut self, id: ObjectId) -> Option<Object> {
        self.unsaved.insert(id);
        self.objects.swap_remove(&id)
    }

    pub(crate) fn set_inode(&mut self, id: ObjectId, inode: Option<Inode>) {
        if let Some(object) = self.get_mut(id) {
            object.inode = inode;
        }
    }

    pub(crate) fn membership(&self, id: ObjectId) -> Membership {
        self.get(id)
            .map(|object| object.membership)
            .unwrap_or_default()
    }

    pub(crate) fn by_inode(&self) -> DenseMap<InodeKey, ObjectId> {
        let entry = |(id, object): (ObjectId, &Object)| Some((object.inode?.key, id));
        self.iter().filter_map(entry).collect()
    }

    /// Every object, each after all the directories that hold it.
    pub(crate) fn parents_first(&self) -> Vec<ObjectId> {
        let mut subdirectories = HashMap::<ObjectId, Vec<ObjectId>>::new();
        let mut others = Vec::new();
        for (id, object) in self.iter().filter(|&(id, _)| id != ROOT) {
            match (object.kind, object.links.first()) {
                (Kind::Directory, Some(link)) => {
                    subdirectories.entry(link.parent).or_default().push(id)
                }
                _ => others.push(id),
            }
        }
        let mut order = Vec::with_capacity(self.len());
        let mut unvisited = vec![ROOT];
        while let Some(id) = unvisited.pop() {
            order.push(id);
            unvisited.extend(subdirectories.remove(&id).unwrap_or_default());
        }
        // What is left cannot be reached from the root.
        order.extend(subdirectories.into_values().flatten());
        others.sort_unstable();
        order.append(&mut others);
        order
    }

    /// A name is taken twice, or lacks its directory, after a change that went unseen.
    pub(crate) fn contradicts_itself(&self) -> bool {
        let mut taken = HashSet::with_capacity(self.len());
        let mut links = self.objects.values().flat_map(|object| &object.links);
        links.any(|link| !taken.insert(link) || self.get(link.parent).is_none())
    }

    /// Whether the object is known, and has lost its last name.
    pub(crate) fn is_nameless(&self, id: ObjectId) -> bool {
        id != ROOT && self.get(id).is_some_and(|object| object.links.is_empty())
    }

    pub(crate) fn is_unsaved(&self, id: ObjectId) -> bool {
        self.unsaved.contains(&id)
    }

    pub(crate) fn unsaved(&mut self) -> &mut HashSet<ObjectId> {
        &mut self.unsaved
    }

    /// The rows to store. They count as saved from now on.
    pub(crate) fn take_unsaved(&mut self) -> Rows {
        let mut rows = Rows::default();
        let mut ids: Vec<_> = std::mem::take(&mut self.unsaved).into_iter().collect();
        ids.sort_unstable();
        for id in ids {
            rows.bytes
                .extend(self.get(id).map(encode).unwrap_or_default());
            rows.ends.push((id, rows.bytes.len()));
        }
        rows
    }

    /// Takes on another's objects. Those that differ count as unsaved.
    pub(crate) fn replace(&mut self, new: Self) {
        let differs = |id, _: &Object| self.get(id) != new.get(id);
        let differing = [self.ids_where(differs), new.ids_where(differs)].concat();
        self.unsaved.extend(differing);
        self.objects = new.objects;
    }

    /// One of the object's paths, from the root. As much of it as is known.
    pub(crate) fn path(&self, id: ObjectId) -> PathBuf {
        let links = self.upward(id).filter_map(|id| self.links(id).first());
        let names: Vec<_> = links.map(|link| link.name.as_os_str()).collect();
        names.into_iter().rev().collect()
    }

    pub(crate) fn path_of(&self, link: &Link) -> PathBuf {
        self.path(link.parent).join(link.name.as_os_str())
    }

    pub(crate) fn name(&self, id: ObjectId) -> ObjectName {
        ObjectName::File(self.path(id))
    }

    pub(crate) fn names(&self, id: ObjectId) -> impl Iterator<Item = ObjectName> {
        let paths = self.links(id).iter().map(|link| self.path_of(link));
        let root = (id == ROOT).then(PathBuf::new);
        paths.chain(root).map(ObjectName::File)
    }

    /// Whether a change makes sense here. One that does not must not be applied or recorded.
    pub(crate) fn admits(&self, id: ObjectId, change: &FileChange<'_>) -> bool {
        let FileChange::Name(change) = change else {
            return self.get(id).is_some();
        };
        let has = |id, link| self.links(id).contains(link);
        let mut parents = change.places().map(|place| self.get(place.link.parent));
        parents.all(|parent| parent.is_some_and(Object::is_directory))
            && match change {
                NameChange::Create { .. } => self.get(id).is_none(),
                NameChange::Link(_) => self.get(id).is_some_and(|o| !o.is_directory()),
                NameChange::Unlink(place) => has(id, &place.link),
                NameChange::Rename { from, to, .. } | NameChange::Exchange { from, to, .. } => {
                    has(id, &from.link) && change.other().is_none_or(|other| has(other, &to.link))
                }
            }
    }

    /// Gives a new version to what an entry changes, where the entry's group carries that.
    pub(crate) fn advance_versions(
        &mut self,
        sequence: Sequence,
        id: ObjectId,
        change: &FileChange<'_>,
        carries: impl Fn(Membership) -> bool,
    ) {
        let mut advance = |id, mtime: Option<Time>| {
            if carries(self.membership(id))
                && let Some(object) = self.get_mut(id)
            {
                object.version = sequence;
                object.mtime = mtime.unwrap_or(object.mtime);
            }
        };
        match change {
            FileChange::Content(change) => advance(id, change.mtime()),
            FileChange::Name(change) => {
                for place in change.places() {
                    advance(place.link.parent, Some(place.parent_mtime));
                }
                if let NameChange::Create { description, .. } = change {
                    advance(id, Some(description.mtime));
                }
            }
        }
    }

    /// An object that loses its last name stays until it is removed.
    pub(crate) fn rename(&mut self, id: ObjectId, change: &NameChange) {
        match change {
            NameChange::Create { place, .. } | NameChange::Link(place) => {
                self.relink(id, None, Some(&place.link))
            }
            NameChange::Unlink(place) => self.relink(id, Some(&place.link), None),
            NameChange::Rename { from, to, replaced } => {
                self.relink(id, Some(&from.link), Some(&to.link));
                if let Some(replaced) = *replaced {
                    self.relink(replaced, Some(&to.link), None);
                }
            }
            NameChange::Exchange { from, to, other } => {
                self.relink(id, Some(&from.link), Some(&to.link));
                self.relink(*other, Some(&to.link), Some(&from.link));
            }
        }
    }

    /// On a backup: takes note of a change, and removes the object that it leaves with no name.
    pub(crate) fn replay(
        &mut self,
        sequence: Sequence,
        id: ObjectId,
        change: &FileChange<'_>,
    ) -> Option<(ObjectId, Object)> {
        if let FileChange::Name(NameChange::Create { description, .. }) = change {
            let Description { kind, mtime, .. } = *description;
            let carried = Membership {
                is_carried: true,
                ..Membership::default()
            };
            self.insert(id, Object::awaited(kind, sequence, mtime, carried));
        }
        self.advance_versions(sequence, id, change, |membership| membership.is_carried);
        let FileChange::Name(change) = change else {
            return None;
        };
        self.rename(id, change);
        let gone = Some(change.other().unwrap_or(id)).filter(|&id| self.is_nameless(id))?;
        Some((gone, self.remove(gone)?))
    }

    fn relink(&mut self, id: ObjectId, old: Option<&Link>, new: Option<&Link>) {
        if let Some(object) = self.get_mut(id) {
            object
                .links
                .retain(|link| ![old, new].contains(&Some(link)));
            object.links.extend(new.cloned());
        }
    }
}

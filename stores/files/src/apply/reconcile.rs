//! Gives every object on the disk the names that the catalog has for it, and removes all else.
//!
//! Objects are known by their inodes, and none that is wanted ever leaves the tree. So this can be
//! cut short anywhere and begun again. There are two passes. The first walks the disk, and moves each object
//! that is under a wrong name into the stage. The second goes through the catalog, parents first, and gives
//! each object the names that it lacks.
//!
//! No inode can cross the edge of a btrfs subvolume or an XFS project. One that cannot reach the stage
//! waits under a passing name where it is, and one that cannot reach its place is copied there.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use rustix::fs::RenameFlags;
use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::Error;

use super::conflicts::{IfExists, duplicate};
use super::stage::Stage;
use super::tree::ReplicaTree;
use crate::catalog::{DenseMap, Inode};
use crate::change::{Description, Kind, Link, Name, ROOT};
use crate::disk::walk::{Found, walk};
use crate::disk::{Handle, InodeKey, NewNode, Stat};
use crate::error::{Context, is_drift};

const MISSING: &str = "it is missing on this backup";
const FOREIGN_DIRECTORY: &str = "its directory was made by another group";

/// The kind of directory that a name was found in.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Within {
    Object(ObjectId),
    Stage,
    Unwanted,
    /// Another group's, in which only our own objects are touched.
    Foreign,
}

struct Reconciler<'a> {
    tree: &'a mut ReplicaTree,
    stage: &'a mut Stage,
    by_inode: DenseMap<InodeKey, ObjectId>,
    /// Names that are right, each by its place among its object's links.
    placed: HashSet<(ObjectId, usize)>,
    /// Directories that have not got their old inode back, so that no name in them is right.
    vacated: HashSet<ObjectId>,
    /// Where each object is that has been taken from its place.
    staged: HashMap<ObjectId, (Arc<Handle>, Name)>,
    /// When the tree was last inspected. Whatever unknown file has been written since is not saved yet.
    looked_at: Timestamp,
    leftovers: Leftovers,
    spared: HashSet<InodeKey>,
}

/// What is to go once the reconciliation is recorded, besides the stage.
#[derive(Default)]
pub(super) struct Leftovers {
    /// Each comes after the directory that holds it.
    names: Vec<(Arc<Handle>, Name)>,
    /// Some objects have been copied, and their old inodes are among these or in the stage.
    pub(super) has_originals: bool,
}

impl Leftovers {
    pub(super) fn remove(self, tree: &ReplicaTree) -> Result<(), crate::Error> {
        for (directory, name) in self.names.iter().rev() {
            match (tree.shared).keeping_mtime(directory, || directory.remove_tree(name)) {
                // It has gone on to its place.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed.context("remove what is left over in", &tree.root_path)?,
            }
        }
        Ok(())
    }
}

/// An object that is not on the disk is made from its description. With none it is held.
/// Every object that is touched counts as unsaved.
pub(super) fn reconcile<'d>(
    tree: &mut ReplicaTree,
    stage: &mut Stage,
    spared: &[InodeKey],
    looked_at: Timestamp,
    describe: impl Fn(ObjectId) -> Option<&'d Description>,
) -> Result<Leftovers, Error> {
    tree.handles.forget_all();
    tree.catalog.unsaved().insert(ROOT);
    tree.publish();
    let root = Arc::clone(tree.handles.root());
    tree.note_implied_mtime(ROOT, &root.stat().context("read", &tree.root_path)?);
    let mut reconciler = Reconciler {
        by_inode: tree.catalog.by_inode(),
        placed: HashSet::new(),
        vacated: HashSet::new(),
        staged: HashMap::new(),
        spared: spared.iter().copied().collect(),
        leftovers: Leftovers::default(),
        looked_at,
        tree,
        stage,
    };
    if reconciler.stage.exists() {
        let opened = reconciler.stage.open();
        let stage = opened.context("open the stage in", &reconciler.tree.root_path)?;
        walk(&stage, Within::Stage, |found| reconciler.sort_out(found))?;
    }
    walk(&root, Within::Object(ROOT), |found| {
        reconciler.sort_out(found)
    })?;

    for id in reconciler.tree.catalog.parents_first() {
        match reconciler.attach(id, describe(id)) {
            // Writes beneath the primary's mount can make its listing contradict itself.
            Err(error) if reconciler.tree.space.is_objects_fault(&error) => {
                reconciler.give_up(id, &error)
            }
            other => other.with_path("put in place", || reconciler.tree.path(id))?,
        }
    }
    Ok(reconciler.leftovers)
}

impl ReplicaTree {
    /// So that the reconciliation leaves it as it was.
    fn note_implied_mtime(&mut self, id: ObjectId, stat: &Stat) {
        if !self.carries(id)
            && let Some(object) = self.catalog.get_mut_quietly(id)
        {
            object.mtime = stat.mtime;
        }
    }
}

impl Reconciler<'_> {
    fn is_others(&self, key: InodeKey) -> bool {
        self.spared.contains(&key) || self.tree.is_foreign(key)
    }

    /// An unwanted directory stays for the sake of anything in it that is not this group's.
    fn holds_others(&self, found: &Found<'_, Within>) -> io::Result<bool> {
        let mut holds = false;
        if found.stat.kind == Kind::Directory {
            let look = |inner: &Found<'_, ()>| {
                holds |=
                    self.is_others(inner.stat.key) && !self.by_inode.contains_key(&inner.stat.key);
                Ok((!holds).then_some(()))
            };
            walk(&Arc::new(found.directory.child(found.name)?), (), look)
                .map_err(io::Error::other)?;
        }
        Ok(holds)
    }

    /// Leaves a name that is right. Otherwise it stages the object, or deletes an unwanted one.
    fn sort_out(&mut self, found: &Found<'_, Within>) -> io::Result<Option<Within>> {
        if found.within == Within::Object(ROOT) && self.tree.shared.is_stage(found.name) {
            return Ok(None);
        }
        let key = found.stat.key;
        let is_in_tree = matches!(found.within, Within::Object(_) | Within::Foreign);
        let id = self.by_inode.get(&key).copied();
        match id {
            Some(id) => self.tree.note_implied_mtime(id, &found.stat),
            None if found.within == Within::Foreign || (is_in_tree && self.is_others(key)) => {
                return Ok(self.tree.shared.is_shared().then_some(Within::Foreign));
            }
            None if is_in_tree && self.holds_others(found)? => return Ok(Some(Within::Foreign)),
            None => {}
        }
        let is_shared = found.stat.kind == Kind::Directory && self.tree.is_other_groups(key);
        let catalog = &mut self.tree.catalog;
        let wanted = id.and_then(|id| Some((id, catalog.get(id)?)));
        let wanted = wanted.filter(|(_, object)| object.kind == found.stat.kind);
        let is_here =
            |link: &Link| found.within == Within::Object(link.parent) && link.name == *found.name;
        if let Some((id, object)) = wanted
            && let Some(index) = object.links.iter().position(is_here)
        {
            if object.inode != Some(Inode::from(&found.stat)) {
                catalog.unsaved().insert(id);
            }
            self.placed.insert((id, index));
            return Ok(Some(Within::Object(id)));
        }

        let id = wanted.map(|(id, _)| id);
        if is_shared
            && is_in_tree
            && let Some(id) = id
        {
            // Another group has it here. This one makes its own.
            self.tree.set_inode(id, None);
            return Ok(Some(Within::Foreign));
        }
        if let Within::Object(parent) = found.within {
            catalog.unsaved().insert(parent);
        }
        catalog.unsaved().extend(id);
        if id.is_none() && found.stat.kind != Kind::Directory {
            return self.remove(found).map(|()| None);
        }
        let shared = Arc::clone(&self.tree.shared);
        let place = match found.within {
            Within::Stage => (Arc::clone(found.directory), found.name.clone()),
            Within::Foreign => shared.keeping_mtime(found.directory, || self.take_away(found))?,
            _ => self.take_away(found)?,
        };
        self.staged.extend(id.map(|id| (id, place)));
        Ok(Some(id.map_or(Within::Unwanted, Within::Object)))
    }

    /// For an unwanted object that is not a directory.
    fn remove(&self, found: &Found<'_, Within>) -> io::Result<()> {
        let Stat { key, mtime, .. } = found.stat;
        let nanos = mtime.seconds.saturating_mul(1_000_000_000);
        let written_at = Timestamp(nanos.saturating_add(mtime.nanos.into()));
        // An old copy may bear any modification time, but none that is later than its last change.
        let is_new = key.birth() >= self.looked_at
            || (self.looked_at..=found.stat.ctime).contains(&written_at);
        // One that the inspection has saved may still be open.
        let is_stray = is_new || self.tree.saved.contains_key(&key);
        let parent = match found.within {
            Within::Object(parent) if is_stray => parent,
            Within::Unwanted if is_new => ROOT,
            _ => return found.directory.unlink(found.name, found.stat.kind),
        };
        (self.tree).save_and_remove(found.directory, &[Link::new(parent, found.name)])
    }

    /// Frees the object's name, and returns where it is now.
    fn take_away(&mut self, found: &Found<'_, Within>) -> io::Result<(Arc<Handle>, Name)> {
        match self.stage.take(found) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
            name => return Ok((self.stage.open()?, name?)),
        }
        let name = Name::passing();
        (found.directory).rename(found.name, (found.directory, &name), RenameFlags::NOREPLACE)?;
        let place = (Arc::clone(found.directory), name);
        self.leftovers.names.push(place.clone());
        Ok(place)
    }

    /// The object's directories must be in place.
    fn attach(&mut self, id: ObjectId, description: Option<&Description>) -> io::Result<()> {
        let Some(object) = self.tree.catalog.get(id) else {
            return Ok(());
        };
        let kind = object.kind;
        let mut placed = None;
        let mut missing = Vec::new();
        for (index, link) in object.links.iter().enumerate() {
            if self.placed.contains(&(id, index)) && !self.vacated.contains(&link.parent) {
                placed = Some(link);
            } else {
                missing.push(link.clone());
            }
        }
        if missing.is_empty() && description.is_none() {
            return Ok(());
        }
        let mut named = placed.cloned();
        let parents = missing.iter().map(|link| link.parent);
        self.tree.catalog.unsaved().extend(parents.chain([id]));

        // An object that is made here gets its attributes as it is made.
        let is_on_disk = id == ROOT || named.is_some() || self.staged.contains_key(&id);
        let attributes = description.filter(|_| is_on_disk && self.tree.carries(id));
        if named.is_none()
            && let Some(link) = missing.pop()
        {
            self.place(id, kind, &link, description)?;
            named = Some(link);
        }
        if missing.is_empty() && attributes.is_none() {
            return Ok(());
        }
        let handle = match named {
            Some(link) => Arc::new(self.tree.handle(link.parent)?.child(&link.name)?),
            None => Arc::clone(self.tree.handles.root()),
        };
        for link in missing {
            self.tree.add_link(&link, &handle)?;
        }
        attributes.map_or(Ok(()), |wanted| self.tree.set_description(&handle, wanted))
    }

    /// Gives an object its first name.
    fn place(
        &mut self,
        id: ObjectId,
        kind: Kind,
        link: &Link,
        description: Option<&Description>,
    ) -> io::Result<()> {
        if kind == Kind::Directory
            && let Some(theirs) = self.other_groups_directory(link)
        {
            return self.join(id, &theirs, description);
        }
        if let Some((from, name)) = self.staged.get(&id) {
            let moved = self.tree.with_free_name(link, |directory| {
                from.rename(name, (directory, &link.name), RenameFlags::NOREPLACE)
            });
            return match moved {
                Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                    self.copy_across(id, &Arc::new(from.child(name)?), link)
                }
                other => other,
            };
        }
        let if_exists = if self.tree.carries(id) {
            IfExists::TakeAny
        } else {
            IfExists::KeepAny
        };
        let inode = match description {
            Some(description) => self.tree.create(id, link, description, if_exists)?,
            // What it holds needs a place until its copy.
            None if kind == Kind::Directory => {
                let handle = self.tree.with_free_name(link, |directory| {
                    directory.create(&link.name, NewNode::plain(kind, 0o700))
                })?;
                self.tree.hold(id, MISSING.into());
                Inode::from(&handle.stat()?)
            }
            None => return Err(io::ErrorKind::NotFound.into()),
        };
        self.tree.set_inode(id, Some(inode));
        Ok(())
    }

    /// What a directory holds follows it, one object at a time.
    fn copy_across(&mut self, id: ObjectId, old: &Arc<Handle>, link: &Link) -> io::Result<()> {
        let stat = old.stat()?;
        let inode = if stat.kind == Kind::Directory {
            let description = old.describe(&stat)?;
            let inode = (self.tree).create(id, link, &description, IfExists::TakeForeign)?;
            walk(old, Within::Foreign, |found| self.sort_out(found)).map_err(io::Error::other)?;
            self.vacated.insert(id);
            inode
        } else {
            let copy = |directory: &Handle| duplicate(old, directory, &link.name);
            self.tree.handles.forget(id);
            Inode::from(&self.tree.with_free_name(link, copy)?.stat()?)
        };
        self.tree.set_inode(id, Some(inode));
        self.leftovers.has_originals = true;
        Ok(())
    }

    fn other_groups_directory(&self, link: &Link) -> Option<Handle> {
        let found = self.tree.handle(link.parent).ok()?.child(&link.name).ok()?;
        let Stat { kind, key, .. } = found.stat().ok()?;
        let is_free = self.tree.is_other_groups(key) && !self.tree.is_own(key);
        (kind == Kind::Directory && is_free).then_some(found)
    }

    /// Takes the directory that another group has put under the name, in place of our own.
    fn join(
        &mut self,
        id: ObjectId,
        theirs: &Handle,
        description: Option<&Description>,
    ) -> io::Result<()> {
        if let Some((directory, name)) = self.staged.remove(&id) {
            let own = Arc::new(directory.child(&name)?);
            walk(&own, Within::Foreign, |found| self.sort_out(found)).map_err(io::Error::other)?;
        }
        let stat = theirs.stat()?;
        self.vacated.insert(id);
        self.tree.handles.forget(id);
        self.tree.set_inode(id, Some(Inode::from(&stat)));
        self.tree.note_implied_mtime(id, &stat);
        match description {
            _ if !self.tree.carries(id) => {}
            Some(description) => self.tree.set_description(theirs, description)?,
            None => self.tree.hold(id, FOREIGN_DIRECTORY.into()),
        }
        Ok(())
    }

    /// Leaves the object to a copy. Any of it that is in place stays known as ours.
    fn give_up(&mut self, id: ObjectId, error: &io::Error) {
        if self.tree.is_on_disk(id) || !self.tree.states.diverts(id) {
            let reason = if is_drift(error) {
                MISSING.into()
            } else {
                format!("it cannot be put in place ({error})")
            };
            self.tree.hold(id, reason);
        }
        if id == ROOT {
            return;
        }
        let is_right = |link: &Link| {
            let directory = self.tree.handle(link.parent);
            let stat = directory.and_then(|directory| directory.stat_child(&link.name));
            stat.is_ok_and(|stat| self.tree.catalog.has_inode(id, stat.key))
        };
        let right = self.tree.catalog.links(id).iter().position(is_right);
        if let Some(object) = self.tree.catalog.get_mut(id) {
            match right {
                Some(index) => object.links.swap(0, index),
                None => {
                    object.inode = None;
                    self.vacated.insert(id);
                    self.tree.handles.forget(id);
                }
            }
        }
    }
}

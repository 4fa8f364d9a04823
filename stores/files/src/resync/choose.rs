//! Decides what a copy of the whole tree has to fetch, and what it can go on from.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use rustix::fs::RenameFlags;
use twinlog_journal::ObjectId;
use twinlog_replicator::ObjectState;

use crate::apply::patch::Patch;
use crate::apply::stage::{StagedCopy, draft_name, drafted_id, sealed_name, sealed_plan_name};
use crate::apply::tree::ReplicaTree;
use crate::catalog::{Catalog, DenseMap, Inode, Object};
use crate::change::{Kind, Name, ROOT};
use crate::disk::{Handle, InodeKey, Stat};

/// The old files that a patch could still take over, each with its old id.
pub(super) struct FreeFiles(DenseMap<InodeKey, ObjectId>);

impl FreeFiles {
    /// Those that the new catalog keeps, and those that have only left the group, are not among them.
    fn new(tree: &ReplicaTree, staged: &StagedCopy) -> Self {
        let left: HashSet<_> = staged.left.iter().collect();
        let free = tree.catalog.iter().filter_map(|(id, object)| {
            let key = object.inode?.key;
            let stays = left.contains(&id) || staged.catalog.has_inode(id, key);
            (object.kind == Kind::File && !stays).then_some((key, id))
        });
        Self(free.collect())
    }

    pub(super) fn has(&self, tree: &ReplicaTree, file: &Stat) -> bool {
        (self.0.get(&file.key)).is_some_and(|&old| tree.is_in_place(old, file))
    }

    /// Has the object take over the inode that its patch is for.
    pub(super) fn take(
        &mut self,
        tree: &ReplicaTree,
        staged: &mut StagedCopy,
        id: ObjectId,
        patch: Patch,
    ) {
        if let Some(old) = self.0.swap_remove(&patch.base.key) {
            staged.catalog.set_inode(id, tree.catalog.inode(old));
            staged.patches.insert(id, (patch, old));
        }
    }

    /// The inode with which an object that is not copied stays as it was, unless a patch has taken that.
    pub(super) fn keep(&mut self, old: &Object) -> Option<Inode> {
        let is_free =
            |inode: &Inode| old.kind != Kind::File || self.0.swap_remove(&inode.key).is_some();
        old.inode.filter(is_free)
    }
}

pub(super) struct Choice {
    /// The objects that must be sent.
    pub(super) wanted: Vec<ObjectId>,
    /// Those among them of which the stage has a draft from an earlier attempt.
    pub(super) leftovers: HashSet<ObjectId>,
    pub(super) free: FreeFiles,
}

/// Gives each object the inode that already serves for it, in the tree or in the stage. All else in the stage goes.
pub(super) fn choose(
    tree: &ReplicaTree,
    stage: &Handle,
    staged: &mut StagedCopy,
) -> io::Result<Choice> {
    let mut wanted = keep_current(tree, &mut staged.catalog);
    take_over_directories(&tree.catalog, &mut staged.catalog);
    let mut free = FreeFiles::new(tree, staged);
    let mut unused: HashSet<_> = stage.names()?.into_iter().collect();
    wanted.retain(|&id| {
        tree.states.diverts(id)
            || take_sealed(tree, stage, staged, &mut free, &mut unused, id).is_none()
    });
    let leftovers = keep_leftovers(stage, unused, &wanted)?;
    Ok(Choice {
        wanted,
        leftovers,
        free,
    })
}

/// Returns the objects whose old copies will not do.
fn keep_current(tree: &ReplicaTree, new: &mut Catalog) -> Vec<ObjectId> {
    let mut wanted = Vec::new();
    for id in new.ids() {
        let Some(object) = new.get_mut_quietly(id) else {
            continue;
        };
        let old = tree.catalog.get(id).filter(|old| old.kind == object.kind);
        let is_same = |old: &Object| {
            old.version == object.version
                && old.membership.is_carried
                && id != ROOT
                && !tree.states.diverts(id)
        };
        let is_current = old.is_some_and(|old| {
            let is_served = old.inode.is_some() && (!object.membership.is_carried || is_same(old));
            is_served || stays_out(tree, id, old, object)
        });
        if is_current || object.is_directory() {
            object.inode = old.and_then(|old| old.inode);
        }
        if !is_current {
            wanted.push(id);
        }
    }
    wanted
}

/// `None` unless an earlier attempt has finished this version of the file, and that is still of use.
fn take_sealed(
    tree: &ReplicaTree,
    stage: &Handle,
    staged: &mut StagedCopy,
    free: &mut FreeFiles,
    unused: &mut HashSet<Name>,
    id: ObjectId,
) -> Option<()> {
    let version = staged
        .catalog
        .get(id)
        .filter(|_| !unused.is_empty())?
        .version;
    if let Some(whole) = unused.get(&sealed_name(id, version)).cloned() {
        let inode = Inode::from(&stage.stat_child(&whole).ok()?);
        staged.catalog.set_inode(id, Some(inode));
        unused.remove(&whole);
        return Some(());
    }
    let plan = unused.get(&sealed_plan_name(id, version))?.clone();
    let patch = Patch::load(stage, &plan).ok()?;
    let base = tree.stat(*free.0.get(&patch.base.key)?).ok()?;
    let has_blocks = stage.stat_child(&draft_name(id)).ok()?.size == patch.size;
    (has_blocks && patch.fits(&base) && free.has(tree, &base)).then(|| {
        unused.remove(&plan);
        unused.remove(&draft_name(id));
        free.take(tree, staged, id, patch);
    })
}

/// Keeps one draft of each wanted file, and removes the rest. Nothing is assumed of what a draft holds, since its
/// blocks are compared with the primary's.
fn keep_leftovers(
    stage: &Handle,
    unused: HashSet<Name>,
    wanted: &[ObjectId],
) -> io::Result<HashSet<ObjectId>> {
    let mut leftovers = HashSet::new();
    if unused.is_empty() {
        return Ok(leftovers);
    }
    for name in unused {
        let stat = stage.stat_child(&name)?;
        let is_plain = stat.kind == Kind::File && stat.links == 1;
        match drafted_id(&name).filter(|id| is_plain && wanted.binary_search(id).is_ok()) {
            Some(id) => {
                stage.rename(&name, (stage, &draft_name(id)), RenameFlags::empty())?;
                leftovers.insert(id);
            }
            None => stage.remove_tree(&name)?,
        }
    }
    // No power cut may bring back the seal of a draft that is about to change.
    stage.reader()?.sync_all()?;
    Ok(leftovers)
}

/// The old copy that is most like a file of that size. A crash can have its id given out again, and a rename
/// gives its path to another, so neither says so alone.
pub(super) fn base(
    tree: &ReplicaTree,
    new: &Catalog,
    id: ObjectId,
    size: u64,
) -> Option<Arc<Handle>> {
    let mtime = new.get(id).filter(|new| new.kind == Kind::File)?.mtime;
    let with_id = tree.catalog.is_file(id).then(|| tree.handle(id).ok());
    let likely = tree
        .file_at(&new.path(id))
        .into_iter()
        .chain(with_id.flatten());
    likely.min_by_key(|file| match file.stat() {
        Ok(stat) => (stat.size.abs_diff(size), stat.mtime != mtime),
        Err(_) => (u64::MAX, true),
    })
}

/// A crash of the primary can have an id given out again, and the operator has not spilled its new bearer.
fn stays_out(tree: &ReplicaTree, id: ObjectId, old: &Object, new: &Object) -> bool {
    let has_a_name_left = || id == ROOT || old.links.iter().any(|link| new.links.contains(link));
    match tree.states.state(id) {
        Some((ObjectState::Spilling, _)) => has_a_name_left(),
        _ => tree.states.stays_out(id),
    }
}

/// A directory that has only another id keeps its inode, and so whatever else is in it.
fn take_over_directories(old: &Catalog, new: &mut Catalog) {
    let spare = old.ids_where(|id, object| object.is_directory() && new.get(id).is_none());
    let by_path = |id| (old.path(id), old.inode(id));
    let mut spare: HashMap<_, _> = spare.into_iter().map(by_path).collect();
    if spare.is_empty() {
        return;
    }
    for id in new.ids_where(|_, object| object.is_directory() && object.inode.is_none()) {
        let inode = spare.remove(&new.path(id)).flatten();
        new.set_inode(id, inode);
    }
}

//! Decides what a copy of the whole tree would destroy, and saves that before the copy is adopted.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Batch, Cause, DeleteGuard, Error, StoreKind};

use crate::apply::patch::NewContent;
use crate::apply::salvage::{Loss, Whole};
use crate::apply::stage::{StagedCopy, draft_name, sealed_name};
use crate::apply::tree::ReplicaTree;
use crate::catalog::{OWN_VERSION, Object};
use crate::change::{Kind, Link, ROOT};
use crate::disk::{Handle, InodeKey};
use crate::error::Context;

/// The old tree beside the copy that is to replace it.
struct Replacement<'a> {
    tree: &'a ReplicaTree,
    staged: &'a StagedCopy,
    stage: &'a Handle,
    /// Of each old object, the new one under the same path.
    same_name: HashMap<ObjectId, ObjectId>,
    /// Of each old file that is changed in place, the new one that it becomes.
    patched: HashMap<ObjectId, ObjectId>,
    /// The inodes that stay as they are.
    kept: HashSet<InodeKey>,
}

/// `rejoin` names the folder of a node that rejoins. Nothing is saved unless all of it fits, or the
/// operator has forced the copy.
pub(super) fn save(
    tree: &ReplicaTree,
    stage: &Handle,
    staged: &StagedCopy,
    rejoin: Option<&str>,
) -> Result<(), Error> {
    let replacement = Replacement::new(tree, staged, stage);
    let cause = rejoin.map_or(Cause::Replaced, |folder| Cause::Rejoin(folder.into()));
    let mut batch = tree.salvage.begin(cause);
    let loss = |id, batch: &Batch| {
        tree.cancel.check()?;
        let loss = match rejoin {
            Some(_) => replacement.own_change(id),
            None => replacement.loss(id, batch),
        };
        Ok::<_, Error>(loss.with_path("save", || tree.path(id))?)
    };
    // Two passes, since there may be more of them than the daemon has descriptors.
    let mut lost = Vec::new();
    let mut bytes = 0;
    for id in replacement.candidates(rejoin.is_some()) {
        if let Some(loss) = loss(id, &batch)? {
            bytes += loss.bytes();
            lost.push(id);
        }
    }
    if !lost.is_empty() && staged.guard == DeleteGuard::On {
        batch.require_room(bytes)?;
    }
    let save = |loss: Option<Loss>, batch: &mut Batch| match loss.map(|loss| loss.save(batch)) {
        Some(Err(Error::Guarded(_))) if staged.guard == DeleteGuard::Off => Ok(()),
        saved => saved.unwrap_or(Ok(())),
    };
    for id in lost {
        save(loss(id, &batch)?, &mut batch)?;
    }
    for id in replacement.newcomers() {
        save(replacement.replaced_detached(id, &batch), &mut batch)?;
    }
    batch.commit().map(drop)
}

impl<'a> Replacement<'a> {
    fn new(tree: &'a ReplicaTree, staged: &'a StagedCopy, stage: &'a Handle) -> Self {
        let new = &staged.catalog;
        let by_name: HashMap<&Link, ObjectId> = (new.iter())
            .flat_map(|(id, object)| object.links.iter().map(move |link| (link, id)))
            .collect();
        let mut same_name = HashMap::from([(ROOT, ROOT)]);
        for id in tree.catalog.parents_first() {
            let find_same_name = || {
                let object = tree.catalog.get(id)?;
                let link = object.links.first()?;
                let parent = *same_name.get(&link.parent)?;
                let other = *by_name.get(&Link::new(parent, &link.name))?;
                (new.get(other)?.kind == object.kind).then_some((id, other))
            };
            same_name.extend(find_same_name());
        }
        let unpatched = new
            .iter()
            .filter(|(id, _)| !staged.patches.contains_key(id));
        let inodes = unpatched.filter_map(|(_, object)| object.inode);
        Self {
            patched: staged
                .patches
                .iter()
                .map(|(&new, &(_, old))| (old, new))
                .collect(),
            kept: inodes.map(|inode| inode.key).collect(),
            tree,
            staged,
            stage,
            same_name,
        }
    }

    /// The objects that may hold something which exists nowhere else, parents first.
    fn candidates(&self, is_rejoining: bool) -> Vec<ObjectId> {
        let Self { tree, staged, .. } = self;
        let new = &staged.catalog;
        let left: HashSet<_> = staged.left.iter().collect();
        // Where the delete guard would have held, the primary's word is not taken for what is obsolete.
        let after = (new.len() + left.len()) as u64;
        let before = tree.catalog.len() as u64;
        let is_mostly_gone = (DeleteGuard::On.check(StoreKind::Files, before, after)).is_err();
        let is_candidate = |id: ObjectId, object: &Object| {
            let (true, Some(inode)) = (object.membership.is_carried, object.inode) else {
                return false;
            };
            if is_rejoining {
                let is_superseded = new.get(id).is_none_or(|new| new.version != object.version);
                return object.version == OWN_VERSION || (is_mostly_gone && is_superseded);
            }
            (staged.unexplained.covers(id, object.version) || tree.suspects.contains(&id))
                && matches!(object.kind, Kind::File | Kind::Symlink)
                && !self.kept.contains(&inode.key)
                && !left.contains(&id)
        };
        let mut ids = tree.catalog.parents_first();
        ids.retain(|&id| id != ROOT && tree.catalog.get(id).is_some_and(|it| is_candidate(id, it)));
        ids
    }

    /// `None` if it is not on the disk, so that there is nothing to lose.
    fn full(&self, id: ObjectId) -> io::Result<Option<Loss>> {
        let tree = self.tree;
        match tree
            .handle(id)
            .and_then(|handle| Loss::full(handle, tree.catalog.path(id)))
        {
            Err(error) if crate::error::is_drift(&error) => Ok(None),
            loss => Ok(Some(loss?).filter(|loss| !tree.is_saved(&loss.stat))),
        }
    }

    fn draft(&self, id: ObjectId) -> Option<NewContent<'_>> {
        let version = self.staged.catalog.get(id)?.version;
        let draft = self.stage.child(&draft_name(id));
        let draft = draft.or_else(|_| self.stage.child(&sealed_name(id, version)));
        let patch = match self.staged.patches.get(&id) {
            Some((patch, old)) => Some((patch, self.tree.handle(*old).ok()?)),
            None if self.staged.failed.contains_key(&id) => return None,
            None => None,
        };
        let staged = Arc::new(draft.ok()?);
        Some(NewContent { staged, patch })
    }

    fn has_target_of(&self, new: ObjectId, old: &Handle) -> bool {
        let description = self.staged.descriptions.get(&new);
        description.is_some_and(|new| old.target().is_ok_and(|target| *new.target == target))
    }

    /// Of a node that rejoins, everything is saved in full unless the primary has the same under that name.
    fn own_change(&self, id: ObjectId) -> io::Result<Option<Loss>> {
        let is_shared = |loss: &Loss| {
            (self.same_name.get(&id)).is_some_and(|&new| match loss.stat.kind {
                Kind::Symlink => self.has_target_of(new, &loss.handle),
                Kind::File => self.draft(new).is_some_and(|draft| loss.is_same_as(&draft)),
                _ => true,
            })
        };
        Ok(self.full(id)?.filter(|loss| !is_shared(loss)))
    }

    fn loss(&self, id: ObjectId, batch: &Batch) -> io::Result<Option<Loss>> {
        let Some(loss) = self.full(id)? else {
            return Ok(None);
        };
        let successor = self.patched.get(&id).or(self.same_name.get(&id)).copied();
        // If nothing has its name now, it has been moved, or else a crash has had its id given out again.
        let likely = successor.unwrap_or(id);
        if loss.stat.kind == Kind::Symlink {
            return Ok(Some(loss).filter(|loss| !self.has_target_of(likely, &loss.handle)));
        }
        Ok(match self.draft(likely) {
            Some(draft) if successor.is_some() => loss.against(&draft, batch, Whole::Small),
            Some(draft) if loss.stat.size > 0 && loss.is_same_as(&draft) => None,
            _ => Some(loss),
        })
    }

    /// The new files that may take the names of copies from an earlier time of journaling.
    fn newcomers(&self) -> Vec<ObjectId> {
        let Self { tree, staged, .. } = self;
        let has_detached = tree.shared.has_detached();
        let is_new = |id| has_detached && staged.catalog.is_file(id) && !tree.is_on_disk(id);
        staged.catalog.ids_where(|id, _| is_new(id))
    }

    fn replaced_detached(&self, newcomer: ObjectId, batch: &Batch) -> Option<Loss> {
        let path = self.staged.catalog.path(newcomer);
        let loss = Loss::full(self.tree.file_at(&path)?, path).ok()?;
        if !self.tree.shared.is_detached(loss.stat.key) {
            return None;
        }
        loss.against(&self.draft(newcomer)?, batch, Whole::Small)
    }
}

//! Decides what a copy of the whole tree would destroy, and saves that before the copy is adopted.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Cause, DeleteGuard, Error, StoreKind};

use crate::apply::salvage::Loss;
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
    /// The inodes that stay.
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
    let limit_bytes = batch.limit_bytes();
    let loss = |id| {
        tree.cancel.check()?;
        let loss = match rejoin {
            Some(_) => replacement.own_change(id),
            None => replacement.loss(id, limit_bytes),
        };
        Ok::<_, Error>(loss.with_path("save", || tree.path(id))?)
    };
    // Two passes, since there may be more of them than the daemon has descriptors.
    let mut lost = Vec::new();
    let mut bytes = 0;
    for id in replacement.candidates(rejoin.is_some()) {
        if let Some(loss) = loss(id)? {
            bytes += loss.bytes();
            lost.push(id);
        }
    }
    if !lost.is_empty() && staged.guard == DeleteGuard::On {
        batch.require_room(bytes)?;
    }
    let mut save = |loss: Loss| match loss.save(&mut batch) {
        Err(Error::Guarded(_)) if staged.guard == DeleteGuard::Off => Ok(()),
        saved => saved,
    };
    for id in lost {
        loss(id)?.map_or(Ok(()), &mut save)?;
    }
    replacement
        .replaced_detached(limit_bytes)
        .try_for_each(save)?;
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
        let inodes = new.iter().filter_map(|(_, object)| object.inode);
        Self {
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

    fn draft(&self, id: ObjectId) -> Option<Handle> {
        let version = self.staged.catalog.get(id)?.version;
        let draft = self.stage.child(&draft_name(id));
        draft
            .or_else(|_| self.stage.child(&sealed_name(id, version)))
            .ok()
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

    fn loss(&self, id: ObjectId, limit_bytes: u64) -> io::Result<Option<Loss>> {
        let Some(loss) = self.full(id)? else {
            return Ok(None);
        };
        // If nothing has its name now, it has been moved, or else a crash has had its id given out again.
        let successor = self.same_name.get(&id).copied().unwrap_or(id);
        if loss.stat.kind == Kind::Symlink {
            return Ok(Some(loss).filter(|loss| !self.has_target_of(successor, &loss.handle)));
        }
        let draft = self.draft(successor);
        let is_renamed = |draft: &Handle| loss.stat.size > 0 && loss.is_same_as(draft);
        Ok(match draft {
            Some(draft) if self.same_name.contains_key(&id) => loss.against(&draft, limit_bytes),
            Some(draft) if is_renamed(&draft) => None,
            _ => Some(loss),
        })
    }

    /// The copies from an earlier time of journaling whose names the new files take.
    fn replaced_detached(&self, limit_bytes: u64) -> impl Iterator<Item = Loss> {
        let Self { tree, staged, .. } = self;
        let has_detached = tree.shared.has_detached();
        let is_new = |id| has_detached && staged.catalog.is_file(id) && !tree.is_on_disk(id);
        let newcomers = staged.catalog.ids_where(|id, _| is_new(id));
        newcomers.into_iter().filter_map(move |id| {
            let path = staged.catalog.path(id);
            let old: Arc<Handle> = tree.file_at(&path)?;
            let loss = Loss::full(old, path).ok()?;
            if !tree.shared.is_detached(loss.stat.key) {
                return None;
            }
            loss.against(&self.draft(id)?, limit_bytes)
        })
    }
}

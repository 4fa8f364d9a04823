//! Decides what a copy of the whole tree would destroy, and saves that before the copy is adopted.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Cause, DeleteGuard, Error, StoreKind};

use crate::apply::salvage::Loss;
use crate::apply::stage::{Fetched, draft_name, sealed_name};
use crate::apply::tree::Tree;
use crate::catalog::{OWN_VERSION, Object};
use crate::change::{Kind, Link, ROOT};
use crate::disk::{Handle, InodeKey};
use crate::error::Context;

/// The old tree beside the copy that is to replace it.
struct Comparison<'a> {
    tree: &'a Tree,
    fetched: &'a Fetched,
    stage: &'a Handle,
    /// Of each old object, the new one under the same path.
    namesakes: HashMap<ObjectId, ObjectId>,
    /// The inodes that stay.
    kept: HashSet<InodeKey>,
}

/// `rejoin` names the folder of a node that rejoins. Nothing is saved unless all of it fits, or the
/// operator has forced the copy.
pub(super) fn save(
    tree: &Tree,
    stage: &Handle,
    fetched: &Fetched,
    rejoin: Option<&str>,
) -> Result<(), Error> {
    let comparison = Comparison::new(tree, fetched, stage);
    let cause = rejoin.map_or(Cause::Replaced, |folder| Cause::Rejoin(folder.into()));
    let mut batch = tree.salvage.begin(cause);
    let limit_bytes = batch.limit_bytes();
    let loss = |id| {
        tree.cancel.check()?;
        let loss = match rejoin {
            Some(_) => comparison.own_change(id),
            None => comparison.loss(id, limit_bytes),
        };
        Ok::<_, Error>(loss.with_path("save", || tree.path(id))?)
    };
    // Two passes, since there may be more of them than the daemon has descriptors.
    let mut lost = Vec::new();
    let mut bytes = 0;
    for id in comparison.candidates(rejoin.is_some()) {
        if let Some(loss) = loss(id)? {
            bytes += loss.bytes();
            lost.push(id);
        }
    }
    if !lost.is_empty() && fetched.guard == DeleteGuard::On {
        batch.require_room(bytes)?;
    }
    let mut save = |loss: Loss| match loss.save(&mut batch) {
        Err(Error::Guarded(_)) if fetched.guard == DeleteGuard::Off => Ok(()),
        saved => saved,
    };
    for id in lost {
        loss(id)?.map_or(Ok(()), &mut save)?;
    }
    comparison.replaced_relics(limit_bytes).try_for_each(save)?;
    batch.commit().map(drop)
}

impl<'a> Comparison<'a> {
    fn new(tree: &'a Tree, fetched: &'a Fetched, stage: &'a Handle) -> Self {
        let new = &fetched.catalog;
        let by_name: HashMap<&Link, ObjectId> = (new.iter())
            .flat_map(|(id, object)| object.links.iter().map(move |link| (link, id)))
            .collect();
        let mut namesakes = HashMap::from([(ROOT, ROOT)]);
        for id in tree.catalog.parents_first() {
            let namesake = || {
                let object = tree.catalog.get(id)?;
                let link = object.links.first()?;
                let parent = *namesakes.get(&link.parent)?;
                let name = link.name.clone();
                let other = *by_name.get(&Link { parent, name })?;
                (new.get(other)?.kind == object.kind).then_some((id, other))
            };
            namesakes.extend(namesake());
        }
        let inodes = new.iter().filter_map(|(_, object)| object.inode);
        Self {
            kept: inodes.map(|inode| inode.key).collect(),
            tree,
            fetched,
            stage,
            namesakes,
        }
    }

    /// The objects that may hold something which exists nowhere else, parents first.
    fn candidates(&self, is_rejoining: bool) -> Vec<ObjectId> {
        let Self { tree, fetched, .. } = self;
        let new = &fetched.catalog;
        let left: HashSet<_> = fetched.left.iter().collect();
        // Where the delete guard would have held, the primary's word is not taken for what is obsolete.
        let after = (new.len() + left.len()) as u64;
        let before = tree.catalog.len() as u64;
        let is_mostly_gone = (DeleteGuard::On.check(StoreKind::Files, before, after)).is_err();
        let is_candidate = |id: ObjectId, object: &Object| {
            let Some(inode) = object.inode.filter(|_| object.membership.is_carried) else {
                return false;
            };
            if is_rejoining {
                let is_superseded = new.get(id).is_none_or(|new| new.version != object.version);
                return object.version == OWN_VERSION || (is_mostly_gone && is_superseded);
            }
            (fetched.unexplained.covers(id, object.version) || tree.suspects.contains(&id))
                && matches!(object.kind, Kind::File | Kind::Symlink)
                && !self.kept.contains(&inode.key)
                && !left.contains(&id)
        };
        let mut ids = tree.catalog.parents_first();
        ids.retain(|&id| id != ROOT && tree.catalog.get(id).is_some_and(|it| is_candidate(id, it)));
        ids
    }

    /// `None` if it is not on the disk, so that there is nothing to lose.
    fn whole(&self, id: ObjectId) -> io::Result<Option<Loss>> {
        let tree = self.tree;
        match tree
            .handle(id)
            .and_then(|handle| Loss::whole(handle, tree.catalog.path(id)))
        {
            Err(error) if crate::error::is_drift(&error) => Ok(None),
            loss => Ok(Some(loss?).filter(|loss| !tree.is_saved(&loss.stat))),
        }
    }

    fn draft(&self, id: ObjectId) -> Option<Handle> {
        let version = self.fetched.catalog.get(id)?.version;
        let draft = self.stage.child(&draft_name(id));
        draft
            .or_else(|_| self.stage.child(&sealed_name(id, version)))
            .ok()
    }

    fn has_target_of(&self, new: ObjectId, old: &Handle) -> bool {
        let description = self.fetched.descriptions.get(&new);
        description.is_some_and(|new| old.target().is_ok_and(|target| *new.target == target))
    }

    /// Of a node that rejoins, everything is saved whole unless the primary has the same under that name.
    fn own_change(&self, id: ObjectId) -> io::Result<Option<Loss>> {
        let is_shared = |loss: &Loss| {
            (self.namesakes.get(&id)).is_some_and(|&new| match loss.stat.kind {
                Kind::Symlink => self.has_target_of(new, &loss.handle),
                Kind::File => self.draft(new).is_some_and(|draft| loss.is_same_as(&draft)),
                _ => true,
            })
        };
        Ok(self.whole(id)?.filter(|loss| !is_shared(loss)))
    }

    fn loss(&self, id: ObjectId, limit_bytes: u64) -> io::Result<Option<Loss>> {
        let Some(loss) = self.whole(id)? else {
            return Ok(None);
        };
        // With no namesake, it has been moved, or else a crash has had its id given out again.
        let successor = self.namesakes.get(&id).copied().unwrap_or(id);
        if loss.stat.kind == Kind::Symlink {
            return Ok(Some(loss).filter(|loss| !self.has_target_of(successor, &loss.handle)));
        }
        let draft = self.draft(successor);
        let is_renamed = |draft: &Handle| loss.stat.size > 0 && loss.is_same_as(draft);
        Ok(match draft {
            Some(draft) if self.namesakes.contains_key(&id) => loss.against(&draft, limit_bytes),
            Some(draft) if is_renamed(&draft) => None,
            _ => Some(loss),
        })
    }

    /// The copies from an earlier time of journaling whose names the new files take.
    fn replaced_relics(&self, limit_bytes: u64) -> impl Iterator<Item = Loss> {
        let Self { tree, fetched, .. } = self;
        let newcomers = (fetched.catalog.iter())
            .filter(|&(id, object)| object.kind == Kind::File && !tree.is_on_disk(id))
            .filter(|_| tree.site.has_relics());
        newcomers.filter_map(move |(id, _)| {
            let path = fetched.catalog.path(id);
            let old: Arc<Handle> = tree.file_at(&path)?;
            let loss = Loss::whole(old, path).ok()?;
            if !tree.site.is_relic(loss.stat.key) {
                return None;
            }
            loss.against(&self.draft(id)?, limit_bytes)
        })
    }
}

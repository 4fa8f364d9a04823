//! Commits a backup to a staged copy of the whole tree.
//!
//! The point of no return is the store of the new catalog in the phase `Reconciling`. Before it, all that the
//! copy would destroy is saved and the stage is synced. After it, any recovery puts the copy in place.

use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, DeleteGuard, Error};

use super::{CHANGED_MEANWHILE, losses};
use crate::apply::inspect::Expected;
use crate::apply::patch::Patch;
use crate::apply::stage::StagedCopy;
use crate::apply::tree::ReplicaTree;
use crate::apply::{EVERYTHING, FileReplica, Phase};
use crate::disk::file_time_now;
use crate::error::Context;

pub(crate) fn adopt_copy(replica: &mut FileReplica, as_of: Sequence) -> Result<(), Error> {
    let mut staged = replica.staged.take().ok_or_else(Channel::unexpected)?;
    let shared = Arc::clone(&replica.tree.shared);
    let _names = shared.names_lock.lock();
    // The last chance to tell someone else's files from old copies of the primary's.
    let looked_at = file_time_now();
    let found = replica.inspect_at_rest()?;
    replica.save_and_flag(found, &Expected::default(), DeleteGuard::On)?;
    let FileReplica { tree, header, .. } = replica;
    let stage = replica.stage.open();
    let stage = stage.context("open the stage in", &tree.root_path)?;
    // What someone else has changed since it was compared is left to a repair.
    let is_outdated = |_: &ObjectId, (patch, old): &mut (Patch, ObjectId)| {
        !tree.stat(*old).is_ok_and(|stat| patch.fits(&stat))
    };
    for (id, _) in staged.patches.extract_if(is_outdated) {
        staged.renewed.retain(|&renewed| renewed != id);
        staged.failed.insert(id, CHANGED_MEANWHILE.into());
    }
    let rejoin = replica.rejoin_folder.as_deref();
    let rejoin = rejoin.filter(|_| header.is_rejoining);
    losses::save(tree, &stage, &staged, rejoin)?;
    tree.sync()?;
    tree.states.drop_queues()?;
    header.pending = std::mem::take(&mut staged.descriptions);
    let patches = staged.patches.drain();
    (header.pending).extend(patches.map(|(id, (patch, _))| (id, patch.description)));
    let released = replace_catalog(tree, staged);
    header.position = as_of;
    header.high_water = EVERYTHING;
    header.needs_copy = false;
    header.is_rejoining = false;
    replica.adopted_at = Some(looked_at);
    replica.store(Phase::Reconciling)?;
    for id in released {
        replica.tree.states.release(id);
    }
    replica.tree.states.sync()
}

/// Returns the objects that are active again once the new catalog is stored.
fn replace_catalog(tree: &mut ReplicaTree, staged: StagedCopy) -> Vec<ObjectId> {
    let new = staged.catalog;
    let mut left = staged.left;
    // Deepest first, so that a directory sees whether it still holds anything that must stay.
    left.sort_by_cached_key(|&id| std::cmp::Reverse(tree.catalog.path(id)));
    for id in left {
        if (tree.carries(id) || tree.holds_others(id))
            && let Some(inode) = tree.catalog.inode(id)
        {
            tree.shared.detach_inode(tree.group, inode.key);
        }
    }
    tree.unswept
        .retain(|&id| tree.catalog.get(id).is_none() || new.get(id).is_some());
    let mut released = staged.renewed;
    let diverted = tree.states.diverted().into_iter();
    released.extend(diverted.filter(|&id| !new.membership(id).is_carried));
    tree.catalog.replace(new);
    for (id, reason) in staged.failed {
        tree.hold(id, reason);
    }
    released
}

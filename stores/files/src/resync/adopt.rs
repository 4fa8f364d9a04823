//! Commits a backup to a staged copy of the whole tree.
//!
//! The point of no return is the store of the new catalog in the phase `Arranging`. Before it, all that the
//! copy would destroy is saved and the stage is synced. After it, any recovery puts the copy in place.

use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, DeleteGuard, Error};

use super::losses;
use crate::apply::inspect::Expected;
use crate::apply::stage::Fetched;
use crate::apply::tree::Tree;
use crate::apply::{EVERYTHING, Mirror, Phase};
use crate::disk::file_time_now;
use crate::error::Context;

pub(crate) fn adopt_copy(replica: &mut Mirror, as_of: Sequence) -> Result<(), Error> {
    let mut fetched = replica.fetched.take().ok_or_else(Channel::unexpected)?;
    let site = Arc::clone(&replica.tree.site);
    let _turn = site.turn.lock();
    // The last chance to tell someone else's files from old copies of the primary's.
    let looked_at = file_time_now();
    let found = replica.inspect_at_rest()?;
    let found = replica.keep_what_is_theirs(found, &Expected::default(), DeleteGuard::On)?;
    let Mirror { tree, header, .. } = replica;
    found.flag(tree);
    let stage = replica.stage.open();
    let stage = stage.context("open the stage in", &tree.root_path)?;
    let rejoin = replica.rejoin_folder.as_deref();
    let rejoin = rejoin.filter(|_| header.is_rejoining);
    losses::save(tree, &stage, &fetched, rejoin)?;
    tree.sync()?;
    tree.states.drop_queues()?;
    header.pending = std::mem::take(&mut fetched.descriptions);
    let released = replace_catalog(tree, fetched);
    header.position = as_of;
    header.reach = EVERYTHING;
    header.needs_copy = false;
    header.is_rejoining = false;
    replica.adopted_at = Some(looked_at);
    replica.store(Phase::Arranging)?;
    for id in released {
        replica.tree.states.release(id);
    }
    replica.tree.states.sync()
}

/// Returns the objects that are active again once the new catalog is stored.
fn replace_catalog(tree: &mut Tree, fetched: Fetched) -> Vec<ObjectId> {
    let new = fetched.catalog;
    let mut left = fetched.left;
    // Deepest first, so that a directory sees whether it still holds anything that must stay.
    left.sort_by_cached_key(|&id| std::cmp::Reverse(tree.catalog.path(id)));
    for id in left {
        if (tree.carries(id) || tree.holds_others(id))
            && let Some(inode) = tree.catalog.inode(id)
        {
            tree.site.abandon(tree.group, inode.key);
        }
    }
    tree.unswept
        .retain(|&id| tree.catalog.get(id).is_none() || new.get(id).is_some());
    let mut released = fetched.renewed;
    let diverted = tree.states.diverted().into_iter();
    released.extend(diverted.filter(|&id| !new.membership(id).is_carried));
    tree.catalog.replace(new);
    for (id, reason) in fetched.failed {
        tree.hold(id, reason);
    }
    released
}

//! What is done to a node's stores while it has no daemon.

use std::time::Duration;

use tokio::task::block_in_place;
use twinlog_cluster::Role;
use twinlog_config::LocalNode;
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::Delivery;

use crate::state_dir::StateDir;
use crate::stores::{self, SharedStore};
use crate::{Stores, process, writes_flag};

/// A database takes writes from its start until it is fenced, so this is short.
pub(crate) const RETRY: Duration = Duration::from_millis(50);

/// The quickest comes first, so that a store which hangs does not keep it waiting.
fn stores_in(role: Option<&Role>, local: &LocalNode, stores: &dyn Stores) -> Vec<SharedStore> {
    let local = local.under(role.map(|role| &*role.epoch.primary));
    let mut all = stores::make_all(stores, &local, &local.name);
    all.reverse();
    all
}

/// Those that may take writes though the node must not.
fn to_fence(role: &Role, local: &LocalNode, stores: &dyn Stores) -> Vec<SharedStore> {
    let mut all = stores_in(Some(role), local, stores);
    all.retain(|shared| !(role.is_backup() && shared.store.kind().facts().keeps_fence));
    all
}

fn fence_one(shared: &SharedStore) -> Result<(), Failure> {
    let failure = |error| shared.failure(error);
    if !shared.store.is_in_place().map_err(failure)? {
        let message = "its directory is not the one that twinlog last had, as when its disk is not mounted, and so is not fenced";
        return Err(Failure::failed(message).in_group(&shared.groups[0]));
    }
    shared.store.fence().map_err(failure)
}

/// One that fails does not keep the others from being fenced.
pub(crate) fn fence_all(
    role: &Role,
    local: &LocalNode,
    stores: &dyn Stores,
) -> Result<(), Failure> {
    let outcomes: Vec<_> = to_fence(role, local, stores)
        .iter()
        .map(fence_one)
        .collect();
    outcomes.into_iter().collect()
}

/// Fences the stores that a boot leaves writable. False if one is not there yet.
pub(crate) fn fence_directories(role: &Role, local: &LocalNode, stores: &dyn Stores) -> bool {
    let mut all = to_fence(role, local, stores);
    all.retain(|shared| !shared.store.kind().facts().keeps_fence && fence_one(shared).is_err());
    all.is_empty()
}

/// Ends whatever makes the application wait for a daemon that is not coming back. It is refused while one
/// runs. True if the node takes writes. Otherwise it is left fenced.
pub async fn release(local: LocalNode, stores: &dyn Stores) -> Result<bool, Failure> {
    if !local.state_dir.is_dir() {
        return Ok(true);
    }
    let (_locked, role) = StateDir::borrow(&local).await?;
    let role = role.map(|role| role.restarted(&process::boot_id()));
    // A node whose first start has failed is as it was without twinlog.
    let fenced = role.as_ref().filter(|role| !role.takes_writes());
    let never_degrades = |group: &String| {
        local.config.groups[group][&local.name].delivery == Delivery::Synchronous { timeout: None }
    };
    let mut takes_writes = true;
    block_in_place(|| {
        let released = stores::each(stores_in(role.as_ref(), &local, stores), |shared| {
            let is_writable = fenced.is_none() && !shared.groups.iter().any(never_degrades);
            takes_writes &= is_writable;
            shared.store.release(is_writable)
        });
        let raised = fenced.map_or(Ok(()), |role| fence_all(role, &local, stores));
        let lowered = if takes_writes {
            Ok(())
        } else {
            writes_flag::lower(&local)
        };
        released.and(raised).and(lowered).map(|()| takes_writes)
    })
}

/// Fences a node that may not take writes, as any may not after a boot. It needs no network. `on_progress` is
/// called once the directories have been tried. It then waits for the stores that are not there yet, until a
/// daemon takes the work over. False if there was nothing to do.
pub async fn fence(
    local: LocalNode,
    stores: &dyn Stores,
    on_progress: impl Fn(),
    warn: impl Fn(&str),
) -> Result<bool, Failure> {
    let mut left: Option<Vec<SharedStore>> = None;
    while local.state_dir.is_dir() && left.as_ref().is_none_or(|left| !left.is_empty()) {
        let (locked, role) = match StateDir::borrow(&local).await {
            Err(failure) if failure.exit == Exit::Refused => break,
            locked => locked?,
        };
        let role = role.map(|role| role.restarted(&process::boot_id()));
        let Some(role) = role.filter(|role| !role.takes_writes()) else {
            break;
        };
        let is_first = left.is_none();
        let left = left.get_or_insert_with(|| to_fence(&role, &local, stores));
        left.retain(|shared| {
            if is_first && shared.store.kind().facts().keeps_fence {
                on_progress();
            }
            let fenced = block_in_place(|| fence_one(shared));
            if let Some(failure) = fenced.as_ref().err().filter(|_| is_first) {
                warn(&format!("{}. It is tried again", failure.message));
            }
            fenced.is_err()
        });
        drop(locked);
        on_progress();
        tokio::time::sleep(RETRY).await;
    }
    Ok(left.is_some())
}

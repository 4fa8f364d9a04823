//! Ends whatever makes the application wait for a daemon that is not coming back.

use tokio::task::block_in_place;

use super::process;
use super::state_dir::StateDir;
use crate::config::LocalNode;
use crate::duty;
use crate::failure::Failure;

/// Refused while a daemon runs. True if the node takes writes.
pub(crate) async fn release(local: LocalNode) -> Result<bool, Failure> {
    if !local.state_dir.is_dir() {
        return Ok(true);
    }
    let (_locked, role) = StateDir::lock(&local).await?;
    let role = role.map(|role| role.restarted(&process::boot_id()));
    // A node whose first start has failed is as it was without twinlog.
    let takes_writes = role.as_ref().is_none_or(|role| role.takes_writes());
    let local = LocalNode {
        under: role.map(|role| role.term.primary),
        ..local
    };
    block_in_place(|| duty::release(&local, takes_writes)).map(|()| takes_writes)
}

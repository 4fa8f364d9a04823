//! One node's daemon, from its start to its clean stop.

mod groups;
mod process;
mod state_dir;

use std::sync::Arc;

use tokio::net::TcpListener;
use twinlog_replicator::{Node, serve};

use self::process::Signals;
use self::state_dir::StateDir;
use crate::config::LocalNode;
use crate::control::Server;
use crate::failure::Failure;
use crate::key_file;

/// What the operator has said may have been replaced on a primary.
#[derive(Clone, Copy)]
pub(crate) struct Accepted {
    pub(crate) directory: bool,
    pub(crate) database: bool,
}

/// Returns after SIGTERM or SIGINT, when the node's mounts are gone.
pub(crate) async fn run(local: &LocalNode, accepted: Accepted) -> Result<(), Failure> {
    let mut signals = Signals::catch()?;
    let key = key_file::load(&local.config.key_file)?;
    process::prepare()?;
    let state_dir = StateDir::lock(local).await?;
    let node = Arc::new(Node {
        name: local.name.clone(),
        key,
        epoch: state_dir.epoch(),
        primary: state_dir.primary().to_owned(),
        primary_address: local.config.nodes[state_dir.primary()].address.clone(),
        config_digest: local.config.digest,
    });
    // All that can fail without touching the application's directory comes first.
    let listener = TcpListener::bind(&local.address).await.map_err(|cause| {
        Failure::failed(format!(
            "cannot listen on {}: {cause}; check that this machine is {} (--node), \
             that it has that address, and that the port is free",
            local.address, local.name
        ))
    })?;
    let control = Server::bind(&local.state_dir)?;

    let mut groups = Vec::new();
    let started = groups::start(local, &node, accepted, &mut groups);
    // A start that was refused settles no role, so that first_primary can still be corrected.
    let started = started.and_then(|()| state_dir.settle_role());
    if started.is_ok() {
        let role = match node.name == node.primary {
            true => "the primary".to_owned(),
            false => format!("a backup of {}", node.primary),
        };
        tracing::info!("{} is {role}, and listens on {}", node.name, local.address);
        tokio::spawn(serve(listener, Arc::clone(&node), groups.clone()));
        tokio::select! {
            () = control.serve(node, groups.clone()) => {}
            () = signals.until_stop() => tracing::info!("stopping"),
        }
    }
    started.and(groups::stop(&groups).await)
}

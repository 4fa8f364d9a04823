//! One node's daemon, from its start to its clean stop.

mod backups;
mod groups;
mod primaries;
mod process;
mod state_dir;

use std::sync::Arc;

use tokio::net::TcpListener;
use twinlog_auditor::Auditor;
use twinlog_replicator::{Group, Node, Peer, serve};

use self::process::Signals;
use self::state_dir::StateDir;
use crate::config::LocalNode;
use crate::control::{Server, answer_peer};
use crate::failure::Failure;
use crate::key_file;

/// What the operator has said may have been replaced on a primary.
#[derive(Clone, Copy)]
pub(crate) struct Accepted {
    pub(crate) directory: bool,
    pub(crate) database: bool,
}

/// All that a command can ask for.
pub(crate) struct Daemon {
    pub(crate) local: LocalNode,
    pub(crate) node: Arc<Node>,
    pub(crate) groups: Vec<Group>,
    /// One for each store of each group, on a backup.
    pub(crate) auditors: Vec<Arc<Auditor>>,
}

/// Returns after SIGTERM or SIGINT, when the node's mounts are gone.
pub(crate) async fn run(local: LocalNode, accepted: Accepted) -> Result<(), Failure> {
    let mut signals = Signals::catch()?;
    let key = key_file::load(&local.config.key_file)?;
    process::prepare()?;
    let state_dir = StateDir::lock(&local).await?;
    let primary = peer(&local, state_dir.primary());
    let node = Arc::new(Node::new(
        local.name.clone(),
        key,
        state_dir.epoch(),
        primary,
        local.config.digest,
    ));
    // All that can fail without touching the application's directory comes first.
    let listener = TcpListener::bind(&local.address).await.map_err(|cause| {
        Failure::failed(format!(
            "cannot listen on {}: {cause}; check that this machine is {} (--node), \
             that it has that address, and that the port is free",
            local.address, local.name
        ))
    })?;
    let control = Server::bind(&local.state_dir)?;

    let mut daemon = Daemon {
        local,
        node,
        groups: Vec::new(),
        auditors: Vec::new(),
    };
    // A start that was refused settles no role, so that first_primary can still be corrected.
    let started = daemon
        .start_groups(accepted)
        .and_then(|()| state_dir.settle_role());
    let daemon = Arc::new(daemon);
    if started.is_ok() {
        let (node, answering) = (Arc::clone(&daemon.node), Arc::clone(&daemon));
        let role = match node.is_primary() {
            true => "the primary".to_owned(),
            false => format!("a backup of {}", node.primary.name),
        };
        tracing::info!(
            "{} is {role}, and listens on {}",
            node.name,
            daemon.local.address
        );
        let commands = Arc::new(move |channel| answer_peer(&answering, channel));
        tokio::spawn(serve(listener, node, daemon.groups.clone(), commands));
        tokio::select! {
            () = control.serve(Arc::clone(&daemon)) => {}
            () = signals.until_stop() => tracing::info!("stopping"),
        }
    }
    started.and(daemon.stop_groups().await)
}

fn peer(local: &LocalNode, name: &str) -> Peer {
    Peer {
        name: name.to_owned(),
        address: local.config.nodes[name].address.clone(),
    }
}

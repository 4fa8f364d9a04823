//! A daemon's life, from its start to what it leaves behind when it stops.

use std::sync::Arc;

use tokio::task::block_in_place;
use twinlog_cluster::{Answer, FenceReason, Phase, Request};
use twinlog_problems::Failure;
use twinlog_replicator::StoreKind;

use crate::control::{Server, answer_peer};
use crate::listen::listen;
use crate::process::{self, Signals};
use crate::switch::{self, Executor};
use crate::systemd::Service;
use crate::{Daemon, Setup, checks, http, offline, stores};

#[derive(Default)]
pub struct StartOptions {
    /// The operator's word that a store of these kinds is the right one, though it was emptied or replaced.
    pub accepted: Vec<StoreKind>,
    /// A primary starts fenced, for a cluster manager to promote.
    pub is_demoted: bool,
    /// It tells the machine's other programs whether the node takes writes.
    pub shows_writes: bool,
}

#[derive(Clone, Copy)]
enum ShutdownMode {
    ForGood,
    /// Another daemon follows at once. Fences stay, and the application's writes wait for it.
    ForRestart,
    /// It could not start.
    Refused,
}

/// Returns after SIGTERM or SIGINT, when a primary has left its stores plain and any other node fenced, or after SIGUSR2, which
/// leaves that to the next daemon.
pub async fn run(setup: Setup, options: StartOptions) -> Result<(), Failure> {
    let mut signals = Signals::catch()?;
    process::prepare(&setup.local)?;
    serve(setup, options, signals.until_stop()).await
}

/// As `run`, in a process that is set up already.
pub async fn serve(
    setup: Setup,
    options: StartOptions,
    stop: impl Future<Output = ()>,
) -> Result<(), Failure> {
    let mut service = Service::join(&setup)?;
    let daemon = Arc::new(Daemon::open(setup).await?);

    // All that can fail without touching the application's directory comes first.
    let local = &daemon.local;
    let open_ports = async {
        let peers = listen(&daemon, &local.address).await?;
        let http = match &local.config.nodes[&local.name].http {
            Some(address) => Some(listen(&daemon, address).await?),
            None => None,
        };
        Ok((peers, http, Server::bind(&local.state_dir)?))
    };
    let opened: Result<_, Failure> = open_ports.await;
    let (peers, http, control) = opened.inspect_err(|_| block_in_place(|| keep_fenced(&daemon)))?;
    let answering = Arc::clone(&daemon);
    let commands = Arc::new(move |channel| answer_peer(&answering, channel));
    let key = daemon.key.clone();
    let served = daemon.served.subscribe();
    tokio::spawn(async { twinlog_replicator::serve(peers.await, key, served, commands).await });
    let started = block_in_place(|| begin(&daemon, options));
    let mut mode = ShutdownMode::Refused;
    if started.is_ok() {
        service.ready(&daemon);
        tracing::info!("{} listens on {}", local.name, local.address);
        daemon.alerts.start(Arc::clone(&daemon));
        tokio::spawn(switch::watch(Arc::clone(&daemon)));
        tokio::spawn(switch::fence_late_disks(Arc::clone(&daemon)));
        tokio::spawn(checks::keep_checking(Arc::clone(&daemon)));
        if let Some(listener) = http {
            let daemon = Arc::clone(&daemon);
            tokio::spawn(async { http::serve(listener.await, daemon).await });
        }
        mode = tokio::select! {
            () = control.serve(Arc::clone(&daemon)) => ShutdownMode::ForGood,
            () = stop => ShutdownMode::ForGood,
            () = service.until_restart() => ShutdownMode::ForRestart,
        };
        tracing::info!("stopping");
    }
    let stopped = block_in_place(|| shut_down(&daemon, mode));
    block_in_place(|| daemon.alerts.finish());
    started.and(stopped)
}

/// A primary or a backup that cannot start is refused. A node in between keeps trying.
fn begin(daemon: &Daemon, options: StartOptions) -> Result<(), Failure> {
    let mut executor = Executor::locked(daemon);
    let mut role = executor.discover_role();
    let reason = options.is_demoted.then_some(FenceReason::Demoted);
    if options.is_demoted && matches!(role.phase, Phase::Primary(_)) {
        role.phase = Phase::Primary(reason);
    }
    let is_steady = matches!(role.phase, Phase::Primary(_) | Phase::Backup);
    // A node that was fenced stays so if its stores are refused.
    let fenced = Some(daemon.role())
        .filter(|old| daemon.is_settled() && !old.takes_writes() && role.takes_writes());
    daemon.assume(role.clone());
    if daemon.is_settled() && fenced.is_none() {
        daemon.record(role)?;
    }
    let change = executor.change();
    change.accepted = options.accepted;
    change.shows_writes = options.shows_writes;
    change.fence_on_promotion = reason;
    change.is_starting = is_steady;
    let reconciled = executor.reconcile();
    let change = executor.change();
    change.accepted.clear();
    change.fence_on_promotion = None;
    change.is_starting = false;
    match reconciled {
        Err(failure) if is_steady && daemon.active().is_none() => {
            fenced.into_iter().for_each(|role| daemon.assume(role));
            Err(failure)
        }
        _ => daemon.record(daemon.role()),
    }
}

fn shut_down(daemon: &Daemon, mode: ShutdownMode) -> Result<(), Failure> {
    daemon.cancel.stop();
    let _change = daemon.role_change.lock();
    let active = daemon.active();
    let stop = || active.as_ref().map_or(Ok(()), |active| active.stop());
    match mode {
        ShutdownMode::ForRestart => {
            let primaries = active.iter().flat_map(|active| active.primaries());
            let sources = primaries.flat_map(|primary| primary.sources());
            sources.for_each(|source| source.expect_restart());
            // The next daemon recovers from it, whereas an exit with a failure would release the stores.
            if let Err(failure) = stop() {
                tracing::warn!("{}", failure.message);
            }
            Ok(())
        }
        _ if daemon.is_settled() && !daemon.role().takes_writes() => {
            if active.is_none() {
                keep_fenced(daemon);
            }
            stop()
        }
        ShutdownMode::ForGood | ShutdownMode::Refused => {
            let stopped = stop();
            let all = stores::make_all(&*daemon.stores, &daemon.local, &daemon.local.name);
            stopped.and(stores::each(all, |shared| shared.store.detach()).map(drop))
        }
    }
}

/// For a daemon that ends with no group running.
fn keep_fenced(daemon: &Daemon) {
    let role = daemon.role();
    if daemon.is_settled()
        && !role.takes_writes()
        && let Err(failure) = offline::fence_all(&role, &daemon.local, &*daemon.stores)
    {
        tracing::warn!("{}", failure.message);
    }
}

/// Stands in for a daemon that refuses to start as a backup on data of its own. It listens to nobody.
pub struct StandIn(Daemon);

impl StandIn {
    pub async fn open(setup: Setup) -> Result<Self, Failure> {
        let daemon = Daemon::open(setup).await?;
        block_in_place(|| daemon.assume(Executor::locked(&daemon).discover_role()));
        Ok(Self(daemon))
    }

    /// `tell` is given each step as it begins.
    pub fn answer(&self, request: Request, tell: &mut dyn FnMut(&str)) -> Result<Answer, Failure> {
        block_in_place(|| switch::answer(&self.0, request, tell))
    }

    pub fn stop(self) -> Result<(), Failure> {
        block_in_place(|| shut_down(&self.0, ShutdownMode::ForGood))
    }
}

//! One node's daemon, from its start to its clean stop.

mod conform;
mod parting;
mod process;
mod release;
mod state_dir;
mod watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch::Sender};
use tokio::task::block_in_place;
use twinlog_replicator::{
    Chronicle, EventKind, Halt, Hold, Intent, Key, Lineage, Phase, Problems, Report, Role, Served,
};

pub(crate) use self::conform::Turn;
use self::parting::Parting;
use self::process::Signals;
pub(crate) use self::release::release;
use self::state_dir::StateDir;
pub(crate) use self::state_dir::{create_private, read_role, take_lock};
use crate::alerts::Alerts;
use crate::config::LocalNode;
use crate::control::{Server, answer_peer};
use crate::duty::{Accepted, Duty};
use crate::failure::Failure;
use crate::service::Service;
use crate::{http, key_file, switch};

pub(crate) struct Daemon {
    pub(crate) local: LocalNode,
    pub(crate) key: Key,
    state_dir: StateDir,
    role: Mutex<Role>,
    /// False until a first start has succeeded. One that is refused settles no role, so that
    /// `first_primary` can still be corrected.
    is_settled: AtomicBool,
    /// After a crash, it might find another role on the disk than this one. Until that is mended it takes none up.
    is_in_doubt: AtomicBool,
    pub(crate) intent: Mutex<Intent>,
    /// Empty between two duties, and on a node that is neither the primary nor a backup.
    duty: Sender<Option<Arc<Duty>>>,
    served: Sender<Option<Served>>,
    /// Held for every change of role.
    turn: Mutex<Turn>,
    /// Another node may know of a new term.
    pub(crate) news: Notify,
    pub(crate) halt: Halt,
    pub(crate) problems: Problems,
    pub(crate) chronicle: Chronicle,
    pub(crate) alerts: Arc<Alerts>,
}

/// Returns after SIGTERM or SIGINT, when the node's mounts are gone, or after SIGUSR2, which keeps them.
/// With `is_demoted`, a primary starts fenced.
pub(crate) async fn run(
    local: LocalNode,
    accepted: Accepted,
    is_demoted: bool,
) -> Result<(), Failure> {
    let mut signals = Signals::catch()?;
    process::prepare(&local)?;
    serve(local, accepted, is_demoted, signals.until_stop()).await
}

/// As `run`, in a process that is set up already.
pub(crate) async fn serve(
    local: LocalNode,
    accepted: Accepted,
    is_demoted: bool,
    stop: impl Future<Output = ()>,
) -> Result<(), Failure> {
    let mut service = Service::join(&local)?;
    let daemon = Arc::new(Daemon::open(local).await?);

    // All that can fail without touching the application's directory comes first.
    let local = &daemon.local;
    let listener = listen(local, &local.address).await?;
    let http = match &local.config.nodes[&local.name].http {
        Some(address) => Some(listen(local, address).await?),
        None => None,
    };
    let control = Server::bind(&local.state_dir)?;
    let answering = Arc::clone(&daemon);
    let commands = Arc::new(move |channel| answer_peer(&answering, channel));
    tokio::spawn(twinlog_replicator::serve(
        listener,
        daemon.key.clone(),
        daemon.served.subscribe(),
        commands,
    ));

    let started = block_in_place(|| daemon.begin(accepted, is_demoted));
    let mut parting = Parting::Refused;
    if started.is_ok() {
        service.ready(&daemon);
        tracing::info!("{} listens on {}", local.name, local.address);
        Alerts::start(&daemon);
        tokio::spawn(watch::keep(Arc::clone(&daemon)));
        if let Some(listener) = http {
            tokio::spawn(http::serve(listener, Arc::clone(&daemon)));
        }
        parting = tokio::select! {
            () = control.serve(Arc::clone(&daemon)) => Parting::ForGood,
            () = stop => Parting::ForGood,
            () = service.until_restart() => Parting::ForRestart,
        };
        tracing::info!("stopping");
    }
    let stopped = block_in_place(|| daemon.part(parting));
    block_in_place(|| daemon.alerts.finish());
    started.and(stopped)
}

async fn listen(local: &LocalNode, address: &str) -> Result<TcpListener, Failure> {
    TcpListener::bind(address).await.map_err(|cause| {
        Failure::failed(format!(
            "cannot listen on {address}: {cause}; check that this machine is {} (--node), \
             that it has that address, and that the port is free",
            local.name
        ))
    })
}

impl Daemon {
    /// It has no duty yet.
    pub(crate) async fn open(local: LocalNode) -> Result<Self, Failure> {
        let key = key_file::load(&local.config.key_file)?;
        let (state_dir, stored) = StateDir::lock(&local).await?;
        let problems = Problems::of_node(&local.name);
        let first = || {
            Role::first(
                &local.name,
                &local.config.first_primary,
                &process::boot_id(),
                &[],
            )
        };
        Ok(Self {
            is_settled: AtomicBool::new(stored.is_some()),
            role: Mutex::new(stored.map_or_else(first, |role| role.restarted(&process::boot_id()))),
            is_in_doubt: AtomicBool::new(false),
            intent: Mutex::default(),
            duty: Sender::default(),
            served: Sender::default(),
            turn: Mutex::new(Turn::new(&problems)),
            news: Notify::new(),
            halt: Halt::default(),
            chronicle: Chronicle::open(&local.state_dir),
            alerts: Alerts::open(&local),
            local,
            key,
            state_dir,
            problems,
        })
    }

    /// Finds its role, as far as the other nodes can tell it, and records nothing.
    pub(crate) fn orient(&self) {
        let reports = switch::poll(self);
        let role = if self.is_settled.load(Ordering::Relaxed) {
            self.hearing(&reports)
        } else {
            Role::first(
                &self.local.name,
                &self.local.config.first_primary,
                &process::boot_id(),
                &reports,
            )
        };
        *self.role.lock() = role;
    }

    /// A primary or a backup that cannot start is refused. A node in between keeps trying.
    fn begin(&self, accepted: Accepted, is_demoted: bool) -> Result<(), Failure> {
        let mut turn = self.turn.lock();
        turn.accepted = accepted;
        turn.promotes_to = is_demoted.then_some(Hold::Demoted);
        self.orient();
        let mut role = self.role();
        if is_demoted && matches!(role.phase, Phase::Primary(_)) {
            role.phase = Phase::Primary(Some(Hold::Demoted));
        }
        if self.is_settled.load(Ordering::Relaxed) {
            self.record(role)?
        } else {
            *self.role.lock() = role
        }
        turn.is_starting = matches!(self.role().phase, Phase::Primary(_) | Phase::Backup);
        let conformed = self.conform(&mut turn);
        let is_steady = std::mem::take(&mut turn.is_starting);
        turn.accepted = Accepted::default();
        turn.promotes_to = None;
        match conformed {
            Err(failure) if is_steady && self.duty().is_none() => Err(failure),
            _ => self.record(self.role()),
        }
    }

    pub(crate) fn require_running(&self) -> Result<(), Failure> {
        if self.halt.is_stopping() {
            Err(Failure::failed(format!(
                "the daemon of {} is stopping",
                self.local.name
            )))
        } else {
            Ok(())
        }
    }

    pub(crate) fn role(&self) -> Role {
        self.role.lock().clone()
    }

    /// Durable on return. The caller has the turn.
    pub(crate) fn record(&self, role: Role) -> Result<(), Failure> {
        if !self.local.config.nodes.contains_key(&role.term.primary) {
            let file = self.local.config.file.display();
            return Err(Failure::usage(format!(
                "the primary is {}, but {file} has no such node; put it back",
                role.term.primary
            )));
        }
        if let Err(failure) = self.state_dir.store(&role) {
            // It may be only the last sync that has failed.
            let is_as_before = read_role(&self.local)
                .is_ok_and(|stored| stored.is_none_or(|stored| stored == self.role()));
            self.is_in_doubt.fetch_or(!is_as_before, Ordering::Relaxed);
            return Err(failure);
        }
        self.is_in_doubt.store(false, Ordering::Relaxed);
        *self.role.lock() = role;
        self.is_settled.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// For `twinlog history`, and the log.
    pub(crate) fn note(&self, event: String) {
        tracing::info!("{event}");
        self.chronicle.record(EventKind::Switch, event, []);
    }

    pub(crate) fn duty(&self) -> Option<Arc<Duty>> {
        self.duty.borrow().clone()
    }

    pub(crate) async fn until_duty(&self) -> Arc<Duty> {
        let mut duty = self.duty.subscribe();
        loop {
            if let Some(duty) = duty.borrow_and_update().clone() {
                return duty;
            }
            let _ = duty.changed().await;
        }
    }

    pub(crate) fn require_duty(&self) -> Result<Arc<Duty>, Failure> {
        self.duty().ok_or_else(|| {
            Failure::failed(format!(
                "{} is neither the primary nor a backup just now; run `twinlog status` there",
                self.local.name
            ))
        })
    }

    fn is_blank(&self, role: &Role) -> bool {
        let has_heard_nothing = || {
            self.local
                .groups()
                .all(|(name, _)| Lineage(self.local.group_directory(name)).is_blank())
        };
        !self.is_settled.load(Ordering::Relaxed)
            || role.phase == Phase::Stateless
            || (role.phase == Phase::Backup && has_heard_nothing())
    }

    pub(crate) fn report(&self) -> Report {
        // Read first: a takeover is recorded before its intent ends.
        let intent = *self.intent.lock();
        let role = self.role();
        Report {
            is_blank: self.is_blank(&role),
            node: role.node,
            term: role.term,
            intent,
        }
    }

    /// What its role would be.
    pub(crate) fn hearing(&self, reports: &[Report]) -> Role {
        let role = self.role();
        let is_blank = self.is_blank(&role);
        role.hearing(reports, is_blank, &self.local.partners())
    }
}

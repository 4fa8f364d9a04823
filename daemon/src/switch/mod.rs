//! Performs the effects of the cluster's state machines. What is done when is decided there, not here.
//!
//! All of it blocks.

mod application;
mod backup;
mod clear_way;
mod primary;
mod roles;
mod watch;

use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::MutexGuard;
use tokio::runtime::Handle;
use twinlog_cluster::{
    Answer, Effect, HookKind, Intent, Links, Report, Request, Role, Running, Runtime, View,
};
use twinlog_journal::Timestamp;
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::{StoreApplier, saved_directory};

use self::clear_way::Clearing;
pub(crate) use self::watch::{fence_late_disks, watch};
use crate::active_role::{ActiveRole, Writes};
use crate::daemon::{RoleChange, first_role};
use crate::protocol::{Peers, Work};
use crate::{Daemon, checks, stores};

/// How long another node's request waits for a change of role to end.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
const HOOKS: [HookKind; 3] = [HookKind::Stop, HookKind::Start, HookKind::Fence];

/// The daemon, as one state machine has it.
pub(crate) struct Executor<'a> {
    daemon: &'a Daemon,
    lock: Option<MutexGuard<'a, RoleChange>>,
    /// It is given each step as that begins.
    tell: Option<&'a mut dyn FnMut(&str)>,
    asking: Option<JoinHandle<Result<Answer, Failure>>>,
    /// The stores that have just been promoted, which need not find out again what they hold.
    promoted: Option<Vec<stores::SharedStore>>,
    clearing: Option<Clearing>,
    /// What it has done that no machine has asked for by name.
    unplanned_steps: Vec<String>,
}

/// `tell` is given each step as it begins.
pub(crate) fn answer(
    daemon: &Daemon,
    request: Request,
    tell: &mut dyn FnMut(&str),
) -> Result<Answer, Failure> {
    let mut executor = Executor::new(daemon);
    executor.tell = Some(tell);
    let mut answered = twinlog_cluster::answer(&mut executor, request);
    executor.end_clearing();
    if let Ok(Answer::Outcome(outcome)) = &mut answered {
        outcome.steps.append(&mut executor.unplanned_steps);
    }
    answered
}

impl<'a> Executor<'a> {
    fn new(daemon: &'a Daemon) -> Self {
        Self {
            daemon,
            lock: None,
            tell: None,
            asking: None,
            promoted: None,
            clearing: None,
            unplanned_steps: Vec::new(),
        }
    }

    /// For the daemon's own work, which is no request.
    pub(crate) fn locked(daemon: &'a Daemon) -> Self {
        let mut executor = Self::new(daemon);
        executor.lock = Some(daemon.role_change.lock());
        executor
    }

    pub(crate) fn change(&mut self) -> &mut RoleChange {
        self.lock
            .as_mut()
            .expect("every machine locks before it changes a role")
    }

    fn lock_for_request(&mut self, lock: MutexGuard<'a, RoleChange>) -> Result<(), Failure> {
        self.lock.insert(lock).number += 1;
        self.daemon.require_running()
    }

    /// Its role, as far as the other nodes can tell it.
    pub(crate) fn discover_role(&self) -> Role {
        let reports = poll(self.daemon);
        if self.daemon.is_settled() {
            self.view().role_after(&reports)
        } else {
            first_role(&self.daemon.local, &reports)
        }
    }

    fn ask(&self, node: &str, request: Request) -> Result<Answer, Failure> {
        if node == self.daemon.local.name {
            return answer(self.daemon, request, &mut |_| {})
                .map_err(|failure| failure.because(node));
        }
        peers(self.daemon).ask(node, Work::Cluster(request))
    }

    fn announce(&mut self, step: String) {
        self.tell.iter_mut().for_each(|tell| tell(&step));
        self.daemon.note(step);
    }
}

impl Runtime for Executor<'_> {
    fn view(&self) -> View {
        let daemon = self.daemon;
        let local = &daemon.local;
        let role = daemon.role();
        let lacked_group = |node: &String| {
            let mut groups = local.config.groups.iter();
            let (group, _) =
                groups.find(|(_, nodes)| nodes.len() > 1 && !nodes.contains_key(node))?;
            Some((node.clone(), group.clone()))
        };
        View {
            is_blank: daemon.is_blank(&role),
            is_in_doubt: daemon.is_in_doubt(),
            fence_on_promotion: self
                .lock
                .as_ref()
                .and_then(|change| change.fence_on_promotion),
            running: daemon.active().as_deref().map(running),
            now: Timestamp::now(),
            partners: local.partners().into_iter().map(String::from).collect(),
            groups: local.groups().map(|(name, _)| name.into()).collect(),
            unfit_nodes: local.config.nodes.keys().filter_map(lacked_group).collect(),
            hooks: HOOKS
                .into_iter()
                .filter(|&kind| self.hook(kind).is_some())
                .collect(),
            saved_directory: saved_directory(&local.state_dir),
            role,
        }
    }

    fn perform(&mut self, effect: &Effect) -> Result<Answer, Failure> {
        let daemon = self.daemon;
        match effect.clone() {
            Effect::Lock => self.lock_for_request(daemon.role_change.lock())?,
            Effect::TryLock => {
                let lock = daemon.role_change.try_lock_for(LOCK_TIMEOUT);
                // A daemon that is stopping counts as gone, so that it is in the way of no failover.
                let gone = |failure: Failure| Failure::new(Exit::Unreachable, failure.message);
                daemon.require_running().map_err(gone)?;
                let Some(lock) = lock else {
                    return Err(Failure::refused(format!(
                        "{} is busy with another change of role; run this again when that has ended",
                        daemon.local.name
                    )));
                };
                self.lock_for_request(lock).map_err(gone)?;
            }
            Effect::Unlock => self.lock = None,
            Effect::RequireRunning => daemon.require_running()?,
            Effect::Record(role) => {
                self.change().is_reconciled = false;
                daemon.record(role)?;
            }
            Effect::Assume(role) => daemon.assume(role),
            Effect::Reconcile => self.reconcile()?,
            Effect::Declare(intent) => *daemon.intent.lock() = intent,
            Effect::Poll => return Ok(Answer::Reports(poll(daemon))),
            Effect::PollSoon => daemon.news.notify_one(),
            Effect::Ask(node, request) => return self.ask(&node, request),
            Effect::AskInBackground(node, request) => {
                self.asking = Some(in_background(daemon, node, Work::Cluster(request)));
            }
            Effect::AwaitAnswer => return self.asking.take().map_or(Ok(Answer::Done), join),
            Effect::RunHook(hook) => self.run_hook(&hook)?,
            Effect::ShowHookFailure(message) => self.show_hook_failure(message),
            Effect::StopUnits => self.stop_units()?,
            Effect::Announce(step) => self.announce(step),
            Effect::Note(event) => daemon.note(event),
            Effect::Warn(message) => tracing::warn!("{message}"),
            Effect::RequireFit => checks::require_fit(&*daemon.require_active()?)?,
            Effect::RequireNoFaults => checks::require_no_faults(daemon)?,
            Effect::FindFork => return roles::find_fork(daemon).map(Answer::Fork),
            Effect::Role(effect) => self.perform_on_role(effect)?,
            Effect::Primary(effect) => return self.perform_on_primary(effect),
            Effect::Backup(effect) => return self.perform_on_backup(effect),
            Effect::Attempt(_) | Effect::Call(_) | Effect::Finish(_) => {
                unreachable!("the cluster performs these")
            }
        }
        Ok(Answer::Done)
    }
}

impl Drop for Executor<'_> {
    /// Only the holder of the lock can have declared an intent.
    fn drop(&mut self) {
        if self.lock.is_some() {
            *self.daemon.intent.lock() = Intent::None;
        }
    }
}

fn running(active: &ActiveRole) -> Running {
    let losses: Option<Vec<_>> = active
        .backups()
        .map(|it| it.uplink.loss_seconds())
        .collect();
    Running {
        epoch: active.node.epoch.clone(),
        is_sealed: active.writes() == Writes::Sealed,
        is_serving: active.writes() == Writes::Taken,
        loss_seconds: losses.and_then(|all| all.into_iter().reduce(f64::max)),
        is_consistent: active.appliers().all(StoreApplier::is_whole),
        links: match active
            .groups
            .iter()
            .filter(|group| group.is_in_touch())
            .count()
        {
            0 => Links::None,
            linked if linked < active.groups.len() => Links::Some,
            _ => Links::All,
        },
    }
}

pub(crate) fn peers(daemon: &Daemon) -> Peers {
    Peers {
        local: daemon.local.clone(),
        key: daemon.key.clone(),
        cancel: daemon.cancel.clone(),
    }
}

fn in_background<T>(daemon: &Daemon, node: String, work: Work) -> JoinHandle<Result<T, Failure>>
where
    T: serde::de::DeserializeOwned + Send + 'static,
{
    let peers = peers(daemon);
    let runtime = Handle::current();
    std::thread::spawn(move || {
        let _within = runtime.enter();
        peers.ask(&node, work)
    })
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().expect("a panic ends the daemon")
}

/// The reports of those nodes that answer. Each is told this node's.
fn poll(daemon: &Daemon) -> Vec<Report> {
    let own = daemon.report();
    let ask = |node: &str| in_background(daemon, node.into(), Work::Report(own.clone()));
    let asking: Vec<_> = daemon.local.partners().into_iter().map(ask).collect();
    asking.into_iter().flat_map(join).collect()
}

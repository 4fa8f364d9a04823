//! What a node does about its role unasked: it looks for a new primary whenever a link is missing,
//! and finishes whatever a crash or a failure has cut short.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use twinlog_cluster::{
    Effect, FenceReason, Phase, Routine, Runtime, conclude_rejoin, on_reports, perform_all,
};
use twinlog_journal::Epoch;

use super::{Executor, poll, roles};
use crate::{Daemon, offline};

const ROUND: Duration = Duration::from_secs(1);
/// A store that comes back is writable until its fence is raised.
const RETRY: Duration = Duration::from_millis(200);
/// A reservation costs its store something, such as the WAL that a slot keeps.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Default)]
struct Watch {
    /// The epoch whose history this node's has been compared with.
    compared: Option<Epoch>,
}

/// Runs until the daemon stops.
pub(crate) async fn watch(daemon: Arc<Daemon>) {
    let mut watch = Watch::default();
    while daemon.require_running().is_ok() {
        let pause = block_in_place(|| watch.round(&daemon));
        let _ = tokio::time::timeout(pause, daemon.news.notified()).await;
    }
}

/// A node that runs no group has nothing else that would notice its disk being mounted over the fence.
pub(crate) async fn fence_late_disks(daemon: Arc<Daemon>) {
    let is_done = || {
        let _alone = daemon.role_change.try_lock()?;
        let role = daemon.role();
        let is_idle = matches!(role.phase, Phase::Deposed | Phase::Stateless);
        Some(!is_idle || offline::fence_directories(&role, &daemon.local, &*daemon.stores))
    };
    while daemon.require_running().is_ok() && block_in_place(is_done) != Some(true) {
        tokio::time::sleep(offline::RETRY).await;
    }
}

impl Watch {
    /// Returns how long to wait for the next.
    fn round(&mut self, daemon: &Daemon) -> Duration {
        let Some(number) = finish_what_is_owed(daemon) else {
            return RETRY;
        };
        let is_in_touch = daemon.active().is_some_and(|active| active.is_in_touch());
        if is_in_touch && daemon.role().phase != Phase::Primary(Some(FenceReason::Unconfirmed)) {
            return ROUND;
        }
        // Without the lock, since a node that does not answer takes seconds.
        let reports = poll(daemon);
        let executor = &mut Executor::locked(daemon);
        if executor.change().number != number || daemon.require_running().is_err() {
            return RETRY;
        }
        if let Err(failure) = perform_all(executor, on_reports(&executor.view(), &reports)) {
            tracing::error!("{}", failure.message);
            return ROUND;
        }
        if !executor.change().is_reconciled && executor.reconcile().is_err() {
            return RETRY;
        }
        let role = daemon.role();
        if role.phase == Phase::Deposed
            && self.compared.as_ref() != Some(&role.epoch)
            && let Ok(fork) = roles::find_fork(daemon)
        {
            if fork.own_entries > 0 {
                executor.change().diverged.raise(format!(
                    "this node has journaled changes that the primary {} does not know. Nothing \
                     here is overwritten; `twinlog rejoin` saves them",
                    role.epoch.primary
                ));
            }
            self.compared = Some(role.epoch);
        }
        ROUND
    }
}

/// Each part reports its own failure. Returns how many requests have had the lock.
fn finish_what_is_owed(daemon: &Daemon) -> Option<u64> {
    let executor = &mut Executor::locked(daemon);
    daemon.require_running().ok()?;
    let change = executor.change();
    change
        .reserved
        .take_if(|(since, _)| since.elapsed() > RESERVATION_TIMEOUT);
    let is_reconciled =
        (change.is_reconciled && !daemon.is_in_doubt()) || executor.reconcile().is_ok();
    // It does not wait for a store that cannot be fenced.
    if executor.are_hooks_due() {
        let _ = perform_all(executor, vec![Effect::Call(Routine::MakeWay)]);
    }
    if is_reconciled && executor.are_hooks_due() {
        let _ = perform_all(executor, vec![Effect::Call(Routine::StartApplication)]);
    }
    let _ = perform_all(executor, conclude_rejoin(&executor.view()));
    Some(executor.change().number)
}

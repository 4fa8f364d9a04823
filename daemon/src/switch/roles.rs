//! Ends one role, converts the node's state, and begins the next.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use twinlog_cluster::{
    Fork, Phase, RoleEffect, Runtime, Stop, fence_message, perform_all, reconcile,
};
use twinlog_journal::Sequence;
use twinlog_problems::Failure;
use twinlog_replicator::{Cause, Served, Start, TimelineHistory};

use super::{Executor, peers};
use crate::Daemon;
use crate::active_role::{ActiveRole, Writes};
use crate::protocol::Work;

/// A role's threads end within moments, unless a disk or a server hangs.
const SLOW_END: Duration = Duration::from_secs(60);

impl Executor<'_> {
    /// Also shows how the node stands after that.
    pub(crate) fn reconcile(&mut self) -> Result<(), Failure> {
        let daemon = self.daemon;
        let reconciled = perform_all(self, reconcile(&self.view()));
        self.promoted = None;
        if daemon.is_in_doubt() {
            // A failure comes again, and is reported then.
            let _ = daemon.active().map(|active| active.set_fenced(true));
        }
        let change = self.change();
        change.is_reconciled = reconciled.is_ok();
        match &reconciled {
            Ok(()) => change.stalled.clear(),
            // A daemon that cannot start says why as it exits.
            Err(_) if change.is_starting && daemon.active().is_none() => {}
            Err(failure) => change.stalled.raise(stalled(&failure.message)),
        }
        let role = daemon.role();
        match fence_message(&role) {
            Some(message) => change.fenced.raise(message),
            None => change.fenced.clear(),
        }
        if role.phase != Phase::Deposed {
            change.diverged.clear();
        }
        if role.starts_after.is_none() && !matches!(role.stop, Stop::Owed { .. }) {
            self.show_hook_failure(None);
        }
        // A primary whose daemon cannot start is left to `twinlog release`.
        if !role.takes_writes() || daemon.is_in_doubt() {
            if let Err(failure) = self.stop_units() {
                tracing::warn!("{}", failure.message);
            }
        } else if daemon
            .active()
            .is_some_and(|it| it.writes() == Writes::Taken)
        {
            self.start_units();
        }
        reconciled
    }

    pub(super) fn perform_on_role(&mut self, effect: RoleEffect) -> Result<(), Failure> {
        let next = self.daemon.role_in(&self.daemon.role().epoch);
        match effect {
            RoleEffect::End => self.end_role(),
            RoleEffect::Promote { is_complete } => {
                let mut stores = match self.change().reserved.take() {
                    Some((_, reserved)) => reserved,
                    None => next.stores(),
                };
                next.promote(&mut stores, is_complete)?;
                self.promoted = Some(stores);
            }
            RoleEffect::Demote => next.demote()?,
            RoleEffect::Rejoin { folder, forks } => next.rejoin(&folder, &forks)?,
            RoleEffect::ForgetOtherRole => {
                if let Err(failure) = next.forget_other_role() {
                    tracing::warn!("{}", failure.message);
                }
            }
            RoleEffect::ForgetRenumbered => {
                next.forget_audits(|kind| kind.facts().is_renumbered)?
            }
            RoleEffect::FenceStores => next.fence_stores()?,
            RoleEffect::Begin {
                is_fenced,
                rejoin_folder,
            } => self.begin_role(next, is_fenced, rejoin_folder)?,
        }
        Ok(())
    }

    fn begin_role(
        &mut self,
        mut next: ActiveRole,
        is_fenced: bool,
        rejoin_folder: Option<String>,
    ) -> Result<(), Failure> {
        let daemon = self.daemon;
        let stores = self.promoted.take().unwrap_or_else(|| next.stores());
        let accepted = &self.change().accepted;
        let mut started = next.start(stores, |kind| Start {
            is_accepted: accepted.contains(&kind),
            is_fenced,
            rejoin_folder: rejoin_folder.clone(),
        });
        // A first primary must have recorded its role before a backup can remember it as that.
        if started.is_ok() && !daemon.is_settled() {
            started = daemon.record(daemon.role());
        }
        let active = Arc::new(next);
        if started.is_err() {
            let _ = active.stop();
            self.join(active);
            return started;
        }
        let name = &daemon.local.name;
        let number = active.node.epoch.number.0;
        if active.is_primary() {
            tracing::info!("{name} is the primary, in epoch {number}");
        } else {
            tracing::info!(
                "{name} is a backup of {}, in epoch {number}",
                active.node.primary.name
            );
        }
        let served = Served {
            groups: active.groups.clone(),
            node: Arc::clone(&active.node),
        };
        daemon.served.send_replace(Some(served));
        daemon.active.send_replace(Some(active));
        Ok(())
    }

    fn end_role(&mut self) {
        let Some(active) = self.daemon.active.send_replace(None) else {
            return;
        };
        self.daemon.served.send_replace(None);
        for outcome in [active.set_fenced(true), active.stop()] {
            if let Err(failure) = outcome {
                tracing::warn!("{}", failure.message);
            }
        }
        self.join(active);
    }

    /// It waits for as long as that takes, since a journal must never have two owners.
    fn join(&mut self, active: Arc<ActiveRole>) {
        let alarm = &self.change().stalled;
        let (joining, joined) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                if joined.recv_timeout(SLOW_END) == Err(mpsc::RecvTimeoutError::Timeout) {
                    alarm.raise(stalled(
                        "the work of its last role does not end; check its stores",
                    ));
                }
            });
            active.join();
            drop(joining);
        });
    }
}

fn stalled(reason: &str) -> String {
    format!("this node cannot take up its role: {reason}. It keeps trying")
}

/// The caller holds `role_change`, so no group is opened meanwhile.
pub(super) fn find_fork(daemon: &Daemon) -> Result<Fork, Failure> {
    let epoch = daemon.role().epoch;
    let theirs: BTreeMap<String, TimelineHistory> =
        peers(daemon).ask(&epoch.primary, Work::Histories)?;
    let active = daemon.active();
    let found = daemon.role_in(&epoch).each_group(|name, group| {
        let mut open = active.iter().flat_map(|active| active.backups());
        let last = match open.find(|backup| backup.name() == name) {
            Some(backup) => backup.uplink.received(),
            None if group.0.exists() => group.last_entry()?,
            None => Sequence::NONE,
        };
        let fork = group.fork(last, &theirs.get(name).cloned().unwrap_or_default())?;
        Ok((fork, last.since(fork)))
    })?;
    Ok(Fork {
        own_entries: found.values().map(|(_, own)| own).sum(),
        shared: found
            .into_iter()
            .map(|(name, (fork, _))| (name, fork))
            .collect(),
        folder: Cause::rejoin_folder(),
    })
}

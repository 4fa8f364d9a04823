//! What a node does about its role unasked: it looks for a new primary whenever a link is missing,
//! and finishes whatever a crash or a failure has cut short.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::task::block_in_place;
use twinlog_replicator::{Alarm, Code, Group, Hold, Phase, Term};

use super::{Daemon, Turn};
use crate::failure::{Exit, Failure};
use crate::switch;

const ROUND: Duration = Duration::from_secs(1);
/// A database that comes back is writable until its fence is raised.
const RETRY: Duration = Duration::from_millis(200);
/// A reserved slot keeps WAL.
const RESERVATION: Duration = Duration::from_secs(600);
const FITNESS_EVERY: Duration = Duration::from_secs(5);

struct Watch {
    daemon: Arc<Daemon>,
    /// The term whose history this node's has been compared with.
    compared: Option<Term>,
    /// When the servers were last checked, and in which term.
    checked: Option<(Instant, Term, Vec<Alarm>)>,
}

/// Runs until the daemon stops.
pub(super) async fn keep(daemon: Arc<Daemon>) {
    let mut watch = Watch {
        daemon,
        compared: None,
        checked: None,
    };
    while watch.daemon.require_running().is_ok() {
        let pause = if block_in_place(|| watch.round()) {
            ROUND
        } else {
            RETRY
        };
        let _ = tokio::time::timeout(pause, watch.daemon.news.notified()).await;
    }
}

impl Watch {
    /// False if something has failed.
    fn round(&mut self) -> bool {
        let daemon = Arc::clone(&self.daemon);
        let Some(number) = self.mend() else {
            return false;
        };
        let is_in_touch = daemon
            .duty()
            .is_some_and(|duty| duty.groups.iter().all(Group::is_in_touch));
        if is_in_touch && daemon.role().phase != Phase::Primary(Some(Hold::Unconfirmed)) {
            self.check_fitness();
            return true;
        }
        let reports = switch::poll(&daemon);
        let mut turn = daemon.turn.lock();
        if turn.number != number || daemon.require_running().is_err() {
            return false;
        }
        if let Err(failure) = daemon.hear(&mut turn, &reports) {
            tracing::error!("{}", failure.message);
            return true;
        }
        if !turn.is_conformed && daemon.conform(&mut turn).is_err() {
            return false;
        }
        self.look_for_divergence(&turn);
        true
    }

    /// Returns the turn's number.
    fn mend(&self) -> Option<u64> {
        let daemon = &self.daemon;
        let mut turn = self.daemon.turn.lock();
        daemon.require_running().ok()?;
        turn.reserved
            .take_if(|(since, _)| since.elapsed() > RESERVATION);
        // Each reports its own failure.
        if !turn.is_conformed || daemon.is_in_doubt.load(Ordering::Relaxed) {
            let _ = daemon.conform(&mut turn);
        }
        if turn.is_conformed && !turn.start_has_failed {
            let _ = switch::start_application(daemon, &mut turn);
        }
        let _ = switch::conclude_rejoin(daemon);
        Some(turn.number)
    }

    fn look_for_divergence(&mut self, turn: &Turn) {
        let role = self.daemon.role();
        if role.phase == Phase::Deposed
            && self.compared.as_ref() != Some(&role.term)
            && let Ok(fork) = switch::Fork::find(&self.daemon)
        {
            if fork.own_entries > 0 {
                turn.diverged.raise(format!(
                    "this node has journaled changes that the primary {} does not know. Nothing \
                     here is overwritten; `twinlog rejoin` saves them",
                    role.term.primary
                ));
            }
            self.compared = Some(role.term);
        }
    }

    /// So that a server which could not be a primary's is named before the day that it is needed.
    fn check_fitness(&mut self) {
        let Some(duty) = self.daemon.duty().filter(|duty| !duty.is_primary()) else {
            return;
        };
        let term = &duty.node.term;
        let alarms = || {
            duty.backups()
                .take(1)
                .map(|backup| backup.problems().alarm(Code::NotPromotable))
                .collect()
        };
        self.checked.take_if(|(_, checked, _)| checked != term);
        if self
            .checked
            .as_ref()
            .is_some_and(|(at, ..)| at.elapsed() < FITNESS_EVERY)
        {
            return;
        }
        let (at, _, alarms) = self
            .checked
            .get_or_insert_with(|| (Instant::now(), term.clone(), alarms()));
        *at = Instant::now();
        match duty.each_database(|database| database.require_fit()) {
            Ok(_) => alarms.iter().for_each(Alarm::clear),
            Err(Failure {
                exit: Exit::Usage,
                message,
            }) => alarms.iter().for_each(|alarm| {
                alarm.raise(format!(
                    "{} could not be the primary: {message}",
                    duty.node.name
                ))
            }),
            // Apply reports a server that is down.
            Err(_) => {}
        }
    }
}

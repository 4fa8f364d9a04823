//! What all parts of a running daemon share: its recorded role, and the groups that run in it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch::Sender};
use twinlog_alerts::{Alerts, Watched};
use twinlog_cluster::{FenceReason, Intent, Phase, Report, Role};
use twinlog_config::LocalNode;
use twinlog_journal::Epoch;
use twinlog_problems::{Alarm, Code, Failure, Problems};
use twinlog_replicator::{Cancel, GroupDir, Key, Served, StoreKind};
use twinlog_state::{EventKind, EventLog};

use crate::active_role::{ActiveRole, Writes};
use crate::process;
use crate::rehearsal::Rehearsal;
use crate::state_dir::{StateDir, read_role};
use crate::stores::{SharedStore, Stores};

/// All that a daemon is given.
pub struct Setup {
    pub local: LocalNode,
    pub key: Key,
    pub stores: Arc<dyn Stores>,
}

/// Its locks are taken in the order in which they stand here.
pub(crate) struct Daemon {
    /// Held for every change of role.
    pub(crate) role_change: Mutex<RoleChange>,
    pub(crate) intent: Mutex<Intent>,
    role: Mutex<Role>,
    /// False until a first start has succeeded. One that is refused settles no role, so that
    /// `first_primary` can still be corrected.
    is_settled: AtomicBool,
    /// After a crash, it might find another role on the disk than this one. Until that is mended it takes none up.
    is_in_doubt: AtomicBool,
    /// Empty between two roles, and on a node that is neither the primary nor a backup.
    pub(crate) active: Sender<Option<Arc<ActiveRole>>>,
    pub(crate) served: Sender<Option<Served>>,
    /// Another node may know of a new epoch.
    pub(crate) news: Notify,
    /// The last epoch that another node has told of, and that was later than this node's.
    pub(crate) later_epoch: Mutex<Option<Epoch>>,
    pub(crate) last_rehearsal: Mutex<Option<Rehearsal>>,
    pub(crate) local: LocalNode,
    pub(crate) key: Key,
    pub(crate) stores: Arc<dyn Stores>,
    state_dir: StateDir,
    pub(crate) cancel: Cancel,
    pub(crate) problems: Problems,
    pub(crate) event_log: EventLog,
    pub(crate) alerts: Arc<Alerts>,
}

/// What only the holder of the right to change the node's role may touch.
pub(crate) struct RoleChange {
    /// Counts the requests that have had it, each of which outdates what was heard before.
    pub(crate) number: u64,
    /// What the node does is known to match its role.
    pub(crate) is_reconciled: bool,
    /// These three are for the daemon's first role.
    pub(crate) is_starting: bool,
    pub(crate) accepted: Vec<StoreKind>,
    pub(crate) fence_on_promotion: Option<FenceReason>,
    /// The stores that have prepared for a promotion, and since when.
    pub(crate) reserved: Option<(Instant, Vec<SharedStore>)>,
    pub(crate) shows_writes: bool,
    /// What the flag was last set to.
    pub(crate) shown_writes: Option<bool>,
    /// When an owed hook last failed, and how long it is not tried unasked.
    pub(crate) hook_retry: Option<(Instant, Duration)>,
    pub(crate) hook_failed: Alarm,
    pub(crate) diverged: Alarm,
    pub(crate) fenced: Alarm,
    pub(crate) stalled: Alarm,
}

impl Daemon {
    /// It runs no group yet.
    pub(crate) async fn open(Setup { local, key, stores }: Setup) -> Result<Self, Failure> {
        let (state_dir, stored) = StateDir::lock(&local).await?;
        let problems = Problems::of_node(&local.name);
        let role_change = RoleChange {
            number: 0,
            is_reconciled: false,
            is_starting: false,
            accepted: Vec::new(),
            fence_on_promotion: None,
            reserved: None,
            shows_writes: false,
            shown_writes: None,
            hook_retry: None,
            hook_failed: problems.alarm(Code::HookFailed),
            diverged: problems.alarm(Code::Diverged),
            fenced: problems.alarm(Code::Fenced),
            stalled: problems.alarm(Code::SwitchStalled),
        };
        Ok(Self {
            role_change: Mutex::new(role_change),
            intent: Mutex::default(),
            is_settled: AtomicBool::new(stored.is_some()),
            role: Mutex::new(match stored {
                Some(role) => role.restarted(&process::boot_id()),
                None => first_role(&local, &[]),
            }),
            is_in_doubt: AtomicBool::new(false),
            active: Sender::default(),
            served: Sender::default(),
            news: Notify::new(),
            later_epoch: Mutex::default(),
            last_rehearsal: Mutex::new(Rehearsal::load(&local)),
            cancel: Cancel::default(),
            event_log: EventLog::open(&local.state_dir),
            alerts: Alerts::open(&local),
            local,
            key,
            stores,
            state_dir,
            problems,
        })
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.is_settled.load(Ordering::Relaxed)
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Ordering::Relaxed)
    }

    /// It is not recorded.
    pub(crate) fn assume(&self, role: Role) {
        *self.role.lock() = role;
    }

    pub(crate) fn require_running(&self) -> Result<(), Failure> {
        if self.cancel.is_stopping() {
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

    /// Durable on return. The caller holds `role_change`.
    pub(crate) fn record(&self, role: Role) -> Result<(), Failure> {
        if !self.local.config.nodes.contains_key(&role.epoch.primary) {
            let file = self.local.config.file.display();
            return Err(Failure::usage(format!(
                "the primary is {}, but {file} has no such node; put it back",
                role.epoch.primary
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
        self.assume(role);
        self.is_settled.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// For `twinlog history`, and the log.
    pub(crate) fn note(&self, event: String) {
        tracing::info!("{event}");
        self.event_log.record(EventKind::Switch, event, []);
    }

    pub(crate) fn active(&self) -> Option<Arc<ActiveRole>> {
        self.active.borrow().clone()
    }

    pub(crate) async fn until_active(&self) -> Arc<ActiveRole> {
        let mut active = self.active.subscribe();
        loop {
            if let Some(active) = active.borrow_and_update().clone() {
                return active;
            }
            let _ = active.changed().await;
        }
    }

    pub(crate) fn require_active(&self) -> Result<Arc<ActiveRole>, Failure> {
        self.active().ok_or_else(|| self.role().runs_nothing())
    }

    /// What this node would run under that epoch's primary, with no group open.
    pub(crate) fn role_in(&self, epoch: &Epoch) -> ActiveRole {
        ActiveRole::new(&self.local, &self.key, &self.stores, epoch)
    }

    pub(crate) fn is_blank(&self, role: &Role) -> bool {
        // It is asked several times a second, and each file that is read wakes the file system's watcher.
        let has_heard_nothing = || {
            !self.active().is_some_and(|active| active.has_followed())
                && self
                    .local
                    .groups()
                    .all(|(name, _)| GroupDir(self.local.group_directory(name)).is_blank())
        };
        !self.is_settled()
            || role.phase == Phase::Stateless
            || (role.phase == Phase::Backup && has_heard_nothing())
    }

    pub(crate) fn is_superseded(&self) -> bool {
        let later = self.later_epoch.lock().clone();
        later.is_some_and(|it| it.supersedes(&self.role().epoch))
    }

    pub(crate) fn report(&self) -> Report {
        // Read first: a takeover is recorded before its intent ends.
        let intent = *self.intent.lock();
        let role = self.role();
        Report {
            is_serving: role.takes_writes()
                && self.active().is_some_and(|it| it.writes() == Writes::Taken),
            ..role.report(self.is_blank(&role), intent)
        }
    }
}

/// For a node that has recorded none.
pub(crate) fn first_role(local: &LocalNode, reports: &[Report]) -> Role {
    Role::first(
        &local.name,
        &local.config.first_primary,
        &process::boot_id(),
        reports,
    )
}

impl Watched for Daemon {
    fn problems(&self) -> &Problems {
        &self.problems
    }

    fn group_problems(&self) -> Vec<Problems> {
        let active = self.active();
        let groups = active.iter().flat_map(|active| &active.groups);
        groups.map(|group| group.problems().clone()).collect()
    }

    fn role(&self) -> Role {
        self.role()
    }

    fn is_stopping(&self) -> bool {
        self.cancel.is_stopping()
    }
}

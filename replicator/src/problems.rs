//! What is wrong on this node right now. Each problem is logged once as it begins and ends.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Severity {
    /// Worth knowing. The copy is as good as ever.
    Notice,
    /// The copy is behind or at risk, and will mend once the cause is gone.
    Degraded,
    /// Replication has stopped.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    ApplyBlocked,
    ApplyFailed,
    AuditDifferences,
    AuditFailed,
    BackupChanged,
    BackupWritable,
    CaptureFailed,
    CheckpointFailed,
    ConfigMismatch,
    Deadlock,
    DeadlockResolved,
    DiskFull,
    Diverged,
    Fenced,
    Gap,
    HeldRetry,
    HookFailed,
    JournalDamaged,
    JournalLimit,
    JournalingError,
    NotPromotable,
    ObjectHeld,
    ObjectSpilled,
    Paused,
    PeerLost,
    StoreDown,
    SwitchStalled,
    SyncDegraded,
    Syncing,
    Unprotected,
}

impl Code {
    /// The name that users and their programs see.
    pub fn name(self) -> &'static str {
        self.describe().0
    }

    fn describe(self) -> (&'static str, Severity) {
        match self {
            Self::ApplyBlocked => ("apply-blocked", Severity::Degraded),
            Self::ApplyFailed => ("apply-failed", Severity::Failed),
            Self::AuditDifferences => ("audit-differences", Severity::Degraded),
            Self::AuditFailed => ("audit-failed", Severity::Notice),
            Self::BackupChanged => ("backup-changed", Severity::Degraded),
            Self::BackupWritable => ("backup-writable", Severity::Notice),
            Self::CaptureFailed => ("capture-failed", Severity::Failed),
            Self::CheckpointFailed => ("checkpoint-failed", Severity::Degraded),
            Self::ConfigMismatch => ("config-mismatch", Severity::Degraded),
            Self::Deadlock => ("deadlock", Severity::Degraded),
            Self::DeadlockResolved => ("deadlock-resolved", Severity::Notice),
            Self::DiskFull => ("disk-full", Severity::Degraded),
            Self::Diverged => ("diverged", Severity::Failed),
            Self::Fenced => ("fenced", Severity::Failed),
            Self::Gap => ("gap", Severity::Degraded),
            Self::HeldRetry => ("held-retry", Severity::Degraded),
            Self::HookFailed => ("hook-failed", Severity::Degraded),
            Self::JournalDamaged => ("journal-damaged", Severity::Degraded),
            Self::JournalLimit => ("journal-limit", Severity::Degraded),
            Self::JournalingError => ("journaling-error", Severity::Degraded),
            Self::NotPromotable => ("not-promotable", Severity::Notice),
            Self::ObjectHeld => ("object-held", Severity::Degraded),
            Self::ObjectSpilled => ("object-spilled", Severity::Degraded),
            Self::Paused => ("paused", Severity::Degraded),
            Self::PeerLost => ("peer-lost", Severity::Degraded),
            Self::StoreDown => ("store-down", Severity::Degraded),
            Self::SwitchStalled => ("switch-stalled", Severity::Failed),
            Self::SyncDegraded => ("sync-degraded", Severity::Degraded),
            Self::Syncing => ("syncing", Severity::Degraded),
            Self::Unprotected => ("unprotected", Severity::Degraded),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// Text, so that a code from a later release can be passed on.
    pub code: String,
    pub severity: Severity,
    pub node: String,
    /// Empty for a problem of the whole node.
    pub group: String,
    pub message: String,
}

impl Problem {
    pub fn is(&self, code: Code) -> bool {
        self.code == code.name()
    }
}

/// The problems of one group on this node, or of the node itself.
#[derive(Clone)]
pub struct Problems {
    node: String,
    group: String,
    raised: watch::Sender<BTreeMap<u64, Problem>>,
}

impl Problems {
    pub(crate) fn new(node: &str, group: &str) -> Self {
        Self {
            node: node.to_owned(),
            group: group.to_owned(),
            raised: watch::Sender::default(),
        }
    }

    pub fn of_node(node: &str) -> Self {
        Self::new(node, "")
    }

    /// What a line of the log begins with.
    fn subject(&self) -> String {
        if self.group.is_empty() {
            format!("node {}", self.node)
        } else {
            format!("group {}", self.group)
        }
    }

    /// A switch for one problem, at first off.
    pub fn alarm(&self, code: Code) -> Alarm {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Alarm {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            code,
            problems: self.clone(),
        }
    }

    pub fn list(&self) -> Vec<Problem> {
        self.raised.borrow().values().cloned().collect()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<BTreeMap<u64, Problem>> {
        self.raised.subscribe()
    }
}

pub struct Alarm {
    id: u64,
    code: Code,
    problems: Problems,
}

impl Alarm {
    /// One that no status shows.
    pub(crate) fn unseen(code: Code) -> Self {
        Problems::new("", "").alarm(code)
    }

    /// `message` gives the verdict, the reason, and what to do.
    pub fn raise(&self, message: String) {
        let (code, severity) = self.code.describe();
        if self.set(severity, &message) {
            let subject = self.problems.subject();
            match severity {
                Severity::Notice => tracing::info!("{subject}: {code}: {message}"),
                Severity::Degraded => tracing::warn!("{subject}: {code}: {message}"),
                Severity::Failed => tracing::error!("{subject}: {code}: {message}"),
            }
        }
    }

    /// Rewords a problem without logging it again, as for progress.
    pub fn update(&self, message: &str) {
        self.set(self.code.describe().1, message);
    }

    pub fn clear(&self) {
        let raised = &self.problems.raised;
        if raised.send_if_modified(|raised| raised.remove(&self.id).is_some()) {
            let subject = self.problems.subject();
            tracing::info!("{subject}: {}: cleared", self.code.name());
        }
    }

    /// Ends the problem, but keeps it in view as a notice: its cause may deserve a look.
    pub fn mark_mended(&self) {
        let raised = self.problems.raised.borrow().get(&self.id).cloned();
        if let Some(problem) = raised.filter(|problem| problem.severity > Severity::Notice) {
            tracing::info!("{}: {}: mended", self.problems.subject(), problem.code);
            self.set(Severity::Notice, &format!("mended: {}", problem.message));
        }
    }

    /// Whether anything changed.
    fn set(&self, severity: Severity, message: &str) -> bool {
        let problem = Problem {
            code: self.code.name().to_owned(),
            severity,
            node: self.problems.node.clone(),
            group: self.problems.group.clone(),
            message: message.to_owned(),
        };
        let set = |raised: &mut BTreeMap<_, _>| {
            raised.insert(self.id, problem.clone()).as_ref() != Some(&problem)
        };
        self.problems.raised.send_if_modified(set)
    }
}

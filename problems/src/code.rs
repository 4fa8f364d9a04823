//! Every kind of problem, in one table.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a problem means for the pair's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Severity {
    /// Worth knowing. The copy is as good as ever.
    Notice,
    /// The copy is behind or at risk, and will mend once the cause is gone.
    Degraded,
    /// Replication has stopped.
    Failed,
}

/// How loudly a problem is announced. It is stored: add no variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AlertLevel {
    Info,
    Warning,
    Error,
    Critical,
}

impl AlertLevel {
    pub const ALL: [Self; 4] = [Self::Info, Self::Warning, Self::Error, Self::Critical];

    pub fn name(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Error => "error",
            Self::Critical => "critical",
        }
    }
}

macro_rules! codes {
    ($($code:ident: $name:literal, $severity:ident, $level:ident, $hold_down_seconds:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $($code,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code,)*];

            /// The name that users and their programs see.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$code => $name,)*
                }
            }

            pub fn severity(self) -> Severity {
                match self {
                    $(Self::$code => Severity::$severity,)*
                }
            }

            pub fn level(self) -> AlertLevel {
                match self {
                    $(Self::$code => AlertLevel::$level,)*
                }
            }

            /// How long it must last to deserve an alert.
            pub fn hold_down(self) -> Duration {
                Duration::from_secs(match self {
                    $(Self::$code => $hold_down_seconds,)*
                })
            }
        }
    };
}

// The name, what it means for the health, the level of its alert, and the hold-down in seconds.
codes! {
    ApplyBlocked: "apply-blocked", Degraded, Warning, 10;
    ApplyFailed: "apply-failed", Failed, Critical, 3;
    AuditDifferences: "audit-differences", Degraded, Error, 0;
    AuditFailed: "audit-failed", Notice, Warning, 60;
    BackupChanged: "backup-changed", Degraded, Error, 0;
    BackupWritable: "backup-writable", Notice, Info, 0;
    CaptureBehind: "capture-behind", Degraded, Error, 0;
    CaptureFailed: "capture-failed", Failed, Critical, 3;
    CheckFailed: "check-failed", Notice, Warning, 0;
    CheckpointFailed: "checkpoint-failed", Degraded, Warning, 0;
    CommandFailed: "command-failed", Notice, Warning, 10;
    ConfigMismatch: "config-mismatch", Degraded, Error, 0;
    Deadlock: "deadlock", Degraded, Error, 0;
    DeadlockResolved: "deadlock-resolved", Notice, Info, 0;
    // The primary may have lost data, and only a switchover keeps the backup's.
    DiskFailed: "disk-failed", Degraded, Critical, 0;
    DiskFull: "disk-full", Degraded, Error, 0;
    Disputed: "disputed", Degraded, Error, 0;
    Diverged: "diverged", Failed, Critical, 0;
    Fenced: "fenced", Failed, Critical, 0;
    Gap: "gap", Degraded, Error, 0;
    HeldRetry: "held-retry", Degraded, Warning, 60;
    HistoryFailed: "history-failed", Notice, Warning, 0;
    HookFailed: "hook-failed", Degraded, Error, 0;
    JournalDamaged: "journal-damaged", Degraded, Error, 0;
    JournalLimit: "journal-limit", Degraded, Error, 0;
    JournaldFailed: "journald-failed", Notice, Warning, 10;
    JournalingError: "journaling-error", Degraded, Error, 0;
    Lag: "lag", Degraded, Warning, 0;
    MailFailed: "mail-failed", Notice, Warning, 10;
    MountLost: "mount-lost", Degraded, Error, 0;
    NotListening: "not-listening", Degraded, Error, 60;
    NotPromotable: "not-promotable", Notice, Warning, 0;
    ObjectHeld: "object-held", Degraded, Error, 0;
    ObjectSpilled: "object-spilled", Degraded, Warning, 60;
    Paused: "paused", Degraded, Info, 0;
    OutOfOrder: "out-of-order", Degraded, Warning, 10;
    PeerLost: "peer-lost", Degraded, Error, 3;
    PreparedTransaction: "prepared-transaction", Notice, Warning, 0;
    RestartNeeded: "restart-needed", Notice, Warning, 0;
    RestoreLimit: "restore-limit", Notice, Warning, 0;
    RoleChanged: "role-changed", Notice, Warning, 0;
    SavedLimit: "saved-limit", Notice, Warning, 0;
    StoreDown: "store-down", Degraded, Error, 3;
    SwitchStalled: "switch-stalled", Failed, Critical, 3;
    SyncDegraded: "sync-degraded", Degraded, Error, 0;
    Syncing: "syncing", Degraded, Warning, 60;
    Unprotected: "unprotected", Degraded, Error, 0;
    // It loses no change. A scan only finds one later.
    Unwatched: "unwatched", Notice, Info, 0;
}

impl Code {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.name() == name)
    }

    /// It happens, rather than lasts.
    pub fn is_event(self) -> bool {
        matches!(self, Self::DeadlockResolved | Self::RoleChanged)
    }
}

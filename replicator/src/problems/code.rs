//! Every kind of problem, in one table.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Severity {
    /// Worth knowing. The copy is as good as ever.
    Notice,
    /// The copy is behind or at risk, and will mend once the cause is gone.
    Degraded,
    /// Replication has stopped.
    Failed,
}

macro_rules! codes {
    ($($code:ident: $name:literal, $severity:ident, $hold_down_seconds:literal;)*) => {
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

            /// How long it must last to deserve an alert.
            pub fn hold_down(self) -> Duration {
                Duration::from_secs(match self {
                    $(Self::$code => $hold_down_seconds,)*
                })
            }
        }
    };
}

codes! {
    ApplyBlocked: "apply-blocked", Degraded, 10;
    ApplyFailed: "apply-failed", Failed, 3;
    AuditDifferences: "audit-differences", Degraded, 0;
    AuditFailed: "audit-failed", Notice, 60;
    BackupChanged: "backup-changed", Degraded, 0;
    BackupWritable: "backup-writable", Notice, 0;
    CaptureFailed: "capture-failed", Failed, 3;
    CheckpointFailed: "checkpoint-failed", Degraded, 0;
    CommandFailed: "command-failed", Notice, 10;
    ConfigMismatch: "config-mismatch", Degraded, 0;
    Deadlock: "deadlock", Degraded, 0;
    DeadlockResolved: "deadlock-resolved", Notice, 0;
    DiskFailed: "disk-failed", Degraded, 0;
    DiskFull: "disk-full", Degraded, 0;
    Disputed: "disputed", Degraded, 0;
    Diverged: "diverged", Failed, 0;
    Fenced: "fenced", Failed, 0;
    Gap: "gap", Degraded, 0;
    HeldRetry: "held-retry", Degraded, 60;
    HookFailed: "hook-failed", Degraded, 0;
    JournalDamaged: "journal-damaged", Degraded, 0;
    JournalLimit: "journal-limit", Degraded, 0;
    JournaldFailed: "journald-failed", Notice, 10;
    JournalingError: "journaling-error", Degraded, 0;
    Lag: "lag", Degraded, 0;
    MailFailed: "mail-failed", Notice, 10;
    NotPromotable: "not-promotable", Notice, 0;
    ObjectHeld: "object-held", Degraded, 0;
    ObjectSpilled: "object-spilled", Degraded, 60;
    Paused: "paused", Degraded, 0;
    PeerLost: "peer-lost", Degraded, 3;
    PreparedTransaction: "prepared-transaction", Notice, 0;
    RestartNeeded: "restart-needed", Notice, 0;
    RoleChanged: "role-changed", Notice, 0;
    SavedLimit: "saved-limit", Notice, 0;
    StoreDown: "store-down", Degraded, 3;
    SwitchStalled: "switch-stalled", Failed, 3;
    SyncDegraded: "sync-degraded", Degraded, 0;
    Syncing: "syncing", Degraded, 60;
    Unprotected: "unprotected", Degraded, 0;
    Unwatched: "unwatched", Notice, 0;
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

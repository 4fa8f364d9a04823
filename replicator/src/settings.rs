//! How a group is set up on one node.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{SalvageSettings, StoreKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HistorySettings {
    pub window: Duration,
    /// Absent, it is half of the disk.
    pub limit_bytes: Option<u64>,
}

#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub address: String,
}

/// How a group's changes get into the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    /// Each change is journaled, in the order in which it took effect.
    Journal,
    /// No change is journaled. The backups resync at intervals instead.
    Snapshot { every: Duration },
}

impl CaptureMode {
    /// How far behind the backups are on purpose.
    pub fn interval(self) -> Duration {
        match self {
            Self::Journal => Duration::ZERO,
            Self::Snapshot { every } => every,
        }
    }

    /// Whether a backup that has applied the journal has every change. If not, the primary has always
    /// moved on, and a comparison with it must allow for that.
    pub fn journals_changes(self) -> bool {
        match self {
            Self::Journal => true,
            Self::Snapshot { .. } => false,
        }
    }
}

/// Whether a write is acknowledged before a backup has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Asynchronous,
    /// With no timeout it never degrades.
    Synchronous {
        timeout: Option<Duration>,
    },
}

pub struct GroupSettings {
    pub name: String,
    /// Where the group keeps its journal and state.
    pub directory: PathBuf,
    pub backups: Vec<String>,
    /// The backup that feeds this one, for as long as it can.
    pub feeder: Option<Peer>,
    /// The backups that this one feeds.
    pub followers: Vec<String>,
    pub journal_limit_bytes: u64,
    pub stores: Vec<StoreKind>,
    pub history: Option<HistorySettings>,
    pub salvage: SalvageSettings,
    pub spill_limit_bytes: u64,
    pub spill_segment_bytes: u64,
    pub copy_bytes_per_second: Option<u64>,
    /// Absent, a backup applies continuously.
    pub apply_every: Option<Duration>,
    pub capture: CaptureMode,
    /// It journals both files and rows, and keeps them in one order.
    pub is_ordered: bool,
    /// A backup that is further behind is a problem.
    pub lag_limit: Duration,
    pub auto_repair: bool,
    pub delivery: Delivery,
}

/// Where the journal lies in a group's directory.
pub fn journal_directory(group_directory: &Path) -> PathBuf {
    group_directory.join("journal")
}

pub(crate) fn config_mismatch(peer: &str) -> String {
    format!(
        "the configuration of {peer} differs from this node's; \
         copy one file to all nodes and restart them"
    )
}

//! A group as it runs on one node, in either role.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use twinlog_journal::Epoch;

use crate::{Backup, Error, GroupStatus, Key, Primary};

/// What all groups on a node share.
pub struct Node {
    pub name: String,
    pub key: Key,
    pub epoch: Epoch,
    /// The name of the node that is primary.
    pub primary: String,
    pub primary_address: String,
    /// Equal on nodes whose configurations agree.
    pub config_digest: [u8; 32],
}

pub struct GroupSettings {
    pub name: String,
    /// Where the group keeps its journal and state.
    pub directory: PathBuf,
    pub backups: Vec<String>,
    pub journal_limit_bytes: u64,
    pub copy_bytes_per_second: Option<u64>,
    /// Absent, a backup applies continuously.
    pub apply_every: Option<Duration>,
}

/// Where the journal lies in a group's directory.
pub fn journal_directory(group_directory: &Path) -> PathBuf {
    group_directory.join("journal")
}

#[derive(Clone)]
pub enum Group {
    Primary(Arc<Primary>),
    Backup(Arc<Backup>),
}

impl Group {
    pub fn name(&self) -> &str {
        match self {
            Self::Primary(primary) => &primary.settings.name,
            Self::Backup(backup) => &backup.settings.name,
        }
    }

    pub fn status(&self) -> GroupStatus {
        match self {
            Self::Primary(primary) => primary.status(),
            Self::Backup(backup) => backup.status(),
        }
    }

    /// Returns once every change made before the call is applied on every backup.
    pub async fn wait(&self) {
        match self {
            Self::Primary(primary) => primary.wait().await,
            Self::Backup(backup) => backup.wait().await,
        }
    }

    pub async fn stop(&self) -> Result<(), Error> {
        match self {
            Self::Primary(primary) => primary.stop().await,
            Self::Backup(backup) => backup.stop().await,
        }
    }
}

pub(crate) fn config_mismatch(peer: &str) -> String {
    format!(
        "the configuration of {peer} differs from this node's; \
         copy one file to all nodes and restart them"
    )
}

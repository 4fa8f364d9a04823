//! A group as it runs on one node, in either role.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use twinlog_journal::{Sequence, StoreKind};

use crate::{Backup, Delivery, Error, GroupStatus, Key, Primary, SalvageSettings, Term};

#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub address: String,
}

/// What all groups on a node share, for as long as it has one role under one primary.
///
/// Whatever keeps a group's files open also holds this, as its last field. So when no one else
/// holds it, the groups can be opened again.
pub struct Node {
    pub name: String,
    pub(crate) key: Key,
    pub term: Term,
    pub primary: Peer,
    /// Equal on nodes whose configurations agree.
    pub(crate) config_digest: [u8; 32],
    /// How far each store of each group has applied, for objects that move between groups.
    applied: Mutex<HashMap<(String, StoreKind), Sequence>>,
    has_ended: watch::Sender<bool>,
}

impl Node {
    pub fn new(name: String, key: Key, term: Term, primary: Peer, config_digest: [u8; 32]) -> Self {
        Self {
            name,
            key,
            term,
            primary,
            config_digest,
            applied: Mutex::default(),
            has_ended: watch::Sender::default(),
        }
    }

    /// Drops every task and connection of the groups. To be called once they have stopped.
    pub fn end(&self) {
        self.has_ended.send_replace(true);
    }

    /// `None` if the role has ended first.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut has_ended = self.has_ended.subscribe();
        tokio::select! {
            biased;
            _ = has_ended.wait_for(|&has_ended| has_ended) => None,
            done = work => Some(done),
        }
    }

    pub(crate) fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let node = Arc::clone(self);
        tokio::spawn(async move { node.during(task).await });
    }

    /// `None` for a group that this node does not carry.
    pub(crate) fn applied(&self, group: &str, store: StoreKind) -> Option<Sequence> {
        self.applied.lock().get(&(group.to_owned(), store)).copied()
    }

    pub(crate) fn note_applied(&self, group: &str, store: StoreKind, applied: Sequence) {
        self.applied
            .lock()
            .insert((group.to_owned(), store), applied);
    }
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
    pub salvage: SalvageSettings,
    pub spill_limit_bytes: u64,
    pub spill_segment_bytes: u64,
    pub copy_bytes_per_second: Option<u64>,
    /// Absent, a backup applies continuously.
    pub apply_every: Option<Duration>,
    /// Present if no change is journaled, and the backups take copies instead.
    pub refresh_every: Option<Duration>,
    /// A backup that is further behind is a problem.
    pub lag_limit: Duration,
    pub auto_repair: bool,
    pub delivery: Delivery,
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

    /// Whether it has a link to its primary, or to each of its backups.
    pub fn is_in_touch(&self) -> bool {
        match self {
            Self::Primary(primary) => primary.is_in_touch(),
            Self::Backup(backup) => backup.is_in_touch(),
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

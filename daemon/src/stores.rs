//! A node's stores. The daemon knows them only by the store contract.

use std::collections::BTreeMap;
use std::path::PathBuf;

use twinlog_config::{GroupConfig, LocalNode};
use twinlog_journal::Sequence;
use twinlog_problems::Failure;
use twinlog_replicator::{
    ApplySettings, CaptureMode, Error, Key, Rules, SavedFile, Store, StoreGroup, StoreKind,
    StoreSettings,
};

/// More apply workers than this gain nothing on one disk.
const MOST_DEFAULT_WORKERS: usize = 8;

/// A running node, as its checks need it.
pub struct Checked<'a> {
    pub local: &'a LocalNode,
    pub key: &'a Key,
    pub primary: String,
    pub is_in_touch: bool,
    /// It changes whenever a backup's stores may have.
    pub applied_entries: u64,
    /// Nothing may be taken from an earlier look.
    pub is_thorough: bool,
}

/// What `twinlog check` would call one.
#[derive(Clone)]
pub struct Fault {
    /// It ends with the fix.
    pub message: String,
    /// The application would not work, or not be replicated, after a move to this node.
    pub is_fatal: bool,
}

/// Makes stores of each kind. The binary has the real ones, and the simulation a model.
pub trait Stores: Send + Sync {
    /// `groups` is this node's configuration of those in `settings`.
    fn make(
        &self,
        kind: StoreKind,
        groups: &[&GroupConfig],
        settings: StoreSettings,
    ) -> Box<dyn Store>;

    /// Lists the entries of a group's journal that follow `after`, as `twinlog journal show` would.
    fn save_journal(
        &self,
        local: &LocalNode,
        group: &str,
        after: Sequence,
        file: SavedFile<'_>,
    ) -> Result<(), Failure>;

    /// It is called often, and so must pace what is costly.
    fn find_faults(&self, _node: &Checked<'_>) -> Vec<Fault> {
        Vec::new()
    }

    /// Says that systemd keeps descriptors for the next daemon. It comes before any store is made.
    fn use_fd_store(&self) -> Result<(), Failure> {
        Ok(())
    }

    /// Says that every store has started. Whatever the last daemon left for another can go.
    fn on_started(&self, _takes_writes: bool) {}
}

/// One store, with the names of the groups that share it.
pub(crate) struct SharedStore {
    pub(crate) store: Box<dyn Store>,
    pub(crate) groups: Vec<String>,
}

impl SharedStore {
    pub(crate) fn failure(&self, error: Error) -> Failure {
        Failure::from(error).in_group(&self.groups[0])
    }

    /// What `all` has for each of its groups.
    pub(crate) fn of_each<T: Clone + Default>(&self, all: &BTreeMap<String, T>) -> Vec<T> {
        let of = |group| all.get(group).cloned().unwrap_or_default();
        self.groups.iter().map(of).collect()
    }
}

/// A group as its stores know it.
pub fn store_group(
    name: &str,
    directory: PathBuf,
    config: &GroupConfig,
    capture: CaptureMode,
) -> StoreGroup {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    StoreGroup {
        name: name.to_owned(),
        directory,
        capture,
        delivery: config.delivery,
        apply: ApplySettings {
            delayed: config.delayed,
            workers: config.workers.unwrap_or(cores.min(MOST_DEFAULT_WORKERS)),
            batch_size: config.batch_size,
            work_log_bytes: usize::try_from(config.work_log_bytes).unwrap_or(usize::MAX),
        },
    }
}

/// The stores of the groups in `local`. What is captured, and how, is for the configuration of `primary`
/// to say. They come in the order in which a backup starts them: databases first, so that a refusal leaves
/// no directory covered.
pub(crate) fn make_all(stores: &dyn Stores, local: &LocalNode, primary: &str) -> Vec<SharedStore> {
    let on_primary = |group: &str| &local.config.groups[group][primary];
    let group = |&(name, config): &(&str, &GroupConfig)| {
        store_group(
            name,
            local.group_directory(name),
            config,
            on_primary(name).capture,
        )
    };
    let everything = local.under(None);
    let mut all = Vec::new();
    for kind in StoreKind::ALL.into_iter().rev() {
        for groups in local.stores(kind) {
            let (names, configs): (Vec<_>, Vec<_>) = groups.iter().copied().unzip();
            let selections = names.iter().map(|name| on_primary(name).selection.clone());
            let sharers = everything
                .groups()
                .filter(|(_, config)| config.shares(configs[0], kind));
            let idle = sharers.filter(|(name, _)| !names.contains(name));
            let settings = StoreSettings {
                rules: Rules::new(kind, selections.collect()),
                groups: groups.iter().map(group).collect(),
                node_directory: local.state_dir.clone(),
                idle_directories: idle.map(|(name, _)| local.group_directory(name)).collect(),
                former_directories: local.former_group_directories(),
            };
            all.push(SharedStore {
                store: stores.make(kind, &configs, settings),
                groups: names.into_iter().map(String::from).collect(),
            });
        }
    }
    all
}

/// One that fails does not keep the others from their work. The first failure is returned.
pub(crate) fn each<T>(
    stores: impl IntoIterator<Item = SharedStore>,
    mut work: impl FnMut(&SharedStore) -> Result<T, Error>,
) -> Result<Vec<T>, Failure> {
    let each = |shared| work(&shared).map_err(|error| shared.failure(error));
    let outcomes: Vec<_> = stores.into_iter().map(each).collect();
    outcomes.into_iter().collect()
}

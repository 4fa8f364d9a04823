//! The configuration file: one for all nodes, checked in full before anything is started.

mod alerts;
mod database;
mod document;
mod group;
mod hooks;
pub mod key_file;
mod program;
mod read;
mod section;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use twinlog_problems::Failure;
use twinlog_replicator::{CaptureMode, Delivery, Selection, StoreKind};

pub use self::alerts::{AlertConfig, Email, Filter, Login, Smtp, Tls};
pub use self::database::{Database, DatabaseSyntax, Procedures};
pub use self::hooks::{Hooks, Program};
pub use self::program::Run;
use self::values::listed;
pub use self::values::{check_address, check_name, parse_duration};

pub struct Config {
    pub file: PathBuf,
    pub first_primary: String,
    pub key_file: PathBuf,
    pub hooks: Hooks,
    pub alerts: AlertConfig,
    pub nodes: BTreeMap<String, NodeConfig>,
    /// Each group's settings on each node that carries it.
    pub groups: BTreeMap<String, BTreeMap<String, GroupConfig>>,
    /// The groups as the file lists them. Where several would take an object, the first does.
    group_order: Vec<String>,
    /// A hash of the settings that all nodes must agree on. Addresses may differ, as through a tunnel.
    pub digest: [u8; 32],
}

#[derive(Clone)]
pub struct NodeConfig {
    pub address: String,
    pub state_dir: PathBuf,
    pub http: Option<String>,
    follows: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct GroupConfig {
    pub path: Option<PathBuf>,
    pub postgres: Option<Database>,
    pub selection: Selection,
    pub capture: CaptureMode,
    pub procedures: BTreeMap<String, Procedures>,
    pub delayed: bool,
    pub batch_size: usize,
    pub apply_every: Option<Duration>,
    /// Absent, it follows the number of cores.
    pub workers: Option<usize>,
    pub work_log_bytes: u64,
    pub journal_limit_bytes: u64,
    pub saved_limit_bytes: u64,
    pub spill_limit_bytes: u64,
    pub spill_segment_bytes: u64,
    pub copy_bytes_per_second: Option<u64>,
    pub audit_every: Duration,
    pub auto_repair: bool,
    pub history: Option<twinlog_replicator::HistorySettings>,
    pub delivery: Delivery,
}

/// The configuration as seen from the node that a command runs on.
#[derive(Clone)]
pub struct LocalNode {
    pub name: String,
    pub address: String,
    pub state_dir: PathBuf,
    pub config: Arc<Config>,
    /// Where it is given, the groups that this primary does not carry are left out.
    primary: Option<String>,
}

/// The key of a configuration that names none.
pub fn default_key_file(config_file: &Path) -> PathBuf {
    config_file.with_file_name("twinlog.key")
}

impl Config {
    pub fn load(file: &Path, syntax: DatabaseSyntax) -> Result<Self, Failure> {
        let bytes = fs::read(file).map_err(|cause| {
            let advice = match cause.kind() {
                io::ErrorKind::NotFound => "write one with `twinlog init`, or give --config",
                _ => "check --config, and run twinlog as a user who may read it",
            };
            let file = file.display();
            Failure::usage(format!(
                "cannot read the configuration {file}: {cause}; {advice}"
            ))
        })?;
        Self::parse(file, &bytes, syntax)
    }

    /// Relative paths start from the directory of `file`.
    pub fn parse(file: &Path, bytes: &[u8], syntax: DatabaseSyntax) -> Result<Self, Failure> {
        let absolute = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
        document::read(bytes, |top| read::config(&absolute, top, syntax))
            .map_err(|located| Failure::usage(format!("{}, {located}", file.display())))
    }

    /// The names of all groups, or just the one that the user has asked for.
    pub fn choose_groups<'a>(&'a self, wanted: Option<&'a str>) -> Result<Vec<&'a str>, Failure> {
        match wanted {
            None => Ok(self.group_order.iter().map(String::as_str).collect()),
            Some(name) if self.groups.contains_key(name) => Ok(vec![name]),
            Some(name) => Err(Failure::usage(format!(
                "there is no group named {name:?}; the groups are: {}",
                listed(&self.group_order)
            ))),
        }
    }

    /// The nodes that carry any of `groups`, sorted by name.
    pub fn carriers<'a>(&self, groups: impl IntoIterator<Item = &'a str>) -> Vec<&str> {
        let nodes = groups.into_iter().flat_map(|name| self.groups[name].keys());
        let nodes: BTreeSet<_> = nodes.map(String::as_str).collect();
        nodes.into_iter().collect()
    }

    /// Every group's settings on every node.
    pub fn all_groups(&self) -> impl Iterator<Item = &GroupConfig> {
        self.groups.values().flat_map(BTreeMap::values)
    }

    /// A group that applies or copies at intervals is behind by that much on purpose.
    pub fn lag_limit(&self, group: &str) -> Duration {
        let intervals = self.groups[group]
            .values()
            .map(|config| config.apply_every.unwrap_or_default() + config.capture.interval());
        self.alerts.lag + intervals.max().unwrap_or_default()
    }

    /// The backup that feeds `node` in a group. `None` if the primary does.
    pub fn feeder(&self, group: &str, node: &str, primary: &str) -> Option<&str> {
        let next = |name: &&str| {
            self.nodes[*name]
                .follows
                .as_deref()
                .filter(|next| *next != primary && self.groups[group].contains_key(*next))
        };
        // Nodes may follow each other in a ring, as long as one of them is the primary.
        let mut chain = std::iter::successors(next(&node), next);
        let is_ring = chain.nth(self.nodes.len()).is_some();
        if is_ring { None } else { next(&node) }
    }

    /// With no name, the node is known by its host name, with or without the domain.
    pub fn into_local(self, name: Option<&str>) -> Result<LocalNode, Failure> {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let host = host.to_string_lossy();
        let short = host.split('.').next().unwrap_or_default();
        let found = match name {
            Some(name) => self.nodes.get_key_value(name),
            None => [&*host, short].into_iter().find_map(|host| {
                let mut nodes = self.nodes.iter();
                nodes.find(|(name, _)| name.eq_ignore_ascii_case(host))
            }),
        };
        let Some((name, node)) = found else {
            let file = self.file.display();
            let nodes = listed(self.nodes.keys());
            let given = name.map_or(format!("this host's name, {host:?},"), |n| format!("{n:?}"));
            return Err(Failure::usage(format!(
                "{given} is not a node in {file}; give --node with one of: {nodes}"
            )));
        };

        Ok(LocalNode {
            name: name.clone(),
            address: node.address.clone(),
            state_dir: node.state_dir.clone(),
            config: Arc::new(self),
            primary: None,
        })
    }
}

impl GroupConfig {
    pub fn has(&self, kind: StoreKind) -> bool {
        self.shares(self, kind)
    }

    /// Whether the two plainly name one directory, or one database.
    pub fn shares(&self, other: &Self, kind: StoreKind) -> bool {
        match kind {
            StoreKind::Files => self.path.is_some() && self.path == other.path,
            StoreKind::Tables => match (&self.postgres, &other.postgres) {
                (Some(own), Some(other)) => own.server == other.server && own.name == other.name,
                _ => false,
            },
        }
    }
}

impl LocalNode {
    /// The groups that this node carries.
    pub fn groups(&self) -> impl Iterator<Item = (&str, &GroupConfig)> {
        self.config.group_order.iter().filter_map(|name| {
            let carriers = &self.config.groups[name];
            match &self.primary {
                Some(primary) if !carriers.contains_key(primary) => None,
                _ => Some((name.as_str(), carriers.get(&self.name)?)),
            }
        })
    }

    /// The other nodes that carry any of those.
    pub fn partners(&self) -> Vec<&str> {
        let mut nodes = self.config.carriers(self.groups().map(|(name, _)| name));
        nodes.retain(|node| *node != self.name);
        nodes
    }

    /// For each directory or database, the groups that name it.
    pub fn stores(&self, kind: StoreKind) -> Vec<Vec<(&str, &GroupConfig)>> {
        let mut stores = Vec::<Vec<(&str, &GroupConfig)>>::new();
        for (name, config) in self.groups().filter(|(_, config)| config.has(kind)) {
            match stores
                .iter_mut()
                .find(|store| store[0].1.shares(config, kind))
            {
                Some(store) => store.push((name, config)),
                None => stores.push(vec![(name, config)]),
            }
        }
        stores
    }

    /// The names of all of them, or just the one that the user has asked for.
    pub fn choose_groups(&self, wanted: Option<&str>) -> Result<Vec<&str>, Failure> {
        let all: Vec<_> = self.groups().map(|(name, _)| name).collect();
        let Some(wanted) = wanted else {
            return Ok(all);
        };
        match all.iter().find(|name| **name == wanted) {
            Some(name) => Ok(vec![name]),
            None => Err(Failure::usage(format!(
                "{} carries no group named {wanted:?}; its groups are: {}",
                self.name,
                listed(all)
            ))),
        }
    }

    /// What groups that this node no longer carries have left behind.
    pub fn former_group_directories(&self) -> Vec<PathBuf> {
        let found = fs::read_dir(self.state_dir.join("groups"))
            .into_iter()
            .flatten()
            .flatten();
        let is_former = |path: &PathBuf| {
            self.groups()
                .all(|(name, _)| self.group_directory(name) != *path)
        };
        found.map(|entry| entry.path()).filter(is_former).collect()
    }

    /// The files that the daemon needs whatever state its stores are in, each with what it is.
    pub fn own_files(&self) -> [(&str, &Path); 4] {
        [
            ("the configuration", &self.config.file),
            ("the key", &self.config.key_file),
            ("the daemon's output", Path::new("/proc/self/fd/1")),
            ("the daemon's log", Path::new("/proc/self/fd/2")),
        ]
    }

    /// The same node, with only the groups that `primary` carries too, or else with all.
    #[must_use]
    pub fn under(&self, primary: Option<&str>) -> Self {
        Self {
            primary: primary.map(String::from),
            ..self.clone()
        }
    }

    pub fn group_directory(&self, group: &str) -> PathBuf {
        self.state_dir.join("groups").join(group)
    }
}

#[cfg(test)]
mod tests;

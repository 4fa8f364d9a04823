//! The configuration file: one for all nodes, checked whole before anything is started.

mod alerts;
mod document;
mod group;
mod hooks;
mod read;
mod selection;
mod sharing;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use twinlog_journal::StoreKind;
use twinlog_postgres::{Procedures, Target};
use twinlog_replicator::{Delivery, Selection};

pub(crate) use self::alerts::{AlertConfig, Email, Login, Smtp, Tls};
pub(crate) use self::hooks::{Hooks, Program};
pub(crate) use self::values::{check_address, check_name, parse_duration};
use crate::failure::Failure;

pub(crate) struct Config {
    pub(crate) file: PathBuf,
    pub(crate) first_primary: String,
    pub(crate) key_file: PathBuf,
    pub(crate) hooks: Hooks,
    pub(crate) alerts: AlertConfig,
    pub(crate) nodes: BTreeMap<String, NodeConfig>,
    /// Each group's settings on each node that carries it.
    pub(crate) groups: BTreeMap<String, BTreeMap<String, GroupConfig>>,
    /// The groups as the file lists them. Where several would take an object, the first does.
    group_order: Vec<String>,
    /// Of all that the nodes must agree on. Addresses may differ, as through a tunnel.
    pub(crate) digest: [u8; 32],
}

#[derive(Clone)]
pub(crate) struct NodeConfig {
    pub(crate) address: String,
    pub(crate) state_dir: PathBuf,
    pub(crate) http: Option<String>,
    follows: Option<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct GroupConfig {
    pub(crate) path: Option<PathBuf>,
    pub(crate) postgres: Option<Target>,
    pub(crate) selection: Selection,
    /// Present if snapshots are taken.
    pub(crate) refresh_every: Option<Duration>,
    pub(crate) procedures: BTreeMap<String, Procedures>,
    pub(crate) delayed: bool,
    pub(crate) batch_size: usize,
    pub(crate) apply_every: Option<Duration>,
    /// Absent, it follows the number of cores.
    pub(crate) workers: Option<usize>,
    pub(crate) work_log_bytes: u64,
    pub(crate) journal_limit_bytes: u64,
    pub(crate) saved_limit_bytes: u64,
    pub(crate) spill_limit_bytes: u64,
    pub(crate) spill_segment_bytes: u64,
    pub(crate) copy_bytes_per_second: Option<u64>,
    pub(crate) audit_every: Duration,
    pub(crate) auto_repair: bool,
    pub(crate) delivery: Delivery,
}

/// The configuration as seen from the node that a command runs on.
#[derive(Clone)]
pub(crate) struct LocalNode {
    pub(crate) name: String,
    pub(crate) address: String,
    pub(crate) state_dir: PathBuf,
    pub(crate) config: Arc<Config>,
    /// Where it is given, the groups that this primary does not carry are left out.
    pub(crate) under: Option<String>,
}

/// The key of a configuration that names none.
pub(crate) fn default_key_file(config_file: &Path) -> PathBuf {
    config_file.with_file_name("twinlog.key")
}

impl Config {
    pub(crate) fn load(file: &Path) -> Result<Self, Failure> {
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
        Self::parse(file, &bytes)
    }

    /// Relative paths start from the directory of `file`.
    pub(crate) fn parse(file: &Path, bytes: &[u8]) -> Result<Self, Failure> {
        let absolute = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
        document::read(bytes, |top| read::config(&absolute, top))
            .map_err(|located| Failure::usage(format!("{}, {located}", file.display())))
    }

    /// The names of all groups, or just the one that the user has asked for.
    pub(crate) fn choose_groups<'a>(
        &'a self,
        wanted: Option<&'a str>,
    ) -> Result<Vec<&'a str>, Failure> {
        match wanted {
            None => Ok(self.group_order.iter().map(String::as_str).collect()),
            Some(name) if self.groups.contains_key(name) => Ok(vec![name]),
            Some(name) => Err(Failure::usage(format!(
                "there is no group named {name:?}; the groups are: {}",
                listed(&self.group_order)
            ))),
        }
    }

    /// A group that applies or copies at intervals is behind by that much on purpose.
    pub(crate) fn lag_limit(&self, group: &str) -> Duration {
        let intervals = self.groups[group].values().map(|config| {
            config.apply_every.unwrap_or_default() + config.refresh_every.unwrap_or_default()
        });
        self.alerts.lag + intervals.max().unwrap_or_default()
    }

    /// The backup that feeds `node` in a group. `None` if the primary does.
    pub(crate) fn feeder(&self, group: &str, node: &str, primary: &str) -> Option<&str> {
        let next = |name: &&str| {
            self.nodes[*name]
                .follows
                .as_deref()
                .filter(|next| *next != primary && self.groups[group].contains_key(*next))
        };
        let chain = || std::iter::successors(next(&node), next);
        // Nodes may follow each other in a ring, as long as one of them is the primary.
        chain()
            .next()
            .filter(|_| chain().nth(self.nodes.len()).is_none())
    }

    /// With no name, the node is known by its host name, with or without the domain.
    pub(crate) fn into_local(self, name: Option<&str>) -> Result<LocalNode, Failure> {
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
        let NodeConfig {
            address, state_dir, ..
        } = node.clone();
        Ok(LocalNode {
            name: name.clone(),
            address,
            state_dir,
            config: Arc::new(self),
            under: None,
        })
    }
}

impl GroupConfig {
    pub(crate) fn has(&self, kind: StoreKind) -> bool {
        self.shares(self, kind)
    }

    pub(crate) fn shares(&self, other: &Self, kind: StoreKind) -> bool {
        match kind {
            StoreKind::Files => self.path.is_some() && self.path == other.path,
            StoreKind::Tables => self
                .postgres
                .as_ref()
                .zip(other.postgres.as_ref())
                .is_some_and(|(own, other)| own.is_same_database(other)),
        }
    }
}

impl LocalNode {
    /// The groups that this node carries.
    pub(crate) fn groups(&self) -> impl Iterator<Item = (&str, &GroupConfig)> {
        let is_served = |name: &&String| {
            self.under
                .iter()
                .all(|primary| self.config.groups[*name].contains_key(primary))
        };
        let names = self.config.group_order.iter().filter(is_served);
        names.filter_map(|name| Some((name.as_str(), self.config.groups[name].get(&self.name)?)))
    }

    /// The other nodes that carry any of those.
    pub(crate) fn partners(&self) -> Vec<&str> {
        let shares_a_group = |node: &&String| {
            self.groups()
                .any(|(group, _)| self.config.groups[group].contains_key(*node))
        };
        self.config
            .nodes
            .keys()
            .filter(|node| **node != self.name)
            .filter(shares_a_group)
            .map(String::as_str)
            .collect()
    }

    /// For each directory or database, the groups that name it.
    pub(crate) fn stores(&self, kind: StoreKind) -> Vec<Vec<(&str, &GroupConfig)>> {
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
    pub(crate) fn choose_groups(&self, wanted: Option<&str>) -> Result<Vec<&str>, Failure> {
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
    pub(crate) fn former_group_directories(&self) -> Vec<PathBuf> {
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

    pub(crate) fn group_directory(&self, group: &str) -> PathBuf {
        self.state_dir.join("groups").join(group)
    }
}

fn listed(names: impl IntoIterator<Item = impl ToString>) -> String {
    names
        .into_iter()
        .map(|name| name.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

#[cfg(test)]
mod tests;

//! Starts and stops a node's groups, in either role.

use std::path::{Path, PathBuf};

use twinlog_journal::StoreKind;
use twinlog_replicator::{Error, Group, GroupSettings, Rules};

use super::state_dir::create_private;
use super::{Accepted, Daemon, peer};
use crate::config::{GroupConfig, LocalNode};
use crate::failure::Failure;

/// A directory or a database, with the groups that name it.
pub(super) struct Store<'a> {
    pub(super) rules: Rules,
    pub(super) groups: Vec<Member<'a>>,
}

pub(super) struct Member<'a> {
    pub(super) name: &'a str,
    pub(super) config: &'a GroupConfig,
    pub(super) directory: PathBuf,
    pub(super) takes_snapshots: bool,
}

impl Store<'_> {
    pub(super) fn directories(&self) -> Vec<PathBuf> {
        self.groups
            .iter()
            .map(|member| member.directory.clone())
            .collect()
    }

    pub(super) fn failure(&self, error: Error) -> Failure {
        Failure::from(error).in_group(self.groups[0].name)
    }
}

impl Daemon {
    /// Whatever has come up is in `groups` even after a failure, so that it can be stopped.
    pub(super) fn start_groups(&mut self, accepted: Accepted) -> Result<(), Failure> {
        let (local, primary) = (&self.local, &self.node.primary.name);
        if local.groups().next().is_none() {
            let advice = "add it to the `nodes` of one";
            return Err(Failure::usage(format!(
                "{} carries no group; {advice}",
                local.name
            )));
        }
        for (name, config) in local.groups() {
            if !local.config.groups[name].contains_key(primary) {
                let message = format!(
                    "the primary, {primary}, does not carry it; add that node to its `nodes`"
                );
                return Err(Failure::usage(message).in_group(name));
            }
            config
                .path
                .iter()
                .try_for_each(|path| require_outside(local, path))
                .map_err(|failure| failure.in_group(name))?;
            create_private(&local.group_directory(name))?;
        }
        match self.node.is_primary() {
            true => self.start_primaries(accepted),
            false => self.start_backups(),
        }
    }

    /// Stops them all, whatever fails.
    pub(super) async fn stop_groups(&self) -> Result<(), Failure> {
        let mut outcome = Ok(());
        for group in &self.groups {
            let stopped = group.stop().await;
            outcome =
                outcome.and(stopped.map_err(|error| Failure::from(error).in_group(group.name())));
        }
        outcome
    }

    /// All groups, or just the one that is wanted.
    pub(crate) fn choose(&self, wanted: Option<&str>) -> Result<Vec<&Group>, Failure> {
        let is_wanted = |group: &&Group| wanted.is_none_or(|name| name == group.name());
        let chosen = Vec::from_iter(self.groups.iter().filter(is_wanted));
        match wanted.filter(|_| chosen.is_empty()) {
            Some(name) => Err(Failure::usage(format!(
                "the daemon was started without the group {name}; restart it"
            ))),
            None => Ok(chosen),
        }
    }

    /// What is captured, and how, is the primary's to say.
    fn on_primary(&self, group: &str) -> &GroupConfig {
        &self.local.config.groups[group][&self.node.primary.name]
    }

    pub(super) fn settings(&self, name: &str, config: &GroupConfig) -> GroupSettings {
        let (local, primary) = (&self.local, &self.node.primary.name);
        let backups = Vec::from_iter(
            local.config.groups[name]
                .keys()
                .filter(|other| *other != primary)
                .cloned(),
        );
        let feeder = |node: &str| local.config.feeder(name, node, primary);
        let rates = [config, self.on_primary(name)].map(|config| config.copy_bytes_per_second);
        GroupSettings {
            name: name.to_owned(),
            directory: local.group_directory(name),
            feeder: feeder(&local.name).map(|feeder| peer(local, feeder)),
            followers: backups
                .iter()
                .filter(|other| feeder(other) == Some(&local.name))
                .cloned()
                .collect(),
            backups,
            journal_limit_bytes: config.journal_limit_bytes,
            spill_limit_bytes: config.spill_limit_bytes,
            spill_segment_bytes: config.spill_segment_bytes,
            copy_bytes_per_second: rates.into_iter().flatten().min(),
            apply_every: config.apply_every,
            refresh_every: self.on_primary(name).refresh_every,
            auto_repair: config.auto_repair,
        }
    }

    pub(super) fn stores(&self, kind: StoreKind) -> impl Iterator<Item = Store<'_>> {
        self.local.stores(kind).into_iter().map(move |groups| {
            let selections = groups
                .iter()
                .map(|(name, _)| self.on_primary(name).selection.clone());
            let members = groups.iter().map(|&(name, config)| Member {
                directory: self.local.group_directory(name),
                takes_snapshots: self.on_primary(name).refresh_every.is_some(),
                name,
                config,
            });
            Store {
                rules: Rules::new(kind, selections.collect()),
                groups: members.collect(),
            }
        })
    }
}

/// The daemon needs these while its mount is dead, or writes them beneath it.
fn require_outside(local: &LocalNode, tree: &Path) -> Result<(), Failure> {
    let Ok(tree) = tree.canonicalize() else {
        return Ok(());
    };
    let own_files = [
        ("the configuration", &*local.config.file),
        ("the key", &local.config.key_file),
        ("the daemon's output", Path::new("/proc/self/fd/1")),
        ("the daemon's log", Path::new("/proc/self/fd/2")),
    ];
    let is_inside = |file: &Path| {
        file.canonicalize()
            .is_ok_and(|file| file.starts_with(&tree))
    };
    match own_files.into_iter().find(|(_, file)| is_inside(file)) {
        Some((what, _)) => Err(Failure::usage(format!(
            "{what} lies within the replicated directory {}; put it elsewhere",
            tree.display()
        ))),
        None => Ok(()),
    }
}

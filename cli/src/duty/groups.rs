//! Starts a node's groups, in either role.

use std::path::{Path, PathBuf};

use twinlog_files::Directory;
use twinlog_journal::{Epoch, StoreKind};

use twinlog_replicator::{
    Delivery, Error, Group, GroupSettings, Rules, SalvageSettings, saved_directory,
};

use super::tables::Database;
use super::{Duty, Start, peer};
use crate::config::{GroupConfig, LocalNode};
use crate::daemon::create_private;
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

    pub(super) fn database(&self, local: &LocalNode) -> Option<Database> {
        Some(Database {
            target: self.groups[0].config.postgres.clone()?,
            rules: self.rules.clone(),
            state_directories: self.directories(),
            takes_snapshots: self
                .groups
                .iter()
                .map(|member| member.takes_snapshots)
                .collect(),
            node_directory: local.state_dir.clone(),
            is_synchronous: self
                .groups
                .iter()
                .any(|member| member.config.delivery != Delivery::Asynchronous),
        })
    }

    pub(super) fn directory(&self, local: &LocalNode) -> Option<Directory> {
        let path = self.groups[0].config.path.as_ref()?;
        let all = LocalNode {
            under: None,
            ..local.clone()
        };
        let is_idle = |(name, config): &(&str, &GroupConfig)| {
            config.path.as_ref() == Some(path) && self.rules.index_of(name).is_none()
        };
        Some(Directory {
            path: path.clone(),
            rules: self.rules.clone(),
            state_directories: self.directories(),
            idle_directories: all
                .groups()
                .filter(is_idle)
                .map(|(name, _)| local.group_directory(name))
                .collect(),
        })
    }

    pub(super) fn failure(&self, error: Error) -> Failure {
        Failure::from(error).in_group(self.groups[0].name)
    }
}

impl Duty {
    /// Whatever has come up is in `groups` even after a failure, so that it can be stopped.
    pub(crate) fn start_groups(&mut self, start: &Start) -> Result<(), Failure> {
        let local = &self.local;
        let primary = &self.node.primary.name;
        let all = LocalNode {
            under: None,
            ..local.clone()
        };
        if all.groups().next().is_none() {
            let advice = "add it to the `nodes` of one";
            return Err(Failure::usage(format!(
                "{} carries no group; {advice}",
                local.name
            )));
        }
        // After a switch, a group that only the last primary carries is idle.
        let is_orphan = |(name, _): &(&str, _)| {
            self.node.term.epoch == Epoch::FIRST
                && !local.config.groups[*name].contains_key(primary)
        };
        if let Some((name, _)) = all.groups().find(is_orphan) {
            let message =
                format!("the primary, {primary}, does not carry it; add that node to its `nodes`");
            return Err(Failure::usage(message).in_group(name));
        }
        self.make_directories()?;
        if self.is_primary() {
            self.start_primaries(start)
        } else {
            self.start_backups(start)
        }
    }

    pub(super) fn make_directories(&self) -> Result<(), Failure> {
        for (name, config) in self.local.groups() {
            config
                .path
                .iter()
                .try_for_each(|path| require_outside(&self.local, path))
                .map_err(|failure| failure.in_group(name))?;
            create_private(&self.local.group_directory(name))?;
        }
        Ok(())
    }

    /// All groups, or just the one that is wanted.
    pub(crate) fn choose(&self, wanted: Option<&str>) -> Result<Vec<&Group>, Failure> {
        let is_wanted = |group: &&Group| wanted.is_none_or(|name| name == group.name());
        let chosen: Vec<_> = self.groups.iter().filter(is_wanted).collect();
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
        let local = &self.local;
        let primary = &self.node.primary.name;
        let backups: Vec<_> = local.config.groups[name]
            .keys()
            .filter(|other| *other != primary)
            .cloned()
            .collect();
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
            salvage: self.salvage_settings(name, config),
            spill_limit_bytes: config.spill_limit_bytes,
            spill_segment_bytes: config.spill_segment_bytes,
            copy_bytes_per_second: rates.into_iter().flatten().min(),
            apply_every: config.apply_every,
            refresh_every: self.on_primary(name).refresh_every,
            lag_limit: local.config.lag_limit(name),
            auto_repair: config.auto_repair,
            delivery: config.delivery,
        }
    }

    pub(crate) fn salvage_settings(&self, group: &str, config: &GroupConfig) -> SalvageSettings {
        SalvageSettings {
            directory: saved_directory(&self.local.state_dir),
            group: group.to_owned(),
            limit_bytes: config.saved_limit_bytes,
        }
    }

    pub(super) fn stores(&self, kind: StoreKind) -> impl Iterator<Item = Store<'_>> {
        stores(&self.local, kind, |group| self.on_primary(group))
    }
}

/// `on_primary` gives the settings of a group that say what is captured.
pub(super) fn stores<'a>(
    local: &'a LocalNode,
    kind: StoreKind,
    on_primary: impl Fn(&str) -> &'a GroupConfig,
) -> impl Iterator<Item = Store<'a>> {
    local.stores(kind).into_iter().map(move |groups| {
        let selections = groups
            .iter()
            .map(|(name, _)| on_primary(name).selection.clone());
        let members = groups.iter().map(|&(name, config)| Member {
            directory: local.group_directory(name),
            takes_snapshots: on_primary(name).refresh_every.is_some(),
            name,
            config,
        });
        Store {
            rules: Rules::new(kind, selections.collect()),
            groups: members.collect(),
        }
    })
}

/// The daemon needs these while its mount is dead, or writes them beneath it.
pub(crate) fn require_outside(local: &LocalNode, tree: &Path) -> Result<(), Failure> {
    let Ok(tree) = twinlog_files::real_path(tree) else {
        return Ok(());
    };
    let own_files = [
        ("the configuration", &*local.config.file),
        ("the key", &local.config.key_file),
        ("the daemon's output", Path::new("/proc/self/fd/1")),
        ("the daemon's log", Path::new("/proc/self/fd/2")),
    ];
    let is_inside =
        |file: &Path| twinlog_files::real_path(file).is_ok_and(|file| file.starts_with(&tree));
    match own_files.into_iter().find(|(_, file)| is_inside(file)) {
        Some((what, _)) => Err(Failure::usage(format!(
            "{what} lies within the replicated directory {}; put it elsewhere",
            tree.display()
        ))),
        None => Ok(()),
    }
}

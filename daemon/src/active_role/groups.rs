//! Starts a node's groups, in either role, and joins each store to the groups that share it.

use std::collections::BTreeMap;
use std::sync::Arc;

use twinlog_auditor::{AuditSettings, Auditor};
use twinlog_config::GroupConfig;
use twinlog_journal::EpochNumber;
use twinlog_problems::Failure;
use twinlog_replicator::{
    CaptureContext, Group, GroupSettings, OpenBackup, Primary, SalvageSettings, Start, StoreKind,
    saved_directory,
};

use super::{ActiveRole, Writes, in_group, peer};
use crate::state_dir::create_private;
use crate::stores::SharedStore;

pub(super) type Primaries = BTreeMap<String, Primary>;

pub(super) fn contexts(primaries: &Primaries, store: &SharedStore) -> Vec<CaptureContext> {
    store
        .groups
        .iter()
        .map(|name| primaries[name].context())
        .collect()
}

impl ActiveRole {
    /// `start` says how each kind of store begins. Whatever has come up is in `groups` even after a
    /// failure, so that it can be stopped.
    pub(crate) fn start(
        &mut self,
        mut stores: Vec<SharedStore>,
        start: impl Fn(StoreKind) -> Start,
    ) -> Result<(), Failure> {
        self.require_groups()?;
        self.prepare(&stores)?;
        if !self.is_primary() {
            return self.start_backups(stores, start);
        }
        let mut primaries = Primaries::new();
        let mut capture = || {
            self.open_primaries(&mut primaries)?;
            // Directories come first. If one has changed while no daemon ran, its mark must come before the
            // rows of that time.
            stores.sort_by_key(|shared| shared.store.kind());
            for shared in &mut stores {
                let start = start(shared.store.kind());
                let contexts = contexts(&primaries, shared);
                let sources = shared.store.capture(&contexts, &start);
                for (name, source) in shared
                    .groups
                    .iter()
                    .zip(sources.map_err(|error| shared.failure(error))?)
                {
                    primaries
                        .entry(name.clone())
                        .and_modify(|primary| primary.add(source));
                }
                // A store may have failed to raise its fence, so that is done again.
                *self.writes.lock() = if start.is_fenced {
                    Writes::InDoubt
                } else {
                    Writes::Taken
                };
            }
            Ok(())
        };
        let outcome = capture();
        let started = primaries.into_values().map(Primary::start);
        self.groups.extend(started.map(Group::Primary));
        outcome
    }

    fn require_groups(&self) -> Result<(), Failure> {
        let all = self.local.under(None);
        let primary = &self.node.primary.name;
        if all.groups().next().is_none() {
            let message = format!(
                "{} carries no group; add it to the `nodes` of one",
                all.name
            );
            return Err(Failure::usage(message));
        }
        // After a switch, a group that only the last primary carries is idle.
        for (name, _) in all.groups() {
            if self.node.epoch.number == EpochNumber::FIRST
                && !all.config.groups[name].contains_key(primary)
            {
                let message = format!(
                    "the primary, {primary}, does not carry it; add that node to its `nodes`"
                );
                return Err(Failure::usage(message).in_group(name));
            }
        }
        Ok(())
    }

    /// Makes the groups' directories.
    pub(super) fn prepare(&self, stores: &[SharedStore]) -> Result<(), Failure> {
        for shared in stores {
            let apart = shared.store.require_apart(&self.local.own_files());
            apart.map_err(|error| shared.failure(error))?;
        }
        (self.local.groups())
            .try_for_each(|(name, _)| create_private(&self.local.group_directory(name)))
    }

    pub(super) fn open_primaries(&self, opened: &mut Primaries) -> Result<(), Failure> {
        for (name, config) in self.local.groups() {
            let primary = Primary::open(Arc::clone(&self.node), self.settings(name, config));
            opened.insert(name.to_owned(), primary.map_err(in_group(name))?);
        }
        Ok(())
    }

    fn start_backups(
        &mut self,
        stores: Vec<SharedStore>,
        start: impl Fn(StoreKind) -> Start,
    ) -> Result<(), Failure> {
        let mut opened = BTreeMap::new();
        for (name, config) in self.local.groups() {
            let backup = OpenBackup::open(Arc::clone(&self.node), self.settings(name, config));
            opened.insert(name.to_owned(), backup.map_err(in_group(name))?);
        }
        for shared in stores {
            let kind = shared.store.kind();
            let failure = |error| shared.failure(error);
            let contexts = shared.groups.iter().map(|name| opened[name].context(kind));
            let contexts = contexts.collect::<Result<Vec<_>, _>>().map_err(failure)?;
            let replicas = shared
                .store
                .apply(&contexts, &start(kind))
                .map_err(failure)?;
            for ((name, context), replica) in shared.groups.iter().zip(contexts).zip(replicas) {
                opened
                    .entry(name.clone())
                    .and_modify(|backup| backup.add(replica, context));
            }
        }
        for (name, backup) in opened {
            let (backup, verifiers) = backup.start();
            self.groups.push(Group::Backup(Arc::clone(&backup)));
            let settings = AuditSettings {
                state_directory: self.local.group_directory(&name),
                every: self.local.config.groups[&name][&self.local.name].audit_every,
            };
            for (applier, verifier) in backup.appliers().iter().zip(verifiers) {
                let auditor =
                    Auditor::start(applier.clone(), verifier, &settings, backup.problems());
                self.auditors.push(auditor.map_err(in_group(&name))?);
            }
        }
        Ok(())
    }

    fn settings(&self, name: &str, config: &GroupConfig) -> GroupSettings {
        let local = &self.local;
        let primary = &self.node.primary.name;
        let backups: Vec<_> = local.config.groups[name]
            .keys()
            .filter(|other| *other != primary)
            .cloned()
            .collect();
        let on_primary = &local.config.groups[name][primary];
        let feeder = |node: &str| local.config.feeder(name, node, primary);
        let rates = [config, on_primary].map(|config| config.copy_bytes_per_second);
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
            stores: StoreKind::ALL
                .into_iter()
                .filter(|&kind| config.has(kind))
                .collect(),
            history: config
                .history
                .filter(|_| on_primary.capture.journals_changes()),
            salvage: self.salvage_settings(name, config),
            spill_limit_bytes: config.spill_limit_bytes,
            spill_segment_bytes: config.spill_segment_bytes,
            copy_bytes_per_second: rates.into_iter().flatten().min(),
            apply_every: config.apply_every,
            capture: on_primary.capture,
            is_ordered: on_primary.capture.journals_changes()
                && StoreKind::ALL.into_iter().all(|kind| config.has(kind)),
            lag_limit: local.config.lag_limit(name),
            auto_repair: config.auto_repair,
            delivery: config.delivery,
        }
    }

    pub(super) fn salvage_settings(&self, group: &str, config: &GroupConfig) -> SalvageSettings {
        SalvageSettings {
            directory: saved_directory(&self.local.state_dir),
            folders_lock: Arc::clone(&self.saved_folders_lock),
            group: group.to_owned(),
            limit_bytes: config.saved_limit_bytes,
        }
    }
}

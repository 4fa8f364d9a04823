//! Joins each group's journal to its stores.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_journal::Appender;
use twinlog_replicator::{
    Backup, CycleReplica, CycleSettings, Error, Group, GroupSettings, Halt, Node, Primary,
    Problems, Replica, Source,
};

use super::Accepted;
use super::state_dir::create_private;
use crate::config::{GroupConfig, LocalNode};
use crate::failure::Failure;

/// More apply workers than this gain nothing on one disk.
const MOST_DEFAULT_WORKERS: usize = 8;

/// Adds each group to `started` as it comes up, so that they can be stopped if a later one fails.
pub(super) fn start(
    local: &LocalNode,
    node: &Arc<Node>,
    accepted: Accepted,
    started: &mut Vec<Group>,
) -> Result<(), Failure> {
    if local.groups().next().is_none() {
        let advice = "add it to the `nodes` of one";
        return Err(Failure::usage(format!(
            "{} carries no group; {advice}",
            local.name
        )));
    }
    let is_unfed = |name: &&str| !local.config.groups[*name].contains_key(&node.primary);
    if let Some(name) = local.groups().map(|(name, _)| name).find(is_unfed) {
        let message = format!(
            "the primary, {}, does not carry it; add that node to its `nodes`",
            node.primary
        );
        return Err(Failure::usage(message).in_group(name));
    }
    for (name, config) in local.groups() {
        let group = start_one(local, node, name, config, accepted);
        started.push(group.map_err(|failure| failure.in_group(name))?);
    }
    Ok(())
}

fn start_one(
    local: &LocalNode,
    node: &Arc<Node>,
    name: &str,
    config: &GroupConfig,
    accepted: Accepted,
) -> Result<Group, Failure> {
    config
        .path
        .iter()
        .try_for_each(|path| require_outside(local, path))?;
    let stores = Stores {
        name,
        config,
        directory: local.group_directory(name),
    };
    create_private(&stores.directory)?;
    let carriers = local.config.groups[name].keys().cloned();
    let settings = GroupSettings {
        name: name.to_owned(),
        directory: stores.directory.clone(),
        backups: carriers.filter(|other| *other != node.primary).collect(),
        journal_limit_bytes: config.journal_limit_bytes,
        copy_bytes_per_second: config.copy_bytes_per_second,
        apply_every: config.apply_every,
    };
    let node = Arc::clone(node);
    Ok(match node.name == node.primary {
        true => Group::Primary(Primary::start(node, settings, |appender, problems| {
            stores.sources(appender, problems, accepted)
        })?),
        false => Group::Backup(Backup::start(node, settings, |halt, problems| {
            stores.replicas(halt, problems)
        })?),
    })
}

/// The database is opened first in both roles, so that a refusal leaves no mount behind.
struct Stores<'a> {
    name: &'a str,
    config: &'a GroupConfig,
    directory: PathBuf,
}

impl Stores<'_> {
    fn sources(
        &self,
        appender: &Arc<Appender>,
        problems: &Problems,
        accepted: Accepted,
    ) -> Result<Vec<Box<dyn Source>>, Error> {
        let mut sources: Vec<Box<dyn Source>> = Vec::new();
        if let Some(target) = self.config.postgres.clone() {
            let settings = twinlog_postgres::CaptureSettings {
                target,
                group: self.name.to_owned(),
                state_directory: self.directory.clone(),
                accept_database: accepted.database,
            };
            sources.push(Box::new(twinlog_postgres::Capture::start(
                settings,
                Arc::clone(appender),
                problems,
            )?));
        }
        if let Some(path) = self.config.path.clone() {
            let settings = twinlog_files::CaptureSettings {
                path,
                state_directory: self.directory.clone(),
                accept_directory: accepted.directory,
            };
            // It is asked first whether it has settled, which costs the least.
            sources.insert(
                0,
                Box::new(twinlog_files::Capture::start(
                    &settings,
                    Arc::clone(appender),
                    problems,
                )?),
            );
        }
        Ok(sources)
    }

    fn replicas(&self, halt: &Halt, problems: &Problems) -> Result<Vec<Box<dyn Replica>>, Error> {
        let (config, mut replicas) = (self.config, Vec::<Box<dyn Replica>>::new());
        let cores = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MOST_DEFAULT_WORKERS);
        let workers = config.workers.unwrap_or(cores);
        let work_log_bytes = usize::try_from(config.work_log_bytes).unwrap_or(usize::MAX);
        if let Some(target) = config.postgres.clone() {
            let settings = twinlog_postgres::MirrorSettings {
                target,
                group: self.name.to_owned(),
                state_directory: self.directory.clone(),
                copy_streams: cores.max(2),
                procedures: config.procedures.clone(),
            };
            let (mirror, records) = twinlog_postgres::Mirror::open(settings, halt, problems)?;
            let settings = CycleSettings {
                delayed: config.delayed,
                batch_size: config.batch_size,
                workers,
                work_log_bytes,
            };
            replicas.push(Box::new(CycleReplica::new(
                Box::new(mirror),
                records,
                &settings,
                problems,
            )));
        }
        if let Some(path) = config.path.clone() {
            let state_directory = self.directory.clone();
            let settings = twinlog_files::MirrorSettings {
                path,
                state_directory,
                workers,
                work_log_bytes,
            };
            replicas.push(Box::new(twinlog_files::Mirror::open(
                &settings, halt, problems,
            )?));
        }
        Ok(replicas)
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

/// Stops them all, whatever fails.
pub(super) async fn stop(groups: &[Group]) -> Result<(), Failure> {
    let mut outcome = Ok(());
    for group in groups {
        let stopped = group.stop().await;
        outcome = outcome.and(stopped.map_err(|error| Failure::from(error).in_group(group.name())));
    }
    outcome
}

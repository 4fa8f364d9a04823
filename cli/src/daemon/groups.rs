//! Joins each group's journal to its store.

use std::path::Path;
use std::sync::Arc;

use twinlog_files::{Capture, CaptureSettings, Mirror, MirrorSettings};
use twinlog_replicator::{Backup, Group, GroupSettings, Node, Primary};

use super::state_dir::create_private;
use crate::config::{GroupConfig, LocalNode};
use crate::failure::Failure;

/// More apply workers than this gain nothing on one disk.
const MOST_DEFAULT_WORKERS: usize = 8;

/// Adds each group to `started` as it comes up, so that they can be stopped if a later one fails.
pub(super) fn start(
    local: &LocalNode,
    node: &Arc<Node>,
    accept_directory: bool,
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
        let group = start_one(local, node, name, config, accept_directory);
        started.push(group.map_err(|failure| failure.in_group(name))?);
    }
    Ok(())
}

fn start_one(
    local: &LocalNode,
    node: &Arc<Node>,
    name: &str,
    config: &GroupConfig,
    accept_directory: bool,
) -> Result<Group, Failure> {
    let (path, state_directory) = (config.path.clone(), local.group_directory(name));
    require_outside(local, &path)?;
    create_private(&state_directory)?;
    let carriers = local.config.groups[name].keys().cloned();
    let settings = GroupSettings {
        name: name.to_owned(),
        directory: state_directory.clone(),
        backups: carriers.filter(|other| *other != node.primary).collect(),
        journal_limit_bytes: config.journal_limit_bytes,
        copy_bytes_per_second: config.copy_bytes_per_second,
    };
    if node.name == node.primary {
        let capture = CaptureSettings {
            path,
            state_directory,
            accept_directory,
        };
        let primary = Primary::start(Arc::clone(node), settings, |appender, problems| {
            Ok(Box::new(Capture::start(&capture, appender, problems)?))
        });
        return Ok(Group::Primary(primary?));
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mirror = MirrorSettings {
        path,
        state_directory,
        workers: config.workers.unwrap_or(cores.min(MOST_DEFAULT_WORKERS)),
        work_log_bytes: usize::try_from(config.work_log_bytes).unwrap_or(usize::MAX),
    };
    let backup = Backup::start(Arc::clone(node), settings, |halt, problems| {
        Ok(Box::new(Mirror::open(&mirror, halt, problems)?))
    });
    Ok(Group::Backup(backup?))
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

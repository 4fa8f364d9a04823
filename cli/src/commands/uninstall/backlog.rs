//! Finds the changes that have not yet reached a backup's directory or database.
//!
//! On a primary they are in its stores too, which stay. On a backup they are only in the journal and
//! the spill queues, which go, so that is safe only while the primary has them.

use std::time::{Duration, Instant};

use tokio::task::block_in_place;
use twinlog_cluster::Role;
use twinlog_config::{LocalNode, key_file};
use twinlog_daemon::Client;
use twinlog_daemon::protocol::Owners;
use twinlog_files::Remains;
use twinlog_journal::{Body, Error, Inspector, Sequence};
use twinlog_problems::{Failure, counted};
use twinlog_replicator::{StoreKind, journal_directory};
use walkdir::WalkDir;

use super::in_database;
use crate::commands::nodes::describe_peer;
use crate::offline;

/// Progress is recorded about once a second, so an idle pair shows no backlog after this long.
const SETTLING: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Backlog {
    pub(super) warnings: Vec<String>,
    /// The primary, if this backup may have the only copy of what the warnings name.
    missing_primary: Option<String>,
}

impl Backlog {
    pub(super) async fn find(
        local: &LocalNode,
        role: Option<&Role>,
        is_running: bool,
    ) -> Result<Self, Failure> {
        let Some(role) = role else {
            return Ok(Self::default());
        };
        let mut warnings = if is_running {
            reported(local, role.is_backup()).await?
        } else if role.is_backup() {
            block_in_place(|| stored(local))?
        } else if role.epoch.primary == local.name && !local.partners().is_empty() {
            vec!["the daemon is not running, so the backups may lack the latest changes".into()]
        } else {
            Vec::new()
        };
        warnings.extend(spilled(local));
        let primary = &role.epoch.primary;
        let answers = || {
            let key = key_file::read(&local.config.key_file);
            key.and_then(|key| describe_peer(local, &key, primary, &Owners::default()))
                .is_ok_and(|theirs| theirs.is_sound_primary)
        };
        let is_alone = role.is_backup() && !warnings.is_empty() && !block_in_place(answers);
        Ok(Self {
            warnings,
            missing_primary: is_alone.then(|| primary.clone()),
        })
    }

    pub(super) fn require_dispensable(&self, force: bool) -> Result<(), Failure> {
        match &self.missing_primary {
            Some(primary) if !force => Err(Failure::refused(format!(
                "{}. The primary, {primary}, does not answer or has failed, so this may be the \
                 only copy. Let this node's daemon apply it, as `twinlog resume`, `activate` or \
                 `failover` does, or add --force to lose it",
                self.warnings.join("; ")
            ))),
            _ => Ok(()),
        }
    }
}

fn entries(count: u64) -> String {
    counted(count, "entry", "entries")
}

fn unapplied(group: &str, count: u64) -> String {
    let entries = entries(count);
    format!("group {group} has {entries} received and not applied")
}

/// The backlog that a running daemon reports.
async fn reported(local: &LocalNode, is_backup: bool) -> Result<Vec<String>, Failure> {
    let began = Instant::now();
    loop {
        let status = Client(local).status().await?;
        let mut warnings = Vec::new();
        let mut may_settle = false;
        for (group, backup) in status.backups() {
            let node = &backup.node;
            if is_backup && *node != local.name {
                continue;
            }
            let count = if is_backup {
                backup.unapplied_entries
            } else {
                backup.unshipped_entries
            };
            may_settle |= count > Some(0) && (is_backup || backup.connected);
            warnings.push(match count {
                Some(0) => continue,
                Some(count) if is_backup => unapplied(group, count),
                Some(count) => {
                    format!("group {group} has {} not shipped to {node}", entries(count))
                }
                None if is_backup => continue,
                None => format!(
                    "{node} has not reported on group {group}, and may lack any of its changes"
                ),
            });
        }
        if !may_settle || began.elapsed() > SETTLING {
            return Ok(warnings);
        }
        tokio::time::sleep(POLL).await;
    }
}

/// The backlog of a backup with no daemon, read from its journals and stores.
fn stored(local: &LocalNode) -> Result<Vec<String>, Failure> {
    let mut warnings = Vec::new();
    for (group, config) in local.groups() {
        let mut files = None;
        let mut tables = None;
        if let Some(path) = &config.path
            && let Some(remains) = Remains::of(path, &local.group_directory(group))?
        {
            files = Some(remains.applied);
            if remains.stage.is_some() {
                warnings.push(format!(
                    "a copy of the files of group {group} is unfinished"
                ));
            }
        }
        for (installation, _) in offline::databases(local) {
            if installation.groups.iter().any(|name| name == group)
                && let Some(mut removal) = installation.removal().map_err(in_database)?
            {
                tables = removal.applied(group).map_err(in_database)?;
            }
        }
        let count = count_after(local, group, files, tables)?;
        if count > 0 {
            warnings.push(unapplied(group, count));
        }
    }
    Ok(warnings)
}

/// Changes to files, and commits. A store that has no position has no copy that they could be applied to.
fn count_after(
    local: &LocalNode,
    group: &str,
    files: Option<Sequence>,
    tables: Option<Sequence>,
) -> Result<u64, Failure> {
    let directory = journal_directory(&local.group_directory(group));
    let mut inspector = Inspector::new(&directory);
    let mut count = 0;
    while directory.exists() {
        let read = inspector.next_entries(|position, entry| {
            let applied = match entry.body {
                Body::Change(change) if change.store == StoreKind::Files.id() => files,
                Body::Commit { .. } => tables,
                _ => None,
            };
            count += u64::from(applied.is_some_and(|applied| position.sequence > applied));
        });
        match read {
            Ok(false) => break,
            Ok(true) | Err(Error::Damaged(_)) => {}
            Err(error) => return Err(Failure::failed(error.to_string())),
        }
    }
    Ok(count)
}

fn spilled(local: &LocalNode) -> impl Iterator<Item = String> {
    let has_queues = |(group, _): &(&str, _)| {
        let mut found = WalkDir::new(local.group_directory(group).join("spill")).into_iter();
        found.any(|entry| entry.is_ok_and(|entry| entry.file_type().is_file()))
    };
    local
        .groups()
        .filter(has_queues)
        .map(|(group, _)| format!("group {group} has changes in spill queues"))
}

//! Empties the state directory of what twinlog keeps there. It may hold other things too.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use twinlog_cluster::Role;
use twinlog_config::LocalNode;
use twinlog_daemon::{read_role, take_lock, writes_flag};
use twinlog_problems::{Context, Exit, Failure};
use twinlog_replicator::{Error, adopt_set_aside, saved_directory};
use twinlog_state::state_file;

/// In the order in which they go. Until the journals are gone, the node must not pass for a new one.
const OWN: [&str; 13] = [
    "groups",
    "clones",
    "rehearsal.new",
    "rehearsal.state",
    "control.sock",
    "alerts.new",
    "alerts.state",
    "events.new",
    "events.state",
    "database.new",
    "database.state",
    "node.new",
    "node.state",
];

pub(super) struct State<'a> {
    local: &'a LocalNode,
    /// Those of `OWN` that exist.
    pub(super) own: Vec<&'static str>,
}

fn list(directory: &Path) -> Result<Vec<String>, Failure> {
    match fs::read_dir(directory) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        listing => Ok(listing
            .context("read", directory)?
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect()),
    }
}

impl<'a> State<'a> {
    /// Keeps a daemon from starting. `None` if there is no directory.
    pub(super) async fn lock(local: &LocalNode) -> Result<Option<File>, Failure> {
        if local.state_dir.is_dir() {
            take_lock(&local.state_dir).await.map(Some)
        } else {
            Ok(None)
        }
    }

    /// A damaged record is no reason to stay installed.
    pub(super) fn role(local: &LocalNode) -> Result<Option<Role>, Failure> {
        read_role(local).or_else(|failure| match failure.exit {
            Exit::Refused => Err(failure),
            _ => Ok(None),
        })
    }

    pub(super) fn of(local: &'a LocalNode) -> Result<Self, Failure> {
        let groups = list(&local.state_dir.join("groups"))?;
        let is_configured = |group| local.config.groups.contains_key(group);
        if !groups.is_empty() && !groups.iter().any(is_configured) {
            return Err(Failure::refused(format!(
                "{} holds the state of other groups ({}); correct --config or state_dir",
                local.state_dir.display(),
                groups.join(", ")
            )));
        }
        let is_there = |name: &&str| local.state_dir.join(name).symlink_metadata().is_ok();
        let own = OWN.into_iter().filter(is_there).collect();
        Ok(Self { local, own })
    }

    /// Files that someone put on a backup exist nowhere else, so they stay with the saved data.
    pub(super) fn remove(&self) -> Result<(), Failure> {
        let top = &self.local.state_dir;
        crate::commands::restore::sweep(top);
        adopt_set_aside(top)?;
        writes_flag::forget(&self.local.config.file, Some(&self.local.name));
        state_file::remove(top, &self.own).map_err(Error::from)?;
        // It stays if it holds anything, or is a mount point.
        let _ = fs::remove_dir(top);
        Ok(())
    }

    pub(super) fn kept(local: &LocalNode) -> Vec<String> {
        let saved = saved_directory(&local.state_dir);
        let names = list(&saved).unwrap_or_default();
        let path = |name| saved.join(name).display().to_string();
        names.iter().map(path).collect()
    }
}

//! The saved data on the disk: `saved/TIME-CAUSE/GROUP/…`. There is no index, so a folder can be moved
//! or deleted by hand.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use walkdir::WalkDir;
use walkdir::os::unix::MetadataExt;

use crate::Error;
use crate::state_file::io_error;

/// Why something was saved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// This node had changes of its own. All that one rejoin saves goes into the folder of this name.
    Rejoin(String),
    /// Someone else had written it on this backup.
    Stray,
    /// A repair or a resync has replaced it, and no journal entry says why.
    Replaced,
    /// It differed from the primary's, though neither had been changed.
    Disputed,
}

impl Cause {
    /// A rejoin that begins now.
    pub fn rejoin_folder() -> String {
        folder_time(jiff::Timestamp::now())
    }

    /// The word that users and their programs see.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Rejoin(_) => "rejoin",
            Self::Stray => "stray",
            Self::Replaced => "replaced",
            Self::Disputed => "disputed",
        }
    }

    pub(super) fn folder_name(&self, time: jiff::Timestamp) -> String {
        match self {
            Self::Rejoin(name) => name.clone(),
            _ => format!("{}-{}", folder_time(time), self.name()),
        }
    }

    fn of_folder(name: &str) -> Self {
        let suffix = name.rsplit_once('-').map(|(_, suffix)| suffix);
        [Self::Stray, Self::Replaced, Self::Disputed]
            .into_iter()
            .find(|cause| Some(cause.name()) == suffix)
            .unwrap_or_else(|| Self::Rejoin(name.to_owned()))
    }
}

fn folder_time(time: jiff::Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H.%M.%S%.3fZ").to_string()
}

/// What was saved of one group on one occasion.
#[derive(Clone, Debug)]
pub struct SavedFolder {
    /// Of the folder in the [`saved_directory`], which other groups may share.
    pub name: String,
    pub group: String,
    pub cause: Cause,
    /// The group's folder within that.
    pub path: PathBuf,
}

impl SavedFolder {
    /// What it takes on the disk.
    pub fn bytes(&self) -> u64 {
        size_of_tree(&self.path)
    }

    /// Reads it from the folder's name. `None` if someone has renamed that.
    pub fn time(&self) -> Option<jiff::Timestamp> {
        let (time, _) = self.name.split_once('Z')?;
        format!("{}Z", time.replacen('.', ":", 2)).parse().ok()
    }
}

pub(super) fn size_of_tree(top: &Path) -> u64 {
    let entries = WalkDir::new(top).into_iter().flatten();
    let sizes = entries.filter_map(|entry| Some(entry.metadata().ok()?.blocks() * 512));
    sizes.sum()
}

pub fn saved_directory(state_directory: &Path) -> PathBuf {
    state_directory.join("saved")
}

/// The folders in one, in the order of their names. Hidden ones are left out.
fn subfolders(directory: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut found: Vec<_> = entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
        .filter(|(name, _): &(String, _)| !name.starts_with('.'))
        .collect();
    found.sort();
    found
}

/// An earlier release's `uninstall` kept a group's stray files as `set-aside-GROUP-SECONDS`, with no
/// folder for the group within that.
fn group_of_uninstalled(name: &str) -> Option<&str> {
    let (group, _) = name.strip_prefix("set-aside-")?.rsplit_once('-')?;
    Some(group)
}

/// All that a [`saved_directory`] holds, oldest first.
pub fn saved_folders(directory: &Path) -> Vec<SavedFolder> {
    let mut folders = Vec::new();
    for (name, occasion) in subfolders(directory) {
        if let Some(group) = group_of_uninstalled(&name) {
            folders.push(SavedFolder {
                group: group.to_owned(),
                cause: Cause::Stray,
                path: occasion,
                name,
            });
            continue;
        }
        for (group, path) in subfolders(&occasion) {
            folders.push(SavedFolder {
                cause: Cause::of_folder(&name),
                name: name.clone(),
                group,
                path,
            });
        }
    }
    folders
}

/// Saved files keep their owners and modes, so the way to them is closed to others.
pub(super) fn create_private(directory: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    builder.recursive(true).mode(0o700).create(directory)
}

/// Format 1 kept stray files in `groups/GROUP/set-aside/SECONDS`. These are the folders that are still
/// there, each under the name that [`adopt_set_aside`] gives it.
pub fn set_aside_folders(state_directory: &Path) -> Vec<SavedFolder> {
    let mut folders = Vec::new();
    for (group, group_directory) in subfolders(&state_directory.join("groups")) {
        for (seconds, path) in subfolders(&group_directory.join("set-aside")) {
            let time = jiff::Timestamp::from_second(seconds.parse().unwrap_or(0));
            folders.push(SavedFolder {
                name: Cause::Stray.folder_name(time.unwrap_or_default()),
                group: group.clone(),
                cause: Cause::Stray,
                path,
            });
        }
    }
    folders
}

/// Moves the [`set_aside_folders`] among the rest.
pub fn adopt_set_aside(state_directory: &Path) -> Result<(), Error> {
    for folder in set_aside_folders(state_directory) {
        let to = saved_directory(state_directory)
            .join(&folder.name)
            .join(&folder.group);
        create_private(&to)
            .and_then(|()| super::batch::merge(&folder.path, &to.join("files")))
            .map_err(|cause| io_error("move", &folder.path, cause))?;
        // It stays for as long as it holds anything else.
        let _ = folder.path.parent().map(fs::remove_dir);
    }
    Ok(())
}

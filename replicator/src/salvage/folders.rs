//! The saved data on the disk: `saved/TIME-CAUSE/GROUP/…`. There is no index, so a folder can be moved
//! or deleted by hand.

use std::fs;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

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

/// All that a [`saved_directory`] holds, oldest first.
pub fn saved_folders(directory: &Path) -> Vec<SavedFolder> {
    let mut folders = Vec::new();
    for (name, occasion) in subfolders(directory) {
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

/// Format 1 kept stray files in `groups/GROUP/set-aside/SECONDS`. This moves them among the rest.
pub fn adopt_set_aside(state_directory: &Path) -> Result<(), Error> {
    for (group, group_directory) in subfolders(&state_directory.join("groups")) {
        let set_aside = group_directory.join("set-aside");
        for (seconds, from) in subfolders(&set_aside) {
            let time = jiff::Timestamp::from_second(seconds.parse().unwrap_or(0));
            let to = saved_directory(state_directory)
                .join(Cause::Stray.folder_name(time.unwrap_or_default()))
                .join(&group);
            create_private(&to)
                .and_then(|()| super::batch::merge(&from, &to.join("files")))
                .map_err(|cause| io_error("move", &from, cause))?;
        }
        // It stays if the operator has put anything else there.
        let _ = fs::remove_dir(set_aside);
    }
    Ok(())
}

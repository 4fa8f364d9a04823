//! `twinlog saved`
//!
//! It reads the folders themselves, so it needs no daemon. A daemon that runs notices the freed
//! space by itself.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use twinlog_config::LocalNode;
use twinlog_problems::{Context, Exit, Failure, counted};
use twinlog_replicator::{
    SavedFolder, printable, printable_path, saved_directory, saved_folders, set_aside_folders,
};
use walkdir::WalkDir;

use crate::global::Global;
use crate::output::{Output, confirm, local_time, size, table};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// List the files in these folders, each given by its name or its path
    #[arg(value_name = "NAME")]
    names: Vec<PathBuf>,
    /// Delete those folders
    #[arg(long, requires = "names")]
    discard: bool,
    /// Do not ask first
    #[arg(long, short, requires = "discard")]
    yes: bool,
    /// This group only
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

/// One group's folder. Its JSON fields are a promise to users' programs.
#[derive(Serialize)]
struct FolderLine<'a> {
    name: String,
    /// Absent if the name does not tell.
    time: Option<String>,
    cause: &'a str,
    group: String,
    files: u64,
    /// On the disk, as it counts against `saved_limit`.
    bytes: u64,
    path: String,
}

/// Anything in a folder but a directory. Its JSON fields are a promise to users' programs.
#[derive(Serialize)]
struct FileLine {
    name: String,
    group: String,
    /// Within the group's folder.
    file: String,
    bytes: u64,
    path: String,
}

pub(super) fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let output = global.output();
    let folders = find_folders(&local, args.group.as_deref())?;
    if args.names.is_empty() {
        return list_folders(&local, &folders, output);
    }
    let named = choose(folders, &args.names)?;
    if args.discard {
        discard(&local, &named, args.yes, output)
    } else {
        list_files(&named, output)
    }
}

/// Oldest first.
fn find_folders(local: &LocalNode, group: Option<&str>) -> Result<Vec<SavedFolder>, Failure> {
    let directory = saved_directory(&local.state_dir);
    // To a user who may not look, it must not seem that nothing is saved.
    match fs::read_dir(&directory) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        listing => drop(listing.context("read", &directory)?),
    }
    let mut folders = saved_folders(&directory);
    folders.extend(set_aside_folders(&local.state_dir));
    folders.sort_by_key(SavedFolder::time);
    if let Some(group) = group {
        folders.retain(|folder| folder.group == group);
        // A group that has left the configuration may still have saved data.
        if folders.is_empty() {
            local.choose_groups(Some(group))?;
        }
    }
    Ok(folders)
}

/// A name only ever picks among `folders`, so nothing else can be listed or deleted.
fn choose(folders: Vec<SavedFolder>, names: &[PathBuf]) -> Result<Vec<SavedFolder>, Failure> {
    let is_unknown = |name: &&PathBuf| !folders.iter().any(|folder| is_named(folder, name));
    if let Some(unknown) = names.iter().find(is_unknown) {
        return Err(Failure::usage(format!(
            "there is no saved folder {}; `twinlog saved` lists them",
            printable_path(unknown)
        )));
    }
    let is_chosen = |folder: &SavedFolder| names.iter().any(|name| is_named(folder, name));
    Ok(folders.into_iter().filter(is_chosen).collect())
}

/// `given` is the folder's name, its path, or the path of the folder that it shares with other groups.
fn is_named(folder: &SavedFolder, given: &Path) -> bool {
    if given == Path::new(&folder.name) {
        return true;
    }
    let (Ok(given), Ok(own)) = (given.canonicalize(), folder.path.canonicalize()) else {
        return false;
    };
    given == own || (own.parent() == Some(&given) && given.ends_with(&folder.name))
}

/// Links are not followed.
fn files(folder: &SavedFolder) -> impl Iterator<Item = walkdir::DirEntry> {
    let entries = WalkDir::new(&folder.path).sort_by_file_name().into_iter();
    entries
        .flatten()
        .filter(|entry| !entry.file_type().is_dir())
}

impl<'a> FolderLine<'a> {
    fn of(folder: &'a SavedFolder) -> Self {
        Self {
            name: printable(folder.name.as_bytes()),
            time: folder.time().map(|time| time.to_string()),
            cause: folder.cause.name(),
            group: printable(folder.group.as_bytes()),
            files: files(folder).count() as u64,
            bytes: folder.bytes(),
            path: printable_path(&folder.path),
        }
    }
}

fn list_folders(
    local: &LocalNode,
    folders: &[SavedFolder],
    output: Output,
) -> Result<Exit, Failure> {
    let lines: Vec<_> = folders.iter().map(FolderLine::of).collect();
    let rows = folders.iter().zip(&lines).map(|(folder, line)| {
        [
            line.name.clone(),
            folder.time().map_or("-".into(), local_time),
            line.cause.to_owned(),
            line.group.clone(),
            line.files.to_string(),
            size(line.bytes),
            line.path.clone(),
        ]
    });
    let text = if lines.is_empty() {
        format!("nothing is saved on {}", local.name)
    } else {
        let header = ["NAME", "TIME", "CAUSE", "GROUP", "FILES", "SIZE", "PATH"];
        table(header, rows)
    };
    output.conclude(Exit::Fine, &lines, &text)
}

fn list_files(folders: &[SavedFolder], output: Output) -> Result<Exit, Failure> {
    let mut lines = Vec::new();
    for folder in folders {
        for entry in files(folder) {
            let path = entry.path();
            lines.push(FileLine {
                name: printable(folder.name.as_bytes()),
                group: printable(folder.group.as_bytes()),
                file: printable_path(path.strip_prefix(&folder.path).unwrap_or(path)),
                bytes: entry.metadata().context("read", path)?.len(),
                path: printable_path(path),
            });
        }
    }
    let rows = lines
        .iter()
        .map(|line| [size(line.bytes), line.path.clone()]);
    output.conclude(Exit::Fine, &lines, table(["SIZE", "PATH"], rows))
}

fn discard(
    local: &LocalNode,
    folders: &[SavedFolder],
    is_confirmed: bool,
    output: Output,
) -> Result<Exit, Failure> {
    let lines: Vec<_> = folders.iter().map(FolderLine::of).collect();
    let files = lines.iter().map(|line| line.files).sum();
    let files = counted(files, "saved file", "saved files");
    let bytes = size(lines.iter().map(|line| line.bytes).sum());
    let amount = format!("{files} ({bytes})");
    if !is_confirmed {
        confirm(&format!(
            "this deletes {amount}, of which there may be no other copy"
        ))?;
    }
    for folder in folders {
        remove_tree(&folder.path).context("delete", &folder.path)?;
        // It stays while another group has data in it.
        let _ = fs::remove_dir(saved_directory(&local.state_dir).join(&folder.name));
    }
    output.conclude(Exit::Fine, &lines, format!("discarded {amount}"))
}

/// Saved directories keep their modes, and only root can empty one that is read-only.
fn remove_tree(top: &Path) -> std::io::Result<()> {
    fs::remove_dir_all(top).or_else(|_| {
        for entry in WalkDir::new(top).into_iter().flatten() {
            if entry.file_type().is_dir() {
                let _ = fs::set_permissions(entry.path(), fs::Permissions::from_mode(0o700));
            }
        }
        fs::remove_dir_all(top)
    })
}

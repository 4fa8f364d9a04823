//! The replicated directories, and whom their files belong to.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use twinlog_daemon::protocol::Owners;
use twinlog_files::{Placement, require_outside};
use twinlog_replicator::printable_path;
use walkdir::WalkDir;

use super::Subject;
use super::report::{Grade, Report, Verdict};
use crate::offline;

/// Of each directory. A tree has few owners, and a check must not take minutes.
const OBJECTS_SAMPLED: usize = 50_000;
/// Their inodes do not last, or they can be changed from elsewhere.
const UNFIT_FILE_SYSTEMS: [&str; 9] = [
    "9p", "ceph", "cifs", "exfat", "fuse", "nfs", "overlay", "smb", "vfat",
];

pub(super) fn check(subject: &Subject<'_>, report: &mut Report) -> Owners {
    let mut owners = Owners::default();
    for (path, _) in offline::directories(subject.local) {
        let verdict = examine(subject, path, &mut owners);
        let verdict = verdict.unwrap_or_else(|fault| Grade::Fault.with(fault));
        report.add("directory", verdict);
    }
    owners
}

fn examine(subject: &Subject<'_>, path: &Path, owners: &mut Owners) -> Result<Verdict, String> {
    let shown = path.display();
    let placement = Placement::of(path).map_err(|error| error.to_string())?;
    // Any call on it would fail, or wait for the next daemon.
    if placement.is_captured && !subject.is_running {
        let fix = "start this node's daemon, or run `twinlog release` for the plain directory";
        return Err(format!(
            "{shown} is covered by the mount of a daemon that has died, or is another node's; {fix}"
        ));
    }
    require_outside(path, &subject.local.own_files()).map_err(|error| error.to_string())?;
    let is_backup = subject.is_backup();
    let listing = match fs::read_dir(path) {
        Ok(listing) => Some(listing),
        Err(cause) if cause.kind() == ErrorKind::NotFound && is_backup => None,
        Err(cause) => {
            return Err(format!(
                "cannot read {shown}: {cause}; create it, mount its disk, or correct `path`"
            ));
        }
    };
    let entries = listing.into_iter().flatten().flatten();
    let mut names = entries.map(|entry| entry.file_name());
    if subject.is_new
        && is_backup
        && let Some(name) = names.find(|name| name != "lost+found")
    {
        return Err(format!(
            "{shown} holds {}, and a new backup starts empty; correct `path`, move everything \
             away, or run `twinlog rejoin` to adopt it",
            printable_path(name.as_ref())
        ));
    }
    if placement.is_read_only {
        return Err(format!(
            "{shown} is on a read-only file system; mount that for writing"
        ));
    }
    let objects = WalkDir::new(path)
        .into_iter()
        .flatten()
        .take(OBJECTS_SAMPLED);
    for found in objects.filter_map(|entry| entry.path().symlink_metadata().ok()) {
        owners.users.insert(found.uid());
        owners.groups.insert(found.gid());
    }
    let found = format!("{shown} is on {}", placement.file_system);
    let is_on = |unfit| placement.file_system.starts_with(unfit);
    if UNFIT_FILE_SYSTEMS.into_iter().any(is_on) {
        return Ok(Grade::Warning.with(format!(
            "{found}, where changes or inodes may escape twinlog; use a local disk, such \
                 as one with ext4"
        )));
    }
    Ok(Grade::Ok.with(found))
}

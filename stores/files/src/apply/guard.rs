//! Refuses a directory that is not this backup's. A first copy would wipe its files, or fill the bare mount
//! point of a disk that comes later.

use std::path::Path;

use twinlog_replicator::{Error, printable_path};

use crate::change::{Kind, Name};
use crate::disk::Handle;
use crate::error::Context;

pub(super) fn not_the_copy(path: &Path, finding: &str) -> Error {
    Error::Refused(format!(
        "the directory {} {finding}; is its disk mounted? If the change is meant, start once with \
         `twinlog run --accept-directory` to fill an empty directory, or run `twinlog rejoin` to \
         save what differs and adopt the rest",
        path.display()
    ))
}

/// For a directory that no catalog describes.
pub(super) fn require_empty(path: &Path, root: &Handle, stages: &[Name]) -> Result<(), Error> {
    // Every new ext4 file system has one.
    let lost_and_found = Name::own("lost+found");
    let child = root.child(&lost_and_found);
    let is_bare = child.and_then(|found| found.is_empty()).unwrap_or(false);
    let mut names = root.names().context("list", path)?;
    names.retain(|name| !(stages.contains(name) || (is_bare && *name == lost_and_found)));
    if let Some(name) = names.first() {
        return Err(Error::Refused(format!(
            "{} is not empty: it holds {}, and is left as it is. A backup with no state starts \
             from an empty directory, so correct `path`, move everything away, or run `twinlog \
             rejoin` to save what differs and adopt the rest",
            path.display(),
            printable_path(name.as_os_str().as_ref())
        )));
    }
    if is_bare {
        let removed = root.unlink(&lost_and_found, Kind::Directory);
        removed.context("remove lost+found from", path)?;
    }

    Ok(())
}

//! Refuses to start on a directory that is not the one that was being replicated.
//!
//! A disk that failed to mount leaves an empty directory, and a snapshot that was put back leaves an old
//! one. Replicating either would destroy the newer files on the backup.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::{Error as ReplicationError, Start};

use super::state::Occupancy;
use crate::Error;
use crate::catalog::Catalog;
use crate::catalog::handles::Handles;
use crate::catalog::identity::{self, Identity};
use crate::change::ROOT;
use crate::disk::{Handle, dir_lock};
use crate::error::Context;

/// Going back in time undoes the latest changes first, so only this many objects are looked at.
const LATEST_OBJECTS: usize = 256;

fn refusal(path: &Path, finding: &str) -> ReplicationError {
    ReplicationError::Refused(format!(
        "{} {finding}; is its disk mounted? The backup is untouched. To make the backup match the \
         directory as it is now, make sure that it exists and start once with `twinlog run \
         --accept-directory`",
        path.display()
    ))
}

pub(super) fn require_directory(
    path: &Path,
    start: &Start,
    catalog: &Catalog,
) -> Result<(), ReplicationError> {
    if !dir_lock::is_missing(path) {
        return Ok(());
    }
    if catalog.get(ROOT).is_some() && !start.is_accepted {
        return Err(refusal(path, "is gone"));
    }
    let path = path.display();
    let message = format!("the directory {path} does not exist; create it, or correct `path`");
    Err(Error::Unsuitable(message).into())
}

/// Fails if the directory has been emptied or replaced, or has gone back in time.
pub(super) fn require_same_tree(
    path: &Path,
    root: &Handle,
    catalog: &Catalog,
    occupancy: &Occupancy,
    state_directory: &Path,
) -> Result<(), ReplicationError> {
    if occupancy.is_occupied() && root.is_empty().context("list", path)? {
        let finding = "is empty, but it held files when twinlog last ran";
        return Err(refusal(path, finding));
    }
    if catalog.get(ROOT).is_none() {
        return Ok(());
    }
    let sign = match identity::identify(root, catalog, state_directory)? {
        Identity::Other => {
            let finding = "is not the directory that twinlog last replicated";
            return Err(refusal(path, finding));
        }
        Identity::Snapshot => "it is a snapshot, or is on another disk".to_owned(),
        Identity::Same => match older_object(root, catalog).context("read", path)? {
            Some(id) => format!("{} is older than it was", catalog.name(id)),
            None => return Ok(()),
        },
    };
    Err(ReplicationError::Refused(format!(
        "{} has gone back in time since twinlog last ran: {sign}. The backup is untouched, and may \
         have newer files, so run `twinlog failover` there. To make the backup match the directory \
         as it is now, start once with `twinlog run --accept-directory`",
        path.display()
    )))
}

/// An object whose ctime is earlier than the catalog's. No call can make it so, and neither can a power
/// cut, because a catalog is stored only after the disk is synced.
fn older_object(root: &Handle, catalog: &Catalog) -> io::Result<Option<ObjectId>> {
    let ctime = |id| Some(catalog.inode(id)?.ctime);
    let mut latest = catalog.ids_where(|_, _| true);
    if latest.len() > LATEST_OBJECTS {
        latest.select_nth_unstable_by_key(LATEST_OBJECTS, |&id| std::cmp::Reverse(ctime(id)));
        latest.truncate(LATEST_OBJECTS);
    }
    let root = root.adopt(root.as_fd().try_clone_to_owned()?);
    let handles = Handles::new(Arc::new(root));
    let now = Timestamp::now();
    let is_older = |id: ObjectId| {
        let stat = handles.open(catalog, id).ok()?.stat().ok()?;
        // While the clock is behind, a new change looks old too.
        Some(ctime(id).is_some_and(|known| stat.ctime < known && known <= now))
    };
    // Of an object that is not there, the nearest directory that is tells when it went.
    Ok(latest.into_iter().find_map(|id| {
        let (found, is_older) = catalog
            .upward(id)
            .find_map(|id| Some((id, is_older(id)?)))?;
        is_older.then_some(found)
    }))
}

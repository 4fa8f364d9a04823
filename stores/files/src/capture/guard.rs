//! Refuses to start on a directory that is not the one that was being replicated.
//!
//! A disk that failed to mount leaves an empty directory, and a snapshot that was put back leaves an old
//! one. Replicating either would destroy the newer files on the backup.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::Error as ReplicationError;

use super::CaptureSettings;
use crate::Error;
use crate::catalog::Catalog;
use crate::change::ROOT;
use crate::disk::identity::{self, Identity};
use crate::disk::{Handle, Handles, Stat, claim};
use crate::error::Context;

pub(crate) const OCCUPIED: &str = "occupied";
/// Going back in time undoes the latest changes first, so only this many objects are looked at.
const LATEST_OBJECTS: usize = 256;

/// Whether the tree holds anything. Unlike the stored catalog, it is up to date after a kill.
pub(super) struct Occupancy {
    file: File,
    occupied: bool,
}

impl Occupancy {
    pub(super) fn open(state_directory: &Path) -> Result<Self, Error> {
        let path = state_directory.join(OCCUPIED);
        let open = || {
            let mut options = File::options();
            let file = options
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)?;
            let mut flag = [b'0'];
            file.read_at(&mut flag, 0)?;
            file.write_all_at(&flag, 0)?;
            let occupied = flag == [b'1'];
            io::Result::Ok(Self { file, occupied })
        };
        open().context("open", &path)
    }

    pub(super) fn set(&mut self, occupied: bool) {
        let flag = if occupied { b"1" } else { b"0" };
        // After a failure the next change tries again.
        if occupied != self.occupied && self.file.write_all_at(flag, 0).is_ok() {
            self.occupied = occupied;
        }
    }
}

fn refusal(settings: &CaptureSettings, finding: &str) -> ReplicationError {
    ReplicationError::Refused(format!(
        "{} {finding}; is its disk mounted? The backup is untouched. To make the backup match the \
         directory as it is now, make sure that it exists and start once with `twinlog run \
         --accept-directory`",
        settings.path.display()
    ))
}

pub(super) fn require_directory(
    settings: &CaptureSettings,
    catalog: &Catalog,
) -> Result<(), ReplicationError> {
    if !claim::is_missing(&settings.path) {
        return Ok(());
    }
    if catalog.get(ROOT).is_some() && !settings.accept_directory {
        return Err(refusal(settings, "is gone"));
    }
    let path = settings.path.display();
    let message = format!("the directory {path} does not exist; create it, or correct `path`");
    Err(Error::Unsuitable(message).into())
}

/// Returns the root's attributes.
pub(super) fn require_same_tree(
    settings: &CaptureSettings,
    root: &Handle,
    catalog: &Catalog,
    occupancy: &Occupancy,
    state_directory: &Path,
) -> Result<Stat, ReplicationError> {
    let stat = root.stat().context("read", &settings.path)?;
    if !settings.accept_directory {
        if occupancy.occupied && root.is_empty().context("list", &settings.path)? {
            let finding = "is empty, but it held files when twinlog last ran";
            return Err(refusal(settings, finding));
        }
        if catalog.get(ROOT).is_some() {
            require_as_left(settings, root, catalog, state_directory)?;
        }
    }
    identity::record(root, state_directory)?;
    Ok(stat)
}

fn require_as_left(
    settings: &CaptureSettings,
    root: &Handle,
    catalog: &Catalog,
    state_directory: &Path,
) -> Result<(), ReplicationError> {
    let sign = match identity::identify(root, catalog, state_directory)? {
        Identity::Other => {
            let finding = "is not the directory that twinlog last replicated";
            return Err(refusal(settings, finding));
        }
        Identity::Snapshot => "it is a snapshot, or is on another disk".to_owned(),
        Identity::Same => match older_object(root, catalog).context("read", &settings.path)? {
            Some(id) => format!("{} is older than it was", catalog.name(id)),
            None => return Ok(()),
        },
    };
    Err(ReplicationError::Refused(format!(
        "{} has gone back in time since twinlog last ran: {sign}. The backup is untouched, and may \
         have newer files, so run `twinlog failover` there. To make the backup match the directory \
         as it is now, start once with `twinlog run --accept-directory`",
        settings.path.display()
    )))
}

/// An object whose ctime is earlier than the catalog's. No call can make it so, and neither can a power
/// cut, because a catalog is stored only after the disk is synced.
fn older_object(root: &Handle, catalog: &Catalog) -> io::Result<Option<ObjectId>> {
    let ctime = |id| Some(catalog.get(id)?.inode?.ctime);
    let mut latest: Vec<_> = catalog.iter().map(|(id, _)| id).collect();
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
    let parent = |&id: &ObjectId| Some(catalog.get(id)?.links.first()?.parent);
    Ok(latest.into_iter().find_map(|id| {
        let mut upward = std::iter::successors(Some(id), parent).take(catalog.len());
        let (found, is_older) = upward.find_map(|id| Some((id, is_older(id)?)))?;
        is_older.then_some(found)
    }))
}

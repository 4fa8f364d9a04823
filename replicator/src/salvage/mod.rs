//! Saves what a repair, a resync or a rejoin is about to destroy, since that may be the only copy.
//!
//! A store copies the data into a [`Batch`], commits that, and only then touches the original. What is
//! saved is plain files, which the operator reads with any tool. Only the operator deletes them, so at
//! the limit it is the new work that is refused.

mod batch;
mod folders;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

pub use self::batch::{Batch, SavedFile};
pub use self::folders::{
    Cause, SavedFolder, adopt_set_aside, saved_directory, saved_folders, set_aside_folders,
};
use crate::{Alarm, Code, Error, Problems, first_few};

/// The journal and the state files share the disk, so this much of it stays free, or an eighth of a small one.
const SPARED_BYTES: u64 = 256 << 20;
/// The operator hears of the limit when this share of it is used.
const WARNING_PERCENT: u64 = 80;

#[derive(Clone)]
pub struct SalvageSettings {
    /// The node's [`saved_directory`].
    pub directory: PathBuf,
    /// All groups of the node have the same. It is held to make, fill or remove a folder that their batches
    /// share, since each of those looks at the folder first, and then acts on what it saw.
    pub folders_lock: Arc<Mutex<()>>,
    pub group: String,
    pub limit_bytes: u64,
}

/// What counts against the limit.
#[derive(Default)]
struct Usage {
    /// Each folder's size, so that it is not read again at every review.
    folders: HashMap<PathBuf, u64>,
    /// By batches that are not yet committed.
    reserved_bytes: u64,
}

impl Usage {
    fn bytes(&self) -> u64 {
        self.folders.values().sum::<u64>() + self.reserved_bytes
    }
}

/// One group's saved data on this node.
pub struct Salvage {
    settings: SalvageSettings,
    usage: Mutex<Usage>,
    disputed: Alarm,
    nearly_full: Alarm,
}

impl Salvage {
    /// No other may be open for the group.
    pub fn open(settings: SalvageSettings, problems: &Problems) -> Arc<Self> {
        batch::remove_unfinished(&settings);
        let salvage = Self {
            settings,
            usage: Mutex::default(),
            disputed: problems.alarm(Code::Disputed),
            nearly_full: problems.alarm(Code::SavedLimit),
        };
        salvage.take_stock();
        Arc::new(salvage)
    }

    /// Nothing is written until something is put into it.
    pub fn begin(self: &Arc<Self>, cause: Cause) -> Batch {
        Batch::new(Arc::clone(self), cause)
    }

    /// Ends the alarms whose folders the operator has deleted.
    pub(crate) fn review(&self) {
        if self.disputed.is_raised() || self.nearly_full.is_raised() {
            self.take_stock();
        }
    }

    fn take_stock(&self) {
        let mut usage = self.usage.lock();
        let mut folders = saved_folders(&self.settings.directory);
        folders.retain(|folder| folder.group == self.settings.group);
        let size = |folder: &SavedFolder| {
            let known = usage.folders.get(&folder.path).copied();
            (folder.path.clone(), known.unwrap_or_else(|| folder.bytes()))
        };
        usage.folders = folders.iter().map(size).collect();

        folders.retain(|folder| folder.cause == Cause::Disputed);
        let paths = folders
            .iter()
            .map(|folder| folder.path.display().to_string());
        if folders.is_empty() {
            self.disputed.clear();
        } else {
            self.disputed.raise(format!(
                "files differed between the nodes though nothing had changed them, so a disk may \
                 be failing, and either copy may be the bad one. Both nodes now have the \
                 primary's, and the backup's is in {}. Compare them, copy any good one into the \
                 primary's directory, and run `twinlog saved --discard` on the folder",
                first_few(paths)
            ));
        }

        let saved_bytes: u64 = usage.folders.values().sum();
        if saved_bytes > self.settings.limit_bytes / 100 * WARNING_PERCENT {
            self.nearly_full.raise(format!(
                "saved data takes over {WARNING_PERCENT}% of saved_limit, at which repairs and \
                 resyncs are refused; look at `twinlog saved`, and discard what is not needed"
            ));
        } else {
            self.nearly_full.clear();
        }
    }

    fn reserve(&self, bytes: u64) -> Result<(), Error> {
        let mut usage = self.usage.lock();
        let fits = |usage: &Usage| usage.bytes().saturating_add(bytes) <= self.settings.limit_bytes;
        if !fits(&usage) {
            // The operator may have made room, within a folder too.
            for (path, size) in &mut usage.folders {
                *size = folders::size_of_tree(path);
            }
        }
        if !fits(&usage) {
            return Err(refusal("saved_limit is reached", "raise saved_limit"));
        }
        if !has_room(&self.settings.directory, bytes) {
            return Err(refusal("the disk of state_dir is too full", "free space"));
        }
        usage.reserved_bytes += bytes;
        Ok(())
    }
}

fn refusal(cause: &str, fix: &str) -> Error {
    Error::Guarded(format!(
        "what that would destroy on this node cannot be saved first, because {cause}. Discard \
         what `twinlog saved` lists there, or {fix}. On a backup whose primary is right, `twinlog \
         resync OBJECT --force` goes on without it"
    ))
}

/// A disk that cannot be asked fails the write instead.
fn has_room(directory: &Path, bytes: u64) -> bool {
    let Ok(disk) = rustix::fs::statvfs(directory.parent().unwrap_or(directory)) else {
        return true;
    };
    let spared = SPARED_BYTES.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 8);
    disk.f_bavail.saturating_mul(disk.f_frsize) >= bytes.saturating_add(spared)
}

#[cfg(test)]
mod tests;

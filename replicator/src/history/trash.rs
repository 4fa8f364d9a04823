//! Removes directories in the background, since a change of role must not wait for a million files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Error;
use crate::state_file::io_error;

static REMOVALS: AtomicUsize = AtomicUsize::new(0);

/// Whether room is about to come free.
pub(super) fn is_emptying() -> bool {
    REMOVALS.load(Ordering::SeqCst) > 0
}

fn remove_soon(directory: PathBuf) {
    REMOVALS.fetch_add(1, Ordering::SeqCst);
    std::thread::spawn(move || {
        // What stays is swept at the next start.
        let _ = fs::remove_dir_all(directory);
        REMOVALS.fetch_sub(1, Ordering::SeqCst);
    });
}

/// The rename is durable first, so that a crash cannot leave a part of it under its name.
pub(super) fn discard(directory: &Path) -> Result<(), Error> {
    let doomed = directory.with_file_name(format!("{:016x}.old", fastrand::u64(..)));
    fs::rename(directory, &doomed)
        .and_then(|()| File::open(directory.with_file_name("."))?.sync_all())
        .map_err(|cause| io_error("remove", directory, cause))?;
    remove_soon(doomed);
    Ok(())
}

/// Removes what a crash has left of drafts, and of what was being discarded.
pub(super) fn sweep(directory: &Path) {
    let entries: Vec<_> = fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .collect();
    for path in entries
        .iter()
        .map(fs::DirEntry::path)
        .filter(|path| path.is_dir())
    {
        match path.extension().and_then(|it| it.to_str()) {
            // The next draft may want its name.
            Some("new") => _ = discard(&path),
            Some("old") => remove_soon(path),
            _ => {}
        }
    }
}

//! Lists directories.
//!
//! A directory is opened anew for each request, at the disk's own offset, so that a listing needs
//! no state and outlives the daemon. That does not do for btrfs. It puts every new name last, and
//! ends a listing where the directory ended when it was opened. A program that replaces each file
//! as it is listed would so never reach the end. There, each open directory has a *snapshot* of
//! its names.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use fuser::{Errno, FileHandle, FopenFlags, ReplyDirectory, ReplyDirectoryPlus, ReplyOpen};
use parking_lot::Mutex;
use twinlog_journal::ObjectId;

use super::convert::{attributes, errno};
use super::replies::{generation, ttl};
use crate::capture::tree::{Node, Tree};

/// What the kernel sends for a directory that it has opened without asking.
const NO_HANDLE: FileHandle = FileHandle(0);

pub(super) struct Listings {
    tree: Arc<Tree>,
    snapshots: Mutex<HashMap<u64, Arc<Snapshot>>>,
}

/// One request for part of a directory.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    directory: ObjectId,
    handle: FileHandle,
    offset: u64,
}

impl Cursor {
    pub(super) fn new(directory: ObjectId, handle: FileHandle, offset: u64) -> Self {
        Self {
            directory,
            handle,
            offset,
        }
    }
}

struct Snapshot {
    start: u64,
    /// Each name with the disk's offset after it. On btrfs those rise.
    entries: Vec<(Box<[u8]>, u64)>,
}

impl Listings {
    pub(super) fn new(tree: Arc<Tree>) -> Self {
        let snapshots = Mutex::default();
        Self { tree, snapshots }
    }

    pub(super) fn open(&self, reply: ReplyOpen) {
        if self.tree.claim.mount.file_system == "btrfs" {
            // Random, so that it is none that an earlier daemon gave out. The flags leave the
            // kernel's cache of listings off, which would mix one snapshot with another.
            reply.opened(FileHandle(fastrand::u64(1..)), FopenFlags::empty());
        } else {
            // The kernel never asks again.
            reply.error(Errno::ENOSYS);
        }
    }

    pub(super) fn close(&self, handle: FileHandle) {
        self.snapshots.lock().remove(&handle.0);
    }

    pub(super) fn send_names(&self, cursor: Cursor, mut reply: ReplyDirectory) {
        let listed = self.list(cursor, |name, next, found| {
            let found = attributes(found);
            if reply.add(found.ino, next, found.kind, OsStr::from_bytes(name)) {
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    /// Each entry counts as a lookup.
    pub(super) fn send_entries(&self, cursor: Cursor, mut reply: ReplyDirectoryPlus) {
        let ttl = ttl(&self.tree);
        let mut added = false;
        let listed = self.list(cursor, |name, next, found| {
            let attributes = attributes(found);
            let generation = generation(&self.tree, found);
            let shown = OsStr::from_bytes(name);
            if reply.add(attributes.ino, next, shown, ttl, &attributes, generation) {
                return ControlFlow::Break(());
            }
            if !matches!(name, b"." | b"..") {
                self.tree.remember(found.id);
            }
            added = true;
            ControlFlow::Continue(())
        });
        match listed {
            Err(error) if !added => reply.error(errno(error)),
            // What was counted must be sent. An error comes again with the next request.
            _ => reply.ok(),
        }
    }

    /// Offers `visit` each entry from the cursor on, with the offset that follows it.
    fn list(
        &self,
        cursor: Cursor,
        mut visit: impl FnMut(&[u8], u64, &Node) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let snapshot = match cursor.handle {
            NO_HANDLE => None,
            _ => Some(self.snapshot(cursor)?),
        };
        let _names = self.tree.names.read();
        let directory = self.tree.open_locked(cursor.directory)?;
        let mut offer =
            |name: &[u8], next| match self.tree.find_listed(cursor.directory, &directory, name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    Ok(ControlFlow::Continue(()))
                }
                found => io::Result::Ok(visit(name, next, &found?)),
            };
        let Some(Snapshot { entries, .. }) = snapshot.as_deref() else {
            return directory.list(cursor.offset, |entry| offer(entry.name, entry.next));
        };
        let first = entries.partition_point(|&(_, next)| next <= cursor.offset);
        for (name, next) in &entries[first..] {
            if offer(name, *next)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// A new one is taken when a listing begins or is rewound, and when it was begun under an
    /// earlier daemon.
    fn snapshot(&self, cursor: Cursor) -> io::Result<Arc<Snapshot>> {
        if let Some(kept) = self.snapshots.lock().get(&cursor.handle.0)
            && cursor.offset != 0
            && cursor.offset >= kept.start
        {
            return Ok(Arc::clone(kept));
        }
        let mut entries = Vec::new();
        let directory = self.tree.open(cursor.directory)?;
        directory.list(cursor.offset, |entry| {
            entries.push((entry.name.into(), entry.next));
            Ok(ControlFlow::Continue(()))
        })?;
        let start = cursor.offset;
        let snapshot = Arc::new(Snapshot { start, entries });
        self.snapshots
            .lock()
            .insert(cursor.handle.0, Arc::clone(&snapshot));
        Ok(snapshot)
    }
}

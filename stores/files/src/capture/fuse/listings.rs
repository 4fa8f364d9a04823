//! Lists directories.
//!
//! A directory is opened anew for each request, at the disk's own offset, so that a listing needs
//! no state and outlives the daemon. That does not do for btrfs. It puts every new name last, and
//! ends a listing where the directory ended when it was opened. A program that replaces each file
//! as it is listed would so never reach the end. There, each open directory keeps a list of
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
use crate::capture::tree::{CapturedTree, Node};

/// What the kernel sends for a directory that it has opened without asking.
const NO_HANDLE: FileHandle = FileHandle(0);

pub(super) struct Listings {
    tree: Arc<CapturedTree>,
    name_lists: Mutex<HashMap<u64, Arc<NameList>>>,
}

/// One request for part of a directory.
#[derive(Clone, Copy)]
pub(super) struct ListRequest {
    directory: ObjectId,
    handle: FileHandle,
    offset: u64,
}

impl ListRequest {
    pub(super) fn new(directory: ObjectId, handle: FileHandle, offset: u64) -> Self {
        Self {
            directory,
            handle,
            offset,
        }
    }
}

struct NameList {
    start: u64,
    /// Each name with the disk's offset after it. On btrfs those rise.
    entries: Vec<(Box<[u8]>, u64)>,
}

impl Listings {
    pub(super) fn new(tree: Arc<CapturedTree>) -> Self {
        let name_lists = Mutex::default();
        Self { tree, name_lists }
    }

    pub(super) fn open(&self, reply: ReplyOpen) {
        if self.tree.dir_lock.mount.file_system == "btrfs" {
            // Random, so that it is none that an earlier daemon gave out. The flags leave the
            // kernel's cache of listings off, which would mix one list with another.
            reply.opened(FileHandle(fastrand::u64(1..)), FopenFlags::empty());
        } else {
            // The kernel never asks again.
            reply.error(Errno::ENOSYS);
        }
    }

    pub(super) fn close(&self, handle: FileHandle) {
        self.name_lists.lock().remove(&handle.0);
    }

    pub(super) fn send_names(&self, request: ListRequest, mut reply: ReplyDirectory) {
        let listed = self.list(request, |name, next, found| {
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
    pub(super) fn send_entries(&self, request: ListRequest, mut reply: ReplyDirectoryPlus) {
        let ttl = ttl(&self.tree);
        let mut added = false;
        let listed = self.list(request, |name, next, found| {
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

    /// Offers `visit` each entry from the request's offset on, with the offset that follows it.
    fn list(
        &self,
        request: ListRequest,
        mut visit: impl FnMut(&[u8], u64, &Node) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let name_list = match request.handle {
            NO_HANDLE => None,
            _ => Some(self.name_list(request)?),
        };
        let _names = self.tree.names.read();
        let directory = self.tree.open_locked(request.directory)?;
        let mut offer =
            |name: &[u8], next| match self.tree.find_listed(request.directory, &directory, name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    Ok(ControlFlow::Continue(()))
                }
                found => io::Result::Ok(visit(name, next, &found?)),
            };
        let Some(NameList { entries, .. }) = name_list.as_deref() else {
            return directory.list(request.offset, |entry| offer(entry.name, entry.next));
        };
        let first = entries.partition_point(|&(_, next)| next <= request.offset);
        for (name, next) in &entries[first..] {
            if offer(name, *next)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// A new one is taken when a listing begins or is rewound, and when it was begun under an
    /// earlier daemon.
    fn name_list(&self, request: ListRequest) -> io::Result<Arc<NameList>> {
        if let Some(kept) = self.name_lists.lock().get(&request.handle.0)
            && request.offset != 0
            && request.offset >= kept.start
        {
            return Ok(Arc::clone(kept));
        }
        let mut entries = Vec::new();
        let directory = self.tree.open(request.directory)?;
        directory.list(request.offset, |entry| {
            entries.push((entry.name.into(), entry.next));
            Ok(ControlFlow::Continue(()))
        })?;
        let start = request.offset;
        let name_list = Arc::new(NameList { start, entries });
        self.name_lists
            .lock()
            .insert(request.handle.0, Arc::clone(&name_list));
        Ok(name_list)
    }
}

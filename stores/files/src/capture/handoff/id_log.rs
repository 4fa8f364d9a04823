//! What the kernel was told since the last checkpoint, in a file that lives in memory.
//!
//! The file is a row of slots, of which the first is its head. None spans two pages, so a kill never
//! tears one. The next daemon may be a later release, which must refuse a format that it does not know.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, MemfdFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;
use twinlog_replicator::state_file::{decode, encode};

use super::{Handshake, RequestId, warn_of_loss};
use crate::disk::{InodeKey, fd_store};

const FORMAT_VERSION: u8 = 1;
/// A slot is the format version, a length, and that many bytes.
const SLOT_BYTES: usize = 64;

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::capture) enum LogRecord {
    /// An id is about to be given out. A file with no name is not to be found by its inode.
    Given(ObjectId, Option<InodeKey>),
    /// Two names are about to be exchanged, of which the first now has this inode.
    Exchange(RequestId, InodeKey),
}

#[derive(Serialize, Deserialize)]
struct Head {
    /// Absent while the mount is not kept.
    handshake: Option<Handshake>,
    /// The slots before this one are discarded, and the stored catalog stands in for them.
    first: u64,
    /// A catalog that has not got to this id is not that one.
    last_stored_id: ObjectId,
}

struct Extent {
    head: Head,
    end: u64,
}

pub(in crate::capture) struct NodeIdLog {
    /// Of the mount.
    path: PathBuf,
    file: File,
    extent: Mutex<Extent>,
}

fn read_slot<T: DeserializeOwned>(file: &File, index: u64) -> Option<T> {
    let mut slot = [0; SLOT_BYTES];
    file.read_exact_at(&mut slot, index * SLOT_BYTES as u64)
        .ok()?;
    match &slot {
        [FORMAT_VERSION, length, rest @ ..] => decode(rest.get(..usize::from(*length))?),
        _ => None,
    }
}

impl NodeIdLog {
    pub(super) fn new(path: &Path, last_stored_id: ObjectId) -> io::Result<Self> {
        let file = rustix::fs::memfd_create("twinlog-notes", MemfdFlags::CLOEXEC)?.into();
        let head = Head {
            handshake: None,
            first: 1,
            last_stored_id,
        };
        Ok(Self {
            path: path.to_owned(),
            file,
            extent: Mutex::new(Extent { head, end: 1 }),
        })
    }

    /// `None` unless the log, and a catalog that has got to `last_stored_id`, have every id.
    pub(super) fn open(
        file: OwnedFd,
        path: &Path,
        last_stored_id: ObjectId,
    ) -> Option<(Self, Handshake, Vec<LogRecord>)> {
        let file = File::from(file);
        let head =
            read_slot::<Head>(&file, 0).filter(|head| head.last_stored_id <= last_stored_id)?;
        let handshake = head.handshake.filter(Handshake::is_as_wanted)?;
        let end = file.metadata().ok()?.len() / SLOT_BYTES as u64;
        let records = (head.first..end)
            .map(|index| read_slot(&file, index))
            .collect::<Option<_>>()?;
        let log = Self {
            path: path.to_owned(),
            file,
            extent: Mutex::new(Extent { head, end }),
        };
        Some((log, handshake, records))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the next daemon will be able to serve the mount.
    pub(in crate::capture) fn is_kept(&self) -> bool {
        self.extent.lock().head.handshake.is_some()
    }

    pub(super) fn begin(&self, handshake: Handshake) -> io::Result<()> {
        let head = &mut self.extent.lock().head;
        head.handshake = Some(handshake);
        self.write_slot(0, head)
    }

    pub(super) fn give_up(&self, cause: &io::Error) {
        self.extent.lock().head.handshake = None;
        fd_store::withdraw(&self.path);
        warn_of_loss(&self.path, cause);
    }

    pub(in crate::capture) fn add(&self, record: LogRecord) {
        let mut extent = self.extent.lock();
        if extent.head.handshake.is_none() {
            return;
        }
        let written = self.write_slot(extent.end, &record);
        extent.end += 1;
        drop(extent);
        if let Err(cause) = written {
            self.give_up(&cause);
        }
    }

    pub(in crate::capture) fn end(&self) -> u64 {
        self.extent.lock().end
    }

    /// A catalog has been stored that has all from before `end`.
    pub(in crate::capture) fn discard_before(&self, end: u64, last_stored_id: ObjectId) {
        let head = &mut self.extent.lock().head;
        head.first = end;
        head.last_stored_id = last_stored_id;
        // After a failure they merely take up room.
        if self.write_slot(0, head).is_ok() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let slot = SLOT_BYTES as u64;
            let _ = rustix::fs::fallocate(&self.file, punch, slot, (end - 1) * slot);
        }
    }

    fn write_slot(&self, index: u64, value: &impl Serialize) -> io::Result<()> {
        let bytes = encode(value);
        let mut slot = [0; SLOT_BYTES];
        slot.get_mut(2..2 + bytes.len())
            .ok_or(io::ErrorKind::InvalidInput)?
            .copy_from_slice(&bytes);
        slot[0] = FORMAT_VERSION;
        slot[1] = bytes.len() as u8;
        self.file.write_all_at(&slot, index * SLOT_BYTES as u64)
    }
}

impl AsFd for NodeIdLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

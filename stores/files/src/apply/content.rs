//! Applies changes to one object's bytes and attributes. Regular files go to the workers.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use twinlog_journal::{Change, ObjectId, Sequence, Timestamp};
use twinlog_replicator::state_file::{decode, encode};
use twinlog_replicator::{Error, ObjectName, SpillKey, Spilled};

use super::tree::{ReplicaTree, cannot_change};
use crate::change::{ContentChange, FileChange, Kind};
use crate::disk::Handle;
use crate::error::Context;

static ZEROS: [u8; 64 << 10] = [0; _];

impl ReplicaTree {
    /// The object must be in the catalog. If the change fails, it is held.
    pub(super) fn change_content(
        &self,
        id: ObjectId,
        handle: io::Result<Arc<Handle>>,
        change: &ContentChange<'_>,
    ) -> Result<(), Error> {
        let kind = self.catalog.kind(id).unwrap_or(Kind::File);
        let handle = match handle {
            Ok(handle) if kind == Kind::File => handle,
            // A directory's mtime must keep its place among the changes to its names.
            other => {
                let _names = self.shared.names_lock.lock();
                let edited =
                    other.and_then(|handle| self.space.wait_for(|| edit(&handle, kind, change)));
                return self.holding_on_fault(id, "change", edited);
            }
        };
        let space = Arc::clone(&self.space);
        let states = Arc::clone(&self.states);
        let encoded = encode(change);
        let shared = Arc::clone(&self.shared);
        self.workers.submit(id, encoded.len(), move || {
            let change = decode(&encoded).expect("it was encoded just above");
            let path = || handle.path().unwrap_or(PathBuf::from(format!("#{id}")));
            match space.wait_for(|| edit(&handle, kind, &change)) {
                Err(error) if space.is_objects_fault(&error) => {
                    let path = path();
                    let relative = path.strip_prefix(&shared.dir_lock.path).unwrap_or(&path);
                    let name = ObjectName::File(relative.into()).to_string();
                    states.hold(id, name, cannot_change(&error), false);
                }
                edited => edited.with_path("change", path)?,
            }
            Ok(())
        })
    }

    /// False if the object is active, and the change is to be applied.
    pub(super) fn divert(&self, sequence: Sequence, time: Timestamp, change: &Change<'_>) -> bool {
        if !self.states.diverts(change.object) {
            return false;
        }
        let spilled = Spilled {
            key: SpillKey {
                commit: sequence.0,
                index: 0,
            },
            sequence,
            time,
            payload: change.payload.into(),
        };
        self.states.divert(change.object, &spilled);
        true
    }

    /// Applies changes from the object's spill queue, durably.
    pub(crate) fn catch_up(&mut self, id: ObjectId, changes: &[Spilled]) -> Result<(), Error> {
        let Some(object) = self.catalog.get_mut(id).cloned() else {
            return Ok(());
        };
        let decoded = changes.iter().map(|change| match decode(&change.payload) {
            Some(FileChange::Content(content)) => Ok(content),
            _ => Err(Error::UnknownEntry(change.sequence)),
        });
        let decoded = decoded.collect::<Result<Vec<_>, _>>()?;
        let _names = object.is_directory().then(|| self.shared.names_lock.lock());
        let apply = || {
            let handle = self.handle(id)?;
            for change in &decoded {
                self.space.wait_for(|| edit(&handle, object.kind, change))?;
            }
            match object.kind {
                Kind::File => handle.writer()?.sync_all(),
                // Its names have gone on changing.
                Kind::Directory => {
                    handle.set_mtime(object.mtime)?;
                    handle.reader()?.sync_all()
                }
                _ => self.handles.root().sync_file_system(),
            }
        };
        self.holding_on_fault(id, "change", apply())
    }
}

/// Doing it again has the same result.
pub(crate) fn edit(handle: &Handle, kind: Kind, change: &ContentChange<'_>) -> io::Result<()> {
    edit_but_for_mtime(handle, kind, change)?;
    change
        .mtime()
        .map_or(Ok(()), |mtime| handle.set_mtime(mtime))
}

pub(crate) fn edit_but_for_mtime(
    handle: &Handle,
    kind: Kind,
    change: &ContentChange<'_>,
) -> io::Result<()> {
    let file = || match kind {
        Kind::File => handle.writer(),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    };
    let set_mode = |mode| match kind {
        Kind::Symlink => Ok(()),
        _ => handle.set_mode(mode),
    };
    match *change {
        ContentChange::Write { offset, data, .. } => file()?.write_all_at(data, offset)?,
        ContentChange::Truncate { size, .. } => file()?.set_len(size)?,
        ContentChange::Allocate {
            flags,
            offset,
            length,
            ..
        } => allocate(file()?, flags, offset, length)?,
        ContentChange::Attributes { owner, mode, .. } => {
            if let Some(owner) = owner {
                handle.set_owner(Some(owner.uid), Some(owner.gid))?;
            }
            set_mode(mode)?;
        }
        ContentChange::Xattr { name, value, mode } => {
            match value {
                Some(value) => handle.ensure_xattr(name, value)?,
                None => handle.ensure_no_xattr(name)?,
            }
            set_mode(mode)?;
        }
    }
    Ok(())
}

pub(crate) fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    allocate(file, flags.bits(), range.start, range.end - range.start)
}

/// The backup's file system may lack a mode that the primary's has. The bytes still end the same.
fn allocate(file: &File, flags: u32, offset: u64, length: u64) -> io::Result<()> {
    let flags = FallocateFlags::from_bits_retain(flags);
    match fallocate(file, flags, offset, length) {
        Err(Errno::OPNOTSUPP) => {}
        other => return Ok(other?),
    }
    let size = file.metadata()?.len();
    let end = offset.saturating_add(length);
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if flags.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE)
        && fallocate(file, punch, offset, length).is_err()
    {
        let end = end.min(size);
        for at in (offset..end).step_by(ZEROS.len()) {
            file.write_all_at(&ZEROS[..(end - at).min(ZEROS.len() as u64) as usize], at)?;
        }
    }
    if end > size && !flags.contains(FallocateFlags::KEEP_SIZE) {
        file.set_len(end)?;
    }
    Ok(())
}

//! Applies changes to one object's bytes and attributes. Regular files go to the workers.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, XattrFlags, fallocate};
use rustix::io::Errno;
use twinlog_journal::ObjectId;
use twinlog_replicator::Error;
use twinlog_replicator::state_file::{decode, encode};

use super::tree::Tree;
use crate::change::{ContentChange, Kind};
use crate::disk::Handle;
use crate::error::Context;

static ZEROS: [u8; 64 << 10] = [0; _];

impl Tree {
    /// The object must be in the catalog.
    pub(super) fn change_content(
        &self,
        id: ObjectId,
        handle: Arc<Handle>,
        change: &ContentChange<'_>,
    ) -> Result<(), Error> {
        let kind = self.catalog.get(id).map_or(Kind::File, |known| known.kind);
        if kind != Kind::File {
            // A directory's mtime must keep its place among the changes to its names.
            let edited = self.room.wait_for(|| edit(&handle, kind, change));
            return Ok(edited.with_path("change", || self.path(id))?);
        }
        let (room, encoded) = (Arc::clone(&self.room), encode(change));
        self.workers.submit(id, encoded.len(), move || {
            let change = decode(&encoded).expect("it was encoded just above");
            let edited = room.wait_for(|| edit(&handle, kind, &change));
            let path = || handle.path().unwrap_or(PathBuf::from(format!("#{id}")));
            Ok(edited.with_path("change", path)?)
        })
    }
}

/// Doing it again has the same result.
fn edit(handle: &Handle, kind: Kind, change: &ContentChange<'_>) -> io::Result<()> {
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
        } => allocate(
            file()?,
            FallocateFlags::from_bits_retain(flags),
            offset,
            length,
        )?,
        ContentChange::Attributes { owner, mode, .. } => {
            if let Some(owner) = owner {
                handle.set_owner(Some(owner.uid), Some(owner.gid))?;
            }
            set_mode(mode)?;
        }
        ContentChange::Xattr { name, value, mode } => {
            match value {
                Some(value) => handle.set_xattr(name, value, XattrFlags::empty())?,
                None => handle.ensure_no_xattr(name)?,
            }
            set_mode(mode)?;
        }
    }
    change
        .mtime()
        .map_or(Ok(()), |mtime| handle.set_mtime(mtime))
}

/// The backup's file system may lack a mode that the primary's has. The bytes still end the same.
fn allocate(file: &File, flags: FallocateFlags, offset: u64, length: u64) -> io::Result<()> {
    match fallocate(file, flags, offset, length) {
        Err(Errno::OPNOTSUPP) => {}
        other => return Ok(other?),
    }
    let (size, end) = (file.metadata()?.len(), offset.saturating_add(length));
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

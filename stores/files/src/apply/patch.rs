//! Changes a file in place to the primary's copy of it, with room for only the blocks that differ.
//!
//! A patch is a redo log in the stage: a sparse file with those blocks at their offsets, and a plan. It is
//! committed once the stored header has its file among those that are `pending`, and both must be durable by then.
//! From there on, every recovery writes it again until the header says that it is done.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;
use twinlog_replicator::Error;
use twinlog_replicator::state_file::{decode, encode};

use super::FileReplica;
use super::content::punch_hole;
use super::disk_space::{DiskSpace, is_full};
use super::stage::{draft_name, plan_name, sealed_plan_name};
use crate::catalog::{Inode, Rows};
use crate::change::{Description, Kind, Name, Time};
use crate::disk::ranges::{gaps, overlaps};
use crate::disk::{Handle, InodeKey, NewNode, Stat};
use crate::error::Context;

/// What is written at once. It is a multiple of any file system's block.
const SLICE_BYTES: u64 = 1 << 20;
/// The free space with which any patch can be written, since it gives its own room back as it goes.
pub(crate) const WORKING_ROOM_BYTES: u64 = 2 * SLICE_BYTES;

/// How a file was when its blocks were compared. A new name moves its ctime, and so that is left out.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Compared {
    pub(crate) key: InodeKey,
    size: u64,
    mtime: Time,
}

impl From<&Stat> for Compared {
    fn from(
        &Stat {
            key, size, mtime, ..
        }: &Stat,
    ) -> Self {
        Self { key, size, mtime }
    }
}

/// The plan. It is stored: add no fields.
#[derive(Serialize, Deserialize)]
pub(crate) struct Patch {
    pub(crate) base: Compared,
    pub(crate) size: u64,
    /// What stays as it is, and what the staged file has. Both are in order, and all else becomes a hole.
    pub(crate) kept: Vec<Range<u64>>,
    pub(crate) data: Vec<Range<u64>>,
    pub(crate) description: Description,
}

impl Patch {
    pub(crate) fn load(stage: &Handle, name: &Name) -> io::Result<Self> {
        let file = stage.child(name)?;
        let bytes = file.read(0, file.stat()?.size as usize)?;
        decode(&bytes).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// It is durable after the next sync of the file system.
    pub(crate) fn store(&self, stage: &Handle, id: ObjectId) -> io::Result<()> {
        stage.unlink_if_there(&plan_name(id))?;
        let file = stage.create(&plan_name(id), NewNode::plain(Kind::File, 0o600))?;
        file.writer()?.write_all_at(&encode(self), 0)
    }

    /// Whether the file is still the one that this was made for.
    pub(crate) fn fits(&self, file: &Stat) -> bool {
        self.base == file.into()
    }

    /// Doing it again has the same result, wherever it was cut short.
    fn redo(&self, file: &Handle, blocks: &Handle, space: &DiskSpace) -> io::Result<()> {
        let writer = file.writer()?;
        space.wait_for(|| writer.set_len(self.size))?;
        let mut filled = [&self.kept[..], &self.data].concat();
        filled.sort_unstable_by_key(|range| range.start);
        for hole in gaps(&filled, 0..self.size) {
            // A last block that is not full is freed only by a range that takes in all of it.
            let end = if hole.end == self.size {
                hole.end.next_multiple_of(SLICE_BYTES)
            } else {
                hole.end
            };
            space.wait_for(|| punch_hole(writer, hole.start..end))?;
        }
        // From the end, so that the staged file's length can say what is left to do.
        let mut left = blocks.stat()?.size;
        while let Some(slice) = self.last_slice_before(left) {
            left = slice.start;
            let write = || self.write_slice(file, blocks, slice.clone());
            let mut written = write();
            if is_full(&written) {
                space.wait_for(|| writer.sync_all())?;
                // A cut within a block would write zeros over what a power cut may bring back.
                let needed = slice.end.next_multiple_of(SLICE_BYTES);
                blocks.writer()?.set_len(needed.min(blocks.stat()?.size))?;
                blocks.writer()?.sync_all()?;
                written = space.wait_for(write);
            }
            written?;
        }
        space.wait_for(|| file.set_description(&self.description))
    }

    /// The last slice that has data below `end`, up to the end of that data.
    fn last_slice_before(&self, end: u64) -> Option<Range<u64>> {
        let below = &self.data[..self.data.partition_point(|range| range.start < end)];
        let last = below.last()?.end.min(end).checked_sub(1)?;
        Some(last - last % SLICE_BYTES..last + 1)
    }

    fn write_slice(&self, file: &Handle, blocks: &Handle, slice: Range<u64>) -> io::Result<()> {
        for Range { start, end } in overlaps(&self.data, slice) {
            let mut data = vec![0; (end - start) as usize];
            blocks.reader()?.read_exact_at(&mut data, start)?;
            file.writer()?.write_all_at(&data, start)?;
        }
        Ok(())
    }
}

impl FileReplica {
    fn patched(&self) -> impl Iterator<Item = ObjectId> {
        let pending = self.header.pending.iter();
        pending.filter_map(|(&id, description)| (description.kind == Kind::File).then_some(id))
    }

    pub(super) fn has_patches(&self) -> bool {
        self.patched().next().is_some()
    }

    /// Commits the patches that are pending, and writes them durably. A file that cannot take its own is held,
    /// and is returned with the reason. The caller removes the stage.
    pub(crate) fn install_patches(&mut self) -> Result<HashMap<ObjectId, String>, Error> {
        let ids: Vec<_> = self.patched().collect();
        let mut failed = HashMap::new();
        if ids.is_empty() {
            return Ok(failed);
        }
        self.file.store(&self.header, &Rows::default())?;
        let tree = &mut self.tree;
        let stage = self.stage.open();
        let stage = stage.context("open the stage in", &tree.root_path)?;
        // After a copy of the whole tree, some are still under their old names.
        let moved = ids.iter().copied().filter(|&id| tree.stat(id).is_err());
        let places = tree.find_on_disk(moved)?;
        for id in ids {
            let install = || {
                let version = tree.catalog.get(id).ok_or(io::ErrorKind::NotFound)?.version;
                let patch = Patch::load(&stage, &plan_name(id))
                    .or_else(|_| Patch::load(&stage, &sealed_plan_name(id, version)))?;
                let file = match places.get(&id) {
                    Some(names) => tree.open_by_names(names)?,
                    None => {
                        (tree.file_at(&tree.catalog.path(id))).ok_or(io::ErrorKind::NotFound)?
                    }
                };
                if file.stat()?.key != patch.base.key {
                    return Err(io::ErrorKind::NotFound.into());
                }
                patch.redo(&file, &stage.child(&draft_name(id))?, &tree.space)?;
                file.stat()
            };
            match install() {
                Err(error) if tree.space.is_objects_fault(&error) => {
                    let reason = format!("it cannot be put in place ({error})");
                    tree.hold(id, reason.clone());
                    failed.insert(id, reason);
                }
                installed => {
                    let stat = installed.with_path("put in place", || tree.path(id))?;
                    tree.set_inode(id, Some(Inode::from(&stat)));
                }
            }
            tree.handles.forget(id);
        }
        tree.sync()?;
        tree.states.sync()?;
        (self.header.pending).retain(|_, description| description.kind != Kind::File);
        self.file.store(&self.header, &Rows::default())?;
        Ok(failed)
    }
}

/// What a file is to hold once its staged copy is in place.
pub(crate) struct NewContent<'a> {
    pub(crate) staged: Arc<Handle>,
    /// With its base. Otherwise the staged file is the whole of it.
    pub(crate) patch: Option<(&'a Patch, Arc<Handle>)>,
}

impl NewContent<'_> {
    pub(crate) fn size(&self) -> io::Result<u64> {
        Ok(self.staged.stat()?.size)
    }

    /// Reads `length` bytes, or up to the end.
    pub(crate) fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut data = self.staged.read(offset, length)?;
        if let Some((patch, base)) = &self.patch {
            for Range { start, end } in overlaps(&patch.kept, offset..offset + data.len() as u64) {
                let kept = base.read(start, (end - start) as usize)?;
                data[(start - offset) as usize..][..kept.len()].copy_from_slice(&kept);
            }
        }
        Ok(data)
    }

    /// All its data with the offsets, in no order.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = io::Result<(u64, Vec<u8>)>> {
        let of_base = self.patch.iter().flat_map(|(patch, base)| {
            patch
                .kept
                .iter()
                .flat_map(|range| base.pieces(range.clone()))
        });
        let staged = match &self.patch {
            Some((patch, _)) => &patch.data[..],
            None => std::slice::from_ref(&EVERY_OFFSET),
        };
        let staged = staged
            .iter()
            .flat_map(|range| self.staged.pieces(range.clone()));
        staged.chain(of_base)
    }
}

static EVERY_OFFSET: Range<u64> = 0..i64::MAX as u64;

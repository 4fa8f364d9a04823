//! Saves an object of the tree before it is replaced or removed.

use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_replicator::{Batch, Cause, Error, Salvage};

use super::patch::NewContent;
use crate::change::{Kind, Name};
use crate::disk::ranges::{gaps, push_range, total_bytes};
use crate::disk::walk::walk;
use crate::disk::{Handle, NewNode, Stat};
use crate::error::Context;

/// The grain at which an old file is compared with the one that replaces it.
const CHUNK_BYTES: usize = 16 << 10;
/// Of a replaced file that is larger than this, or than this share of the limit, only what is overwritten is saved.
const LARGE_BYTES: u64 = 16 << 20;
const LARGE_SHARE: u64 = 16;

/// Which files are saved whole, where there is room for that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Whole {
    Small,
    Any,
}

/// An object that is about to go, with what is to be saved of it.
#[derive(Clone)]
pub(crate) struct Loss {
    pub(crate) handle: Arc<Handle>,
    pub(crate) stat: Stat,
    /// From the top of the tree.
    pub(crate) path: PathBuf,
    /// If only these are saved, and not the whole.
    ranges: Option<Vec<Range<u64>>>,
}

impl Loss {
    pub(crate) fn full(handle: Arc<Handle>, path: PathBuf) -> io::Result<Self> {
        Ok(Self {
            stat: handle.stat()?,
            ranges: None,
            handle,
            path,
        })
    }

    /// What it takes on the disk, which for a sparse file is less than its size.
    pub(crate) fn bytes(&self) -> u64 {
        match &self.ranges {
            Some(ranges) => total_bytes(ranges),
            None => self.stat.size.min(self.stat.blocks * 512),
        }
    }

    /// Narrows it to what a file loses when `successor` takes its place. `None` if that has all its data.
    pub(crate) fn against(
        mut self,
        successor: &NewContent<'_>,
        batch: &Batch,
        whole: Whole,
    ) -> Option<Self> {
        // What cannot be compared is saved as far as it can be read.
        let Ok(ranges) = self.overwritten_by(successor) else {
            return Some(self);
        };
        let lost_bytes = total_bytes(&ranges);
        if lost_bytes == 0 {
            return None;
        }
        let is_large = self.bytes() > LARGE_BYTES.min(batch.limit_bytes() / LARGE_SHARE);
        if lost_bytes < self.bytes() / 2
            && ((is_large && whole == Whole::Small) || batch.require_room(self.bytes()).is_err())
        {
            self.ranges = Some(ranges);
        }
        Some(self)
    }

    /// Whether `other` has the very same bytes.
    pub(crate) fn is_same_as(&self, other: &NewContent<'_>) -> bool {
        let has = |(offset, data): (u64, Vec<u8>)| {
            (self.handle.read(offset, data.len())).is_ok_and(|own| own == data)
        };
        other.size().is_ok_and(|size| size == self.stat.size)
            && self.overwritten_by(other).is_ok_and(|lost| lost.is_empty())
            && other.pieces().all(|piece| piece.is_ok_and(has))
    }

    /// The ranges of its data that `new` does not have in the same place.
    fn overwritten_by(&self, new: &NewContent<'_>) -> io::Result<Vec<Range<u64>>> {
        let kept = match &new.patch {
            Some((patch, _)) if patch.fits(&self.stat) => &patch.kept[..],
            _ => &[],
        };
        let mut ranges = Vec::new();
        for piece in gaps(kept, 0..self.stat.size).flat_map(|gap| self.handle.pieces(gap)) {
            let (offset, ours) = piece?;
            let theirs = new.read(offset, ours.len())?;
            for (index, chunk) in ours.chunks(CHUNK_BYTES).enumerate() {
                let at = index * CHUNK_BYTES;
                if theirs.get(at..at + chunk.len()) != Some(chunk) {
                    let start = offset + at as u64;
                    push_range(&mut ranges, start..start + chunk.len() as u64);
                }
            }
        }
        Ok(ranges)
    }

    /// A directory is saved without what it holds.
    pub(crate) fn save(&self, batch: &mut Batch) -> Result<(), Error> {
        let mut name = Path::new("files").join(&self.path);
        if self.ranges.is_some() {
            name.add_extension("blocks");
        }
        batch.save(&name, self.bytes(), |to| self.copy_to(to))
    }

    /// Saves it as a stray, in a folder of its own.
    pub(super) fn save_alone(&self, salvage: &Arc<Salvage>) -> Result<(), Error> {
        let mut batch = salvage.begin(Cause::Stray);
        self.save(&mut batch)?;
        batch.commit().map(drop)
    }

    fn copy_to(&self, to: &Path) -> io::Result<()> {
        let name = to.file_name().and_then(|name| Name::new(name.as_bytes()));
        let name = name.ok_or(io::ErrorKind::InvalidInput)?;
        let directory = Handle::open_root(to.parent().unwrap_or(to))?;
        let description = self.handle.describe(&self.stat)?;
        let copy = directory.create(&name, NewNode::private(&description))?;
        if self.stat.kind == Kind::File {
            copy.writer()?.set_len(self.stat.size)?;
            let all = 0..self.stat.size;
            for range in self.ranges.as_deref().unwrap_or(std::slice::from_ref(&all)) {
                copy_readable(&self.handle, &copy, range.clone())?;
            }
        }
        if self.stat.kind != Kind::Directory {
            // The content is what matters, and this file system may lack what some attributes need.
            let _ = copy.set_description(&description);
        }
        Ok(())
    }
}

/// Saves an object, and if it is a directory all that it holds. `path` is from the top of the tree.
pub(super) fn save_tree(batch: &mut Batch, top: Handle, path: PathBuf) -> Result<(), Error> {
    let top = Loss::full(Arc::new(top), path.clone()).context("read", &path)?;
    if top.stat.kind != Kind::Directory {
        return top.save(batch);
    }
    // So that a large tree is not copied in vain at every try.
    let mut bytes = 0;
    walk(&top.handle, (), |found| {
        bytes += found.stat.blocks * 512;
        Ok(Some(()))
    })?;
    batch.require_room(bytes)?;

    top.save(batch)?;
    // Each directory's path, by its place in this list.
    let mut directories = vec![path];
    let mut failure = None;
    let walked = walk(&top.handle, 0, |found| {
        let path = directories[found.within].join(found.name.as_os_str());
        let loss = Loss::full(Arc::new(found.directory.child(found.name)?), path)?;
        if let Err(error) = loss.save(batch) {
            failure = Some(error);
            return Err(io::ErrorKind::Interrupted.into());
        }
        if loss.stat.kind == Kind::Directory {
            directories.push(loss.path);
        }
        Ok(Some(directories.len() - 1))
    });
    failure.map_or(walked, Err)
}

/// A bad sector must not keep the rest from being saved, nor the file from being repaired.
fn copy_readable(from: &Handle, to: &Handle, range: Range<u64>) -> io::Result<()> {
    let is_bad_sector = |error: &io::Error| error.raw_os_error() == Some(libc::EIO);
    // An error in finding the next piece comes again and again.
    let most_pieces = (range.end - range.start) as usize / 512 + 1;
    for piece in from.pieces(range).take(most_pieces) {
        match piece {
            Ok((offset, data)) => to.writer()?.write_all_at(&data, offset)?,
            Err(error) if is_bad_sector(&error) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

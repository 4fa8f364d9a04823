//! Keeps segments after the journal has let go of them.
//!
//! An *archive* is a directory with a hard link to each segment, so keeping one costs no write. The link is made
//! as the segment is begun, and is durable before the journal's own name goes.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::Context;
use crate::log::{Journal, Segment, sync_directory};
use crate::marks::{Marks, MarksFile};
use crate::{Error, ReadMethod, Sequence, recovery, segment};

pub struct ArchivedSegment {
    pub first: Sequence,
    pub path: PathBuf,
    pub bytes: u64,
}

/// Oldest first.
pub fn archived_segments(archive: &Path) -> Result<Vec<ArchivedSegment>, Error> {
    let describe = |first| {
        let path = segment::path(archive, first);
        let bytes = fs::metadata(&path).ok()?.len();
        Some(ArchivedSegment { first, path, bytes })
    };
    Ok(segment::list(archive)?
        .into_iter()
        .filter_map(describe)
        .collect())
}

impl Journal {
    /// Links every segment into `archive`, now and from now on.
    pub fn start_archiving(&self, archive: &Path) -> Result<(), Error> {
        let mut writer = self.writer.lock();
        // Recovery has cut these off as a torn tail.
        for stale in archived_segments(archive)? {
            if stale.first > writer.marks.durable {
                fs::remove_file(&stale.path).context("remove", &stale.path)?;
            }
        }
        for first in self.segment_starts() {
            self.link(archive, first)?;
        }
        writer.archives.push(archive.to_owned());
        Ok(())
    }

    pub fn stop_archiving(&self, archive: &Path) {
        self.writer.lock().archives.retain(|it| it != archive);
    }

    /// The first entry of each segment, oldest first.
    pub fn segment_starts(&self) -> Vec<Sequence> {
        self.segments.lock().iter().map(|it| it.first).collect()
    }

    /// Opens an archive for reading, and changes nothing. `source` is the journal that still writes it.
    pub fn open_archive(archive: &Path, source: Option<&Path>) -> Result<Arc<Self>, Error> {
        let method = ReadMethod::detect();
        // Read first, so that all which it promises is there.
        let promised = source
            .and_then(|it| Marks::load(it).ok()?)
            .unwrap_or_default()
            .durable;
        let mut segments = recovery::read_headers(archive)?;
        if let Some(Segment {
            first, last, bytes, ..
        }) = segments.last_mut()
        {
            let stopped = recovery::end_of_good_frames(archive, *first, *bytes, method)?;
            *last = stopped.first_lost.previous();
            if *last < promised {
                // A reader then meets the damage, and does not take it for the end.
                *last = promised;
            } else {
                *bytes = stopped.offset;
            }
        }
        let marks = Marks {
            durable: segments.last().map_or(Sequence::NONE, |it| it.last),
            ..Marks::default()
        };
        Ok(Self::assemble(
            archive,
            0,
            method,
            segments,
            marks,
            MarksFile::unwritable(archive),
            false,
        ))
    }

    /// A failure must not stop the journal. It shows in the archive as a missing segment.
    pub(crate) fn archive(&self, archives: &[PathBuf], firsts: &[Sequence], is_last_chance: bool) {
        for archive in archives {
            let mut linked = firsts
                .iter()
                .try_for_each(|&first| self.link(archive, first));
            if is_last_chance {
                linked = linked.and_then(|()| sync_directory(archive));
            }
            if let Err(error) = linked {
                tracing::warn!("{error}");
            }
        }
    }

    fn link(&self, archive: &Path, first: Sequence) -> Result<(), Error> {
        let original = segment::path(&self.directory, first);
        let link = segment::path(archive, first);
        let inode = |path: &Path| fs::metadata(path).map(|found| found.ino()).ok();
        let linked = match fs::hard_link(&original, &link) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            Err(_) if inode(&original) != inode(&link) => {
                fs::remove_file(&link).and_then(|()| fs::hard_link(&original, &link))
            }
            _ => Ok(()),
        };
        linked.context("make the link", &link)
    }
}

//! Builds new copies from what the primary sends and what the old ones already have.
//!
//! Old copies are only read, so a copy that fails has changed nothing. A fault of one object fails just that.
//!
//! What the primary sends is written at its offsets in a new file. If the old copy has little to add, that is
//! copied in too, and the new file replaces it. Otherwise the new file stays sparse, as the blocks of a patch.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::OFlags;
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, CopySpan, Error};

use crate::apply::content::punch_hole;
use crate::apply::disk_space::{DiskSpace, is_full};
use crate::apply::orphans::has_writers;
use crate::apply::patch::{NewContent, Patch, WORKING_ROOM_BYTES};
use crate::change::{Description, Kind};
use crate::dialogue::blocks::{Blocks, Fault, Holes};
use crate::dialogue::{Piece, Round, Want, receive_pieces};
use crate::disk::ranges::{gaps, overlaps, push_range, total_bytes};
use crate::disk::{Handle, Stat};

/// A large file goes to the disk in pieces of this size, while the rest is still arriving.
const WRITEBACK_BYTES: u64 = 16 << 20;
/// A file that keeps no more than this of its old copy is replaced, which no reader can see half done.
const MOST_RECOPIED_BYTES: u64 = 64 << 10;

/// A new copy that has no place in the tree yet.
pub(super) struct Draft {
    pub(super) description: Description,
    /// Of a regular file.
    pub(super) file: Option<Arc<Handle>>,
    /// With the old copy, if `file` has only what differs from that.
    pub(super) patch: Option<(Patch, Arc<Handle>)>,
    pub(super) is_steady: bool,
}

impl Draft {
    pub(super) fn content(&self) -> Option<NewContent<'_>> {
        Some(NewContent {
            staged: Arc::clone(self.file.as_ref()?),
            patch: (self.patch.as_ref()).map(|(patch, base)| (patch, Arc::clone(base))),
        })
    }
}

/// Where drafts are made, and what becomes of them.
pub(super) trait DraftSink {
    /// Fails if the object was not asked for, or is of another kind.
    fn expect(&self, _id: ObjectId, _kind: Kind) -> Result<(), Error> {
        Ok(())
    }

    fn create_file(&self, id: ObjectId, mode: u32) -> io::Result<Handle>;

    /// Whether that old copy may be changed in place to become the object.
    fn may_patch(&self, id: ObjectId, base: &Stat) -> bool;

    /// What ends the copy when the disk stays full.
    fn out_of_space(&self) -> Error;

    /// `bytes` of data have arrived, which reach up to `offset` in their file.
    fn count(&mut self, bytes: usize, offset: u64) -> Result<(), Error>;

    /// The error says why this one object cannot be copied.
    fn take(&mut self, id: ObjectId, draft: Result<Draft, String>) -> Result<(), Error>;
}

/// What the backup has of a file before the primary sends any of it.
#[derive(Default)]
struct Start {
    /// The old copy, as it was before it was read.
    base: Option<(Arc<Handle>, Stat)>,
    /// The draft of an earlier attempt, which goes on.
    leftover: Option<Arc<Handle>>,
    /// The blocks that the leftover has. The primary was told of those in place of the old copy's.
    drafted: Vec<Range<u64>>,
}

/// An object whose pieces are arriving.
struct Arriving {
    description: Description,
    file: Option<Arc<Handle>>,
    start: Start,
    /// Where the last piece ended.
    offset: u64,
    /// What the old copy has, and what `file` has.
    kept: Vec<Range<u64>>,
    data: Vec<Range<u64>>,
}

pub(super) struct Drafter {
    space: Arc<DiskSpace>,
    /// How long it waits for disk space.
    timeout: Duration,
    /// Of the files in this round.
    starts: HashMap<ObjectId, Start>,
    /// Of all its patches so far.
    patched_bytes: u64,
}

impl Drafter {
    pub(super) fn new(space: &Arc<DiskSpace>, timeout: Duration) -> Self {
        Self {
            space: Arc::clone(space),
            timeout,
            starts: HashMap::new(),
            patched_bytes: 0,
        }
    }

    /// `base` is an old copy, and `leftover` a draft that was not finished. What cannot be read is done without.
    pub(super) fn want(
        &mut self,
        id: ObjectId,
        version: Sequence,
        base: Option<Arc<Handle>>,
        leftover: Option<Arc<Handle>>,
        channel: &Channel,
    ) -> Result<Want, Error> {
        let with_stat = |file: Arc<Handle>| file.stat().ok().map(|stat| (file, stat));
        let base = base.and_then(with_stat);
        let leftover = leftover.and_then(with_stat);
        let sizes = base.iter().chain(&leftover).map(|(_, stat)| stat.size);
        let size = sizes.max().unwrap_or(0);
        let read = |file: &Handle| match Blocks::read(file, size, Holes::Distinct, |_| {
            channel.require_open()
        }) {
            Err(Fault::Dialogue(error)) => Err(error),
            read => Ok(read.ok()),
        };
        let mut start = Start::default();
        let mut blocks = None;
        if let Some((file, stat)) = base.filter(|(_, stat)| stat.size > 0) {
            blocks = read(&file)?;
            start.base = blocks.is_some().then_some((file, stat));
        }
        if let Some((file, _)) = leftover.filter(|(_, stat)| stat.size > 0)
            && let Some(drafted) = read(&file)?
        {
            let blocks = blocks.get_or_insert_with(|| Blocks::of_hole(size));
            start.drafted = blocks.cover_with(&drafted);
            start.leftover = Some(file);
        }
        if blocks.is_some() {
            self.starts.insert(id, start);
        }
        Ok(Want {
            id,
            version,
            blocks,
        })
    }

    pub(super) fn run(
        &mut self,
        round: &Round,
        channel: &mut Channel,
        sink: &mut impl DraftSink,
    ) -> Result<CopySpan, Error> {
        round.send(channel)?;
        // After a fault of the object's own, the rest of its pieces are skipped.
        let mut current: Option<(ObjectId, io::Result<Arriving>)> = None;
        let span = receive_pieces(channel, |piece| {
            match (piece, current.take()) {
                (Piece::Begin(id, description), None) => {
                    sink.expect(id, description.kind)?;
                    current = Some((id, self.begin(id, description, sink)));
                }
                (Piece::Failed(id, reason), _) => sink.take(id, Err(reason))?,
                (Piece::End { size, steady }, Some((id, arriving))) => {
                    let may_patch = |base: &Stat| sink.may_patch(id, base);
                    let draft = arriving.and_then(|it| self.end(it, size, steady, may_patch));
                    let explain = |error| format!("it cannot be written here ({error})");
                    sink.take(id, self.judge(draft, sink)?.map_err(explain))?;
                }
                (piece, Some((id, arriving))) => {
                    if let Piece::Data { offset, data } = &piece {
                        sink.count(data.len(), offset.saturating_add(data.len() as u64))?;
                    }
                    let arriving =
                        arriving.and_then(|mut it| self.fill(&mut it, &piece).map(|()| it));
                    current = Some((id, self.judge(arriving, sink)?));
                }
                _ => return Err(Channel::unexpected()),
            }
            Ok(())
        })?;
        self.starts.clear();
        if current.is_some() {
            return Err(Channel::unexpected());
        }
        // A patch that had to wait for room would leave its file torn meanwhile.
        let has_room = || (self.space).require_free(self.patched_bytes.min(WORKING_ROOM_BYTES));
        self.judge(self.space.wait_at_most(self.timeout, has_room), sink)
            .map(|_| span)
    }

    /// A fault of one object stays in the inner result. A fault of the whole disk ends the copy.
    fn judge<T>(
        &self,
        outcome: io::Result<T>,
        sink: &impl DraftSink,
    ) -> Result<io::Result<T>, Error> {
        match &outcome {
            _ if is_full(&outcome) && !self.space.has_space() => {
                self.space.cancel.check()?;
                Err(sink.out_of_space())
            }
            Err(error) if !self.space.is_objects_fault(error) => {
                Err(Error::Unavailable(format!("cannot write a copy: {error}")))
            }
            _ => Ok(outcome),
        }
    }

    fn begin(
        &mut self,
        id: ObjectId,
        description: Description,
        sink: &impl DraftSink,
    ) -> io::Result<Arriving> {
        let start = self.starts.remove(&id).unwrap_or_default();
        let file = match (description.kind, &start.leftover) {
            (Kind::File, Some(leftover)) => Some(Arc::clone(leftover)),
            (Kind::File, None) => Some(Arc::new(sink.create_file(id, description.mode)?)),
            _ => None,
        };
        Ok(Arriving {
            description,
            file,
            start,
            offset: 0,
            kept: Vec::new(),
            data: Vec::new(),
        })
    }

    fn fill(&self, arriving: &mut Arriving, piece: &Piece) -> io::Result<()> {
        let range = match piece {
            Piece::Data { offset, data } => *offset..offset.saturating_add(data.len() as u64),
            Piece::Same(range) => range.clone(),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let is_in_order = arriving.offset <= range.start && !range.is_empty();
        let (Some(file), true) = (&arriving.file, is_in_order) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let drafted = &arriving.start.drafted;
        for stale in overlaps(drafted, arriving.offset..range.start) {
            let punch = || punch_hole(file.writer()?, stale.clone());
            self.space.wait_at_most(self.timeout, punch)?;
        }
        arriving.offset = range.end;
        if let Piece::Data { data, .. } = piece {
            let write = || file.writer()?.write_all_at(data, range.start);
            self.space.wait_at_most(self.timeout, write)?;
            if range.start / WRITEBACK_BYTES != range.end / WRITEBACK_BYTES {
                file.begin_writeback()?;
            }
            push_range(&mut arriving.data, range);
        } else {
            for extent in overlaps(drafted, range.clone()).flat_map(|run| file.extents(run)) {
                push_range(&mut arriving.data, extent?);
            }
            arriving.kept.extend(gaps(drafted, range));
        }
        Ok(())
    }

    fn end(
        &mut self,
        arriving: Arriving,
        size: u64,
        is_steady: bool,
        may_patch: impl FnOnce(&Stat) -> bool,
    ) -> io::Result<Draft> {
        let mut draft = Draft {
            description: arriving.description,
            file: arriving.file,
            patch: None,
            is_steady,
        };
        let Some(file) = &draft.file else {
            return Ok(draft);
        };
        if arriving.start.leftover.is_some() {
            // What it has past the last piece is a hole now.
            file.writer()?.set_len(arriving.offset.min(size))?;
        }
        if let Some((base, stat)) = arriving.start.base {
            let kept: Vec<_> = overlaps(&arriving.kept, 0..size).collect();
            if total_bytes(&kept) > MOST_RECOPIED_BYTES
                && may_patch(&stat)
                && is_ours_to_write(&base)
            {
                let patch = Patch {
                    base: (&stat).into(),
                    size,
                    kept,
                    data: overlaps(&arriving.data, 0..size).collect(),
                    description: draft.description.clone(),
                };
                self.patched_bytes += total_bytes(&patch.data);
                draft.patch = Some((patch, base));
            } else {
                let copy = || {
                    kept.iter()
                        .try_for_each(|it| file.copy_from(&base, it.clone()))
                };
                self.space.wait_at_most(self.timeout, copy)?;
            }
        }
        // For a patch, this finds out whether the disk can hold that size and those attributes.
        self.space.wait_for(|| {
            if file.stat()?.size != size {
                file.writer()?.set_len(size)?;
            }
            file.set_description(&draft.description)
        })?;
        Ok(draft)
    }
}

/// A program that is running cannot be written. A file that someone else has open for writing is replaced, so that
/// what they write later does not land in the copy.
fn is_ours_to_write(file: &Handle) -> bool {
    !has_writers(file) && file.reopen(OFlags::RDWR).is_ok()
}

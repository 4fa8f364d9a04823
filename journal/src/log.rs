//! The journal on disk: writes frames durably, and removes segments.
//!
//! Readers see a frame only once it has been synced.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::Context;
use crate::marks::{Marks, MarksFile};
use crate::retention::{self, Held};
use crate::segment::{self, SegmentHeader};
use crate::{Damage, Error, Frame, ReadMethod, Reader, Sequence, Timestamp, recovery};

/// How finely the times of entries are remembered, for reporting lag.
const TIME_SPACING: Duration = Duration::from_millis(200);
/// Skipped when the marks are lost, so that no entry that was shipped has its number reused.
const SAFETY_JUMP: u64 = 1 << 32;
const EVERYTHING: Sequence = Sequence(u64::MAX);

/// The durable part of a segment.
pub(crate) struct Segment {
    pub(crate) first: Sequence,
    pub(crate) last: Sequence,
    pub(crate) bytes: u64,
    pub(crate) times: Vec<(Sequence, Timestamp)>,
}

/// What a journal holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// The oldest entry that is kept; past `durable` when there is none.
    pub first: Sequence,
    pub durable: Sequence,
    pub bytes: u64,
    /// What it may grow to, by its limit and the room on its disk.
    pub budget_bytes: u64,
}

/// All that a journal has stored since it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Intake {
    pub entries: u64,
    /// As stored and shipped, so after compression.
    pub bytes: u64,
}

pub(crate) struct Writer {
    /// The last segment, while it takes more frames.
    active: Option<File>,
    pub(crate) marks: Marks,
    marks_file: MarksFile,
    /// Nobody needs the entries up to here.
    released: Sequence,
    /// Later entries are kept while there is room, even once they are released.
    wanted_after: Sequence,
    budget_bytes: u64,
    pub(crate) archives: Vec<PathBuf>,
}

/// Lock order: `writer`, then `segments`, which is never held across I/O.
pub struct Journal {
    pub(crate) directory: PathBuf,
    limit_bytes: u64,
    method: ReadMethod,
    high_water_known: bool,
    pub(crate) writer: Mutex<Writer>,
    pub(crate) segments: Mutex<Vec<Segment>>,
    extent: watch::Sender<Extent>,
    intake: Mutex<Intake>,
}

impl Journal {
    /// Opens or creates a journal. Damage at its end is cut off, and returned for reporting.
    pub fn open(directory: &Path, limit_bytes: u64) -> Result<(Arc<Self>, Option<Damage>), Error> {
        fs::create_dir_all(directory).context("create", directory)?;
        let method = ReadMethod::detect();
        let recovered = recovery::recover(directory, method)?;
        let marks_file = MarksFile::open(directory)?;
        marks_file.write_durably(recovered.marks)?;
        sync_directory(directory)?;
        sync_directory(&directory.join(".."))?;
        let journal = Self::assemble(
            directory,
            limit_bytes,
            method,
            recovered.segments,
            recovered.marks,
            marks_file,
            recovered.high_water_known,
        );
        Ok((journal, recovered.damage))
    }

    pub(crate) fn assemble(
        directory: &Path,
        limit_bytes: u64,
        method: ReadMethod,
        segments: Vec<Segment>,
        marks: Marks,
        marks_file: MarksFile,
        high_water_known: bool,
    ) -> Arc<Self> {
        let journal = Self {
            directory: directory.to_owned(),
            limit_bytes,
            method,
            high_water_known,
            writer: Mutex::new(Writer {
                active: None,
                marks,
                marks_file,
                released: Sequence::NONE,
                wanted_after: EVERYTHING,
                budget_bytes: limit_bytes,
                archives: Vec::new(),
            }),
            segments: Mutex::new(segments),
            extent: watch::Sender::default(),
            intake: Mutex::default(),
        };
        journal.publish(&journal.writer.lock());
        Arc::new(journal)
    }

    pub fn extent(&self) -> Extent {
        *self.extent.borrow()
    }

    pub fn intake(&self) -> Intake {
        *self.intake.lock()
    }

    /// Wakes on each change of the extent.
    pub fn subscribe(&self) -> watch::Receiver<Extent> {
        self.extent.subscribe()
    }

    pub fn read_method(&self) -> ReadMethod {
        self.method
    }

    /// Reads from the frame that holds `from`, or else from the next one that the journal has.
    pub fn reader(self: &Arc<Self>, from: Sequence) -> Reader {
        Reader::new(Arc::clone(self), from)
    }

    /// A number above every entry that may ever have left this journal. `last_start` is where an
    /// earlier appender began, if one ever did.
    pub fn first_unused(&self, last_start: Option<Sequence>) -> Sequence {
        let high_water = self.writer.lock().marks.high_water;
        match last_start {
            None => high_water.next(),
            Some(start) if self.high_water_known => high_water.next().max(start),
            Some(start) => Sequence(high_water.max(start).0 + SAFETY_JUMP),
        }
    }

    /// About when an entry was made. For one that is gone, the time of the next that is kept.
    pub fn time_of(&self, sequence: Sequence) -> Option<Timestamp> {
        let segments = self.segments.lock();
        let times = &segments.iter().find(|held| held.last >= sequence)?.times;
        let after = times.partition_point(|&(first, _)| first <= sequence);
        times.get(after.saturating_sub(1)).map(|&(_, time)| time)
    }

    /// Stores shipped frames, and returns how many of them it has taken.
    ///
    /// `after` is the durable entry that the caller believes in. It no longer holds if damage
    /// was cut away meanwhile, and then the caller must fetch from the new end instead.
    pub fn receive(&self, after: Sequence, frames: &[Frame]) -> Result<usize, Error> {
        let mut writer = self.writer.lock();
        if writer.marks.durable != after {
            let offered = after.next();
            let last = writer.marks.durable;
            return Err(Error::OutOfOrder { offered, last });
        }
        let released = writer.released;
        self.write_some(&mut writer, frames, released)
    }

    /// Stores new frames, dropping the oldest entries if that is the only way to make room.
    /// Returns how many it stored.
    pub(crate) fn append(&self, frames: &[Frame]) -> Result<usize, Error> {
        self.write_some(&mut self.writer.lock(), frames, EVERYTHING)
    }

    /// Says that nobody needs the entries up to `through`. The newest segment is kept until its
    /// room is wanted, so that recent entries can be shown.
    pub fn release(&self, through: Sequence) -> Result<(), Error> {
        let mut writer = self.writer.lock();
        writer.released = through;
        let held = self.held();
        let older = &held[..held.len().saturating_sub(1)];
        let unwanted = retention::surplus(older, 0, through.min(writer.wanted_after));
        self.remove_oldest(&mut writer, unwanted)
    }

    /// Keeps later entries for another reader, but only while their room is not needed.
    pub fn keep_after(&self, sequence: Sequence) {
        self.writer.lock().wanted_after = sequence;
    }

    /// Gets past damage by giving up its segment and all before it, which leaves a hole.
    pub fn drop_through(&self, damage: &Damage) -> Result<(), Error> {
        let mut writer = self.writer.lock();
        let begun = |segment: &Segment| segment.first <= damage.first_lost;
        let count = self.segments.lock().partition_point(begun);
        self.remove_oldest(&mut writer, count)
    }

    /// Gets past damage by giving up all from there on, so that it can be received again.
    pub fn cut_at(&self, damage: &Damage) -> Result<(), Error> {
        let mut writer = self.writer.lock();
        writer.active = None;
        let (cut, kept) = {
            let mut segments = self.segments.lock();
            let count = segments.partition_point(|segment| segment.first < damage.first_lost);
            let cut = segments.split_off(count);
            let damaged = |last: &&mut Segment| last.last >= damage.first_lost;
            if let Some(last) = segments.last_mut().filter(damaged) {
                last.last = damage.first_lost.previous();
                last.bytes = damage.offset;
            }
            (cut, segments.last().map(|s| (s.first, s.last, s.bytes)))
        };
        writer.marks.durable = kept.map_or(writer.marks.removed, |(_, last, _)| last);
        self.publish(&writer);
        writer.marks_file.write_durably(writer.marks)?;
        for segment in cut.iter().rev() {
            for directory in writer.archives.iter().chain([&self.directory]) {
                remove_segment(directory, segment.first)?;
            }
        }
        if let Some((first, _, bytes)) = kept {
            recovery::truncate(&segment::path(&self.directory, first), bytes)?;
        }
        sync_directory(&self.directory)
    }

    /// Makes the durable mark itself durable, as a clean stop should.
    pub fn sync_marks(&self) -> Result<(), Error> {
        let writer = self.writer.lock();
        writer.marks_file.write_durably(writer.marks)
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    /// The first entry and durable length of the segment where reading `sequence` begins.
    pub(crate) fn locate(&self, sequence: Sequence) -> Option<(Sequence, u64)> {
        let segments = self.segments.lock();
        let index = segments.partition_point(|segment| segment.last < sequence);
        segments.get(index).map(|found| (found.first, found.bytes))
    }

    fn held(&self) -> Vec<Held> {
        let held = |&Segment { last, bytes, .. }: &Segment| Held { last, bytes };
        self.segments.lock().iter().map(held).collect()
    }

    /// Writes as many of `frames` as belong in one segment, under one sync.
    fn write_some(
        &self,
        writer: &mut Writer,
        frames: &[Frame],
        expendable: Sequence,
    ) -> Result<usize, Error> {
        let Some(offered) = frames.first().map(Frame::first) else {
            return Ok(0);
        };
        let last = writer.marks.durable;
        if offered <= last {
            return Err(Error::OutOfOrder { offered, last });
        }
        let disk = nix::sys::statvfs::statvfs(&self.directory).context("read", &self.directory)?;
        let free_bytes = disk.blocks_available() * disk.fragment_size();
        writer.budget_bytes = retention::budget(self.limit_bytes, self.extent().bytes, free_bytes);
        let segment_bytes = retention::segment_bytes(writer.budget_bytes);
        let (run, run_bytes) = unbroken_run(frames, segment_bytes);

        let allowed_bytes = writer.budget_bytes.saturating_sub(run_bytes);
        if self.extent().bytes > allowed_bytes {
            let surplus = retention::surplus(&self.held(), allowed_bytes, expendable);
            self.remove_oldest(writer, surplus)?;
            if self.extent().bytes > allowed_bytes {
                return Err(Error::Full);
            }
        }
        let full = |active: &Segment| active.bytes + run_bytes > segment_bytes;
        if offered != last.next() || self.segments.lock().last().is_some_and(full) {
            writer.active = None;
        }
        loop {
            match self.write_run(writer, run) {
                Err(error) if error.is_disk_full() => {
                    if retention::surplus(&self.held(), 0, expendable) == 0 {
                        return Err(Error::Full);
                    }
                    self.remove_oldest(writer, 1)?;
                }
                Err(error) => return Err(error),
                Ok(()) => {
                    let mut intake = self.intake.lock();
                    intake.entries += writer.marks.durable.since(offered.previous());
                    intake.bytes += run_bytes;
                    return Ok(run.len());
                }
            }
        }
    }

    /// After a failure the segment is never written again: a failed sync cannot be retried.
    fn write_run(&self, writer: &mut Writer, run: &[Frame]) -> Result<(), Error> {
        let first = run[0].first();
        let last = run[run.len() - 1].last();
        let end = self.segments.lock().last().map(|s| (s.first, s.bytes));
        let (file, bytes) = match writer.active.take().zip(end) {
            Some((file, (named, start))) => {
                let written = write_and_sync(&file, start, run).inspect_err(|_| {
                    // Frames left behind would be whole or torn; recovery copes with both.
                    let _ = file.set_len(start);
                });
                let path = || segment::path(&self.directory, named);
                let bytes = written.or_else(|error| Err(error).context("write", &path()))?;
                (file, bytes)
            }
            None => self.begin_segment(writer, run)?,
        };
        writer.active = Some(file);
        writer.marks.durable = last;
        writer.marks.high_water = writer.marks.high_water.max(last);
        if let Err(error) = writer.marks_file.write(writer.marks) {
            tracing::warn!("{error}; the entries are safe, and the next write tries again");
        }
        if let Some(segment) = self.segments.lock().last_mut() {
            segment.last = last;
            segment.bytes = bytes;
            let time = run[0].time();
            let stale = |&(_, last): &(_, Timestamp)| time.since(last) >= TIME_SPACING;
            if segment.times.last().is_none_or(stale) {
                segment.times.push((first, time));
            }
        }
        self.publish(writer);
        Ok(())
    }

    fn begin_segment(&self, writer: &Writer, run: &[Frame]) -> Result<(File, u64), Error> {
        let header = SegmentHeader {
            first: run[0].first(),
            previous: writer.marks.durable,
            time: run[0].time(),
        };
        let path = segment::path(&self.directory, header.first);
        let written = (|| {
            let file = File::create(&path)?;
            file.write_all_at(&header.encode(), 0)?;
            let bytes = write_and_sync(&file, segment::HEADER_BYTES as u64, run)?;
            File::open(&self.directory)?.sync_all()?;
            io::Result::Ok((file, bytes))
        })();
        let (file, bytes) = written.context("write", &path).inspect_err(|_| {
            // As above: what is left behind is at worst a torn tail.
            let _ = fs::remove_file(&path);
        })?;
        self.archive(&writer.archives, &[header.first], false);
        self.segments.lock().push(Segment {
            first: header.first,
            last: run[run.len() - 1].last(),
            bytes,
            times: Vec::new(),
        });
        Ok((file, bytes))
    }

    /// The marks go first, so that a crash cannot make the removal look like damage.
    fn remove_oldest(&self, writer: &mut Writer, count: usize) -> Result<(), Error> {
        let Some(newest) = count.checked_sub(1) else {
            return Ok(());
        };
        self.archive(&writer.archives, &self.segment_starts()[..count], true);
        writer.marks.removed = self.segments.lock()[newest].last;
        writer.marks_file.write_durably(writer.marks)?;
        let removed: Vec<_> = self.segments.lock().drain(..count).collect();
        if self.segments.lock().is_empty() {
            writer.active = None;
        }
        self.publish(writer);
        let mut firsts = removed.iter().map(|segment| segment.first);
        firsts.try_for_each(|first| remove_segment(&self.directory, first))
    }

    fn publish(&self, writer: &Writer) {
        let segments = self.segments.lock();
        let durable = writer.marks.durable;
        self.extent.send_replace(Extent {
            first: segments.first().map_or(durable.next(), |first| first.first),
            durable,
            bytes: segments.iter().map(|segment| segment.bytes).sum(),
            budget_bytes: writer.budget_bytes,
        });
    }
}

/// The first frame, and those that follow it without a hole while they fit in `most_bytes`.
fn unbroken_run(frames: &[Frame], most_bytes: u64) -> (&[Frame], u64) {
    let mut bytes = frames[0].bytes().len() as u64;
    let mut count = 1;
    for pair in frames.windows(2) {
        let with_next = bytes + pair[1].bytes().len() as u64;
        if pair[1].first() != pair[0].last().next() || with_next > most_bytes {
            break;
        }
        bytes = with_next;
        count += 1;
    }
    (&frames[..count], bytes)
}

/// Returns the offset after the last frame.
fn write_and_sync(file: &File, mut offset: u64, run: &[Frame]) -> io::Result<u64> {
    for frame in run {
        file.write_all_at(frame.bytes(), offset)?;
        offset += frame.bytes().len() as u64;
    }
    file.sync_data()?;
    Ok(offset)
}

fn remove_segment(directory: &Path, first: Sequence) -> Result<(), Error> {
    let path = segment::path(directory, first);
    match fs::remove_file(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.context("remove", &path),
    }
}

pub(crate) fn sync_directory(directory: &Path) -> Result<(), Error> {
    let synced = File::open(directory).and_then(|directory| directory.sync_all());
    synced.context("sync", directory)
}

#[cfg(test)]
mod tests;

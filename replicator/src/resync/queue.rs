//! One object's changes, in order, in numbered segment files.
//!
//! Any fault is an error, even a torn tail: the queue is then given up for a resync.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use twinlog_journal::Sequence;

use super::segment::{self, Records, SpillKey, Spilled, damaged};
use crate::state_file;

const SUFFIX: &str = ".spill";

/// Where reading goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bookmark {
    pub(super) segment: u64,
    offset: u64,
}

pub(super) struct Queue {
    directory: PathBuf,
    segment_bytes: u64,
    segments: Range<u64>,
    /// Of the last segment, with what is unwritten.
    tail_bytes: u64,
    bytes: u64,
    last: Option<SpillKey>,
    unwritten: Vec<u8>,
    is_synced: bool,
    has_new_file: bool,
    /// The directory's own name is on the disk.
    is_rooted: bool,
    /// In the first segment.
    applied_offset: u64,
}

/// A later release's queue is not damage, and must not be given up as such.
pub(super) fn require_known_format(directory: &Path) -> Result<(), state_file::Error> {
    for path in fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
    {
        if let Ok(version) = File::open(&path).and_then(|mut file| segment::read_version(&mut file))
            && version != segment::VERSION
        {
            return Err(state_file::Error::UnknownFormat { path, version });
        }
    }
    Ok(())
}

impl Queue {
    /// It has no files until something is written.
    pub(super) fn empty(directory: PathBuf, segment_bytes: u64) -> Self {
        Self {
            directory,
            segment_bytes,
            segments: 1..1,
            tail_bytes: 0,
            bytes: 0,
            last: None,
            unwritten: Vec::new(),
            is_synced: true,
            has_new_file: false,
            is_rooted: false,
            applied_offset: 0,
        }
    }

    /// Takes in the segments that are on the disk.
    pub(super) fn recover(&mut self) -> io::Result<()> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            let number = entry
                .file_name()
                .to_str()
                .and_then(|name| name.strip_suffix(SUFFIX)?.parse::<u32>().ok());
            numbers.extend(number.map(u64::from));
            self.bytes += entry.metadata()?.len();
        }
        let Some((&first, &last)) = numbers.iter().min().zip(numbers.iter().max()) else {
            return Ok(());
        };
        if last - first + 1 != numbers.len() as u64 {
            return Err(damaged("a segment is missing"));
        }
        self.segments = first..last + 1;
        // A kill can leave the last one with no record.
        for segment in self.segments.clone().rev() {
            let mut records = self.records(segment, 0)?;
            while let Some(record) = records.next()? {
                self.last = Some(record.key);
            }
            if segment == last {
                self.tail_bytes = records.offset();
            }
            if self.last.is_some() {
                break;
            }
        }
        self.is_synced = false;
        self.has_new_file = true;
        self.sync()
    }

    pub(super) fn segments(&self) -> Range<u64> {
        self.segments.clone()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    fn path(&self, segment: u64) -> PathBuf {
        self.directory.join(format!("{segment:010}{SUFFIX}"))
    }

    fn records(&self, segment: u64, offset: u64) -> io::Result<Records<File>> {
        Records::new(File::open(self.path(segment))?, offset)
    }

    /// A change that it already has is passed over. A segment ends only where a commit does.
    pub(super) fn push(&mut self, change: &Spilled) -> io::Result<()> {
        if self.last >= Some(change.key) {
            return Ok(());
        }
        let follows_commit = self
            .last
            .is_none_or(|last| last.commit != change.key.commit);
        if self.segments.is_empty() || (follows_commit && self.tail_bytes >= self.segment_bytes) {
            self.sync()?;
            self.segments.end += 1;
            self.tail_bytes = 0;
            self.has_new_file = true;
        }
        let before = self.unwritten.len();
        if self.tail_bytes == 0 {
            self.unwritten.extend(segment::header());
        }
        segment::put_record(change, &mut self.unwritten)?;
        let added = (self.unwritten.len() - before) as u64;
        self.tail_bytes += added;
        self.bytes += added;
        self.last = Some(change.key);
        self.is_synced = false;
        Ok(())
    }

    /// No file stays open, so any number of objects can be spilled.
    fn write(&mut self) -> io::Result<File> {
        if self.has_new_file {
            fs::create_dir_all(&self.directory)?;
        }
        let path = self.path(self.segments.end - 1);
        let mut file = File::options()
            .append(true)
            .create(self.has_new_file)
            .open(path)?;
        file.write_all(&std::mem::take(&mut self.unwritten))?;
        Ok(file)
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        if !self.unwritten.is_empty() {
            self.write()?;
        }
        Ok(())
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        if self.is_synced {
            return Ok(());
        }
        self.write()?.sync_data()?;
        if std::mem::take(&mut self.has_new_file) {
            let levels = if self.is_rooted { 1 } else { 4 };
            for directory in self.directory.ancestors().take(levels) {
                File::open(directory)?.sync_all()?;
            }
            self.is_rooted = true;
        }
        self.is_synced = true;
        Ok(())
    }

    /// The oldest changes whose commits are not after `through`, from one segment. `None` if
    /// all have been applied.
    pub(super) fn peek(
        &mut self,
        through: Sequence,
        most_bytes: u64,
    ) -> io::Result<Option<(Vec<Spilled>, Bookmark)>> {
        if self.segments.is_empty() {
            return Ok(None);
        }
        self.flush()?;
        let segment = self.segments.start;
        let mut offset = self.applied_offset;
        let mut records = self.records(segment, offset)?;
        let mut changes = Vec::new();
        while offset - self.applied_offset < most_bytes {
            match records.next()? {
                Some(change) if change.sequence <= through => changes.push(change),
                Some(_) => break,
                None if segment + 1 < self.segments.end => {
                    return Ok(Some((
                        changes,
                        Bookmark {
                            segment: segment + 1,
                            offset: 0,
                        },
                    )));
                }
                None if records.offset() != self.tail_bytes => {
                    return Err(damaged("a segment has been cut short"));
                }
                None if changes.is_empty() => return Ok(None),
                None => break,
            }
            offset = records.offset();
        }
        Ok(Some((changes, Bookmark { segment, offset })))
    }

    /// Deletes a segment that has been applied. False if nothing has been.
    pub(super) fn pass(&mut self, to: Bookmark) -> io::Result<bool> {
        let from = Bookmark {
            segment: self.segments.start,
            offset: self.applied_offset,
        };
        if to.segment > from.segment {
            let path = self.path(from.segment);
            self.bytes = self.bytes.saturating_sub(fs::metadata(&path)?.len());
            fs::remove_file(path)?;
        }
        self.segments.start = to.segment;
        self.applied_offset = to.offset;
        Ok(to != from)
    }
}

#[cfg(test)]
mod tests {
    use twinlog_journal::Timestamp;

    use super::*;

    const EVERYTHING: Sequence = Sequence(u64::MAX);

    fn change(commit: u64, index: u64) -> Spilled {
        Spilled {
            key: SpillKey { commit, index },
            sequence: Sequence(commit),
            time: Timestamp(0),
            payload: [7; 100].into(),
        }
    }

    /// Three commits of three changes, with segments that one change fills.
    fn fill(queue: &mut Queue) {
        for commit in 1..=3 {
            (0..3).for_each(|index| queue.push(&change(commit, index)).unwrap());
        }
        queue.sync().unwrap();
    }

    fn reopened(directory: &tempfile::TempDir) -> io::Result<Queue> {
        let mut queue = Queue::empty(directory.path().into(), 100);
        queue.recover().map(|()| queue)
    }

    #[test]
    fn segments_end_at_commits_and_go_once_applied_and_a_replay_adds_nothing() {
        let directory = tempfile::tempdir().unwrap();
        fill(&mut reopened(&directory).unwrap());
        let mut queue = reopened(&directory).unwrap();
        fill(&mut queue);
        for commit in 1..=3 {
            assert_eq!(fs::read_dir(&directory).unwrap().count() as u64, 4 - commit);
            assert_eq!(
                queue.peek(Sequence(commit - 1), 1000).unwrap().unwrap().0,
                []
            );
            let (changes, bookmark) = queue.peek(EVERYTHING, 1000).unwrap().unwrap();
            assert_eq!(changes, [0, 1, 2].map(|index| change(commit, index)));
            assert!(queue.pass(bookmark).unwrap());
        }
        assert_eq!(queue.peek(EVERYTHING, 1000).unwrap(), None);
    }

    #[test]
    fn any_changed_byte_is_an_error() {
        let directory = tempfile::tempdir().unwrap();
        let mut queue = reopened(&directory).unwrap();
        fill(&mut queue);
        let path = queue.path(1);
        let sound = fs::read(queue.path(1)).unwrap();
        for offset in 0..sound.len() {
            let mut bytes = sound.clone();
            bytes[offset] ^= 0x80;
            fs::write(&path, bytes).unwrap();
            assert!(queue.peek(EVERYTHING, 1000).is_err(), "{offset}");
            require_known_format(directory.path()).unwrap();
        }
        fs::remove_file(queue.path(2)).unwrap();
        assert!(reopened(&directory).is_err());
    }
}

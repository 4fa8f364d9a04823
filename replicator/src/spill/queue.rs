//! One object's changes, in order, in numbered segment files.
//!
//! A segment is a header and then records, each with its length and checksum. Any fault is an
//! error, even a torn tail: the queue is then given up for a resync.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Sequence, Timestamp};

use crate::state_file::{decode, encode};

/// The magic, then the format version.
const HEADER: &[u8; 6] = b"TWLQ\x01\x00";
const SUFFIX: &str = ".spill";

/// Rises through a queue, and is the same each time that the journal is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SpillKey {
    /// The commit's stamp, or the entry's number where a change stands alone.
    pub commit: u64,
    /// The change's place in its cycle.
    pub index: u64,
}

/// One committed change. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spilled {
    pub key: SpillKey,
    /// Of its commit.
    pub sequence: Sequence,
    pub time: Timestamp,
    #[serde(with = "serde_bytes")]
    pub payload: Box<[u8]>,
}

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
    /// In the first segment.
    applied_offset: u64,
}

fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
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
            let mut records = Records::open(&self.path(segment), 0)?;
            while let Some(record) = records.next()? {
                self.last = Some(record.key);
            }
            if segment == last {
                self.tail_bytes = records.offset;
            }
            if self.last.is_some() {
                break;
            }
        }
        (self.is_synced, self.has_new_file) = (false, true);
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

    /// A change that it already has is passed over. A segment ends only where a commit does.
    pub(super) fn push(&mut self, change: &Spilled) -> io::Result<()> {
        if self.last >= Some(change.key) {
            return Ok(());
        }
        let follows_commit = self
            .last
            .is_none_or(|last| last.commit != change.key.commit);
        let before = self.unwritten.len();
        if self.segments.is_empty() || (follows_commit && self.tail_bytes >= self.segment_bytes) {
            self.sync()?;
            (self.segments.end, self.tail_bytes) = (self.segments.end + 1, 0);
            self.has_new_file = true;
        }
        let before = before.min(self.unwritten.len());
        if self.tail_bytes == 0 {
            self.unwritten.extend(HEADER);
        }
        let body = encode(change);
        self.unwritten.extend((body.len() as u64).to_le_bytes());
        self.unwritten.extend(crc32c::crc32c(&body).to_le_bytes());
        self.unwritten.extend(body);
        let added = (self.unwritten.len() - before) as u64;
        (self.tail_bytes, self.bytes) = (self.tail_bytes + added, self.bytes + added);
        (self.last, self.is_synced) = (Some(change.key), false);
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
            for directory in self.directory.ancestors().take(4) {
                File::open(directory)?.sync_all()?;
            }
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
        let (segment, mut offset) = (self.segments.start, self.applied_offset);
        let (mut records, mut changes) = (Records::open(&self.path(segment), offset)?, Vec::new());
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
                None if records.offset != self.tail_bytes => {
                    return Err(damaged("a segment has been cut short"));
                }
                None if changes.is_empty() => return Ok(None),
                None => break,
            }
            offset = records.offset;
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
        (self.segments.start, self.applied_offset) = (to.segment, to.offset);
        Ok(to != from)
    }
}

struct Records {
    file: BufReader<File>,
    offset: u64,
    end: u64,
}

impl Records {
    fn open(path: &std::path::Path, offset: u64) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let end = file.metadata()?.len();
        if end == 0 {
            return Ok(Self {
                file: BufReader::new(file),
                offset: 0,
                end,
            });
        }
        let mut header = [0; HEADER.len()];
        file.read_exact(&mut header)?;
        if header != *HEADER {
            return Err(damaged("a segment has an unknown header"));
        }
        let offset = file.seek(SeekFrom::Start(offset.max(HEADER.len() as u64)))?;
        Ok(Self {
            file: BufReader::new(file),
            offset,
            end,
        })
    }

    fn next(&mut self) -> io::Result<Option<Spilled>> {
        if self.offset >= self.end {
            return Ok(None);
        }
        let (mut length, mut checksum) = ([0; 8], [0; 4]);
        self.file.read_exact(&mut length)?;
        self.file.read_exact(&mut checksum)?;
        let length = u64::from_le_bytes(length);
        if length > self.end - self.offset {
            return Err(damaged("a record is longer than its segment"));
        }
        let mut body = vec![0; length as usize];
        self.file.read_exact(&mut body)?;
        self.offset += 12 + length;
        let is_sound = crc32c::crc32c(&body).to_le_bytes() == checksum;
        let change = is_sound.then(|| decode(&body)).flatten();
        change
            .map(Some)
            .ok_or_else(|| damaged("a record fails its checksum"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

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

    fn read_segment(bytes: &[u8]) -> io::Result<Vec<Spilled>> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, bytes)?;
        let mut records = Records::open(file.path(), 0)?;
        std::iter::from_fn(|| records.next().transpose()).collect()
    }

    proptest! {
        #[test]
        fn a_segment_that_is_cut_gives_whole_changes_or_an_error(
            payloads: Vec<Vec<u8>>,
            cut: prop::sample::Index,
        ) {
            let (mut queue, mut changes) = (Queue::empty(PathBuf::new(), u64::MAX), Vec::new());
            for (commit, payload) in (1..).zip(payloads) {
                changes.push(Spilled { payload: payload.into(), ..change(commit, 0) });
                queue.push(&changes[changes.len() - 1]).unwrap();
            }
            let bytes = queue.unwritten;
            prop_assert_eq!(&read_segment(&bytes).unwrap(), &changes);
            let part = read_segment(&bytes[..cut.index(bytes.len() + 1)]);
            prop_assert!(changes.starts_with(&part.unwrap_or_default()));
        }

        #[test]
        fn a_record_that_claims_more_than_its_segment_is_refused(length in 1000u64.., rest: Vec<u8>) {
            let bytes = [&HEADER[..], &length.to_le_bytes(), &[0; 4], &rest].concat();
            let error = read_segment(&bytes).unwrap_err();
            prop_assert_eq!(error.to_string(), "a record is longer than its segment");
        }
    }

    #[test]
    fn any_changed_byte_is_an_error() {
        let directory = tempfile::tempdir().unwrap();
        let mut queue = reopened(&directory).unwrap();
        fill(&mut queue);
        let (path, sound) = (queue.path(1), fs::read(queue.path(1)).unwrap());
        for offset in 0..sound.len() {
            let mut bytes = sound.clone();
            bytes[offset] ^= 0x80;
            fs::write(&path, bytes).unwrap();
            assert!(queue.peek(EVERYTHING, 1000).is_err(), "{offset}");
        }
        fs::remove_file(queue.path(2)).unwrap();
        assert!(reopened(&directory).is_err());
    }
}

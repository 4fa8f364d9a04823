//! The bytes of a queue's segment: a header, and then records, each with its length and checksum.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use crc_fast::crc32_iscsi as crc32c;
use serde::{Deserialize, Serialize};
use twinlog_journal::{Sequence, Timestamp};

use crate::state_file::{decode, encode};

const MAGIC: &[u8; 4] = b"TWLQ";
pub(super) const VERSION: u16 = 1;
const HEADER_BYTES: usize = 10;
/// A record's length and checksum.
const PREFIX_BYTES: u64 = 8;
/// The largest row that a database can hold, and room for its wrapping. Bounds what a bad length can make a node allocate.
const MAX_RECORD_BYTES: u32 = 1025 << 20;

/// Rises through a queue, and is the same each time that the journal is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SpillKey {
    /// The commit's commit LSN, or the entry's number where a change stands alone.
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

pub(super) fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

fn too_long() -> io::Error {
    damaged("a record is longer than the format allows")
}

fn header_of(version: u16) -> Vec<u8> {
    let mut header = [&MAGIC[..], &version.to_le_bytes()].concat();
    header.extend(crc32c(&header).to_le_bytes());
    header
}

pub(crate) fn header() -> Vec<u8> {
    header_of(VERSION)
}

pub(super) fn read_version(segment: &mut impl Read) -> io::Result<u16> {
    let mut header = [0; HEADER_BYTES];
    segment.read_exact(&mut header)?;
    let version = u16::from_le_bytes([header[MAGIC.len()], header[MAGIC.len() + 1]]);
    if header_of(version) == header {
        Ok(version)
    } else {
        Err(damaged("a segment's header fails its checksum"))
    }
}

pub(super) fn put_record(change: &Spilled, segment: &mut Vec<u8>) -> io::Result<()> {
    put_body(&encode(change), segment)
}

pub(crate) fn put_body(body: &[u8], segment: &mut Vec<u8>) -> io::Result<()> {
    let length = u32::try_from(body.len())
        .ok()
        .filter(|&length| length <= MAX_RECORD_BYTES);
    segment.extend(length.ok_or_else(too_long)?.to_le_bytes());
    segment.extend(crc32c(body).to_le_bytes());
    segment.extend(body);
    Ok(())
}

pub(crate) struct Records<S> {
    segment: BufReader<S>,
    offset: u64,
    end: u64,
}

impl<S: Read + Seek> Records<S> {
    /// From `offset` on. A segment with no bytes at all has no records.
    pub(crate) fn new(mut segment: S, mut offset: u64) -> io::Result<Self> {
        let end = segment.seek(SeekFrom::End(0))?;
        if end == 0 {
            offset = 0;
        } else {
            segment.rewind()?;
            if read_version(&mut segment)? != VERSION {
                return Err(damaged("a segment is of another format version"));
            }
            offset = segment.seek(SeekFrom::Start(offset.max(HEADER_BYTES as u64)))?;
        }
        Ok(Self {
            segment: BufReader::new(segment),
            offset,
            end,
        })
    }

    /// Where the next record begins.
    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    pub(crate) fn next(&mut self) -> io::Result<Option<Spilled>> {
        if self.offset >= self.end {
            return Ok(None);
        }
        let mut prefix = [[0; 4]; 2];
        self.segment.read_exact(prefix.as_flattened_mut())?;
        let [length, checksum] = prefix.map(u32::from_le_bytes);
        if length > MAX_RECORD_BYTES {
            return Err(too_long());
        }
        let next = self.offset + PREFIX_BYTES + u64::from(length);
        if next > self.end {
            return Err(damaged("a record is longer than its segment"));
        }
        let mut body = vec![0; length as usize];
        self.segment.read_exact(&mut body)?;
        self.offset = next;
        let change = (crc32c(&body) == checksum).then(|| decode(&body)).flatten();
        change
            .map(Some)
            .ok_or_else(|| damaged("a record fails its checksum"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(bytes: &[u8]) -> io::Result<Vec<Spilled>> {
        let mut records = Records::new(io::Cursor::new(bytes), 0)?;
        std::iter::from_fn(|| records.next().transpose()).collect()
    }

    fn refusal_of(length: u32, rest: &[u8]) -> String {
        read(&[&header()[..], &length.to_le_bytes(), &[0; 4], rest].concat())
            .unwrap_err()
            .to_string()
    }

    proptest! {
            #[test]
            fn a_segment_that_is_cut_gives_whole_changes_or_an_error(
                payloads: Vec<Vec<u8>>,
                cut: prop::sample::Index,
            ) {
    let mut bytes = header();
    let mut changes = Vec::new();
                for (commit, payload) in (1..).zip(payloads) {
    let key = SpillKey { commit, index: 0 };
    let sequence = Sequence(commit);
                    let change = Spilled { key, sequence, time: Timestamp(0), payload: payload.into() };
                    put_record(&change, &mut bytes).unwrap();
                    changes.push(change);
                }
                prop_assert_eq!(&read(&bytes).unwrap(), &changes);
                let part = read(&bytes[..cut.index(bytes.len() + 1)]);
                prop_assert!(changes.starts_with(&part.unwrap_or_default()));
            }

            #[test]
            fn a_length_past_the_segment_or_the_limit_is_refused(
                within in 1000..=MAX_RECORD_BYTES,
                past in MAX_RECORD_BYTES + 1..,
                rest: Vec<u8>,
            ) {
                prop_assert_eq!(refusal_of(within, &rest), "a record is longer than its segment");
                prop_assert_eq!(refusal_of(past, &rest), "a record is longer than the format allows");
            }
        }
}

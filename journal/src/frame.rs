//! A frame: consecutive entries under one header, stored and shipped as the same bytes.
//!
//! A [`Frame`] value has passed both of its checksums.

use bytes::{Buf, BufMut, Bytes};
// Of the crates for this checksum, it is the fastest on long input.
use crc_fast::crc32_iscsi as crc32c;

use crate::record::{begin_record, checked_fields, put_checksum};
use crate::{Entry, EpochNumber, Fault, Position, Sequence, Timestamp};

const MAGIC: &[u8; 4] = b"TWLF";
const COMPRESSED: u16 = 1;
pub(crate) const HEADER_BYTES: usize = 48;
/// Bounds what a header from a disk or a peer can make a node allocate.
pub(crate) const MAX_PAYLOAD_BYTES: usize = 16 << 20;
/// The most that one frame takes on disk or on the wire.
pub const MAX_FRAME_BYTES: usize = HEADER_BYTES + MAX_PAYLOAD_BYTES;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    flags: u16,
    stored_bytes: u32,
    plain_bytes: u32,
    count: u32,
    epoch: EpochNumber,
    first: Sequence,
    time: Timestamp,
    payload_checksum: u32,
}

impl Header {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let record = bytes.get(..HEADER_BYTES).ok_or(Fault::Truncated)?;
        let mut fields = checked_fields(record, MAGIC)?;
        let header = Self {
            flags: fields.get_u16_le(),
            stored_bytes: fields.get_u32_le(),
            plain_bytes: fields.get_u32_le(),
            count: fields.get_u32_le(),
            epoch: EpochNumber(fields.get_u32_le()),
            first: Sequence(fields.get_u64_le()),
            time: Timestamp(fields.get_i64_le()),
            payload_checksum: fields.get_u32_le(),
        };
        if header.stored_bytes.max(header.plain_bytes) as usize > MAX_PAYLOAD_BYTES {
            return Err(Fault::Oversized);
        }
        let numbered = (1..u64::MAX / 2).contains(&header.first.0) && header.count > 0;
        if !numbered || header.flags & !COMPRESSED != 0 {
            return Err(Fault::Malformed);
        }
        Ok(header)
    }

    fn encode(&self) -> Vec<u8> {
        let mut record = begin_record(MAGIC);
        record.put_u16_le(self.flags);
        record.put_u32_le(self.stored_bytes);
        record.put_u32_le(self.plain_bytes);
        record.put_u32_le(self.count);
        record.put_u32_le(self.epoch.0);
        record.put_u64_le(self.first.0);
        record.put_i64_le(self.time.0);
        record.put_u32_le(self.payload_checksum);
        put_checksum(&mut record);
        record
    }

    pub(crate) fn frame_bytes(&self) -> usize {
        HEADER_BYTES + self.stored_bytes as usize
    }
}

#[derive(Clone, Debug)]
pub struct Frame {
    header: Header,
    bytes: Bytes,
}

impl Frame {
    /// Checks that `bytes` are exactly one frame.
    pub fn parse(bytes: Bytes) -> Result<Self, Fault> {
        let header = Header::parse(&bytes)?;
        if bytes.len() != header.frame_bytes() {
            return Err(Fault::Malformed);
        }
        if crc32c(&bytes[HEADER_BYTES..]) != header.payload_checksum {
            return Err(Fault::PayloadChecksum);
        }
        Ok(Self { header, bytes })
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn first(&self) -> Sequence {
        self.header.first
    }

    pub fn last(&self) -> Sequence {
        Sequence(self.header.first.0 + u64::from(self.header.count) - 1)
    }

    /// When the first entry was made.
    pub(crate) fn time(&self) -> Timestamp {
        self.header.time
    }

    /// Decompresses the frame.
    pub fn unpack(&self) -> Result<Entries, Fault> {
        let stored = self.bytes.slice(HEADER_BYTES..);
        let plain = if self.header.flags & COMPRESSED == 0 {
            stored
        } else {
            zstd::bulk::decompress(&stored, self.header.plain_bytes as usize)
                .map_err(|_| Fault::Malformed)?
                .into()
        };
        Ok(Entries {
            header: self.header,
            plain,
        })
    }
}

/// The uncompressed entries of one frame.
pub struct Entries {
    header: Header,
    plain: Bytes,
}

impl Entries {
    /// All of the entries or none, so that no part of a bad frame is acted on.
    pub fn decode(&self) -> Result<Vec<(Position, Entry<'_>)>, Fault> {
        let mut entries = Vec::new();
        let mut rest = &self.plain[..];
        for index in 0..u64::from(self.header.count) {
            let entry;
            (entry, rest) = postcard::take_from_bytes(rest).map_err(|_| Fault::Malformed)?;
            let position = Position {
                epoch: self.header.epoch,
                sequence: Sequence(self.header.first.0 + index),
            };
            entries.push((position, entry));
        }
        if rest.is_empty() {
            Ok(entries)
        } else {
            Err(Fault::Malformed)
        }
    }
}

/// A frame that is still taking entries.
pub(crate) struct Draft {
    first: Position,
    time: Timestamp,
    count: u32,
    /// Room for the header, then the entries.
    bytes: Vec<u8>,
}

impl Draft {
    pub(crate) fn new(first: Position, time: Timestamp) -> Self {
        Self {
            first,
            time,
            count: 0,
            bytes: vec![0; HEADER_BYTES],
        }
    }

    pub(crate) fn next(&self) -> Sequence {
        Sequence(self.first.sequence.0 + u64::from(self.count))
    }

    pub(crate) fn payload_bytes(&self) -> usize {
        self.bytes.len() - HEADER_BYTES
    }

    pub(crate) fn push(&mut self, entry: &Entry<'_>) {
        postcard::to_io(entry, &mut self.bytes).expect("an entry always encodes into memory");
        self.count += 1;
    }

    /// Compresses only where that saves an eighth, since every reader pays to undo it.
    pub(crate) fn seal(self, compressor: &mut zstd::bulk::Compressor<'_>) -> Frame {
        let plain_bytes = self.payload_bytes();
        let (flags, mut bytes) = match compressor.compress(&self.bytes[HEADER_BYTES..]) {
            Ok(packed) if packed.len() < plain_bytes - plain_bytes / 8 => {
                (COMPRESSED, [&[0; HEADER_BYTES], &packed[..]].concat())
            }
            _ => (0, self.bytes),
        };
        let header = Header {
            flags,
            stored_bytes: (bytes.len() - HEADER_BYTES) as u32,
            plain_bytes: plain_bytes as u32,
            count: self.count,
            epoch: self.first.epoch,
            first: self.first.sequence,
            time: self.time,
            payload_checksum: crc32c(&bytes[HEADER_BYTES..]),
        };
        bytes[..HEADER_BYTES].copy_from_slice(&header.encode());
        Frame {
            header,
            bytes: bytes.into(),
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Body, Change, ObjectId, Scope, StoreId};

    pub(crate) fn change(payload: &[u8]) -> Body<'_> {
        Body::Change(Change {
            store: StoreId(0),
            object: ObjectId(7),
            scope: Scope::Content,
            cycle: None,
            payload,
        })
    }

    pub(crate) fn frame(first: u64, payloads: &[&[u8]]) -> Frame {
        let epoch = EpochNumber::FIRST;
        let sequence = Sequence(first);
        let time = Timestamp(1);
        let mut draft = Draft::new(Position { epoch, sequence }, time);
        for payload in payloads {
            let body = change(payload);
            draft.push(&Entry { time, body });
        }
        draft.seal(&mut zstd::bulk::Compressor::new(1).unwrap())
    }

    #[test]
    fn compresses_only_where_it_pays() {
        let noise: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..))
            .take(4096)
            .collect();
        assert_eq!(frame(1, &[&noise]).header.flags, 0);
        assert!(frame(1, &[&[b'a'; 4096]]).bytes().len() < 200);
    }

    #[test]
    fn refuses_an_oversized_header_before_reading_its_payload() {
        let mut header = frame(1, &[b"x"]).header;
        header.plain_bytes = u32::MAX;
        let refused = Header::parse(&header.encode());
        assert_eq!(refused.unwrap_err(), Fault::Oversized);
    }

    proptest! {
        #[test]
        fn entries_come_back_with_their_positions(
            first in 1..u64::from(u32::MAX),
            payloads in prop::collection::vec(prop::collection::vec(0..3u8, 0..300), 1..20),
        ) {
            let payloads: Vec<&[u8]> = payloads.iter().map(Vec::as_slice).collect();
            let parsed = Frame::parse(frame(first, &payloads).bytes().clone()).unwrap();
            let entries = parsed.unpack().unwrap();
            let found = entries.decode().unwrap();
            let found: Vec<_> = found.iter().map(|(at, e)| (at.sequence.0, e.body)).collect();
            let expected: Vec<_> = (first..).zip(payloads.iter().map(|p| change(p))).collect();
            prop_assert_eq!(found, expected);
        }

        #[test]
        fn any_payload_under_a_good_checksum_decodes_whole_or_fails(
            payload in prop::collection::vec(any::<u8>(), 0..64),
            flags in 0..2u16,
            count in 1..4u32,
        ) {
            let header = Header {
                flags,
                count,
                stored_bytes: payload.len() as u32,
                payload_checksum: crc32c(&payload),
                ..frame(1, &[b"x"]).header
            };
            let frame = Frame::parse([header.encode(), payload].concat().into()).unwrap();
            let decoded = frame.unpack().and_then(|entries| Ok(entries.decode()?.len()));
            prop_assert!([Ok(count as usize), Err(Fault::Malformed)].contains(&decoded));
        }
    }
}

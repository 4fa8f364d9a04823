//! A segment file: a header, then frames whose entries are numbered without a break.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut, BytesMut};

use crate::error::Context;
use crate::frame::{self, Header};
use crate::read_ahead::{ReadAhead, WINDOW_BYTES};
use crate::{Damage, Error, Fault, Frame, Sequence, Timestamp, record};

const MAGIC: &[u8; 4] = b"TWLS";
const SUFFIX: &str = ".journal";
pub(crate) const HEADER_BYTES: usize = 34;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentHeader {
    pub(crate) first: Sequence,
    /// The last entry of the segment before. It tells a hole from a file that went missing.
    pub(crate) previous: Sequence,
    pub(crate) time: Timestamp,
}

impl SegmentHeader {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut record = record::begin_record(MAGIC);
        record.put_u64_le(self.first.0);
        record.put_u64_le(self.previous.0);
        record.put_i64_le(self.time.0);
        record::put_checksum(&mut record);
        record
    }

    fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let record = bytes.get(..HEADER_BYTES).ok_or(Fault::Truncated)?;
        let mut fields = record::checked_fields(record, MAGIC)?;
        Ok(Self {
            first: Sequence(fields.get_u64_le()),
            previous: Sequence(fields.get_u64_le()),
            time: Timestamp(fields.get_i64_le()),
        })
    }
}

/// A segment is named for its first entry.
pub(crate) fn path(directory: &Path, first: Sequence) -> PathBuf {
    directory.join(format!("{:020}{SUFFIX}", first.0))
}

/// The first entry of each segment in `directory`, in order.
pub(crate) fn list(directory: &Path) -> Result<Vec<Sequence>, Error> {
    let mut firsts = Vec::new();
    for entry in fs::read_dir(directory).context("list", directory)? {
        let name = entry.context("list", directory)?.file_name();
        let digits = name.to_str().and_then(|name| name.strip_suffix(SUFFIX));
        firsts.extend(digits.and_then(|digits| digits.parse().ok()).map(Sequence));
    }
    firsts.sort();
    Ok(firsts)
}

/// Reads the frames of one segment in order, checking each.
pub(crate) struct Scanner {
    path: PathBuf,
    file: File,
    header: SegmentHeader,
    /// Where the next frame, and `buffer`, begin.
    offset: u64,
    buffer: BytesMut,
    next: Sequence,
}

impl Scanner {
    pub(crate) fn open(directory: &Path, first: Sequence) -> Result<Self, Error> {
        let path = path(directory, first);
        let damage = |fault| Damage {
            file: path.clone(),
            offset: 0,
            fault,
            first_lost: first,
        };
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(damage(Fault::Missing))?,
            other => other.context("open", &path)?,
        };
        // With several requests in flight, the kernel would not see that for itself.
        let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Sequential);
        let mut bytes = Vec::new();
        io::Read::read_to_end(&mut io::Read::take(&file, HEADER_BYTES as u64), &mut bytes)
            .context("read", &path)?;
        let header = SegmentHeader::parse(&bytes).map_err(damage)?;
        if header.first != first {
            return Err(damage(Fault::OutOfOrder).into());
        }
        Ok(Self {
            path,
            file,
            header,
            offset: HEADER_BYTES as u64,
            buffer: BytesMut::new(),
            next: first,
        })
    }

    pub(crate) fn header(&self) -> SegmentHeader {
        self.header
    }

    pub(crate) fn file_bytes(&self) -> Result<u64, Error> {
        Ok(self.file.metadata().context("read", &self.path)?.len())
    }

    /// Describes a fault in the frame that is to be read next.
    pub(crate) fn damage(&self, fault: Fault) -> Damage {
        Damage {
            file: self.path.clone(),
            offset: self.offset,
            fault,
            first_lost: self.next,
        }
    }

    /// The next frame that lies before the offset `end`. Nothing past `end` is read.
    pub(crate) fn next(&mut self, end: u64, io: &mut ReadAhead) -> Result<Option<Frame>, Error> {
        if self.offset >= end {
            return Ok(None);
        }
        let frame = self.read_frame(end, io);
        match &frame {
            Ok(frame) => {
                self.offset += frame.bytes().len() as u64;
                self.next = frame.last().next();
            }
            // The bytes may be in the middle of being written: a retry must read them afresh.
            Err(_) => self.buffer.clear(),
        }
        frame.map(Some)
    }

    fn read_frame(&mut self, end: u64, io: &mut ReadAhead) -> Result<Frame, Error> {
        self.fill(frame::HEADER_BYTES, end, io)?;
        let header = Header::parse(&self.buffer).map_err(|fault| self.damage(fault))?;
        self.fill(header.frame_bytes(), end, io)?;
        let bytes = self.buffer.split_to(header.frame_bytes()).freeze();
        let frame = Frame::parse(bytes).map_err(|fault| self.damage(fault))?;
        if frame.first() != self.next {
            return Err(self.damage(Fault::OutOfOrder).into());
        }
        Ok(frame)
    }

    fn fill(&mut self, wanted: usize, end: u64, io: &mut ReadAhead) -> Result<(), Error> {
        while self.buffer.len() < wanted {
            let held = self.buffer.len();
            let from = self.offset + held as u64;
            let window = end.saturating_sub(from).min(WINDOW_BYTES as u64) as usize;
            let read = io.read(&self.file, from, window, &mut self.buffer);
            let read = read.context("read", &self.path)?;

            if read == 0 {
                return Err(self.damage(Fault::Truncated).into());
            }
        }
        Ok(())
    }
}

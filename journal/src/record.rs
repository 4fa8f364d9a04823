//! What every header has: a magic and the format version before its fields, and a checksum after them.

use bytes::{Buf, BufMut};
use crc_fast::crc32_iscsi as crc32c;

use crate::{FORMAT_VERSION, Fault};

/// Ends a fixed-size record with the checksum of all that it holds so far.
pub(crate) fn put_checksum(record: &mut Vec<u8>) {
    record.put_u32_le(crc32c(record));
}

/// The fields of a fixed-size record: what lies between its magic and version, and its checksum.
pub(crate) fn checked_fields<'a>(record: &'a [u8], magic: &[u8; 4]) -> Result<&'a [u8], Fault> {
    let (covered, checksum) = record.split_last_chunk().ok_or(Fault::Truncated)?;
    if crc32c(covered) != u32::from_le_bytes(*checksum) {
        return Err(Fault::HeaderChecksum);
    }
    let mut fields = covered.strip_prefix(magic).ok_or(Fault::Malformed)?;
    match fields.try_get_u16_le().map_err(|_| Fault::Truncated)? {
        FORMAT_VERSION => Ok(fields),
        other => Err(Fault::UnknownFormat(other)),
    }
}

/// Begins a fixed-size record.
pub(crate) fn begin_record(magic: &[u8; 4]) -> Vec<u8> {
    [&magic[..], &FORMAT_VERSION.to_le_bytes()].concat()
}

//! A base's index: a record of each object, in the order of their ids. Each has a 4-byte length before it.

use std::io::{self, BufRead, Write};

use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;
use twinlog_replicator::state_file::{decode, encode};

use crate::catalog::Object;
use crate::change::Description;

/// It is stored: add no fields.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) id: ObjectId,
    pub(super) object: Object,
    /// Absent if it was not wanted, or had gone by the time it was to be read.
    pub(super) description: Option<Description>,
    /// The part that has its id holds its content. If not, it is empty.
    pub(super) has_part: bool,
}

impl Record {
    pub(super) fn write(&self, index: &mut impl Write) -> io::Result<()> {
        let bytes = encode(self);
        index.write_all(&(bytes.len() as u32).to_le_bytes())?;
        index.write_all(&bytes)
    }
}

pub(super) fn records(mut index: impl BufRead) -> impl Iterator<Item = io::Result<Record>> {
    let mut next = move || {
        if index.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut length = [0; 4];
        index.read_exact(&mut length)?;
        let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
        index.read_exact(&mut bytes)?;
        decode(&bytes)
            .map(Some)
            .ok_or(io::ErrorKind::InvalidData.into())
    };
    std::iter::from_fn(move || next().transpose())
}

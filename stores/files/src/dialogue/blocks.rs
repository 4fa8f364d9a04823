//! Digests of a file's blocks, by which two nodes find the ranges that differ.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use twinlog_replicator::Error;

use crate::disk::Handle;
use crate::disk::ranges::push_range;

/// What is hashed at once, and the smallest block.
const CHUNK_BYTES: u64 = 16 << 10;
const SECTOR_BYTES: u64 = CHUNK_BYTES / 32;
/// Bounds one message. Larger files have larger blocks.
const MOST_BLOCKS: u64 = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Holes {
    /// As a reader sees them, and so as an audit does.
    AsZeros,
    /// A copy has them in the same places.
    Distinct,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Blocks {
    size: u64,
    /// The sum of each block's chunks' hashes, which is 0 for a hole.
    digests: Vec<u128>,
}

fn block_bytes(size: u64) -> u64 {
    size.div_ceil(MOST_BLOCKS)
        .next_power_of_two()
        .max(CHUNK_BYTES)
}

/// Why an object could not be read for the other node.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    /// Only this object is affected, and the dialogue goes on.
    #[error(transparent)]
    Object(#[from] io::Error),
    #[error(transparent)]
    Dialogue(#[from] Error),
}

/// Gathers one chunk from the pieces that fall into it.
struct Chunk {
    offset: u64,
    bytes: Box<[u8]>,
    /// A bit for each that is not in a hole.
    sectors: u32,
}

impl Chunk {
    fn put(&mut self, at: u64, data: &[u8]) {
        self.bytes[at as usize..][..data.len()].copy_from_slice(data);
        for sector in at / SECTOR_BYTES..(at + data.len() as u64).div_ceil(SECTOR_BYTES) {
            self.sectors |= 1 << sector;
        }
    }

    fn take_hash(&mut self, holes: Holes) -> u128 {
        let sectors = std::mem::take(&mut self.sectors);
        let hash = hash(self.offset, &self.bytes, sectors, holes);
        self.bytes.fill(0);
        hash
    }
}

fn hash(offset: u64, chunk: &[u8], sectors: u32, holes: Holes) -> u128 {
    let layout = if holes == Holes::Distinct { sectors } else { 0 };
    // Leaving out the zeros at its end makes a small file cheap, and is the same wherever the holes are.
    let has_data = |sector: &[u8]| sector.iter().fold(0, |all, byte| all | byte) != 0;
    let last = match chunk.chunks(SECTOR_BYTES as usize).rposition(has_data) {
        Some(last) => last,
        None if layout != 0 => 0,
        None => return 0,
    };
    let mut key = [0; 32];
    let mut hash = [0; 16];
    key[..8].copy_from_slice(&offset.to_le_bytes());
    key[8..12].copy_from_slice(&layout.to_le_bytes());
    let data = &chunk[..(last + 1) * SECTOR_BYTES as usize];
    hash.copy_from_slice(&blake3::keyed_hash(&key, data).as_bytes()[..16]);
    u128::from_le_bytes(hash)
}

impl Blocks {
    /// Of the first `size` bytes. `pace` is told of each read, and can end the work.
    pub(crate) fn read(
        file: &Handle,
        size: u64,
        holes: Holes,
        mut pace: impl FnMut(u64) -> Result<(), Error>,
    ) -> Result<Self, Fault> {
        let block_bytes = block_bytes(size);
        let mut digests = vec![0_u128; size.div_ceil(block_bytes) as usize];
        let mut chunk = Chunk {
            offset: 0,
            bytes: vec![0; CHUNK_BYTES as usize].into(),
            sectors: 0,
        };
        let mut add = |offset: u64, hash: u128| {
            let digest = &mut digests[(offset / block_bytes) as usize];
            *digest = digest.wrapping_add(hash);
        };
        for piece in file.pieces(0..size) {
            let (mut offset, data) = piece?;
            pace(data.len() as u64)?;
            let mut rest = &data[..];
            while !rest.is_empty() {
                let at = offset % CHUNK_BYTES;
                let part;
                (part, rest) = rest.split_at(rest.len().min((CHUNK_BYTES - at) as usize));
                if chunk.offset != offset - at && chunk.sectors != 0 {
                    add(chunk.offset, chunk.take_hash(holes));
                }
                chunk.offset = offset - at;
                match part.len() as u64 {
                    CHUNK_BYTES => add(offset, hash(offset, part, u32::MAX, holes)),
                    _ => chunk.put(at, part),
                }
                offset += part.len() as u64;
            }
        }
        if chunk.sectors != 0 {
            add(chunk.offset, chunk.take_hash(holes));
        }
        Ok(Self { size, digests })
    }

    /// Of a file that is one hole.
    pub(crate) fn of_hole(size: u64) -> Self {
        let mut blocks = Self::unread(size);
        blocks.digests.resize(blocks.len(), 0);
        blocks
    }

    /// Says only how many bytes the other node is to read.
    pub(crate) fn unread(size: u64) -> Self {
        Self {
            size,
            digests: Vec::new(),
        }
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn len(&self) -> usize {
        self.size.div_ceil(block_bytes(self.size)) as usize
    }

    /// The runs of blocks that are the same in both, which must be of one size.
    pub(crate) fn shared_with(&self, other: &Self) -> Vec<Range<u64>> {
        let pairs = self.digests.iter().zip(&other.digests);
        self.runs(pairs.map(|(ours, theirs)| ours == theirs))
    }

    /// Takes on each block that is not a hole in `top`, which must be of the same size. Returns their runs.
    pub(crate) fn cover_with(&mut self, top: &Self) -> Vec<Range<u64>> {
        for (own, &other) in self.digests.iter_mut().zip(&top.digests) {
            if other != 0 {
                *own = other;
            }
        }
        self.runs(top.digests.iter().map(|&digest| digest != 0))
    }

    /// `chosen` says of each block whether it is in a run.
    fn runs(&self, chosen: impl Iterator<Item = bool>) -> Vec<Range<u64>> {
        let block_bytes = block_bytes(self.size);
        let mut runs = Vec::new();
        for (index, _) in (0_u64..).zip(chosen).filter(|&(_, is_chosen)| is_chosen) {
            let block = index * block_bytes..self.size.min((index + 1) * block_bytes);
            push_range(&mut runs, block);
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    const SIZE: u64 = 10 * CHUNK_BYTES + 5;

    fn blocks(writes: &[(u64, &[u8])], holes: Holes) -> Blocks {
        let directory = tempfile::tempdir().unwrap();
        let file = Handle::open_root(directory.path())
            .unwrap()
            .create_unnamed(0o600)
            .unwrap();
        file.writer().unwrap().set_len(SIZE).unwrap();
        for (offset, data) in writes {
            file.writer().unwrap().write_all_at(data, *offset).unwrap();
        }
        Blocks::read(&file, SIZE, holes, |_| Ok(())).unwrap()
    }

    #[test]
    fn one_byte_makes_just_its_block_differ_and_holes_count_only_if_asked() {
        let empty = blocks(&[], Holes::AsZeros);
        let at = 3 * CHUNK_BYTES;
        let around = [0..at, at + CHUNK_BYTES..SIZE];
        assert_eq!(
            blocks(&[(at + 9, b"x")], Holes::AsZeros).shared_with(&empty),
            around
        );
        assert_eq!(blocks(&[(at + 9, b"\0")], Holes::AsZeros), empty);
        assert_eq!(
            blocks(&[(at + 9, b"\0")], Holes::Distinct).shared_with(&empty),
            around
        );
        assert_ne!(blocks(&[(SIZE - 1, b"x")], Holes::AsZeros), empty);
    }
}

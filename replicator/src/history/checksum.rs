//! A file's checksum. It leaves out blocks of zeros, so holes cost nothing, wherever a file system has them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crc_fast::{CrcAlgorithm, Digest};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

const BLOCK_BYTES: usize = 4096;
const PIECE_BYTES: u64 = 1 << 20;

/// `check` is called before each piece, and can end the work.
pub(super) fn checksum<E>(
    file: &File,
    check: impl Fn() -> Result<(), E>,
) -> Result<io::Result<u64>, E> {
    let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
    let mut piece = Vec::new();
    let mut offset = 0;
    loop {
        check()?;
        match read_data(file, offset, &mut piece) {
            Ok(Some(start)) => offset = start,
            Ok(None) => break,
            Err(error) => return Ok(Err(error)),
        }
        for block in piece.chunks(BLOCK_BYTES) {
            if block != &[0; BLOCK_BYTES][..block.len()] {
                digest.update(&offset.to_le_bytes());
                digest.update(block);
            }
            offset += block.len() as u64;
        }
    }
    Ok(file.metadata().map(|found| {
        digest.update(&found.len().to_le_bytes());
        digest.finalize()
    }))
}

/// Reads the next piece that may hold data, from the start of a block. Returns its offset.
pub(crate) fn read_data(file: &File, from: u64, piece: &mut Vec<u8>) -> io::Result<Option<u64>> {
    let start = match seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => return Ok(None),
        found => found? / BLOCK_BYTES as u64 * BLOCK_BYTES as u64,
    };
    piece.resize(
        file.metadata()?
            .len()
            .saturating_sub(start)
            .min(PIECE_BYTES) as usize,
        0,
    );
    file.read_exact_at(piece, start).map(|()| Some(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(length: u64, writes: &[(u64, &[u8])]) -> u64 {
        let file = tempfile::tempfile().unwrap();
        file.set_len(length).unwrap();
        for (offset, bytes) in writes {
            file.write_all_at(bytes, *offset).unwrap();
        }
        checksum(&file, || Ok::<_, ()>(())).unwrap().unwrap()
    }

    #[test]
    fn a_hole_is_as_good_as_zeros_and_all_else_counts() {
        let sparse = of(5 << 20, &[(3 << 20, b"data")]);
        assert_eq!(
            sparse,
            of(5 << 20, &[(0, &vec![0; 5 << 20]), (3 << 20, b"data")])
        );
        assert_ne!(sparse, of(5 << 20, &[(2 << 20, b"data")]));
        assert_ne!(sparse, of(5 << 20, &[(3 << 20, b"date")]));
        assert_ne!(sparse, of(6 << 20, &[(3 << 20, b"data")]));
    }
}

//! Reads a range of a file with several requests in flight, or with `pread` where the kernel
//! forbids io_uring.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use bytes::{BufMut, BytesMut};
use io_uring::{IoUring, Probe, opcode, types};

/// All of them together fit in the processor's cache, where their checksums are then worked out.
const REQUEST_BYTES: usize = 128 << 10;
const REQUESTS_IN_FLIGHT: usize = 4;
/// What one call reads at full depth.
pub(crate) const WINDOW_BYTES: usize = REQUEST_BYTES * REQUESTS_IN_FLIGHT;

/// How journal files are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMethod {
    IoUring,
    Pread,
}

impl ReadMethod {
    /// The best method that this process is allowed.
    pub fn detect() -> Self {
        match ring() {
            Some(_) => Self::IoUring,
            None => Self::Pread,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::IoUring => "io_uring",
            Self::Pread => "pread",
        }
    }
}

fn ring() -> Option<IoUring> {
    let ring = IoUring::new(REQUESTS_IN_FLIGHT as u32).ok()?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe).ok()?;
    probe.is_supported(opcode::Read::CODE).then_some(ring)
}

pub(crate) struct ReadAhead {
    ring: Option<IoUring>,
}

impl ReadAhead {
    pub(crate) fn new(method: ReadMethod) -> Self {
        Self {
            ring: (method == ReadMethod::IoUring).then(ring).flatten(),
        }
    }

    /// Adds up to `length` bytes to `buffer`, and returns how many. That is zero only at the end of the file.
    pub(crate) fn read(
        &mut self,
        file: &File,
        offset: u64,
        length: usize,
        buffer: &mut BytesMut,
    ) -> io::Result<usize> {
        buffer.reserve(length);
        let filled = self.fill(file, offset, &mut buffer.spare_capacity_mut()[..length])?;
        // SAFETY: the kernel has just written that many bytes at the start of the spare room.
        unsafe { buffer.advance_mut(filled) };
        Ok(filled)
    }

    fn fill(
        &mut self,
        file: &File,
        offset: u64,
        buffer: &mut [MaybeUninit<u8>],
    ) -> io::Result<usize> {
        let pread =
            |buffer: &mut [MaybeUninit<u8>]| Ok(rustix::io::pread(file, buffer, offset)?.0.len());
        let Some(ring) = &mut self.ring else {
            return pread(buffer);
        };
        let mut requests = 0;
        for chunk in buffer.chunks_mut(REQUEST_BYTES).take(REQUESTS_IN_FLIGHT) {
            let fd = types::Fd(file.as_raw_fd());
            let request = opcode::Read::new(fd, chunk.as_mut_ptr().cast(), chunk.len() as u32)
                .offset(offset + (requests * REQUEST_BYTES) as u64)
                .build()
                .user_data(requests as u64);
            // SAFETY: `file` and `buffer` are borrowed for this whole call, the chunks do not
            // overlap, and the call does not return while the kernel holds a request.
            unsafe { ring.submission().push(&request) }.expect("the ring is empty between calls");
            requests += 1;
        }

        let mut results = [0; REQUESTS_IN_FLIGHT];
        let mut completed = 0;
        while completed < requests {
            if let Err(error) = ring.submit_and_wait(requests - completed)
                && error.kind() != io::ErrorKind::Interrupted
                && ring.submission().len() == requests
            {
                // The kernel took none of the requests, so they go with the ring.
                tracing::warn!("io_uring failed ({error}); reading the journal with pread");
                self.ring = None;
                return pread(buffer);
            }
            for completion in ring.completion() {
                results[completion.user_data() as usize] = completion.result();
                completed += 1;
            }
        }

        let mut filled = 0;
        for &result in &results[..requests] {
            let bytes =
                usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?;
            filled += bytes;
            if bytes < REQUEST_BYTES {
                break;
            }
        }
        Ok(filled)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn both_methods_read_every_byte_and_stop_at_the_end() {
        let mut content = vec![0; WINDOW_BYTES + REQUEST_BYTES + 17];
        fastrand::fill(&mut content);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&content).unwrap();
        let allowed = ReadMethod::detect();
        assert_eq!(allowed, ReadMethod::IoUring, "this test needs io_uring");

        for method in [ReadMethod::IoUring, ReadMethod::Pread] {
            let mut reader = ReadAhead::new(method);
            let mut found = BytesMut::new();
            while reader
                .read(&file, 3 + found.len() as u64, WINDOW_BYTES + 5, &mut found)
                .unwrap()
                > 0
            {}
            assert!(found == content[3..], "{method:?} read other bytes");
        }
    }
}

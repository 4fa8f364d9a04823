//! Inode flags, as `lsattr` and `chattr` read and set them. They are not replicated.

use std::io;
use std::os::fd::AsRawFd;

use rustix::ioctl::{Opcode, opcode};

use super::content::Edit;
use crate::disk::Handle;

const FLAGS_BYTES: usize = size_of::<u32>();
/// The size of `struct fsxattr`, which holds more flags and the project id.
const EXTENDED_BYTES: usize = 28;
type Argument = [u8; EXTENDED_BYTES];

// Their numbers name a `long`, but the kernel moves an `int`.
const GET_FLAGS: Opcode = opcode::read::<libc::c_long>(b'f', 1);
const SET_FLAGS: Opcode = opcode::write::<libc::c_long>(b'f', 2);
const GET_EXTENDED: Opcode = opcode::read::<Argument>(b'X', 31);
const SET_EXTENDED: Opcode = opcode::write::<Argument>(b'X', 32);
/// Makes a directory ignore the case of names.
const CASEFOLD: u32 = 0x4000_0000;

/// One of the four `ioctl` calls that the mount passes on.
#[derive(Clone, Copy)]
pub(super) struct FlagsCall {
    command: Opcode,
    argument: Argument,
}

impl FlagsCall {
    /// `None` for any other call, which could change a file with no entry in the journal.
    pub(super) fn new(command: u32, input: &[u8]) -> Option<Self> {
        let command = [GET_FLAGS, SET_FLAGS, GET_EXTENDED, SET_EXTENDED]
            .into_iter()
            .find(|&known| u64::from(known) == u64::from(command))?;
        let mut argument = Argument::default();
        argument.get_mut(..input.len())?.copy_from_slice(input);
        Some(Self { command, argument })
    }

    pub(super) fn is_change(&self) -> bool {
        matches!(self.command, SET_FLAGS | SET_EXTENDED)
    }

    /// Returns what the disk's file system has answered.
    #[expect(unsafe_code, reason = "no crate of ours wraps the extended calls")]
    pub(super) fn run(mut self, handle: &Handle) -> io::Result<Vec<u8>> {
        let file = handle.reader()?.as_raw_fd();
        // SAFETY: none of the four commands reads or writes more bytes than the argument has.
        if unsafe { libc::ioctl(file, self.command as _, self.argument.as_mut_ptr()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let length = match self.command {
            GET_FLAGS => FLAGS_BYTES,
            GET_EXTENDED => EXTENDED_BYTES,
            _ => 0,
        };
        Ok(self.argument[..length].to_vec())
    }

    fn sets_casefold(&self) -> bool {
        let flags = self.argument.first_chunk().copied().unwrap_or_default();
        self.command == SET_FLAGS && u32::from_ne_bytes(flags) & CASEFOLD != 0
    }
}

impl Edit<'_> {
    pub(super) fn set_flags(&self, call: FlagsCall) -> io::Result<()> {
        // The catalog and the backups tell names apart by their bytes.
        if call.sets_casefold()
            && rustix::fs::ioctl_getflags(self.handle.reader()?)?.bits() & CASEFOLD == 0
        {
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        }
        call.run(self.handle)?;
        // The disk checks for append-only when a file is opened, so a descriptor that was kept
        // open would go on overwriting it.
        self.tree.handles.forget(self.id);
        self.note_ctime()
    }
}

//! The parts of the FUSE protocol that taking over a mount needs, and that fuser lacks.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use fuser::{Config, Filesystem, InitFlags, KernelConfig, Session};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;

use crate::capture::notification::Notification;
use crate::capture::protocol::WANTED;

const INIT: u32 = 26;
const INIT_BYTES: usize = 104;
/// Any will do, since the kernel does not see the answer.
const READ_AHEAD_BYTES: u32 = 128 << 10;
/// Set in the number of a request that the kernel sends again.
const RESENT: u64 = 1 << 63;

/// One call of the application's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::capture) struct RequestId(u64);

impl RequestId {
    pub(in crate::capture) fn of(request: &fuser::Request) -> Self {
        Self(request.request_id().0)
    }

    /// Whether a daemon that died before it answered may have carried it out.
    pub(in crate::capture) fn is_resent(self) -> bool {
        self.0 & RESENT != 0
    }
}

impl PartialEq for RequestId {
    fn eq(&self, other: &Self) -> bool {
        self.0 | RESENT == other.0 | RESENT
    }
}

/// What the kernel and the first daemon agreed on. That lasts for as long as the mount.
/// It is stored: add no fields.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(in crate::capture) struct Handshake {
    version: (u32, u32),
    offered: u64,
    wanted: u64,
}

impl Handshake {
    pub(in crate::capture) fn of(kernel: &KernelConfig) -> Self {
        let fuser::Version(major, minor) = kernel.kernel_abi();
        Self {
            version: (major, minor),
            offered: kernel.capabilities().bits(),
            wanted: WANTED.bits(),
        }
    }

    /// The layout of requests depends on it, and another release may have asked for something else.
    pub(super) fn is_as_wanted(&self) -> bool {
        // File handles change no layout, so a mount from before them can be served too.
        let wanted = InitFlags::from_bits_retain(self.wanted);
        wanted.union(InitFlags::FUSE_EXPORT_SUPPORT) == WANTED
    }

    pub(in crate::capture) fn has_file_handles(&self) -> bool {
        InitFlags::from_bits_retain(self.wanted).contains(InitFlags::FUSE_EXPORT_SUPPORT)
    }

    /// Whether the kernel checks a caller's right to set inode flags before it passes the call on.
    /// Linux 5.12 does not, and 5.14 is the first that can be told from it.
    pub(in crate::capture) fn checks_flags(&self) -> bool {
        self.version >= (7, 34)
    }

    pub(super) fn require_resend(&self) -> io::Result<()> {
        if InitFlags::from_bits_retain(self.offered).contains(InitFlags::FUSE_HAS_RESEND) {
            Ok(())
        } else {
            Err(io::Error::other("that needs Linux 6.9 or later"))
        }
    }

    /// The kernel's first request, as far as it matters.
    fn request(&self) -> Vec<u8> {
        let flags = self.offered | InitFlags::FUSE_INIT_EXT.bits();
        let header = [INIT_BYTES as u32, INIT];
        let no_caller = [0; 8];
        let (major, minor) = self.version;
        let body = [
            major,
            minor,
            READ_AHEAD_BYTES,
            flags as u32,
            (flags >> 32) as u32,
        ];
        let words = [&header[..], &no_caller, &body].concat();
        let mut bytes: Vec<_> = words.into_iter().flat_map(u32::to_ne_bytes).collect();
        bytes.resize(INIT_BYTES, 0);
        bytes
    }
}

/// The kernel's end of a mount that no one serves.
pub(in crate::capture) struct Device(OwnedFd);

impl Device {
    /// `None` if the kernel has given the mount up.
    pub(super) fn connected(descriptor: OwnedFd) -> Option<Self> {
        let mut polled = [PollFd::new(&descriptor, PollFlags::empty())];
        let has_failed = rustix::event::poll(&mut polled, Some(&Timespec::default())) != Ok(0);
        (!has_failed).then_some(Self(descriptor))
    }

    /// Whether the kernel has an object in memory.
    pub(super) fn knows(&self, id: ObjectId) -> bool {
        let asked = Notification::drop_attributes(id).send(self.0.as_fd());
        !asked.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    /// fuser insists on a handshake, so it is given one through a socket, which the device then replaces.
    #[expect(
        unsafe_code,
        reason = "fuser lends its descriptor, and safe forms of dup3 must own theirs"
    )]
    pub(in crate::capture) fn resume<F: Filesystem>(
        self,
        filesystem: F,
        handshake: Handshake,
        config: Config,
    ) -> io::Result<Session<F>> {
        let (kernel, daemon) = UnixDatagram::pair()?;
        kernel.send(&handshake.request())?;
        let session = Session::from_fd(filesystem, daemon.into(), config.acl, config)?;
        let socket = session.as_fd().as_raw_fd();
        // SAFETY: both descriptors are open, and each keeps its one owner. No thread uses the session's yet.
        if unsafe { libc::dup3(self.0.as_raw_fd(), socket, libc::O_CLOEXEC) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Notification::resend().send(self.0.as_fd())?;
        Ok(session)
    }
}

//! What the daemon tells the kernel unasked, which is mostly to drop what it has cached of the mount.
//!
//! To drop a page or a name, the kernel waits for the calls that are using it, and those wait for the daemon. No
//! signal ends that wait. A daemon that was killed in it would never exit, so none would follow it to answer them.
//! A child process therefore does the waiting. It holds nothing but the device.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork, getpid, getppid};
use twinlog_journal::ObjectId;

use crate::change::Link;

const INVALIDATE_INODE: u32 = 2;
const INVALIDATE_ENTRY: u32 = 3;
const RESEND: u32 = 7;
const HEADER_BYTES: usize = 16;

/// A message to the kernel that answers no request.
pub(super) struct Notification(Vec<u8>);

impl Notification {
    fn new(code: u32, body: &[&[u8]]) -> Self {
        let body = body.concat();
        let header = [(HEADER_BYTES + body.len()) as u32, code, 0, 0].map(u32::to_ne_bytes);
        Self([header.as_flattened(), &body].concat())
    }

    fn invalidate_from(id: ObjectId, offset: i64) -> Self {
        let to_the_end = [0; 8];
        let body = [id.0.to_ne_bytes(), offset.to_ne_bytes(), to_the_end];
        Self::new(INVALIDATE_INODE, &[body.as_flattened()])
    }

    /// It waits for nothing.
    pub(super) fn drop_attributes(id: ObjectId) -> Self {
        Self::invalidate_from(id, -1)
    }

    /// The attributes go too.
    pub(super) fn drop_pages(id: ObjectId) -> Self {
        Self::invalidate_from(id, 0)
    }

    pub(super) fn drop_name(link: &Link) -> Self {
        let name = link.name.as_os_str().as_bytes();
        let parent = link.parent.0.to_ne_bytes();
        let length_and_flags = [name.len() as u32, 0].map(u32::to_ne_bytes);
        let body = [&parent, length_and_flags.as_flattened(), name, b"\0"];
        Self::new(INVALIDATE_ENTRY, &body)
    }

    /// Asks again for the requests that have had no answer. It waits for nothing.
    pub(super) fn resend() -> Self {
        Self::new(RESEND, &[])
    }

    /// Only for one that waits for nothing.
    pub(super) fn send(&self, device: BorrowedFd<'_>) -> io::Result<()> {
        rustix::io::write(device, &self.0)?;
        Ok(())
    }
}

/// Returns once the kernel has dealt with them all.
#[expect(unsafe_code, reason = "no program writes these for us, so it forks")]
pub(super) fn send_from_child(
    device: BorrowedFd<'_>,
    notifications: &[Notification],
) -> io::Result<()> {
    let daemon = getpid();
    // SAFETY: the child only makes system calls, which take no lock and allocate nothing.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        while waitpid(child, None) == Err(nix::Error::EINTR) {}
        return Ok(());
    }
    // SAFETY: nothing in the child uses the descriptors that it closes, and it runs no destructor.
    unsafe {
        // The daemon's locks would otherwise keep the next one out.
        libc::dup2(device.as_raw_fd(), 0);
        libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0);
        for notification in notifications.iter().take_while(|_| getppid() == daemon) {
            // It fails only if the kernel has nothing to drop.
            let _ = notification.send(BorrowedFd::borrow_raw(0));
        }
        libc::_exit(0)
    }
}

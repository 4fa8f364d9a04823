//! The kernel's side of a watch: a fanotify group that names objects by file handle.

#![expect(unsafe_code, reason = "no crate of ours wraps fanotify's file handles")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

/// A file handle's length and type come before its bytes.
const HANDLE_HEAD_BYTES: usize = 8;
/// A record's type and length, and the file system's id, come before its handle.
const RECORD_HEAD_BYTES: usize = 12;

pub(super) const OPENED: u64 = libc::FAN_OPEN;
pub(super) const CLOSED_AFTER_WRITING: u64 = libc::FAN_CLOSE_WRITE;
pub(super) const CHANGED: u64 = libc::FAN_MODIFY | libc::FAN_ATTRIB;
pub(super) const NAME_CHANGED: u64 = libc::FAN_CREATE | libc::FAN_DELETE | libc::FAN_MOVE;
pub(super) const OVERFLOWED: u64 = libc::FAN_Q_OVERFLOW;

/// One event, or several that the kernel has merged.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct RawEvent<'a> {
    pub(super) mask: u64,
    /// Zero for a process outside our PID namespace.
    pub(super) pid: u32,
    /// The handle of a file. Events on a directory, or on a name in one, have none.
    pub(super) file: Option<&'a [u8]>,
    pub(super) directory: Option<&'a [u8]>,
    /// Within that directory, or `.` for the directory itself.
    pub(super) name: &'a [u8],
}

pub(super) struct FanotifyGroup(OwnedFd);

impl AsFd for FanotifyGroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// # Safety
///
/// `result` must be that of a call which returns a new descriptor, or -1.
unsafe fn descriptor(result: libc::c_int) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the caller vouches that nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(result) })
}

impl FanotifyGroup {
    pub(super) fn new() -> io::Result<Self> {
        let flags = libc::FAN_CLOEXEC
            | libc::FAN_NONBLOCK
            | libc::FAN_REPORT_FID
            | libc::FAN_REPORT_DFID_NAME;
        // SAFETY: it is given only numbers, and returns a new descriptor.
        unsafe { descriptor(libc::fanotify_init(flags, 0)) }.map(Self)
    }

    /// Marks the whole file system that `directory` is on, through whatever mount it is used.
    pub(super) fn mark(&self, directory: BorrowedFd<'_>) -> io::Result<()> {
        let flags = libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM;
        let mask = OPENED | CLOSED_AFTER_WRITING | CHANGED | NAME_CHANGED | libc::FAN_ONDIR;
        let group = self.0.as_raw_fd();
        let at = directory.as_raw_fd();
        // SAFETY: both descriptors are open, and the kernel only reads the path.
        match unsafe { libc::fanotify_mark(group, flags, mask, at, c".".as_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// At least `EVENT_HEAD_BYTES` for each event that waits.
    pub(super) fn queued_bytes(&self) -> io::Result<u64> {
        Ok(rustix::io::ioctl_fionread(self)?)
    }

    /// Takes as many events as fit. It does not wait for any.
    pub(super) fn read<'a>(
        &self,
        buffer: &'a mut [u8],
    ) -> io::Result<impl Iterator<Item = RawEvent<'a>> + use<'a>> {
        let length = match rustix::io::read(self, &mut *buffer) {
            Err(Errno::AGAIN) => 0,
            other => other?,
        };
        let mut rest = &buffer[..length];
        Ok(std::iter::from_fn(move || next_event(&mut rest)))
    }
}

pub(super) const EVENT_HEAD_BYTES: usize = size_of::<libc::fanotify_event_metadata>();

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn next_event<'a>(rest: &mut &'a [u8]) -> Option<RawEvent<'a>> {
    let length = u32::from_ne_bytes(field(rest, 0)?) as usize;
    let bytes = rest.split_off(..length)?;
    let mut event = RawEvent {
        mask: u64::from_ne_bytes(field(bytes, 8)?),
        pid: u32::from_ne_bytes(field(bytes, 20)?),
        ..RawEvent::default()
    };
    let mut records = bytes.get(EVENT_HEAD_BYTES..)?;
    while let Some(length) = field(records, 2).map(u16::from_ne_bytes) {
        let record = records.split_off(..usize::from(length))?;
        let body = record.get(RECORD_HEAD_BYTES..)?;
        let handle_bytes = u32::from_ne_bytes(field(body, 0)?) as usize;
        let (handle, name) = body.split_at_checked(HANDLE_HEAD_BYTES + handle_bytes)?;
        if record[0] == libc::FAN_EVENT_INFO_TYPE_FID {
            event.file = Some(handle);
        } else {
            event.directory = Some(handle);
            event.name = name.split(|&byte| byte == 0).next()?;
        }
    }
    Some(event)
}

/// Opens an event's handle as a path, which causes no event. `mount` is any open object of its file system.
pub(super) fn open_handle(mount: BorrowedFd<'_>, handle: &[u8]) -> io::Result<OwnedFd> {
    let mut aligned = [0_u32; (HANDLE_HEAD_BYTES + libc::MAX_HANDLE_SZ as usize) / 4];
    for (word, bytes) in aligned.iter_mut().zip(handle.chunks(4)) {
        let mut padded = [0; 4];
        padded[..bytes.len()].copy_from_slice(bytes);
        *word = u32::from_ne_bytes(padded);
    }
    let flags = libc::O_PATH | libc::O_CLOEXEC;
    // SAFETY: the buffer is a `struct file_handle` with room for the longest handle that the kernel
    // reads. The call returns a new descriptor.
    unsafe {
        let handle = aligned.as_mut_ptr().cast();
        descriptor(libc::open_by_handle_at(mount.as_raw_fd(), handle, flags))
    }
}

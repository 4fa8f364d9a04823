//! Between fuser's types and ours.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{Errno, FileAttr, FileType, INodeNo, ReplyEmpty, ReplyXattr, Request, TimeOrNow};
use twinlog_journal::ObjectId;

use crate::capture::caller::Caller;
use crate::capture::content::NewAttributes;
use crate::capture::tree::Node;
use crate::change::{Kind, Link, Name, Time};

const NANOS_PER_SECOND: u32 = 1_000_000_000;

pub(super) fn id(node: INodeNo) -> ObjectId {
    ObjectId(node.0)
}

pub(super) fn link(parent: INodeNo, name: &OsStr) -> io::Result<Link> {
    let name = Name::new(name.as_bytes()).ok_or(io::Error::from_raw_os_error(libc::EINVAL))?;
    let parent = id(parent);
    Ok(Link { parent, name })
}

pub(super) fn caller(request: &Request) -> Caller {
    Caller {
        uid: request.uid(),
        gid: request.gid(),
        pid: request.pid(),
    }
}

pub(super) fn errno(error: io::Error) -> Errno {
    Errno::from_i32(error.raw_os_error().unwrap_or(libc::EIO))
}

pub(super) fn new_attributes(
    mode: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    size: Option<u64>,
    atime: Option<TimeOrNow>,
    mtime: Option<TimeOrNow>,
) -> NewAttributes {
    let times = atime.or(mtime).map(|_| (new_time(atime), new_time(mtime)));
    // An empty request is `chown(-1, -1)`, or the kernel asking for what that does.
    let empty = mode.is_none() && size.is_none() && times.is_none();
    let owner = (empty || uid.or(gid).is_some()).then_some((uid, gid));
    NewAttributes {
        owner,
        mode,
        size,
        times,
    }
}

fn new_time(time: Option<TimeOrNow>) -> Time {
    let time = match time {
        None => return Time::UNCHANGED,
        Some(TimeOrNow::Now) => return Time::NOW,
        Some(TimeOrNow::SpecificTime(time)) => time,
    };
    let nanos = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    Time {
        seconds: nanos.div_euclid(NANOS_PER_SECOND.into()) as i64,
        nanos: nanos.rem_euclid(NANOS_PER_SECOND.into()) as u32,
    }
}

fn system_time(time: Time) -> SystemTime {
    let seconds = Duration::from_secs(time.seconds.unsigned_abs());
    let rounded = if time.seconds < 0 {
        UNIX_EPOCH.checked_sub(seconds)
    } else {
        UNIX_EPOCH.checked_add(seconds)
    };
    let exact =
        rounded.and_then(|rounded| rounded.checked_add(Duration::from_nanos(time.nanos.into())));
    exact.unwrap_or(UNIX_EPOCH)
}

pub(super) fn attributes(Node { id, stat }: &Node) -> FileAttr {
    FileAttr {
        ino: INodeNo(id.0),
        size: stat.size,
        blocks: stat.blocks,
        atime: system_time(stat.atime),
        mtime: system_time(stat.mtime),
        ctime: UNIX_EPOCH + Duration::from_nanos(stat.ctime.0.max(0) as u64),
        kind: match stat.kind {
            Kind::File => FileType::RegularFile,
            Kind::Directory => FileType::Directory,
            Kind::Symlink => FileType::Symlink,
            Kind::Fifo => FileType::NamedPipe,
            Kind::Socket => FileType::Socket,
            Kind::CharDevice => FileType::CharDevice,
            Kind::BlockDevice => FileType::BlockDevice,
        },
        perm: stat.mode as u16,
        nlink: stat.links,
        uid: stat.owner.uid,
        gid: stat.owner.gid,
        // The kernel's 32-bit form of a device number is the low half of the C library's.
        rdev: stat.device as u32,
        blksize: stat.block_bytes,
        ..absent()
    }
}

/// Node 0 lets the kernel remember that a name does not exist.
pub(super) fn absent() -> FileAttr {
    FileAttr {
        ino: INodeNo(0),
        size: 0,
        blocks: 0,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind: FileType::RegularFile,
        perm: 0,
        nlink: 0,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 0,
        flags: 0,
    }
}

pub(super) fn send_empty(reply: ReplyEmpty, outcome: io::Result<()>) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(error)),
    }
}

/// With no `space`, the caller asks only for the size.
pub(super) fn send_xattr(reply: ReplyXattr, space: u32, value: io::Result<Vec<u8>>) {
    match value {
        Ok(value) if space == 0 => reply.size(value.len() as u32),
        Ok(value) if value.len() > space as usize => reply.error(Errno::ERANGE),
        Ok(value) => reply.data(&value),
        Err(error) => reply.error(errno(error)),
    }
}

//! An inode's identity and attributes.

use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, FileType, StatxFlags, StatxTimestamp, makedev};
use serde::{Deserialize, Serialize};
use twinlog_journal::Timestamp;

use crate::change::{Kind, Owner, Time};

/// Tells an inode from all others in the tree, and from later ones that reuse its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct InodeKey {
    /// Zero on the root's own device, whose number may change at a reboot. A btrfs subvolume
    /// within the tree has another.
    device: u64,
    pub(crate) number: u64,
    /// Zero where the file system keeps none.
    birth: i64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stat {
    pub(crate) key: InodeKey,
    pub(crate) kind: Kind,
    /// The permission bits.
    pub(crate) mode: u32,
    pub(crate) owner: Owner,
    pub(crate) links: u32,
    pub(crate) size: u64,
    pub(crate) blocks: u64,
    pub(crate) block_bytes: u32,
    /// Of a device node.
    pub(crate) device: u64,
    pub(crate) atime: Time,
    pub(crate) mtime: Time,
    pub(crate) ctime: Timestamp,
}

impl Stat {
    /// An empty `name` means `at` itself. `home` is the root's device.
    pub(super) fn read(at: BorrowedFd<'_>, name: &OsStr, home: u64) -> io::Result<Self> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
        let found =
            rustix::fs::statx(at, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let device = makedev(found.stx_dev_major, found.stx_dev_minor);
        let has_birth = found.stx_mask & StatxFlags::BTIME.bits() != 0;
        Ok(Self {
            key: InodeKey {
                device: if device == home { 0 } else { device },
                number: found.stx_ino,
                birth: if has_birth { nanos(found.stx_btime) } else { 0 },
            },
            kind: Kind::of_mode(found.stx_mode.into()).ok_or(io::ErrorKind::InvalidData)?,
            mode: u32::from(found.stx_mode) & 0o7777,
            owner: Owner {
                uid: found.stx_uid,
                gid: found.stx_gid,
            },
            links: found.stx_nlink,
            size: found.stx_size,
            blocks: found.stx_blocks,
            block_bytes: found.stx_blksize,
            device: makedev(found.stx_rdev_major, found.stx_rdev_minor),
            atime: time(found.stx_atime),
            mtime: time(found.stx_mtime),
            ctime: Timestamp(nanos(found.stx_ctime)),
        })
    }
}

fn time(stamp: StatxTimestamp) -> Time {
    Time {
        seconds: stamp.tv_sec,
        nanos: stamp.tv_nsec,
    }
}

fn nanos(stamp: StatxTimestamp) -> i64 {
    let whole = stamp.tv_sec.saturating_mul(1_000_000_000);
    whole.saturating_add(stamp.tv_nsec.into())
}

impl Kind {
    const FILE_TYPES: [(Self, FileType); 7] = [
        (Self::File, FileType::RegularFile),
        (Self::Directory, FileType::Directory),
        (Self::Symlink, FileType::Symlink),
        (Self::Fifo, FileType::Fifo),
        (Self::Socket, FileType::Socket),
        (Self::CharDevice, FileType::CharacterDevice),
        (Self::BlockDevice, FileType::BlockDevice),
    ];

    pub(crate) fn of_mode(mode: u32) -> Option<Self> {
        let wanted = FileType::from_raw_mode(mode);
        let found = Self::FILE_TYPES.iter().find(|pair| pair.1 == wanted);
        found.map(|pair| pair.0)
    }

    pub(super) fn file_type(self) -> FileType {
        let found = Self::FILE_TYPES.iter().find(|pair| pair.0 == self);
        found.map_or(FileType::Unknown, |pair| pair.1)
    }
}

//! An inode's identity and attributes.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use nix::sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC};
use parking_lot::Mutex;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, Statx, StatxAttributes, StatxFlags, StatxTimestamp,
    makedev,
};
use serde::{Deserialize, Serialize};
use twinlog_journal::Timestamp;

use crate::change::{Kind, Owner, Time};

/// Tells an inode from all others in the tree, and from later ones that reuse its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct InodeKey {
    /// Zero on the root's own device. A btrfs subvolume within the tree has its lasting id here, since
    /// device numbers change at each mount.
    volume: u64,
    pub(crate) number: u64,
    /// Zero where the file system keeps none.
    birth: i64,
}

impl InodeKey {
    /// Of the inode `number`, if a link in `/proc` still leads to it: its process may have closed the
    /// descriptor and opened another. `home` is the root's device.
    ///
    /// It opens nothing, so that another daemon does not find this one holding the object.
    pub(crate) fn behind_link(link: &Path, number: u64, home: u64) -> io::Result<Self> {
        let wanted = StatxFlags::INO | StatxFlags::BTIME;
        let found = rustix::fs::statx(CWD, link, AtFlags::STATX_DONT_SYNC, wanted)?;
        if found.stx_ino != number {
            return Err(io::ErrorKind::NotFound.into());
        }
        let volume = if device_of(&found) == home {
            0
        } else {
            rustix::fs::statvfs(link)?.f_fsid
        };
        Ok(Self::new(volume, &found))
    }

    fn new(volume: u64, found: &Statx) -> Self {
        let has_birth = found.stx_mask & StatxFlags::BTIME.bits() != 0;
        Self {
            volume,
            number: found.stx_ino,
            birth: if has_birth { nanos(found.stx_btime) } else { 0 },
        }
    }

    pub(crate) fn is_in_subvolume(self) -> bool {
        self.volume != 0
    }

    pub(crate) fn birth(self) -> Timestamp {
        Timestamp(self.birth)
    }
}

/// The devices of the btrfs subvolumes that have been met beside or within a tree.
static SUBVOLUMES: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// An object on any other device than these or its root's is no part of a tree, and is best not touched.
pub(crate) fn is_subvolume(device: u64) -> bool {
    SUBVOLUMES.lock().contains(&device)
}

/// `None` where the id comes from a device number, as on XFS. A btrfs subvolume has its own.
pub(crate) fn lasting_volume_id(object: impl AsFd) -> io::Result<Option<u64>> {
    let kind = nix::sys::statfs::fstatfs(&object)?.filesystem_type();
    let lasts = [BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC].contains(&kind);
    Ok(lasts.then_some(rustix::fs::fstatvfs(object)?.f_fsid))
}

fn volume_of(at: BorrowedFd<'_>, name: &OsStr, device: u64) -> io::Result<u64> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let id = if name.is_empty() {
        lasting_volume_id(at)?
    } else {
        lasting_volume_id(rustix::fs::openat(at, name, flags, Mode::empty())?)?
    };
    SUBVOLUMES.lock().extend(id.map(|_| device));
    Ok(id.unwrap_or(device))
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
    /// It is immutable or append-only, which binds root too.
    pub(crate) is_locked: bool,
}

impl Stat {
    /// An empty `name` means `at` itself. `home` is the root's device.
    pub(super) fn read(at: BorrowedFd<'_>, name: &OsStr, home: u64) -> io::Result<Self> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
        let found =
            rustix::fs::statx(at, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let device = device_of(&found);
        let volume = if device == home {
            0
        } else {
            volume_of(at, name, device)?
        };
        Ok(Self {
            key: InodeKey::new(volume, &found),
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
            is_locked: (found.stx_attributes)
                .intersects(StatxAttributes::IMMUTABLE | StatxAttributes::APPEND),
        })
    }
}

pub(crate) fn device_of(found: &Statx) -> u64 {
    makedev(found.stx_dev_major, found.stx_dev_minor)
}

/// No file that changes later gets an earlier time than this.
pub(crate) fn file_time_now() -> Timestamp {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    Timestamp(now.tv_sec * 1_000_000_000 + now.tv_nsec)
}

fn time(time: StatxTimestamp) -> Time {
    Time {
        seconds: time.tv_sec,
        nanos: time.tv_nsec,
    }
}

fn nanos(time: StatxTimestamp) -> i64 {
    let in_seconds = time.tv_sec.saturating_mul(1_000_000_000);
    in_seconds.saturating_add(time.tv_nsec.into())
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
        let found = Self::FILE_TYPES.iter().find(|&&(_, it)| it == wanted);
        found.map(|&(kind, _)| kind)
    }

    pub(super) fn file_type(self) -> FileType {
        let found = Self::FILE_TYPES.iter().find(|&&(kind, _)| kind == self);
        found.map_or(FileType::Unknown, |&(_, file_type)| file_type)
    }
}

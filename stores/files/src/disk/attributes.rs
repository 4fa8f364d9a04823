//! Reads and sets all that an object has besides names and content.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{
    self, AtFlags, CWD, Gid, Mode, Timespec, Timestamps, UTIME_OMIT, Uid, XattrFlags,
};
use rustix::io::Errno;
use serde_bytes::ByteBuf;

use super::handle::as_owner;
use super::{Handle, Stat};
use crate::change::{Description, Kind, Time};

/// Linux's limit on a value, and on a list of names.
const XATTR_BYTES: usize = 64 << 10;
/// Where SELinux runs, every file has a label, and it cannot be removed.
pub(crate) const SELINUX_LABEL: &[u8] = b"security.selinux";
pub(crate) const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub(crate) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

/// Whether an extended attribute means the same on every file system, and so is replicated.
///
/// The others belong to one kind of file system (`btrfs.compression`) or to one inode
/// (`security.evm`). XFS shows each ACL a second time as `trusted.SGI_ACL_*`, and setting or
/// removing that changes the real ACL.
pub(crate) fn is_portable_xattr(name: &[u8]) -> bool {
    name.starts_with(b"user.")
        || (name.starts_with(b"trusted.") && !name.starts_with(b"trusted.SGI_"))
        || (name.starts_with(b"security.") && name != b"security.evm")
        || name == ACCESS_ACL
        || name == DEFAULT_ACL
}

impl Time {
    /// Leaves a time as it is.
    pub(crate) const UNCHANGED: Self = Self::special(UTIME_OMIT);
    pub(crate) const NOW: Self = Self::special(fs::UTIME_NOW);

    const fn special(nanos: fs::Nsecs) -> Self {
        let seconds = 0;
        let nanos = nanos as u32;
        Self { seconds, nanos }
    }

    fn timespec(self) -> Timespec {
        Timespec {
            tv_sec: self.seconds,
            tv_nsec: self.nanos.into(),
        }
    }
}

impl Handle {
    pub(crate) fn set_mode(&self, mode: u32) -> io::Result<()> {
        let mode = Mode::from_raw_mode(mode);
        Ok(match self.already_open() {
            Some(file) => fs::fchmod(file, mode),
            None => fs::chmodat(CWD, self.proc_path(), mode, AtFlags::empty()),
        }?)
    }

    /// Also drops set-id bits and file capabilities, as `chown` always does.
    pub(crate) fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        let uid = uid.map(Uid::from_raw_unchecked);
        let gid = gid.map(Gid::from_raw_unchecked);
        Ok(fs::chownat(self, "", uid, gid, AtFlags::EMPTY_PATH)?)
    }

    pub(crate) fn set_times(&self, atime: Time, mtime: Time) -> io::Result<()> {
        let times = Timestamps {
            last_access: atime.timespec(),
            last_modification: mtime.timespec(),
        };
        Ok(fs::utimensat(self, "", &times, AtFlags::EMPTY_PATH)?)
    }

    pub(crate) fn set_mtime(&self, mtime: Time) -> io::Result<()> {
        self.set_times(Time::UNCHANGED, mtime)
    }

    /// Changes the names in a directory, and then puts its modification time back.
    pub(crate) fn keeping_mtime<T>(&self, change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let mtime = self.stat()?.mtime;
        let changed = change();
        self.set_mtime(mtime).and(changed)
    }

    pub(crate) fn target(&self) -> io::Result<Vec<u8>> {
        Ok(fs::readlinkat(self, "", Vec::new())?.into_bytes())
    }

    pub(crate) fn xattr(&self, name: &[u8]) -> io::Result<Vec<u8>> {
        let name = OsStr::from_bytes(name);
        as_owner(&[self], || {
            read_sized(|value| match self.already_open() {
                Some(file) => fs::fgetxattr(file, name, value),
                None => fs::getxattr(self.proc_path(), name, value),
            })
        })
    }

    pub(crate) fn xattr_names(&self) -> io::Result<Vec<Vec<u8>>> {
        let list = read_sized(|list| match self.already_open() {
            Some(file) => fs::flistxattr(file, list),
            None => fs::listxattr(self.proc_path(), list),
        });
        let list = match list {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
            other => other?,
        };
        let names = list
            .split(|&byte| byte == 0)
            .filter(|name| !name.is_empty());
        Ok(names.map(Vec::from).collect())
    }

    fn portable_xattr_names(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut names = self.xattr_names()?;
        names.retain(|name| is_portable_xattr(name));
        Ok(names)
    }

    pub(crate) fn set_xattr(&self, name: &[u8], value: &[u8], flags: XattrFlags) -> io::Result<()> {
        let path = self.proc_path();
        let name = OsStr::from_bytes(name);
        as_owner(&[self], || Ok(fs::setxattr(&path, name, value, flags)?))
    }

    pub(crate) fn remove_xattr(&self, name: &[u8]) -> io::Result<()> {
        let path = self.proc_path();
        let name = OsStr::from_bytes(name);
        as_owner(&[self], || Ok(fs::removexattr(&path, name)?))
    }

    /// Sets an attribute as the primary has it. One that is not portable, which an older release
    /// may have journaled, is left alone.
    pub(crate) fn ensure_xattr(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
        if !is_portable_xattr(name) {
            return Ok(());
        }
        self.set_xattr(name, value, XattrFlags::empty())
    }

    /// As `ensure_xattr`, for an attribute that the primary lacks.
    pub(crate) fn ensure_no_xattr(&self, name: &[u8]) -> io::Result<()> {
        if !is_portable_xattr(name) {
            return Ok(());
        }
        match self.remove_xattr(name) {
            Err(error) if error.raw_os_error() == Some(libc::ENODATA) => Ok(()),
            _ if name == SELINUX_LABEL => Ok(()),
            other => other,
        }
    }

    pub(crate) fn describe(&self, stat: &Stat) -> io::Result<Description> {
        if stat.kind == Kind::File {
            // Its content is wanted next, and this spares a walk through /proc. A failure comes again then.
            let _ = self.reader();
        }
        let mut xattrs = Vec::new();
        for name in self.portable_xattr_names()? {
            match self.xattr(&name) {
                Err(error) if error.raw_os_error() == Some(libc::ENODATA) => {}
                value => xattrs.push((ByteBuf::from(name), ByteBuf::from(value?))),
            }
        }
        let target = match stat.kind {
            Kind::Symlink => self.target()?,
            _ => Vec::new(),
        };
        Ok(Description {
            kind: stat.kind,
            mode: stat.mode,
            owner: stat.owner,
            mtime: stat.mtime,
            device: stat.device,
            target: target.into(),
            xattrs,
        })
    }

    /// Makes the attributes exactly those described, dropping any that the object inherited.
    ///
    /// The order matters: a new owner clears set-id bits and capabilities, and an ACL sets the mode.
    pub(crate) fn set_description(&self, description: &Description) -> io::Result<()> {
        let Stat { owner, mode, .. } = self.stat()?;
        let names = self.portable_xattr_names()?;
        let keeps_mode =
            owner == description.owner && names.is_empty() && description.xattrs.is_empty();
        if owner != description.owner {
            self.set_owner(Some(description.owner.uid), Some(description.owner.gid))?;
        }
        for name in names {
            if !description.xattrs.iter().any(|(kept, _)| **kept == name) {
                self.ensure_no_xattr(&name)?;
            }
        }
        for (name, value) in &description.xattrs {
            self.ensure_xattr(name, value)?;
        }
        if description.kind != Kind::Symlink && !(keeps_mode && mode == description.mode) {
            self.set_mode(description.mode)?;
        }
        self.set_mtime(description.mtime)
    }
}

/// Tries a small buffer first, because nearly all values are small or absent.
fn read_sized(read: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; 256];
    let length = match read(&mut buffer) {
        Err(Errno::RANGE) => {
            buffer.resize(XATTR_BYTES, 0);
            read(&mut buffer)?
        }
        other => other?,
    };
    buffer.truncate(length);
    Ok(buffer)
}

//! The mount table, and unmounting.

use std::ffi::{CString, OsString};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::device_of;
use crate::Error;
use crate::error::Context;

const SOURCE_PREFIX: &str = "twinlog-";

/// What the mount table shows as the source of the primary's mount. It says which node's that is, by the
/// folder that holds a group's own.
pub(crate) fn capture_source(group_directory: &Path) -> String {
    let groups = group_directory.parent().unwrap_or(group_directory);
    let groups = groups.canonicalize().unwrap_or_else(|_| groups.to_owned());
    let digest = blake3::hash(groups.as_os_str().as_bytes()).to_hex();
    format!("{SOURCE_PREFIX}{}", &digest[..8])
}

/// One line of `mountinfo`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mount {
    pub(crate) id: u64,
    pub(crate) parent: u64,
    pub(crate) device: u64,
    /// What is mounted, as a path within its file system.
    pub(crate) root: PathBuf,
    pub(crate) point: PathBuf,
    options: String,
    pub(crate) file_system: String,
    pub(crate) source: PathBuf,
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let text = |index: usize| str::from_utf8(fields.get(index)?).ok();
        let (major, minor) = text(2)?.split_once(':')?;
        let separator = 6 + fields.get(6..)?.iter().position(|field| *field == b"-")?;
        Some(Self {
            id: text(0)?.parse().ok()?,
            parent: text(1)?.parse().ok()?,
            device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
            root: unescape(fields[3]),
            point: unescape(fields[4]),
            options: text(5)?.to_owned(),
            file_system: text(separator + 1)?.to_owned(),
            source: unescape(fields.get(separator + 2)?),
        })
    }

    pub(crate) fn has_option(&self, option: &str) -> bool {
        self.options.split(',').any(|set| set == option)
    }

    pub(crate) fn is_capture(&self) -> bool {
        let source = self.source.as_os_str().as_bytes();
        self.file_system == "fuse" && source.starts_with(SOURCE_PREFIX.as_bytes())
    }

    pub(crate) fn is_capture_from(&self, source: &str) -> bool {
        self.is_capture() && self.source == Path::new(source)
    }

    /// Where `path`, which lies on this mount, is within the file system.
    pub(crate) fn locate(&self, path: &Path) -> Option<PathBuf> {
        Some(self.root.join(path.strip_prefix(&self.point).ok()?))
    }
}

/// Paths in `mountinfo` spell awkward bytes as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some((&byte, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| byte == b'\\');
        let octal =
            digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(octal.unwrap_or(byte));
        field = if octal.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
}

pub(crate) struct MountTable(Vec<Mount>);

impl MountTable {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.0.iter()
    }

    fn parent_of(&self, mount: &Mount) -> Option<&Mount> {
        self.iter()
            .find(|it| it.id == mount.parent && it.id != mount.id)
    }
    /// `process` is a directory under `/proc`.
    pub(crate) fn of(process: &Path) -> io::Result<Self> {
        let table = fs::read(process.join("mountinfo"))?;
        let lines = table.split(|&byte| byte == b'\n');
        Ok(Self(lines.filter_map(Mount::parse).collect()))
    }

    pub(crate) fn own() -> Result<Self, Error> {
        let process = Path::new("/proc/self");
        Self::of(process).context("read the mounts in", process)
    }

    /// The mount that `path` leads to.
    pub(crate) fn holding(&self, path: &Path) -> Option<&Mount> {
        let on_the_way = || self.iter().filter(|mount| path.starts_with(&mount.point));
        let is_top = |mount: &&Mount| !on_the_way().any(|up| up.id == mount.parent && up != *mount);
        let next = |above: &&Mount| {
            let children = on_the_way().filter(|m| m.parent == above.id && m.id != above.id);
            children.min_by_key(|child| child.point.as_os_str().len())
        };
        std::iter::successors(on_the_way().find(is_top), next).last()
    }

    /// The primary's mount on `path`, unless something covers it.
    pub(crate) fn capture_on(&self, path: &Path) -> Option<&Mount> {
        self.holding(path)
            .filter(|top| top.point == path && top.is_capture())
    }

    /// The mount that `path` would lead to without ours.
    pub(crate) fn beneath_ours(&self, path: &Path) -> Option<&Mount> {
        std::iter::successors(self.holding(path), |mount| self.parent_of(mount))
            .find(|mount| mount.point != path || !(mount.is_capture() || self.is_fence(mount)))
    }

    pub(crate) fn fence_on(&self, path: &Path) -> Option<&Mount> {
        self.iter()
            .find(|mount| mount.point == path && self.is_fence(mount))
    }

    /// Whether `mount` shows its own mount point again, read-only, as a backup's fence does.
    pub(super) fn is_fence(&self, mount: &Mount) -> bool {
        let is_same_place = |beneath: &Mount| {
            beneath.device == mount.device
                && beneath.locate(&mount.point).as_ref() == Some(&mount.root)
        };
        mount.has_option("ro") && self.parent_of(mount).is_some_and(is_same_place)
    }
}

/// Tells when the daemon's mount table has changed. On a host with many mounts, the table is slow to read.
#[derive(Default)]
pub(crate) struct TableWatch {
    file: Option<fs::File>,
}

impl TableWatch {
    /// The first call counts as a change, and so does the one after a failure.
    pub(crate) fn if_changed(&mut self) -> Option<MountTable> {
        if let Some(file) = &self.file {
            let mut polled = [PollFd::new(file, PollFlags::PRI)];
            if rustix::event::poll(&mut polled, Some(&Timespec::default())) == Ok(0) {
                return None;
            }
        }
        self.file = fs::File::open("/proc/self/mountinfo").ok();
        MountTable::own().inspect_err(|_| self.file = None).ok()
    }
}

/// Of the mount that `path` leads to. It asks that mount's daemon nothing, and costs far less than the table.
pub(crate) fn device_at(path: &Path) -> Option<u64> {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW;
    match rustix::fs::statx(CWD, path, flags, StatxFlags::empty()) {
        Ok(found) => Some(device_of(&found)),
        Err(_) => Some(MountTable::own().ok()?.holding(path)?.device),
    }
}

#[expect(unsafe_code, reason = "no crate of ours wraps mount_setattr")]
pub(crate) fn mount_setattr(
    at: BorrowedFd<'_>,
    path: &Path,
    flags: AtFlags,
    attributes: &libc::mount_attr,
) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the kernel only reads the path and the attributes, which outlive the call, and it
    // is given their true size.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            at.as_raw_fd(),
            path.as_ptr(),
            flags.bits(),
            std::ptr::from_ref(attributes),
            size_of_val(attributes),
        )
    };
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Removes the top mount from `path` at once, even if it is in use.
pub(crate) fn detach(path: &Path) -> Result<(), Error> {
    let detached = match rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
    {
        Err(Errno::PERM) => detach_as_user(path),
        other => other.map_err(io::Error::from),
    };
    detached.context("unmount", path)
}

/// As `detach`, and for root it also breaks every descriptor that is open on a FUSE mount.
pub(crate) fn sever(path: &Path) -> Result<(), Error> {
    let flags = UnmountFlags::FORCE | UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
    rustix::mount::unmount(path, flags).or_else(|_| detach(path))
}

fn detach_as_user(path: &Path) -> io::Result<()> {
    let run = |helper| {
        Command::new(helper)
            .args(["-u", "-z", "--"])
            .arg(path)
            .output()
    };
    let output = run("fusermount3").or_else(|_| run("fusermount"))?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(complaint.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> MountTable {
        let lines = [
            "20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw",
            "21 20 8:2 / /srv/hidden/deep rw - ext4 /dev/sda2 rw",
            "22 20 0:30 / /srv/hidden rw - tmpfs none rw",
            r"23 20 8:1 /srv/a\040b /srv/a\040b ro,nosuid - ext4 /dev/sda1 rw",
            "24 20 8:1 /home /mnt ro - ext4 /dev/sda1 rw",
            "25 22 0:31 / /srv/hidden rw - fuse twinlog-0a1b2c3d rw",
        ];
        MountTable(
            lines
                .map(|line| Mount::parse(line.as_bytes()).unwrap())
                .into(),
        )
    }

    #[test]
    fn a_path_leads_to_the_top_mount_and_never_to_a_covered_one() {
        let id = |path| table().holding(Path::new(path)).unwrap().id;
        assert_eq!(id("/srv"), 20);
        assert_eq!(id("/srv/a b/c"), 23);
        assert_eq!(id("/srv/hidden/deep"), 25);
    }

    #[test]
    fn only_a_read_only_bind_of_a_directory_onto_itself_is_a_fence() {
        let table = table();
        let fences = table.iter().filter(|mount| table.is_fence(mount));
        assert_eq!(fences.map(|mount| mount.id).collect::<Vec<_>>(), [23]);
    }
}

//! What `/proc` says of other processes.
//!
//! They come and go while they are read, so whatever cannot be read is passed over. Nothing here asks a
//! FUSE mount anything, since it could be the daemon's own.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use rustix::fs::{AtFlags, CWD, FileType, Mode, StatxFlags, makedev};
use twinlog_replicator::{printable, printable_path};

use crate::disk::device_of;
use crate::disk::mounts::MountTable;

/// The kernel gives the first PID namespace this number.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";

pub(crate) fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    entries.flatten().map(|entry| entry.path())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(pub(crate) u32);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    WorkingDirectory,
    RootDirectory,
    Directory,
    Pipe,
    File,
    /// An `O_PATH` descriptor of a file or a pipe, through which nothing can be read, written or locked.
    PathOnly,
    SharedMapping,
}

/// An object that a process keeps in use.
pub(crate) struct ObjectInUse {
    pub(crate) kind: Use,
    pub(crate) is_writable: bool,
    /// For a mapping it is that of the whole file system, even in a btrfs subvolume.
    pub(crate) device: u64,
    pub(crate) inode: u64,
    /// Leads to the object, from any namespace.
    pub(crate) link: PathBuf,
}

impl ObjectInUse {
    /// As its process sees it.
    pub(crate) fn path(&self) -> PathBuf {
        fs::read_link(&self.link).unwrap_or_default()
    }

    pub(crate) fn has_lock(&self) -> bool {
        let details = self.link.to_string_lossy().replace("/fd/", "/fdinfo/");
        fs::read_to_string(details).is_ok_and(|details| details.contains("\nlock:"))
    }
}

/// As in "process 812 (gitea) has …".
impl fmt::Display for ObjectInUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = match self.kind {
            Use::WorkingDirectory => "as its working directory",
            Use::RootDirectory => "as its root directory",
            Use::File if self.is_writable => "open for writing",
            Use::File | Use::Directory if self.has_lock() => "locked",
            Use::File | Use::Directory | Use::Pipe | Use::PathOnly => "open",
            Use::SharedMapping => "mapped",
        };
        write!(f, "{} {how}", printable_path(&self.path()))
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match fs::read(self.file("comm")) {
            Ok(name) => {
                let name = printable(name.trim_ascii_end());
                write!(f, "process {} ({name})", self.0)
            }
            Err(_) => write!(f, "process {}, which has ended", self.0),
        }
    }
}

impl Process {
    pub(crate) fn own() -> Self {
        Self(std::process::id())
    }

    pub(crate) fn others() -> impl Iterator<Item = Self> {
        let numbered = |path: PathBuf| path.file_name()?.to_str()?.parse().ok().map(Self);
        let all = entries(Path::new("/proc")).filter_map(numbered);
        all.filter(|&process| process != Self::own())
    }

    /// False in a container, whose host has processes that its `/proc` lacks.
    pub(crate) fn are_all_visible() -> bool {
        fs::read_link("/proc/self/ns/pid").is_ok_and(|name| name == Path::new(FIRST_PID_NAMESPACE))
    }

    pub(crate) fn file(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    /// Empty if it cannot be read.
    fn text(self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.file(name)).unwrap_or_default()).into_owned()
    }

    fn status_field(self, label: &str) -> Option<String> {
        let status = self.text("status");
        Some(status.lines().find_map(|it| it.strip_prefix(label))?.into())
    }

    pub(crate) fn has_supplementary_group(self, gid: u32) -> bool {
        let groups = self.status_field("Groups:").unwrap_or_default();
        groups.split_whitespace().any(|it| it.parse() == Ok(gid))
    }

    pub(crate) fn parent(self) -> Option<Self> {
        let pid = self.status_field("PPid:")?;
        pid.trim().parse().ok().filter(|&pid| pid != 0).map(Self)
    }

    /// Whether it has a fanotify group, as a virus scanner or another twinlog daemon does.
    pub(crate) fn is_watcher(self) -> bool {
        let group = Path::new("anon_inode:[fanotify]");
        entries(&self.file("fd")).any(|link| fs::read_link(link).is_ok_and(|it| it == group))
    }

    pub(crate) fn mount_namespace(self) -> Option<PathBuf> {
        fs::read_link(self.file("ns/mnt")).ok()
    }

    /// Each thread can have a namespace of its own.
    pub(crate) fn has_thread_in(self, mount_namespace: &Path) -> bool {
        entries(&self.file("task")).any(|thread| {
            fs::read_link(thread.join("ns/mnt")).is_ok_and(|it| it == mount_namespace)
        })
    }

    pub(crate) fn mounts(self) -> Option<MountTable> {
        MountTable::of(&self.file("")).ok()
    }

    pub(crate) fn holds(self) -> impl Iterator<Item = ObjectInUse> {
        let directories = [("cwd", Use::WorkingDirectory), ("root", Use::RootDirectory)];
        let directories = directories.into_iter().filter_map(move |(name, kind)| {
            let hold = hold_through(self.file(name))?;
            Some(ObjectInUse { kind, ..hold })
        });
        let descriptors = entries(&self.file("fd")).filter_map(hold_through);
        directories.chain(descriptors).chain(self.shared_mappings())
    }

    pub(crate) fn shared_mappings(self) -> Vec<ObjectInUse> {
        let parse = |line: &str| {
            let fields: Vec<_> = line.splitn(6, ' ').collect();
            let [range, rights, _, device, inode, ..] = fields[..] else {
                return None;
            };
            let (major, minor) = device.split_once(':').filter(|_| rights.ends_with('s'))?;
            let (start, end) = range.split_once('-')?;
            let hex = |digits| u64::from_str_radix(digits, 16).ok();
            Some(ObjectInUse {
                kind: Use::SharedMapping,
                is_writable: rights.contains('w'),
                device: makedev(hex(major)? as u32, hex(minor)? as u32),
                inode: inode.parse().ok()?,
                link: self.file(&format!("map_files/{:x}-{:x}", hex(start)?, hex(end)?)),
            })
        };
        self.text("maps").lines().filter_map(parse).collect()
    }

    /// Whether it has a unix socket that is bound to a file of this name, in whatever directory.
    pub(crate) fn has_socket_named(self, name: &std::ffi::OsStr) -> bool {
        let table = self.text("net/unix");
        let bound = |line: &str| {
            let mut fields = line.split_whitespace().skip(6);
            let inode = fields.next()?;
            let is_named = Path::new(fields.last()?).file_name() == Some(name);
            is_named.then(|| PathBuf::from(format!("socket:[{inode}]")))
        };
        let sockets: Vec<_> = table.lines().filter_map(bound).collect();
        let is_bound = |link| fs::read_link(link).is_ok_and(|target| sockets.contains(&target));
        !sockets.is_empty() && entries(&self.file("fd")).any(is_bound)
    }
}

fn hold_through(link: PathBuf) -> Option<ObjectInUse> {
    let wanted = StatxFlags::TYPE | StatxFlags::INO;
    let stat = rustix::fs::statx(CWD, &link, AtFlags::STATX_DONT_SYNC, wanted).ok()?;
    let kind = match FileType::from_raw_mode(stat.stx_mode.into()) {
        FileType::Directory => Use::Directory,
        FileType::RegularFile => Use::File,
        FileType::Fifo => Use::Pipe,
        _ => return None,
    };
    // The link's own mode says what the descriptor was opened for.
    let access = Mode::from_raw_mode(fs::symlink_metadata(&link).ok()?.mode());
    let is_path_only = kind != Use::Directory && access.is_empty();
    Some(ObjectInUse {
        kind: if is_path_only { Use::PathOnly } else { kind },
        is_writable: kind == Use::File && access.contains(Mode::WUSR),
        device: device_of(&stat),
        inode: stat.stx_ino,
        link,
    })
}

//! Looks through `/proc` for ways to change the tree that the mount would not see in time.
//!
//! Processes come and go during the search, so whatever cannot be read is passed over.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, FileType, StatVfsMountFlags, StatxFlags, makedev};
use twinlog_journal::ObjectId;
use twinlog_replicator::{printable, printable_path};

use crate::disk::Handle;
use crate::disk::claim::Claim;
use crate::disk::mounts::{Mount, MountTable};

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    entries.flatten().map(|entry| entry.path())
}

fn other_processes() -> impl Iterator<Item = (u32, PathBuf)> {
    let numbered = |path: PathBuf| Some((path.file_name()?.to_str()?.parse().ok()?, path));
    let processes = entries(Path::new("/proc")).filter_map(numbered);
    processes.filter(|(pid, _)| *pid != std::process::id())
}

struct Mapping {
    is_writable: bool,
    device: u64,
    inode: u64,
    path: PathBuf,
}

fn shared_mappings(process: &Path) -> Vec<Mapping> {
    let parse = |line: &[u8]| {
        let fields = Vec::from_iter(line.splitn(6, |&byte| byte == b' '));
        let text = |index: usize| str::from_utf8(fields.get(index)?).ok();
        let rights = text(1).filter(|rights| rights.ends_with('s'))?;
        let (major, minor) = text(3)?.split_once(':')?;
        let number = |digits| u32::from_str_radix(digits, 16).ok();
        Some(Mapping {
            is_writable: rights.contains('w'),
            device: makedev(number(major)?, number(minor)?),
            inode: text(4)?.parse().ok()?,
            path: OsStr::from_bytes(fields.get(5)?.trim_ascii_start()).into(),
        })
    };
    let maps = fs::read(process.join("maps")).unwrap_or_default();
    maps.split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect()
}

/// The files on the mount that may have stores which the kernel has not yet passed on. A mapping
/// that is read-only now may not always have been.
pub(super) fn mapped_objects(mount_device: u64) -> BTreeSet<ObjectId> {
    let mappings = other_processes().flat_map(|(_, process)| shared_mappings(&process));
    let ours = mappings.filter(|mapping| mapping.device == mount_device);
    ours.map(|mapping| ObjectId(mapping.inode)).collect()
}

pub(super) struct Bypasses {
    /// Each process or mount that can write beneath the mount.
    pub(super) holders: Vec<String>,
    /// The inodes that they have mapped. A store to one need not change its ctime.
    pub(super) mapped: Vec<u64>,
}

/// The tree, as one process sees it.
struct Sight<'a> {
    claim: &'a Claim,
    root: &'a Handle,
    has_own_mounts: bool,
}

impl Sight<'_> {
    /// In a container, the same path may be another directory on the same disk.
    fn is_within(&self, path: &Path, inode: u64) -> bool {
        let is_same = |relative| {
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
            rustix::fs::statat(self.root, relative, flags).is_ok_and(|found| found.st_ino == inode)
        };
        path.strip_prefix(&self.claim.path)
            .is_ok_and(|relative| !self.has_own_mounts || is_same(relative))
    }
}

pub(super) fn bypasses(claim: &Claim, root: &Handle) -> Bypasses {
    let own_namespace = fs::read_link("/proc/self/ns/mnt").ok();
    let (mut found, mut mapped, mut namespaces) = (Vec::new(), Vec::new(), HashSet::new());
    let own = (std::process::id(), PathBuf::from("/proc/self"));
    for (pid, process) in [own].into_iter().chain(other_processes()) {
        let holder = || {
            let name = fs::read(process.join("comm")).unwrap_or_default();
            format!("process {pid} ({})", printable(name.trim_ascii_end()))
        };
        let namespace = fs::read_link(process.join("ns/mnt")).ok();
        if pid != std::process::id() {
            let sight = Sight {
                claim,
                root,
                has_own_mounts: namespace != own_namespace,
            };
            let mut mappings = shared_mappings(&process);
            mappings.retain(|m| {
                m.is_writable && m.device == claim.mount.device && sight.is_within(&m.path, m.inode)
            });
            mapped.extend(mappings.iter().map(|mapping| mapping.inode));
            let mapping = mappings
                .first()
                .map(|m| format!("{} mapped", printable_path(&m.path)));
            let hold = hold_beneath(&process, &sight).or(mapping);
            found.extend(hold.map(|what| format!("{} has {what}", holder())));
        }
        if namespace.is_some_and(|name| namespaces.insert(name))
            && let Ok(table) = MountTable::of(&process)
        {
            let seen_by = if pid == std::process::id() {
                String::new()
            } else {
                format!(" of {}", holder())
            };
            let binds = table
                .0
                .iter()
                .filter(|mount| shows_beneath(mount, &table, claim));
            found.extend(
                binds.map(|mount| {
                    format!("{} is a bind mount{seen_by}", printable_path(&mount.point))
                }),
            );
        }
    }
    let holders = found;
    Bypasses { holders, mapped }
}

fn hold_beneath(process: &Path, sight: &Sight<'_>) -> Option<String> {
    let (claim, device) = (sight.claim, sight.root.device());
    let beneath = |link: &Path| {
        let path = fs::read_link(link)
            .ok()
            .filter(|path| path.starts_with(&claim.path))?;
        // Without DONT_SYNC this could ask the daemon's own mount.
        let stat = rustix::fs::statx(
            CWD,
            link,
            AtFlags::STATX_DONT_SYNC,
            StatxFlags::TYPE | StatxFlags::NLINK | StatxFlags::INO,
        )
        .ok()?;
        let here = makedev(stat.stx_dev_major, stat.stx_dev_minor) == device
            && stat.stx_nlink > 0
            && sight.is_within(&path, stat.stx_ino);
        // What leads through a fence stays read-only.
        let is_writable = || {
            rustix::fs::statvfs(link)
                .is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::RDONLY))
        };
        (here && is_writable()).then(|| {
            (
                printable_path(&path),
                FileType::from_raw_mode(stat.stx_mode.into()),
            )
        })
    };
    for (link, role) in [("cwd", "working"), ("root", "root")] {
        if let Some((path, _)) = beneath(&process.join(link)) {
            return Some(format!("{path} as its {role} directory"));
        }
    }
    for link in entries(&process.join("fd")) {
        let writable =
            || fs::symlink_metadata(&link).is_ok_and(|link| link.permissions().mode() & 0o200 != 0);
        match beneath(&link) {
            Some((path, FileType::Directory)) => return Some(format!("{path} open")),
            Some((path, FileType::RegularFile)) if writable() => {
                return Some(format!("{path} open for writing"));
            }
            _ => {}
        }
    }
    None
}

/// Whether `mount` shows part of the tree somewhere else, writable and not covered.
fn shows_beneath(mount: &Mount, table: &MountTable, claim: &Claim) -> bool {
    let within = |tree: PathBuf| mount.root.starts_with(tree);
    mount.device == claim.mount.device
        && mount.point != claim.path
        && !mount.has_option("ro")
        && claim.mount.locate(&claim.path).is_some_and(within)
        && table.holding(&mount.point) == Some(mount)
}

/// `mapped_objects`, for a caller that may ask thousands of times in a row.
#[derive(Default)]
pub(super) struct RecentlyMapped(Mutex<Option<(Instant, BTreeSet<ObjectId>)>>);

impl RecentlyMapped {
    const FRESH: Duration = Duration::from_millis(20);

    pub(super) fn contains(&self, mount_device: u64, id: ObjectId) -> bool {
        if let Some((at, mapped)) = &*self.0.lock()
            && at.elapsed() < Self::FRESH
        {
            return mapped.contains(&id);
        }
        // Not under the lock: a process's maps can wait for another request to the mount.
        let mapped = mapped_objects(mount_device);
        self.0
            .lock()
            .insert((Instant::now(), mapped))
            .1
            .contains(&id)
    }
}

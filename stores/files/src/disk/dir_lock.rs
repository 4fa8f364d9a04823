//! Takes charge of a directory, whatever the last daemon left on it.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::mounts::{self, Mount, MountTable, detach};
use super::{Handle, fd_store, fence};
use crate::Error;
use crate::error::Context;

/// How long a daemon that was just killed may take to let go of its directory.
const RELEASE: Duration = Duration::from_secs(2);

/// The directories that this process has been in charge of.
static TAKEN: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// As `fs::canonicalize`, but it asks nothing of a mount on `path` itself, which may be waiting for us.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    let path: PathBuf = path.components().collect();
    let found = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd()))
}

pub(crate) fn is_missing(path: &Path) -> bool {
    real_path(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

/// A directory that this daemon alone is in charge of.
pub(crate) struct DirLock {
    /// With no symbolic links.
    pub(crate) path: PathBuf,
    /// The mount that the directory lies on.
    pub(crate) mount: Mount,
    /// For a mount over it.
    pub(crate) source: String,
    lock: File,
}

impl DirLock {
    /// Clears a stale mount of ours, and opens what lies beneath it. A fence stays.
    pub(crate) fn take(
        path: &Path,
        state: &Path,
    ) -> Result<(Self, Handle), twinlog_replicator::Error> {
        let path = real_path(path).context("find the directory", path)?;
        let source = mounts::capture_source(state);
        let state = fs::canonicalize(state).context("find", state)?;
        let shown = path.display();
        if state.starts_with(&path) {
            let advice = "would have to replicate itself; move state_dir out of it";
            let message = format!("state_dir lies within {shown}, and {advice}");
            return Err(Error::Unsuitable(message).into());
        }
        if TAKEN.lock().insert(path.clone()) {
            clear_last_daemons(&path, &source)?;
        }
        let deadline = Instant::now() + RELEASE;
        let (lock, table) = loop {
            if let Some(taken) = try_take(&path)? {
                break taken;
            }
            if Instant::now() > deadline {
                return Err(twinlog_replicator::Error::Refused(format!(
                    "{shown} is in use by another twinlog daemon or group; stop that one, or \
                     give this one a directory of its own"
                )));
            }
            std::thread::sleep(RELEASE / 100);
        };
        require_one_file_system(&table, &path)?;
        let mount = table.beneath_ours(&path).ok_or(io::ErrorKind::NotFound);
        let mount = mount.context("find the mount of", &path)?.clone();
        let root = match table.holding(&path) {
            Some(top) if *top != mount && !mount.has_option("ro") => fence::open_through(&path),
            _ => Handle::open_root(&path),
        };
        let root = root.context("open the directory", &path)?;
        let taken = Self {
            path,
            mount,
            source,
            lock,
        };
        Ok((taken, root))
    }

    /// For a kept mount, which stays. `None` unless that is this node's, and still covers `root`.
    pub(crate) fn take_kept(path: &Path, state: &Path, root: &Handle) -> Option<Self> {
        let table = MountTable::own().ok()?;
        let source = mounts::capture_source(state);
        if !table.capture_on(path)?.is_capture_from(&source) {
            return None;
        }
        let lock = root.reopen(OFlags::RDONLY | OFlags::DIRECTORY).ok()?;
        lock.try_lock().ok()?;
        TAKEN.lock().insert(path.to_owned());
        Some(Self {
            path: path.to_owned(),
            mount: table.beneath_ours(path)?.clone(),
            source,
            lock,
        })
    }

    /// Lets the next role have the directory, even if the kernel still holds on to this one.
    pub(crate) fn release(&self) {
        let _ = self.lock.unlock();
    }
}

pub(crate) fn require_one_file_system(table: &MountTable, path: &Path) -> Result<(), Error> {
    let shown = path.display();
    let within = |mount: &&Mount| mount.point != path && mount.point.starts_with(path);
    let visible = |mount: &&Mount| table.holding(&mount.point) == Some(mount);
    if let Some(inner) = table.iter().filter(within).find(visible) {
        return Err(Error::Unsuitable(format!(
            "{} is a mount point within {shown}; a group's directory must be on one file \
                 system, so unmount it or replicate it as a group of its own",
            inner.point.display()
        )));
    }
    Ok(())
}

/// Leaves the plain directory, unless a live daemon has it.
pub(crate) fn uncover(path: &Path) -> Result<(), Error> {
    match try_take(path)? {
        Some(_lock) => fence::lift(path),
        None => Ok(()),
    }
}

/// Ends a mount that this process has inherited and is not going to serve. A fence takes its place.
fn end_inherited(path: &Path) -> Result<(), Error> {
    if !fd_store::is_inherited(path) {
        return Ok(());
    }
    if MountTable::own()?.capture_on(path).is_some() {
        tracing::warn!(
            "the mount that was kept on {} cannot be served again, so what is open there breaks",
            path.display()
        );
        let root = fd_store::inherited(path).and_then(|fds| fds.root());
        fence::replace_mount(path, root.as_ref())?;
    }
    fd_store::withdraw(path);
    Ok(())
}

/// A mount of this node's that is older than this process is a dead daemon's. It is not asked, since a child of
/// that daemon may still hold it open, and then any call on it would wait.
fn clear_last_daemons(path: &Path, source: &str) -> Result<(), Error> {
    end_inherited(path)?;
    if (MountTable::own()?.capture_on(path)).is_some_and(|top| top.is_capture_from(source)) {
        mounts::sever(path)?;
        tracing::info!("cleared a stale mount from {}", path.display());
    }
    Ok(())
}

/// To be called once a daemon has started. Ends the kept mounts that it has no use for, and unless the node
/// `takes_writes`, leaves fences in their place.
pub fn end_unclaimed_mounts(takes_writes: bool) -> Result<(), twinlog_replicator::Error> {
    let end = if takes_writes { uncover } else { end_inherited };
    for mount in MountTable::own()?.iter() {
        if fd_store::is_inherited(&mount.point) {
            end(&mount.point)?;
        }
    }
    fd_store::withdraw_inherited();
    Ok(())
}

/// `None` while a live daemon has the directory.
fn try_take(path: &Path) -> Result<Option<(File, MountTable)>, Error> {
    end_inherited(path)?;
    loop {
        let table = MountTable::own()?;
        let top = table.holding(path);
        if top.is_some_and(Mount::is_capture) {
            let dead = matches!(
                rustix::fs::statfs(path),
                Err(Errno::NOTCONN | Errno::CONNABORTED)
            );
            if !dead || top.is_some_and(|top| top.point != path) {
                return Ok(None);
            }
        } else {
            let directory = File::open(path).context("open the directory", path)?;
            match directory.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                other => other.context("lock", path)?,
            }
            return Ok(Some((directory, table)));
        }
        detach(path)?;
        tracing::info!("cleared a stale mount from {}", path.display());
    }
}

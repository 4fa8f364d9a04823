//! Where a clone is until it is complete. Such a directory is hidden and private, and goes with its command. After a
//! kill, the next of these commands removes it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Component, Path, PathBuf};

use twinlog_config::LocalNode;
use twinlog_files::real_path;
use twinlog_problems::{Context, Failure};
use twinlog_replicator::{printable_path, require_room};

use crate::offline::directories;

/// In the state directory. It has a workshop for each command that runs.
const CLONES: &str = "clones";
const PREFIX: &str = ".twinlog-unfinished-";
/// In a workshop of the state directory, it leads to the command's other one.
const LINK: &str = "workshop";

pub(super) struct Workshop {
    pub(super) path: PathBuf,
    _lock: File,
}

/// The owner may have made a directory of the clone read-only.
fn remove_tree(path: &Path) -> io::Result<()> {
    fs::remove_dir_all(path).or_else(|_| {
        let all = walkdir::WalkDir::new(path).into_iter().flatten();
        for directory in all.filter(|it| it.file_type().is_dir()) {
            let _ = fs::set_permissions(directory.path(), Permissions::from_mode(0o700));
        }
        fs::remove_dir_all(path)
    })
}

/// False if a command still uses it, or it is not a workshop of this user's.
fn remove_if_abandoned(path: &Path) -> bool {
    let is_named = path
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()));
    let is_own = path
        .symlink_metadata()
        .is_ok_and(|it| it.is_dir() && it.uid() == nix::unistd::geteuid().as_raw());
    let lock = File::open(path)
        .ok()
        .filter(|lock| is_named && is_own && lock.try_lock().is_ok());
    if lock.is_some()
        && let Ok(other) = fs::read_link(path.join(LINK))
    {
        remove_if_abandoned(&other);
    }
    lock.is_some() && remove_tree(path).is_ok()
}

fn is_workshop(entry: &fs::DirEntry) -> bool {
    entry
        .file_name()
        .as_encoded_bytes()
        .starts_with(PREFIX.as_bytes())
}

/// Removes what killed commands have left.
pub(crate) fn sweep(state_dir: &Path) {
    for entry in fs::read_dir(state_dir.join(CLONES))
        .into_iter()
        .flatten()
        .flatten()
    {
        remove_if_abandoned(&entry.path());
    }
}

impl Workshop {
    pub(super) fn in_state_dir(local: &LocalNode) -> Result<Self, Failure> {
        let directory = local.state_dir.join(CLONES);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory)
            .context("create", &directory)?;
        // No other command may find the new one before it is locked.
        let turn = File::open(&directory).and_then(|it| it.lock().map(|()| it));
        let _turn = turn.context("lock", &directory)?;
        sweep(&local.state_dir);
        Self::create(Self::name_in(&directory))
    }

    /// The command's second one.
    pub(super) fn add(&self, directory: &Path) -> Result<Self, Failure> {
        require_room(directory, 0)?;
        let path = Self::name_in(directory);
        symlink(&path, self.path.join(LINK)).context("write in", &self.path)?;
        Self::create(path)
    }

    fn name_in(directory: &Path) -> PathBuf {
        directory.join(format!("{PREFIX}{:016x}", fastrand::u64(..)))
    }

    fn create(path: PathBuf) -> Result<Self, Failure> {
        let create = || {
            DirBuilder::new().mode(0o700).create(&path)?;
            File::open(&path).and_then(|lock| lock.lock().map(|()| lock))
        };
        Ok(Self {
            _lock: create().context("create", &path)?,
            path,
        })
    }

    pub(super) fn subdirectory(&self, name: &str) -> Result<PathBuf, Failure> {
        let path = self.path.join(name);
        DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .context("create", &path)?;
        Ok(path)
    }
}

impl Drop for Workshop {
    fn drop(&mut self) {
        if let Err(cause) = remove_tree(&self.path) {
            crate::output::warn(&format!(
                "cannot remove {}: {cause}; remove it by hand",
                printable_path(&self.path)
            ));
        }
    }
}

/// A directory that a command is to fill.
pub(super) struct Destination {
    pub(super) path: PathBuf,
    /// No rename can put another in its place: it is a mount point, or the working directory.
    is_fixed: bool,
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|found| (found.dev(), found.ino()))
}

/// Follows the symbolic links in as much of it as exists.
fn resolve(given: &Path) -> io::Result<PathBuf> {
    let mut path = PathBuf::new();
    for part in std::path::absolute(given)?.components() {
        if part == Component::ParentDir {
            path.pop();
        } else {
            path.push(part);
        }
        path = real_path(&path).unwrap_or(path);
    }
    Ok(path)
}

/// Fails if `path` is a replicated directory of this node, or is within one.
pub(super) fn require_apart(path: &Path, local: &LocalNode) -> Result<(), Failure> {
    for (replicated, _) in directories(local) {
        let is_same = |it: &Path| identity(it).is_some_and(|it| Some(it) == identity(replicated));
        if real_path(replicated).is_ok_and(|it| path.starts_with(it))
            || path.ancestors().any(is_same)
        {
            return Err(Failure::refused(format!(
                "{} is the replicated directory, or is within it; name one elsewhere, and copy from there on the primary",
                printable_path(path)
            )));
        }
    }
    Ok(())
}

impl Destination {
    /// Fails unless it is absent or empty.
    pub(super) fn check(given: &Path, local: &LocalNode) -> Result<Self, Failure> {
        let path = resolve(given).context("find", given)?;
        require_apart(&path, local)?;
        sweep(&local.state_dir);
        let mount_root = rustix::fs::StatxAttributes::MOUNT_ROOT;
        let found = rustix::fs::statx(
            rustix::fs::CWD,
            &path,
            rustix::fs::AtFlags::empty(),
            rustix::fs::StatxFlags::TYPE,
        );
        let is_fixed = found.is_ok_and(|it| {
            it.stx_attributes.contains(mount_root) || identity(&path) == identity(Path::new("."))
        });
        let destination = Self { path, is_fixed };
        destination.require_empty(|_| false).map(|()| destination)
    }

    fn require_empty(&self, is_own: impl Fn(&fs::DirEntry) -> bool) -> Result<(), Failure> {
        let refused = |finding| {
            Failure::refused(format!(
                "{} {finding}, and is left as it is; name a directory that is absent or empty",
                printable_path(&self.path)
            ))
        };
        let mut entries = match fs::read_dir(&self.path) {
            Err(_) if self.path.is_symlink() => {
                return Err(refused("is a link that leads nowhere"));
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            Err(cause) if cause.kind() == ErrorKind::NotADirectory => {
                return Err(refused("is not a directory"));
            }
            listing => listing.context("read", &self.path)?.flatten(),
        };
        // Every new ext4 file system has one.
        let is_bare = |it: &fs::DirEntry| {
            self.is_fixed
                && it.file_name() == "lost+found"
                && fs::read_dir(it.path()).is_ok_and(|mut all| all.next().is_none())
        };
        if entries.all(|it| is_own(&it) || is_bare(&it)) {
            Ok(())
        } else {
            Err(refused("is not empty"))
        }
    }

    /// Where a workshop is on the same file system.
    pub(super) fn site(&self) -> &Path {
        let mut candidates = self.path.ancestors().skip(usize::from(!self.is_fixed));
        candidates.find(|it| it.is_dir()).unwrap_or(&self.path)
    }

    /// Makes `tree` durable, and fails if it could not take the destination's place.
    pub(super) fn prepare(&self, tree: &Path) -> Result<(), Failure> {
        File::open(tree)
            .and_then(|it| Ok(rustix::fs::syncfs(it)?))
            .context("write", &self.path)?;
        self.require_empty(is_workshop)
    }

    /// Follows `prepare`. The name `last` appears after all others.
    pub(super) fn publish(
        &self,
        workshop: Workshop,
        tree: &Path,
        last: &str,
    ) -> Result<(), Failure> {
        let publish = || {
            if self.is_fixed {
                let modified = tree.metadata()?.modified()?;
                self.move_in(tree, last)?;
                drop(workshop);
                File::open(&self.path)?.set_modified(modified)?;
            } else {
                self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::rename(tree, &self.path)?;
            }
            io::Result::Ok(rustix::fs::syncfs(File::open(self.site())?)?)
        };
        publish().context("write", &self.path)
    }

    /// The workshop lies within the destination, and so shows it to be unfinished until this has ended.
    fn move_in(&self, tree: &Path, last: &str) -> io::Result<()> {
        let top = tree.metadata()?;
        chown(&self.path, Some(top.uid()), Some(top.gid()))?;
        for name in xattr::list(tree)? {
            xattr::set(
                &self.path,
                &name,
                &xattr::get(tree, &name)?.unwrap_or_default(),
            )?;
        }
        fs::set_permissions(&self.path, top.permissions())?;
        let mut names = fs::read_dir(tree)?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort_by_key(|name| name == last);
        names
            .iter()
            .try_for_each(|name| fs::rename(tree.join(name), self.path.join(name)))
    }
}

//! An open object: its names, if it is a directory, and its bytes, if it is a file.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::ops::{ControlFlow, Range};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::ReentrantMutex;
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, RawDir, RenameFlags, SeekFrom};
use rustix::io::Errno;
use twinlog_journal::ObjectId;

use super::Stat;
use crate::change::{Description, Kind, Link, Name};

/// The most that one piece of a file's data holds.
const PIECE_BYTES: u64 = 256 << 10;

/// What making an object takes.
#[derive(Clone, Copy)]
pub(crate) struct NewNode<'a> {
    pub(crate) kind: Kind,
    pub(crate) mode: u32,
    pub(crate) device: u64,
    pub(crate) target: &'a [u8],
}

impl<'a> NewNode<'a> {
    pub(crate) fn plain(kind: Kind, mode: u32) -> Self {
        Self {
            kind,
            mode,
            device: 0,
            target: &[],
        }
    }

    /// Closed to others until the description has been applied.
    pub(crate) fn private(description: &'a Description) -> Self {
        Self {
            device: description.device,
            target: &description.target,
            ..Self::plain(description.kind, 0o700)
        }
    }
}

pub(crate) struct DirectoryEntry<'a> {
    /// `.` and `..` too.
    pub(crate) name: &'a [u8],
    /// Where a listing goes on after this entry.
    pub(crate) next: u64,
}

/// What a descriptor was opened for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    Path,
    Read,
    Write,
}

/// It stays good through renames and after the last unlink.
pub(crate) struct Handle {
    file: File,
    access: Access,
    reader: OnceLock<File>,
    writer: OnceLock<File>,
    /// The root's device.
    home: u64,
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Handle {
    /// Opens a tree's root. Mounts that cover it later do not affect the handle.
    pub(crate) fn open_root(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Self::adopt_root(fs::open(path, flags, Mode::empty())?)
    }

    /// The descriptor of another process's handle.
    pub(crate) fn adopt_root(descriptor: OwnedFd) -> io::Result<Self> {
        let file = File::from(descriptor);
        Ok(Self::new(file.metadata()?.dev(), file.into(), Access::Path))
    }

    /// The same, for an object in this one's tree.
    pub(crate) fn adopt(&self, descriptor: OwnedFd) -> Self {
        Self::new(self.home, descriptor, Access::Path)
    }

    fn new(home: u64, fd: OwnedFd, access: Access) -> Self {
        Self {
            file: fd.into(),
            access,
            reader: OnceLock::new(),
            writer: OnceLock::new(),
            home,
        }
    }

    pub(crate) fn device(&self) -> u64 {
        self.home
    }

    /// A path to this very inode, for calls that refuse an `O_PATH` descriptor.
    pub(crate) fn proc_path(&self) -> String {
        format!("/proc/self/fd/{}", self.file.as_raw_fd())
    }

    /// Where the object is now, for messages.
    pub(crate) fn path(&self) -> Option<PathBuf> {
        std::fs::read_link(self.proc_path()).ok()
    }

    pub(crate) fn stat(&self) -> io::Result<Stat> {
        Stat::read(self.as_fd(), OsStr::new(""), self.home)
    }

    pub(crate) fn stat_child(&self, name: &Name) -> io::Result<Stat> {
        as_owner(&[self], || {
            Stat::read(self.as_fd(), name.as_os_str(), self.home)
        })
    }

    pub(crate) fn child(&self, name: &Name) -> io::Result<Self> {
        let fd = self.open_at(name.as_os_str(), OFlags::PATH | OFlags::NOFOLLOW, 0)?;
        Ok(Self::new(self.home, fd, Access::Path))
    }

    /// Opens what `stat_child` has just shown, if that is a regular file. Reading it leaves its access time as it is.
    pub(crate) fn open_seen(&self, name: &Name, seen: &Stat) -> Option<(Arc<Self>, Stat)> {
        let flags =
            OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::NOATIME;
        if seen.kind != Kind::File {
            return None;
        }
        let opened = self.open_at(name.as_os_str(), flags, 0).ok()?;
        let file = Self::new(self.home, opened, Access::Read);
        let stat = file.stat().ok()?;
        (stat.key == seen.key && stat.kind == seen.kind).then(|| (Arc::new(file), stat))
    }

    fn open_at(&self, name: &OsStr, flags: OFlags, mode: u32) -> io::Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        let mode = Mode::from_raw_mode(mode);
        as_owner(&[self], || Ok(fs::openat(self, name, flags, mode)?))
    }

    /// Fails if the name is taken.
    pub(crate) fn create(&self, name: &Name, node: NewNode<'_>) -> io::Result<Self> {
        let path = name.as_os_str();
        let mode = Mode::from_raw_mode(node.mode);
        if node.kind == Kind::File {
            let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR;
            let fd = self.open_at(path, flags, node.mode)?;
            return Ok(Self::new(self.home, fd, Access::Write));
        }
        as_owner(&[self], || {
            Ok(match node.kind {
                Kind::Directory => fs::mkdirat(self, path, mode),
                Kind::Symlink => fs::symlinkat(OsStr::from_bytes(node.target), self, path),
                other => fs::mknodat(self, path, other.file_type(), mode, node.device),
            }?)
        })?;
        self.child(name)
    }

    /// A file that has no name yet.
    pub(crate) fn create_unnamed(&self, mode: u32) -> io::Result<Self> {
        let fd = self.open_at(OsStr::new("."), OFlags::TMPFILE | OFlags::RDWR, mode)?;
        Ok(Self::new(self.home, fd, Access::Write))
    }

    pub(crate) fn link(&self, name: &Name, object: &Self) -> io::Result<()> {
        let from = object.proc_path();
        let flags = AtFlags::SYMLINK_FOLLOW;
        as_owner(&[self], || {
            Ok(fs::linkat(CWD, &from, self, name.as_os_str(), flags)?)
        })
    }

    pub(crate) fn unlink(&self, name: &Name, kind: Kind) -> io::Result<()> {
        let flags = match kind {
            Kind::Directory => AtFlags::REMOVEDIR,
            _ => AtFlags::empty(),
        };
        as_owner(&[self], || Ok(fs::unlinkat(self, name.as_os_str(), flags)?))
    }

    /// For a name that is not a directory's.
    pub(crate) fn unlink_if_there(&self, name: &Name) -> io::Result<()> {
        match self.unlink(name, Kind::File) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    /// Removes a name, with all that it holds.
    pub(crate) fn remove_tree(&self, name: &Name) -> io::Result<()> {
        let path = Path::new(&self.proc_path()).join(name.as_os_str());
        match self.stat_child(name)?.kind {
            Kind::Directory => std::fs::remove_dir_all(path),
            other => self.unlink(name, other),
        }
    }

    /// For a backup. Some file systems refuse `NOREPLACE`, as OpenZFS does before 2.2. Nothing else
    /// writes to a backup's tree, so there it is enough to look first.
    pub(crate) fn rename(
        &self,
        name: &Name,
        (new_parent, new_name): (&Self, &Name),
        flags: RenameFlags,
    ) -> io::Result<()> {
        let rename = |flags| self.rename_exactly(name, (new_parent, new_name), flags);
        match rename(flags) {
            Err(error)
                if flags == RenameFlags::NOREPLACE
                    && matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOSYS)) => {}
            other => return other,
        }
        match new_parent.stat_child(new_name) {
            Ok(_) => Err(Errno::EXIST.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => rename(RenameFlags::empty()),
            Err(error) => Err(error),
        }
    }

    /// Gives the file system's own answer, whatever flags it lacks.
    pub(crate) fn rename_exactly(
        &self,
        name: &Name,
        (new_parent, new_name): (&Self, &Name),
        flags: RenameFlags,
    ) -> io::Result<()> {
        let from = name.as_os_str();
        let to = new_name.as_os_str();
        let rename = || {
            if flags.is_empty() {
                Ok(fs::renameat(self, from, new_parent, to)?)
            } else {
                Ok(fs::renameat_with(self, from, new_parent, to, flags)?)
            }
        };
        // Moving a directory writes its `..` entry too.
        as_owner(&[self, new_parent], || match rename() {
            Err(error) if is_denied(&error) => as_owner(&[&self.child(name)?], rename),
            other => other,
        })
    }

    /// Visits a directory's entries from `offset`, which is 0 or some entry's `next`.
    pub(crate) fn list(
        &self,
        offset: u64,
        mut visit: impl FnMut(DirectoryEntry<'_>) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<()> {
        let directory = self.reopen(OFlags::RDONLY | OFlags::DIRECTORY)?;
        if offset != 0 {
            fs::seek(&directory, SeekFrom::Start(offset))?;
        }
        let mut buffer = [MaybeUninit::uninit(); 8 << 10];
        let mut entries = RawDir::new(&directory, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = match entry {
                // The directory has been removed.
                Err(Errno::NOENT) => break,
                other => other?,
            };
            let name = entry.file_name().to_bytes();
            let next = entry.next_entry_cookie();
            if visit(DirectoryEntry { name, next })?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// All of a directory's names.
    pub(crate) fn names(&self) -> io::Result<Vec<Name>> {
        let mut names = Vec::new();
        self.list(0, |entry| {
            names.extend(Name::new(entry.name));
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(names)
    }

    /// As `names`, for the directory whose id is `parent`.
    pub(crate) fn links(&self, parent: ObjectId) -> io::Result<Vec<Link>> {
        let names = self.names()?.into_iter();
        Ok(names.map(|name| Link { parent, name }).collect())
    }

    pub(crate) fn is_empty(&self) -> io::Result<bool> {
        let mut empty = true;
        self.list(0, |entry| {
            empty = Name::new(entry.name).is_none();
            if !empty {
                return Ok(ControlFlow::Break(()));
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(empty)
    }

    /// Fails unless it is a regular file or a directory.
    pub(crate) fn reader(&self) -> io::Result<&File> {
        match self.writer.get() {
            Some(writer) => Ok(writer),
            None => self.opened(&self.reader, Access::Read, OFlags::RDONLY),
        }
    }

    pub(super) fn already_open(&self) -> Option<&File> {
        match self.access {
            Access::Path => self.writer.get().or(self.reader.get()),
            Access::Read | Access::Write => Some(&self.file),
        }
    }

    /// Fails unless it is a regular file.
    pub(crate) fn writer(&self) -> io::Result<&File> {
        self.opened(&self.writer, Access::Write, OFlags::RDWR)
    }

    fn opened<'a>(
        &'a self,
        slot: &'a OnceLock<File>,
        needed: Access,
        flags: OFlags,
    ) -> io::Result<&'a File> {
        if self.access >= needed {
            return Ok(&self.file);
        }
        if let Some(file) = slot.get() {
            return Ok(file);
        }
        // Opening anything else could block, or drive a device.
        if !matches!(self.stat()?.kind, Kind::File | Kind::Directory) {
            return Err(Errno::INVAL.into());
        }
        let file = self.reopen(flags)?;
        Ok(slot.get_or_init(|| file))
    }

    pub(crate) fn reopen(&self, flags: OFlags) -> io::Result<File> {
        let path = self.proc_path();
        let flags = flags | OFlags::CLOEXEC;
        let open = || Ok(fs::open(&path, flags, Mode::empty())?.into());
        as_owner(&[self], open)
    }

    /// Reads `length` bytes, or up to the end of the file.
    pub(crate) fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = self.reader()?;
        let mut data = Vec::with_capacity(length);
        while data.len() < length {
            let at = offset + data.len() as u64;
            if rustix::io::pread(file, rustix::buffer::spare_capacity(&mut data), at)? == 0 {
                break;
            }
        }
        data.truncate(length);
        Ok(data)
    }

    /// The parts of `range` that are not holes, each no longer than a piece.
    pub(crate) fn extents(
        &self,
        range: Range<u64>,
    ) -> impl Iterator<Item = io::Result<Range<u64>>> {
        let mut offset = range.start;
        let mut extent_end = range.start;
        let end = range.end;
        let mut next = move || {
            while offset < end {
                if offset < extent_end {
                    let piece = offset..extent_end.min(offset + PIECE_BYTES);
                    offset = piece.end;
                    return Ok(Some(piece));
                }
                let seek = |to| match fs::seek(self.reader()?, to) {
                    Err(Errno::NXIO) => Ok(None),
                    other => io::Result::Ok(Some(other?.min(end))),
                };
                // Most files have no holes, and for those one call is enough.
                match seek(SeekFrom::Hole(offset))? {
                    Some(hole) if hole > offset => extent_end = hole,
                    _ => {
                        offset = seek(SeekFrom::Data(offset))?.unwrap_or(end);
                        extent_end = seek(SeekFrom::Hole(offset))?.unwrap_or(end);
                    }
                }
            }
            Ok(None)
        };
        std::iter::from_fn(move || next().transpose())
    }

    /// The data in `range`, with its offsets. What lies between pieces is a hole.
    pub(crate) fn pieces(
        &self,
        range: Range<u64>,
    ) -> impl Iterator<Item = io::Result<(u64, Vec<u8>)>> {
        let read = |extent: io::Result<Range<u64>>| {
            let Range { start, end } = extent?;
            Ok((start, self.read(start, (end - start) as usize)?))
        };
        self.extents(range)
            .map(read)
            .filter(|piece| !matches!(piece, Ok((_, data)) if data.is_empty()))
    }

    /// Has the disk begin to read its start, so that it works on a whole batch of files at once.
    pub(crate) fn expect_reading(&self) {
        const START_BYTES: Option<NonZeroU64> = NonZeroU64::new(128 << 10);
        if let Ok(file) = self.reader() {
            let _ = fs::fadvise(file, 0, START_BYTES, fs::Advice::WillNeed);
        }
    }

    /// Takes a range from a file on the same file system, which may then share its blocks.
    pub(crate) fn copy_from(&self, other: &Self, range: Range<u64>) -> io::Result<()> {
        for extent in other.extents(range) {
            let extent = extent?;
            let mut from = extent.start;
            while from < extent.end {
                let mut to = from;
                let length = (extent.end - from) as usize;
                let source = other.reader()?;
                let target = self.writer()?;
                if fs::copy_file_range(source, Some(&mut from), target, Some(&mut to), length)? == 0
                {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn begin_writeback(&self) -> io::Result<()> {
        self.writer().map(begin_writeback)
    }

    /// Makes every change on this file system durable.
    pub(crate) fn sync_file_system(&self) -> io::Result<()> {
        Ok(fs::syncfs(self.reader()?)?)
    }
}

/// Has the disk begin with what is written so far, so that a later sync has less to wait for.
#[expect(unsafe_code, reason = "no crate of ours wraps sync_file_range")]
pub(crate) fn begin_writeback(file: &File) {
    // SAFETY: it is given only numbers. Its errors come again at the sync.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

fn is_denied(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EACCES) && !super::is_root_user()
}

/// A daemon that is not root can be locked out of its own files by their modes, as when a
/// read-only file is still being written. It then lends itself the owner's rights for one call.
pub(super) fn as_owner<T>(objects: &[&Handle], call: impl Fn() -> io::Result<T>) -> io::Result<T> {
    static LENDING: ReentrantMutex<()> = ReentrantMutex::new(());
    match call() {
        Err(error) if is_denied(&error) => {
            let _alone = LENDING.lock();
            let modes = objects
                .iter()
                .map(|object| Ok((*object, object.stat()?.mode)));
            let mut modes = modes.collect::<io::Result<Vec<_>>>()?;
            modes.retain(|(object, mode)| {
                mode & 0o700 != 0o700 && object.set_mode(mode | 0o700).is_ok()
            });
            let result = call();
            for (object, mode) in modes {
                object.set_mode(mode)?;
            }
            result
        }
        other => other,
    }
}

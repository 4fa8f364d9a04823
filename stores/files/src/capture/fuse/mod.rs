//! Turns the kernel's requests into calls on the tree. Node ids are object ids.
//!
//! Opening and closing are not handled at all, which spares small files two round trips and makes
//! an open file cost the daemon no descriptor. The kernel itself does locks and permission checks.

use std::ffi::OsStr;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyLseek, ReplyOpen, ReplyStatfs,
    ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags,
};
use rustix::fs::{SeekFrom, XattrFlags};

use self::convert::{
    absent, attributes, caller, errno, id, link, new_time, send_empty, send_xattr,
};
use self::resent::{unless_done, unless_gone};
pub(super) use self::watch::Watch;
use super::content::NewAttributes;
use super::survival::{self, Handshake};
use super::tree::{Node, Tree};
use crate::change::{Kind, Owner};
use crate::disk::NewNode;

mod convert;
mod resent;
mod watch;

pub(super) const WANTED: InitFlags = InitFlags::FUSE_POSIX_ACL
    .union(InitFlags::FUSE_DONT_MASK)
    .union(InitFlags::FUSE_HANDLE_KILLPRIV_V2)
    .union(InitFlags::FUSE_NO_OPEN_SUPPORT)
    .union(InitFlags::FUSE_NO_OPENDIR_SUPPORT)
    .union(InitFlags::FUSE_DO_READDIRPLUS)
    .union(InitFlags::FUSE_READDIRPLUS_AUTO)
    .union(InitFlags::FUSE_PARALLEL_DIROPS)
    .union(InitFlags::FUSE_CACHE_SYMLINKS);
/// Ids are never reused while the mount lasts.
const GENERATION: Generation = Generation(0);
pub(super) const MAX_WRITE_BYTES: u32 = 1 << 20;
/// How long the kernel may trust an answer. Every change passes through it, so that can be long.
const PROTECTED_TTL: Duration = Duration::from_secs(60);
/// The same, while someone may be writing beneath the mount.
const UNPROTECTED_TTL: Duration = Duration::from_millis(100);

pub(super) struct Passthrough {
    pub(super) tree: Arc<Tree>,
    pub(super) watch: Arc<Watch>,
}

impl Passthrough {
    fn ttl(&self) -> &'static Duration {
        match self.tree.state.lock().is_protected() {
            true => &PROTECTED_TTL,
            false => &UNPROTECTED_TTL,
        }
    }

    fn send_entry(&self, reply: ReplyEntry, found: io::Result<Node>) {
        match found {
            Ok(node) => reply.entry(self.ttl(), &attributes(&node), GENERATION),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn send_created(&self, reply: ReplyCreate, made: io::Result<Node>) {
        let (handle, flags) = (FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
        match made {
            Ok(node) => reply.created(self.ttl(), &attributes(&node), GENERATION, handle, flags),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn send_attributes(&self, reply: ReplyAttr, found: io::Result<Node>) {
        match found {
            Ok(node) => reply.attr(self.ttl(), &attributes(&node)),
            Err(error) => reply.error(errno(error)),
        }
    }

    /// No thread waits for the backup, so other calls go on meanwhile.
    fn sync(&self, request: &Request, node: INodeNo, data_only: bool, reply: ReplyEmpty) {
        match self.tree.sync(id(node), data_only, request.pid()) {
            Ok(()) => {
                let tree = Arc::clone(&self.tree);
                self.tree
                    .deliver(id(node), move |delivered| match tree.awaits_restart() {
                        // The journal is closing. The next daemon is asked again.
                        true => std::mem::forget(reply),
                        false => send_empty(reply, delivered),
                    });
            }
            failed => send_empty(reply, failed),
        }
    }

    fn make(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        node: NewNode<'_>,
        by: (fuser::Owner, u32),
    ) -> io::Result<Node> {
        create_as(by.0, by.1)?;
        let link = link(parent, name)?;
        unless_done(request, self.tree.create(&link, node), || {
            self.tree.lookup(&link)
        })
    }
}

fn create_as(fuser::Owner { uid, gid }: fuser::Owner, umask: u32) -> io::Result<()> {
    super::caller::create_as(Owner { uid, gid }, umask)
}

impl Filesystem for Passthrough {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.tree.handshake.get_or_init(|| Handshake::of(config));
        config.add_capabilities(WANTED).map_err(|lacking| {
            io::Error::other(format!(
                "this kernel lacks {lacking:?}; Linux 5.12 or later has them"
            ))
        })?;
        // A refusal leaves a smaller size, which works too.
        let _ = config.set_max_write(MAX_WRITE_BYTES);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _serving = self.watch.serve(request.pid());
        match link(parent, name).and_then(|link| self.tree.lookup(&link)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                reply.entry(self.ttl(), &absent(), GENERATION)
            }
            found => self.send_entry(reply, found),
        }
    }

    fn forget(&self, _: &Request, node: INodeNo, count: u64) {
        self.tree.forget(id(node), count);
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let _serving = self.watch.serve(request.pid());
        let id = id(node);
        let stat = self.tree.open(id).and_then(|handle| handle.stat());
        self.send_attributes(reply, stat.map(|stat| Node { id, stat }));
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drop_set_id_bits: bool,
        reply: ReplyAttr,
    ) {
        let _serving = self.watch.serve(request.pid());
        let times = atime.or(mtime).map(|_| (new_time(atime), new_time(mtime)));
        // An empty request is `chown(-1, -1)`, or the kernel asking for what that does.
        let empty = mode.is_none() && size.is_none() && times.is_none();
        let owner = (empty || uid.or(gid).is_some()).then_some((uid, gid));
        let (id, new) = (
            id(node),
            NewAttributes {
                owner,
                mode,
                size,
                times,
            },
        );
        let stat = self.tree.edit(id, |edit| {
            if drop_set_id_bits && size.is_some() {
                edit.drop_set_id_bits(caller(request))?;
            }
            edit.set_attributes(&new)
        });
        self.send_attributes(reply, stat.map(|stat| Node { id, stat }));
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        let _serving = self.watch.serve(request.pid());
        match self.tree.open(id(node)).and_then(|handle| handle.target()) {
            Ok(target) => reply.data(&target),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        device: u32,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        let _serving = self.watch.serve(request.pid());
        let Some(kind) = Kind::of_mode(mode) else {
            return reply.error(Errno::EINVAL);
        };
        let node = NewNode {
            device: device.into(),
            ..NewNode::plain(kind, mode)
        };
        self.send_entry(
            reply,
            self.make(request, parent, name, node, (owner, umask)),
        );
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        let _serving = self.watch.serve(request.pid());
        let node = NewNode::plain(Kind::Directory, mode);
        self.send_entry(
            reply,
            self.make(request, parent, name, node, (owner, umask)),
        );
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        let _serving = self.watch.serve(request.pid());
        let node = NewNode {
            target: target.as_os_str().as_bytes(),
            ..NewNode::plain(Kind::Symlink, 0)
        };
        self.send_entry(reply, self.make(request, parent, name, node, (owner, 0)));
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _flags: i32,
        _: bool,
        owner: fuser::Owner,
        reply: ReplyCreate,
    ) {
        let _serving = self.watch.serve(request.pid());
        let node = NewNode::plain(Kind::File, mode);
        self.send_created(
            reply,
            self.make(request, parent, name, node, (owner, umask)),
        );
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        _flags: i32,
        _: bool,
        owner: fuser::Owner,
        reply: ReplyCreate,
    ) {
        let _serving = self.watch.serve(request.pid());
        let made =
            create_as(owner, umask).and_then(|()| self.tree.create_unnamed(id(parent), mode));
        self.send_created(reply, made);
    }

    fn link(
        &self,
        request: &Request,
        node: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let _serving = self.watch.serve(request.pid());
        self.send_entry(
            reply,
            link(parent, name).and_then(|link| {
                unless_done(request, self.tree.link(id(node), &link), || {
                    self.tree.lookup(&link)
                })
            }),
        );
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _serving = self.watch.serve(request.pid());
        send_empty(
            reply,
            link(parent, name)
                .and_then(|link| unless_gone(request, self.tree.unlink(&link, Kind::File))),
        );
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _serving = self.watch.serve(request.pid());
        send_empty(
            reply,
            link(parent, name)
                .and_then(|link| unless_gone(request, self.tree.unlink(&link, Kind::Directory))),
        );
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<fuser::Owner>,
        reply: ReplyEmpty,
    ) {
        let _serving = self.watch.serve(request.pid());
        let flags = rustix::fs::RenameFlags::from_bits_retain(flags.bits());
        let renamed = link(parent, name).and_then(|from| {
            self.tree.rename(
                &from,
                &link(new_parent, new_name)?,
                flags,
                survival::Request::of(request),
            )
        });
        send_empty(reply, unless_gone(request, renamed));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn read(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.watch.need_all_threads();
        match self
            .tree
            .open(id(node))
            .and_then(|handle| handle.read(offset, size as usize))
        {
            Ok(data) => reply.data(&data),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn write(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let _serving = self.watch.serve(request.pid());
        if self.watch.is_in_run() {
            self.tree.expect_more_writes();
        }
        let written = self.tree.edit(id(node), |edit| {
            if flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
                edit.drop_set_id_bits(caller(request))?;
            }
            match edit.write(offset, data)? {
                // The kernel takes a short write of mapped pages for a whole one.
                (done, Err(error)) if done == 0 || flags.contains(WriteFlags::FUSE_WRITE_CACHE) => {
                    Err(error)
                }
                (done, _) => Ok(done),
            }
        });
        match written {
            Ok(bytes) => reply.written(bytes as u32),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn fallocate(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        flags: i32,
        reply: ReplyEmpty,
    ) {
        let _serving = self.watch.serve(request.pid());
        send_empty(
            reply,
            self.tree
                .edit(id(node), |edit| edit.allocate(flags as u32, offset, length)),
        );
    }

    fn lseek(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let _serving = self.watch.serve(request.pid());
        let to = match whence {
            libc::SEEK_DATA => SeekFrom::Data(offset as u64),
            libc::SEEK_HOLE => SeekFrom::Hole(offset as u64),
            _ => return reply.error(Errno::EINVAL),
        };
        match self.tree.seek(id(node), to) {
            Ok(found) => reply.offset(found as i64),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn fsync(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.watch.serve(request.pid());
        self.sync(request, node, data_only, reply);
    }

    fn fsyncdir(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.watch.serve(request.pid());
        self.sync(request, node, false, reply);
    }

    fn readdir(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let _serving = self.watch.serve(request.pid());
        let listed = self.tree.list(id(node), offset, |name, next, found| {
            let found = attributes(found);
            match reply.add(found.ino, next, found.kind, OsStr::from_bytes(name)) {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readdirplus(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let _serving = self.watch.serve(request.pid());
        let (ttl, mut added) = (self.ttl(), false);
        let listed = self.tree.list(id(node), offset, |name, next, found| {
            let attributes = attributes(found);
            if reply.add(
                attributes.ino,
                next,
                OsStr::from_bytes(name),
                ttl,
                &attributes,
                GENERATION,
            ) {
                return ControlFlow::Break(());
            }
            if !matches!(name, b"." | b"..") {
                self.tree.remember(found.id);
            }
            added = true;
            ControlFlow::Continue(())
        });
        match listed {
            Err(error) if !added => reply.error(errno(error)),
            // What was counted must be sent. An error comes again with the next request.
            _ => reply.ok(),
        }
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        let _serving = self.watch.serve(request.pid());
        match rustix::fs::fstatvfs(&**self.tree.handles.root()) {
            Ok(disk) => reply.statfs(
                disk.f_blocks,
                disk.f_bfree,
                disk.f_bavail,
                disk.f_files,
                disk.f_ffree,
                disk.f_bsize as u32,
                disk.f_namemax as u32,
                disk.f_frsize as u32,
            ),
            Err(error) => reply.error(errno(error.into())),
        }
    }

    fn getxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        size: u32,
        reply: ReplyXattr,
    ) {
        let _serving = self.watch.serve(request.pid());
        send_xattr(
            reply,
            size,
            self.tree
                .open(id(node))
                .and_then(|handle| handle.xattr(name.as_bytes())),
        );
    }

    fn listxattr(&self, request: &Request, node: INodeNo, size: u32, reply: ReplyXattr) {
        let _serving = self.watch.serve(request.pid());
        let list = self.tree.open(id(node)).and_then(|handle| {
            let mut names = handle.xattr_names()?;
            names.retain(|name| caller(request).is_root() || !name.starts_with(b"trusted."));
            Ok(names
                .into_iter()
                .flat_map(|name| name.into_iter().chain([0]))
                .collect())
        });
        send_xattr(reply, size, list);
    }

    fn setxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let _serving = self.watch.serve(request.pid());
        let (flags, caller) = (XattrFlags::from_bits_retain(flags as u32), caller(request));
        let set = self.tree.edit(id(node), |edit| {
            edit.set_xattr(name.as_bytes(), value, flags, caller)
        });
        let find = || match self.tree.open(id(node))?.xattr(name.as_bytes())? == value {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::EEXIST)),
        };
        send_empty(reply, unless_done(request, set, find));
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _serving = self.watch.serve(request.pid());
        send_empty(
            reply,
            unless_gone(
                request,
                self.tree
                    .edit(id(node), |edit| edit.remove_xattr(name.as_bytes())),
            ),
        );
    }
}

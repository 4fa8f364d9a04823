//! Turns the kernel's requests into calls on the tree. Node ids are object ids.
//!
//! Opening and closing a file are not handled at all, which spares small files two round trips and
//! makes an open file cost the daemon no descriptor. The kernel itself does locks and permission
//! checks.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, INodeNo, IoctlFlags, KernelConfig, LockOwner,
    OpenFlags, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus,
    ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
    Request, TimeOrNow, WriteFlags,
};
use rustix::fs::XattrFlags;

pub use self::allocator::LockingAllocator;
use self::content::{Write, require_xattr};
use self::convert::{caller, errno, id, link, new_attributes, send_empty, send_xattr};
use self::listings::ListRequest;
pub(super) use self::passthrough::Passthrough;
use self::passthrough::create_as;
use self::replies::{send_absent, send_attributes, send_created, send_entry, send_space};
use self::resent::{unless_done, unless_gone};
use super::content::SyncDepth;
use super::flags::FlagsCall;
use super::handoff::Handshake;
use super::protocol;
use super::tree::Node;
use crate::capture::handoff::RequestId;
use crate::change::Kind;
use crate::disk::NewNode;

mod allocator;
mod busy_poll;
mod content;
mod convert;
mod listings;
mod passthrough;
mod replies;
mod resent;
mod slow;

impl Filesystem for Passthrough {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.tree.handshake.get_or_init(|| Handshake::of(config));
        protocol::negotiate(config)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _serving = self.busy_poll.serve(request.pid());
        match self.find(parent, name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => send_absent(&self.tree, reply),
            found => send_entry(&self.tree, reply, found),
        }
    }

    fn forget(&self, _: &Request, node: INodeNo, count: u64) {
        self.tree.forget(id(node), count);
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let _serving = self.busy_poll.serve(request.pid());
        let id = id(node);
        let stat = self.tree.open(id).and_then(|handle| handle.stat());
        send_attributes(&self.tree, reply, stat.map(|stat| Node { id, stat }));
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
        let _serving = self.busy_poll.serve(request.pid());
        let new = new_attributes(mode, uid, gid, size, atime, mtime);
        let id = id(node);
        let caller = caller(request);
        self.run_slow(move |tree| {
            let stat = tree.edit(id, caller, |edit| {
                if drop_set_id_bits && size.is_some() {
                    edit.drop_set_id_bits()?;
                }
                edit.set_attributes(&new)
            });
            send_attributes(tree, reply, stat.map(|stat| Node { id, stat }));
        });
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        let _serving = self.busy_poll.serve(request.pid());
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
        let _serving = self.busy_poll.serve(request.pid());
        let Some(kind) = Kind::of_mode(mode) else {
            return reply.error(Errno::EINVAL);
        };
        let node = NewNode {
            device: device.into(),
            ..NewNode::plain(kind, mode)
        };
        let made = self.make(request, parent, name, node, (owner, umask));
        send_entry(&self.tree, reply, made);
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
        let _serving = self.busy_poll.serve(request.pid());
        let node = NewNode::plain(Kind::Directory, mode);
        let made = self.make(request, parent, name, node, (owner, umask));
        send_entry(&self.tree, reply, made);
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
        let _serving = self.busy_poll.serve(request.pid());
        let node = NewNode {
            target: target.as_os_str().as_bytes(),
            ..NewNode::plain(Kind::Symlink, 0)
        };
        let made = self.make(request, parent, name, node, (owner, 0));
        send_entry(&self.tree, reply, made);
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
        let _serving = self.busy_poll.serve(request.pid());
        let node = NewNode::plain(Kind::File, mode);
        let made = self.make(request, parent, name, node, (owner, umask));
        send_created(&self.tree, reply, made);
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
        let _serving = self.busy_poll.serve(request.pid());
        let made =
            create_as(owner, umask).and_then(|()| self.tree.create_unnamed(id(parent), mode));
        send_created(&self.tree, reply, made);
    }

    fn link(
        &self,
        request: &Request,
        node: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let _serving = self.busy_poll.serve(request.pid());
        let linked = caller(request).assume().and_then(|()| {
            let link = link(parent, name)?;
            let made = self.tree.link(id(node), &link);
            unless_done(RequestId::of(request), made, || self.tree.lookup(&link))
        });
        send_entry(&self.tree, reply, linked);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _serving = self.busy_poll.serve(request.pid());
        send_empty(reply, self.remove(request, parent, name, Kind::File));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _serving = self.busy_poll.serve(request.pid());
        send_empty(reply, self.remove(request, parent, name, Kind::Directory));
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
        let _serving = self.busy_poll.serve(request.pid());
        let flags = rustix::fs::RenameFlags::from_bits_retain(flags.bits());
        let call = RequestId::of(request);
        let renamed = caller(request).assume().and_then(|()| {
            let to = link(new_parent, new_name)?;
            self.tree.rename(&link(parent, name)?, &to, flags, call)
        });
        send_empty(reply, unless_gone(call, renamed));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn opendir(&self, request: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let _serving = self.busy_poll.serve(request.pid());
        self.listings.open(reply);
    }

    fn releasedir(&self, _: &Request, _: INodeNo, fh: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.listings.close(fh);
        reply.ok();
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
        self.busy_poll.need_all_threads();
        self.run_slow(move |tree| content::read(tree, id(node), offset, size, reply));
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
        let _serving = self.busy_poll.serve(request.pid());
        if self.busy_poll.is_in_run() {
            self.tree.expect_more_writes();
        }
        let write = Write {
            id: id(node),
            caller: caller(request),
            offset,
            flags,
        };
        self.run_write(write, data, reply);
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
        let _serving = self.busy_poll.serve(request.pid());
        let caller = caller(request);
        self.run_slow(move |tree| {
            let allocated = tree.edit(id(node), caller, |edit| {
                edit.allocate(flags as u32, offset, length)
            });
            send_empty(reply, allocated);
        });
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
        let _serving = self.busy_poll.serve(request.pid());
        self.run_slow(move |tree| content::seek(tree, id(node), offset, whence, reply));
    }

    fn fsync(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.busy_poll.serve(request.pid());
        let depth = if data_only {
            SyncDepth::Data
        } else {
            SyncDepth::All
        };
        let pid = request.pid();
        self.run_slow(move |tree| content::sync(tree, id(node), depth, pid, reply));
    }

    fn fsyncdir(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.busy_poll.serve(request.pid());
        let pid = request.pid();
        self.run_slow(move |tree| content::sync(tree, id(node), SyncDepth::All, pid, reply));
    }

    fn syncfs(&self, request: &Request, _: INodeNo, reply: ReplyEmpty) {
        let _serving = self.busy_poll.serve(request.pid());
        self.run_slow(move |tree| content::sync_file_system(tree, reply));
    }

    fn readdir(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        let _serving = self.busy_poll.serve(request.pid());
        self.listings
            .send_names(ListRequest::new(id(node), handle, offset), reply);
    }

    fn readdirplus(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let _serving = self.busy_poll.serve(request.pid());
        self.listings
            .send_entries(ListRequest::new(id(node), handle, offset), reply);
    }

    fn statfs(&self, request: &Request, node: INodeNo, reply: ReplyStatfs) {
        let _serving = self.busy_poll.serve(request.pid());
        send_space(&self.tree, reply, id(node));
    }

    fn getxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        size: u32,
        reply: ReplyXattr,
    ) {
        let _serving = self.busy_poll.serve(request.pid());
        let handle = self.tree.open(id(node));
        let value = handle.and_then(|handle| handle.xattr(name.as_bytes()));
        send_xattr(reply, size, value);
    }

    fn listxattr(&self, request: &Request, node: INodeNo, size: u32, reply: ReplyXattr) {
        let _serving = self.busy_poll.serve(request.pid());
        let list = content::list_xattrs(&self.tree, id(node), caller(request));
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
        let _serving = self.busy_poll.serve(request.pid());
        let caller = caller(request);
        let call = RequestId::of(request);
        let value = value.to_vec();
        let flags = XattrFlags::from_bits_retain(flags as u32);
        self.change_xattr(node, name, reply, move |tree, name| {
            let set = tree.edit(id(node), caller, |edit| edit.set_xattr(name, &value, flags));
            unless_done(call, set, || require_xattr(tree, id(node), name, &value))
        });
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _serving = self.busy_poll.serve(request.pid());
        let caller = caller(request);
        let call = RequestId::of(request);
        self.change_xattr(node, name, reply, move |tree, name| {
            let removed = tree.edit(id(node), caller, |edit| edit.remove_xattr(name));
            unless_gone(call, removed)
        });
    }

    fn ioctl(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        command: u32,
        input: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        let _serving = self.busy_poll.serve(request.pid());
        let Some(call) = FlagsCall::new(command, input) else {
            return reply.error(Errno::ENOTTY);
        };
        let caller = caller(request);
        self.run_slow(move |tree| content::flags(tree, id(node), caller, call, reply));
    }
}

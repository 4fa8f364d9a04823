//! Answers the calls that work on one object's bytes or attributes. Any of them can be slow, so
//! none borrows from the request, and each can run on any thread.

use std::io;
use std::sync::Arc;

use fuser::{ReplyData, ReplyEmpty, ReplyIoctl, ReplyLseek, ReplyWrite, WriteFlags};
use rustix::fs::SeekFrom;
use twinlog_journal::ObjectId;

use super::convert::{errno, send_empty};
use crate::capture::caller::Caller;
use crate::capture::content::SyncDepth;
use crate::capture::flags::FlagsCall;
use crate::capture::handoff::Handshake;
use crate::capture::tree::CapturedTree;
use crate::catalog::membership::Groups;

pub(super) fn read(tree: &CapturedTree, id: ObjectId, offset: u64, size: u32, reply: ReplyData) {
    if tree.kernel.lock().revoked.contains(&id) {
        return reply.error(fuser::Errno::ENOTCONN);
    }
    match tree.open(id).and_then(|it| it.read(offset, size as usize)) {
        Ok(data) => reply.data(&data),
        Err(error) => reply.error(errno(error)),
    }
}

/// A write, apart from its data.
pub(super) struct Write {
    pub(super) id: ObjectId,
    pub(super) caller: Caller,
    pub(super) offset: u64,
    pub(super) flags: WriteFlags,
}

impl Write {
    pub(super) fn run(&self, tree: &CapturedTree, data: &[u8], reply: ReplyWrite) {
        match self.write(tree, data) {
            Ok(bytes) => reply.written(bytes as u32),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn write(&self, tree: &CapturedTree, data: &[u8]) -> io::Result<usize> {
        let is_mapped = self.flags.contains(WriteFlags::FUSE_WRITE_CACHE);
        // The kernel does not say who stored to mapped pages, so the owner's limits apply.
        let caller = if is_mapped {
            Caller::owning(&tree.open(self.id)?.stat()?)
        } else {
            self.caller
        };
        tree.edit(self.id, caller, |edit| {
            if self.flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
                edit.drop_set_id_bits()?;
            }
            match edit.write(self.offset, data)? {
                // The kernel takes a short write of mapped pages for a whole one.
                (done, Err(error)) if done == 0 || is_mapped => Err(error),
                (done, _) => Ok(done),
            }
        })
    }
}

pub(super) fn seek(tree: &CapturedTree, id: ObjectId, offset: i64, whence: i32, reply: ReplyLseek) {
    let found = match whence {
        libc::SEEK_DATA => tree.seek(id, SeekFrom::Data(offset as u64)),
        libc::SEEK_HOLE => tree.seek(id, SeekFrom::Hole(offset as u64)),
        _ => Err(io::Error::from_raw_os_error(libc::EINVAL)),
    };
    match found {
        Ok(found) => reply.offset(found as i64),
        Err(error) => reply.error(errno(error)),
    }
}

pub(super) fn sync(
    tree: &Arc<CapturedTree>,
    id: ObjectId,
    depth: SyncDepth,
    pid: u32,
    reply: ReplyEmpty,
) {
    let synced = tree.sync(id, depth, pid);
    let groups = tree.known_to(id);
    send_once_delivered(tree, groups, synced, reply);
}

pub(super) fn sync_file_system(tree: &Arc<CapturedTree>, reply: ReplyEmpty) {
    let synced = tree.handles.root().sync_file_system();
    let groups = Groups::all(&tree.journals.rules);
    send_once_delivered(tree, groups, synced, reply);
}

/// No thread waits for the backup, so other calls go on meanwhile.
fn send_once_delivered(
    tree: &Arc<CapturedTree>,
    groups: Groups,
    synced: io::Result<()>,
    reply: ReplyEmpty,
) {
    if synced.is_err() {
        return send_empty(reply, synced);
    }
    let kept = Arc::clone(tree);
    let release = move |is_delivered| {
        if kept.awaits_restart() {
            // The journal is closing. The next daemon is asked again.
            std::mem::forget(reply);
        } else if is_delivered {
            reply.ok();
        } else {
            reply.error(fuser::Errno::EIO);
        }
    };
    tree.deliver(groups, Box::new(release));
}

/// For a `setxattr` that is sent again, and finds that the attribute exists.
pub(super) fn require_xattr(
    tree: &CapturedTree,
    id: ObjectId,
    name: &[u8],
    value: &[u8],
) -> io::Result<()> {
    if tree.open(id)?.xattr(name)? == value {
        return Ok(());
    }
    Err(io::Error::from_raw_os_error(libc::EEXIST))
}

/// The names, each ending in a zero byte.
pub(super) fn list_xattrs(
    tree: &CapturedTree,
    id: ObjectId,
    caller: Caller,
) -> io::Result<Vec<u8>> {
    let mut names = tree.open(id)?.xattr_names()?;
    names.retain(|name| caller.is_root() || !name.starts_with(b"trusted."));
    let ended = |name: Vec<u8>| name.into_iter().chain([0]);
    Ok(names.into_iter().flat_map(ended).collect())
}

pub(super) fn flags(
    tree: &CapturedTree,
    id: ObjectId,
    caller: Caller,
    call: FlagsCall,
    reply: ReplyIoctl,
) {
    let is_checked = tree.handshake.get().is_some_and(Handshake::checks_flags);
    let answer = if !call.is_change() {
        tree.open(id).and_then(|handle| call.run(&handle))
    } else if is_checked || caller.is_root() {
        let set = tree.edit(id, caller, |edit| edit.set_flags(call));
        set.map(|()| Vec::new())
    } else {
        Err(io::Error::from_raw_os_error(libc::EPERM))
    };
    match answer {
        Ok(answer) => reply.ioctl(0, &answer),
        Err(error) => reply.error(errno(error)),
    }
}

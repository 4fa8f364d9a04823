//! Tells the kernel of objects, and how long it may trust that.

use std::io;
use std::time::Duration;

use fuser::{FileHandle, FopenFlags, Generation, ReplyAttr, ReplyCreate, ReplyEntry, ReplyStatfs};
use twinlog_journal::ObjectId;
use twinlog_replicator::state_file::encode;

use super::convert::{absent, attributes, errno};
use crate::capture::handoff::Handshake;
use crate::capture::tree::{CapturedTree, Node};
use crate::change::ROOT;

/// How long the kernel may trust an answer. Every change passes through it, so that can be long.
const PROTECTED_TTL: Duration = Duration::from_secs(60);
/// The same, while someone may be writing beneath the mount.
const UNPROTECTED_TTL: Duration = Duration::from_millis(100);

pub(super) fn ttl(tree: &CapturedTree) -> &'static Duration {
    if tree.state.lock().is_protected() {
        &PROTECTED_TTL
    } else {
        &UNPROTECTED_TTL
    }
}

/// A file handle, as NFS clients keep, is an id and this number. After a crash an id can be given
/// to another object, so the number is a digest of the inode on the disk.
///
/// The way it is worked out must never change: the kernel breaks an open file whose generation
/// does. For the same reason it stays 0 on a mount that was made by a release without handles.
pub(super) fn generation(tree: &CapturedTree, node: &Node) -> Generation {
    let handshake = tree.handshake.get();
    if node.id == ROOT || !handshake.is_some_and(Handshake::has_file_handles) {
        return Generation(0);
    }
    // The kernel keeps 32 bits.
    let [a, b, c, d, ..] = *blake3::hash(&encode(&node.stat.key)).as_bytes();
    Generation(u32::from_le_bytes([a, b, c, d]).into())
}

pub(super) fn send_entry(tree: &CapturedTree, reply: ReplyEntry, found: io::Result<Node>) {
    match found {
        Ok(node) => reply.entry(ttl(tree), &attributes(&node), generation(tree, &node)),
        Err(error) => reply.error(errno(error)),
    }
}

pub(super) fn send_absent(tree: &CapturedTree, reply: ReplyEntry) {
    reply.entry(ttl(tree), &absent(), Generation(0));
}

pub(super) fn send_created(tree: &CapturedTree, reply: ReplyCreate, made: io::Result<Node>) {
    match made {
        Ok(node) => reply.created(
            ttl(tree),
            &attributes(&node),
            generation(tree, &node),
            FileHandle(0),
            FopenFlags::FOPEN_KEEP_CACHE,
        ),
        Err(error) => reply.error(errno(error)),
    }
}

pub(super) fn send_attributes(tree: &CapturedTree, reply: ReplyAttr, found: io::Result<Node>) {
    match found {
        Ok(node) => reply.attr(ttl(tree), &attributes(&node)),
        Err(error) => reply.error(errno(error)),
    }
}

/// The disk is asked about the object itself, since a project quota gives a subtree its own size.
pub(super) fn send_space(tree: &CapturedTree, reply: ReplyStatfs, id: ObjectId) {
    match tree.open(id).and_then(|it| Ok(rustix::fs::fstatvfs(&*it)?)) {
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
        Err(error) => reply.error(errno(error)),
    }
}

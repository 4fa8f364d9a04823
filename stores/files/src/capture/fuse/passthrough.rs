//! What serves the mount, and the steps that several kinds of request share.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, OnceLock};

use fuser::{INodeNo, Notifier, ReplyEmpty, ReplyWrite, Request};

use super::busy_poll::BusyPoll;
use super::content::Write;
use super::convert::{caller, id, link, send_empty};
use super::listings::Listings;
use super::resent::{unless_done, unless_gone};
use super::slow::SlowCalls;
use crate::capture::content::acl_behind;
use crate::capture::handoff::RequestId;
use crate::capture::tree::{CapturedTree, Node};
use crate::change::{Kind, Owner};
use crate::disk::NewNode;

pub(in crate::capture) struct Passthrough {
    pub(super) tree: Arc<CapturedTree>,
    pub(in crate::capture) busy_poll: Arc<BusyPoll>,
    /// Set once the session exists, and before it is served.
    pub(in crate::capture) notifier: Arc<OnceLock<Notifier>>,
    pub(super) listings: Listings,
    slow: SlowCalls,
}

impl Passthrough {
    /// `threads` is how many read the kernel's requests.
    pub(in crate::capture) fn new(tree: &Arc<CapturedTree>, threads: usize) -> Self {
        Self {
            tree: Arc::clone(tree),
            busy_poll: Arc::new(BusyPoll::new(threads)),
            notifier: Arc::default(),
            listings: Listings::new(Arc::clone(tree)),
            slow: SlowCalls::new(threads),
        }
    }

    /// Runs a call that may wait long for the disk, or for an object's lock.
    pub(super) fn run_slow(&self, call: impl FnOnce(&Arc<CapturedTree>) + Send + 'static) {
        if let Some(_slot) = self.slow.take_slot() {
            return call(&self.tree);
        }
        let tree = Arc::clone(&self.tree);
        self.slow.hand_over(move || call(&tree));
    }

    /// As `run_slow`, but the data is copied only if it goes to another thread.
    pub(super) fn run_write(&self, write: Write, data: &[u8], reply: ReplyWrite) {
        if let Some(_slot) = self.slow.take_slot() {
            return write.run(&self.tree, data, reply);
        }
        let tree = Arc::clone(&self.tree);
        let data = data.to_vec();
        self.slow.hand_over(move || write.run(&tree, &data, reply));
    }

    /// The kernel checks permissions by the ACLs that it has cached. It does not know that one of
    /// XFS's own attributes changes them, so it is told before the caller goes on.
    pub(super) fn change_xattr(
        &self,
        node: INodeNo,
        name: &OsStr,
        reply: ReplyEmpty,
        change: impl FnOnce(&CapturedTree, &[u8]) -> io::Result<()> + Send + 'static,
    ) {
        let name = name.as_bytes().to_vec();
        let notifier = acl_behind(&name).and_then(|_| self.notifier.get().cloned());
        self.run_slow(move |tree| {
            let changed = change(tree, &name);
            if let Some(notifier) = notifier {
                // A negative offset has it drop just the attributes, which waits for nothing.
                let _ = notifier.inval_inode(node, -1, 0);
            }
            send_empty(reply, changed);
        });
    }

    /// The kernel looks up `.` and `..` only to open a file handle whose inode it has dropped.
    pub(super) fn find(&self, parent: INodeNo, name: &OsStr) -> io::Result<Node> {
        match name.as_bytes() {
            b"." => self.tree.lookup_id(id(parent)),
            b".." => self.tree.lookup_id(self.tree.parent_of(id(parent))?),
            _ => self.tree.lookup(&link(parent, name)?),
        }
    }

    pub(super) fn make(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        node: NewNode<'_>,
        (owner, umask): (fuser::Owner, u32),
    ) -> io::Result<Node> {
        create_as(owner, umask)?;
        let link = link(parent, name)?;
        let made = self.tree.create(&link, node);
        unless_done(RequestId::of(request), made, || self.tree.lookup(&link))
    }

    pub(super) fn remove(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: Kind,
    ) -> io::Result<()> {
        caller(request).assume()?;
        let removed = self.tree.unlink(&link(parent, name)?, kind);
        unless_gone(RequestId::of(request), removed)
    }
}

pub(super) fn create_as(fuser::Owner { uid, gid }: fuser::Owner, umask: u32) -> io::Result<()> {
    crate::capture::caller::create_as(Owner { uid, gid }, umask)
}

//! Keeps deleted files in being while no daemon runs, as unread messages in a pair of sockets.
//!
//! Only the first message can be taken out. So one that is still needed is sent again before it is
//! received, and a kill at any moment loses none.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair, sockopt};
use twinlog_journal::ObjectId;

use crate::disk::{Handle, fd_message};

/// Space for more messages than the daemon may have descriptors. Only what is used takes memory.
const BUFFER_BYTES: usize = 1 << 29;
/// With up to this many others held, a file's space is freed as soon as it is closed.
const FEW: usize = 32;

type Held = Vec<(ObjectId, Arc<Handle>)>;

#[derive(Default)]
struct Contents {
    /// One for each message.
    order: VecDeque<ObjectId>,
    needed: HashMap<ObjectId, Arc<Handle>>,
    /// Still in the socket, and no longer needed.
    spare: Vec<Arc<Handle>>,
}

pub(in crate::capture) struct UnlinkedFiles {
    sender: OwnedFd,
    receiver: OwnedFd,
    contents: Mutex<Contents>,
}

impl UnlinkedFiles {
    pub(super) fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC;
        let (sender, receiver) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        sockopt::set_socket_send_buffer_size_force(&sender, BUFFER_BYTES)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&sender, BUFFER_BYTES))?;
        Ok(Self::from_ends([sender, receiver]))
    }

    fn from_ends([sender, receiver]: [OwnedFd; 2]) -> Self {
        Self {
            sender,
            receiver,
            contents: Mutex::default(),
        }
    }

    /// Another daemon's. Returns what stays in it.
    pub(super) fn open(
        ends: [OwnedFd; 2],
        root: &Handle,
        is_wanted: impl Fn(ObjectId, &Handle) -> bool,
    ) -> io::Result<(Self, Held)> {
        let unlinked = Self::from_ends(ends);
        let mut held = Held::new();
        for _ in 0..fd_message::count(unlinked.receiver.as_fd())? {
            let (id, descriptor) = fd_message::peek(unlinked.receiver.as_fd())?;
            let handle = Arc::new(root.adopt(descriptor));
            if is_wanted(id, &handle) {
                unlinked.put(id, &handle)?;
                held.push((id, handle));
            }
            fd_message::discard(unlinked.receiver.as_fd())?;
        }
        Ok((unlinked, held))
    }

    pub(super) fn ends(&self) -> [BorrowedFd<'_>; 2] {
        [self.sender.as_fd(), self.receiver.as_fd()]
    }

    pub(super) fn put(&self, id: ObjectId, handle: &Arc<Handle>) -> io::Result<()> {
        let mut contents = self.contents.lock();
        if !contents.needed.contains_key(&id) {
            fd_message::send(self.sender.as_fd(), id, handle)?;
            contents.order.push_back(id);
            contents.needed.insert(id, Arc::clone(handle));
        }
        Ok(())
    }

    pub(in crate::capture) fn let_go(&self, id: ObjectId) {
        let mut contents = self.contents.lock();
        let Some(handle) = contents.needed.remove(&id) else {
            return;
        };
        contents.spare.push(handle);
        let is_worth_it = contents.needed.len() <= FEW.max(contents.spare.len());
        drop(contents);
        if is_worth_it {
            self.sweep();
        }
    }

    /// Takes out all that is no longer needed. After a failure, the next sweep goes on.
    pub(in crate::capture) fn sweep(&self) {
        let mut contents = self.contents.lock();
        for _ in 0..contents.order.len() {
            if contents.order.len() <= contents.needed.len() {
                break;
            }
            let id = contents.order[0];
            if let Some(handle) = contents.needed.get(&id) {
                if fd_message::send(self.sender.as_fd(), id, handle).is_err() {
                    break;
                }
                contents.order.push_back(id);
            }
            if fd_message::discard(self.receiver.as_fd()).is_err() {
                break;
            }
            contents.order.pop_front();
        }
        // Closing them frees the files, which can take long.
        let spare = std::mem::take(&mut contents.spare);
        drop(contents);
        drop(spare);
    }
}

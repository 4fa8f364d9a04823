//! An open object and its id, as a message on a socket. It stays open for as long as that is unread.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use twinlog_journal::ObjectId;

use super::Handle;

const MESSAGE_BYTES: usize = size_of::<u64>();

pub(crate) fn count(socket: BorrowedFd<'_>) -> io::Result<u64> {
    Ok(rustix::io::ioctl_fionread(socket)? / MESSAGE_BYTES as u64)
}

pub(crate) fn send(socket: BorrowedFd<'_>, id: ObjectId, handle: &Handle) -> io::Result<()> {
    let descriptors = [handle.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    let id = id.0.to_le_bytes();
    let message = [IoSlice::new(&id)];
    rustix::net::sendmsg(socket, &message, &mut attached, SendFlags::DONTWAIT)?;
    Ok(())
}

pub(crate) fn peek(socket: BorrowedFd<'_>) -> io::Result<(ObjectId, OwnedFd)> {
    let mut id = [0; MESSAGE_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let mut message = [IoSliceMut::new(&mut id)];
    rustix::net::recvmsg(socket, &mut message, &mut attached, flags)?;
    let descriptor = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let descriptor = descriptor.ok_or(io::ErrorKind::InvalidData)?;
    Ok((ObjectId(u64::from_le_bytes(id)), descriptor))
}

/// The kernel closes a descriptor that the receiver has no room for.
pub(crate) fn discard(socket: BorrowedFd<'_>) -> io::Result<()> {
    rustix::net::recv(socket, &mut [0; MESSAGE_BYTES], RecvFlags::DONTWAIT)?;
    Ok(())
}

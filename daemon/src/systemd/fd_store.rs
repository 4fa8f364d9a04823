//! systemd's store of descriptors, which keeps them open between two daemons.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use sd_notify::NotifyState;
use twinlog_problems::Failure;

pub fn put(name: &str, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let news = [
        NotifyState::FdStore,
        NotifyState::FdName(name),
        NotifyState::Custom("FDPOLL=0"),
    ];
    sd_notify::notify_with_fds(&news, &[descriptor])
}

pub fn remove(name: &str) {
    super::tell(&[NotifyState::FdStoreRemove, NotifyState::FdName(name)]);
}

/// What the last daemon has left. To be called once.
#[expect(unsafe_code, reason = "inherited descriptors come as bare numbers")]
pub fn inherited() -> Result<Vec<(String, OwnedFd)>, Failure> {
    let inherited = sd_notify::listen_fds_with_names()
        .map_err(|cause| Failure::failed(format!("cannot take what systemd has kept: {cause}")))?;
    // SAFETY: systemd has opened each of these for this very process, and nothing else takes them.
    Ok(inherited
        .map(|(number, name)| (name, unsafe { OwnedFd::from_raw_fd(number) }))
        .collect())
}

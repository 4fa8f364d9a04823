//! systemd's store of descriptors, which keeps the mounts between two daemons.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use sd_notify::NotifyState;

use crate::failure::Failure;

struct DescriptorStore;

impl twinlog_files::Depot for DescriptorStore {
    fn put(&self, name: &str, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        let news = [
            NotifyState::FdStore,
            NotifyState::FdName(name),
            NotifyState::Custom("FDPOLL=0"),
        ];
        sd_notify::notify_with_fds(&news, &[descriptor])
    }

    fn remove(&self, name: &str) {
        super::tell(&[NotifyState::FdStoreRemove, NotifyState::FdName(name)]);
    }
}

/// To be called once.
#[expect(unsafe_code, reason = "inherited descriptors come as bare numbers")]
pub(super) fn open() -> Result<(), Failure> {
    let inherited = sd_notify::listen_fds_with_names()
        .map_err(|cause| Failure::failed(format!("cannot take what systemd has kept: {cause}")))?;
    // SAFETY: systemd has opened each of these for this very process, and nothing else takes them.
    let inherited = inherited.map(|(number, name)| (name, unsafe { OwnedFd::from_raw_fd(number) }));
    twinlog_files::keep_mounts_in(Box::new(DescriptorStore), inherited.collect());
    Ok(())
}

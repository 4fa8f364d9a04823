//! What the mount asks of the kernel when it is made.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use fuser::{InitFlags, KernelConfig, Version};
use rustix::mount::{FsOpenFlags, fsconfig_create, fsconfig_set_string, fsopen};

pub(super) const WANTED: InitFlags = InitFlags::FUSE_POSIX_ACL
    .union(InitFlags::FUSE_DONT_MASK)
    .union(InitFlags::FUSE_EXPORT_SUPPORT)
    .union(InitFlags::FUSE_HANDLE_KILLPRIV_V2)
    .union(InitFlags::FUSE_NO_OPEN_SUPPORT)
    .union(InitFlags::FUSE_NO_OPENDIR_SUPPORT)
    .union(InitFlags::FUSE_DO_READDIRPLUS)
    .union(InitFlags::FUSE_READDIRPLUS_AUTO)
    .union(InitFlags::FUSE_PARALLEL_DIROPS)
    .union(InitFlags::FUSE_CACHE_SYMLINKS);
pub(super) const MAX_WRITE_BYTES: u32 = 1 << 20;
/// How many reads ahead and writes of mapped pages the kernel has under way, before others wait.
/// Each can hold a thread and a buffer.
const BACKGROUND_REQUESTS: u16 = 64;

/// `FUSE_HAS_SYNCFS`, which fuser does not know yet. Without it, `syncfs` on the mount succeeds
/// and never reaches the daemon. The kernel offers it only to a daemon that may mount.
const HAS_SYNCFS: InitFlags = InitFlags::from_bits_retain(1 << 44);
/// The version of the protocol that gave the bit this meaning.
const SYNCFS_SINCE: Version = Version(7, 47);

pub(super) fn negotiate(config: &mut KernelConfig) -> io::Result<()> {
    config.add_capabilities(WANTED).map_err(|lacking| {
        io::Error::other(format!(
            "this kernel lacks {lacking:?}; Linux 5.12 or later has them"
        ))
    })?;
    // The mount works without any of these.
    if offers_syncfs(config.kernel_abi(), config.capabilities()) {
        let _ = config.add_capabilities(HAS_SYNCFS);
    }
    let _ = config.set_max_write(MAX_WRITE_BYTES);
    let _ = config.set_max_background(BACKGROUND_REQUESTS);
    Ok(())
}

fn offers_syncfs(version: Version, offered: InitFlags) -> bool {
    version >= SYNCFS_SINCE && offered.contains(HAS_SYNCFS)
}

/// Whether `syncfs` would reach a daemon that this user starts. Fails if the user may not mount.
///
/// It reads the kernel's first request to a FUSE file system that is never mounted anywhere.
pub fn passes_syncfs_on() -> io::Result<bool> {
    /// The kernel refuses to read a request into less.
    const REQUEST_BYTES: usize = 8192;
    const HEADER_BYTES: usize = 40;

    let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    // Opened last so that it is closed first, and nothing is left waiting for an answer.
    let mut device = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/fuse")?;
    fsconfig_set_string(&context, "fd", device.as_raw_fd().to_string())?;
    for (key, value) in [("rootmode", "40000"), ("user_id", "0"), ("group_id", "0")] {
        fsconfig_set_string(&context, key, value)?;
    }
    fsconfig_create(&context)?;

    // An older kernel's request is shorter, which leaves the later flags at zero.
    let mut request = [0; REQUEST_BYTES];
    let _length = device.read(&mut request)?;
    let (words, _) = request[HEADER_BYTES..].as_chunks();
    let [major, minor, _read_ahead, low_flags, high_flags] =
        std::array::from_fn(|index| u32::from_ne_bytes(words[index]));
    let offered = InitFlags::from_bits_retain(u64::from(high_flags) << 32 | u64::from(low_flags));
    Ok(offers_syncfs(Version(major, minor), offered))
}

//! Small disks, which can fill up or lose power.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::ioctl::{Setter, ioctl};

use super::process::{Outcome, command};

pub(crate) fn memory_disk(at: &Path, mebibytes: u32) {
    let options = format!("-osize={mebibytes}m,mode=755");
    Outcome::of(
        command("mount")
            .args(["-ttmpfs", &options, "tmpfs"])
            .arg(at),
    )
    .exits(0);
}

pub(crate) fn resize_memory_disk(at: &Path, mebibytes: u32) {
    Outcome::of(
        command("mount")
            .arg(format!("-oremount,size={mebibytes}m"))
            .arg(at),
    )
    .exits(0);
}

/// ext4 on a loop device.
pub(crate) struct Disk {
    image: PathBuf,
    at: PathBuf,
}

impl Disk {
    pub(crate) fn new(at: &Path, mebibytes: u64) -> Self {
        let (image, at) = (at.with_extension("image"), at.to_owned());
        File::create(&image)
            .unwrap()
            .set_len(mebibytes << 20)
            .unwrap();
        Outcome::of(
            command("mkfs.ext4")
                .args(["-q", "-b4096", "-m0"])
                .arg(&image),
        )
        .exits(0);
        let disk = Self { image, at };
        disk.mount();
        disk
    }

    pub(crate) fn mount(&self) {
        Outcome::of(command("mount").arg("-oloop").args([&self.image, &self.at])).exits(0);
    }

    /// With whatever is mounted within it.
    pub(crate) fn unmount(&self) {
        Outcome::of(command("umount").arg("-R").arg(&self.at)).exits(0);
    }

    /// Nothing more reaches the disk, and what was not synced is gone at the next mount.
    #[expect(unsafe_code, reason = "no crate wraps this ioctl")]
    pub(crate) fn cut_power(&self) {
        const SHUTDOWN: rustix::ioctl::Opcode = 0x8004_587d;
        const WITHOUT_FLUSH: u32 = 2;
        let top = File::open(&self.at).unwrap();
        // SAFETY: EXT4_IOC_SHUTDOWN reads one u32, which is what it is given.
        unsafe { ioctl(top, Setter::<SHUTDOWN, u32>::new(WITHOUT_FLUSH)) }.unwrap();
    }
}

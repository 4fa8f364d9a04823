//! Small disks, which can fill up or lose power.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::ioctl::{Setter, ioctl};

use crate::process::{Outcome, command, sh};

pub fn memory_disk(at: &Path, mebibytes: u32) {
    let options = format!("-osize={mebibytes}m,mode=755");
    Outcome::of(
        command("mount")
            .args(["-ttmpfs", &options, "tmpfs"])
            .arg(at),
    )
    .exits(0);
}

pub fn resize_memory_disk(at: &Path, mebibytes: u32) {
    Outcome::of(
        command("mount")
            .arg(format!("-oremount,size={mebibytes}m"))
            .arg(at),
    )
    .exits(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    Ext4,
    Xfs,
    Btrfs,
}

impl FileSystem {
    /// The program that makes one, with its options.
    fn maker(self) -> &'static [&'static str] {
        match self {
            Self::Ext4 => &["mkfs.ext4", "-q", "-b4096", "-m0"],
            Self::Xfs => &["mkfs.xfs", "-q"],
            Self::Btrfs => &["mkfs.btrfs", "-q"],
        }
    }
}

/// A file system on a loop device.
pub struct Disk {
    image: PathBuf,
    at: PathBuf,
}

impl Disk {
    pub fn new(at: &Path, mebibytes: u64) -> Self {
        Self::with(FileSystem::Ext4, at, mebibytes)
    }

    /// XFS needs 300 MiB, and btrfs 128. The image takes only what is written.
    pub fn with(file_system: FileSystem, at: &Path, mebibytes: u64) -> Self {
        Self::make(file_system, at.with_extension("image"), at, mebibytes)
    }

    /// As `with`, but the image is on a tmpfs, so that a sync does not wait for the machine's own disk.
    pub fn in_memory(file_system: FileSystem, at: &Path, mebibytes: u32) -> Self {
        let memory = at.with_extension("memory");
        fs::create_dir_all(&memory).unwrap();
        memory_disk(&memory, mebibytes);
        Self::make(file_system, memory.join("image"), at, mebibytes.into())
    }

    fn make(file_system: FileSystem, image: PathBuf, at: &Path, mebibytes: u64) -> Self {
        File::create(&image)
            .unwrap()
            .set_len(mebibytes << 20)
            .unwrap();
        let maker = file_system.maker();
        Outcome::of(command(maker[0]).args(&maker[1..]).arg(&image)).exits(0);
        Self::mounted(image, at)
    }

    /// Its image is `at`, with the extension `image`.
    pub fn existing(at: &Path) -> Self {
        Self::mounted(at.with_extension("image"), at)
    }

    fn mounted(image: PathBuf, at: &Path) -> Self {
        let disk = Self {
            image,
            at: at.to_owned(),
        };
        disk.mount();
        disk
    }

    pub fn mount(&self) {
        Outcome::of(command("mount").arg("-oloop").args([&self.image, &self.at])).exits(0);
    }

    /// With whatever is mounted within it, and a fence on top of it.
    pub fn unmount(&self) {
        sh(
            Path::new("/"),
            &format!(
                "while grep -qF ' {0} ' /proc/self/mounts; do umount -R {0}; done",
                self.at.display()
            ),
        );
    }

    /// Nothing more reaches the disk, and what was not synced is gone at the next mount.
    /// Whoever writes must be killed first: an `fsync` that is under way can succeed, and be lost all the same.
    ///
    /// ext4, XFS and btrfs share this ioctl, but btrfs has it only in recent kernels.
    #[expect(unsafe_code, reason = "no crate wraps this ioctl")]
    pub fn cut_power(&self) {
        const SHUTDOWN: rustix::ioctl::Opcode = 0x8004_587d;
        const WITHOUT_FLUSH: u32 = 2;
        let top = File::open(&self.at).unwrap();
        // SAFETY: the shutdown ioctl reads one u32, which is what it is given.
        unsafe { ioctl(top, Setter::<SHUTDOWN, u32>::new(WITHOUT_FLUSH)) }
            .expect("the tests need a kernel that can shut this file system down");
    }
}

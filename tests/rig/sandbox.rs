//! A scratch folder, with mounts and a loopback network that belong to one test alone.
//!
//! The namespaces are those of the test's thread, so the kernel clears them however it ends.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use seccompiler::{SeccompAction, SeccompFilter};
use tempfile::TempDir;

use crate::disk::memory_disk;
use crate::epilogue::Epilogue;
use crate::process::sh;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub struct Sandbox {
    scratch: TempDir,
    _epilogue: Epilogue,
}

impl Sandbox {
    pub fn enter() -> Self {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC)
            .expect("the tests need root, to make namespaces and mounts");
        mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )
        .unwrap();
        assert!(Path::new("/dev/fuse").exists(), "the tests need /dev/fuse");
        let scratch = TempDir::with_prefix("twinlog-test-").unwrap();
        fs::set_permissions(&scratch, PermissionsExt::from_mode(0o755)).unwrap();
        sh(scratch.path(), "ip link set lo up");
        // It keeps the daemons out of the machine's own journal, and their flags off the machine.
        memory_disk(Path::new("/run"), 16);
        Self {
            scratch,
            _epilogue: Epilogue::new(),
        }
    }

    pub fn top(&self) -> &Path {
        self.scratch.path()
    }

    /// Makes it, if need be.
    pub fn directory(&self, name: &str) -> PathBuf {
        let path = self.top().join(name);
        fs::create_dir_all(&path).unwrap();
        path
    }

    /// The mount points in the scratch folder, oldest first.
    pub fn mounts(&self) -> Vec<PathBuf> {
        let table = fs::read("/proc/thread-self/mountinfo").unwrap();
        let table = String::from_utf8_lossy(&table);
        let points = table.lines().filter_map(|line| line.split(' ').nth(4));
        let points = points.map(|point| PathBuf::from(point.replace("\\040", " ")));
        points
            .filter(|point| point.starts_with(self.top()))
            .collect()
    }

    /// All that has crossed the test's network, in both directions and with every header.
    pub fn wire_bytes(&self) -> u64 {
        let devices = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
        let (_, counters) = devices.split_once("lo:").unwrap();
        counters.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// The nodes cannot reach each other meanwhile. Commands and PostgreSQL use unix sockets.
    pub fn set_link(&self, is_up: bool) {
        sh(
            self.top(),
            if is_up {
                "ip link set lo up"
            } else {
                "ip link set lo down"
            },
        );
    }

    /// The daemons that start from now on find that the machine has been rebooted.
    pub fn reboot(&self) {
        let id = format!("boot-{}", fastrand::u64(..));
        sh(
            self.top(),
            &format!("echo {id} >{id}; mount --bind {id} {BOOT_ID}"),
        );
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Each reboot's file is the mount point of the next one's, and could not be deleted.
        while unmount(BOOT_ID, UnmountFlags::DETACH).is_ok() {}
        for point in self.mounts().iter().rev() {
            let _ = unmount(point, UnmountFlags::DETACH);
        }
    }
}

/// It holds for this thread and what it starts.
pub fn forbid_io_uring() {
    let rules = BTreeMap::from([(libc::SYS_io_uring_setup, Vec::new())]);
    let allow = SeccompAction::Allow;
    let deny = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(
        rules,
        allow,
        deny,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program: seccompiler::BpfProgram = filter.unwrap().try_into().unwrap();
    seccompiler::apply_filter(&program).unwrap();
}

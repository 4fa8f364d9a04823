//! File handles, by which the NFS server opens files.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::mount::{MountFlags, mount_remount};

use rig::pair::Pair;
use rig::process::released_binary;
use rig::systemd::Systemd;

/// `struct file_handle`, with room for any handle.
#[repr(C)]
struct FileHandle {
    length: u32,
    kind: i32,
    bytes: [u8; 128],
}

#[expect(unsafe_code, reason = "no crate of ours wraps these calls")]
impl FileHandle {
    fn of(path: &Path) -> Self {
        let path = CString::new(path.as_os_str().as_bytes()).unwrap();
        let mut handle = Self {
            length: 128,
            kind: 0,
            bytes: [0; _],
        };
        let mut mount_id = 0i32;
        // SAFETY: the pointers outlive the call, and the handle has the room that it says.
        let result = unsafe {
            let call = libc::SYS_name_to_handle_at;
            libc::syscall(
                call,
                libc::AT_FDCWD,
                path.as_ptr(),
                &raw mut handle,
                &raw mut mount_id,
                0,
            )
        };
        assert_eq!(result, 0, "{}", io::Error::last_os_error());
        handle
    }

    fn open(&self, mount: &Path) -> io::Result<File> {
        let mount = File::open(mount)?;
        let flags = libc::O_RDONLY | libc::O_CLOEXEC;
        // SAFETY: the kernel only reads the handle, which it has filled in itself.
        match unsafe { libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), self, flags) }
        {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and has no other owner.
            descriptor => Ok(unsafe { File::from_raw_fd(descriptor as i32) }),
        }
    }

    /// The file's text, or the error's number.
    fn read(&self, mount: &Path) -> Result<String, i32> {
        let text = self.open(mount).and_then(io::read_to_string);
        text.map_err(|error| error.raw_os_error().unwrap())
    }
}

#[test]
fn a_file_handle_opens_its_file_after_eviction_and_a_restart_and_never_another() {
    let mut pair = Pair::running();
    let tree = pair.a.tree.clone();
    pair.a
        .sh("mkdir -p a/b/c; echo kept >a/b/file; echo gone >gone");
    let [file, directory, gone] =
        ["a/b/file", "a/b/c", "gone"].map(|name| FileHandle::of(&tree.join(name)));
    pair.a.sh("mv a moved; rm gone");
    let assert_handles_hold = || {
        // The kernel has to find the way up from a directory.
        let opened = directory.open(&tree).unwrap();
        let link = format!("/proc/self/fd/{}", opened.as_raw_fd());
        assert_eq!(fs::read_link(link).unwrap(), tree.join("moved/b/c"));
        assert_eq!(file.read(&tree), Ok("kept\n".into()));
        assert_eq!(gone.read(&tree), Err(libc::ESTALE));
    };
    // A remount drops the unused inodes of this mount alone.
    mount_remount(&tree, MountFlags::empty(), "").unwrap();
    assert_handles_hold();
    pair.assert_equal_by_journal();
    pair.restart();
    assert_handles_hold();

    // The catalog is stored only now and then, so this file's number is given out again.
    pair.a.sh("echo late >late");
    let late = FileHandle::of(&tree.join("late"));
    let number = |name| fs::metadata(tree.join(name)).unwrap().ino();
    let late_number = number("late");
    pair.a.kill();
    pair.a
        .beneath(|tree| fs::remove_file(tree.join("late")).unwrap());
    pair.a.start();
    pair.a.sh("echo other >other");
    // False only if the catalog happened to be stored just before the kill.
    println!("number given again: {}", number("other") == late_number);
    assert_eq!(late.read(&tree), Err(libc::ESTALE));
    assert_handles_hold();
}

/// The kernel breaks an open file if a lookup gives it another generation than it was opened with.
#[test]
fn a_file_that_was_opened_under_the_last_release_stays_open_through_an_upgrade() {
    if !rig::is_thorough() {
        return;
    }
    let mut pair = Pair::configured("");
    let systemd = Systemd::boot(&pair.sandbox);
    let released = released_binary();
    systemd.sh(&format!("install {} /usr/bin/twinlog", released.display()));
    systemd.start("twinlog", &pair.a);
    let mut file = File::create(pair.a.tree.join("file")).unwrap();
    file.write_all(b"old\n").unwrap();

    systemd.install();
    pair.a.until_logged("serving the mount that was kept");
    // Both of these have the kernel told of the file again.
    pair.a.sh("ls -l; ln file link");
    file.write_all(b"new\n").unwrap();
    pair.b.start();
    pair.assert_equal();
    assert_eq!(pair.b.sh("cat link"), "old\nnew\n");
}

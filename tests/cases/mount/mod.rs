//! The mount is like the disk beneath it, and a backup equals it, whichever file systems they have.

mod attributes;
mod handles;
mod limits;
mod listings;
mod slow_calls;

use std::fs;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use serde_json::Value;

use rig::disk::{Disk, FileSystem};
use rig::pair::{Node, Pair};
use rig::process::sh;

/// Puts a node's tree and state on a new disk.
fn give_disk(node: &Node, file_system: FileSystem) -> Disk {
    let disk = Disk::with(file_system, &node.home, 320);
    sh(&node.home, "mkdir tree state");
    disk
}

/// What `twinlog check` says of one subject, or null. It must find no fault.
#[track_caller]
fn finding(node: &Node, check: &str) -> Value {
    let report = node.run("check --json").exits(0).json();
    let findings = report["checks"].as_array().unwrap();
    let found = findings.iter().find(|finding| finding["check"] == check);
    found.cloned().unwrap_or_default()
}

#[test]
fn syncfs_outlasts_a_power_cut_or_check_warns_that_it_does_not() {
    let mut pair = Pair::configured("");
    let disk = give_disk(&pair.a, FileSystem::Ext4);
    pair.start();
    let syncfs = finding(&pair.a, "syncfs");

    pair.a.sh("echo kept >file; sync -f file");
    pair.a.kill();
    disk.cut_power();
    disk.unmount();
    disk.mount();

    let kept = fs::read(pair.a.tree.join("file")).is_ok_and(|bytes| bytes == b"kept\n");
    println!("kept: {kept}; {syncfs}");
    if syncfs["result"] == "ok" {
        assert!(kept);
    } else {
        assert_eq!(syncfs["result"], "warning");
        assert!(syncfs["message"].as_str().unwrap().contains("`fsync`"));
    }
}

#[test]
fn check_warns_that_files_lose_their_labels_where_selinux_is_enforcing() {
    let pair = Pair::configured("");
    let top = pair.sandbox.top();
    // Only this test's namespace sees it.
    sh(top, "mount -t tmpfs none /sys/fs; mkdir /sys/fs/selinux");
    sh(top, "printf 0 >/sys/fs/selinux/enforce");
    assert_eq!(finding(&pair.a, "selinux"), Value::Null);

    sh(top, "printf 1 >/sys/fs/selinux/enforce");
    let selinux = finding(&pair.a, "selinux");
    assert_eq!(selinux["result"], "warning");
    assert!(selinux["message"].as_str().unwrap().contains("snapshot"));

    pair.add_to_config("capture = 'snapshot'");
    assert_eq!(finding(&pair.a, "selinux"), Value::Null);
    assert_eq!(finding(&pair.a, "syncfs"), Value::Null);
}

/// Such as OpenZFS before 2.2.
#[test]
fn file_systems_that_take_no_flags_for_a_rename_are_replicated() {
    let without_flags = &[
        "strace",
        "-DDfqq",
        "--seccomp-bpf",
        "--output=/dev/null",
        "--trace=renameat2",
        "--inject=renameat2:error=EINVAL",
    ];
    let mut pair = Pair::configured("");
    pair.a.wrapper = without_flags;
    pair.b.wrapper = without_flags;
    pair.a.sh("mkdir old; echo 1 >old/one; echo 2 >two");
    pair.start();

    pair.a
        .sh("mv old new; mv two new/two; echo 3 >three; mv three new/one");
    let from = pair.a.tree.join("new/one");
    let to = pair.a.tree.join("free");
    let refused = renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE);
    assert_eq!(refused, Err(Errno::INVAL));
    assert_eq!(pair.assert_equal_by_journal().objects(), 4);

    // A resync moves what the backup already has.
    pair.a.stop();
    pair.a.sh("mv new/two two; mv new newer");
    pair.a.start();
    pair.assert_equal();
}

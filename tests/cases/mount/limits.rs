//! The limits that the disk and its mount set hold through the mount too.

use std::path::Path;

use super::give_disk;
use rig::disk::{Disk, FileSystem, memory_disk};
use rig::pair::Pair;
use rig::process::sh;

#[test]
fn an_ordinary_user_cannot_take_the_blocks_that_are_reserved_for_root() {
    // Root's calls come first and between, so that every thread of the daemon has served root.
    let fill = "
        user() { setpriv --reuid 1001 --regid 1001 --clear-groups \"$@\"; }
        touch by-root-{1..40} allocated written; chown 1001 allocated written
        user fallocate -l 100M allocated 2>/dev/null || echo refused
        touch by-root-{41..80}
        user dd if=/dev/zero of=written bs=64k count=32 2>/dev/null || echo refused
        stat -f -c %a .
        dd if=/dev/zero of=by-root bs=1M count=4 conv=fsync status=none
        rm by-root* allocated written; sync -f ..";
    let mut pair = Pair::configured("");
    let disk = Disk::new(&pair.a.home, 32);
    disk.unmount();
    sh(pair.sandbox.top(), "tune2fs -m 30 alpha.image");
    disk.mount();
    sh(&pair.a.home, "mkdir tree state plain");
    memory_disk(&pair.a.state, 256);
    pair.start();

    assert_eq!(
        sh(&pair.a.home.join("plain"), fill),
        "refused\nrefused\n0\n"
    );
    assert_eq!(pair.a.sh(fill), "refused\nrefused\n0\n");
    pair.assert_equal();
}

#[test]
fn the_mount_has_the_flags_of_the_mount_beneath() {
    let flags = |path: &Path| sh(path, "findmnt -no VFS-OPTIONS -T . | tail -n 1");
    let mut pair = Pair::configured("");
    let _disk = give_disk(&pair.a, FileSystem::Ext4);
    memory_disk(&pair.a.state, 256);
    pair.a.sh("echo x >file; ln -s file link");
    for (options, refused) in [
        ("nosuid,nodev,noexec,noatime,nosymfollow", "cat link"),
        (
            "ro,suid,dev,exec,atime,strictatime,nodiratime",
            "echo y >>file",
        ),
    ] {
        sh(
            &pair.a.home,
            &format!("mount -o remount,bind,{options} \"$PWD\""),
        );
        let expected = flags(&pair.a.tree);
        pair.a.start();
        assert!(pair.sandbox.mounts().contains(&pair.a.tree));
        assert_eq!(flags(&pair.a.tree), expected);
        pair.a
            .sh(&format!("cat file; if {refused}; then exit 1; fi"));
        pair.a.stop();
    }
}

//! Extended attributes that are private to a file system, and inode flags.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::give_disk;
use rig::disk::FileSystem;
use rig::pair::{Node, Pair};
use rig::process::sh;

const XFS_ACL: &str = "trusted.SGI_ACL_FILE";

fn user_may_read(node: &Node, file: &str) -> bool {
    let read = format!("setpriv --reuid 1234 --regid 1234 --clear-groups cat {file}");
    node.sh(&format!("{read} 2>/dev/null || true")) == "secret\n"
}

#[test]
fn acls_are_equal_between_xfs_and_ext4_and_a_revoked_one_stays_revoked() {
    let mut pair = Pair::configured("");
    let _disks = [
        give_disk(&pair.a, FileSystem::Xfs),
        give_disk(&pair.b, FileSystem::Ext4),
    ];
    pair.a.sh(
        "umask 077; echo secret | tee copied revoked raw >later; mkdir shared
               setfacl -m u:1234:r copied revoked; setfacl -d -m u:1234:r shared",
    );
    pair.start();
    let (xfs, ext4) = (&pair.a, &pair.b);
    let acl = xattr::get(xfs.tree.join("revoked"), XFS_ACL);
    let acl = acl.unwrap().expect("the mount shows it, as XFS does");
    assert_eq!(
        xattr::get(ext4.tree.join("revoked"), XFS_ACL).unwrap(),
        None
    );
    xfs.sh("setfacl -b revoked; echo secret >shared/inherited");

    // This is how `rsync -X` sets an ACL on XFS.
    assert!(!user_may_read(xfs, "raw"));
    xattr::set(xfs.tree.join("raw"), XFS_ACL, &acl).unwrap();
    pair.assert_equal_by_journal();
    assert!(user_may_read(xfs, "raw") && user_may_read(ext4, "raw"));
    xattr::remove(xfs.tree.join("raw"), XFS_ACL).unwrap();
    assert!(!user_may_read(xfs, "raw"));
    pair.assert_equal_by_journal();
    assert_eq!(xfs.audit("--all", 0), [""; 0]);

    xfs.run("switchover --yes").exits(0);
    ext4.sh("setfacl -m u:1234:r later");
    // It means nothing to ext4. An older release left such copies there.
    xattr::set(ext4.tree.join("revoked"), XFS_ACL, &acl).unwrap();
    ext4.wait();
    assert_eq!(ext4.audit("--all", 0), [""; 0]);

    xfs.tamper("echo damage | tee revoked >later");
    ext4.audit("--all --repair", 0);
    ext4.wait();
    assert_eq!(xfs.sh("cat revoked"), "secret\n");
    assert!(!user_may_read(xfs, "revoked"));
    assert!(user_may_read(xfs, "later"));
    assert_eq!(ext4.audit("--all", 0), [""; 0]);
}

#[test]
fn append_only_and_immutable_files_behave_as_on_the_plain_disk() {
    let before = "echo one >log; echo one >fixed; chattr +a log; chattr +i fixed";
    let script = r#"
        try() { if eval "$1" 2>/dev/null; then echo "done: $1"; else echo "refused: $1"; fi; }
        user() { setpriv --reuid 1001 --regid 1001 --clear-groups "$@"; }
        echo one >new; chattr +a new; mkdir folder; chattr +a folder
        touch mine; chown 1001 mine
        for f in log fixed new; do
            try "echo two >>$f"
            try "echo three >$f"
            try "printf X | dd of=$f conv=notrunc"
            try "fallocate -p -l 2 $f"
            try "chmod 600 $f"
            try "mv $f other"
            try "rm -f $f"
        done
        try "touch folder/file"; try "rm folder/file"
        try "user chattr +d mine"; try "user chattr +i mine"; try "user chattr +d folder/file"
        lsattr -dp log fixed new folder mine
        chattr -ai log fixed new folder
        for f in log fixed new; do try "printf X | dd of=$f conv=notrunc"; done
        cat log fixed new"#;
    let mut pair = Pair::configured("");
    let _disk = give_disk(&pair.a, FileSystem::Ext4);
    let plain = pair.sandbox.directory("alpha/plain");
    sh(&plain, before);
    pair.a.sh(before);
    pair.start();

    let expected = sh(&plain, script);
    assert!(
        expected.ends_with("Xne\ntwo\nXne\nXne\ntwo\n"),
        "{expected}"
    );
    assert_eq!(pair.a.sh(script), expected);

    // A write past the end would be moved to the end by the disk, and not by the backup.
    let file = File::options().write(true).open(pair.a.tree.join("log"));
    pair.a.sh("chattr +a log");
    let refusal = file.unwrap().write_at(b"far", 100).unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(libc::EPERM));
    pair.assert_equal_by_journal();
}

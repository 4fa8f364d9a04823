//! The random mix, kills, power cuts and switchovers on XFS and btrfs, and between unlike file systems.
//!
//! A quick run tries two pairings. A thorough one tries each file system under the primary with each under
//! the backup.

use std::fs;
use std::os::unix::fs::MetadataExt;

use fastrand::Rng;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use rig::disk::{Disk, FileSystem};
use rig::mix::{CONTENT, Mix, RENAMES};
use rig::pair::{Node, Pair};
use rig::process::sh;
use rig::{is_thorough, seeded, sized};

use crate::crashes::{cut_power_in_turn, kill_either_amid_the_mix, kill_the_backup_amid_renames};
use crate::workloads::mix_every_operation;

/// What a node keeps its directory and its state on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Storage {
    Ext4,
    Xfs,
    Btrfs,
    /// The directory is a subvolume, and the state lies outside it. They then have different device
    /// numbers, and nothing can be renamed or linked from one to the other.
    BtrfsSubvolume,
}

impl Storage {
    const ALL: [Self; 4] = [Self::Ext4, Self::Xfs, Self::Btrfs, Self::BtrfsSubvolume];

    fn file_system(self) -> FileSystem {
        match self {
            Self::Ext4 => FileSystem::Ext4,
            Self::Xfs => FileSystem::Xfs,
            Self::Btrfs | Self::BtrfsSubvolume => FileSystem::Btrfs,
        }
    }

    fn mount_under(self, node: &Node) -> Disk {
        let disk = Disk::in_memory(self.file_system(), &node.home, 1024);
        if self == Self::BtrfsSubvolume {
            sh(&node.home, "btrfs subvolume create tree");
        }
        sh(&node.home, "mkdir -p tree state; sync -f .");
        disk
    }
}

/// Only XFS gives a directory a new modification time when an exchange changes its parent.
fn exchange_directories(pair: &Pair) {
    pair.a
        .sh("mkdir -p left/one right/other; touch -d @5 left/one right/other");
    let [one, other] = ["left/one", "right/other"].map(|name| pair.a.tree.join(name));
    renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE).unwrap();
    pair.assert_equal_by_journal();
}

/// Large holes, both skipped and punched, take no space on the backup. The judge does not check
/// that here, since it leaves holes out.
fn write_a_sparse_file(pair: &Pair) {
    // The size is set first, because XFS reserves space beyond a write that extends a file.
    pair.a
        .sh("truncate -s 8M sparse; head -c 3M /dev/urandom 1<>sparse
         fallocate --punch-hole --offset 4K --length 3064K sparse");
    pair.assert_equal_by_journal();
    let bytes = fs::metadata(pair.b.tree.join("sparse")).unwrap().blocks() * 512;
    assert!(bytes < 1 << 20, "it takes {bytes} bytes");
}

/// The application is writing when its node is fenced, and goes on with the same files on the other node.
fn switch_there_and_back(pair: &mut Pair, rng: &mut Rng) {
    let copies = pair.a.copies() + pair.b.copies();
    for _ in 0..2 {
        let mix = Mix::start(&pair.a.tree, &[RENAMES, CONTENT], rng);
        mix.advance(1000);
        pair.a.run("switchover --yes").exits(0);
        drop(mix);
        // The judge takes `a` for the primary.
        std::mem::swap(&mut pair.a, &mut pair.b);
        assert_eq!(pair.a.status()["role"], "primary");
        pair.assert_equal();
        assert_audit_is_clean(pair);
    }
    assert_eq!(pair.a.copies() + pair.b.copies(), copies);
}

#[track_caller]
fn assert_audit_is_clean(pair: &Pair) {
    assert_eq!(pair.b.audit("--all", 0), [""; 0]);
}

fn stays_equal(primary: Storage, backup: Storage) {
    println!("the primary is on {primary:?}, and the backup on {backup:?}");
    let mut rng = seeded();
    let mut pair = Pair::configured("");
    let disks = [primary.mount_under(&pair.a), backup.mount_under(&pair.b)];
    // The same calls leave holes in different places. btrfs and XFS can allocate a block of which a part is
    // punched or zeroed, and XFS reserves space beyond a growing file, which a resync may carry as zeros.
    pair.compares_holes = false;
    pair.start();

    // These come first, since they require that the backup has never been resynced.
    exchange_directories(&pair);
    write_a_sparse_file(&pair);
    mix_every_operation(&pair, 1, &mut rng);
    assert_audit_is_clean(&pair);
    // An empty tree makes the comparisons below quicker.
    pair.a.sh("rm -rf ./*");
    kill_the_backup_amid_renames(&mut pair, 1, &mut rng);
    kill_either_amid_the_mix(&mut pair, 1, &mut rng);
    assert_audit_is_clean(&pair);
    cut_power_in_turn(&mut pair, &disks, sized(2, 4), &mut rng);
    assert_audit_is_clean(&pair);
    switch_there_and_back(&mut pair, &mut rng);
}

fn stays_equal_with_every_backup(primaries: [Storage; 2]) {
    for primary in primaries {
        for backup in Storage::ALL {
            stays_equal(primary, backup);
        }
    }
}

/// XFS moves no change time of two objects that swap names within a directory.
#[test]
fn names_that_were_swapped_just_before_a_kill_are_still_known_after_a_switchover() {
    let mut pair = Pair::configured("");
    let _disk = Storage::Xfs.mount_under(&pair.a);
    pair.start();
    pair.a
        .sh("mkdir one other; echo 1 >one/file; echo 2 >other/file");
    pair.restart();

    let [one, other] = ["one", "other"].map(|name| pair.a.tree.join(name));
    renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE).unwrap();
    pair.a.kill();
    pair.a.start();
    pair.a.wait();
    pair.a.run("switchover --yes").exits(0);
    std::mem::swap(&mut pair.a, &mut pair.b);
    assert_audit_is_clean(&pair);
    pair.a.sh("echo 3 >>one/file");
    pair.assert_equal();
    assert_eq!(pair.b.sh("cat one/file other/file"), "2\n3\n1\n");
}

#[test]
fn a_primary_on_xfs_or_ext4_and_its_backup_stay_equal() {
    if is_thorough() {
        stays_equal_with_every_backup([Storage::Xfs, Storage::Ext4]);
    } else {
        stays_equal(Storage::Xfs, Storage::Btrfs);
    }
}

#[test]
fn a_primary_on_btrfs_and_its_backup_stay_equal() {
    if is_thorough() {
        stays_equal_with_every_backup([Storage::BtrfsSubvolume, Storage::Btrfs]);
    } else {
        stays_equal(Storage::BtrfsSubvolume, Storage::Xfs);
    }
}

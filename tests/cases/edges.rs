//! A backup's tree may have edges that the primary's lacks, and flags that bind root too.

use rig::disk::{Disk, FileSystem};
use rig::pair::Pair;
use rig::process::sh;

/// Moves all kinds of things into `inner` and out of it, by the journal, by a repair and by a resync.
fn move_across_the_edge(pair: &mut Pair, disk: &Disk) {
    let equal = |pair: &Pair| {
        pair.a.wait();
        let read = |tree| rig::tree::Tree::read(tree).without_holes();
        read(&pair.a.tree).assert_same(&read(&pair.b.tree));
        pair.a.run("status").exits(0);
    };
    pair.a.sh(
        "mkdir -p d/e; echo 1 >d/e/file; ln d/e/file d/hard; ln -s e d/soft; echo 2 >file
         setfacl -m u:7:r file; echo 3 >inner/out; mkdir inner/dir; echo 4 >inner/dir/file",
    );
    pair.a.wait();
    pair.a
        .sh("mv d file inner; mv inner/out inner/dir .; echo more >>inner/file");
    equal(pair);
    pair.a.run("resync file:inner/d/hard").exits(0);
    equal(pair);

    pair.a.stop();
    pair.a
        .sh("mv inner/d .; mv dir inner; echo more >>inner/file; echo 5 >inner/new");
    pair.a.start();
    equal(pair);

    pair.b.stop();
    disk.unmount();
    // It takes the device number that the subvolume had.
    rig::disk::memory_disk(&pair.sandbox.directory("other"), 1);
    disk.mount();
    pair.b.start();
    equal(pair);
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    assert_eq!(sh(&pair.b.state, "ls saved 2>/dev/null || true"), "");
    assert!(!pair.b.log().contains("backup-changed"));
}

/// The backup has been the primary, which is how its tree comes by such things.
fn backup_with(file_system: FileSystem, mebibytes: u64, making: &str) -> (Pair, Disk) {
    let mut pair = Pair::configured("");
    let disk = Disk::with(file_system, &pair.a.tree, mebibytes);
    pair.a.sh(making);
    pair.start();
    pair.a.run("switchover --yes").exits(0);
    std::mem::swap(&mut pair.a, &mut pair.b);
    (pair, disk)
}

#[test]
fn objects_cross_the_edge_of_a_btrfs_subvolume() {
    let making = "btrfs -q subvolume create inner; echo 0 >inner/old";
    let (mut pair, disk) = backup_with(FileSystem::Btrfs, 128, making);
    move_across_the_edge(&mut pair, &disk);
    sh(&pair.b.tree, "btrfs subvolume show inner");
}

#[test]
fn objects_cross_the_edge_of_an_xfs_project_and_inode_flags_stop_nothing() {
    let making =
        "mkdir inner; chattr +P -p 7 inner; touch log fixed; chattr +a log; chattr +i fixed";
    let (mut pair, disk) = backup_with(FileSystem::Xfs, 300, making);
    pair.a.sh("echo 1 >log; rm fixed");
    move_across_the_edge(&mut pair, &disk);
    assert_eq!(pair.b.sh("lsattr -p inner/new | awk '{print $1}'"), "7\n");
}

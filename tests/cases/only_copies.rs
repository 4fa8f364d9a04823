//! A directory that is not what it was is refused, and what a repair or a resync destroys is saved first.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rig::disk::{Disk, FileSystem};
use rig::pair::Pair;
use rig::process::sh;
use rig::tree::Tree;
use rig::until_true;

use crate::bypasses::saved;

#[test]
fn a_backup_whose_disk_comes_late_is_refused_and_is_never_promoted() {
    let mut pair = Pair::configured("");
    let disk = Disk::new(&pair.b.tree, 16);
    pair.start();
    pair.a.sh("echo old >file");
    pair.a.wait();
    pair.b.stop();
    disk.unmount();
    pair.b.failed_start().exits(5).says("is its disk mounted?");
    assert_eq!(pair.b.sh("ls -A"), "");

    // Only the operator's word has the bare mount point filled.
    pair.b.launch("run --accept-directory");
    pair.b.until_up();
    pair.a.sh("echo new >file");
    pair.a.wait();
    disk.mount();
    pair.a
        .run("switchover --yes")
        .exits(5)
        .says("no longer the directory");
    pair.b
        .until_problem("apply-failed", "no longer the directory");
    pair.a.stop();
    let forced = pair.b.run("failover --force --accept-incomplete --yes");
    forced.exits(5).says("no longer the directory");

    sh(&pair.b.home, "umount tree");
    pair.a.start();
    pair.assert_equal();
    assert_eq!(pair.b.sh("cat file"), "new\n");
}

/// At the primary's home, where the mount does not cover it.
fn disk_for_the_tree_alone(pair: &mut Pair, file_system: FileSystem) -> Disk {
    pair.edit_config("alpha/state", "alpha-state");
    pair.a.state = pair.sandbox.top().join("alpha-state");
    Disk::with(file_system, &pair.a.home, 128)
}

#[test]
fn a_primary_that_has_gone_back_in_time_is_refused() {
    let mut pair = Pair::configured("");
    let disk = disk_for_the_tree_alone(&mut pair, FileSystem::Btrfs);
    let top = pair.sandbox.top().to_owned();
    sh(
        &pair.a.home,
        "btrfs -q subvolume create tree; mkdir tree/d; btrfs -q subvolume snapshot tree last-week",
    );
    disk.unmount();
    sh(&top, "cp --sparse=always alpha.image last-week.image");
    disk.mount();
    pair.start();
    pair.a.sh("echo precious >d/new");
    let before = pair.assert_equal();
    pair.a.stop();

    sh(&top, "cd alpha; mv tree today; mv last-week tree");
    pair.a.failed_start().exits(5).says("has gone back in time");

    // A snapshot of the whole device has every id of the original.
    disk.unmount();
    sh(&top, "mv last-week.image alpha.image");
    disk.mount();
    let refusal = pair.a.failed_start().exits(5);
    refusal
        .says("has gone back in time")
        .says("file:d is older");
    before.assert_same(&Tree::read(&pair.b.tree));

    pair.a.launch("run --accept-directory");
    pair.a.until_up();
    assert_eq!(pair.assert_equal().objects(), 2);
    pair.restart();
}

/// Zeroes the sector of an image that begins with `content`.
fn rot(image: &Path, content: &[u8]) {
    let bytes = fs::read(image).unwrap();
    let sector = bytes.chunks(512).position(|it| it.starts_with(content));
    let file = fs::File::options().write(true).open(image).unwrap();
    file.write_all_at(&[0; 512], sector.unwrap() as u64 * 512)
        .unwrap();
}

#[test]
fn rot_on_the_primary_keeps_both_copies_and_the_alert_until_the_operator_decides() {
    let mut pair = Pair::configured("");
    let disk = disk_for_the_tree_alone(&mut pair, FileSystem::Ext4);
    sh(&pair.a.home, "mkdir tree");
    pair.start();
    pair.a.sh("yes precious | head -1000 >file || true");
    let good = pair.a.sh("cat file");
    pair.a.wait();
    // A file that was changed just before a stop would be copied again at the next start.
    pair.restart();
    pair.a.stop();
    pair.b.stop();
    disk.unmount();
    rot(&pair.a.home.with_extension("image"), b"precious");
    disk.mount();

    pair.add_to_config("audit_every = '1s'");
    pair.start();
    let message = pair.a.until_problem("disputed", "a disk may be failing");
    assert_eq!(saved(&pair.b, "disputed", "file"), good);
    pair.restart();
    pair.b.until_problem("disputed", "twinlog saved --discard");
    pair.a.run("status").exits(3);

    let folder = sh(&pair.b.state, "cd saved; printf %s *-disputed");
    assert!(message.contains(&folder));
    fs::write(pair.a.tree.join("file"), &good).unwrap();
    let discard = format!("saved --discard {folder} --yes");
    pair.b.run(&discard).exits(0);
    until_true("the alert has ended", || {
        pair.a.run("status").code == Some(0)
    });
    pair.assert_equal();
}

#[test]
fn what_the_primarys_disk_loses_is_saved_on_the_backup() {
    let mut pair = Pair::configured("");
    let disk = disk_for_the_tree_alone(&mut pair, FileSystem::Ext4);
    sh(&pair.a.home, "mkdir tree");
    pair.start();
    pair.a.sh("echo first | tee log >kept; sync log kept .");
    // No checkpoint syncs the disk for some seconds after that of a start.
    pair.restart();
    pair.a.sh("echo precious >lost; echo second >>log");
    pair.a.wait();
    disk.cut_power();
    // It has the primary sync its disk.
    pair.b.run("failover --dry-run");
    let message = pair.a.until_problem("disk-failed", "may have lost data");
    assert!(!pair.a.log().contains("Nothing is lost"), "{message}");

    pair.a.kill();
    sh(pair.sandbox.top(), "umount -l alpha/tree");
    disk.unmount();
    disk.mount();
    pair.a.start();
    pair.a.sh("echo more >>kept");
    pair.assert_equal();
    assert_eq!(pair.b.sh("ls"), "kept\nlog\n");
    assert_eq!(
        saved(&pair.b, "replaced", "*"),
        "first\nsecond\nprecious\n",
        "a file that has only grown loses nothing"
    );
}

#[test]
fn saved_data_is_durable_before_the_original_goes_and_at_the_limit_nothing_goes() {
    let mut pair = Pair::configured("saved_limit = '1MiB'");
    let state_disk = Disk::new(&pair.b.state, 64);
    pair.a
        .sh("head -c 2M /dev/urandom | tee large journaled >deleted; echo small >small");
    pair.start();

    pair.b.tamper("echo precious >stray");
    until_true("the stray file is gone", || {
        !pair.b.tree.join("stray").exists()
    });
    pair.b.kill();
    state_disk.cut_power();
    state_disk.unmount();
    state_disk.mount();
    assert_eq!(saved(&pair.b, "stray", "stray"), "precious\n");
    pair.b.start();

    // What the journal explains is not saved, even if it comes by a resync.
    pair.a.wait();
    pair.b.stop();
    pair.a.stop();
    pair.a.start();
    pair.a.sh("rm journaled");
    pair.b.start();
    pair.a.wait();

    // Of a large file, just what is overwritten is saved.
    let old = fs::read(pair.a.tree.join("large")).unwrap();
    pair.a.stop();
    pair.a.sh("printf overwritten 1<>large");
    pair.a.start();
    pair.a.wait();
    let blocks = sh(&pair.b.state, "printf %s saved/*/shop/files/large.blocks");
    let blocks = fs::read(pair.b.state.join(blocks)).unwrap();
    assert!(blocks[..4096] == old[..4096] && blocks[1 << 20..] == [0; 1 << 20]);

    pair.a.stop();
    pair.a.sh("rm deleted small");
    pair.a.start();
    pair.a
        .until_problem("apply-failed", "saved_limit is reached");
    assert_eq!(fs::read(pair.b.tree.join("deleted")).unwrap(), old);
    pair.a.run("resync file:. --force").exits(0);
    assert_eq!(saved(&pair.b, "replaced", "small"), "small\n");
    pair.assert_equal();

    // One stray that does not fit holds up nothing else.
    pair.b.tamper("cp large stray");
    pair.a
        .until_problem("object-held", "saved_limit is reached");
    pair.a.sh("echo x >other");
    until_true("the other file has arrived", || {
        pair.b.tree.join("other").exists()
    });
    assert_eq!(pair.b.sh("ls"), "large\nother\nstray\n");
    pair.a.run("audit --all --repair --force").exits(0);
    pair.assert_equal();
}

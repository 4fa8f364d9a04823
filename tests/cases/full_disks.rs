//! A full disk costs time or a resync, and never a change.

use std::fs;

use rig::disk::{Disk, memory_disk, resize_memory_disk};
use rig::pair::Pair;
use rig::process::{Outcome, Running, sh, shell};
use rig::until_true;

#[test]
fn a_backup_waits_for_room_and_goes_on_by_itself() {
    for written_before_the_start in [false, true] {
        let mut pair = Pair::configured("");
        memory_disk(&pair.b.home, 16);
        // The journal is on another disk.
        let elsewhere = pair.sandbox.directory("elsewhere");
        std::os::unix::fs::symlink(elsewhere, &pair.b.state).unwrap();
        let write = "for n in 1 2 3 4; do head -c 10M /dev/urandom >$n; done";
        if written_before_the_start {
            pair.a.sh(write);
            pair.a.start();
            pair.b.start();
        } else {
            pair.start();
            pair.a.sh(write);
        }
        pair.a.until_problem("disk-full", "beta/tree");
        pair.a.run("wait --timeout 0.2").exits(3).says("disk-full");
        resize_memory_disk(&pair.b.home, 256);
        assert_eq!(pair.assert_equal_by_journal().objects(), 5);
    }
}

#[test]
fn the_backup_keeps_exactly_what_fitted_on_the_primary() {
    let mut pair = Pair::configured("");
    let _disk = Disk::new(&pair.a.home, 16);
    sh(
        &pair.a.home,
        "mkdir tree; mkdir ../elsewhere; ln -s ../elsewhere state",
    );
    pair.start();
    let append =
        "echo first >log; dd if=/dev/urandom of=log bs=777k count=40 oflag=append conv=notrunc";
    Outcome::of(&mut shell(&pair.a.tree, append))
        .exits(1)
        .says("No space left");
    Outcome::of(&mut shell(&pair.a.tree, "fallocate -l 50M big"))
        .exits(1)
        .says("No space left");
    pair.a.wait();
    assert!(fs::metadata(pair.b.tree.join("log")).unwrap().len() > 5 << 20);
    pair.a.sh("diff -r . ../../beta/tree");
    pair.a.sh("rm big; truncate -s 1M log");
    pair.assert_equal();
}

#[test]
fn a_full_journal_disk_never_fails_the_application() {
    let mut pair = Pair::configured("");
    memory_disk(&pair.a.state, 16);
    pair.start();
    sh(&pair.a.state, "cat /dev/zero >filler 2>/dev/null || true");
    pair.a
        .sh("head -c 30M /dev/urandom >big; sync big; mkdir d; echo small >d/small");
    until_true("the primary says so", || {
        pair.a.log().contains("journal-limit")
    });
    sh(&pair.a.state, "rm filler");
    pair.a.sh("echo more >>d/small");
    pair.a.wait();
    until_true("the problem clears", || pair.a.status()["health"] == "ok");
    assert_eq!(pair.assert_equal().objects(), 4);
}

#[test]
fn a_first_copy_needs_no_room_in_the_journal_and_the_application_keeps_writing() {
    let mut pair = Pair::configured("copy_rate = '40MiB'");
    memory_disk(&pair.a.state, 20);
    memory_disk(&pair.b.state, 20);
    pair.a.sh("head -c 70M /dev/urandom >big");
    pair.a.start();
    let script = "until [ -e ../enough ]; do
        dd if=/dev/urandom of=big bs=4k count=1 seek=$((RANDOM % 17000)) conv=notrunc status=none
    done";
    let writer = Running::start(&mut shell(&pair.a.tree, script));
    pair.b.start();
    pair.a.wait();
    sh(&pair.a.home, "touch enough");
    assert_eq!(writer.finish(), Some(0));
    pair.assert_equal_by_journal();
}

#[test]
fn past_its_limit_the_journal_drops_the_backlog_and_the_backup_resyncs() {
    let mut pair = Pair::configured("journal_limit = '4MiB'");
    pair.start();
    pair.b.stop();
    pair.a
        .sh("for n in {1..20}; do head -c 1M /dev/urandom >$n; done");
    pair.a.until_problem("journal-limit", "beta");
    let sizes = pair
        .a
        .segments()
        .into_iter()
        .filter_map(|file| file.metadata().ok());
    assert!(sizes.map(|file| file.len()).sum::<u64>() <= 4 << 20);
    pair.b.start();
    assert_eq!(pair.assert_equal().objects(), 21);
}

#[test]
fn a_backup_that_is_stopped_while_stuck_keeps_good_files_and_notices_others_changes() {
    let mut pair = Pair::configured("");
    memory_disk(&pair.b.home, 16);
    std::os::unix::fs::symlink(pair.sandbox.directory("elsewhere"), &pair.b.state).unwrap();
    pair.start();
    pair.a.sh("echo v1 | tee conf >keep");
    pair.a.wait();
    pair.b.run("pause").exits(0);
    pair.a
        .sh("chmod 600 keep; head -c 40M /dev/urandom >big; cp big conf.new; mv conf.new conf");
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    pair.b.run("resume").exits(0);
    for _ in 0..2 {
        pair.b.until_problem("disk-full", "");
        pair.b.stop();
        assert_eq!(pair.b.sh("cat conf"), "v1\n");
        pair.b.start();
    }
    pair.b.stop();
    resize_memory_disk(&pair.b.home, 256);
    pair.b.tamper("echo precious >added; echo edited >keep");
    pair.b.start();
    pair.assert_equal();
    // The replay of the chmod changes `keep` once more, so its repair may save it a second time.
    let script = "cd $(dirname saved/*-stray/shop/files/added); cat added keep";
    let kept = sh(&pair.b.state, script);
    assert_eq!(kept, "precious\nedited\n");
}

#[test]
fn a_file_with_no_room_for_its_repair_is_held_and_keeps_nothing_else_waiting() {
    let mut pair = Pair::configured("");
    memory_disk(&pair.b.tree, 24);
    pair.a.sh("head -c 16M /dev/urandom >large");
    pair.start();
    pair.a.run("spill file:large").exits(0);
    pair.a.sh("head -c 16M /dev/urandom 1<>large");
    pair.a.run("resync file:large").exits(1).says("no room");
    pair.a.sh("echo 1 >other");
    pair.a
        .run("refresh")
        .exits(3)
        .says("held on beta: file:large");
    assert_eq!(pair.b.sh("cat other"), "1\n");
    pair.a.sh("truncate -s 1M large");
    pair.a.wait();
    assert_eq!(pair.b.sh("cksum large"), pair.a.sh("cksum large"));
}

#[test]
fn a_write_that_the_disk_has_failed_is_reported_to_each_caller_of_fsync() {
    let mut pair = Pair::configured("");
    let store = pair.sandbox.directory("store");
    memory_disk(&store, 80);
    let disk = pair.sandbox.directory("store/disk");
    let _disk = Disk::new(&disk, 64);
    sh(
        &disk,
        &format!("mkdir tree; mount --bind tree {}", pair.a.tree.display()),
    );
    pair.a.start();
    let [mut first, second] =
        [(); 2].map(|()| fs::File::create(pair.a.tree.join("shared")).unwrap());
    // Only the free blocks stay holes in the image, so new data fails once the store is full.
    // ext4's own journal must keep working: a failed commit would turn the file system read-only.
    sh(
        &store,
        "sync -f disk; fallocate -l 64M disk.image; fstrim disk",
    );
    sh(&store, "cat /dev/zero >filler || true");
    sh(&disk, "touch .; sync .");
    std::io::Write::write_all(&mut first, &[7; 4 << 20]).unwrap();
    assert!(first.sync_all().is_err());
    fs::remove_file(store.join("filler")).unwrap();
    let [once, again] = std::thread::spawn(move || [(); 2].map(|()| second.sync_all().is_ok()))
        .join()
        .unwrap();
    assert_eq!((once, again), (false, true));
}

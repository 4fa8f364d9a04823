//! A resync needs room for the blocks that differ, keeps what it has fetched, and outlasts any crash.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Instant;

use rig::disk::{Disk, FileSystem, memory_disk};
use rig::pair::Pair;
use rig::process::{Running, sh, shell};
use rig::scribbler::Scribbler;
use rig::tree::write_small_files;
use rig::{noise, patience, seeded, sized, until_true};

use super::crashes::{crash_and_restart, let_run};

const MIB: u64 = 1 << 20;

fn inode(file: &Path) -> u64 {
    file.metadata().unwrap().ino()
}

#[test]
fn a_file_that_fills_most_of_the_backups_disk_is_resynced_by_its_blocks() {
    let size = sized(40, 200);
    let mut pair = Pair::configured("");
    memory_disk(&pair.b.home, size * 3 / 2);
    sh(&pair.b.home, "mkdir tree state");
    pair.a.sh(&format!("head -c {size}M /dev/urandom >large"));
    pair.start();
    let large = pair.b.tree.join("large");
    let first_inode = inode(&large);

    let file = File::options().write(true).open(pair.a.tree.join("large"));
    let file = file.unwrap();
    file.write_all_at(b"just before the stop", MIB).unwrap();
    pair.a.stop();
    drop(file);
    pair.a.start();
    pair.assert_equal_by_journal();

    let steps: [&dyn Fn(&mut Pair); 4] = [
        &|pair| pair.a.stop(),
        &|pair| pair.a.kill(),
        &|pair| {
            pair.a.kill();
            pair.a.run("release").exits(0);
            pair.a.sh("mv large renamed; echo new >large");
        },
        &|pair| {
            pair.a.stop();
            pair.a
                .sh("mv renamed large; fallocate -p -o 1M -l 1M large; truncate -s -1000001 large");
        },
    ];
    for step in steps {
        let written = pair.b.written_bytes();
        let sent = pair.sandbox.wire_bytes();
        let name = pair.a.sh("printf %s $(ls -S | head -1)");
        let scribbler = Scribbler::start(&pair.a.tree.join(name));
        let entry = |pair: &Pair| pair.a.status()["groups"][0]["last_entry"].as_u64().unwrap();
        let before = entry(&pair);
        until_true("it is being written", || entry(&pair) > before + 20);
        drop(scribbler);
        step(&mut pair);
        pair.a.start();
        pair.assert_equal();
        let written = pair.b.written_bytes() - written;
        let sent = pair.sandbox.wire_bytes() - sent;
        println!("{written} bytes written, and {sent} sent");
        assert!(written.max(sent) < u64::from(size) * MIB / 4);
    }

    pair.b.tamper("printf stray 1<>large");
    pair.assert_equal();
    let blocks = "head -c 5 saved/*-stray/shop/files/large.blocks";
    assert_eq!(sh(&pair.b.state, blocks), "stray");
    pair.a.run("resync file:large").exits(0);
    pair.a.run("journal end file:large").exits(0);
    pair.a.sh("printf unjournaled 1<>large");
    pair.a.run("journal start file:large").exits(0);
    pair.assert_equal();
    assert_eq!(inode(&large), first_inode);
    assert!(!pair.b.log().contains("disk-full"));
}

#[test]
fn a_file_that_has_grown_needs_room_for_its_growth_only_once() {
    let mut pair = Pair::configured("");
    memory_disk(&pair.b.tree, 24);
    pair.a.sh("head -c 8M /dev/urandom >log");
    pair.start();
    pair.a.stop();
    pair.a.sh("head -c 13000001 /dev/urandom >>log");
    pair.a.start();
    pair.assert_equal();
}

/// Kills the backup as soon as it has begun to change `large`. False if it had finished by then.
fn kill_amid_the_patch(pair: &mut Pair, new: &[u8]) -> bool {
    let file = File::open(pair.b.tree.join("large")).unwrap();
    let has = |offset: usize| {
        let mut found = [0; 64];
        file.read_exact_at(&mut found, MIB + offset as u64).unwrap();
        found == new[offset..offset + 64]
    };
    let began = Instant::now();
    while !has(0) && !has(new.len() - 64) {
        assert!(began.elapsed() < patience(), "the file was never patched");
    }
    pair.b.kill();
    has(0) != has(new.len() - 64)
}

#[test]
fn a_patch_that_is_cut_short_is_finished_at_the_next_start_with_no_primary() {
    let mut pair = Pair::configured("");
    let disk = Disk::in_memory(FileSystem::Ext4, &pair.b.home, 256);
    sh(&pair.b.home, "mkdir tree state; sync -f .");
    pair.a.sh("head -c 14M /dev/urandom >large; ln large link");
    pair.start();
    let large = pair.a.tree.join("large");
    let overwrite = |new: &[u8]| {
        let file = File::options().write(true).open(&large).unwrap();
        file.write_all_at(new, MIB).unwrap();
    };
    for (is_whole_tree, loses_power) in [(true, false), (true, true), (false, false), (false, true)]
    {
        until_true("a kill has torn the file", || {
            let new = noise(12 << 20);
            let mut resync = None;
            if is_whole_tree {
                pair.a.stop();
                overwrite(&new);
                pair.a.sh("date +%N >small");
                pair.a.launch("run");
            } else {
                pair.a.run("spill file:large").exits(0);
                overwrite(&new);
                resync = Some(Running::start(&mut pair.b.command("resync file:large")));
            }
            let was_torn = kill_amid_the_patch(&mut pair, &new);
            drop(resync);
            pair.a.until_up();
            pair.a.stop();
            if loses_power {
                // So that the disk has some of the blocks, and not just none.
                sh(&pair.b.home, "sync tree/large");
                disk.cut_power();
                disk.unmount();
                disk.mount();
            }
            pair.b.start();
            let listing = "ls -A; cksum large link small 2>&1 || true";
            let wanted = pair.a.sh(listing);
            until_true("the backup has recovered", || pair.b.sh(listing) == wanted);
            pair.a.start();
            pair.assert_equal();
            sh(&pair.b.state, "rm -rf saved/2*");
            was_torn
        });
    }
    assert!(!pair.b.log().contains("backup-changed"));
}

#[test]
fn a_recovery_needs_no_room_for_a_second_copy_of_a_new_file() {
    let mut pair = Pair::configured("");
    memory_disk(&pair.b.tree, 12);
    pair.start();
    pair.b.run("pause").exits(0);
    pair.a
        .sh("head -c 8M /dev/urandom >upload; head -c 8M /dev/urandom >too-much");
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    // The second file keeps the backup from recording the first.
    pair.b.run("resume").exits(0);
    pair.b.until_problem("disk-full", "");
    pair.a.sh("rm too-much");
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    pair.b.kill();
    pair.b.start();
    pair.a.wait();
    assert_eq!(pair.b.sh("cksum ./*"), pair.a.sh("cksum ./*"));
}

#[test]
fn a_copy_shows_how_far_it_has_got() {
    let mut pair = Pair::configured("copy_rate = '4MiB'");
    pair.a.sh("head -c 20M /dev/urandom >large");
    pair.a.start();
    pair.b.start();
    until_true("the primary has an estimate", || {
        let copy = pair.a.figure("copy");
        copy["total_bytes"] == 20 * MIB && copy["remaining_seconds"].is_u64()
    });
    pair.assert_equal();
    assert!(pair.a.figure("copy").is_null());
}

#[test]
fn a_copy_ends_however_often_the_backup_is_restarted_and_whatever_becomes_of_its_files() {
    let mut pair = Pair::configured("copy_rate = '4MiB'");
    let mut rng = seeded();
    write_small_files(&pair.a.tree, 300);
    pair.a
        .sh("head -c 12M /dev/urandom >large; cp d1/f100 busy");
    pair.a.start();
    let staged = |pair: &Pair| {
        let script = "du -sk .twinlog-* 2>/dev/null | cut -f 1 || true";
        pair.b.sh(script).trim().parse::<u64>().unwrap_or(0) << 10
    };
    // Each attempt is cut short after a fraction of the large file.
    let copy_in_bits = |pair: &mut Pair, rng: &mut fastrand::Rng| {
        let is_done = |pair: &Pair| pair.b.sh("cksum large || true") == pair.a.sh("cksum large");
        let sent = pair.sandbox.wire_bytes();
        let mut attempts = 0;
        while !is_done(pair) {
            attempts += 1;
            assert!(attempts < 20, "the copy does not get on");
            let before = pair.sandbox.wire_bytes();
            pair.b.start();
            until_true("it has had its share", || {
                pair.sandbox.wire_bytes() > before + 3 * MIB && staged(pair) > 0 || is_done(pair)
            });
            if rng.bool() {
                pair.b.stop();
            } else {
                pair.b.kill();
            }
            pair.a.sh("date +%N >>busy; rm -f $(ls d2/* | head -1)");
        }
        println!(
            "{attempts} attempts, {} bytes",
            pair.sandbox.wire_bytes() - sent
        );
        assert!(attempts > 1);
        pair.b.start();
        pair.assert_equal();
        pair.b.stop();
    };
    copy_in_bits(&mut pair, &mut rng);
    pair.a.stop();
    pair.a.sh("head -c 10M /dev/urandom 1<>large");
    pair.a.start();
    copy_in_bits(&mut pair, &mut rng);
}

/// One change to a few files that are large enough to be patched.
fn random_change(rng: &mut fastrand::Rng) -> String {
    let [file, other] = [(); 2].map(|()| format!("f{}", rng.u8(..5)));
    let offset = rng.u32(..1 << 20);
    let length = rng.u32(1..200_000);
    let write =
        "dd if=/dev/urandom status=none conv=notrunc oflag=seek_bytes count=1 iflag=fullblock";
    let change = match rng.u8(..10) {
        0 => format!("fallocate -p -o {offset} -l {length} {file}"),
        1 => format!("truncate -s {} {file}", offset + length),
        2 => format!("mv {file} moving; mv {other} {file}; mv moving {other}"),
        3 => format!("ln -f {file} {other}"),
        4 => format!("cp {file} new; mv new {file}"),
        5 => format!("chmod {:o} {file}", rng.u16(..0o7777)),
        6 => format!("rm {file}; head -c 1M /dev/urandom >{file}"),
        _ => format!("{write} of={file} bs={length} seek={offset}"),
    };
    format!("({change}) 2>/dev/null || true\n")
}

#[test]
fn patches_are_exact_whatever_has_changed_and_whenever_the_backup_is_killed() {
    let mut pair = Pair::configured("");
    let mut rng = seeded();
    pair.a
        .sh("for n in 0 1 2 3 4; do head -c 1M /dev/urandom >f$n; done");
    pair.start();
    for _ in 0..sized(6, 100) {
        let [unseen, meanwhile] =
            [(); 2].map(|()| (0..6).map(|_| random_change(&mut rng)).collect::<String>());
        if rng.bool() {
            pair.a.stop();
        } else {
            pair.a.kill();
            pair.a.run("release").exits(0);
        }
        pair.a.sh(&unseen);
        pair.a.start();
        let writer = Running::start(&mut shell(&pair.a.tree, &meanwhile));
        let_run(&mut rng, 300);
        crash_and_restart(&mut pair.b, &mut rng);
        writer.finish();
        pair.assert_equal();
    }
    let log = pair.b.log();
    assert!(!log.contains("backup-changed") && !log.contains("object-held"));
}

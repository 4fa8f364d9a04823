//! `kill -9` and power cuts, at moments that nobody chose.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use fastrand::Rng;

use rig::disk::Disk;
use rig::mix::{CONTENT, Mix, RENAMES};
use rig::pair::{Node, Pair};
use rig::process::{Outcome, Running, command, sh, shell};
use rig::tree::write_small_files;
use rig::{seeded, until_true};

/// Not a wait for anything: it picks the moment.
pub(super) fn let_run(rng: &mut Rng, most_millis: u64) {
    std::thread::sleep(Duration::from_micros(rng.u64(..most_millis * 1000)));
}

/// Sometimes it kills the next daemon too, in the middle of its recovery.
pub(super) fn crash_and_restart(node: &mut Node, rng: &mut Rng) {
    node.kill();
    while rng.u8(..3) == 0 {
        node.launch("run");
        let_run(rng, 100);
        node.kill();
    }
    node.start();
}

fn crash_either(pair: &mut Pair, rng: &mut Rng) {
    crash_and_restart(if rng.bool() { &mut pair.a } else { &mut pair.b }, rng);
}

/// Each round has five kills under the random mix, and must end with equal trees.
pub(super) fn kill_either_amid_the_mix(pair: &mut Pair, rounds: usize, rng: &mut Rng) {
    for _ in 0..rounds {
        let mix = Mix::start(&pair.a.tree, &[RENAMES, CONTENT], rng);
        for _ in 0..5 {
            mix.advance(rng.usize(..1000));
            crash_either(pair, rng);
        }
        mix.finish();
        pair.assert_equal();
    }
    assert!(!pair.b.log().contains("backup-changed"));
}

#[test]
fn either_daemon_may_be_killed_amid_every_kind_of_change() {
    kill_either_amid_the_mix(&mut Pair::running(), rig::sized(3, 5), &mut seeded());
}

/// Each round has five kills. The backup must have needed no copy but its first, before or meanwhile.
pub(super) fn kill_the_backup_amid_renames(pair: &mut Pair, rounds: usize, rng: &mut Rng) {
    for _ in 0..rounds {
        let mix = Mix::start(&pair.a.tree, &[RENAMES], rng);
        for _ in 0..5 {
            mix.advance(rng.usize(..1500));
            crash_and_restart(&mut pair.b, rng);
        }
        mix.finish();
        pair.assert_equal_by_journal();
    }
}

#[test]
fn a_backup_killed_amid_renames_recovers_from_its_own_journal() {
    kill_the_backup_amid_renames(&mut Pair::running(), rig::sized(2, 4), &mut seeded());
}

#[test]
fn either_daemon_may_be_killed_during_the_first_copy() {
    let mut pair = Pair::configured("copy_rate = '4MiB'");
    let mut rng = seeded();
    write_small_files(&pair.a.tree, 4000);
    pair.a
        .sh("mkdir a; cp -r d1 a/b; head -c 3M /dev/urandom >c");
    pair.a.start();
    pair.b.start();
    let mix = Mix::start(&pair.a.tree, &[RENAMES, CONTENT], &mut rng);
    for _ in 0..12 {
        pair.b.until_problem("syncing", "");
        let_run(&mut rng, 400);
        crash_either(&mut pair, &mut rng);
        if pair.b.tree.join("d1").exists() {
            break;
        }
    }
    pair.a.wait();
    mix.finish();
    assert!(pair.assert_equal().objects() > 4000);
}

#[test]
fn a_dead_mount_clears_by_itself_and_writes_without_a_daemon_are_found() {
    let mut pair = Pair::configured("");
    pair.a
        .sh("echo early >early; echo same >edited; mkdir dir; echo x >dir/moved");
    pair.start();
    let script = "while echo line; do :; done >>log 2>/dev/null";
    let writer = Running::start(&mut shell(&pair.a.tree, script));
    until_true("the log arrives", || pair.b.tree.join("log").exists());
    pair.a.kill();
    writer.finish();
    pair.a.start();
    pair.assert_equal();
    assert_eq!(pair.sandbox.mounts().len(), 2);

    pair.a.stop();
    pair.a.sh(
        "touch -r edited ../time; echo SAME >edited; touch -r ../time edited
               rm early; mv dir renamed; ln renamed/moved linked; echo late >late",
    );
    pair.a.start();
    pair.assert_equal();
    assert_eq!(pair.b.sh("cat edited late linked"), "SAME\nlate\nx\n");
}

/// Cuts the primary's power and the backup's in turn, under the random mix. `disks` are in that order.
pub(super) fn cut_power_in_turn(pair: &mut Pair, disks: &[Disk; 2], cuts: usize, rng: &mut Rng) {
    for cut in 0..cuts {
        let mix = Mix::start(&pair.a.tree, &[RENAMES, CONTENT], rng);
        mix.advance(rng.usize(100..3000));
        let node = if cut % 2 == 0 {
            &mut pair.a
        } else {
            &mut pair.b
        };
        let disk = &disks[cut % 2];
        node.kill();
        disk.cut_power();
        drop(mix);
        disk.unmount();
        disk.mount();
        node.start();
        pair.assert_equal();
    }
}

#[test]
fn either_node_may_lose_power() {
    let mut pair = Pair::configured("");
    let disks = [&pair.a, &pair.b].map(|node| Disk::new(&node.home, 1024));
    for node in [&pair.a, &pair.b] {
        sh(&node.home, "mkdir tree state; sync -f .");
    }
    pair.a.sh("echo kept >kept; sync -f .");
    pair.start();
    cut_power_in_turn(&mut pair, &disks, 8, &mut seeded());
}

fn sqlite_survives_the_primary(journal_mode: &str) {
    let mut pair = Pair::running();
    let mut rng = seeded();
    let setup = format!(
        "PRAGMA journal_mode = {journal_mode};
         CREATE TABLE orders (id INTEGER PRIMARY KEY, tag, body);
         CREATE INDEX by_tag ON orders (tag);
         CREATE TABLE total (orders, commits); INSERT INTO total VALUES (0, 0);"
    );
    let transaction = "PRAGMA wal_autocheckpoint = 50; BEGIN;
        INSERT INTO orders (tag, body) SELECT random(), randomblob(900) FROM generate_series(1, 9);
        DELETE FROM orders WHERE id IN (SELECT id FROM orders ORDER BY tag DESC LIMIT 6);
        UPDATE total SET orders = orders + 3, commits = commits + 1; COMMIT;\n";
    let database = pair.a.tree.join("shop.db");
    Outcome::of(command("sqlite3").arg(&database).arg(setup)).exits(0);

    let mut commits = 0;
    for _ in 0..if rig::is_thorough() { 20 } else { 6 } {
        pair.a.wait();
        let mut sqlite = command("sqlite3");
        sqlite.arg("-bail").arg(&database).stdin(Stdio::piped());
        let mut writer = Running::start(sqlite.stdout(Stdio::null()).stderr(Stdio::null()));
        let mut input = writer.0.stdin.take().unwrap();
        // The pipe holds only so much, so most of these have been committed on return.
        input.write_all(transaction.repeat(300).as_bytes()).unwrap();
        let feeder =
            std::thread::spawn(move || while input.write_all(transaction.as_bytes()).is_ok() {});
        pair.a.wait();
        let_run(&mut rng, 100);
        assert_eq!(writer.exited(), None);
        pair.a.kill();
        drop(writer);
        feeder.join().unwrap();

        pair.b.until_problem("peer-lost", "");
        until_true("the backup has drained", || {
            pair.b.figure("unapplied_entries") == 0
        });
        // SQLite must write to recover, and the backup is read-only.
        let verdict = sh(
            pair.sandbox.top(),
            "rm -rf copy; cp -r beta/tree copy; sqlite3 copy/shop.db 'PRAGMA integrity_check' \
             'SELECT orders = (SELECT count(*) FROM orders) FROM total' 'SELECT commits FROM total'",
        );
        let now: u64 = verdict
            .strip_prefix("ok\n1\n")
            .expect(&verdict)
            .trim()
            .parse()
            .unwrap();
        assert!(now > commits, "no new commit has arrived");
        commits = now;
        pair.a.start();
    }
    pair.assert_equal();
}

#[test]
fn sqlite_with_a_write_ahead_log_is_sound_on_the_backup_after_each_kill() {
    sqlite_survives_the_primary("WAL");
}

#[test]
fn sqlite_with_a_rollback_journal_is_sound_on_the_backup_after_each_kill() {
    sqlite_survives_the_primary("DELETE");
}

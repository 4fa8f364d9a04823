//! A clean restart of the primary costs what has changed meanwhile, and the backup can take over throughout.

use std::process::Command;

use rig::ledger::{PATHS, SCHEMA, Shop};
use rig::mix::{CONTENT, Mix, RENAMES};
use rig::pair::{Node, Pair};
use rig::postgres::Databases;
use rig::process::{Outcome, sh};
use rig::scribbler::Scribbler;
use rig::tree::{Tree, write_small_files};
use rig::{seeded, sized, until_true};

pub(super) const DRY_RUN: &str = "failover --force --dry-run";

/// Runs `work`, and meanwhile `dry_run` again and again. Only a primary that works may be in its way.
pub(super) fn while_able_to_take_over(mut dry_run: Command, work: impl FnOnce()) {
    let (working, ended) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let pause = std::time::Duration::from_millis(10);
            while ended.recv_timeout(pause) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                let outcome = Outcome::of(&mut dry_run);
                if outcome.code != Some(0) {
                    outcome.says("it is a working primary");
                }
            }
        });
        work();
        drop(working);
    });
}

/// The bytes on the wire from a stop, after which `script` runs, until the backup has caught up.
fn bytes_of_a_restart(pair: &mut Pair, script: &str) -> u64 {
    pair.a.wait();
    let before = pair.sandbox.wire_bytes();
    pair.a.stop();
    pair.a.sh(script);
    pair.a.start();
    pair.a.wait();
    pair.sandbox.wire_bytes() - before
}

#[test]
fn what_a_restart_sends_does_not_grow_with_the_tree() {
    let mut pair = Pair::configured("");
    write_small_files(&pair.a.tree, 300);
    pair.start();
    let change = "echo more >>d0/f1; touch d1/new$RANDOM; mv d2 moved; mv moved d2";
    let small = [":", change].map(|script| bytes_of_a_restart(&mut pair, script));
    assert_eq!(pair.b.copies(), 2, "the first, and one for the change");

    pair.a.stop();
    pair.a.sh(&format!(
        "mkdir many; cd many; seq -f 'a-name-of-the-length-that-uploads-have-%g' {} | xargs touch",
        sized(5000, 100_000)
    ));
    pair.a.start();
    let large = [":", change].map(|script| bytes_of_a_restart(&mut pair, script));
    println!("bytes with no change and with one: {small:?}, and in the large tree {large:?}");
    // The nodes' handshakes and reports vary by more than the tree adds.
    assert!(large[0] < small[0] + 100_000 && large[1] < small[1] + 100_000);
    assert_eq!(pair.b.copies(), 4);
    pair.assert_equal();
}

#[test]
fn a_stop_or_a_reboot_copies_nothing_whatever_was_done_just_before() {
    let mut pair = Pair::configured("start_journaling = ['file:**/*.txt']\nexclude = []");
    pair.start();
    // The backup knows `d` only for what it has held.
    pair.a
        .sh("mkdir d; echo 1 | tee d/a.txt >b.txt; rm d/a.txt");
    let mut open = std::fs::File::create(pair.a.tree.join("log.txt")).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(
            move || {
                while std::io::Write::write_all(&mut open, b"line\n").is_ok() {}
            },
        );
        until_true("the log arrives", || pair.b.tree.join("log.txt").exists());
        pair.a.stop();
        writer.join().unwrap();
    });
    pair.a.start();
    pair.a.sh("mv d e; echo 2 >e/c.txt");
    pair.a.stop();
    pair.sandbox.reboot();
    pair.a.start();
    pair.a.until_role("primary");
    pair.a.sh("echo 3 >>b.txt");
    pair.a.wait();
    let all = "find . -mindepth 1 | sort; cksum b.txt log.txt e/c.txt";
    assert_eq!(pair.b.sh(all), pair.a.sh(all));
    pair.b.assert_never_mended("files");

    // Other rules call for a resync, though no file has changed.
    pair.edit_config("[]", "['file:b.txt']");
    pair.restart();
    pair.a.sh("echo 4 >b.txt");
    pair.edit_config("['file:b.txt']", "[]");
    pair.restart();
    assert_eq!(pair.b.sh("cat b.txt"), "4\n");
}

#[test]
fn each_kind_of_change_to_a_stopped_primary_is_found_by_itself() {
    let mut pair = Pair::configured("");
    pair.a.sh("mkdir -p d/e; echo same >d/e/file");
    pair.start();
    for script in [
        "touch -r d/e/file ../time; echo SAME >d/e/file; touch -r ../time d/e/file",
        "chmod 700 .",
        "ln d/e/file d/link",
        "cp -a d/e/file ../new; mv ../new d/link",
        "rm d/link",
    ] {
        bytes_of_a_restart(&mut pair, script);
        pair.assert_equal();
    }
    // The record of a stop vouches for that stop alone.
    bytes_of_a_restart(&mut pair, ":");
    pair.a.sh("echo unrecorded >late");
    pair.a.kill();
    pair.a.start();
    pair.assert_equal();
}

#[test]
fn a_failover_is_accepted_throughout_restarts_under_load() {
    let mut pair = Databases::configured(&format!("{PATHS}\ncopy_rate = '1MiB'"), SCHEMA);
    pair.a
        .sh("head -c 1M /dev/urandom >../written; mv ../written .");
    pair.start();
    let scribbler = Scribbler::start(&pair.a.tree.join("written"));
    let shop = Shop::open_on(&[(&pair.a.tree, &pair.primary)]);
    while_able_to_take_over(pair.b.command(DRY_RUN), || {
        for _ in 0..sized(1, 10) {
            shop.until_more(10);
            pair.a.stop();
            shop.until_more(10);
            // A primary that works refuses any failover, so this one goes again during the resync.
            pair.a.sh("head -c 5M /dev/urandom 1<>written");
            pair.a.start();
            pair.b.until_problem("syncing", "copying from the primary");
            pair.a.stop();
            pair.b.run(DRY_RUN).exits(0);
            pair.a.start();
            pair.a.wait();
        }
    });
    shop.close();
    drop(scribbler);
    pair.assert_equal();
    pair.pair.assert_equal();
}

#[test]
fn the_primary_may_be_stopped_amid_every_kind_of_change() {
    let mut pair = Pair::running();
    let mut rng = seeded();
    for _ in 0..sized(2, 25) {
        pair.a.sh("find . -mindepth 1 -delete");
        let mix = Mix::start(&pair.a.tree, &[RENAMES, CONTENT], &mut rng);
        mix.advance(rng.usize(..500));
        pair.a.stop();
        pair.b.run(DRY_RUN).exits(0);
        pair.a.start();
        mix.advance(rng.usize(..500));
        mix.finish();
        pair.assert_equal();
    }
    assert!(!pair.b.log().contains("backup-changed"));
}

/// Has a large file written while the primary's daemon is stopped, and returns while that is being copied.
fn restart_into_a_long_resync(pair: &mut Pair) {
    pair.a.sh("head -c 20M /dev/urandom >big");
    pair.a.start();
    pair.b.until_problem("syncing", "copying from the primary");
}

fn loss_seconds(node: &Node) -> f64 {
    node.status()["failover_loss_seconds"].as_f64().unwrap()
}

#[test]
fn until_its_resync_is_complete_a_backup_takes_over_as_of_the_stop() {
    let mut pair = Databases::configured(&format!("{PATHS}\ncopy_rate = '1MiB'"), SCHEMA);
    pair.a.sh("echo old >big");
    pair.start();
    pair.primary.sql("INSERT INTO orders (name) VALUES ('old')");
    pair.a.wait();
    let before = Tree::read(&pair.b.tree);
    pair.a.stop();
    let stopped = std::time::Instant::now();
    pair.primary.sql("INSERT INTO orders (name) VALUES ('big')");
    restart_into_a_long_resync(&mut pair);
    pair.a.sh("echo later >later");
    for node in [&pair.a, &pair.b] {
        let at_least = stopped.elapsed().as_secs_f64();
        assert!(loss_seconds(node) >= at_least);
    }
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    pair.a.kill();

    let failover = pair.b.run("failover --force --yes").exits(0);
    failover.says("since the primary's daemon was last stopped");
    before.assert_same(&Tree::read(&pair.b.tree));
    assert_eq!(pair.backup.sql("SELECT name FROM orders"), "old");

    pair.a.start();
    let saved = pair.a.run("rejoin --yes --json").exits(0).json()["saved_in"].take();
    let saved = std::path::Path::new(saved.as_str().unwrap());
    let kept = sh(
        saved,
        "cd shop; cat files/later; wc -c <files/big; grep -c big tables/*.orders.csv",
    );
    assert_eq!(kept, format!("later\n{}\n1\n", 20 << 20));
}

#[test]
fn a_synchronous_write_that_a_failover_would_go_back_past_waits_until_delivery_is_degraded() {
    let mut pair = Pair::configured("delivery = 'sync'\nsync_timeout = '1s'\ncopy_rate = '1MiB'");
    pair.start();
    pair.a.stop();
    restart_into_a_long_resync(&mut pair);
    pair.a.sh("echo paid >order; sync order");
    pair.a.run("status").exits(3).says("sync-degraded");
    pair.a.kill();
    pair.b
        .run(DRY_RUN)
        .exits(0)
        .says("since the primary's daemon was last stopped");
}

#[test]
fn a_migration_around_a_stop_is_in_doubt_only_if_it_was_open_across_that() {
    let mut pair = Databases::running("", SCHEMA);
    pair.a.stop();
    // The backup's own dump waits for this, and so does any verification.
    pair.backup.tamper("CREATE TABLE own (n int)");
    let mut reader = pair.backup.session();
    reader.run("SET twinlog.unfenced = on; SET default_transaction_read_only = off");
    reader.run("BEGIN; LOCK own");
    pair.primary.sql("CREATE TABLE later (id int PRIMARY KEY)");
    pair.a.start();
    pair.backup
        .until_sql("SELECT to_regclass('later')", "later");
    pair.a.stop();
    pair.b.run(DRY_RUN).exits(0);

    pair.a.start();
    let mut open = pair.primary.session();
    open.run("BEGIN; CREATE VIEW slow AS SELECT 1");
    pair.primary.sql("CREATE VIEW quick AS SELECT 1");
    pair.backup
        .until_sql("SELECT to_regclass('quick')", "quick");
    pair.a.stop();
    open.run("COMMIT");
    pair.a.start();
    pair.backup.until_sql("SELECT to_regclass('slow')", "slow");
    pair.a.stop();
    pair.b.run(DRY_RUN).exits(5).says("two migrations");
}

#[test]
fn a_stop_amid_a_copy_of_tables_is_clean() {
    let schema = "CREATE TABLE large AS SELECT repeat('x', 1000) FROM generate_series(1, 20000)";
    let mut pair = Databases::configured(&format!("{PATHS}\ncopy_rate = '1MiB'"), schema);
    pair.b.start();
    for _ in 0..3 {
        pair.a.start();
        until_true("the table is on its way", || {
            pair.a.figure("copy")["done_bytes"].as_u64() > Some(0)
        });
        pair.a.stop();
    }
    assert!(!pair.a.log().contains("unprotected"));
}

//! A node that must take no writes takes none without its daemon either, and a takeover can be given up.

use rig::disk::Disk;
use rig::ledger;
use rig::pair::Pair;
use rig::process::sh;

use super::{add_hooks, assert_fenced, assert_files_fenced, assert_same, hooks_run};

#[test]
fn a_backup_and_a_deposed_primary_stay_read_only_through_a_stop_a_release_and_a_boot() {
    let mut pair = ledger::pair("");
    pair.b.stop();
    assert_fenced(&pair.b, &pair.backup);
    pair.b.run("release").exits(0).says("takes no writes");
    assert_fenced(&pair.b, &pair.backup);
    // As the changelog has it, for a disk that is to be unmounted.
    sh(&pair.b.home, "umount tree");
    assert!(!pair.sandbox.mounts().contains(&pair.b.tree));
    assert_eq!(pair.b.run("fence --json").exits(0).json()["fenced"], true);
    assert_fenced(&pair.b, &pair.backup);
    pair.b.start();
    pair.a.wait();

    pair.a.stop();
    assert_eq!(pair.a.run("fence --json").exits(0).json()["fenced"], false);
    pair.a.sh("echo 1 >file");
    pair.b.run("failover --force --yes").exits(0);
    pair.a.start();
    pair.a.until_problem("fenced", "twinlog rejoin");
    pair.a.stop();
    assert_fenced(&pair.a, &pair.primary);
    pair.a.run("release").exits(0).says("takes no writes");
    assert_fenced(&pair.a, &pair.primary);
    pair.a.start();
    pair.a.run("rejoin --yes").exits(0);
    assert_same(&pair);
}

#[test]
fn a_takeover_that_was_a_mistake_is_given_up_and_the_old_primary_never_stops() {
    let mut pair = ledger::pair("");
    add_hooks(&pair, &["stop", "start"], "1m");
    pair.restart();
    pair.sandbox.set_link(false);
    pair.b.run("failover --force --yes").exits(0);
    pair.b.sh("echo astray >astray");
    pair.backup
        .sql("INSERT INTO orders (name) VALUES ('astray')");
    pair.b.run("demote --yes").exits(0);
    pair.a.sh("echo 1 >one");
    pair.primary.sql("INSERT INTO orders (name) VALUES ('one')");
    pair.sandbox.set_link(true);
    pair.b.until_problem("fenced", "twinlog rejoin");
    let saved = pair.b.run("rejoin --yes --json").exits(0).json()["saved_in"].take();
    let search = "cd shop; cat files/astray; grep -c astray tables/*.orders.csv";
    assert_eq!(sh(saved.as_str().unwrap().as_ref(), search), "astray\n1\n");
    assert_same(&pair);
    assert_eq!(
        pair.b.sh("ls") + &pair.backup.sql("SELECT name FROM orders"),
        "one\none"
    );
    assert_eq!(pair.a.status()["takes_writes"], true);
    assert!(
        hooks_run(&pair)
            .iter()
            .all(|hook| hook.split(' ').nth(1) == Some("beta"))
    );

    pair.switch_over();
    pair.primary.sql("INSERT INTO orders (name) VALUES ('two')");
    assert_same(&pair);
}

#[test]
fn a_failover_that_is_refused_leaves_a_paused_backup_paused() {
    let mut pair = Pair::configured("");
    add_hooks(&pair, &["fence"], "1m");
    pair.a.sh("echo old >file");
    pair.start();
    pair.b.run("spill file:file").exits(0);
    pair.b.run("pause").exits(0);
    pair.a.sh("echo 1 >later");
    rig::until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    let assert_paused = |pair: &Pair| {
        pair.b.until_problem("paused", "resume");
        assert_eq!(pair.b.sh("ls"), "file\n");
        assert_files_fenced(&pair.b);
    };
    pair.b.run("failover --yes").exits(5);
    assert_paused(&pair);
    pair.a.kill();
    pair.b
        .run("failover --yes")
        .exits(5)
        .says("--accept-incomplete");
    assert_paused(&pair);
    super::set_hook(&pair, "fence", "exit 1");
    pair.b.run("failover --accept-incomplete --yes").exits(1);
    assert_paused(&pair);
    pair.a.start();
    pair.b.stop();
    pair.b.start();
    assert_paused(&pair);
}

#[test]
fn a_third_node_that_comes_back_does_not_follow_a_takeover_that_is_being_given_up() {
    let mut pair = Pair::configured("");
    let mut gamma = pair.add_third("");
    gamma.start();
    pair.start();
    gamma.stop();
    pair.sandbox.set_link(false);
    pair.b.run("failover --force --yes").exits(0);
    pair.b.run("demote --yes").exits(0);
    pair.sandbox.set_link(true);
    gamma.start();
    pair.b.until_problem("fenced", "twinlog rejoin");
    pair.b.run("rejoin --yes").exits(0);
    pair.a.sh("echo 1 >file");
    pair.assert_equal();
    assert_eq!(gamma.sh("cat file"), "1\n");
}

#[test]
fn a_disk_that_comes_late_in_a_boot_leaves_no_node_writable() {
    let mut pair = Pair::configured("");
    let disk = Disk::new(&pair.a.tree, 16);
    pair.start();
    pair.a.sh("echo 1 >file");
    pair.a.wait();
    pair.a.stop();
    disk.unmount();
    pair.sandbox.reboot();
    pair.a.failed_start().exits(5).says("is its disk mounted?");
    pair.a.run("release");
    assert_eq!(pair.a.run("is-primary").code, Some(3));
    disk.mount();
    assert_eq!(pair.a.run("fence --json").exits(0).json()["fenced"], true);
    assert_files_fenced(&pair.a);

    disk.unmount();
    pair.b.run("failover --force --yes").exits(0);
    pair.a.start();
    pair.a.until_problem("fenced", "twinlog rejoin");
    disk.mount();
    rig::until_true("the disk is fenced", || {
        pair.a.sh("ls file; test -w . || echo fenced") == "file\nfenced\n"
    });
    pair.a.run("rejoin --yes").exits(0);
    pair.b.sh("echo 2 >file");
    pair.b.wait();
    assert_eq!(pair.a.sh("cat file"), "2\n");
}

#[test]
fn a_paused_backup_that_must_scan_for_strays_takes_over() {
    let mut pair = Pair::configured("");
    pair.b.wrapper = &["setpriv", "--bounding-set=-dac_read_search"];
    pair.start();
    pair.b.run("status").says("unwatched");
    pair.b.run("pause").exits(0);
    pair.a.sh("echo 1 >file");
    pair.b.until_safe();
    pair.a.kill();
    pair.b.run("failover --force --yes").exits(0);
    assert_eq!(pair.b.sh("cat file"), "1\n");
}

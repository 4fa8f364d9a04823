//! Several backups, cascades, and groups that take snapshots.

use rig::pair::Pair;
use rig::postgres::{Databases, Server};
use rig::tree::Tree;
use rig::until_true;

const PATH: &str = "path = { alpha = 'alpha/tree', beta = 'beta/tree' }";

#[test]
fn a_cascade_is_fed_by_its_backup_in_its_own_commit_mode_and_outlasts_it() {
    let mut pair = Databases::configured(
        &format!("{PATH}\ncommit_mode = {{ gamma = 'delayed' }}\nauto_repair = false"),
        "",
    );
    pair.primary.fill_small_pgbench();
    let third = Server::create(&pair.sandbox, 5434, "");
    let mut gamma = pair.add_third(", follows = 'beta'");
    pair.edit_config(
        "postgres = { ",
        &format!("postgres = {{ gamma = '{}', ", third.url()),
    );
    gamma.start();
    pair.start();
    let until_fed_by = |pair: &Databases, feeder: &str| {
        until_true("gamma has that feeder", || {
            pair.a.status()["groups"][0]["backups"][1]["fed_by"] == feeder
        });
    };
    until_fed_by(&pair, "beta");
    let load = pair.primary.pgbench();
    pair.a.sh("echo 1 >file");
    let whole = "SELECT (SELECT sum(tbalance) FROM pgbench_tellers) = (SELECT coalesce(sum(delta), 0) FROM pgbench_history)";
    for _ in 0..10 {
        gamma.wait();
        assert_eq!(third.sql(whole), "t");
    }
    pair.b.kill();
    until_fed_by(&pair, "alpha");
    pair.a.sh("echo 2 >file");
    until_true("gamma goes on", || gamma.sh("cat file") == "2\n");
    gamma.run("audit --all").exits(4).says("beta");
    pair.b.start();
    until_fed_by(&pair, "beta");
    drop(load);
    pair.until_quiet();
    pair.assert_equal_by_journal();
    gamma.assert_never_mended("tables");
    assert!(third.dump() == pair.primary.dump());

    gamma.tamper("echo 3 >file");
    let report = pair.b.run("audit --all --repair --json").exits(0).json();
    assert_eq!(report["findings"].as_array().unwrap().len(), 1);
    assert_eq!(report["findings"][0]["node"], "gamma");
    Tree::read(&pair.b.tree).assert_same(&Tree::read(&gamma.tree));
}

#[test]
fn a_frozen_or_spilling_backup_holds_the_other_up_in_nothing() {
    let mut pair = Pair::configured("journal_limit = '4MiB'");
    let mut gamma = pair.add_third("");
    gamma.start();
    pair.start();
    pair.a.sh("echo 1 >file");
    pair.a.run("spill file:file --backup gamma").exits(0);
    let states = pair.b.object("file:file")["backups"].take();
    assert_eq!(
        [&states[0]["state"], &states[1]["state"]],
        ["active", "spilling"]
    );
    gamma.daemon().signal(nix::sys::signal::Signal::SIGSTOP);
    for _ in 0..20 {
        let sum = pair.a.sh("head -c 1M /dev/urandom >file; cksum file");
        until_true("beta has it", || pair.b.sh("cksum file") == sum);
    }
    gamma.daemon().signal(nix::sys::signal::Signal::SIGCONT);
    pair.b.run("activate file:file").exits(0);
    until_true("beta has heard that gamma is well", || {
        pair.b.run("status").code == Some(0)
    });
    pair.assert_equal_by_journal()
        .assert_same(&Tree::read(&gamma.tree));
}

#[test]
fn snapshots_need_no_mount_and_no_slot_and_bring_only_differences() {
    let settings = format!("{PATH}\ncapture = 'snapshot'\nrefresh_every = '1h'");
    let mut pair = Databases::configured(&settings, "");
    pair.primary.configure("wal_level = replica");
    pair.primary.stop(nix::sys::signal::Signal::SIGINT);
    pair.primary.start();
    pair.primary.fill_small_pgbench();
    pair.a
        .sh("head -c 16M /dev/urandom >large; mkdir d; echo 1 | tee d/file >gone");
    pair.start();
    assert!(!pair.sandbox.mounts().contains(&pair.a.tree));
    pair.a.sh("echo new 1<>large; mv d e; rm gone");
    pair.primary
        .sql("UPDATE pgbench_accounts SET filler = 'new' WHERE aid = 1");
    assert_eq!(pair.b.sh("ls"), "d\ngone\nlarge\n");
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    let before = pair.sandbox.wire_bytes();
    pair.a.run("refresh").exits(0);
    assert!(pair.sandbox.wire_bytes() - before < 400_000);
    Tree::read(&pair.a.tree).assert_same(&Tree::read(&pair.b.tree));
    assert!(pair.primary.dump() == pair.backup.dump());

    pair.edit_config("'1h'", "'100ms'");
    pair.restart();
    let load = pair.primary.pgbench();
    let sums = "SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT coalesce(sum(delta), 0) FROM pgbench_history)";
    let mut seen = std::collections::HashSet::new();
    until_true("several snapshots have arrived", || {
        let row = pair.backup.sql(sums);
        let (accounts, history) = row.split_once('|').unwrap();
        assert_eq!(accounts, history);
        seen.insert(row);
        seen.len() > 3
    });
    drop(load);
    pair.until_quiet();
    pair.assert_equal();
    pair.a.run("status").exits(0);
}

#[test]
fn a_group_may_change_between_snapshots_and_a_journal() {
    let mut pair = Databases::running(PATH, "CREATE TABLE items (id int)");
    for (old, new) in [
        ("path =", "capture = 'snapshot'\npath ="),
        ("'snapshot'", "'journal'"),
    ] {
        pair.a.sh("date +%N >>file");
        pair.primary.sql("INSERT INTO items VALUES (1)");
        pair.edit_config(old, new);
        pair.restart();
        pair.a.sh("date +%N >>file");
        pair.primary.sql("INSERT INTO items VALUES (2)");
        pair.assert_equal();
        Tree::read(&pair.a.tree).assert_same(&Tree::read(&pair.b.tree));
        let slots = pair
            .primary
            .sql("SELECT count(*) FROM pg_replication_slots");
        assert_eq!(slots == "0", new.contains("snapshot"));
    }
}

#[test]
fn refresh_applies_what_waits_for_apply_every() {
    let mut pair = Pair::configured("apply_every = '1h'");
    pair.start();
    pair.a.sh("echo 1 >file");
    pair.a.run("wait --timeout 0.5").exits(3);
    pair.a.run("refresh").exits(0);
    assert_eq!(pair.b.sh("cat file"), "1\n");
}

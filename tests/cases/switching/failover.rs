use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;
use rig::ledger::{self, PATHS, SCHEMA, Shop};
use rig::pair::Pair;
use rig::postgres::{Databases, MODES};
use rig::{is_thorough, seeded, until_true};

use super::{
    add_hooks, add_http, assert_fenced, assert_files_fenced, assert_same, assert_same_files, get,
    hooks_run, set_hook,
};

/// Each round kills the primary's daemon and server under load, and has them rejoin.
fn kill_and_fail_over(settings: &str, is_lossless: bool) {
    let mut pair = ledger::pair(settings);
    let mut rng = seeded();
    for round in 0..rig::sized(2, 6) {
        let Databases {
            primary,
            backup,
            pair: nodes,
        } = &mut pair;
        let mut old = (&mut nodes.a, primary);
        let mut new = (&mut nodes.b, backup);
        if round % 2 == 1 {
            std::mem::swap(&mut old, &mut new);
        }
        old.0.sh("find . -type f -delete");
        old.1.sql("DELETE FROM orders");
        let shop = Shop::open_on(&[(&old.0.tree, old.1)]);
        let mut open = old.1.session();
        open.run("BEGIN; INSERT INTO orders (name) SELECT 'open' || n FROM generate_series(1, 2000) AS n");
        shop.until_more(if is_thorough() && round == 0 {
            2500
        } else {
            40
        });
        std::thread::sleep(Duration::from_millis(rng.u64(..100)));
        old.0.kill();
        old.1.stop(Signal::SIGQUIT);
        let ledger = shop.close();

        new.0.run("failover --force --yes").exits(0);
        let rows = ledger.assert_sound(&new.0.tree, new.1);
        if is_lossless {
            ledger.assert_kept(&new.0.tree, new.1);
        }
        let next: u64 = new
            .1
            .sql("SET synchronous_commit = local; SELECT nextval('orders_id_seq')")
            .parse()
            .unwrap();
        assert!(rows.values().all(|&id| id < next) && !rows.is_empty());
        println!("{} of {} rows have survived", rows.len(), ledger.rows.len());

        old.1.start();
        old.0.start();
        assert_fenced(old.0, old.1);
        old.0.run("rejoin --yes").exits(0);
        assert_same(&pair);
    }
}

#[test]
fn with_synchronous_delivery_a_dead_primary_takes_nothing_with_it_in_immediate_mode() {
    kill_and_fail_over(
        &format!("{}\ndelivery = 'sync'\nsync_timeout = 'never'", MODES[0]),
        true,
    );
}

#[test]
fn with_synchronous_delivery_a_dead_primary_takes_nothing_with_it_in_delayed_mode() {
    kill_and_fail_over(
        &format!("{}\ndelivery = 'sync'\nsync_timeout = '5m'", MODES[1]),
        true,
    );
}

#[test]
fn an_asynchronous_failover_leaves_whole_transactions_each_with_its_file() {
    MODES
        .into_iter()
        .for_each(|mode| kill_and_fail_over(mode, false));
}

#[test]
fn a_failover_needs_a_fence_and_its_start_hook_waits_for_the_backlog() {
    let mut pair = Pair::running();
    pair.sandbox.set_link(false);
    pair.b.run("failover --yes").exits(5).says("--force");
    assert_files_fenced(&pair.b);
    pair.sandbox.set_link(true);

    add_hooks(&pair, &["fence", "start"], "1m");
    pair.restart();
    // A copy may have stood in for every entry so far, and the time to drain is unknown until one is applied.
    pair.a.wait();
    pair.b.run("pause").exits(0);
    pair.a.sh("for n in $(seq 300); do echo $n >$n; done");
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    pair.a.until_safe();
    assert!(pair.a.status()["drain_seconds"].as_f64() > Some(0.0));
    pair.a.kill();
    until_true("the loss grows", || {
        pair.b.status()["failover_loss_seconds"].as_f64() > Some(1.5)
    });
    set_hook(&pair, "fence", "exit 1");
    pair.b
        .run("failover --force --yes")
        .exits(1)
        .says("has not taken over");
    assert_files_fenced(&pair.b);
    pair.b
        .run("failover --dry-run")
        .exits(0)
        .says("fence hook against alpha");
    set_hook(&pair, "fence", "");
    set_hook(
        &pair,
        "start",
        "ls beta/tree | wc -l >seen; touch beta/tree/started",
    );
    pair.b.run("failover --yes").exits(0);
    assert_eq!(
        fs::read_to_string(pair.sandbox.top().join("seen")).unwrap(),
        "300\n"
    );
    assert_eq!(
        pair.b.run("failover --json").exits(0).json()["changed"],
        false
    );
    assert_eq!(
        hooks_run(&pair),
        [
            "fence beta alpha beta",
            "fence beta alpha beta",
            "start beta alpha beta"
        ]
    );
    pair.b.run("history").exits(0).says("failover from alpha");
}

#[test]
fn a_copy_that_is_not_whole_takes_over_only_at_the_operators_word() {
    let mut pair = Pair::configured("copy_rate = '100KiB'");
    pair.a.sh("echo old >big");
    pair.start();
    pair.a.kill();
    pair.a.run("release").exits(0);
    pair.a.sh("head -c 20M /dev/urandom >big");
    pair.a.start();
    pair.b.until_problem("syncing", "copying from the primary");
    pair.a.kill();
    pair.b
        .run("failover --force --yes")
        .exits(5)
        .says("--accept-incomplete")
        .says("await a resync");
    assert_files_fenced(&pair.b);
    let outcome = pair
        .b
        .run("failover --force --accept-incomplete --yes --json")
        .exits(0)
        .json();
    assert_eq!(outcome["incomplete"][0]["object"], "file:.");
    assert_eq!(pair.b.sh("ls -A; cat big"), "big\nold\n");

    pair.a.start();
    let saved = pair.a.run("rejoin --yes --json").exits(0).json()["saved_in"].take();
    assert_eq!(
        fs::metadata(format!("{}/shop/files/big", saved.as_str().unwrap()))
            .unwrap()
            .len(),
        20 << 20
    );
    assert_same_files(&pair.a, &pair.b);

    pair.a.run("spill file:big").exits(0);
    pair.b.sh("echo queued >big");
    until_true("all is shipped", || pair.b.figure("unshipped_entries") == 0);
    pair.b.kill();
    pair.a
        .run("failover --force --yes")
        .exits(5)
        .says("file:big");
    pair.a
        .run("failover --force --accept-incomplete --yes")
        .exits(0);
    assert_eq!(pair.a.sh("cat big"), "queued\n");
}

#[test]
fn a_primary_whose_database_has_died_fences_itself_and_consents() {
    let mut pair = Databases::configured(PATHS, SCHEMA);
    add_http(&pair);
    pair.start();
    pair.primary.sql("INSERT INTO orders (name) VALUES ('one')");
    pair.a.wait();
    pair.primary.stop(Signal::SIGQUIT);
    pair.a.sh("echo last >file");
    until_true("the load balancer is told", || get(8001, "/primary") == 503);
    pair.b
        .run("failover --yes")
        .exits(0)
        .says("having alpha fence itself");
    assert_files_fenced(&pair.a);
    assert_eq!(pair.b.sh("cat file"), "last\n");
    pair.backup.sql("INSERT INTO orders (name) VALUES ('two')");
    pair.a.until_problem("fenced", "twinlog rejoin");
    assert_eq!(get(8001, "/health"), 503);
    pair.primary.start();
    pair.primary.until_sql(
        "SELECT count(*) FROM pg_event_trigger WHERE evtname = 'twinlog_fence'",
        "1",
    );
    pair.a.run("rejoin --yes").exits(0);
    assert_same(&pair);
}

#[test]
fn a_failover_first_fetches_what_another_backup_has() {
    let mut pair = Pair::configured("");
    let mut gamma = pair.add_third("");
    gamma.start();
    pair.start();
    pair.b.stop();
    pair.a.sh("for n in $(seq 50); do echo $n >$n; done");
    until_true("gamma has them", || {
        fs::read_to_string(gamma.tree.join("50")).is_ok_and(|text| text == "50\n")
    });
    pair.a.kill();
    pair.b.start();
    pair.b.run("failover --force --yes").exits(0);
    assert_eq!(pair.b.sh("ls | wc -l; echo new >later"), "50\n");
    until_true("gamma follows", || gamma.tree.join("later").exists());
    assert_eq!(super::copies(&gamma), 1);
}

#[test]
fn a_primary_that_reboots_alone_stays_fenced() {
    let mut pair = ledger::pair("");
    let reboot = |pair: &mut Databases| {
        pair.a.stop();
        pair.b.stop();
        pair.sandbox.reboot();
        pair.a.start();
        pair.a.until_problem("fenced", "failover --force");
        assert_eq!(pair.a.status()["role"], "fenced");
        assert_fenced(&pair.a, &pair.primary);
    };
    reboot(&mut pair);
    pair.b.start();
    pair.a.until_role("primary");
    pair.a.sh("echo 1 >file");

    reboot(&mut pair);
    pair.a.run("failover --yes").exits(5).says("--force");
    pair.a.run("failover --force --yes").exits(0);
    pair.primary.sql("INSERT INTO orders (name) VALUES ('one')");
    pair.a.kill();
    pair.a.start();
    pair.a.sh("echo 2 >file");
    pair.b.start();
    assert_same(&pair);
}

#[test]
fn a_blank_node_replaces_a_dead_one_whatever_first_primary_says() {
    let mut pair = ledger::pair("");
    pair.a.sh("echo 1 >file");
    pair.primary.sql("INSERT INTO orders (name) VALUES ('one')");
    for is_failed_over_first in [false, true] {
        pair.a.wait();
        pair.a.stop();
        rig::process::sh(&pair.a.home, "rm -r state tree");
        pair.primary.admin("DROP DATABASE shop (FORCE)");
        if !is_failed_over_first {
            pair.a.start();
            pair.a.until_problem("fenced", "has lost the state");
        }
        pair.b
            .run(if is_failed_over_first {
                "failover --force --yes"
            } else {
                "failover --yes"
            })
            .exits(0);
        if is_failed_over_first {
            pair.a.start();
        }
        assert_same(&pair);
        pair.a.run("switchover --yes").exits(0);
        assert_eq!(
            pair.a.sh("cat file") + &pair.primary.sql("SELECT name FROM orders"),
            "1\none"
        );
    }
}

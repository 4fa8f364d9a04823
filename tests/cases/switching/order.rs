//! Files and rows have one order, deletions included, wherever apply stops.

use nix::sys::signal::Signal;
use rig::ledger::{self, PATHS, SCHEMA, Shop};
use rig::postgres::{Databases, MODES, Server, assert_same_dumps};
use rig::process::sh;
use rig::until_true;

use super::{assert_same, assert_same_files};

/// Cancels the order `one`, so that its unlink reaches the backups and the `DELETE` before it does not. Returns
/// the process that has been frozen for that.
fn cancel_ahead_of_capture(pair: &Databases) -> String {
    pair.a.sh("echo 1 >one");
    pair.primary.sql("INSERT INTO orders (name) VALUES ('one')");
    pair.a.wait();
    let sender = pair
        .primary
        .sql("SELECT active_pid FROM pg_replication_slots");
    sh(pair.sandbox.top(), &format!("kill -STOP {sender}"));
    pair.primary
        .sql("SET synchronous_commit = local; DELETE FROM orders");
    pair.a.sh("rm one; echo 2 >two");
    until_true("all is shipped", || {
        let backups = pair.a.status()["groups"][0]["backups"].take();
        backups
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["unshipped_entries"] == 0)
    });
    sender
}

fn kill_primary(pair: &mut Databases, sender: &str) {
    pair.a.kill();
    sh(pair.sandbox.top(), &format!("kill -CONT {sender}"));
    pair.primary.stop(Signal::SIGQUIT);
}

#[test]
fn a_file_goes_only_with_the_row_that_names_it_and_every_backup_follows_such_a_failover() {
    let mut pair = Databases::configured(PATHS, SCHEMA);
    let mut gamma = pair.add_third("");
    let third = Server::create(&pair.sandbox, 5434, "wal_level = logical");
    pair.edit_config(
        "postgres = { ",
        &format!("postgres = {{ gamma = '{}', ", third.url()),
    );
    gamma.start();
    pair.start();
    let sender = cancel_ahead_of_capture(&pair);
    kill_primary(&mut pair, &sender);
    // What is held back is not forgotten.
    pair.b.kill();
    pair.b.start();
    pair.b.run("failover --force --yes").exits(0);
    assert_eq!(pair.backup.sql("SELECT name FROM orders"), "one");
    assert_eq!(pair.b.sh("ls; echo 3 >three"), "one\n");

    pair.primary.start();
    pair.a.start();
    let saved = pair.a.run("rejoin --yes --json").exits(0).json()["saved_in"].take();
    assert_eq!(
        sh(saved.as_str().unwrap().as_ref(), "cat shop/files/two"),
        "2\n"
    );
    assert_same(&pair);
    assert_same_files(&pair.b, &gamma);
    assert_same_dumps(&pair.backup, &third);
    assert_eq!(gamma.copies(), 2, "the first of each store");
}

#[test]
fn behind_a_bulk_insert_no_row_outlasts_its_file() {
    for mode in MODES {
        let mut pair = ledger::pair(mode);
        pair.primary.sql("CREATE TABLE bulk (id int PRIMARY KEY)");
        let shop = Shop::open_on(&[(&pair.a.tree, &pair.primary)]);
        shop.until_more(200);
        pair.primary
            .sql("INSERT INTO bulk SELECT generate_series(1, 500000)");
        shop.until_more(20);
        pair.a.kill();
        pair.primary.stop(Signal::SIGQUIT);
        let ledger = shop.close();
        pair.b.run("failover --force --yes").exits(0);
        assert!(!ledger.assert_sound(&pair.b.tree, &pair.backup).is_empty());
    }
}

#[test]
fn a_pause_stops_both_stores_where_they_go_together() {
    for settings in [MODES[0], MODES[1], "delivery = 'sync'"] {
        let pair = ledger::pair(settings);
        let shop = Shop::open_on(&[(&pair.a.tree, &pair.primary)]);
        for round in 0..rig::sized(10, 50) {
            // Some pauses come amid a backlog.
            shop.until_more(if round % 3 == 0 { 100 } else { 5 });
            pair.b.run("resume").exits(0);
            shop.until_more(round % 4);
            let paused = pair.b.run("pause --json").exits(0).json();
            assert_eq!(paused["warnings"], serde_json::json!([]));
            shop.assert_sound(&pair.b.tree, &pair.backup);
        }
        pair.b.run("resume").exits(0);
        shop.close();
        assert_same(&pair);
        pair.b.run("spill table:public.orders").exits(0);
        pair.b
            .run("pause")
            .exits(0)
            .says("table:public.orders is spilling");
    }
}

#[test]
fn with_synchronous_delivery_a_session_that_does_not_wait_keeps_the_order_too() {
    let mut pair = ledger::pair("delivery = 'sync'");
    let sender = cancel_ahead_of_capture(&pair);
    kill_primary(&mut pair, &sender);
    pair.b.run("failover --force --yes").exits(0);
    assert_eq!(
        pair.b.sh("ls") + &pair.backup.sql("SELECT name FROM orders"),
        "one\none"
    );
}

#[test]
fn a_failover_after_a_stop_amid_deletions_goes_back_to_where_files_and_rows_went_together() {
    let mut pair = ledger::pair("copy_rate = '1MiB'");
    let sender = cancel_ahead_of_capture(&pair);
    pair.a.stop();
    sh(pair.sandbox.top(), &format!("kill -CONT {sender}"));
    pair.a.sh("head -c 20M /dev/urandom >large");
    pair.a.start();
    pair.b.until_problem("syncing", "copying from the primary");
    pair.until_shipped();
    pair.a.kill();
    pair.b
        .run("failover --force --yes")
        .exits(0)
        .says("last stopped");
    assert_eq!(
        pair.b.sh("ls") + &pair.backup.sql("SELECT name FROM orders"),
        "one\none"
    );
}

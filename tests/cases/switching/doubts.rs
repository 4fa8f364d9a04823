//! Switches in which a node cannot be sure of another, or of its own store.

use nix::sys::signal::Signal;
use rig::ledger::{self, PATHS, SCHEMA};
use rig::mapping::Mapping;
use rig::pair::Pair;
use rig::postgres::Databases;
use rig::until_true;

use super::{add_hooks, assert_files_fenced, assert_same, assert_same_files, hooks_run, set_hook};

#[test]
fn a_server_that_only_turns_twinlog_away_is_no_consent_to_a_failover() {
    let mut pair = Databases::configured(PATHS, SCHEMA);
    add_hooks(&pair, &["stop", "start"], "1m");
    pair.start();
    let mut application = pair.primary.session();
    application.run("SELECT");
    // It waits for the sessions that it has, and takes no more.
    let server = pair.primary.take_process();
    server.signal(Signal::SIGTERM);
    until_true("it takes no connections", || {
        pair.primary.try_sql("SELECT").code != Some(0)
    });
    pair.b.run("failover --yes").exits(5).says("cannot fence");
    application.run("INSERT INTO orders (name) VALUES ('one')");

    server.signal(Signal::SIGINT);
    server.finish();
    pair.b.run("failover --yes").exits(0);
    assert_eq!(
        hooks_run(&pair),
        ["stop alpha alpha beta", "start beta alpha beta"]
    );
}

#[test]
fn a_rebooted_primary_hands_nothing_over_while_a_backup_is_silent() {
    let mut pair = Pair::configured("");
    let mut gamma = pair.add_third("");
    gamma.start();
    pair.start();
    gamma.stop();
    pair.a.stop();
    pair.sandbox.reboot();
    pair.a.start();
    pair.a
        .run("switchover --to beta --yes")
        .exits(5)
        .says("may have taken over");
    assert_files_fenced(&pair.b);
}

#[test]
fn a_backup_that_took_over_and_died_does_not_depose_the_primary_that_went_on_without_it() {
    let mut pair = Pair::running();
    pair.a.stop();
    pair.b.run("failover --force --yes").exits(0);
    pair.b.sh("echo stale >order");
    pair.b.stop();
    pair.sandbox.reboot();
    pair.a.start();
    pair.a.run("failover --force --yes").exits(0);
    pair.a.sh("echo live >order");
    pair.b.start();
    pair.b.until_problem("fenced", "alpha has taken over");
    pair.a.sh("echo more >>order");
    pair.b.run("rejoin --yes").exits(0);
    assert_same_files(&pair.a, &pair.b);
    assert_eq!(pair.b.sh("cat order"), "live\nmore\n");
}

#[test]
fn a_switchover_whose_heir_freezes_behind_the_fence_is_undone() {
    let mut pair = Databases::configured(PATHS, SCHEMA);
    add_hooks(&pair, &["stop", "start"], "1m");
    pair.start();
    let processes = format!(
        "pid=$(head -1 {}/data/postmaster.pid); all=$pid\\ $(pgrep -P $pid)",
        pair.backup.home.display()
    );
    set_hook(&pair, "stop", &format!("{processes}; kill -STOP $all"));
    set_hook(&pair, "start", &format!("{processes}; kill -CONT $all"));
    pair.a
        .run("switchover --yes")
        .exits(1)
        .says("the switch is undone");
    pair.primary.sql("INSERT INTO orders (name) VALUES ('one')");
    assert_same(&pair);
}

#[test]
fn a_sequence_that_was_set_back_on_the_backup_is_right_after_a_switchover() {
    let pair = ledger::pair("");
    pair.primary
        .sql("INSERT INTO orders (name) VALUES ('one'), ('two')");
    pair.a.wait();
    pair.backup.tamper("SELECT setval('orders_id_seq', 1)");
    pair.a.run("switchover --yes").exits(0);
    assert_eq!(
        pair.backup
            .sql("INSERT INTO orders (name) VALUES ('three') RETURNING id"),
        "3"
    );
}

#[test]
fn a_subscription_stops_a_switchover_and_a_publication_of_all_tables_does_not() {
    let pair = ledger::pair("");
    pair.primary.script(
        "CREATE PUBLICATION everything FOR ALL TABLES;
         CREATE SUBSCRIPTION feed CONNECTION 'host=/nowhere' PUBLICATION theirs WITH (connect = false);
         ALTER SUBSCRIPTION feed ENABLE",
    );
    pair.a.wait();
    pair.a.run("switchover --yes").exits(5).says("\"feed\"");
    pair.primary.sql("ALTER SUBSCRIPTION feed DISABLE; ALTER SUBSCRIPTION feed SET (slot_name = NONE); DROP SUBSCRIPTION feed");
    pair.a.run("switchover --yes").exits(0);
    assert_same(&pair);
}

#[test]
fn a_deposed_primary_that_has_a_file_mapped_and_cannot_record_its_role_stays_fenced() {
    let mut pair = Pair::configured("delivery = 'sync'\nsync_timeout = 'never'");
    pair.start();
    pair.a.sh("echo 1 >mapped");
    let _mapping = Mapping::of(&pair.a.tree.join("mapped"));
    pair.a.wait();
    pair.sandbox.set_link(false);
    pair.a.sh("echo 2 >unshipped");
    let draft = pair.a.state.join("node.new");
    std::fs::create_dir(&draft).unwrap();
    pair.b.run("failover --force --yes").exits(0);
    pair.sandbox.set_link(true);
    pair.a.until_problem("switch-stalled", "node.state");
    assert_files_fenced(&pair.a);
    std::fs::remove_dir(draft).unwrap();
    pair.a.run("rejoin --yes").exits(0);
    assert_same_files(&pair.b, &pair.a);
}

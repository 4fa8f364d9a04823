//! `twinlog uninstall` leaves what was there before, and destroys nothing else.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::{add_directories, assert_fits, names_in, schema};
use rig::pair::{Node, Pair};
use rig::postgres::{Databases, Server};
use rig::process::sh;
use rig::systemd::Systemd;
use rig::terminal::Terminal;
use rig::tree::Tree;
use rig::{until, until_true};

const WAL_BOUND: &str = "SHOW max_slot_wal_keep_size";
const SLOTS: &str = "SELECT coalesce(string_agg(database, ' '), 'none') FROM pg_replication_slots";

const FIRST_SCHEMA: &str = r#"
    CREATE TABLE keyed (id int PRIMARY KEY); INSERT INTO keyed VALUES (1);
    CREATE TABLE "key less" (n int); INSERT INTO "key less" VALUES (1);
    CREATE TABLE nothing (n int PRIMARY KEY); ALTER TABLE nothing REPLICA IDENTITY NOTHING;
    CREATE TABLE own_full (n int); ALTER TABLE own_full REPLICA IDENTITY FULL;
    CREATE TABLE chosen (n int); CREATE TABLE renamed (n int);
    CREATE TABLE indexed (n int, g int NOT NULL GENERATED ALWAYS AS (n) STORED CONSTRAINT "By g" UNIQUE);
    ALTER TABLE indexed REPLICA IDENTITY USING INDEX "By g";
    CREATE PUBLICATION twinlog_theirs FOR TABLE keyed"#;
/// While the pair runs, so that a backup learns of these by replay.
const MIGRATION: &str = "
    ALTER TABLE chosen REPLICA IDENTITY FULL; ALTER TABLE renamed RENAME TO moved;
    CREATE TABLE renamed (n int); CREATE TABLE later (n int); ALTER TABLE later ADD PRIMARY KEY (n)";

#[track_caller]
fn assert_clean(node: &Node, server: &Server, expected: &str) {
    assert_eq!(schema(server), expected);
    assert_eq!(server.sql(SLOTS), "none");
    server.until_sql(WAL_BOUND, "-1");
    assert_eq!(server.sql("SHOW synchronous_standby_names"), "");
    server.sql(r#"UPDATE "key less" SET n = 2"#);
    node.sh("touch new");
    assert!(!node.state.exists(), "{:?}", names_in(&node.state));
    assert_eq!(
        node.run("uninstall --json").exits(0).json()["changed"],
        false
    );
}

/// What the schema would be, had twinlog never been there.
fn untouched_schema(server: &Server) -> String {
    server.admin("CREATE DATABASE shop");

    server.script(&format!("{FIRST_SCHEMA}; {MIGRATION}"));
    let dump = schema(server);
    server.admin("DROP DATABASE shop");
    dump
}

#[test]
fn after_a_switchover_and_kills_both_nodes_are_left_as_if_twinlog_had_never_run() {
    let mut pair = Databases::configured("delivery = 'sync'", FIRST_SCHEMA);
    let expected = untouched_schema(&pair.backup);
    add_directories(&pair);
    pair.a.sh("mkdir d; echo x >d/file; ln -s d link");
    let tree = Tree::read(&pair.a.tree);
    pair.start();
    pair.primary.script(MIGRATION);
    pair.a.wait();
    pair.a.run("switchover --yes").exits(0);
    pair.b.wait();
    pair.backup.until_sql(
        "SELECT current_setting('synchronous_standby_names') <> ''",
        "t",
    );
    pair.b.kill();
    pair.a.kill();

    let installed = schema(&pair.backup);
    let mounts = pair.sandbox.mounts();
    let plan = pair
        .b
        .run("uninstall --dry-run")
        .exits(0)
        .says("set the replica identity of public.moved back to DEFAULT");
    assert_fits(&plan.says("the backups may lack the latest changes").stdout);
    pair.b.run("uninstall").exits(5).says("Add --yes");
    assert_eq!(
        (schema(&pair.backup), pair.sandbox.mounts()),
        (installed, mounts)
    );

    for node in [&pair.b, &pair.a] {
        assert_eq!(
            node.run("uninstall --yes --json").exits(0).json()["changed"],
            true
        );
        Tree::read(&node.tree).assert_same(&tree);
    }
    assert!(
        pair.sandbox
            .mounts()
            .iter()
            .all(|point| !point.ends_with("tree"))
    );
    // A publication with such a name is not replicated, but it is the user's, and stays.
    pair.backup
        .sql("CREATE PUBLICATION twinlog_theirs FOR TABLE keyed");
    assert_clean(&pair.a, &pair.primary, &expected);
    assert_clean(&pair.b, &pair.backup, &expected);
}

#[test]
fn a_backup_keeps_what_only_it_may_have() {
    let mut pair = Pair::running();
    pair.b.stop();
    pair.b.tamper("echo mine >stray");
    pair.b.start();
    pair.a.wait();
    sh(
        &pair.b.state,
        "mkdir -p saved/rejoin other-instance; touch notes.state",
    );
    pair.b.run("pause").exits(0);
    pair.a.sh("echo x >file");
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    pair.b.stop();
    pair.a.sh("mkdir unshipped");
    pair.b
        .run("uninstall --dry-run")
        .exits(0)
        .says("2 entries received and not applied");

    Terminal::start(&pair.a.command("uninstall"))
        .expect("not shipped to beta")
        .expect("[y/N]")
        .press("n\n")
        .exits(5);
    pair.a.run("status").exits(3);
    Terminal::start(&pair.a.command("uninstall"))
        .expect("[y/N]")
        .press("y\n")
        .expect("twinlog is removed")
        .exits(0);
    assert!(until("the daemon ends", || pair.a.daemon().exited()).success());

    pair.b
        .run("uninstall --yes")
        .exits(5)
        .says("may be the only copy")
        .says("--force");
    let outcome = pair.b.run("uninstall --yes --force --json").exits(0).json();
    assert_eq!(
        outcome["warnings"],
        json!(["group shop has 2 entries received and not applied"])
    );
    assert_eq!(outcome["kept"].as_array().unwrap().len(), 2);
    assert_eq!(
        names_in(&pair.b.state),
        ["notes.state", "other-instance", "saved"]
    );
    assert_eq!(
        sh(&pair.b.state, "cat saved/*-stray/shop/files/stray"),
        "mine\n"
    );
}

#[test]
fn it_spares_another_node_another_instance_and_the_users_own_objects() {
    let mut pair = Databases::running("", "CREATE TABLE items (id int)");
    // A second application, on the same server.
    let mut blog = Node::new(&pair.sandbox, "solo");
    blog.config = blog.home.join("blog.toml");
    pair.primary.admin("CREATE DATABASE blog");
    let url = pair.primary.url().replace("///shop", "///blog");
    let config = |state: &str, url: &str| {
        format!(
            "first_primary = 'solo'\nnodes.solo = {{ address = '127.0.0.1:7460', state_dir = '{state}' }}\ngroups.shop.postgres = '{url}'"
        )
    };
    fs::write(&blog.config, config("state", &url)).unwrap();
    blog.run("keygen").exits(0);
    blog.start();
    blog.wait();

    fs::write(&blog.config, config("../alpha/state", &url)).unwrap();
    blog.run("uninstall --yes")
        .exits(2)
        .says("the daemon that runs here is alpha");
    fs::write(&blog.config, config("state", &url)).unwrap();
    pair.connect_by(&pair.backup.url(), &pair.primary.url(), "");
    pair.a
        .run("uninstall --yes")
        .exits(5)
        .says("another node's twinlog backup");
    pair.b
        .run("uninstall --yes")
        .exits(5)
        .says("another node's twinlog primary");
    pair.configure("");

    pair.primary
        .sql("CREATE VIEW lag AS TABLE twinlog.progress; CREATE TABLE twinlog.mine ()");
    pair.a
        .run("uninstall --yes")
        .exits(5)
        .says("view public.lag")
        .says("table twinlog.mine");
    pair.primary.sql("DROP VIEW lag; DROP TABLE twinlog.mine");
    pair.backup.stop(Signal::SIGINT);
    pair.b
        .run("uninstall --yes")
        .exits(1)
        .says("without its database");
    assert_eq!(pair.b.daemon().exited(), None);

    // It waits for an open transaction, and neither ends that nor holds the others up.
    let mut reader = pair.primary.session();
    reader.run("BEGIN; TABLE items");
    let mut uninstall = Terminal::start(&pair.a.command("uninstall --yes"));
    uninstall
        .expect("leave max_slot_wal_keep_size to the twinlog of blog")
        .expect("set the replica identity");
    pair.primary.sql("UPDATE items SET id = 2");
    reader.run("COMMIT");
    uninstall.exits(0);
    assert_eq!(
        [SLOTS, WAL_BOUND].map(|query| pair.primary.sql(query)),
        ["blog", "10GB"]
    );
    blog.wait();
    blog.run("status").exits(0);
    blog.run("uninstall --yes").exits(0);
    pair.primary.until_sql(WAL_BOUND, "-1");
}

#[test]
fn under_systemd_it_disables_the_unit_even_between_two_daemons() {
    let pair = Pair::configured("");
    let systemd = Systemd::boot(&pair.sandbox);
    let units = ["twinlog", "twinlog@beta"];
    pair.a.sh("echo 1 >order");
    systemd.start(units[0], &pair.a);
    systemd.start(units[1], &pair.b);
    pair.a.wait();
    systemd.amend(units[0], "RestartSec=1h");
    systemd.signal(units[0], "KILL");
    until_true("the unit waits", || {
        systemd.property(units[0], "SubState") == "auto-restart"
    });

    // The mount is being kept, so any call on it would wait.
    let twinlog = |command: &str, node: &Node| {
        let patience = rig::patience().as_secs();
        systemd.try_sh(&format!(
            "timeout -s KILL {patience} twinlog {command} --config twinlog.toml --node {}",
            node.name
        ))
    };
    twinlog("check", &pair.a).exits(1).says("twinlog release");
    for (unit, node) in units.into_iter().zip([&pair.a, &pair.b]) {
        twinlog("uninstall --yes", node)
            .exits(0)
            .says(&format!("stop and disable {unit}.service"));
        assert_eq!(systemd.property(unit, "UnitFileState"), "disabled");
        assert_eq!(node.sh("cat order; touch new"), "1\n");
    }
    until_true("systemd is idle", || {
        systemd.sh("systemctl list-jobs --no-legend").is_empty()
    });
    assert_eq!(
        [&pair.a, &pair.b].map(|node| names_in(&node.state).len()),
        [0; 2]
    );
}

#[test]
fn a_copy_that_was_cut_short_leaves_nothing_in_the_directory() {
    let mut pair = Pair::configured("copy_rate = '64KiB'");
    fs::write(pair.a.tree.join("large"), rig::noise(16 << 20)).unwrap();
    pair.a.start();
    pair.b.start();
    until_true("the copy has begun", || !names_in(&pair.b.tree).is_empty());
    pair.b.kill();
    pair.b
        .run("uninstall --yes")
        .exits(0)
        .says("delete the unfinished copy");
    assert_eq!(pair.b.sh("touch new; ls -A"), "new\n");
}

use std::path::PathBuf;

use rig::ledger::{self, PATHS, SCHEMA};
use rig::pair::{Node, Pair};
use rig::postgres::Databases;
use rig::process::sh;
use rig::until_true;

use super::{assert_fenced, assert_same, assert_same_files};

/// Returns the folder of the group `shop` within the one that is named.
#[track_caller]
fn rejoin(node: &Node) -> PathBuf {
    let outcome = node.run("rejoin --yes --json").exits(0).json();
    PathBuf::from(outcome["saved_in"].as_str().unwrap()).join("shop")
}

#[test]
fn a_primary_that_was_cut_off_saves_its_own_changes_and_gets_only_what_differs() {
    let mut pair = ledger::pair("");
    pair.a.sh("head -c 20M /dev/urandom >big; mkdir kept; for n in $(seq 200); do head -c 9000 /dev/urandom >kept/$n; done; echo shared >both; echo shared >deleted");
    pair.primary
        .sql("INSERT INTO orders (name) SELECT md5(n::text) FROM generate_series(1, 50000) AS n");
    pair.a.wait();
    pair.sandbox.set_link(false);
    pair.a
        .sh("echo alpha >both; rm deleted; mkdir new; echo alpha >new/own; ln -s own new/link");
    pair.primary.sql("INSERT INTO orders (name) VALUES ('only, \"alpha\"'); DELETE FROM orders WHERE id = 7; CREATE TABLE own AS SELECT 'alpha' AS who");
    pair.b.run("failover --force --yes").exits(0);
    pair.b.sh("echo beta >both; mkdir new; echo beta >new/other; echo 1 | dd of=big conv=notrunc status=none; mv kept moved");
    pair.backup
        .sql("INSERT INTO orders (name) VALUES ('only beta')");
    pair.sandbox.set_link(true);

    pair.a.until_role("diverged");
    pair.a.until_problem("fenced", "beta has taken over");
    assert_fenced(&pair.a, &pair.primary);
    pair.a.run("rejoin").exits(5).says("--yes");
    pair.b.run("rejoin --yes").exits(5).says("is the primary");
    pair.a.run("rejoin --dry-run").exits(0).says("saved in");
    assert_eq!(pair.a.sh("cat both"), "alpha\n");
    let before = pair.sandbox.wire_bytes();
    let saved = rejoin(&pair.a);
    let bytes = pair.sandbox.wire_bytes() - before;
    println!("{bytes} bytes on the wire");
    assert!(bytes < 1 << 20);
    assert_same(&pair);
    assert_eq!(
        sh(
            &saved,
            "cat files/both files/new/link tables/public.own.csv; ls files | grep -v big"
        ),
        "alpha\nalpha\nwho\nalpha\nboth\nnew\n"
    );
    assert_eq!(
        sh(&saved, "cat tables/public.orders.csv"),
        "id,name\n50001,\"only, \"\"alpha\"\"\"\n"
    );
    sh(&saved, "grep -q 'file:deleted' journal.txt");
    assert_eq!(
        pair.a.run("rejoin --json").exits(0).json()["changed"],
        false
    );

    pair.a.run("switchover --yes").exits(0);
    pair.a.sh("echo again >both");
    pair.primary
        .sql("INSERT INTO orders (name) VALUES ('again'); CREATE TABLE later ()");
    assert_same(&pair);
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    pair.a.stop();
}

#[test]
fn a_backup_that_has_more_than_the_new_primary_diverges_and_survives_kills_during_its_rejoin() {
    let mut pair = Pair::configured("");
    let mut gamma = pair.add_third("");
    gamma.start();
    pair.start();
    pair.b.stop();
    pair.a.sh("echo gamma >own");
    until_true("gamma has applied it", || {
        gamma.tree.join("own").exists()
            && gamma.figure("unapplied_entries") == 0
            && gamma.sh("cat own") == "gamma\n"
    });
    pair.a.kill();
    gamma.stop();
    pair.b.start();
    pair.b.run("failover --force --yes").exits(0);
    pair.b.sh("for n in $(seq 300); do echo $n >$n; done");
    gamma.start();
    gamma.until_role("diverged");
    assert_eq!(gamma.sh("ls"), "own\n");

    let command = rig::process::Running::start(
        gamma
            .command("rejoin --yes")
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null()),
    );
    gamma.until_logged("copying what differs");
    crate::crashes::crash_and_restart(&mut gamma, &mut rig::seeded());
    command.finish();
    gamma.run("rejoin --yes").exits(0);
    assert_eq!(sh(&gamma.state, "cat saved/*/shop/files/own"), "gamma\n");
    pair.a.start();
    rejoin(&pair.a);
    assert_same_files(&pair.b, &gamma);
    assert_same_files(&pair.b, &pair.a);
}

#[test]
fn a_backup_that_starts_out_with_data_of_its_own_is_adopted() {
    let mut pair = Databases::configured(
        PATHS,
        &format!("{SCHEMA}; INSERT INTO orders (name) VALUES ('alpha')"),
    );
    pair.a.sh("echo same >same; echo alpha >differs");
    pair.b.sh("echo same >same; echo beta >differs; mkdir own; for n in $(seq 30); do echo $n >own/$n; done");
    pair.backup.admin("CREATE DATABASE shop");
    pair.backup
        .sql("CREATE TABLE orders (who text); INSERT INTO orders VALUES ('beta')");
    pair.a.start();
    pair.b.failed_start().exits(5).says("twinlog rejoin");
    let saved = rejoin(&pair.b);
    assert_eq!(
        sh(
            &saved,
            "ls files; ls files/own | wc -l; cat files/differs tables/public.orders.csv; grep -c 'who text' tables/schema.sql"
        ),
        "differs\nown\n30\nbeta\nwho\nbeta\n1\n"
    );
    pair.b.start();
    assert_same(&pair);
}

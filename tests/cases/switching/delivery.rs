use nix::sys::signal::Signal;
use rig::ledger::{self, PATHS, SCHEMA};
use rig::postgres::Databases;
use rig::process::{Running, shell};
use rig::until_true;

use super::assert_same;

const WAITING: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
const SETTING: &str = "SHOW synchronous_standby_names";

/// Returns once the commit waits for a backup.
fn commit(pair: &Databases, name: &str) -> Running {
    let sql = format!("INSERT INTO orders (name) VALUES ('{name}')");
    let psql = Running::start(
        pair.primary
            .program("psql")
            .args(["-Xqc", &sql])
            .stderr(std::process::Stdio::null()),
    );
    pair.primary.until_sql(WAITING, "1");
    psql
}

#[test]
fn delivery_degrades_after_its_timeout_and_returns_by_itself() {
    let mut pair = ledger::pair("delivery = 'sync'\nsync_timeout = '2s'");
    for store in ["table", "file"] {
        pair.b.stop();
        match store {
            "table" => assert_eq!(commit(&pair, "one").finish(), Some(0)),
            _ => drop(pair.a.sh("echo 1 >file; sync file")),
        }
        pair.a.until_problem("sync-degraded", "sync_timeout");
        pair.primary.until_sql(SETTING, "");
        pair.b.start();
        until_true("delivery is synchronous again", || {
            pair.a.run("status").code == Some(0)
        });
        pair.primary
            .until_sql("SELECT sync_state FROM pg_stat_replication", "sync");
    }
    assert_same(&pair);
    // Another database of the server is not held up, and nor is a stop of the server.
    pair.primary.admin("CREATE TABLE elsewhere ()");
    pair.a.run("switchover --yes").exits(0);
    assert_eq!(pair.primary.sql(SETTING), "");
    assert_ne!(pair.backup.sql(SETTING), "");
    pair.backup.sql("INSERT INTO orders (name) VALUES ('two')");
    assert!(!pair.b.log().contains("sync-degraded: delivery"));
    pair.b.stop();
    assert_eq!(pair.backup.sql(SETTING), "");
}

#[test]
fn with_no_timeout_nothing_is_acknowledged_until_a_backup_has_it() {
    let mut pair = ledger::pair("delivery = 'sync'\nsync_timeout = 'NEVER'");
    pair.b.stop();
    let mut syncs = Vec::from_iter((0..40).map(|n| {
        Running::start(&mut shell(
            &pair.a.tree,
            &format!("echo {n} >{n}; exec sync {n}"),
        ))
    }));
    let mut psql = commit(&pair, "one");
    until_true("other calls go on", || {
        pair.a.sh("cat * | wc -l || true") == "40\n"
    });
    assert!(psql.exited().is_none() && syncs.iter_mut().all(|sync| sync.exited().is_none()));
    pair.b.start();
    assert!(
        syncs
            .into_iter()
            .chain([psql])
            .all(|process| process.finish() == Some(0))
    );

    pair.b.stop();
    let psql = commit(&pair, "two");
    pair.primary.stop(Signal::SIGINT);
    assert_ne!(psql.finish(), Some(0));
    pair.primary.start();

    let psql = commit(&pair, "at a stop");
    pair.a.stop();
    assert_ne!(psql.finish(), Some(0));
    pair.a.start();

    // A primary that is deposed lets none of those through that it has held.
    let psql = commit(&pair, "three");
    let sync = Running::start(&mut shell(
        &pair.a.tree,
        "echo lost >lost; exec sync lost 2>/dev/null",
    ));
    until_true("it is written", || pair.a.tree.join("lost").exists());
    pair.sandbox.set_link(false);
    pair.b.start();
    pair.b.run("failover --force --yes").exits(0);
    pair.sandbox.set_link(true);
    assert!(
        [psql, sync]
            .into_iter()
            .all(|process| process.finish() != Some(0))
    );
    pair.a.run("rejoin --yes").exits(0);
    assert_same(&pair);
}

#[test]
fn synchronous_delivery_is_refused_beside_the_administrators_own_standby() {
    let pair = Databases::configured(&format!("{PATHS}\ndelivery = 'sync'"), SCHEMA);
    pair.primary
        .admin("ALTER SYSTEM SET synchronous_standby_names = 'theirs'");
    pair.primary.admin("SELECT pg_reload_conf()");
    pair.primary.until_sql(SETTING, "theirs");
    pair.a.failed_start().exits(2).says("\"theirs\"");
    assert_eq!(pair.primary.sql(SETTING), "theirs");
    pair.add_to_config("[groups.other]\nSTORES\ndelivery = 'sync'");
    pair.a.failed_start().exits(2).says("only one can");
}

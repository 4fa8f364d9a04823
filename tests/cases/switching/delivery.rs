use nix::sys::signal::Signal;
use rig::ledger::{self, PATHS, SCHEMA};
use rig::pair::Pair;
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
        pair.primary.until_sql(
            "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'",
            "1",
        );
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

const NEVER: &str = "delivery = 'sync'\nsync_timeout = 'never'";

#[test]
fn what_is_synced_straight_after_a_restart_is_kept_though_a_large_file_was_in_use() {
    let mut pair = Pair::configured(&format!("{NEVER}\ncopy_rate = '20MiB'"));
    pair.start();
    pair.a.sh(&format!(
        "head -c {}M /dev/urandom >large",
        rig::sized(60, 600)
    ));
    for is_crash in [false, true] {
        pair.a.wait();
        let scribbler = Running::start(&mut shell(
            &pair.a.tree,
            "exec 2>/dev/null; while :; do date | dd of=large conv=notrunc || true; sleep 0.01; done",
        ));
        until_true("it is in use", || {
            pair.b.sh("head -c 3 large | tr -cd A-Za-z | wc -c") == "3\n"
        });
        if is_crash {
            pair.a.kill();
        } else {
            pair.a.stop();
        }
        pair.a.start();
        pair.a.sh(&format!(
            "for n in 1 2 3 4 5; do echo {is_crash} >new$n; sync new$n; done"
        ));
        pair.a.kill();
        drop(scribbler);
        pair.b.run("failover --force --yes").exits(0);
        assert_eq!(pair.b.sh("cat new?"), format!("{is_crash}\n").repeat(5));
        pair.a.start();
        pair.a.run("rejoin --yes").exits(0);
        std::mem::swap(&mut pair.a, &mut pair.b);
    }
}

#[test]
fn a_backup_that_is_empty_or_has_missed_entries_acknowledges_only_what_it_would_keep() {
    let mut pair = Pair::configured(&format!(
        "{NEVER}\ncopy_rate = '4MiB'\njournal_limit = '16MiB'"
    ));
    pair.a.sh("head -c 8M /dev/urandom >first");
    pair.a.start();
    for name in ["empty", "behind"] {
        pair.b.start();
        until_true("it is connected", || pair.a.figure("connected") == true);
        let expected = pair
            .a
            .sh(&format!("echo 1 >{name}; sync {name}; cat * | md5sum"));
        pair.a.kill();
        pair.b.run("failover --force --yes").exits(0);
        assert_eq!(pair.b.sh("cat * | md5sum"), expected);
        pair.a.start();
        pair.a.run("rejoin --yes").exits(0);
        std::mem::swap(&mut pair.a, &mut pair.b);
        pair.b.stop();
        pair.a
            .sh("for n in $(seq 8); do head -c 6M /dev/urandom >first; done");
    }
}

/// Adds that many rows of a kilobyte, which compress to half.
fn noise(rows: u32) -> String {
    format!(
        "INSERT INTO bulk SELECT string_agg(md5(random()::text), '') FROM generate_series(0, {rows} * 32 - 1) AS n GROUP BY n / 32"
    )
}

fn with_bulk(settings: &str) -> Databases {
    let schema = format!("{SCHEMA}; CREATE TABLE bulk (noise text); {}", noise(4000));
    Databases::configured(
        &format!("{PATHS}\n{NEVER}\njournal_limit = '16MiB'\n{settings}"),
        &schema,
    )
}

fn until_commits_wait(pair: &Databases) {
    until_true("commits wait", || !pair.primary.sql(SETTING).is_empty());
}

#[test]
fn commits_wait_until_a_backup_that_is_empty_or_has_missed_entries_has_every_table() {
    let mut pair = with_bulk("copy_rate = '8MiB'");
    let add_row_without_waiting = |pair: &Databases| {
        pair.primary
            .sql(&format!("SET synchronous_commit = local; {}", noise(1)));
    };
    pair.a.start();
    for megabytes in [1, 24] {
        until_commits_wait(&pair);
        let degradations =
            |pair: &Databases| pair.a.log().matches("sync-degraded: a failover").count();
        let earlier = degradations(&pair);
        // The table has no key, so a change that is applied twice shows.
        let mut waiting = pair.primary.program("psql");
        let waiting = Running::start(waiting.args(["-Xqc", "INSERT INTO bulk VALUES ('waiting')"]));
        pair.primary.until_sql(WAITING, "1");
        add_row_without_waiting(&pair);
        pair.a.sh(&format!(
            "head -c {megabytes}M /dev/urandom >large; rm large"
        ));
        let copies = |pair: &Databases| pair.b.log().matches("needs a copy of tables").count();
        let earlier_copies = copies(&pair);
        pair.b.start();
        until_true("the tables are copied", || copies(&pair) > earlier_copies);
        add_row_without_waiting(&pair);
        if megabytes == 1 {
            pair.b.until_problem("syncing", "to go");
            pair.b.kill();
            add_row_without_waiting(&pair);
            pair.b.start();
        }
        let expected = "SELECT count(*) + 1, sum(hashtext(noise)) + hashtext('waiting') FROM bulk";
        let expected = pair.primary.sql(expected);
        assert_eq!(waiting.finish(), Some(0));
        pair.a.kill();
        assert_eq!(degradations(&pair), earlier);
        pair.b.run("failover --force --yes").exits(0);
        let found = pair
            .backup
            .sql("SELECT count(*), sum(hashtext(noise)) FROM bulk");
        assert_eq!(found, expected);
        pair.a.start();
        pair.a.run("rejoin --yes").exits(0);
        pair.trade_places();
        pair.a.until_ready();
        pair.b.stop();
    }
}

#[test]
fn commits_that_are_in_the_way_of_a_copy_are_let_go_with_an_alarm() {
    const WRITE: &str = "INSERT INTO bulk VALUES ('one')";
    const OTHER_GROUP: &str = "[groups.other]\nSTORES\nstart_journaling = ['table:public.lines']";
    let cases: [(&[&str], &str); 5] = [
        (&[&noise(40_000)], ""),
        (&["TRUNCATE bulk"], ""),
        (&["CREATE TABLE fresh AS SELECT 1 AS one"], ""),
        (&[WRITE, "ALTER TABLE bulk ADD more int"], ""),
        (&[WRITE], OTHER_GROUP),
    ];
    for (statements, more_config) in cases {
        let mut pair = with_bulk("");
        pair.add_to_config(more_config);
        pair.a.start();
        until_commits_wait(&pair);
        let mut sessions = Vec::new();
        for statement in statements {
            let mut psql = pair.primary.program("psql");
            sessions.push(Running::start(psql.args(["-Xqc", statement])));
            pair.primary.until_sql(WAITING, "1");
        }
        pair.b.start();
        for session in sessions {
            assert_eq!(session.finish(), Some(0), "{statements:?}");
        }
        pair.a.until_logged("sync-degraded: a failover may lose");
        pair.a.until_ready();
        pair.assert_equal();
    }
}

#[test]
fn a_copy_ends_though_a_lock_waits_for_an_fsync_or_other_sessions_write_without_waiting() {
    let mut pair = with_bulk("");
    pair.a.start();
    until_commits_wait(&pair);
    let mut locker = pair.primary.session();
    locker.run("BEGIN; TRUNCATE lines");
    let sync = Running::start(&mut shell(&pair.a.tree, "echo 1 >file; exec sync file"));
    let mut writer = pair.primary.program("psql");
    let writes = "DO $$ BEGIN LOOP INSERT INTO bulk SELECT 'x' FROM generate_series(1, 50); COMMIT; PERFORM pg_sleep(0.005); END LOOP; END $$";
    let _writer = Running::start(
        writer
            .args(["-Xqc", "SET synchronous_commit = local", "-c", writes])
            .stderr(std::process::Stdio::null()),
    );
    pair.b.start();
    assert_eq!(sync.finish(), Some(0));
    locker.run("COMMIT");
    pair.a.until_ready();
    pair.primary
        .sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'DO %'");
    pair.assert_equal();
}

#[test]
fn a_commit_that_only_sets_a_sequence_waits_for_a_backup_too() {
    let mut pair = ledger::pair(NEVER);
    pair.primary.sql("CREATE SEQUENCE fresh");
    pair.b.stop();
    let mut psql = pair.primary.program("psql");
    let set = "DO $$ BEGIN PERFORM setval('fresh', 70), setval('orders_id_seq', 90, false); END $$";
    let psql = Running::start(psql.args(["-Xqc", set]));
    let long_wait = format!("{WAITING} AND xact_start < now() - interval '1s'");
    pair.primary.until_sql(&long_wait, "1");
    pair.b.start();
    assert_eq!(psql.finish(), Some(0));
    pair.a.kill();
    pair.b
        .run("failover --force --accept-incomplete --yes")
        .exits(0);
    let next = "SET synchronous_commit = local; SELECT nextval('fresh'), nextval('orders_id_seq')";
    assert_eq!(pair.backup.sql(next), "71|90");
}

#[test]
fn rows_that_are_committed_straight_after_a_rewrite_of_their_table_are_kept() {
    let mut pair = ledger::pair(NEVER);
    pair.primary
        .sql("INSERT INTO orders (name) SELECT n FROM generate_series(1, 30000) AS n");
    pair.primary
        .sql("ALTER TABLE orders ADD luck float DEFAULT random()");
    for name in ["one", "two", "three"] {
        pair.primary
            .sql(&format!("INSERT INTO orders (name) VALUES ('{name}')"));
    }
    let query = "SELECT count(*), sum(luck) FILTER (WHERE id > 30000) FROM orders";
    let expected = pair.primary.sql(query);
    pair.a.kill();
    pair.primary.stop(Signal::SIGQUIT);
    pair.b
        .run("failover --force --accept-incomplete --yes")
        .exits(0);
    assert_eq!(pair.backup.sql(query), expected);
}

#[test]
fn a_lock_on_the_catalogs_cannot_hold_synchronous_commits_for_good() {
    for timeout in ["3s", "never"] {
        let mut pair = ledger::pair(&format!("delivery = 'sync'\nsync_timeout = '{timeout}'"));
        pair.primary.sql("INSERT INTO orders (name) VALUES ('one')");
        let mut vacuum = pair.primary.program("psql");
        assert_eq!(
            Running::start(vacuum.args(["-Xqc", "VACUUM FULL"])).finish(),
            Some(0)
        );
        pair.primary.sql("INSERT INTO orders (name) VALUES ('two')");
        pair.a.until_ready();
        pair.assert_equal_by_journal();
        pair.b.stop();
        let waiting = commit(&pair, "three");
        pair.b.start();
        assert_eq!(waiting.finish(), Some(0));
    }
}

#[test]
fn a_commit_that_locks_a_catalog_ends_under_load_and_after_a_crash_but_not_without_a_backup() {
    const LOCKING: &str = "BEGIN; LOCK pg_class; SELECT pg_sleep(2); INSERT INTO orders (name) VALUES (random()); COMMIT";
    let mut pair = ledger::pair(NEVER);
    let launch = |pair: &Databases, sql: &str| {
        Running::start(
            pair.primary
                .program("psql")
                .args(["-Xqc", sql])
                .stdout(std::process::Stdio::null()),
        )
    };
    let shop = ledger::Shop::open_on(&[(&pair.a.tree, &pair.primary)]);
    assert_eq!(launch(&pair, LOCKING).finish(), Some(0));
    shop.until_more(5);
    shop.close();
    pair.a.until_ready();

    pair.a.kill();
    let vacuum = launch(&pair, "VACUUM FULL pg_class");
    until_true("it waits", || pair.primary.admin(WAITING) == "1");
    pair.a.launch("run");
    assert_eq!(vacuum.finish(), Some(0));
    pair.a.until_up();
    pair.a.until_ready();

    pair.b.stop();
    let mut locking = launch(&pair, LOCKING);
    until_true("it has waited for longer than a deadlock may last", || {
        assert_eq!(locking.exited(), None);
        pair.primary.admin(&format!(
            "{WAITING} AND xact_start < now() - interval '10s'"
        )) == "1"
    });
    pair.b.start();
    assert_eq!(locking.finish(), Some(0));
    pair.a.until_ready();
    assert_same(&pair);
}

//! The first copy goes table by table: with few locks, among migrations, and across restarts.

use std::sync::atomic::{AtomicBool, Ordering};

use rig::postgres::Databases;
use rig::{is_thorough, sized, until, until_true};

/// Statements for each number below `count`, which stands in place of `#`.
fn for_each(count: u32, statements: &str) -> String {
    let of = |number: u32| statements.replace('#', &number.to_string()) + ";\n";
    (0..count).map(of).collect()
}

const SMALL_TABLE: &str =
    "CREATE TABLE t# (id serial PRIMARY KEY, v text UNIQUE); INSERT INTO t# (v) VALUES ('#')";

/// A quick run has fewer tables, and servers with the least room for locks that PostgreSQL allows.
#[test]
fn more_tables_than_a_server_has_locks_for_are_copied_fenced_and_switched() {
    let count = sized(1200, 3500);
    let mut pair = Databases::configured("", &for_each(count, SMALL_TABLE));
    if !is_thorough() {
        let cramped = "max_locks_per_transaction = 10\nmax_connections = 40";
        pair.primary.restart_with(cramped);
        pair.backup.restart_with(cramped);
    }
    pair.start();
    let last = count - 1;
    let writable = "SET default_transaction_read_only = off";
    let mut write = pair.backup.program("psql");
    write.args(["-c", writable, "-c", &format!("DELETE FROM t{last}")]);
    rig::process::Outcome::of(&mut write)
        .exits(1)
        .says("twinlog backup");

    pair.primary
        .script(&for_each(count, "INSERT INTO t# (v) VALUES ('more')"));
    pair.switch_over();
    pair.primary
        .script(&for_each(count, "INSERT INTO t# (v) VALUES ('last')"));
    pair.a.wait();
    for number in [0, last] {
        assert_eq!(
            pair.same_answer(&format!("SELECT max(id), count(*) FROM t{number}")),
            "3|3"
        );
    }
    assert_eq!(pair.b.audit("--all", 0), [""; 0]);
    for log in [pair.primary.log(), pair.backup.log()] {
        assert!(!log.contains("out of shared memory"));
    }
}

#[test]
fn a_first_copy_ends_while_tables_come_and_go() {
    let count = sized(300, 1000);
    let mut pair = Databases::configured("", &for_each(count, SMALL_TABLE));
    let is_over = AtomicBool::new(false);
    let mut session = pair.primary.session();
    // A copy must never keep it waiting for long.
    session.run("SET lock_timeout = '2s'");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                session.run(&SMALL_TABLE.replace('#', &(count + number).to_string()));
                session.run(&format!(
                    "GRANT SELECT ON t{} TO PUBLIC; DROP TABLE t{number}; SELECT pg_sleep(0.9)",
                    count + number
                ));
            }
        });
        let started = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| pair.start()));
        is_over.store(true, Ordering::Relaxed);
        started.unwrap();
    });
    pair.assert_equal();
    assert_eq!(pair.b.copies(), 1);
}

#[test]
fn a_first_copy_shows_its_progress_and_keeps_finished_tables_across_restarts() {
    // Each is too large to share its copy with another.
    let table = "CREATE TABLE t# (id int PRIMARY KEY, v text) WITH (fillfactor = 10);
        INSERT INTO t# SELECT n, repeat('x', 700) FROM generate_series(1, 2200) AS n";
    let mut pair = Databases::configured("copy_rate = '1MiB'", &for_each(6, table));
    pair.a.start();
    pair.b.start();
    let copy = until("the primary has an estimate", || {
        Some(pair.a.figure("copy")).filter(|copy| copy["remaining_seconds"].is_u64())
    });
    assert!(copy["done_bytes"].as_u64() < copy["total_bytes"].as_u64());
    pair.a
        .run("status")
        .exits(3)
        .says("shop to beta [")
        .says("% of ");
    assert!(pair.a.status()["failover_loss_seconds"].is_null());

    // A table's rows keep the transaction that has brought them.
    let origins = for_each(6, "SELECT min(xmin::text) FROM t#");
    let mut kept = Vec::<String>::new();
    for _ in 0..2 {
        let earlier = kept.len();
        until_true("another table is finished", || {
            kept = pair
                .backup
                .sql(&origins)
                .split_whitespace()
                .map(String::from)
                .collect();
            kept.len() > earlier
        });
        pair.b.kill();
        pair.b.start();
    }
    assert!(kept.len() < 6);
    pair.assert_equal();
    let now = pair.backup.sql(&origins);
    assert!(
        kept.iter()
            .all(|origin| now.lines().any(|line| line == origin))
    );
    assert!(pair.a.figure("copy").is_null());
    assert_eq!(pair.b.copies(), 1);
}

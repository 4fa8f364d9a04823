//! No session on a backup keeps it from taking over.

use std::process::Stdio;

use nix::sys::signal::Signal;
use rig::ledger;
use rig::postgres::{Databases, MODES, Session};
use rig::process::Running;

use super::assert_same;

const WAITING: &str = "SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event_type = 'Lock'";

/// They hold their locks for good: a transaction, and a dump whose output nobody reads.
fn readers(pair: &Databases) -> (Session, Running) {
    let mut session = pair.backup.session();
    session.run("BEGIN; SELECT count(*) FROM orders; SELECT last_value FROM orders_id_seq");
    let mut dump = pair.backup.program("pg_dump");
    let dump = Running::start(dump.stdout(Stdio::piped()).stderr(Stdio::null()));
    pair.backup.until_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pg_dump' AND query LIKE 'COPY%'",
        "1",
    );
    (session, dump)
}

fn fill(pair: &Databases, prefix: &str) {
    pair.primary.sql(&format!(
        "INSERT INTO orders (name) SELECT '{prefix}' || repeat('-', 200) || n FROM generate_series(1, 5000) AS n"
    ));
    pair.a.wait();
}

#[test]
fn a_failover_and_a_switchover_end_the_readers_that_are_in_their_way() {
    for mode in MODES {
        let mut pair = ledger::pair(mode);
        fill(&pair, "old");
        let _readers = readers(&pair);
        pair.primary.sql("TRUNCATE orders CASCADE");
        pair.primary
            .sql("INSERT INTO orders (name) VALUES ('kept')");
        pair.backup.until_sql(WAITING, "t");
        pair.b.until_safe();
        pair.a.kill();
        pair.primary.stop(Signal::SIGQUIT);
        pair.b
            .run("failover --force --yes")
            .exits(0)
            .says("in the way")
            .says("pg_dump");
        assert_eq!(pair.backup.sql("SELECT name FROM orders"), "kept");

        pair.primary.start();
        pair.a.start();
        pair.a.run("rejoin --yes").exits(0);
        pair.trade_places();
        fill(&pair, "new");
        let _readers = readers(&pair);
        pair.primary.sql("ALTER TABLE orders ADD note text");
        pair.backup.until_sql(WAITING, "t");
        pair.switch_over();
        pair.primary
            .sql("INSERT INTO orders (name, note) VALUES ('last', 'paid')");
        assert_same(&pair);
    }
}

#[test]
fn a_reader_holds_up_neither_synchronous_commits_nor_the_capture_of_the_node_that_takes_over() {
    let mut pair = ledger::pair("delivery = 'sync'\nsync_timeout = 'never'");
    fill(&pair, "old");
    let _readers = readers(&pair);
    pair.primary.sql("ALTER TABLE lines ADD note text");
    pair.primary
        .sql("INSERT INTO orders (name) VALUES ('kept')");
    pair.a.kill();
    pair.primary.stop(Signal::SIGQUIT);
    pair.b.run("failover --force --yes").exits(0);
    assert_eq!(pair.backup.sql("SELECT count(*) FROM orders"), "5001");

    let mut reader = pair.backup.session();
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM orders");
    pair.primary.start();
    pair.a.start();
    pair.a.run("rejoin --yes").exits(0);
    pair.trade_places();
    pair.primary
        .sql("INSERT INTO orders (name) VALUES ('last')");
    assert_same(&pair);
}

#[test]
fn neither_a_prepared_reader_nor_a_session_in_another_database_holds_a_failover_up() {
    let mut pair = Databases::configured("", &format!("{}; CREATE ROLE clerk", ledger::SCHEMA));
    pair.backup.restart_with("max_prepared_transactions = 1");
    pair.start();
    pair.backup
        .sql("BEGIN; SELECT count(*) FROM orders; PREPARE TRANSACTION 'it''s reading'");
    let mut other = pair.backup.program("psql");
    other.args([
        "-Xqdpostgres",
        "-cBEGIN; ALTER ROLE clerk CREATEDB; SELECT pg_sleep(1000)",
    ]);
    let _other = Running::start(other.stderr(Stdio::null()));
    pair.backup.until_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
        "1",
    );
    pair.primary
        .sql("ALTER ROLE clerk LOGIN; TRUNCATE orders CASCADE");
    pair.primary
        .sql("INSERT INTO orders (name) VALUES ('kept')");
    pair.b.until_safe();
    pair.a.kill();
    pair.b
        .run("failover --force --yes")
        .exits(0)
        .says("it's reading");
    assert_eq!(
        pair.backup
            .sql("INSERT INTO orders (name) VALUES ('new'); SELECT count(*) FROM orders"),
        "2"
    );
}

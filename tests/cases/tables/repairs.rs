//! A repair of the definitions beside apply: what goes on meanwhile, and what it leaves of stored values.

use rig::postgres::{Databases, Session};
use rig::versions::Version;
use rig::{on_each_version, until_true};

/// `gate()` waits on a server where [`close_gate`] has been called.
const SCHEMA: &str = "CREATE TABLE others (n int);
    CREATE FUNCTION gate() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
        WHILE EXISTS (SELECT FROM pg_locks WHERE (locktype, objid) = ('advisory', 4242)) LOOP PERFORM pg_sleep(0.01); END LOOP;
        RETURN 1;
    END $$;";
const SECOND_GROUP: &str = "[groups.second]\nSTORES\nstart_journaling = ['table:public.two*']";

/// No trigger can tell what a function in SQL has run.
fn hidden(statement: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION pg_temp.once() RETURNS void LANGUAGE sql AS $once${statement}$once$; SELECT pg_temp.once();"
    )
}

/// Runs a statement whose repair calls `gate()`, and returns while that waits for the session to end.
fn close_gate(pair: &Databases, statement: &str) -> Session {
    let mut keeper = pair.backup.session();
    keeper.run("SELECT pg_advisory_lock(4242)");
    pair.primary.sql(&hidden(statement));
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    pair.backup.until_sql(waiting, "1");
    keeper
}

#[track_caller]
fn assert_others_arrive(pair: &Databases) {
    let number = (pair.primary)
        .sql("INSERT INTO others SELECT coalesce(min(n), 0) - 1 FROM others RETURNING n");
    pair.backup.until_sql("SELECT min(n) FROM others", &number);
}

on_each_version!(a_replacement_holds_up_no_other_table_and_a_takeover_amid_it_keeps_foreign_keys);
fn a_replacement_holds_up_no_other_table_and_a_takeover_amid_it_keeps_foreign_keys(
    version: Version,
) {
    let schema = format!(
        "{SCHEMA} CREATE TABLE orders (id serial PRIMARY KEY); INSERT INTO orders DEFAULT VALUES;
         CREATE TABLE lines (id serial, of int REFERENCES orders);
         CREATE TABLE log (id int, note text) PARTITION BY RANGE (id);
         CREATE TABLE log_old PARTITION OF log FOR VALUES FROM (0) TO (100000); CREATE TABLE log_new PARTITION OF log DEFAULT;
         INSERT INTO log SELECT generate_series(1, 10000), repeat('x', 1000);
         CREATE TABLE notes (id int); CREATE POLICY logged ON notes USING (id IN (SELECT id FROM log_old))"
    );
    let mut pair = Databases::running_on(version, "", &schema);
    for (statement, meanwhile) in [
        (
            "ALTER TABLE orders ADD first int DEFAULT gate()",
            "INSERT INTO orders DEFAULT VALUES; INSERT INTO lines (of) VALUES (1)",
        ),
        (
            "ALTER TABLE log_old ADD CHECK (CASE id WHEN 1 THEN gate() = 1 END)",
            "INSERT INTO log VALUES (100000); INSERT INTO notes VALUES (1)",
        ),
    ] {
        let gate = close_gate(&pair, statement);
        pair.primary.sql(meanwhile);
        let written = std::time::Instant::now();
        assert_others_arrive(&pair);
        until_true("the loss counts from before that", || {
            for node in [&pair.a, &pair.b] {
                assert!(node.safe_until() < Some(written), "on {}", node.name);
            }
            written.elapsed().as_secs() >= 2
        });
        drop(gate);
        pair.assert_equal();
    }
    assert_eq!(pair.b.copies(), 1);

    let _gate = close_gate(&pair, "ALTER TABLE orders ADD second int DEFAULT gate()");
    let shared = "INSERT INTO others SELECT nextval('orders_id_seq') RETURNING n";
    let number = pair.primary.sql(shared);
    pair.backup.until_sql("SELECT max(n) FROM others", &number);
    pair.a.kill();
    (pair.b.run("failover --force --yes --accept-incomplete")).exits(0);
    assert_eq!(pair.backup.sql("SELECT count(*) FROM orders"), "2");
    let next = format!("SELECT nextval(pg_get_serial_sequence('orders', 'id')) > {number}");
    assert_eq!(pair.backup.sql(&next), "t");
    let orphan = pair.backup.try_sql("INSERT INTO lines (of) VALUES (9)");
    orphan.exits(1).says("violates foreign key");
}

#[test]
fn a_repair_waits_neither_for_a_lock_on_another_table_nor_for_autovacuum_and_needs_little_memory() {
    let columns: String = (1..=450)
        .map(|n| format!(", c{n} float8 DEFAULT random()"))
        .collect();
    let schema = format!(
        "{SCHEMA} CREATE TABLE wide (id int {columns}); INSERT INTO wide DEFAULT VALUES;
         CREATE POLICY listed ON others USING (n IN (SELECT id FROM wide));
         CREATE TABLE items (id int PRIMARY KEY, note text COMPRESSION lz4);
         INSERT INTO items SELECT generate_series(1, 150), repeat('x', 1000000);
         CREATE TABLE dusty (n int) WITH (fillfactor = 10, autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
         INSERT INTO dusty SELECT generate_series(1, 50000)"
    );
    let mut pair = Databases::running("", &schema);
    let mut migration = pair.primary.session();
    migration.run("BEGIN; LOCK others");
    let before = pair.b.peak_bytes();
    let widen = hidden("ALTER TABLE items ADD price int");
    (pair.primary).sql(&format!("{widen} INSERT INTO items VALUES (0, '', 5)"));
    pair.backup.until_sql("SELECT sum(price) FROM items", "5");
    assert!(pair.b.peak_bytes() < before + (100 << 20));

    // Its replacement would take a policy from the table that is locked.
    let policy = "SELECT count(*) FROM pg_policy";
    pair.primary.sql(&hidden("ALTER TABLE wide ADD last int"));
    let logged = pair.b.log().len();
    pair.primary
        .sql(&hidden("ALTER TABLE items ADD weight int"));
    until_true("a repair has run since", || {
        pair.b.log()[logged..].contains("made as the primary has them: table public.items")
    });
    assert_eq!(pair.backup.sql(policy), "1");
    migration.run("COMMIT");
    pair.a.wait();
    pair.same_answer("SELECT c450, last FROM wide");

    (pair.backup).admin("ALTER SYSTEM SET autovacuum = on");
    (pair.backup).admin("ALTER SYSTEM SET autovacuum_naptime = 1");
    pair.backup.admin("SELECT pg_reload_conf()");
    let vacuums = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'autovacuum: %dusty'";
    pair.backup.until_sql(vacuums, "1");
    pair.primary.sql(&hidden("ALTER TABLE dusty ADD m int"));
    pair.a.wait();
    pair.same_answer("SELECT count(n), count(m) FROM dusty");
}

const TYPED: &str = "CREATE TYPE mood AS ENUM ('glad', 'sad'); CREATE TYPE spot AS (x int, y int); CREATE TABLE sizes (x int, y int);
    CREATE TABLE size () INHERITS (sizes); CREATE TABLE two_spots OF spot; CREATE TEXT SEARCH CONFIGURATION words (COPY = english);
    CREATE TABLE two_texts (id serial PRIMARY KEY, found tsvector GENERATED ALWAYS AS (to_tsvector('public.words', 'running dogs')) STORED);
    CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE RETURN n * 2;
    CREATE TABLE two (id serial PRIMARY KEY, mood mood, spot spot, size size);
    CREATE TABLE two_sums (id serial PRIMARY KEY, sum int GENERATED ALWAYS AS (twice(id)) STORED)";
const ADD_ROWS: &str = "INSERT INTO two (mood, spot, size) VALUES ('glad', (1, 1), (2, 2)); INSERT INTO two_sums DEFAULT VALUES;
    INSERT INTO two_spots VALUES (3, 3); INSERT INTO two_texts DEFAULT VALUES;";
/// Each changes stored values, or those that are computed from then on, and may leave the definitions as they were.
const REINTERPRETATIONS: [&str; 5] = [
    "ALTER TYPE mood RENAME VALUE 'glad' TO 'mixed'; ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'; ALTER TYPE mood RENAME VALUE 'mixed' TO 'sad';",
    "ALTER TYPE spot DROP ATTRIBUTE y CASCADE, ADD ATTRIBUTE y int CASCADE;",
    "ALTER TABLE sizes DROP y, ADD y int;",
    "ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR asciiword WITH simple;",
    "CREATE OR REPLACE FUNCTION twice(n int) RETURNS int IMMUTABLE RETURN n * 2 + 100;",
];

/// A dump lacks generated columns.
#[track_caller]
fn assert_same_values(pair: &Databases) {
    pair.assert_equal();
    pair.same_answer("SELECT array_agg(sum ORDER BY id) FROM two_sums");
    pair.same_answer("SELECT array_agg(found ORDER BY id) FROM two_texts");
}

#[test]
fn rows_that_rest_on_a_type_or_a_function_come_out_right_if_its_statement_is_skipped() {
    let pair = Databases::running("", TYPED);
    for statements in REINTERPRETATIONS {
        (pair.primary).sql(&format!("{ADD_ROWS} {} {ADD_ROWS}", hidden(statements)));
        assert_same_values(&pair);
    }
    assert_eq!(pair.b.copies(), 1);
}

/// `catch_up` returns once the group that is not paused has applied the statements.
fn with_a_group_behind(late: &str, catch_up: impl Fn(&Databases)) {
    let mut pair = Databases::configured("", &format!("{SCHEMA} {TYPED}"));
    pair.add_to_config(SECOND_GROUP);
    pair.start();
    for statements in REINTERPRETATIONS {
        pair.b.run(&format!("pause --group {late}")).exits(0);
        (pair.primary).sql(&format!("{ADD_ROWS} {statements} {ADD_ROWS}"));
        catch_up(&pair);
        pair.b.run(&format!("resume --group {late}")).exits(0);
        assert_same_values(&pair);
    }
}

#[test]
fn they_come_out_right_if_another_group_replays_it_early() {
    with_a_group_behind("second", assert_others_arrive);
}

#[test]
fn they_come_out_right_if_another_group_replays_it_late() {
    with_a_group_behind("shop", |pair| {
        pair.until_same_answer("SELECT count(*) FROM two");
    });
}

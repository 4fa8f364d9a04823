//! Copies after the first: what they bring, what they keep, and whom they must not hinder.

use super::{ITEMS, insert};
use rig::postgres::{Databases, some_modes};

/// A statement that a backup cannot replay, because it comes from a function in SQL.
pub(super) fn unreplayable(statement: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION pg_temp.once() RETURNS void LANGUAGE sql AS $once$ {statement} $once$; SELECT pg_temp.once()"
    )
}

#[test]
fn a_change_that_cannot_be_replayed_arrives_by_a_copy_and_never_breaks_the_application() {
    for mode in some_modes() {
        let mut pair = Databases::running(mode, include_str!("types.sql"));
        pair.backup.tamper("CREATE TABLE mine AS SELECT 1 AS n");
        pair.primary.script(&format!(
            "{ITEMS}; INSERT INTO items VALUES (1); {}",
            unreplayable("ALTER TYPE mood ADD VALUE 'new'")
        ));
        pair.a.wait();
        pair.a.stop();
        pair.primary.script(
            "ALTER TABLE items DROP CONSTRAINT items_pkey; UPDATE items SET note = 'no key';
             ALTER TABLE samples ADD added float DEFAULT random(); DROP TABLE odd_keys; DROP EXTENSION seg CASCADE",
        );
        pair.a.start();
        pair.a.wait();
        pair.primary.sql("UPDATE items SET id = 2");
        assert_eq!(pair.backup.sql("TABLE mine"), "1");
        pair.backup.tamper("DROP TABLE mine");
        pair.assert_equal();
        assert!(!pair.b.log().contains("apply-failed"));
    }
}

#[test]
fn a_new_schema_never_takes_the_backups_own_data_with_it() {
    let pair = Databases::running("", &format!("{ITEMS}; CREATE TYPE mood AS ENUM ('ok')"));
    pair.backup
        .tamper("CREATE TABLE mine AS SELECT 'ok'::mood AS m");
    pair.primary
        .sql(&unreplayable("ALTER TYPE mood ADD VALUE 'new'"));
    pair.b.until_problem(
        "unprotected",
        "table public.mine did not come from the primary",
    );
    pair.backup.tamper("ALTER TABLE mine ALTER m TYPE text");
    pair.until_same_answer("SELECT enum_range(NULL::mood)");
    pair.primary.sql("CREATE TABLE mine (n int)");
    pair.b
        .until_problem("object-held", "has its own table public.mine");
    pair.primary.sql(&insert(1, 1));
    pair.until_same_answer("TABLE items");
    assert_eq!(pair.backup.sql("TABLE mine"), "ok");
    pair.backup.tamper("DROP TABLE mine");
    pair.a.until_state("table:public.mine", "active");
    pair.assert_equal();
}

#[test]
fn a_new_schema_has_exactly_the_primarys_rights_and_any_kind_of_object() {
    let schema = format!(
        "{ITEMS}; CREATE ROLE reporter; GRANT CREATE ON SCHEMA public TO reporter;
         ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO reporter;
         CREATE FUNCTION f() RETURNS int RETURN 1; ALTER DEFAULT PRIVILEGES REVOKE ALL ON FUNCTIONS FROM PUBLIC;
         CREATE AGGREGATE tally(*) (sfunc = int8inc, stype = int8, initcond = 0);
         CREATE AGGREGATE rank2(ORDER BY float8) (sfunc = float8pl, stype = float8);
         CREATE PROCEDURE p(OUT a int, b int) LANGUAGE sql AS 'SELECT 1';
         CREATE PROCEDURE p(a int, b int) LANGUAGE sql AS 'SELECT 1';
         CREATE COLLATION c (locale = 'C'); CREATE STATISTICS s ON id, note FROM items;
         CREATE OPERATOR === (function = int4eq, leftarg = int, rightarg = int);
         CREATE TYPE t AS (n int); CREATE CAST (t AS int) WITH INOUT; CREATE FOREIGN DATA WRAPPER w;
         CREATE SERVER s FOREIGN DATA WRAPPER w; CREATE FOREIGN TABLE far () SERVER s;
         CREATE TEXT SEARCH CONFIGURATION c (COPY = simple); CREATE VIEW v0 AS TABLE items"
    );
    let pair = Databases::running("", &schema);
    pair.primary.sql(&unreplayable(
        "REVOKE CREATE ON SCHEMA public FROM reporter; CREATE TABLE more ();
         ALTER DEFAULT PRIVILEGES IN SCHEMA public REVOKE SELECT ON TABLES FROM reporter;
         DROP AGGREGATE tally(*), rank2(ORDER BY float8); DROP PROCEDURE p(IN int, IN int); DROP COLLATION c;
         DROP STATISTICS s; DROP OPERATOR === (int, int); DROP TYPE t CASCADE; DROP FOREIGN DATA WRAPPER w CASCADE;
         DROP TEXT SEARCH CONFIGURATION c; CREATE OR REPLACE FUNCTION f() RETURNS int AS 'SELECT 2' LANGUAGE sql",
    ));
    for round in 0..15 {
        pair.primary.sql(&format!(
            "ALTER VIEW v{round} RENAME TO v{}; SELECT pg_sleep(0.1)",
            round + 1
        ));
    }
    pair.assert_equal();
    pair.a.run("status").exits(0);
}

#[test]
fn materialized_views_are_copied_though_their_queries_would_now_fail_or_give_other_rows() {
    let schema = format!(
        "{ITEMS}; INSERT INTO items VALUES (1); CREATE VIEW v AS SELECT id FROM items;
         CREATE MATERIALIZED VIEW top AS TABLE v; CREATE MATERIALIZED VIEW base AS SELECT id FROM items;
         CREATE OR REPLACE VIEW v AS TABLE base; CREATE MATERIALIZED VIEW tenth AS SELECT 10 / id FROM items;
         UPDATE items SET id = 0"
    );
    let pair = Databases::running("", &schema);
    assert_eq!(pair.backup.sql("TABLE top"), "1");
    assert_eq!(pair.backup.sql("TABLE tenth"), "10");
}

#[test]
fn a_truncate_leaves_the_backups_own_tables_alone_and_a_reader_in_its_way_is_named() {
    let pair = Databases::running("", &format!("{ITEMS}; INSERT INTO items VALUES (1)"));
    let mut reader = pair.backup.session();
    let pid = reader.run("BEGIN; SELECT pg_backend_pid() FROM items");
    pair.primary
        .sql("TRUNCATE items; INSERT INTO items VALUES (2)");
    pair.a.until_problem("apply-blocked", &format!("pid {pid}"));
    reader.run("COMMIT");
    pair.assert_equal_by_journal();

    pair.backup
        .tamper("CREATE TABLE mine (id int REFERENCES items); INSERT INTO mine VALUES (2)");
    pair.primary.sql("TRUNCATE items");
    pair.a.wait();
    assert_eq!(
        pair.backup
            .sql("SELECT id, (SELECT count(*) FROM items) FROM mine"),
        "2|0"
    );
}

#[test]
fn a_migration_never_fails_because_of_the_copy_that_its_first_step_began() {
    let pair = Databases::running("", "CREATE TABLE a (); CREATE TABLE b ()");
    let mut migration = pair.primary.session();
    for (round, delay) in [0.05, 0.15, 0.3].into_iter().enumerate() {
        migration.run(&format!(
            "BEGIN; {}; COMMIT; SELECT pg_sleep({delay});
             BEGIN; ALTER TABLE b ADD c{round} int; SELECT pg_sleep(1.5); ALTER TABLE a ADD c{round} int; COMMIT",
            unreplayable(&format!("CREATE INDEX ON a ((1 + {round}))"))
        ));
        pair.assert_equal();
    }
}

#[test]
fn a_slow_copy_gives_way_to_the_application() {
    let schema = format!("{ITEMS}; {}", insert(1, 300_000));
    let mut pair = Databases::configured("copy_rate = '64KiB'", &schema);
    pair.a.start();
    pair.b.start();
    pair.primary.until_sql(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ClientWrite'",
        "1",
    );
    pair.primary
        .sql("SET lock_timeout = '1min'; TRUNCATE items");
    pair.b.stop();
    pair.b.start();
    pair.assert_equal();
    assert!(!pair.b.log().contains("backup-changed"));
}

#[test]
fn a_table_that_is_renamed_or_truncated_while_it_awaits_its_repair_keeps_its_values() {
    let pair = Databases::running(
        "",
        "CREATE TABLE events AS SELECT 1 AS n; CREATE TABLE notes AS SELECT 'kept' AS note",
    );
    for (round, (table, change)) in [
        (
            "events",
            "UPDATE events SET n = 2; TRUNCATE events; INSERT INTO events VALUES (3)",
        ),
        (
            "events",
            "ALTER TABLE events RENAME TO old_events; CREATE TABLE events (n int)",
        ),
        (
            "notes",
            "ALTER TABLE notes RENAME note TO old_note; ALTER TABLE notes ADD note text",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        // A reader keeps the repair waiting.
        let mut reader = pair.backup.session();
        reader.run(&format!("BEGIN; TABLE {table}"));
        pair.primary.sql(&unreplayable(&format!(
            "ALTER TABLE {table} ADD more_{round} int"
        )));
        pair.b.until_problem("object-held", "locked");
        pair.primary.script(change);
        reader.run("COMMIT");
        pair.backup.until_sql(
            &format!("SELECT count(*) FROM pg_attribute WHERE attname = 'more_{round}'"),
            "1",
        );
        pair.assert_equal();
    }
}

//! Copies after the first: what they bring, what they keep, and whom they must not hinder.

use super::{ITEMS, insert};
use rig::postgres::{Databases, some_modes};

/// DDL that a backup cannot replay.
pub(super) const UNREPLAYABLE: &str = "CREATE TEMP TABLE passing (); CREATE TABLE like_it (LIKE passing); DROP TABLE like_it, passing";

#[test]
fn a_change_that_cannot_be_replayed_arrives_by_a_copy_and_never_breaks_the_application() {
    for mode in some_modes() {
        let mut pair = Databases::running(mode, include_str!("types.sql"));
        pair.backup.tamper("CREATE TABLE mine AS SELECT 1 AS n");
        pair.primary.script(&format!(
            "{ITEMS}; INSERT INTO items VALUES (1); ALTER TYPE mood ADD VALUE 'new'; {UNREPLAYABLE}"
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
    pair.primary.sql(UNREPLAYABLE);
    pair.b.until_problem(
        "apply-failed",
        "table public.mine did not come from the primary",
    );
    pair.backup.tamper("ALTER TABLE mine ALTER m TYPE text");
    pair.a.wait();
    pair.primary.sql("CREATE TABLE mine (n int)");
    pair.b
        .until_problem("apply-failed", "has its own table public.mine");
    assert_eq!(pair.backup.sql("TABLE mine"), "ok");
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
    pair.primary.sql(&format!(
        "{UNREPLAYABLE}; REVOKE CREATE ON SCHEMA public FROM reporter; CREATE TABLE more ()"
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
            "BEGIN; {UNREPLAYABLE}; COMMIT; SELECT pg_sleep({delay});
             BEGIN; ALTER TABLE b ADD c{round} int; SELECT pg_sleep(1.5); ALTER TABLE a ADD c{round} int; COMMIT"
        ));
        pair.assert_equal();
    }
}

#[test]
fn a_slow_copy_gives_way_to_the_application_and_a_truncate_during_one_is_noticed() {
    let schema = format!(
        "{ITEMS}; {}; CREATE TABLE stage AS SELECT 1 AS n",
        insert(1, 300_000)
    );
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

    // A reader holds the backup between the snapshot and the rows.
    let mut reader = pair.backup.session();
    reader.run("BEGIN; TABLE stage");
    pair.primary.sql(UNREPLAYABLE);
    pair.b.until_problem("syncing", "readers");
    pair.primary
        .script("UPDATE stage SET n = 2; TRUNCATE stage; INSERT INTO stage VALUES (3)");
    reader.run("COMMIT");
    pair.assert_equal();
    assert!(!pair.b.log().contains("backup-changed"));
}

#[test]
fn a_table_or_a_column_that_is_renamed_during_a_copy_keeps_its_values() {
    let pair = Databases::running(
        "",
        "CREATE TABLE events AS SELECT 1 AS n; CREATE TABLE notes AS SELECT 'kept' AS note",
    );
    for renaming in [
        "ALTER TABLE events RENAME TO old_events; CREATE TABLE events (n int)",
        "ALTER TABLE notes RENAME note TO old_note; ALTER TABLE notes ADD note text",
    ] {
        // A reader holds the backup between the snapshot and the rows.
        let mut reader = pair.backup.session();
        reader.run("BEGIN; TABLE notes");
        pair.primary.sql(&format!(
            "{UNREPLAYABLE}; CREATE TABLE more_{} ()",
            renaming.len()
        ));
        pair.b.until_problem("syncing", "readers");
        pair.primary.sql(renaming);
        reader.run("COMMIT");
        pair.assert_equal();
    }
}

//! One object's trouble costs that object: statements that cannot be replayed, objects that cannot be made, and
//! rows that cannot be sent.

use std::collections::BTreeSet;

use rig::postgres::Databases;
use rig::versions::Version;
use rig::{on_each_version, until_true};

use super::{ITEMS, insert};

/// Runs `change`, and returns the tables that the backup has resynced for it. It must not copy them all.
#[track_caller]
fn resynced_by(pair: &Databases, change: impl FnOnce()) -> String {
    pair.a.wait();
    let copies = pair.b.copies();
    let logged = pair.b.log().len();
    change();
    pair.a.wait();
    assert_eq!(pair.b.copies(), copies);
    let log = pair.b.log().split_off(logged);
    let resyncs = log
        .lines()
        .filter_map(|line| line.split_once(": resynced "));
    let names = resyncs.flat_map(|(_, rest)| rest.split(": ").next().unwrap().split("; "));
    let tables: BTreeSet<_> = names
        .filter_map(|name| name.strip_prefix("table:public."))
        .collect();
    tables.into_iter().collect::<Vec<_>>().join(" ")
}

/// Each statement, with the tables that it may cost.
const UNREPLAYABLE: [(&str, &str); 14] = [
    ("DROP INDEX failed", ""),
    (
        "CREATE TEMP TABLE model (id serial PRIMARY KEY); CREATE TABLE alike (LIKE model INCLUDING INDEXES); INSERT INTO alike VALUES (1)",
        "alike",
    ),
    (
        "CREATE FUNCTION as_app() RETURNS int SET role = app RETURN 1",
        "",
    ),
    (
        "CREATE TABLE log_new PARTITION OF log FOR VALUES FROM (now()) TO (MAXVALUE); INSERT INTO log VALUES ('3000-01-01')",
        "log_new",
    ),
    (
        "ALTER TABLE log ATTACH PARTITION log_loose FOR VALUES FROM ('2001-01-01') TO (now() - interval '1 day')",
        "log_loose",
    ),
    (
        "EXPLAIN ANALYZE CREATE TABLE explained AS SELECT 1 AS n",
        "explained",
    ),
    (
        "EXPLAIN ANALYZE CREATE MATERIALIZED VIEW explained_view AS SELECT random()",
        "explained_view",
    ),
    (
        "SELECT hidden('CREATE UNIQUE INDEX ON items (id, note)')",
        "",
    ),
    (
        "SELECT hidden('GRANT SELECT ON items TO app'), hidden('COMMENT ON TABLE items IS ''all''')",
        "",
    ),
    (
        "SELECT hidden('ALTER TABLE items ADD price int DEFAULT 5'); UPDATE items SET price = id",
        "items",
    ),
    (
        "SET app.tenant = 7; ALTER TABLE items ADD tenant text DEFAULT current_setting('app.tenant')",
        "items",
    ),
    (
        "SELECT hidden('ALTER TABLE items RENAME TO goods'); CREATE TABLE items AS SELECT 1 AS id",
        "goods items",
    ),
    (
        "SELECT hidden('ALTER TYPE mood ADD VALUE ''sad'' BEFORE ''glad''')",
        "moods",
    ),
    (
        "SELECT hidden('DROP TABLE orders'); REASSIGN OWNED BY app TO postgres",
        "",
    ),
];

on_each_version!(a_statement_that_cannot_be_replayed_costs_at_most_its_own_tables);
fn a_statement_that_cannot_be_replayed_costs_at_most_its_own_tables(version: Version) {
    let schema = format!(
        "{ITEMS}; INSERT INTO items VALUES (1, 'same'), (2, 'same'); CREATE ROLE app;
         CREATE VIEW notes AS SELECT note FROM items; CREATE TABLE orders (id serial, item int REFERENCES items);
         INSERT INTO orders (item) VALUES (1); CREATE TYPE mood AS ENUM ('glad');
         CREATE TABLE moods (id serial PRIMARY KEY, mood mood); INSERT INTO moods (mood) VALUES ('glad');
         ALTER TABLE moods OWNER TO app; CREATE TABLE log (at timestamptz PRIMARY KEY) PARTITION BY RANGE (at);
         CREATE TABLE log_old PARTITION OF log FOR VALUES FROM (MINVALUE) TO ('2001-01-01');
         CREATE TABLE log_loose (LIKE log); INSERT INTO log_loose VALUES ('2002-01-01');
         CREATE FUNCTION hidden(statement text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
             EXECUTE format('CREATE OR REPLACE FUNCTION pg_temp.once() RETURNS void LANGUAGE sql AS %L', statement);
             EXECUTE 'SELECT pg_temp.once()';
         END $$"
    );
    let mut pair = Databases::configured_on(version, "", &schema);
    pair.primary.fill_small_pgbench();
    pair.start();
    let load = pair.primary.pgbench();
    let failed = "CREATE UNIQUE INDEX CONCURRENTLY failed ON items (note)";
    pair.primary.try_sql(failed).exits(1);
    for (statement, tables) in UNREPLAYABLE {
        let resynced = resynced_by(&pair, || drop(pair.primary.sql(statement)));
        assert_eq!(resynced, tables, "{statement}");
    }
    drop(load);
    pair.until_quiet();
    pair.assert_equal();
    assert_eq!(pair.b.audit("--all", 0), [""; 0]);
    pair.b.run("saved").exits(0).says("nothing is saved");
    pair.a.run("status").exits(0);
}

on_each_version!(a_value_that_the_server_cannot_print_does_not_stop_capture);
fn a_value_that_the_server_cannot_print_does_not_stop_capture(version: Version) {
    let unprintable = |name: &str, binary: &str| {
        format!(
            "CREATE TYPE {name}; CREATE FUNCTION {name}_in(cstring) RETURNS {name} STRICT LANGUAGE internal AS 'textin';
             CREATE FUNCTION {name}_out({name}) RETURNS cstring STRICT LANGUAGE internal AS 'pg_ddl_command_out';
             CREATE FUNCTION {name}_send({name}) RETURNS bytea STRICT LANGUAGE internal AS 'textsend';
             CREATE TYPE {name} (INPUT = {name}_in, OUTPUT = {name}_out, {binary} LIKE = text);
             CREATE TABLE of_{name} (id int PRIMARY KEY, value {name});"
        )
    };
    let schema = unprintable("mute", "SEND = mute_send,") + &unprintable("opaque", "") + ITEMS;
    let pair = Databases::running_on(version, "", &schema);
    // With no binary form either, nothing tells which tables its transaction has changed.
    for (id, table, copies) in [(1, "of_mute", 1), (2, "of_opaque", 2)] {
        pair.primary.sql(&format!(
            "INSERT INTO {table} VALUES (1, 'x'); INSERT INTO items VALUES ({id})"
        ));
        pair.b.until_problem("object-held", table);
        (pair.backup).until_sql("SELECT max(id) FROM items", &id.to_string());
        pair.primary.sql(&format!("TRUNCATE {table}"));
        pair.b.run(&format!("resync table:public.{table}")).exits(0);
        pair.assert_equal();
        assert_eq!(pair.b.copies(), copies);
    }
}

/// Later versions have no such rule.
#[test]
fn a_table_that_a_rule_turns_into_a_view_is_not_waited_for() {
    let pair = Databases::running_on(
        Version::V15,
        "",
        &format!("{ITEMS}; CREATE TABLE old (n int)"),
    );
    let rule = r#"CREATE RULE "_RETURN" AS ON SELECT TO # DO INSTEAD SELECT 1 AS n"#;
    pair.primary.sql(&format!(
        "CREATE TABLE new (n int); {}; {}",
        rule.replace('#', "new"),
        rule.replace('#', "old")
    ));
    pair.assert_equal();
    pair.a.run("status").exits(0);
}

#[test]
fn other_tables_go_on_while_a_repair_waits_and_its_table_keeps_its_rows_meanwhile() {
    let schema = format!(
        "{ITEMS}; INSERT INTO items VALUES (1); CREATE TABLE others (n int);
         CREATE FUNCTION widen() RETURNS void LANGUAGE sql AS 'ALTER TABLE items ADD price int'"
    );
    let pair = Databases::running("", &schema);
    let mut reader = pair.backup.session();
    reader.run("BEGIN; TABLE items");
    pair.primary
        .sql("SELECT widen(); INSERT INTO items VALUES (2, 'new', 5)");
    pair.b
        .until_problem("object-held", "keeps the table public.items locked");
    pair.primary.sql("INSERT INTO others VALUES (1)");
    pair.backup.until_sql("TABLE others", "1");

    // Now its copy is what has to wait.
    let mut migration = pair.primary.session();
    migration.run("BEGIN; LOCK items IN ACCESS EXCLUSIVE MODE");
    pair.primary.sql("CREATE TEMP TABLE model (n int); CREATE TABLE alike (LIKE model); INSERT INTO alike VALUES (7)");
    pair.backup
        .until_sql("SELECT to_regclass('alike')", "alike");
    pair.backup.until_sql("TABLE alike", "7");
    assert_eq!(reader.run("SELECT id FROM items; COMMIT"), "1");
    pair.a.run("status").exits(3);
    migration.run("COMMIT");
    pair.assert_equal();
}

#[test]
fn groups_that_share_a_database_each_replay_what_is_about_their_own_tables() {
    let schema =
        "CREATE TABLE one (id serial PRIMARY KEY); CREATE TABLE two (id serial PRIMARY KEY);
        CREATE TABLE idle_one AS SELECT 1 AS n; CREATE TABLE two_idle AS SELECT 2 AS n;
        CREATE TABLE one_more (n int); CREATE TABLE two_more (n int)";
    let mut pair = Databases::configured("", schema);
    pair.add_to_config("[groups.second]\nSTORES\nstart_journaling = ['table:public.two*']");
    pair.start();
    for (statements, tables) in [
        (
            "BEGIN; CREATE TYPE mood AS ENUM ('glad'); INSERT INTO two DEFAULT VALUES; ALTER TABLE two ADD mood mood;
             ALTER TABLE one ADD note text; INSERT INTO two (mood) VALUES ('glad'); INSERT INTO one (note) VALUES ('a'); COMMIT;
             CREATE INDEX by_mood ON two (mood); CREATE VIEW both_ AS SELECT note, mood FROM one, two;
             ALTER TABLE two ADD FOREIGN KEY (id) REFERENCES one NOT VALID; DROP INDEX by_mood;
             ALTER TYPE mood ADD VALUE 'sad'; UPDATE two SET mood = 'sad'; ALTER TABLE two RENAME mood TO humour",
            "",
        ),
        ("DROP TABLE one_more, two_more", ""),
        ("CREATE TABLE two_new (id serial); INSERT INTO two_new DEFAULT VALUES", "two_new"),
        ("DROP TYPE mood CASCADE; UPDATE two SET id = 1 WHERE id = 1", "two"),
    ] {
        assert_eq!(resynced_by(&pair, || pair.primary.script(statements)), tables, "{statements}");
        pair.assert_equal();
    }

    // Neither waits for the other for long.
    pair.b.run("pause --group second").exits(0);
    pair.primary.script("ALTER TABLE two ADD late int; ALTER TABLE one ADD early int; UPDATE one SET early = 1; UPDATE two SET late = 2");
    pair.backup
        .until_sql("SELECT to_jsonb(one) ->> 'early' FROM one", "1");
    pair.b.run("resume --group second").exits(0);
    pair.assert_equal();
    pair.a.run("status").exits(0);
}

#[test]
fn what_the_backup_cannot_make_is_named_for_as_long_as_that_lasts_and_the_rest_goes_on() {
    let schema = format!(
        "{ITEMS}; CREATE PROCEDURE p(a int, b int) LANGUAGE sql AS 'SELECT 1';
         CREATE PROCEDURE p(a int, OUT b int) LANGUAGE sql AS 'SELECT 1';
         CREATE TRANSFORM FOR int LANGUAGE sql (FROM SQL WITH FUNCTION prsd_lextype(internal), TO SQL WITH FUNCTION int4recv(internal))"
    );
    let mut pair = Databases::configured("", &schema);
    let mut session = pair.primary.session();
    session.run("CREATE TEMP TABLE passing (n int); CREATE FUNCTION on_passing(passing) RETURNS int RETURN 1");
    pair.start();
    pair.a
        .until_problem("unprotected", "function public.on_passing");
    pair.primary.sql(&insert(1, 3));
    pair.until_same_answer("SELECT count(*) FROM items");
    pair.b.stop();
    pair.b.start();
    pair.b.run("audit --all --repair").exits(0);
    pair.a.wait();
    pair.a.run("status").exits(3).says("on_passing");
    assert!(!pair.b.log().contains("unprotected: cleared"));

    // Neither of these fires a trigger.
    drop(session);
    until_true("it is no longer named", || {
        pair.a.run("status").code == Some(0)
    });
    pair.primary.sql("CREATE FUNCTION tidy() RETURNS void LANGUAGE sql AS 'DROP PROCEDURE p(IN int, IN int); DROP TRANSFORM FOR int LANGUAGE sql CASCADE'; SELECT tidy()");
    pair.assert_equal();
    assert_eq!(pair.b.copies(), 1);
}

/// As text, each of these rows is past the 1 GiB that PostgreSQL can put into one message.
#[test]
fn a_row_that_the_server_cannot_send_costs_only_the_tables_of_its_transaction() {
    let schema = format!(
        "{ITEMS}; CREATE TABLE huge (id int PRIMARY KEY, content bytea COMPRESSION lz4);
         CREATE TABLE keyless (n int, content bytea COMPRESSION lz4); CREATE TABLE beside (n int)"
    );
    let pair = Databases::running("", &schema);
    let megabytes =
        |count| format!("convert_to(repeat(repeat('x', 1000), {count} * 1000), 'SQL_ASCII')");
    pair.primary.script(&format!(
        "{}; BEGIN; INSERT INTO huge VALUES (1, {}); INSERT INTO beside VALUES (1); COMMIT; {}",
        insert(1, 1),
        megabytes(540),
        insert(2, 2)
    ));
    pair.a.until_problem("object-held", "table:public.huge");
    pair.until_same_answer("SELECT count(*), (TABLE beside) FROM items");
    pair.a.run("status").exits(3).says("not ready to switch");
    pair.primary.sql("DELETE FROM huge");
    pair.b.run("resync table:public.huge").exits(0);

    if rig::is_thorough() {
        pair.primary.sql(&format!(
            "INSERT INTO keyless VALUES (1, {})",
            megabytes(280)
        ));
        let update = || {
            drop(
                pair.primary
                    .sql("UPDATE keyless SET n = 2, content = content || 'y'"),
            )
        };
        assert_eq!(resynced_by(&pair, update), "keyless");
        pair.same_answer("SELECT n, md5(content) FROM keyless");
    }
    assert_eq!(pair.b.copies(), 1);
    assert!(!pair.b.log().contains("table:public.items"));
}

#[test]
fn force_holds_only_for_the_command_that_gave_it() {
    let mut pair = Databases::running("", &format!("{ITEMS}; {}", insert(1, 1000)));
    super::in_a_gap(&mut pair, "DELETE FROM items");
    pair.b.until_problem("apply-failed", "would delete most");
    pair.backup.stop(nix::sys::signal::Signal::SIGINT);
    assert_ne!(
        pair.b.run("resync table:public.items --force").code,
        Some(0)
    );
    pair.backup.start();
    until_true("the brake is on again", || {
        pair.b.run("resync table:public.items").code == Some(5)
    });
    assert_eq!(pair.backup.sql("SELECT count(*) FROM items"), "1000");
    pair.b.run("resync table:public.items --force").exits(0);
    pair.assert_equal();
}

#[test]
fn force_holds_only_for_the_objects_that_it_names() {
    let schema = format!(
        "{ITEMS}; {}; CREATE TABLE few AS SELECT generate_series(1, 10) AS n; CREATE TABLE kept AS TABLE few",
        insert(1, 1000)
    );
    let mut pair = Databases::configured(rig::ledger::PATHS, &schema);
    pair.a
        .sh("mkdir many; cd many; seq 50 | xargs touch ../kept");
    pair.start();
    pair.a.stop();
    pair.a.sh("rm -r many");
    pair.a.start();
    pair.b.until_problem("apply-failed", "would delete most");
    for command in [
        "resync file:typo",
        "resync file:kept",
        "audit --repair file:kept",
    ] {
        let refused = pair.a.run(&format!("{command} --force"));
        refused.exits(5).says("only for what you have named");
    }
    assert_eq!(pair.b.sh("ls many | wc -l"), "50\n");
    pair.a.run("resync file:many --force").exits(0);

    super::in_a_gap(&mut pair, "DELETE FROM items; DELETE FROM few");
    let deleted = std::time::Instant::now();
    pair.b.until_problem("apply-failed", "would delete most");
    assert!(pair.b.safe_until() < Some(deleted));
    pair.a.run("resync table:public.kept --force").exits(5);
    assert_eq!(pair.backup.sql("SELECT count(*) FROM items"), "1000");
    pair.a.run("resync table:public.items --force").exits(0);
    pair.assert_equal();
    let saved = "cat saved/*/shop/tables/public.few.csv | wc -l";
    assert_eq!(rig::process::sh(&pair.b.state, saved), "11\n");
}

//! Every kind of value, table and change arrives exact.

use nix::sys::signal::Signal;

use rig::postgres::{Databases, MODES, some_modes};
use rig::seeded;

/// Once as the changes come, and once as one batch, in which they are netted against each other.
fn assert_arrives(schema: &str, changes: &str) {
    for (mode, as_one_batch) in some_modes()
        .into_iter()
        .flat_map(|mode| [(mode, true), (mode, false)])
    {
        let pair = Databases::running(mode, schema);
        if as_one_batch {
            pair.b.run("pause").exits(0);
        }
        let mut session = pair.primary.session();
        for change in changes.lines() {
            session.run(change);
            if !as_one_batch {
                pair.a.wait();
            }
        }
        pair.until_shipped();
        pair.b.run("resume").exits(0);
        pair.assert_equal_by_journal();
    }
}

#[test]
fn every_type_arrives_exact_between_servers_that_differ_in_settings_and_oids() {
    for mode in some_modes() {
        let mut pair = Databases::configured(mode, include_str!("types.sql"));
        let settings = [
            (
                &mut pair.primary,
                "DateStyle = 'SQL, DMY'\nIntervalStyle = sql_standard\nextra_float_digits = -5\nbytea_output = escape\nTimeZone = 'Asia/Kolkata'",
            ),
            (
                &mut pair.backup,
                "DateStyle = 'German, YMD'\nIntervalStyle = iso_8601\nxmloption = document\narray_nulls = off\nstandard_conforming_strings = off\nquote_all_identifiers = on\nstatement_timeout = '1min'\ndefault_transaction_isolation = serializable",
            ),
        ];
        for (server, settings) in settings {
            server.configure(settings);
            server.stop(Signal::SIGINT);
            server.start();
        }
        pair.backup
            .admin("CREATE TYPE shifts_oids AS ENUM ('a', 'b')");
        pair.start();
        pair.assert_equal_by_journal();
        let oid = "SELECT 'mood'::regtype::oid";
        assert_ne!(pair.primary.sql(oid), pair.backup.sql(oid));
        for statement in [
            "INSERT INTO %1$s VALUES (4, %3$L, ARRAY[%3$L::%2$s]), (5, NULL, NULL)",
            "UPDATE %1$s SET \"the \"\"value\" = %3$L, many = ARRAY[%3$L::%2$s] WHERE id IN (2, 4)",
            "UPDATE %1$s SET id = 10 WHERE id = 1",
            "DELETE FROM %1$s WHERE id IN (3, 5)",
        ] {
            pair.primary
                .sql(&format!("CALL for_each_sample($s${statement}$s$)"));
            pair.assert_equal_by_journal();
        }
        pair.primary.script("UPDATE odd_keys SET note = 'x'; UPDATE odd_keys SET a = 'A', d = 1.00 WHERE a = 'a'; DELETE FROM odd_keys WHERE a = 'b'");
        pair.assert_equal_by_journal();
    }
}

#[test]
fn large_values_survive_updates_that_leave_them_alone() {
    assert_arrives(
        "CREATE FUNCTION noise(n int) RETURNS text RETURN (SELECT string_agg(md5(random()::text), '') FROM generate_series(1, n));
         CREATE TABLE documents (id int PRIMARY KEY, body text, views int);
         CREATE TABLE whole (id int PRIMARY KEY, body text, views int); ALTER TABLE whole REPLICA IDENTITY FULL;
         CREATE TABLE keyless (body text, views int);
         CREATE TABLE long_key (id text PRIMARY KEY, views int); ALTER TABLE long_key ALTER id SET STORAGE EXTERNAL;
         INSERT INTO documents VALUES (1, noise(500), 0), (2, noise(500), 0); INSERT INTO whole TABLE documents;
         INSERT INTO keyless VALUES (noise(500), 0); INSERT INTO long_key VALUES (noise(70), 0)",
        "UPDATE documents SET views = 1; UPDATE whole SET views = 1; UPDATE keyless SET views = 1; UPDATE long_key SET views = 1
         UPDATE documents SET id = 3 WHERE id = 1; UPDATE whole SET id = 3 WHERE id = 1
         UPDATE documents SET body = CASE id WHEN 2 THEN NULL ELSE body END, views = 2
         INSERT INTO documents VALUES (4, repeat(noise(100), 6000), 0); UPDATE documents SET views = 3",
    );
}

#[test]
fn one_of_two_identical_rows_changes_in_a_table_with_no_key() {
    assert_arrives(
        "CREATE TABLE notes (body json, n int); INSERT INTO notes VALUES ('{}', NULL), ('{}', NULL), (NULL, NULL), (NULL, NULL);
         CREATE TABLE nothing (); INSERT INTO nothing SELECT FROM generate_series(1, 3);
         CREATE TABLE ranks (n int PRIMARY KEY DEFERRABLE, name text); INSERT INTO ranks VALUES (1, 'a'), (2, 'b')",
        "UPDATE notes SET n = 1 WHERE ctid = '(0,1)'
         DELETE FROM notes WHERE ctid = '(0,3)'; UPDATE ranks SET n = 3 - n
         INSERT INTO nothing DEFAULT VALUES; DELETE FROM nothing WHERE ctid < '(0,3)'",
    );
}

#[test]
fn identity_and_generated_columns_and_their_sequences_arrive() {
    assert_arrives(
        "CREATE TABLE a (k int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, base int, twice int GENERATED ALWAYS AS (base * 2) STORED);
         CREATE TABLE b (id int PRIMARY KEY, k int GENERATED ALWAYS AS IDENTITY (INCREMENT -3));
         CREATE TABLE c (base int, k int GENERATED ALWAYS AS (base + 1) STORED PRIMARY KEY);
         INSERT INTO a (base) VALUES (1)",
        "INSERT INTO a (base) VALUES (2); INSERT INTO b VALUES (1); INSERT INTO c VALUES (1), (5)
         UPDATE a SET base = base + 10; UPDATE c SET base = base + 1
         UPDATE a SET k = DEFAULT; UPDATE b SET k = DEFAULT
         TRUNCATE a RESTART IDENTITY",
    );
}

#[test]
fn rows_may_swap_keys_and_other_unique_values() {
    assert_arrives(
        "CREATE TABLE users (id int PRIMARY KEY, email text UNIQUE, stay int4range, EXCLUDE USING gist (stay WITH &&));
         INSERT INTO users VALUES (1, 'a', '[1,2)'), (2, 'b', '[2,3)');
         CREATE TABLE by_index (id int PRIMARY KEY, code int NOT NULL UNIQUE);
         ALTER TABLE by_index REPLICA IDENTITY USING INDEX by_index_code_key; INSERT INTO by_index VALUES (1, 1), (2, 2)",
        "BEGIN; UPDATE users SET email = 't' WHERE id = 1; UPDATE users SET email = 'a' WHERE id = 2; UPDATE users SET email = 'b' WHERE id = 1; COMMIT
         BEGIN; UPDATE users SET stay = NULL; UPDATE users SET stay = int4range(3 - id, 4 - id); COMMIT
         BEGIN; UPDATE by_index SET id = -id; UPDATE by_index SET id = 3 + id; COMMIT
         BEGIN; UPDATE users SET id = -id; UPDATE users SET id = 3 + id; DELETE FROM users WHERE email = 'a'; INSERT INTO users VALUES (7, 'a'); COMMIT",
    );
}

#[test]
fn truncate_partitions_inheritance_and_views_arrive() {
    assert_arrives(
        "CREATE TABLE kinds (id int PRIMARY KEY); INSERT INTO kinds VALUES (1);
         CREATE TABLE events (id int PRIMARY KEY, kind int REFERENCES kinds) PARTITION BY RANGE (id);
         CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (100);
         CREATE TABLE late (kind int, id int NOT NULL); ALTER TABLE events ATTACH PARTITION late DEFAULT;
         CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (more int) INHERITS (parent);
         INSERT INTO events VALUES (1, 1), (200, 1); INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1, 1);
         CREATE MATERIALIZED VIEW total AS SELECT sum(id) FROM events",
        "UPDATE events SET id = id + 100; DELETE FROM ONLY parent
         BEGIN; INSERT INTO events VALUES (5, 1); TRUNCATE kinds CASCADE; INSERT INTO events VALUES (6, NULL); COMMIT
         TRUNCATE late; TRUNCATE ONLY parent; REFRESH MATERIALIZED VIEW total
         CREATE TEMP TABLE scratch (n int PRIMARY KEY); INSERT INTO scratch VALUES (1); DROP TABLE scratch",
    );
}

#[test]
fn triggers_and_cascades_do_not_fire_a_second_time() {
    assert_arrives(
        "CREATE TABLE orders (id int PRIMARY KEY); CREATE TABLE lines (id int REFERENCES orders ON DELETE CASCADE);
         CREATE TABLE audit (what text);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit VALUES (tg_op); RETURN NULL; END';
         CREATE TRIGGER note AFTER INSERT OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION note();
         INSERT INTO orders VALUES (1); INSERT INTO lines VALUES (1)",
        "INSERT INTO orders VALUES (2); INSERT INTO lines VALUES (2), (2)
         DELETE FROM orders",
    );
}

#[test]
fn a_random_mix_of_transactions_from_four_connections_arrives() {
    let schema = "CREATE TABLE plain (id int PRIMARY KEY, n int, body text); CREATE TABLE keyless (id int, n int, body text);
                  CREATE TABLE two_unique (id int PRIMARY KEY, n int UNIQUE, body text)";
    for mode in MODES {
        let settings = format!("{mode}\nwork_log_size = '1MiB'\nbatch_size = 300");
        let pair = Databases::running(&settings, schema);
        let mut rng = seeded();
        let mut connection = |_| {
            let mut session = pair.primary.session();
            let mut rng = rng.fork();
            move || {
                // They collide, and a statement that fails is rolled back to a savepoint.
                session.run(
                    "\\set ON_ERROR_STOP off\n\\set ON_ERROR_ROLLBACK on\nSET lock_timeout = 20",
                );
                for _ in 0..60 {
                    session.run("BEGIN; SAVEPOINT s");
                    for _ in 0..rng.usize(1..6) {
                        let table = ["plain", "keyless", "two_unique"][rng.usize(..3)];
                        let first = rng.u32(..20_000);
                        let shift = rng.i32(-3000..3000);
                        let last = first + [0, 5, 100, 1500][rng.usize(..4)];
                        let some = format!("WHERE id BETWEEN {first} AND {last}");
                        session.run(&match rng.u8(..8) {
                            0..3 => format!("INSERT INTO {table} SELECT g, g, repeat('x', 200) FROM generate_series({first}, {last}) AS g ON CONFLICT DO NOTHING"),
                            3 => format!("UPDATE {table} SET n = n + {shift} {some}"),
                            4 => format!("UPDATE {table} SET id = id + {shift} {some}"),
                            5 => format!("DELETE FROM {table} {some}"),
                            6 => "SAVEPOINT s".to_owned(),
                            _ => "ROLLBACK TO s".to_owned(),
                        });
                    }
                    session.run(if rng.u8(..5) == 0 {
                        "ROLLBACK"
                    } else {
                        "COMMIT"
                    });
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|index| drop(scope.spawn(connection(index)))));
        pair.assert_equal_by_journal();
    }
}

//! The backup stores what the primary stored, and does not judge it or act on it again.

use rig::on_each_version;
use rig::postgres::{Databases, some_modes};
use rig::process::{Outcome, Running};
use rig::versions::Version;

use super::{ITEMS, insert};

on_each_version!(
    rows_that_a_restore_would_refuse_are_copied_applied_and_repaired,
    bytes_that_utf8_lacks_arrive_unchanged,
    triggers_that_are_always_enabled_fire_only_on_the_primary,
);

pub(crate) const FUNCTIONS: &str = "CREATE EXTENSION unaccent; CREATE SCHEMA helpers;
    CREATE FUNCTION helpers.folded(name text) RETURNS text IMMUTABLE RETURN lower(name);
    CREATE FUNCTION plain(name text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN folded(unaccent(name)); END';
    CREATE FUNCTION day_of(moment timestamptz) RETURNS date LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN moment::date; END';
    ALTER DATABASE shop SET search_path = public, helpers; ALTER DATABASE shop SET TimeZone = 'Asia/Tokyo'";

fn rows_that_a_restore_would_refuse_are_copied_applied_and_repaired(version: Version) {
    for mode in some_modes() {
        let mut pair = Databases::configured_on(version, mode, FUNCTIONS);
        pair.primary.script(&tables_in("early"));
        pair.start();
        pair.primary.script(&tables_in("late"));
        for schema in ["early", "late"] {
            hashed_rows_are_found_through_their_parent(&pair, schema, 10);
        }
        pair.assert_equal_by_journal();

        for schema in ["early", "late"] {
            pair.primary.script(&format!(
                "SET search_path = {schema}, public, helpers;
                 ALTER TABLE counts ADD u uuid DEFAULT gen_random_uuid(); UPDATE names SET name = 'Éclair' WHERE id = 2"
            ));
        }
        assert_equal_and_never_held(&pair);
        assert_eq!(pair.a.audit("--all", 0), [""; 0]);
        a_repair_brings_such_rows_back(&pair);

        pair.switch_over();
        pair.assert_carried_by_journal(|| {
            pair.primary
                .sql("INSERT INTO early.names VALUES (3, 'Soufflé')");
            hashed_rows_are_found_through_their_parent(&pair, "early", 20);
        });
        pair.primary
            .try_sql("INSERT INTO early.counts VALUES (4, -1)")
            .exits(1)
            .says("violates check constraint");
    }
}

fn tables_in(schema: &str) -> String {
    format!(
        "CREATE SCHEMA {schema}; SET search_path = {schema}, public, helpers; {}; {}",
        include_str!("valid_data.sql"),
        include_str!("hashed_enum.sql")
    )
}

#[track_caller]
fn assert_equal_and_never_held(pair: &Databases) {
    pair.assert_equal();
    let log = pair.b.log();
    assert_eq!(log.lines().find(|line| line.contains("object-held")), None);
    pair.a.run("status").exits(0);
}

fn hashed_rows_are_found_through_their_parent(pair: &Databases, schema: &str, id: u32) {
    pair.primary.script(&format!(
        "SET search_path = {schema};
         INSERT INTO hashed SELECT unnest(enum_range(NULL::kind)), {id};
         UPDATE hashed SET note = 'changed {id}' WHERE id = 1;
         DELETE FROM hashed WHERE id = {id} AND kind > 'f';
         UPDATE hashed SET kind = 'l' WHERE id = {id} AND kind = 'a'"
    ));
    pair.a.wait();
    // Each query is pruned to one partition, and so misses a row that lies in another.
    let queries: String = ('a'..='l')
        .map(|kind| format!("SELECT * FROM {schema}.hashed WHERE kind = '{kind}' ORDER BY id;"))
        .collect();
    pair.same_answer(&queries);
}

fn a_repair_brings_such_rows_back(pair: &Databases) {
    for table in ["names", "counts", "amounts", "orders", "hashed"] {
        pair.backup
            .tamper(&format!("DELETE FROM early.{table} WHERE id = 1"));
    }
    pair.a.run("audit --all --repair").exits(0);
    pair.assert_equal();
    // A dump leaves generated columns out.
    let days = "SELECT local_day FROM early.names UNION SELECT local_day FROM late.names";
    assert_eq!(pair.same_answer(days), "2020-01-02");
}

/// In hexadecimal, since no client that reads UTF-8 could be sent them.
const BYTES: &str =
    "SELECT convert_to(name, getdatabaseencoding()), convert_to(note, getdatabaseencoding())
    FROM notes ORDER BY 1";

fn bytes_that_utf8_lacks_arrive_unchanged(version: Version) {
    for encoding in ["WIN1252", "SQL_ASCII"] {
        let mut pair = Databases::configured_on(version, "", "");
        pair.primary.admin("DROP DATABASE shop");
        pair.primary.admin(&format!(
            "CREATE DATABASE shop TEMPLATE template0 ENCODING {encoding} LOCALE 'C'"
        ));
        pair.primary.sql(
            r"CREATE TABLE notes (name text PRIMARY KEY, note text);
              INSERT INTO notes VALUES (E'\x81', E'\x8d\xe9'), (E'\x90', ''), ('plain', E'\x81')",
        );
        pair.start();
        assert!(pair.same_answer(BYTES).contains(r"\x81|\x8de9"));

        pair.primary.sql(
            r"INSERT INTO notes VALUES (E'\x9d', E'\x81\x80'); DELETE FROM notes WHERE name = E'\x90';
              UPDATE notes SET note = note || E'\x8f' WHERE name = E'\x81'",
        );
        pair.a.wait();
        pair.same_answer(BYTES);
        pair.b.assert_never_mended("tables");

        pair.backup
            .tamper(r"UPDATE notes SET note = E'\x8d' WHERE name = E'\x81'");
        assert_eq!(
            pair.a.audit("--all --repair", 0),
            ["table:public.notes rows"]
        );
        pair.same_answer(BYTES);

        pair.switch_over();
        pair.primary.sql(r"UPDATE notes SET note = note || E'\x81'");
        pair.a.wait();
        pair.same_answer(BYTES);
    }
}

fn triggers_that_are_always_enabled_fire_only_on_the_primary(version: Version) {
    let schema = format!(
        "{ITEMS}; {}; {}",
        insert(1, 2000),
        include_str!("always_triggers.sql")
    );
    let mut pair = Databases::running_on(version, "", &schema);
    write_to_the_watched_table(&pair);
    while_items_are_written(&pair, || pair.primary.script(include_str!("repack.sql")));
    pair.assert_equal_by_journal();
    assert_eq!(pair.a.status()["switch_ready"], true);

    if pair.primary.offers_extension("pg_repack") {
        pair.primary.sql("CREATE EXTENSION pg_repack");
        while_items_are_written(&pair, || {
            Outcome::of(pair.primary.program("pg_repack").args(["-t", "items"])).exits(0);
        });
        assert_equal_and_never_held(&pair);
    }
    a_repair_fires_nothing(&pair);

    pair.switch_over();
    pair.assert_carried_by_journal(|| write_to_the_watched_table(&pair));
}

fn write_to_the_watched_table(pair: &Databases) {
    pair.primary.script(
        "INSERT INTO watched VALUES (0, 'brief'); TRUNCATE watched;
         INSERT INTO watched VALUES (1, 'one'), (2, 'two'), (3, 'three');
         UPDATE watched SET note = 'new' WHERE id = 1; DELETE FROM watched WHERE id = 2",
    );
    pair.a.wait();
    assert_eq!(
        pair.same_answer("TABLE watched ORDER BY id"),
        "1|new!\n3|three!"
    );
}

fn while_items_are_written(pair: &Databases, work: impl FnOnce()) {
    // The writer goes on until it can take the lock.
    let mut holder = pair.primary.session();
    holder.run("SELECT pg_advisory_lock(7)");
    let note = "SELECT note FROM items WHERE id = 2000";
    let before = pair.primary.sql(note);
    let writes = "DO $$ BEGIN WHILE NOT pg_try_advisory_lock(7) LOOP
        UPDATE items SET note = md5(note) WHERE id = 2000; COMMIT; PERFORM pg_sleep(0.005); COMMIT; END LOOP; END $$";
    let writer = Running::start(pair.primary.program("psql").args(["-qc", writes]));
    rig::until_true("the writer has begun", || pair.primary.sql(note) != before);
    work();
    holder.run("SELECT pg_advisory_unlock(7)");
    assert_eq!(writer.finish(), Some(0));
}

fn a_repair_fires_nothing(pair: &Databases) {
    pair.backup.tamper(
        "ALTER TABLE watched DISABLE TRIGGER each_row, DISABLE RULE each_update;
         UPDATE watched SET id = 9 WHERE id = 3;
         ALTER TABLE watched ENABLE ALWAYS TRIGGER each_row, ENABLE ALWAYS RULE each_update",
    );
    assert_eq!(
        pair.a.audit("--all --repair", 0),
        ["table:public.watched rows"]
    );
    pair.assert_equal();
}

//! Each setting of apply has its effect.

use super::{ITEMS, insert};
use rig::postgres::{Databases, MODES};

#[test]
fn batch_size_bounds_a_transaction_on_the_backup() {
    for mode in MODES {
        for (size, transactions) in [(10, "5"), (1000, "1")] {
            let pair = Databases::running(&format!("{mode}\nbatch_size = {size}"), ITEMS);
            pair.b.run("pause").exits(0);
            pair.primary
                .script(&String::from_iter((1..=50).map(|id| insert(id, id) + ";")));
            pair.until_shipped();
            pair.b.run("resume").exits(0);
            pair.assert_equal_by_journal();
            assert_eq!(
                pair.backup
                    .sql("SELECT count(DISTINCT xmin::text) FROM items"),
                transactions
            );
        }
    }
}

#[test]
fn a_batch_is_netted_and_spread_over_the_workers() {
    let pair = Databases::running("workers = 3", ITEMS);
    pair.b.run("pause").exits(0);
    pair.primary
        .script(&(insert(1, 300) + &"; UPDATE items SET note = md5(note)".repeat(10)));
    pair.until_shipped();
    pair.b.run("resume").exits(0);
    pair.assert_equal_by_journal();
    // No row has an earlier version.
    let versions =
        "SELECT count(DISTINCT xmin::text), pg_relation_size('items') < 8 * 8192 FROM items";
    assert_eq!(pair.backup.sql(versions), "3|t");
}

#[test]
fn apply_every_holds_changes_until_the_next_round() {
    let mut pair = Databases::running("apply_every = '1h'", ITEMS);
    pair.primary.sql(&insert(1, 1));
    pair.until_shipped();
    pair.a.run("wait --timeout 1").exits(3);
    assert_eq!(pair.backup.sql("SELECT count(*) FROM items"), "0");

    pair.configure("apply_every = '1s'");
    pair.a.stop();
    pair.b.stop();
    pair.start();
    pair.primary.sql(&insert(2, 2));
    pair.assert_equal_by_journal();
}

#[test]
fn the_progress_view_shows_how_far_each_node_is() {
    let pair = Databases::running("", ITEMS);
    let before = pair.primary.sql("SELECT pg_current_wal_lsn()");
    let query = format!("SELECT group_name, role, lsn > '{before}' FROM twinlog.progress");
    assert_eq!(pair.backup.sql(&query), "shop|backup|f");
    pair.primary.sql(&insert(1, 1));
    pair.a.wait();
    assert_eq!(pair.backup.sql(&query), "shop|backup|t");
    pair.primary.until_sql(&query, "shop|primary|t");
}

#[test]
fn procedures_take_the_place_of_plain_changes_in_either_form() {
    let schema = format!(
        "{ITEMS}; CREATE TABLE calls (n serial, what text);
         CREATE FUNCTION note(what text) RETURNS void LANGUAGE plpgsql AS 'BEGIN INSERT INTO calls (what) VALUES (what); END';
         CREATE FUNCTION row_insert(new items) RETURNS void RETURN note('insert ' || new.id || coalesce(new.note, '-'));
         CREATE FUNCTION row_update(old items, new items) RETURNS void RETURN note('update ' || old.id || new.id || new.note);
         CREATE FUNCTION row_delete(old items) RETURNS void RETURN note('delete ' || old.id);
         CREATE FUNCTION each_insert(id int, t text) RETURNS void RETURN note('insert ' || id || coalesce(t, '-'));
         CREATE FUNCTION each_update(old int, new items) RETURNS void RETURN note('update ' || old || new.id || new.note);
         CREATE PROCEDURE each_delete(old int) LANGUAGE sql AS $$ SELECT note('delete ' || old) $$"
    );
    for (mode, form) in MODES.into_iter().zip(["row", "each"]) {
        let procedures = format!(
            "{{ insert = '{form}_insert', update = 'public.{form}_update', delete = '{form}_delete' }}"
        );
        let pair = Databases::running(
            &format!("{mode}\nprocedures.'public.items' = {procedures}"),
            &schema,
        );
        pair.primary.sql("INSERT INTO items VALUES (1, NULL), (2, ''); UPDATE items SET id = 3, note = '\"\\'');' WHERE id = 1; DELETE FROM items WHERE id = 2");
        pair.a.wait();
        let calls = pair.backup.sql("SELECT what FROM calls ORDER BY n");
        assert_eq!(calls, "insert 1-\ninsert 2\nupdate 13\"\\');\ndelete 2");
        assert_eq!(pair.backup.sql("SELECT count(*) FROM items"), "0");
    }
}

#[test]
fn a_procedure_that_is_missing_or_fails_holds_its_table_until_it_is_mended() {
    let pair = Databases::running("procedures.'public.items' = { insert = 'keep' }", ITEMS);
    pair.primary.sql(&insert(1, 1));
    pair.a.until_problem(
        "object-held",
        "the procedure keep for table:public.items is not on the backup",
    );
    let define = |body| {
        pair.backup.tamper(&format!("CREATE OR REPLACE FUNCTION keep(new items) RETURNS void LANGUAGE plpgsql AS $$ BEGIN {body}; END $$"))
    };
    define("RAISE 'not today'");
    pair.a.until_problem("object-held", "not today");
    define("INSERT INTO items VALUES (new.id, 'kept')");
    pair.a.wait();
    assert_eq!(pair.backup.sql("TABLE items"), "1|kept");
    pair.a.run("status").exits(0);
}

//! Audits of tables: what they find, what a repair costs, and when it refuses.

use rig::postgres::{Databases, some_modes};
use rig::scribbler::Scribbler;
use rig::tree::Tree;
use rig::until;

use super::{ITEMS, insert};

#[test]
fn a_changed_missing_or_extra_row_is_found_left_alone_and_then_repaired() {
    let schema = format!(
        "{ITEMS}; {}; CREATE TABLE keyless AS SELECT id % 50 AS id, 'x' AS note, '{{}}'::json FROM items;
        CREATE TABLE \"odd \"\" name\" (note text UNIQUE, id int, twice int GENERATED ALWAYS AS (id * 2) STORED, PRIMARY KEY (note, id));
        INSERT INTO \"odd \"\" name\" SELECT note, id FROM items;
        CREATE TABLE parts (id int PRIMARY KEY, note text) PARTITION BY HASH (id);
        CREATE TABLE part PARTITION OF parts FOR VALUES WITH (MODULUS 1, REMAINDER 0); INSERT INTO parts TABLE items",
        insert(1, 2000)
    );
    let pair = Databases::running("auto_repair = false", &schema);
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    let tables = ["items", "keyless", "odd \" name", "part"];
    let one_row = "WHERE ctid = (SELECT min(ctid) FROM T WHERE id = 7)";
    for drift in [
        format!("UPDATE T SET note = note || ' ' {one_row}"),
        format!("DELETE FROM T {one_row}"),
        "INSERT INTO T (id, note) VALUES (-1, 'extra')".into(),
    ] {
        for table in tables {
            pair.backup
                .tamper(&drift.replace(" T ", &format!(" \"{}\" ", table.replace('"', "\"\""))));
        }
        let drifted = pair.backup.dump();
        let expected = tables.map(|table| format!("table:public.{table} rows"));
        assert_eq!(pair.b.audit("--all", 3), expected, "{drift}");
        assert!(pair.backup.dump() == drifted);
        assert_eq!(pair.a.audit("--repair", 0), expected);
        pair.assert_equal();
    }
    // Equal rows must not cancel out, nor may null pass for empty.
    for drift in [
        "INSERT INTO keyless SELECT * FROM keyless WHERE id = 3 LIMIT 2",
        "UPDATE keyless SET json = NULL WHERE id = 4",
    ] {
        pair.backup.tamper(drift);
        assert_eq!(
            pair.a.audit("table:public.key* --repair", 0),
            ["table:public.keyless rows"]
        );
    }
    pair.assert_equal();
    pair.a.run("status").exits(0);
}

#[test]
fn one_wrong_row_in_a_million_is_repaired_with_under_1_percent_on_the_wire() {
    let schema = "CREATE TABLE keyed AS SELECT n AS id, md5(n::text) AS note FROM generate_series(1, 1000000) AS n;
        CREATE TABLE keyless AS TABLE keyed; ALTER TABLE keyed ADD PRIMARY KEY (id)";
    let pair = Databases::running("", schema);
    for table in ["keyed", "keyless"] {
        pair.backup.tamper(&format!(
            "UPDATE {table} SET note = 'wrong' WHERE id = 654321"
        ));
        let before = pair.sandbox.wire_bytes();
        assert_eq!(
            pair.b
                .audit(&format!("table:public.{table} --repair"), 0)
                .len(),
            1
        );
        let wire = pair.sandbox.wire_bytes() - before;
        println!("{table}: {wire} bytes on the wire");
        // Its values alone take 36 MB.
        assert!(wire < 360_000);
        assert_eq!(pair.backup.digest(table), pair.primary.digest(table));
    }
}

#[test]
fn audits_of_a_busy_pair_find_nothing_and_then_exactly_one_byte_and_one_row() {
    for mode in some_modes() {
        let path = "path = { alpha = 'alpha/tree', beta = 'beta/tree' }";
        let mut pair =
            Databases::configured(&format!("{mode}\n{path}\nauto_repair = false"), ITEMS);
        pair.primary.fill_small_pgbench();
        pair.a.sh("head -c 4M /dev/urandom | tee cold >hot");
        pair.start();
        let load = (
            pair.primary.pgbench(),
            Scribbler::start(&pair.a.tree.join("hot")),
        );
        let mut open = pair.primary.session();
        open.run(&format!("BEGIN; {}", insert(1, 3000)));
        for _ in 0..rig::sized(3, 20) {
            assert_eq!(pair.a.audit("--all", 0), [""; 0]);
        }
        open.run("COMMIT");
        pair.a.wait();
        pair.b.tamper("touch -r cold ../t; printf x | dd of=cold bs=1 seek=9999 conv=notrunc status=none; touch -r ../t cold");
        pair.backup
            .tamper("UPDATE items SET note = 'wrong' WHERE id = 5");
        assert_eq!(
            pair.a.audit("--all --repair", 0),
            ["file:cold content", "table:public.items rows"]
        );
        drop(load);
        pair.until_quiet();
        pair.assert_equal();
        pair.a
            .beneath(Tree::read)
            .assert_same(&Tree::read(&pair.b.tree));
    }
}

#[test]
fn tables_from_a_deadlock_that_was_released_with_savepoint_rollbacks_are_audited_at_once() {
    let schema = format!("CREATE TABLE calm (id int); {ITEMS}");
    let pair = Databases::running("commit_mode = 'delayed'\nwork_log_size = '1MiB'", &schema);
    let mut session = pair.primary.session();
    session.run(&format!(
        "BEGIN; {}; SAVEPOINT s; {}",
        insert(1, 10_000),
        insert(10_001, 20_000)
    ));
    pair.a.until_problem("deadlock", "");
    session.run("ROLLBACK TO s; COMMIT");
    let audit = until("there has been an audit", || {
        let history = pair.a.run("history --json").exits(0).json();
        history
            .as_array()?
            .iter()
            .find(|event| event["kind"] == "audit")
            .cloned()
    });
    assert_eq!(audit["objects"], serde_json::json!(["table:public.items"]));
    assert!(audit["summary"].as_str().unwrap().contains("deadlock"));
    assert!(pair.a.object("table:public.calm")["last_audit"].is_null());
    pair.assert_equal_by_journal();
}

#[test]
fn no_repair_deletes_most_rows_of_a_backup_without_force() {
    let tables = ["a", "b", "c"];
    let pair = Databases::running(
        "",
        &tables
            .map(|name| format!("CREATE TABLE {name} AS SELECT 0 AS id"))
            .join(";"),
    );
    // Of three tables, none alone has most of the rows.
    for (command, count) in [
        ("audit --all --repair", 1),
        ("resync table:public.a", 1),
        ("audit --all --repair", 3),
        ("resync table:*", 3),
    ] {
        for name in &tables[..count] {
            pair.backup.tamper(&format!(
                "INSERT INTO {name} SELECT generate_series(1, 999)"
            ));
        }
        let before = pair.backup.dump();
        pair.a.run(command).exits(5).says("--force");
        assert!(pair.backup.dump() == before);
        pair.a.run(&format!("{command} --force")).exits(0);
        pair.assert_equal();
    }
}

#[test]
fn a_backup_that_was_away_past_journal_limit_comes_back_by_difference() {
    let path = "path = { alpha = 'alpha/tree', beta = 'beta/tree' }";
    let schema = format!("{ITEMS}; {}", insert(1, 200_000));
    let mut pair = Databases::configured(&format!("journal_limit = '1MiB'\n{path}"), &schema);
    pair.a.sh("head -c 32M /dev/urandom >large");
    pair.start();
    let first_copy = pair.sandbox.wire_bytes();
    pair.b.stop();
    pair.primary
        .sql("UPDATE items SET note = 'new' WHERE id % 20000 = 0; DELETE FROM items WHERE id = 3");
    pair.a
        .sh("echo new 1<>large; echo end >>large; head -c 8M /dev/urandom >passing; rm passing");
    pair.a.until_problem("journal-limit", "");
    let before = pair.sandbox.wire_bytes();
    pair.b.start();
    pair.assert_equal();
    let wire = pair.sandbox.wire_bytes() - before;
    println!("{wire} bytes on the wire, and {first_copy} for the first copy");
    // Most of that is what the journal still held.
    assert!(wire < 2 << 20 && wire < first_copy / 20);
    assert_eq!(pair.b.log().matches("needs a copy").count(), 4);
    pair.a
        .beneath(Tree::read)
        .assert_same(&Tree::read(&pair.b.tree));
}

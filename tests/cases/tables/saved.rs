//! What a copy saves before it destroys it, the limit on that, and `twinlog saved`.

use std::collections::BTreeMap;
use std::fs;

use rig::pair::Node;
use rig::postgres::Databases;
use rig::process::sh;
use serde_json::json;

use super::copies::unreplayable;
use super::{ITEMS, in_a_gap, insert};

/// The content of each saved table by its file's name. The folders are then discarded.
#[track_caller]
fn take_saved(node: &Node) -> BTreeMap<String, String> {
    let mut tables = BTreeMap::new();
    let folders = node.run("saved --json").exits(0).json();
    for folder in folders.as_array().unwrap() {
        assert_eq!(folder["cause"], "replaced");
        let name = folder["name"].as_str().unwrap();
        let files = node.run(&format!("saved {name} --json")).exits(0).json();
        for file in files.as_array().unwrap() {
            let content = fs::read_to_string(file["path"].as_str().unwrap()).unwrap();
            let name = file["file"].as_str().unwrap().replace("tables/", "");
            assert_eq!(tables.insert(name, content), None);
        }
        node.run(&format!("saved --discard --yes {name}")).exits(0);
    }
    tables
}

/// Just these files have been saved since the last call. A schema's content is not compared.
#[track_caller]
fn assert_saved(node: &Node, expected: &[(&str, &str)]) {
    let mut saved = take_saved(node);
    if let Some(schema) = saved.get_mut("schema.sql") {
        assert!(schema.contains("CREATE TABLE public.items"));
        schema.clear();
    }
    let saved: Vec<_> = saved
        .iter()
        .map(|(name, rows)| (&**name, &**rows))
        .collect();
    assert_eq!(saved, expected);
}

#[test]
fn a_copy_saves_just_the_rows_that_neither_the_journal_nor_the_operator_accounts_for() {
    let schema = format!(
        "{ITEMS}; INSERT INTO items VALUES (1, 'one'), (2, 'two');
         CREATE ROLE app; CREATE TABLE \"a/b\" (t timestamptz CHECK (t > '1999-01-01'), note text);
         ALTER TABLE \"a/b\" OWNER TO app; INSERT INTO \"a/b\" VALUES ('2000-01-01Z', 'stays'), (NULL, 'a,\"b');
         CREATE TABLE ended (n text); INSERT INTO ended VALUES ('word');
         CREATE TABLE passing_away (n int); INSERT INTO passing_away VALUES (7);
         CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM items"
    );
    let mut pair = Databases::running("", &schema);
    pair.a.run("journal end table:public.ended").exits(0);

    // Ordinary DDL, whether it is replayed or not.
    pair.primary.sql(
        "ALTER TABLE items ADD r float DEFAULT random(); INSERT INTO items VALUES (3); REFRESH MATERIALIZED VIEW total",
    );
    pair.a.wait();
    pair.primary.sql(&unreplayable(
        "ALTER TABLE items DROP r; DELETE FROM items WHERE id = 3",
    ));
    pair.a.wait();
    pair.b
        .run("saved")
        .exits(0)
        .says("nothing is saved on beta");

    let tamper = "UPDATE items SET note = 'mine' WHERE id = 1";
    pair.backup.tamper(tamper);
    pair.a.run("resync table:public.items --force").exits(0);
    assert_saved(&pair.b, &[]);
    pair.backup.tamper(tamper);
    pair.a.run("resync table:public.items").exits(0);
    assert_saved(&pair.b, &[("public.items.csv", "id,note\n1,mine\n")]);

    // The journal asks for this copy, but says nothing of the column or of the ended table's row.
    pair.backup
        .tamper("ALTER TABLE items ADD own text; UPDATE items SET own = 'mine' WHERE id = 2");
    pair.primary
        .sql(&unreplayable("ALTER TABLE ended ALTER n TYPE int USING 0"));
    pair.a.wait();
    let expected = [
        ("public.ended.csv", "n\nword\n"),
        ("public.items.csv", "id,note,own\n2,two,mine\n"),
        ("schema.sql", ""),
    ];
    assert_saved(&pair.b, &expected);

    in_a_gap(
        &mut pair,
        "DROP TABLE passing_away; DELETE FROM \"a/b\" WHERE t IS NULL",
    );
    pair.a.wait();
    let expected = [
        ("public.a_b.csv", "t,note\n,\"a,\"\"b\"\n"),
        ("public.passing_away.csv", "n\n7\n"),
        ("schema.sql", ""),
    ];
    assert_saved(&pair.b, &expected);
}

#[test]
fn ddl_in_a_shared_database_saves_nothing_and_saved_rows_keep_their_bytes() {
    let mut pair = Databases::configured("", "");
    pair.primary.admin("DROP DATABASE shop");
    pair.primary
        .admin("CREATE DATABASE shop TEMPLATE template0 ENCODING WIN1252 LOCALE 'C'");
    pair.primary.sql(&format!(
        r"{ITEMS}; INSERT INTO items VALUES (1, E'\x81\xe9'), (2, E'\x8d\\');
          CREATE ROLE app; ALTER TABLE items OWNER TO app, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
          CREATE TABLE one AS SELECT 1 AS a, 2 AS b; CREATE TABLE two AS TABLE one"
    ));
    pair.add_to_config("[groups.second]\nSTORES\nstart_journaling = ['table:public.two']");
    pair.start();
    pair.primary
        .sql("ALTER TABLE two DROP b; UPDATE two SET a = 3; DROP TABLE one");
    pair.a.wait();
    assert_saved(&pair.b, &[]);

    in_a_gap(
        &mut pair,
        "DELETE FROM items WHERE id = 1; CREATE INDEX ON items (note)",
    );
    pair.a.wait();
    let rows = sh(&pair.b.state, "cat saved/*/*/tables/*.csv | cat -v");
    assert_eq!(rows, "id,note\n1,M-^AM-i\n");
}

#[test]
fn what_procedures_have_made_is_saved_and_at_the_limit_stays_until_there_is_room_or_force() {
    let schema = format!(
        "{ITEMS}; CREATE TABLE calls (id int); CREATE TABLE others (id int PRIMARY KEY);
         CREATE FUNCTION keep(new items) RETURNS void LANGUAGE sql AS
         $$ INSERT INTO items VALUES (new.id, 'kept'); INSERT INTO calls VALUES (new.id) $$"
    );
    let settings = "saved_limit = '256KiB'\nprocedures.'public.items' = { insert = 'keep' }";
    let mut pair = Databases::running(settings, &schema);
    let add_row = |pair: &Databases, id| {
        pair.primary.sql(&insert(id, id));
        pair.a.wait();
    };
    let count_kept = "SELECT count(*) FROM items WHERE note = 'kept'";

    add_row(&pair, 1);
    in_a_gap(&mut pair, "SELECT");
    pair.a.wait();
    let expected = [
        ("public.calls.csv", "id\n1\n"),
        ("public.items.csv", "id,note\n1,kept\n"),
    ];
    assert_saved(&pair.b, &expected);

    // A forced resync saves them too. Only then does the daemon count the ballast.
    add_row(&pair, 2);
    sh(
        &pair.b.state,
        "mkdir -p saved/ballast/shop; head -c 300K /dev/urandom >saved/ballast/shop/file",
    );
    pair.a.run("resync table:public.items --force").exits(0);
    sh(
        &pair.b.state,
        "grep -qx 2,kept saved/*/shop/tables/public.items.csv",
    );
    pair.b.run("status").exits(0).says("saved-limit");

    // A table that DDL has outdated waits like any other.
    add_row(&pair, 3);
    pair.primary.sql(&unreplayable(
        "ALTER TABLE items ALTER note SET STATISTICS 5",
    ));
    pair.b
        .until_problem("object-held", "saved_limit is reached");
    assert_eq!(pair.backup.sql(count_kept), "1");
    pair.a.run("resync table:public.items --force").exits(0);
    assert_eq!(pair.backup.sql(count_kept), "0");

    // A copy of them all leaves out only the tables that would lose rows.
    add_row(&pair, 4);
    in_a_gap(&mut pair, "INSERT INTO others VALUES (1)");
    pair.b
        .until_problem("object-held", "saved_limit is reached");
    pair.primary.sql("INSERT INTO others VALUES (2)");
    pair.backup.until_sql("SELECT count(*) FROM others", "2");
    assert_eq!(pair.backup.sql(count_kept), "1");
    pair.a
        .run("resync table:public.calls")
        .exits(5)
        .says("saved_limit");
    pair.a.run("resync table:public.calls --force").exits(0);
    pair.b.run("saved --discard --yes ballast").exits(0);
    pair.assert_equal();
    sh(
        &pair.b.state,
        "grep -qx 4,kept saved/*/shop/tables/public.items.csv",
    );
}

#[test]
fn the_command_needs_no_daemon_and_deletes_only_saved_folders() {
    let mut pair = rig::pair::Pair::configured("");
    fs::create_dir_all(&pair.b.state).unwrap();
    sh(
        &pair.b.state,
        "mkdir -p saved/2030-01-31T14.05.00.250Z/shop/files saved/2030-01-31T14.05.00.250Z/former \
             saved/set-aside-shop-1600000000/1500000000 groups/shop/set-aside/1700000000 outside
         echo mine | tee groups/shop/set-aside/1700000000/stray outside/file saved/set-aside-shop-1600000000/1500000000/old
         ln -s \"$PWD/outside\" \"saved/2030-01-31T14.05.00.250Z/shop/files/$(printf 'a\\033b')\"
         ln -s \"$PWD\" saved/link",
    );
    let listed = |node: &Node| {
        let folders = node.run("saved --group shop --json").exits(0).json();
        let brief = |it: &serde_json::Value| json!([it["time"], it["cause"], it["files"]]);
        json!(
            folders
                .as_array()
                .unwrap()
                .iter()
                .map(brief)
                .collect::<Vec<_>>()
        )
    };
    let all = json!([
        [null, "stray", 1],
        ["2023-11-14T22:13:20Z", "stray", 1],
        ["2030-01-31T14:05:00.25Z", "rejoin", 1]
    ]);
    assert_eq!(listed(&pair.b), all);
    pair.start();
    assert_eq!(listed(&pair.b), all);
    sh(&pair.b.state, "test -f saved/2023-*-stray/shop/files/stray");

    let node = &pair.b;
    let state = node.state.display();
    let rejoin = "2030-01-31T14.05.00.250Z";
    node.run(&format!("saved {rejoin}"))
        .exits(0)
        .says(r"a\u{1b}b");
    node.run("saved --group typo").exits(2);
    node.run(&format!("saved --discard {rejoin}"))
        .exits(5)
        .says("--yes");
    for other in [
        "..",
        "link",
        &format!("{state}/saved"),
        &format!("{state}/saved/link/outside"),
    ] {
        node.run(&format!("saved --discard --yes {rejoin} {other}"))
            .exits(2);
    }
    assert_eq!(listed(node), all);
    node.run(&format!(
        "saved --discard --yes {state}/saved/{rejoin}/shop set-aside-shop-1600000000"
    ))
    .exits(0)
    .says("discarded 2 saved files");
    node.run("saved").exits(0).says("former");
    node.run(&format!("saved --discard --yes {state}/saved/{rejoin}/"))
        .exits(0);
    assert_eq!(
        sh(&node.state, "ls saved outside"),
        "outside:\nfile\n\nsaved:\n2023-11-14T22.13.20.000Z-stray\nlink\n"
    );
}

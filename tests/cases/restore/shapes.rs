//! Databases and configurations that are not the plainest.

use rig::disk::{Disk, FileSystem};
use rig::ledger::PATHS;
use rig::pair::Pair;
use rig::postgres::{Databases, Server};
use rig::process::sh;
use rig::tree::Tree;
use rig::versions::Version;

use super::{Copy, Note, WINDOW, assert_nothing_of_twinlog, pair};
use crate::tables::valid_data::FUNCTIONS;

#[test]
fn a_clone_has_every_kind_of_definition_and_row_that_a_backup_has() {
    for (schema, migration) in [
        (include_str!("../tables/types.sql"), ""),
        (FUNCTIONS, include_str!("../tables/valid_data.sql")),
        ("", include_str!("../tables/migration.sql")),
    ] {
        let pair = pair("", schema);
        pair.primary.script(migration);
        pair.a.run("mark then").exits(0);
        let note = Note::take(&pair);
        let copy = Copy::on_backup(&pair);
        copy.assert_gives("--at then", &note);
        copy.assert_gives("", &note);
    }
}

#[test]
fn a_view_and_a_rewritten_table_have_the_primarys_rows_and_cost_no_whole_base() {
    let schema = "CREATE TABLE small (id int PRIMARY KEY); INSERT INTO small VALUES (1), (2);
        CREATE TABLE bystander AS SELECT generate_series(1, 1000) AS id; CREATE MATERIALIZED VIEW lucky AS SELECT id, random() FROM small";
    let pair = pair("", schema);
    let mut notes = Vec::new();
    for change in [
        "REFRESH MATERIALIZED VIEW lucky",
        "ALTER TABLE small ADD luck float DEFAULT random()",
        "UPDATE small SET luck = luck + 1; REFRESH MATERIALIZED VIEW lucky",
    ] {
        // The instant comes before the backup has the rows.
        pair.b.run("pause").exits(0);
        pair.primary.sql(change);
        let early = super::now();
        pair.b.run("resume").exits(0);
        pair.a.wait();
        notes.extend([early, super::now()].map(|time| (time, Note::take(&pair))));
    }
    let copy = Copy::on_backup(&pair);
    for (time, note) in &notes {
        copy.make(&format!("--at {time}")).exits(0);
        note.assert_is(&copy, time);
        assert_eq!(copy.sql("SELECT count(*) FROM lucky"), "2");
        copy.clear();
    }
    copy.make(&format!("--at {}", notes[5].0)).exits(0);
    assert_eq!(
        copy.sql("TABLE lucky ORDER BY id"),
        pair.primary.sql("TABLE lucky ORDER BY id")
    );
    let whole = sh(
        &pair.b.state,
        "ls groups/shop/history/current/tables/*/3 | wc -l",
    );
    assert_eq!(whole, "1\n");
}

#[test]
fn rows_that_are_in_no_journal_are_exact_refused_or_named() {
    let pair = pair(
        "",
        "CREATE TABLE small (id int PRIMARY KEY); INSERT INTO small VALUES (1), (2)",
    );
    let copy = Copy::on_backup(&pair);
    pair.primary.sql("CREATE TABLE made AS SELECT 1 AS id");
    pair.a.wait();
    let entries = pair.b.run("journal show").exits(0).stdout;
    let commit = entries
        .lines()
        .skip_while(|line| !line.contains("CREATE TABLE AS"))
        .find(|line| line.contains("commit"));
    let position = commit.unwrap().split(' ').next().unwrap();
    copy.assert_refused(&format!("--at {position}"), "table:public.made had rows");

    // The backup copies the rewritten table only after a further change.
    pair.b.run("pause").exits(0);
    pair.primary
        .sql("ALTER TABLE small ADD luck float DEFAULT random()");
    let early = super::now();
    pair.primary.sql("UPDATE small SET luck = 0");
    pair.b.run("resume").exits(0);
    pair.a.wait();
    copy.assert_refused(&format!("--at {early}"), "has rewritten table:public.small");

    pair.primary
        .sql("CREATE UNLOGGED TABLE cache AS SELECT 1 AS id");
    let made = copy
        .make("")
        .exits(0)
        .says("rows are missing or old: table:public.cache");
    assert_eq!(
        made.json()["unreplicated"],
        serde_json::json!(["table:public.cache"])
    );
    copy.clear();
    // Such a table holds the heartbeats back.
    std::thread::sleep(std::time::Duration::from_secs(5));
    copy.make(&format!("--at {}", super::now())).exits(0);
}

#[test]
fn a_clone_changes_no_role_of_its_server_and_gives_another_server_those_it_lacks() {
    let schema = "CREATE ROLE shop LOGIN PASSWORD 'old'; CREATE ROLE gone LOGIN PASSWORD 'secret';
        CREATE TABLE notes (id int PRIMARY KEY); ALTER TABLE notes OWNER TO gone; ALTER DATABASE shop OWNER TO shop";
    let pair = pair("", schema);
    pair.primary.script(
        "CREATE ROLE late; INSERT INTO notes VALUES (1); ALTER DATABASE shop SET work_mem = '7MB'",
    );
    pair.a.wait();
    pair.primary
        .script("GRANT late TO gone; ALTER ROLE gone CONNECTION LIMIT 7");
    pair.a.run("mark then").exits(0);
    pair.primary.script("DROP TABLE notes; DROP ROLE gone; ALTER ROLE shop PASSWORD 'secret'; ALTER DATABASE shop RESET ALL");
    pair.a.wait();

    let copy = Copy::on_backup(&pair);
    copy.make("--at then").exits(0);
    assert_eq!(copy.sql("SELECT current_setting('work_mem'), datdba::regrole, datconnlimit FROM pg_database WHERE datname = 'copy'"), "7MB|shop|-1");
    assert_eq!(pair.backup.sql_as("shop", "SHOW work_mem"), "4MB");
    assert_eq!(
        pair.backup
            .admin("SELECT rolcanlogin FROM pg_roles WHERE rolname = 'gone'"),
        "f"
    );
    copy.clear();
    copy.assert_gives("", &Note::take(&pair));
    assert_eq!(
        pair.backup
            .admin("SELECT 1 FROM pg_roles WHERE rolname = 'gone'"),
        ""
    );

    let newer = Server::create_on(Version::V18, &pair.sandbox, 5434, "");
    Copy {
        database: "shop",
        ..Copy::on(&pair.b, &newer)
    }
    .make("--at then")
    .exits(0);
    assert_eq!(
        newer.sql_as(
            "gone",
            "INSERT INTO notes VALUES (2); SELECT count(*) FROM notes"
        ),
        "2"
    );
    let role = "SELECT rolconnlimit, pg_has_role(oid, 'late', 'member'), shobj_description(oid, 'pg_authid') FROM pg_roles WHERE rolname = 'gone'";
    assert_eq!(newer.admin(role), "7|t|");
    assert_nothing_of_twinlog(&newer, "shop");
    assert!(pair.b.audit("--all", 0).is_empty());
}

#[test]
fn groups_that_share_their_stores_give_one_clone() {
    let mut pair = Databases::configured(
        &format!("{PATHS}\n{WINDOW}"),
        "CREATE TABLE orders (id serial PRIMARY KEY); CREATE TABLE logs (id serial PRIMARY KEY)",
    );
    pair.add_to_config(&format!("[groups.logs]\nSTORES\n{PATHS}\n{WINDOW}\nselect = 'entries'\nentries = ['file:var/log', 'table:public.logs']\nstart_journaling = ['file:var/log', 'table:public.logs']"));
    pair.a
        .sh("mkdir -p var/log; chmod 750 var; echo 1 >var/log/one; echo 2 >var/two");
    pair.start();
    pair.a
        .sh("echo 3 >>var/log/one; echo 4 >var/log/four; echo 5 >five");
    pair.primary.script("INSERT INTO orders DEFAULT VALUES; ALTER TABLE logs ADD text text; INSERT INTO logs (text) VALUES ('a'), ('b')");
    pair.a.run("mark then").exits(0);
    assert_eq!(pair.a.standing("table:public.logs"), "logs active");
    let note = Note::take(&pair);
    let copy = Copy::on_backup(&pair);
    copy.assert_gives("", &note);
    pair.a.sh("rm -r var");
    pair.primary.script("DELETE FROM logs; DELETE FROM orders");
    copy.assert_gives("--at then", &note);
    copy.make("--at 1:5").exits(2).says("belongs to one group");
}

#[test]
fn a_group_that_takes_snapshots_is_cloned_as_of_its_last() {
    let mut pair = Databases::configured(
        &format!("{PATHS}\ncapture = 'snapshot'"),
        "CREATE TABLE orders AS SELECT 1 AS id",
    );
    pair.a.sh("echo 1 >one");
    pair.start();
    Copy::on_backup(&pair).assert_gives("", &Note::take(&pair));
    pair.add_to_config(WINDOW);
    pair.a
        .run("status")
        .exits(2)
        .says("needs a journal of changes");
}

#[test]
fn a_file_system_that_can_shares_the_blocks() {
    let mut pair = Pair::configured(WINDOW);
    let _disk = Disk::in_memory(FileSystem::Xfs, &pair.b.home, 400);
    sh(&pair.b.home, "mkdir state");
    pair.a
        .sh("head -c 100M /dev/urandom >large; truncate -s 1G sparse");
    pair.start();
    pair.a.sh("echo 1 >>large");
    pair.a.run("mark then").exits(0);
    let tree = pair.assert_equal();
    // Four copies would not fit.
    for (name, at) in [("one", ""), ("two", " --at then"), ("three", "")] {
        let path = pair.b.home.join(name);
        pair.b
            .run(&format!("clone --path {}{at}", path.display()))
            .exits(0);
        assert_eq!(sh(&path, "du -k sparse"), "0\tsparse\n");
        sh(&path, "rm sparse; touch -r ../tree .");
        tree.clone()
            .only_names_of(&Tree::read(&path))
            .assert_same(&Tree::read(&path));
    }
}

#[test]
fn a_replay_revokes_no_right_on_another_database() {
    let pair = pair(
        "",
        "CREATE ROLE clerk; CREATE TABLE notes (id int PRIMARY KEY); ALTER TABLE notes OWNER TO clerk",
    );
    pair.b.run("pause").exits(0);
    pair.primary.sql("DROP OWNED BY clerk");
    let time = super::now();
    pair.backup
        .admin("GRANT CREATE ON DATABASE postgres TO clerk");
    Copy::on_backup(&pair).assert_refused(&format!("--at {time}"), "cannot be rebuilt exactly");
    assert_eq!(
        pair.backup
            .admin("SELECT has_database_privilege('clerk', 'postgres', 'create')"),
        "t"
    );
}

#[test]
fn one_table_comes_back_with_its_policy_after_a_new_foreign_key() {
    let schema = "CREATE TABLE members (id int PRIMARY KEY); CREATE TABLE customers (id int PRIMARY KEY); INSERT INTO customers VALUES (1);
        CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1); CREATE POLICY own ON orders USING (id IN (TABLE members))";
    let pair = pair("", schema);
    pair.primary
        .sql("ALTER TABLE orders ADD FOREIGN KEY (id) REFERENCES customers");
    pair.a.run("mark then").exits(0);
    let copy = Copy::on_backup(&pair);
    copy.make("--at then table:public.orders").exits(0);
    assert_eq!(
        copy.sql("SELECT id, polname, to_regclass('customers') FROM orders, pg_policy"),
        "1|own|"
    );
}

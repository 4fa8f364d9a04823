//! The first copy, and the fence.

use nix::sys::signal::Signal;

use super::ITEMS;
use rig::postgres::Databases;
use rig::process::Outcome;

#[test]
fn a_missing_setting_is_named_with_its_fix() {
    let mut pair = Databases::configured("", ITEMS);
    pair.primary
        .configure("wal_level = replica\nmax_replication_slots = 0");
    pair.primary.stop(Signal::SIGINT);
    pair.primary.start();
    let message = pair
        .a
        .failed_start()
        .exits(2)
        .says("restart PostgreSQL")
        .stderr;
    let (_, fixes) = message.split_once("Run there:").unwrap();
    pair.primary
        .script(fixes.split_once("and then restart").unwrap().0);
    pair.primary.stop(Signal::SIGINT);
    pair.primary.start();
    pair.start();
    pair.assert_equal_by_journal();
}

#[test]
fn a_first_copy_brings_roles_rights_and_the_encoding() {
    let mut pair = Databases::configured("", "");
    pair.primary.admin("DROP DATABASE shop");
    pair.primary.admin("CREATE ROLE \"o'wner\" LOGIN PASSWORD 'secret'; CREATE ROLE readers ROLE \"o'wner\"; ALTER ROLE readers SET work_mem = '9MB'");
    pair.primary.admin(
        "CREATE DATABASE shop TEMPLATE template0 ENCODING LATIN1 LOCALE 'C' OWNER \"o'wner\"",
    );
    pair.primary.script(
        "CREATE TABLE \"café\" (name text PRIMARY KEY); ALTER TABLE \"café\" OWNER TO \"o'wner\"; GRANT SELECT ON \"café\" TO readers;
         ALTER TABLE \"café\" ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON \"café\" USING (false); INSERT INTO \"café\" VALUES ('crème');
         CREATE MATERIALIZED VIEW names AS TABLE \"café\"; COMMENT ON TABLE \"café\" IS 'a\n\\restrict b'",
    );
    pair.start();
    pair.primary.sql("INSERT INTO \"café\" VALUES ('brûlée')");
    pair.assert_equal_by_journal();
    assert_eq!(pair.backup.sql("TABLE names"), "crème");
    for query in [
        "SELECT datdba::regrole, encoding, datcollate FROM pg_database WHERE datname = 'shop'",
        "SELECT rolname, rolpassword, rolcanlogin, pg_has_role(oid, 'readers', 'member') FROM pg_authid ORDER BY 1",
        "SELECT rolconfig FROM pg_roles WHERE rolname = 'readers'",
    ] {
        assert_eq!(pair.backup.sql(query), pair.primary.sql(query));
    }
    pair.a
        .run("journal show table:public.*")
        .says("insert     table:public.café");
}

#[test]
fn a_backup_database_with_tables_of_its_own_is_refused() {
    let mut pair = Databases::configured("", ITEMS);
    pair.backup.admin("CREATE DATABASE shop");
    pair.backup.sql("CREATE TABLE precious AS SELECT 1");
    let before = pair.backup.dump();
    pair.a.start();
    pair.b
        .failed_start()
        .exits(5)
        .says("has tables of its own, such as public.precious");

    // The same, if the server comes up after the daemon.
    pair.backup.stop(Signal::SIGINT);
    pair.b.start();
    pair.b
        .until_problem("store-down", "cannot reach PostgreSQL");
    pair.backup.start();
    pair.b
        .until_problem("apply-failed", "has tables of its own");
    assert!(pair.backup.dump() == before);
    assert_eq!(pair.backup.sql("SELECT to_regnamespace('twinlog')"), "");
    pair.backup.sql("DROP TABLE precious");
    pair.assert_equal();

    // Nor may a backup be pointed at the primary's own database.
    pair.b.stop();
    pair.connect_by(&pair.primary.url(), &pair.primary.url(), "");
    pair.b.failed_start().exits(5).says("twinlog primary");
}

#[test]
fn the_backup_can_be_queried_but_not_written() {
    let schema = format!(
        "{ITEMS}; CREATE TABLE parts (n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF parts DEFAULT;
         CREATE ROLE app LOGIN PASSWORD 'secret'; GRANT ALL ON items TO app; INSERT INTO items VALUES (1)"
    );
    let mut pair = Databases::running("", &schema);
    pair.b.stop();
    let writes = [
        "INSERT INTO items VALUES (2)",
        "UPDATE items SET note = ''",
        "DELETE FROM items",
        "TRUNCATE items",
        "COPY items FROM STDIN",
        "INSERT INTO parts VALUES (1)",
        "INSERT INTO part VALUES (1)",
        "SET session_replication_role = replica; DELETE FROM items",
        "CREATE TABLE more ()",
        "DROP TABLE items",
        "ALTER TABLE items DISABLE TRIGGER ALL",
    ];
    for write in writes {
        pair.backup.try_sql(write).exits(1).says("read-only");
        pair.backup
            .try_sql(&format!("BEGIN READ WRITE; {write}"))
            .exits(1)
            .says("is a twinlog backup, and is read-only");
    }
    let as_app = |sql| {
        let mut psql = pair.backup.program("psql");
        Outcome::of(psql.env("PGPASSWORD", "secret").args([
            "-XAt",
            "-hlocalhost",
            "-Uapp",
            "-c",
            sql,
        ]))
    };
    as_app("BEGIN READ WRITE; SET twinlog.unfenced = on; DELETE FROM items")
        .exits(1)
        .says("read-only");
    assert_eq!(
        as_app("SELECT id, role FROM items, twinlog.progress")
            .exits(0)
            .stdout,
        "1|backup\n"
    );
}

#[test]
fn what_cannot_be_replicated_is_named() {
    let mut pair = Databases::running("", ITEMS);
    pair.primary
        .script("CREATE UNLOGGED TABLE cache (n int); SELECT lo_create(77)");
    pair.a.wait();
    pair.b
        .until_problem("unprotected", "table:public.cache is unlogged");
    pair.a
        .run("status")
        .exits(3)
        .says("large objects")
        .says("not ready to switch");
    assert_eq!(
        pair.b.standing("table:pg_catalog.pg_largeobject"),
        "shop unprotected"
    );
    assert_eq!(pair.a.status()["switch_ready"], false);
    pair.configure("exclude = ['table:public.cache', 'table:pg_catalog.pg_largeobject']");
    pair.restart();
    assert_eq!(pair.a.status()["switch_ready"], true);
    pair.primary
        .script("DROP TABLE cache; SELECT lo_unlink(77)");
    pair.assert_equal();
    pair.a.run("status").exits(0);
}

#[test]
fn files_and_tables_share_one_journal_in_their_order() {
    let mut pair =
        Databases::configured("path = { alpha = 'alpha/tree', beta = 'beta/tree' }", ITEMS);
    pair.start();
    for round in 0..3 {
        pair.a.sh(&format!("touch {round}"));
        pair.primary.sql(&super::insert(round, round));
        pair.a.wait();
    }
    pair.assert_equal_by_journal();
    (*pair).assert_equal_by_journal();
    let shown = pair.b.run("journal show").stdout;
    let operations = shown
        .lines()
        .filter_map(|line| line.split_whitespace().nth(3));
    let operations =
        operations.filter(|operation| ["create", "insert", "commit"].contains(operation));
    // The first copy has had the roles journaled.
    let operations = operations.skip_while(|operation| *operation == "commit");
    assert_eq!(
        Vec::from_iter(operations),
        ["create", "insert", "commit"].repeat(3)
    );

    // Neither store holds the other up.
    pair.backup.stop(Signal::SIGINT);
    pair.a.until_problem("store-down", "apply waits");
    pair.a.sh("touch more");
    rig::until_true("the file arrives", || pair.b.tree.join("more").exists());
}

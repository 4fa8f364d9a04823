//! An export has the files and the rows of one instant, in forms that other programs take.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use rig::ledger::{self, Shop};
use rig::postgres::{Databases, Server};
use rig::process::{Outcome, Running, sh};
use rig::until_true;
use serde_json::Value;

use super::{Copy, assert_no_clone_is_left, assert_nothing_of_twinlog, now};

/// Gives `server` the database `shop` anew.
fn restore(export: &Path, server: &Server) {
    server.admin("DROP DATABASE IF EXISTS shop");
    let mut roles = server.program("psql");
    Outcome::of(
        roles
            .args(["-Xq", "-vON_ERROR_STOP=1", "-dpostgres"])
            .stdin(std::fs::File::open(export.join("roles.sql")).unwrap()),
    )
    .exits(0);
    let mut pg_restore = server.program("pg_restore");
    pg_restore.args(["--create", "--exit-on-error", "-dpostgres"]);
    Outcome::of(pg_restore.stdin(std::fs::File::open(export.join("database.dump")).unwrap()))
        .exits(0);
    assert_nothing_of_twinlog(server, "shop");
}

fn export(pair: &Databases, top: &Path, more: &str) -> std::process::Command {
    let _ = std::fs::remove_dir_all(top);
    pair.b
        .command(&format!("export {} --json{more}", top.display()))
}

#[test]
fn under_a_writer_no_export_has_a_row_without_its_file_and_a_failover_amid_one_works() {
    let mut pair = ledger::pair(super::WINDOW);
    pair.primary.script(
        "CREATE ROLE \"we'ird \"\"one\" LOGIN PASSWORD 'secret' IN ROLE pg_monitor; ALTER ROLE \"we'ird \"\"one\" SET search_path = a, \"b c\";
         CREATE TABLE keyless (id int); ALTER TABLE keyless OWNER TO \"we'ird \"\"one\"; ALTER DATABASE shop SET work_mem = '5MB';
         CREATE ROLE deputy IN ROLE pg_monitor; ALTER ROLE deputy SET role = pg_monitor",
    );
    let elsewhere = Server::create(&pair.sandbox, 5434, "");
    let top = pair.b.home.join("export");
    let open = || Shop::open_on(&[(&pair.a.tree, &pair.primary)]);
    let mut shop = open();
    for round in 0..rig::sized(8, 50) {
        // Each export takes longer than the last, and so gives the writer longer.
        if round % 10 == 9 {
            shop.close();
            pair.primary.sql("TRUNCATE orders, lines");
            pair.a.sh("find . -type f -delete");
            shop = open();
        }
        shop.until_more(20);
        let earlier = now();
        shop.until_more(5);
        let at = if round % 4 == 3 {
            format!(" --at {earlier}")
        } else {
            String::new()
        };
        let result = Outcome::of(&mut export(&pair, &top, &at)).exits(0).json();
        let manifest: Value =
            serde_json::from_slice(&std::fs::read(top.join("manifest.json")).unwrap()).unwrap();
        for key in ["position", "time", "objects", "bytes"] {
            assert!(
                !result[key].is_null() && result[key] == manifest[key],
                "{key}"
            );
        }
        assert_eq!(top.metadata().unwrap().permissions().mode() & 0o077, 0);
        restore(&top, &elsewhere);
        assert_ne!(elsewhere.sql("SELECT count(*) FROM orders"), "0");
        shop.assert_sound(&top.join("files"), &elsewhere);
    }
    let settings = "SELECT current_setting('search_path'), current_setting('work_mem'), pg_has_role('pg_monitor', 'member')";
    assert_eq!(
        elsewhere.sql_as("we'ird \"one", settings),
        "a, \"b c\"|5MB|t"
    );
    assert_no_clone_is_left(&pair.b, &pair.backup);
    pair.b.assert_never_mended("tables");

    let mut running = Running::start(export(&pair, &top, "").stdout(Stdio::null()));
    until_true("the export builds its database", || {
        assert_eq!(running.exited(), None);
        !pair
            .backup
            .admin("SELECT 1 FROM pg_database WHERE datname LIKE 'twinlog%'")
            .is_empty()
    });
    pair.a.kill();
    let ledger = shop.close();
    pair.b.run("failover --force --yes").exits(0);
    assert_eq!(running.finish(), Some(0));
    restore(&top, &elsewhere);
    ledger.assert_sound(&top.join("files"), &elsewhere);
    ledger.assert_sound(&pair.b.tree, &pair.backup);
    pair.backup.sql("INSERT INTO keyless VALUES (1)");
}

#[test]
fn the_present_needs_no_window_and_is_all_that_a_paused_backup_has_received() {
    let mut pair = ledger::pair("");
    pair.b.run("pause").exits(0);
    pair.a.sh("mkdir new; echo 1 >new/one");
    pair.primary
        .sql("INSERT INTO orders (name) VALUES ('new/one'); CREATE TABLE later (id int); INSERT INTO later VALUES (1)");
    let note = super::Note::take(&pair);
    Copy::on_backup(&pair).assert_gives("", &note);
    assert_eq!(pair.b.sh("ls"), "");
    pair.a.kill();
    let copy = Copy::on_backup(&pair);
    copy.assert_gives("", &note);
    copy.assert_refused("--at 1s", "set restore_window");
    assert_eq!(pair.b.status()["groups"][0]["restorable_from"], Value::Null);
}

#[test]
fn a_failover_is_not_held_up_by_an_export_that_is_still_reading() {
    let mut pair = ledger::pair("");
    let top = pair.b.home.join("export");
    pair.primary
        .sql("CREATE TABLE large AS SELECT generate_series(1, 1000000) AS id");
    pair.a.wait();
    pair.a.kill();
    let mut running = Running::start(
        export(&pair, &top, "")
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    );
    let reading = "SELECT 1 FROM pg_stat_progress_copy WHERE command = 'COPY TO'";
    until_true("the export reads", || {
        running.exited().is_some() || !pair.backup.sql(reading).is_empty()
    });
    pair.b.run("failover --force --yes").exits(0);
    assert_eq!(running.finish() == Some(0), top.exists());
    assert_no_clone_is_left(&pair.b, &pair.backup);
    sh(&pair.b.tree, "echo 1 >file");
}

//! Schemas that a dump and a restore do not bring back as they were, and servers that change their version.

use nix::sys::signal::Signal;
use rig::on_each_version;
use rig::postgres::{Databases, Server};
use rig::process::{Outcome, sh};
use rig::versions::Version;

use super::ITEMS;

on_each_version!(what_a_restore_would_change_is_copied_as_it_is);

const COLUMNS: &str = "SELECT attname, attnotnull, attstorage, attcompression FROM pg_attribute
    WHERE attrelid = 'child'::regclass AND attnum > 0 ORDER BY attnum";
const SERVER_RIGHTS: &str = "SELECT has_parameter_privilege('public', 'log_statement', 'SET'),
    ARRAY(SELECT roleid::regrole FROM pg_auth_members WHERE member = 'pg_signal_backend'::regrole)";
const LANGUAGE: &str = "SELECT has_language_privilege('public', 'sql', 'USAGE'), has_language_privilege('first', 'sql', 'USAGE')";
const ROLES: &str = "SELECT rolname FROM pg_roles WHERE oid >= 16384 ORDER BY 1";

fn what_a_restore_would_change_is_copied_as_it_is(version: Version) {
    let pair = Databases::running_on(version, "", include_str!("unusual.sql"));
    pair.same_answer(COLUMNS);
    assert_eq!(pair.same_answer(LANGUAGE), "f|t");
    assert_eq!(pair.same_answer(SERVER_RIGHTS), "t|{first}");
    assert_eq!(pair.backup.sql("TABLE grouped"), "1|one");
    pair.primary.script(
        "INSERT INTO indexed VALUES (2); TRUNCATE indexed; INSERT INTO indexed VALUES (3); UPDATE typed SET many = '{2}';
         REVOKE SET ON PARAMETER log_statement FROM PUBLIC; REVOKE first FROM pg_signal_backend;
         CREATE FUNCTION pg_temp.passing(int) RETURNS int RETURN 1; GRANT EXECUTE ON FUNCTION pg_temp.passing(int) TO first;
         SET ROLE first; INSERT INTO firsts VALUES (1); CREATE TABLE keyless (n int)",
    );
    pair.assert_equal_by_journal();
    assert_eq!(pair.same_answer(SERVER_RIGHTS), "f|{}");
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);

    for server in [&pair.primary, &pair.backup] {
        let log = server.log();
        assert!(log.contains("a function runs as first for twinlog"));
        assert!(!log.contains("a function runs as postgres for twinlog"));
        assert!(!log.contains("for ALTER PUBLICATION"));
    }
    roles_trade_their_names(&pair);
    pair.backup.tamper(
        "GRANT USAGE ON LANGUAGE sql TO PUBLIC; GRANT SELECT ON pg_authid TO second; REVOKE ALL ON FUNCTION now FROM PUBLIC",
    );
    assert_eq!(pair.a.audit("--all --repair", 0).len(), 3);
    pair.assert_equal();
    assert_eq!(pair.same_answer(LANGUAGE), "f|t");
    pair.primary
        .sql("SET SESSION AUTHORIZATION second; SELECT unlog()");
    pair.a.until_problem("unprotected", "table:public.firsts");
}

fn roles_trade_their_names(pair: &Databases) {
    for change in [
        "ALTER ROLE first RENAME TO spare; ALTER ROLE second RENAME TO first; ALTER ROLE spare RENAME TO second",
        "CREATE ROLE newer; CREATE ROLE live",
        "DROP ROLE live; ALTER ROLE newer RENAME TO live",
        "ALTER ROLE first RENAME TO spare; ALTER ROLE second RENAME TO first; ALTER ROLE spare RENAME TO second",
    ] {
        pair.primary.sql(change);
        pair.assert_equal_by_journal();
        pair.same_answer(ROLES);
    }
}

/// To the same version, which takes the same steps as to a newer one.
fn upgrade(server: &mut Server, version: Version) {
    server.stop(Signal::SIGINT);
    sh(&server.home, "mv data old");
    let initdb = "-D data --no-sync -E UTF8 --locale C.UTF-8 --auth-local peer";
    Outcome::of(server.program("initdb").args(initdb.split(' '))).exits(0);
    sh(&server.home, "cp old/postgresql.conf data");
    let programs = version.programs();
    let mut upgrade = server.program("pg_upgrade");
    upgrade.args(["--no-sync", "-d", "old", "-D", "data", "-b"]);
    Outcome::of(upgrade.arg(programs).env_remove("PGHOST")).exits(0);
    server.start();
}

#[test]
fn pg_upgrade_works_on_either_node() {
    let version = Version::V18;
    let mut pair = Databases::running_on(version, "", ITEMS);
    pair.primary.sql("INSERT INTO items VALUES (1)");
    pair.assert_equal();

    pair.b.stop();
    upgrade(&mut pair.backup, version);
    pair.b.failed_start().exits(5).says("twinlog rejoin");
    pair.b.run("rejoin --yes").exits(0);
    pair.b.start();
    pair.primary.sql("INSERT INTO items VALUES (2)");
    pair.assert_equal();

    pair.a.stop();
    pair.primary
        .admin("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
    upgrade(&mut pair.primary, version);
    pair.a.launch("run --accept-database");
    pair.a.until_up();
    pair.primary.sql("INSERT INTO items VALUES (3)");
    pair.assert_equal();
    pair.switch_over();
    pair.primary.sql("INSERT INTO items VALUES (4)");
    pair.assert_equal();
}

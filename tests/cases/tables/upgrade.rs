//! A pair of the last release goes on after an upgrade, and what that got wrong is mended. Only a thorough run
//! builds that release.

use rig::ledger::PATHS;
use rig::postgres::Databases;
use rig::process::{Outcome, binary, released_binary};
use rig::versions::Version;
use rig::{on_each_version, until_true};

use super::database::PROPERTIES;

on_each_version!(a_backup_that_the_last_release_left_wrong_is_mended_with_no_command);

const SCHEMA: &str = "CREATE ROLE web LOGIN PASSWORD 'secret'; CREATE ROLE bob; CREATE ROLE admin;
    CREATE ROLE payroll ADMIN admin; SET ROLE admin; GRANT payroll TO bob; RESET ROLE;
    REVOKE ALL ON DATABASE shop FROM PUBLIC; GRANT ALL ON DATABASE shop TO web;
    ALTER DATABASE shop SET TimeZone = 'Asia/Tokyo'; GRANT CREATE ON SCHEMA public TO web;
    SET ROLE web; CREATE TYPE mood AS ENUM ('a'); CREATE TABLE parent (id int);
    CREATE TABLE child (card text, PRIMARY KEY (id)) INHERITS (parent); ALTER TABLE parent ADD note text";
const CARDS: &str = "SELECT card, note, child FROM child ORDER BY id";
const MEMBERSHIP: &str = "SELECT pg_has_role('bob', 'payroll', 'MEMBER')";

fn a_backup_that_the_last_release_left_wrong_is_mended_with_no_command(version: Version) {
    let mut pair = Databases::configured_on(version, "", SCHEMA);
    the_release_leaves_the_backup_wrong(&mut pair, version);
    pair.b.stop();
    pair.b.binary = binary();
    pair.a.stop();
    pair.a.binary = binary();
    pair.a.start();
    pair.b.start();
    for query in [CARDS, PROPERTIES, MEMBERSHIP] {
        pair.until_same_answer(query);
    }

    pair.primary
        .sql("INSERT INTO child (id, card, note) VALUES (2, 'CARD', 'NOTE')");
    pair.assert_equal();
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    for server in [&pair.primary, &pair.backup] {
        Outcome::of(&mut server.program_as("web", "pg_dump")).exits(0);
    }
    pair.switch_over();
    pair.assert_equal();
}

fn the_release_leaves_the_backup_wrong(pair: &mut Databases, version: Version) {
    pair.a.binary = released_binary();
    pair.b.binary = released_binary();
    pair.start();
    pair.primary.script(
        "SET ROLE admin; REVOKE payroll FROM bob; RESET ROLE;
         ALTER TYPE mood ADD VALUE 'b'; INSERT INTO child (id, card, note) VALUES (1, 'CARD', 'NOTE')",
    );
    pair.a.wait();
    if version == Version::V15 {
        // There the release does revoke it, so it is given back as the release keeps it on 18.
        pair.backup.until_sql(MEMBERSHIP, "f");
        pair.backup.admin("GRANT payroll TO bob");
    }
    for query in [CARDS, PROPERTIES, MEMBERSHIP] {
        assert_ne!(pair.backup.sql(query), pair.primary.sql(query));
    }
}

/// Both are far larger than all that changes, so a copy of either would show on the wire.
const LARGE_TABLE: &str = "CREATE TABLE small (n int PRIMARY KEY); CREATE TABLE large (id int PRIMARY KEY, note text);
    INSERT INTO large SELECT n, md5(n::text) || md5((-n)::text) FROM generate_series(1, 100000) AS n";
const LARGE_FILE: &str = "head -c 8M /dev/urandom >large";

fn large_pair_of_the_last_release() -> Databases {
    let mut pair = Databases::configured(PATHS, LARGE_TABLE);
    pair.a.binary = released_binary();
    pair.b.binary = released_binary();
    pair.a.sh(LARGE_FILE);
    pair.start();
    pair
}

#[test]
fn a_stopped_pair_of_the_last_release_catches_up_from_its_backlog_and_spill_queues_with_no_copy() {
    let mut pair = large_pair_of_the_last_release();
    let spilled = ["file:large", "table:public.large"];
    for object in spilled {
        pair.a.run(&format!("spill {object}")).exits(0);
    }
    let write = |pair: &Databases, n: u32| {
        pair.a.sh(&format!("echo {n} >>large; echo {n} >small-{n}"));
        let update = format!("UPDATE large SET note = 'changed' WHERE id = {n}");
        pair.primary
            .sql(&format!("{update}; INSERT INTO small VALUES ({n})"));
    };
    write(&pair, 1);
    until_true("both have queues", || pair.b.spill_segments().len() == 2);
    pair.b.stop();
    write(&pair, 2);

    // Each names the mismatch, and the primary keeps its backlog.
    pair.b.binary = binary();
    pair.b.start();
    pair.b.until_problem("peer-lost", "upgrade the older node");
    pair.a.until_logged("upgrade the older node");
    write(&pair, 3);
    pair.b.stop();
    pair.a.stop();

    let before = pair.sandbox.wire_bytes();
    pair.a.binary = binary();
    pair.a.start();
    pair.b.start();
    pair.b.until_role("backup");
    for object in spilled {
        assert_eq!(pair.b.standing(object), "shop spilling");
        pair.a.run(&format!("activate {object}")).exits(0);
    }
    pair.a.wait();
    let bytes = pair.sandbox.wire_bytes() - before;
    assert!(bytes < 1 << 20, "{bytes} bytes on the wire");
    let history = pair.b.run("history").exits(0).stdout;
    assert!(!history.contains("resynced table:"), "{history}");
    assert_eq!(history.matches("copied all tables").count(), 1, "{history}");
    pair.assert_equal();
    pair.pair.assert_equal();
}

#[test]
fn a_primary_that_is_upgraded_before_its_backup_keeps_the_backlog() {
    let mut pair = large_pair_of_the_last_release();
    pair.a.wait();
    pair.a.stop();
    let before = pair.sandbox.wire_bytes();
    pair.a.binary = binary();
    pair.a.start();
    pair.a.until_logged("upgrade the older node");
    pair.a
        .until_problem("peer-lost", "run `twinlog status` there");
    pair.b.until_problem("peer-lost", "upgrade the older node");
    pair.a.sh("echo meanwhile >small");
    pair.primary.sql("INSERT INTO small VALUES (1)");

    pair.b.stop();
    pair.b.binary = binary();
    pair.b.start();
    pair.a.wait();
    let bytes = pair.sandbox.wire_bytes() - before;
    assert!(bytes < 1 << 20, "{bytes} bytes on the wire");
    pair.assert_equal();
    pair.pair.assert_equal();
}

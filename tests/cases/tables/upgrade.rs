//! What the last release got wrong is mended after an upgrade. Only a thorough run builds that release.

use rig::on_each_version;
use rig::postgres::Databases;
use rig::process::{Outcome, binary, released_binary};
use rig::versions::Version;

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

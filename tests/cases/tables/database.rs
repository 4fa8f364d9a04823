//! What belongs to the database as a whole follows the primary: grants, settings, locale,
//! extensions, memberships and sequences.

use std::thread::sleep;
use std::time::Duration;

use rig::on_each_version;
use rig::postgres::Databases;
use rig::versions::Version;

use super::ITEMS;

pub(super) const PROPERTIES: &str = include_str!("database_properties.sql");
pub(super) const EXTENSIONS: &str =
    "SELECT extname, extversion FROM pg_extension WHERE extname NOT LIKE 'twinlog%' ORDER BY 1";
const PAYROLL_RIGHTS: &str = "SELECT rolname, pg_has_role(oid, 'payroll', 'USAGE'),
    pg_has_role(oid, 'payroll', 'MEMBER WITH ADMIN OPTION') FROM pg_roles
    WHERE NOT rolsuper AND pg_has_role(oid, 'payroll', 'MEMBER') ORDER BY 1";

on_each_version!(
    a_databases_grants_settings_and_memberships_follow_the_primary,
    a_backup_sorts_and_reads_literals_as_the_primary_or_is_refused,
    a_failover_keeps_the_values_that_an_idle_sequence_gave_out,
);

fn a_databases_grants_settings_and_memberships_follow_the_primary(version: Version) {
    let schema = format!(
        "{ITEMS}; CREATE ROLE web LOGIN PASSWORD 'secret'; CREATE ROLE guest LOGIN PASSWORD 'secret'; CREATE ROLE keeper;
         REVOKE ALL ON DATABASE shop FROM PUBLIC; GRANT ALL ON DATABASE shop TO web;
         ALTER DATABASE shop SET TimeZone = 'Asia/Tokyo'; ALTER DATABASE shop SET search_path = '$user', 'a,b', public;
         ALTER ROLE web IN DATABASE shop SET work_mem = '9MB';
         ALTER DATABASE shop CONNECTION LIMIT 50; COMMENT ON DATABASE shop IS 'the shop''s';
         CREATE ROLE payroll; CREATE ROLE admin; GRANT payroll TO admin WITH ADMIN OPTION;
         CREATE ROLE bob; CREATE ROLE carol; CREATE ROLE dave; CREATE ROLE erin; GRANT payroll TO dave;
         SET ROLE admin; GRANT payroll TO bob, carol, dave"
    );
    let mut pair = Databases::running_on(version, "", &schema);
    pair.same_answer(PROPERTIES);
    only_one_role_gets_in(&pair, "web", "guest");
    assert_eq!(pair.backup.sql_as("web", "SHOW TimeZone"), "Asia/Tokyo");
    later_properties_arrive(&pair);
    memberships_end_whoever_granted_them(&pair, version);
    pair.assert_equal_by_journal();

    let before = pair.primary.sql(PROPERTIES);
    pair.switch_over();
    assert_eq!(pair.same_answer(PROPERTIES), before);
    pair.assert_carried_by_journal(|| {
        pair.primary.script(
            "ALTER DATABASE shop RESET ALL; GRANT CONNECT ON DATABASE shop TO PUBLIC; COMMENT ON DATABASE shop IS NULL;
             SET ROLE admin; REVOKE payroll FROM carol",
        );
    });
    pair.same_answer(PROPERTIES);
    assert!(!pair.same_answer(PAYROLL_RIGHTS).contains("carol"));
}

fn only_one_role_gets_in(pair: &Databases, welcome: &str, locked_out: &str) {
    pair.backup.sql_as(welcome, "SELECT");
    pair.backup
        .try_sql_as(locked_out, "SELECT")
        .exits(2)
        .says("permission denied for database");
}

fn later_properties_arrive(pair: &Databases) {
    pair.primary.sql(
        "REVOKE ALL ON DATABASE shop FROM web; GRANT CONNECT ON DATABASE shop TO guest WITH GRANT OPTION;
         ALTER DATABASE shop RESET TimeZone; ALTER DATABASE shop SET shop.motto = 'it''s \"open\", a=b';
         ALTER ROLE web IN DATABASE shop RESET ALL",
    );
    pair.a.wait();
    pair.same_answer(PROPERTIES);
    only_one_role_gets_in(pair, "guest", "web");

    // From another database, where twinlog has nothing that could notice a statement.
    pair.primary.admin(
        "ALTER DATABASE shop OWNER TO keeper; ALTER DATABASE shop CONNECTION LIMIT 60;
         COMMENT ON DATABASE shop IS 'moved'; ALTER DATABASE shop SET lock_timeout = '1min'",
    );
    pair.until_same_answer(PROPERTIES);
}

fn memberships_end_whoever_granted_them(pair: &Databases, version: Version) {
    let change = |sql: &str| {
        pair.primary.sql(sql);
        pair.a.wait();
        pair.same_answer(PAYROLL_RIGHTS)
    };
    assert!(pair.same_answer(PAYROLL_RIGHTS).contains("bob"));
    // From version 16 on, dave keeps what another role has granted.
    let rights = change("SET ROLE admin; REVOKE payroll FROM bob, dave; GRANT payroll TO erin");
    assert!(!rights.contains("bob"), "{rights}");
    if version == Version::V18 {
        change("SET ROLE admin; GRANT payroll TO erin WITH INHERIT FALSE");
    }
    let rights = change("REVOKE payroll FROM dave; SET ROLE admin; REVOKE payroll FROM erin");
    assert_eq!(rights, "admin|t|t\ncarol|t|f\npayroll|t|f");
}

fn a_backup_sorts_and_reads_literals_as_the_primary_or_is_refused(version: Version) {
    let mut pair = Databases::configured_on(version, "", "");
    pair.primary.admin("DROP DATABASE shop");
    pair.primary
        .admin("CREATE DATABASE shop TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'");
    pair.primary.admin(
        "ALTER DATABASE shop SET standard_conforming_strings = off; ALTER DATABASE shop SET DateStyle = 'SQL, DMY';
         ALTER DATABASE shop SET IntervalStyle = sql_standard",
    );
    pair.primary.sql("CREATE EXTENSION hstore VERSION '1.4'");
    pair.primary.script(&literals("early"));

    a_database_with_another_locale_is_refused(&mut pair);
    pair.assert_equal();
    let sorted =
        "SELECT string_agg(letter, '' ORDER BY letter) FROM unnest('{z,B,ä,a}'::text[]) AS letter";
    assert_eq!(pair.same_answer(sorted), "aäBz");
    extensions_keep_their_versions(&pair);
    literals_are_kept_under_any_setting_of_either_server(&pair);
}

fn a_database_with_another_locale_is_refused(pair: &mut Databases) {
    const FIX: &str = "drop it, and twinlog makes one that fits";
    pair.a.start();
    pair.backup
        .admin("CREATE DATABASE shop TEMPLATE template0 LOCALE 'C'");
    pair.b.start();
    pair.b.until_problem("apply-failed", FIX);
    pair.b.stop();

    pair.backup.admin("DROP DATABASE shop WITH (FORCE)");
    pair.backup
        .admin("CREATE DATABASE shop TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'sv-SE'");
    pair.b.start();
    pair.b.until_problem("apply-failed", FIX);
    assert_ne!(pair.a.status()["switch_ready"], true);
    pair.backup.admin("DROP DATABASE shop WITH (FORCE)");
}

fn extensions_keep_their_versions(pair: &Databases) {
    assert!(pair.same_answer(EXTENSIONS).contains("hstore|1.4"));
    pair.assert_carried_by_journal(|| {
        pair.primary.script(
            "ALTER EXTENSION hstore UPDATE TO '1.6'; CREATE EXTENSION citext VERSION '1.4'",
        );
    });
    pair.same_answer(EXTENSIONS);
}

/// The plain literal has one backslash or two, by the session's setting.
fn literals(name: &str) -> String {
    format!(
        r"CREATE TABLE {name} (id int PRIMARY KEY, path text DEFAULT 'a\\b' CHECK (path <> E'\\'),
              day date DEFAULT '2020-02-01', span interval DEFAULT '-1 day +2 hours');
          CREATE VIEW {name}_view AS SELECT E'c\\d' AS path; COMMENT ON TABLE {name} IS E'e\\f';
          INSERT INTO {name} VALUES (1)"
    )
}

fn literals_are_kept_under_any_setting_of_either_server(pair: &Databases) {
    pair.assert_carried_by_journal(|| pair.primary.script(&literals("late")));
    assert_eq!(
        pair.same_answer("TABLE early_view UNION TABLE late_view"),
        r"c\d"
    );

    pair.backup
        .admin("ALTER SYSTEM SET standard_conforming_strings = off");
    pair.backup.admin("SELECT pg_reload_conf()");
    pair.assert_carried_by_journal(|| {
        pair.primary.admin("ALTER DATABASE shop RESET ALL");
        pair.primary.script(&literals("conforming"));
    });
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    pair.backup.tamper("DROP VIEW conforming_view");
    pair.a.run("audit --all --repair").exits(0);
    pair.assert_equal();
}

fn a_failover_keeps_the_values_that_an_idle_sequence_gave_out(version: Version) {
    let schema = "CREATE SEQUENCE up; CREATE SEQUENCE down INCREMENT -1; CREATE SEQUENCE moved;
        CREATE TABLE items (id int GENERATED ALWAYS AS IDENTITY)";
    let mut pair = Databases::running_on(version, "delivery = 'sync'", schema);
    // The idle periods are the input: no row and no command prompts twinlog to look.
    sleep(Duration::from_secs(15));
    pair.primary.sql(
        "SELECT nextval('up'), nextval('down'), nextval('items_id_seq') FROM generate_series(1, 100);
         SELECT setval('moved', 500)",
    );
    sleep(Duration::from_secs(8));
    pair.a.kill();
    pair.b.run("failover --force --yes").exits(0);
    let are_past = "SELECT nextval('up') > 100, nextval('down') < -100, nextval('items_id_seq') > 100, nextval('moved') > 500";
    assert_eq!(pair.backup.sql(are_past), "t|t|t|t");
}

//! Wherever an ordinary user can put a function, it runs as that user or not at all, on either node.

use std::collections::BTreeSet;

use rig::on_each_version;
use rig::postgres::{Databases, Server};
use rig::versions::Version;

on_each_version!(a_users_code_never_runs_as_the_superuser);

/// Those of `user_code_places.sql`. Each has the columns `id` and `n`.
const TABLES: [&str; 11] = [
    "indexed",
    "measured",
    "checked",
    "typed",
    "computed",
    "parted",
    "bounded",
    "fired",
    "ruled",
    "guarded",
    "converted",
];
const PLACES: [&str; 27] = [
    "aggregate",
    "always rule",
    "always trigger",
    "array in a default",
    "array in a view",
    "cast",
    "check",
    "default",
    "deferred trigger",
    "domain",
    "generated column",
    "index expression",
    "index of a view",
    "index predicate",
    "materialized view",
    "operator",
    "operator class",
    "partition bound",
    "partition key",
    "policy",
    "procedure",
    "rule",
    "search path",
    "statistics",
    "trigger",
    "trigger condition",
    "added column",
];
/// Only a superuser can make one, but its function stays the user's.
const OPERATOR_CLASS: &str = "CREATE OPERATOR CLASS public.watched_ops FOR TYPE int USING btree AS
    OPERATOR 1 <, OPERATOR 2 <=, OPERATOR 3 =, OPERATOR 4 >=, OPERATOR 5 >, FUNCTION 1 compare(int, int)";
/// The application name of the test's own work as the superuser.
const BY_HAND: &str = "by-hand";

fn a_users_code_never_runs_as_the_superuser(version: Version) {
    let mut pair = Databases::configured_on(
        version,
        "procedures.'public.called' = { insert = 'public.keep' }",
        "CREATE ROLE app LOGIN PASSWORD 'secret'; ALTER DATABASE shop OWNER TO app",
    );
    for server in [&pair.primary, &pair.backup] {
        server.admin("ALTER SYSTEM SET log_line_prefix = '[%a] '");
        server.admin("SELECT pg_reload_conf()");
    }
    pair.primary.sql_as("app", include_str!("user_code.sql"));
    pair.primary.sql(OPERATOR_CLASS);
    create_places(&pair.primary, "early");
    write_rows(&pair.primary, "early", 1);

    pair.start();
    assert_only_the_user_ran(&pair, "the first copy");
    write_rows(&pair.primary, "early", 10);
    pair.primary
        .sql_as("app", "INSERT INTO called VALUES (1, 1)");
    pair.assert_equal_by_journal();
    assert_only_the_user_ran(&pair, "apply");
    for place in [
        "index expression",
        "index predicate",
        "operator class",
        "procedure",
    ] {
        assert!(places_that_ran(&pair.backup).contains(place), "{place}");
    }

    migrate(&pair);
    assert_only_the_user_ran(&pair, "DDL");
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    assert_only_the_user_ran(&pair, "an audit");
    repair_rows_and_then_the_schema(&pair);
    assert_only_the_user_ran(&pair, "a repair");

    pair.switch_over();
    write_rows(&pair.primary, "early", 20);
    pair.assert_equal();
    assert_only_the_user_ran(&pair, "a switchover");
    diverge_and_rejoin(&mut pair);
    assert_only_the_user_ran(&pair, "a rejoin");

    let mut ran = places_that_ran(&pair.primary);
    ran.extend(places_that_ran(&pair.backup));
    assert_eq!(ran, PLACES.map(String::from).into());
}

fn create_places(server: &Server, schema: &str) {
    let places = include_str!("user_code_places.sql");
    server.sql_as(
        "app",
        &format!("CREATE SCHEMA {schema}; SET search_path = {schema}, public; {places}"),
    );
}

/// Uses four ids from `first` on.
fn write_rows(server: &Server, schema: &str, first: u32) {
    let changes = TABLES.map(|table| {
        format!(
            "INSERT INTO {schema}.{table} (id, n) SELECT generate_series({first}, {first} + 3), 1;
             UPDATE {schema}.{table} SET n = 2 WHERE id <= {first}; DELETE FROM {schema}.{table} WHERE id = {first} + 1;"
        )
    });
    server.sql_as("app", &changes.concat());
}

fn migrate(pair: &Databases) {
    create_places(&pair.primary, "late");
    write_rows(&pair.primary, "late", 1);
    for statement in [
        "ALTER TABLE early.checked ADD added int DEFAULT look('added column', 1), ADD CHECK (look('check', id) > 0)",
        "ALTER TABLE early.indexed ADD drawn float DEFAULT random() + look('added column', 1)",
        "ALTER TABLE early.typed ADD more early.listed[] DEFAULT '{3}'",
        "ALTER DOMAIN early.loose ADD CHECK (look('domain', VALUE) < 1000)",
        "CREATE TABLE early.copied AS TABLE early.typed",
        "REFRESH MATERIALIZED VIEW early.summary",
        "TRUNCATE late.fired, late.indexed, late.parted",
    ] {
        pair.primary.sql_as("app", statement);
    }
    pair.assert_equal();
}

fn repair_rows_and_then_the_schema(pair: &Databases) {
    let deletions = TABLES.map(|table| format!("DELETE FROM early.{table} WHERE id IN (-1, 1);"));
    for drift in [&deletions.concat(), "DROP VIEW early.constants"] {
        pair.backup
            .tamper(&format!("SET application_name = '{BY_HAND}'; {drift}"));
        pair.a.run("audit --all --repair").exits(0);
        pair.assert_equal();
    }
}

fn diverge_and_rejoin(pair: &mut Databases) {
    pair.a.kill();
    write_rows(&pair.primary, "early", 30);
    pair.b.run("failover --force --yes").exits(0);
    pair.trade_places();
    write_rows(&pair.primary, "early", 40);
    pair.b.start();
    rig::until_true("the former primary has heard of the failover", || {
        matches!(
            pair.b.status()["role"].as_str(),
            Some("fenced" | "diverged")
        )
    });
    pair.b.run("rejoin --yes").exits(0);
    pair.assert_equal();
}

/// The place that a line of a server's log tells of, and the role that ran it.
fn call_in(line: &str) -> Option<(&str, &str)> {
    let (prefix, message) = line.split_once("LOG:  ")?;
    if prefix.contains(BY_HAND) {
        return None;
    }
    message.split_once(" runs as ")
}

fn places_that_ran(server: &Server) -> BTreeSet<String> {
    let log = server.log();
    log.lines()
        .filter_map(call_in)
        .map(|(place, _)| place.to_owned())
        .collect()
}

#[track_caller]
fn assert_only_the_user_ran(pair: &Databases, step: &str) {
    for server in [&pair.primary, &pair.backup] {
        let log = server.log();
        let is_wrong =
            |line: &&str| call_in(line).is_some_and(|(_, role)| !role.starts_with("app"));
        let wrong: BTreeSet<&str> = log.lines().filter(is_wrong).collect();
        // The lines that follow a call name its statement.
        let first: Vec<&str> = log
            .lines()
            .skip_while(|line| !is_wrong(line))
            .take(6)
            .collect();
        assert!(
            wrong.is_empty(),
            "after {step}, on port {}: {wrong:#?}\nThe first: {first:#?}",
            server.port
        );
    }
}

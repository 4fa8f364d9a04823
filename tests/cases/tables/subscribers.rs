//! The user's own logical replication goes on, learns no secret, and cannot steer the backup.

use rig::postgres::{Databases, Server};
use rig::process::Outcome;
use rig::versions::Version;
use rig::{on_each_version, until_true};

use super::ITEMS;

on_each_version!(other_subscribers_go_on_learn_no_secret_and_cannot_steer_the_backup);

const CREATE_FEED: &str = "SELECT pg_create_logical_replication_slot('feed', 'test_decoding')";
/// The passwords below, and how each verifier begins.
const SECRETS: [&str; 2] = ["hunter2", "SCRAM-SHA-256"];

fn other_subscribers_go_on_learn_no_secret_and_cannot_steer_the_backup(version: Version) {
    let schema = format!(
        "{ITEMS}; INSERT INTO items VALUES (1); CREATE MATERIALIZED VIEW listed AS TABLE items;
         CREATE ROLE guest LOGIN PASSWORD 'secret'; CREATE PUBLICATION everything FOR ALL TABLES; {CREATE_FEED}"
    );
    let mut pair = Databases::configured_on(version, "", &schema);
    subscribe(&pair, "early");
    pair.start();
    assert_eq!(pair.primary.sql("SHOW max_slot_wal_keep_size"), "-1");
    subscribe(&pair, "late");
    pair.backup.tamper(CREATE_FEED);

    set_passwords(&pair, "writer");
    subscribers_get_a_row(&pair, &["early", "late"], 2);
    for server in [&pair.primary, &pair.backup] {
        assert_holds_no_secret(server);
    }
    messages_from_an_ordinary_role_have_no_effect(&pair);

    for name in ["early", "late"] {
        pair.backup
            .sql_in(name, &format!("DROP SUBSCRIPTION {name}"));
    }
    pair.switch_over();
    subscribe(&pair, "switched");
    set_passwords(&pair, "editor");
    subscribers_get_a_row(&pair, &["switched"], 3);
    for server in [&pair.primary, &pair.backup] {
        assert_holds_no_secret(server);
    }
    pair.assert_equal();
}

/// The subscriber is a database of that name on the backup's server, with only the user's table.
fn subscribe(pair: &Databases, name: &str) {
    // Or else each worker would start 5 s after the one before.
    pair.backup
        .admin("ALTER SYSTEM SET wal_retrieve_retry_interval = '100ms'");
    pair.backup.admin("SELECT pg_reload_conf()");
    pair.backup.admin(&format!("CREATE DATABASE {name}"));
    pair.backup.sql_in(name, ITEMS);
    let publisher = pair.primary.url();
    pair.backup.sql_in(
        name,
        &format!("CREATE SUBSCRIPTION {name} CONNECTION '{publisher}' PUBLICATION everything"),
    );
}

fn subscribers_get_a_row(pair: &Databases, names: &[&str], id: u32) {
    let rows = "TABLE items ORDER BY id";
    pair.primary
        .sql(&format!("INSERT INTO items VALUES ({id})"));
    let expected = pair.primary.sql(rows);
    for name in names {
        until_true(&format!("the subscriber {name} has all rows"), || {
            pair.backup.sql_in(name, rows) == expected
        });
    }
}

/// Each in one query with DDL, whose text twinlog must carry.
fn set_passwords(pair: &Databases, role: &str) {
    pair.primary.sql(&format!(
        "CREATE ROLE {role} PASSWORD 'hunter2'; GRANT SELECT ON items TO {role}"
    ));
    pair.primary.sql(&format!(
        "DO $$ BEGIN ALTER ROLE {role} PASSWORD 'hunter2 again'; GRANT INSERT ON items TO {role}; END $$"
    ));
    pair.a.wait();
    pair.same_answer(&format!(
        "SELECT rolpassword, has_table_privilege(oid, 'items', 'INSERT') FROM pg_authid WHERE rolname = '{role}'"
    ));
}

fn assert_holds_no_secret(server: &Server) {
    let feed = server.sql("SELECT encode(data, 'escape') FROM pg_logical_slot_peek_binary_changes('feed', NULL, NULL)");
    let dump = Outcome::of(&mut server.program("pg_dump")).exits(0).stdout;
    for secret in SECRETS {
        let as_bytea: String = secret.bytes().map(|byte| format!("{byte:02x}")).collect();
        for form in [secret, &as_bytea] {
            assert_eq!(
                feed.lines().find(|line| line.contains(form)),
                None,
                "in the feed"
            );
            assert_eq!(
                dump.lines().find(|line| line.contains(form)),
                None,
                "in the dump"
            );
        }
        assert_eq!(
            relations_that_match(server, &format!("{secret}|{as_bytea}")),
            ""
        );
    }
}

/// `pg_statistic` may have samples of `pg_authid`.
fn relations_that_match(server: &Server, pattern: &str) -> String {
    server.sql(&format!(
        "SELECT oid::regclass FROM pg_class WHERE CASE WHEN relkind = 'r' AND relname NOT IN ('pg_authid', 'pg_statistic')
         THEN query_to_xml(format('SELECT 1 FROM %s AS t WHERE t::text ~ %L', oid::regclass, '{pattern}'), false, true, '')::text <> '' END"
    ))
}

fn messages_from_an_ordinary_role_have_no_effect(pair: &Databases) {
    // What the copied messages tell of is undone before they are emitted again.
    pair.primary
        .script("GRANT SELECT ON items TO guest; REFRESH MATERIALIZED VIEW listed WITH NO DATA");
    pair.a.wait();
    let copied = pair.primary.sql(include_str!("copied_messages.sql"));
    assert_ne!(copied, "");
    pair.primary
        .script("REVOKE SELECT ON items FROM guest; REFRESH MATERIALIZED VIEW listed");
    pair.a.wait();

    let invented = "SELECT pg_logical_emit_message(is_transactional, 'twinlog', content)
        FROM unnest('{t,f}'::bool[]) AS is_transactional,
            unnest(ARRAY['schema', 'members', 'wait', '', format('refresh %s f', 'listed'::regclass::oid)]) AS content";
    pair.assert_carried_by_journal(|| {
        pair.primary.sql_as("guest", invented);
        pair.primary
            .script(&format!("SET SESSION AUTHORIZATION guest; {copied}"));
    });
    assert_eq!(pair.same_answer("SELECT count(*) FROM listed"), "2");
}

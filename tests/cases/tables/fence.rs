//! A database's owner works on the primary as without twinlog, and clients can tell the backup by its fence.

use rig::on_each_version;
use rig::postgres::{Databases, Server};
use rig::process::Outcome;
use rig::versions::Version;

use super::ITEMS;

on_each_version!(the_owner_can_dump_either_node_and_write_to_the_primary_alone);

fn the_owner_can_dump_either_node_and_write_to_the_primary_alone(version: Version) {
    let schema = format!(
        "CREATE ROLE app LOGIN PASSWORD 'secret'; ALTER DATABASE shop OWNER TO app;
         CREATE ROLE eager LOGIN PASSWORD 'secret'; ALTER ROLE eager SET default_transaction_read_only = off;
         CREATE ROLE local LOGIN PASSWORD 'secret'; ALTER ROLE local IN DATABASE shop SET default_transaction_read_only = off;
         CREATE ROLE reporter LOGIN PASSWORD 'secret'; ALTER ROLE reporter IN DATABASE shop SET default_transaction_read_only = on;
         SET ROLE app; {ITEMS}; INSERT INTO items VALUES (1, 'one');
         CREATE SEQUENCE tickets; CREATE MATERIALIZED VIEW listed AS TABLE items"
    );
    let mut pair = Databases::running_on(version, "", &schema);
    for _ in 0..2 {
        the_owners_dump_restores_to_a_plain_database(&pair.primary, &pair.primary);
        the_owners_dump_restores_to_a_plain_database(&pair.backup, &pair.primary);
        clients_that_want_to_write_pick_the_primary(&pair);
        no_way_to_write_is_open(&pair.backup);
        pair.assert_equal();
        pair.switch_over();
        assert_eq!(
            pair.primary
                .sql_as("reporter", "SHOW transaction_read_only"),
            "on"
        );
    }
    a_database_that_its_user_made_read_only_stays_so(&mut pair);
}

fn the_owners_dump_restores_to_a_plain_database(source: &Server, target: &Server) {
    let text = Outcome::of(&mut source.program_as("app", "pg_dump"))
        .exits(0)
        .stdout;
    let is_foreign = |line: &&str| line.contains("twinlog") && !line.contains("PUBLICATION");
    assert_eq!(text.lines().find(is_foreign), None);

    let archive = source.home.join("shop.dump");
    Outcome::of(
        source
            .program_as("app", "pg_dump")
            .args(["-Fc", "-f"])
            .arg(&archive),
    )
    .exits(0);
    target.admin("CREATE DATABASE restored OWNER app");
    let mut restore = target.program_as("app", "pg_restore");
    Outcome::of(restore.args(["--no-owner", "-drestored"]).arg(&archive)).exits(0);

    let work =
        "SET SESSION AUTHORIZATION app; INSERT INTO items VALUES (2); UPDATE items SET note = '';
        CREATE TABLE more (); SELECT count(*) FROM items";
    assert_eq!(target.sql_in("restored", work), "2");
    let code = "SELECT evtname FROM pg_event_trigger UNION SELECT tgname FROM pg_trigger
        UNION SELECT nspname FROM pg_namespace WHERE nspname LIKE 'twinlog%'";
    assert_eq!(target.sql_in("restored", code), "");
    target.admin("DROP DATABASE restored WITH (FORCE)");
}

fn clients_that_want_to_write_pick_the_primary(pair: &Databases) {
    let both = format!(
        "host=127.0.0.1,127.0.0.1 port={},{} target_session_attrs=read-write",
        pair.backup.port, pair.primary.port
    );
    for role in ["app", "eager", "local"] {
        let mut psql = pair.backup.program_as(role, "psql");
        let chosen = Outcome::of(psql.args(["-XAt", "-c", "SHOW port", &both]))
            .exits(0)
            .stdout;
        assert_eq!(chosen.trim_end(), pair.primary.port.to_string(), "{role}");
    }
}

fn no_way_to_write_is_open(backup: &Server) {
    let statements = [
        "INSERT INTO items VALUES (2)",
        "TRUNCATE items",
        "CREATE TABLE more ()",
        "REFRESH MATERIALIZED VIEW listed WITH NO DATA",
    ];
    let calls = [
        "SELECT nextval('tickets')",
        "SELECT setval('tickets', 50)",
        "SELECT lo_from_bytea(0, 'x')",
        "ALTER DATABASE shop RESET default_transaction_read_only",
    ];
    for write in statements.iter().chain(&calls) {
        assert_eq!(backup.try_sql_as("app", write).code, Some(1), "{write}");
    }
    // Any session may override the default, as some drivers do unasked.
    for write in statements {
        backup
            .try_sql_as("app", &format!("BEGIN READ WRITE; {write}; COMMIT"))
            .exits(1)
            .says("read-only");
    }
}

fn a_database_that_its_user_made_read_only_stays_so(pair: &mut Databases) {
    pair.primary
        .admin("ALTER DATABASE shop SET default_transaction_read_only = on");
    pair.switch_over();
    assert_eq!(
        pair.primary.sql_as("app", "SHOW transaction_read_only"),
        "on"
    );
    pair.primary.sql_as(
        "app",
        "BEGIN READ WRITE; INSERT INTO items VALUES (2); COMMIT",
    );

    pair.primary
        .admin("ALTER DATABASE shop RESET default_transaction_read_only");
    pair.assert_equal();
    clients_that_want_to_write_pick_the_primary(pair);
}

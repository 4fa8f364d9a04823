//! What else a server holds is left to work as before, and what twinlog cannot carry is named.

use rig::postgres::{Databases, Server};
use rig::process::sh;
use rig::versions::Version;
use rig::{on_each_version, until, until_true};

use super::ITEMS;

on_each_version!(
    what_cannot_be_carried_is_unprotected_until_that_ends,
    prepared_transactions_other_slots_and_pg_cron_are_named,
);

fn what_cannot_be_carried_is_unprotected_until_that_ends(version: Version) {
    let schema = format!(
        "CREATE ROLE app LOGIN PASSWORD 'secret'; GRANT CREATE ON SCHEMA public TO app;
         SET ROLE app; {ITEMS}; INSERT INTO items VALUES (1)"
    );
    let mut pair = Databases::running_on(version, "", &schema);
    the_owner_can_make_a_table_unlogged_and_logged_again(&pair, 10);
    an_enabled_subscription_is_unprotected(&pair);
    a_tablespace_is_unprotected_until_the_backup_has_it(&pair);
    pair.switch_over();
    the_owner_can_make_a_table_unlogged_and_logged_again(&pair, 20);
}

#[track_caller]
fn until_unprotected(pair: &Databases, saying: &str) {
    pair.a.until_problem("unprotected", saying);
    assert_eq!(pair.a.status()["switch_ready"], false);
}

#[track_caller]
fn until_ready_and_equal(pair: &Databases) {
    until_true("the pair is ready to switch", || {
        pair.a.status()["switch_ready"] == true
    });
    pair.assert_equal();
}

fn the_owner_can_make_a_table_unlogged_and_logged_again(pair: &Databases, id: u32) {
    pair.primary.sql_as("app", "ALTER TABLE items SET UNLOGGED");
    pair.primary.sql_as(
        "app",
        &format!("INSERT INTO items VALUES ({id}); UPDATE items SET note = 'unlogged {id}'"),
    );
    until_unprotected(pair, "table:public.items");
    pair.a.until_state("table:public.items", "unprotected");

    pair.primary.sql_as("app", "ALTER TABLE items SET LOGGED");
    until_ready_and_equal(pair);
    pair.assert_carried_by_journal(|| {
        pair.primary
            .sql_as("app", &format!("INSERT INTO items VALUES ({id} + 1)"));
    });
}

fn an_enabled_subscription_is_unprotected(pair: &Databases) {
    // Its publisher is another database of the same server, and has no such slot.
    pair.primary.script(&format!(
        "CREATE SUBSCRIPTION incoming CONNECTION 'host={} port={} dbname=postgres' PUBLICATION news WITH (connect = false);
         ALTER SUBSCRIPTION incoming ENABLE",
        pair.primary.home.display(),
        pair.primary.port
    ));
    until_unprotected(pair, "incoming");
    pair.primary.script(
        "ALTER SUBSCRIPTION incoming DISABLE; ALTER SUBSCRIPTION incoming SET (slot_name = NONE); DROP SUBSCRIPTION incoming",
    );
    until_ready_and_equal(pair);
}

fn create_tablespace(server: &Server) {
    sh(&server.home, "install -d -o postgres fast");
    server.admin(&format!(
        "CREATE TABLESPACE fast LOCATION '{}/fast'",
        server.home.display()
    ));
}

fn a_tablespace_is_unprotected_until_the_backup_has_it(pair: &Databases) {
    let placed =
        "SELECT relname FROM pg_class JOIN pg_tablespace ON pg_tablespace.oid = reltablespace
        WHERE spcname = 'fast' ORDER BY 1";
    create_tablespace(&pair.primary);
    pair.primary
        .sql("CREATE TABLE hot (id int) TABLESPACE fast; INSERT INTO hot VALUES (1)");
    until_unprotected(pair, "CREATE TABLESPACE");

    create_tablespace(&pair.backup);
    pair.until_same_answer(placed);
    pair.primary
        .sql("ALTER INDEX items_pkey SET TABLESPACE fast");
    until_ready_and_equal(pair);
    assert_eq!(pair.same_answer(placed), "hot\nitems_pkey");
}

const WAL_LIMIT: &str = "SHOW max_slot_wal_keep_size";

fn prepared_transactions_other_slots_and_pg_cron_are_named(version: Version) {
    let mut pair = Databases::configured_on(version, "", ITEMS);
    pair.primary.restart_with("max_prepared_transactions = 2");
    pair.start();
    an_old_prepared_transaction_shows_in_the_status(&pair);
    a_users_slot_is_named_and_never_limited(&mut pair);
    check_gives_the_fix_for_pg_cron_on_a_backup(&mut pair);
}

fn an_old_prepared_transaction_shows_in_the_status(pair: &Databases) {
    let is_shown = || pair.a.run("status").stdout.contains("prepared-transaction");
    pair.primary
        .script("BEGIN; INSERT INTO items VALUES (1); PREPARE TRANSACTION 'order-4711'");
    until_true("the prepared transaction is shown", is_shown);
    pair.a.run("status").exits(0).says("order-4711");

    pair.primary.sql("COMMIT PREPARED 'order-4711'");
    until_true("the notice is gone", || !is_shown());
    pair.assert_equal_by_journal();
}

fn a_users_slot_is_named_and_never_limited(pair: &mut Databases) {
    pair.primary.until_sql(WAL_LIMIT, "10GB");
    pair.primary
        .sql("SELECT pg_create_logical_replication_slot('warehouse_feed', 'test_decoding')");
    pair.primary.until_sql(WAL_LIMIT, "-1");
    pair.restart();
    assert_eq!(pair.primary.sql(WAL_LIMIT), "-1");
    pair.a.run("check").exits(0).says("warehouse_feed");

    pair.backup
        .admin("SELECT pg_create_physical_replication_slot('standby_feed', true)");
    pair.switch_over().says("warehouse_feed");
    pair.a.wait();
    assert_eq!(pair.same_answer(WAL_LIMIT), "-1");
    pair.a.run("check").exits(0).says("standby_feed");
}

/// Where pg_cron is not installed, a library that does nothing is loaded under its name.
fn load_pg_cron(server: &mut Server) {
    if !server.offers_extension("pg_cron") {
        let libraries = server.admin("SELECT setting FROM pg_config WHERE name = 'PKGLIBDIR'");
        sh(
            &server.home,
            &format!("ln -s {libraries}/auto_explain.so pg_cron.so"),
        );
        server.configure(&format!(
            "dynamic_library_path = '$libdir:{}'",
            server.home.display()
        ));
    }
    server.restart_with("shared_preload_libraries = 'pg_cron'\ncron.database_name = 'shop'");
}

fn check_gives_the_fix_for_pg_cron_on_a_backup(pair: &mut Databases) {
    const FIX: &str = "cron.database_name";
    load_pg_cron(&mut pair.primary);
    load_pg_cron(&mut pair.backup);
    if pair.primary.offers_extension("pg_cron") {
        pair.primary.sql("CREATE EXTENSION pg_cron");
    }
    pair.a.wait();
    pair.b.run("check").says(FIX);

    pair.backup.restart_with("cron.database_name = 'postgres'");
    let report = until("the backup passes its check", || {
        let outcome = pair.b.run("check");
        (outcome.code == Some(0)).then_some(outcome.stdout)
    });
    assert!(!report.contains(FIX), "{report}");
}

//! Which tables are replicated, and by which group.

use rig::postgres::{Databases, Server};
use rig::until_true;

const TWO_TABLES: &str =
    "CREATE TABLE one (id int PRIMARY KEY); CREATE TABLE two AS SELECT 0 AS id WHERE false";

fn with_second_group(settings: &str) -> Databases {
    let mut pair = Databases::configured("", TWO_TABLES);
    pair.add_to_config(&format!("[groups.second]\nSTORES\n{settings}"));
    pair.start();
    pair
}

/// Adds a row to each table, and returns how many the backup then has in them.
fn after_inserting(pair: &Databases) -> String {
    pair.primary
        .sql("INSERT INTO one SELECT count(*) FROM one; INSERT INTO two VALUES (1)");
    pair.a.wait();
    pair.backup
        .sql("SELECT (SELECT count(*) FROM one), (SELECT count(*) FROM two)")
}

#[test]
fn an_ended_table_stays_on_the_backup_and_is_copied_when_it_is_started_again() {
    let mut pair = Databases::running("", TWO_TABLES);
    assert_eq!(pair.b.standing("table:public.one"), "shop active");
    assert_eq!(after_inserting(&pair), "1|1");
    pair.b.run("journal end table:public.one").exits(0);
    assert_eq!(after_inserting(&pair), "1|2");
    pair.a.kill();
    pair.b.kill();
    pair.start();
    assert_eq!(after_inserting(&pair), "1|3");
    assert_eq!(pair.a.standing("table:public.one"), "shop not-journaled");
    assert_eq!(pair.a.audit("--all --repair", 0), [""; 0]);
    pair.a.run("status").exits(0);
    pair.a.run("journal start table:public.one").exits(0);
    assert_eq!(after_inserting(&pair), "4|4");
    pair.assert_equal_by_journal();
}

#[test]
fn a_plain_alter_publication_is_a_start_or_an_end_also_while_the_daemon_is_down() {
    let mut pair = Databases::running("", TWO_TABLES);
    let alter = |pair: &Databases, how: &str| {
        pair.primary
            .sql(&format!("ALTER PUBLICATION twinlog_shop {how} TABLE one"))
    };
    alter(&pair, "DROP");
    assert_eq!(after_inserting(&pair), "0|1");
    assert_eq!(pair.a.standing("table:public.one"), "shop not-journaled");
    alter(&pair, "ADD");
    assert_eq!(after_inserting(&pair), "2|2");
    pair.a.stop();
    alter(&pair, "DROP");
    pair.primary
        .sql("DELETE FROM one WHERE id = 0; UPDATE one SET id = 0");
    alter(&pair, "ADD");
    pair.a.start();
    assert_eq!(after_inserting(&pair), "2|3");
    pair.assert_equal();
}

#[test]
fn a_table_that_moves_to_a_journal_with_no_backup_is_no_longer_replicated() {
    let pair = with_second_group("nodes = ['alpha']");
    assert_eq!(after_inserting(&pair), "1|1");
    pair.a
        .run("journal move table:public.one --group second")
        .exits(0);
    assert_eq!(after_inserting(&pair), "1|2");
    assert_eq!(pair.b.standing("table:public.one"), "second not-journaled");
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    pair.a.run("status").exits(0);
}

#[test]
fn a_table_that_moves_to_an_entry_group_is_replicated_only_if_an_entry_matches() {
    let pair = with_second_group("select = 'entries'\nentries = ['table:public.o*']");
    pair.a.run("journal move table:* --group second").exits(0);
    assert_eq!(after_inserting(&pair), "1|0");
    assert_eq!(pair.a.standing("table:public.one"), "second active");
    assert_eq!(pair.a.standing("table:public.two"), "second not-journaled");

    pair.primary
        .sql("ALTER PUBLICATION twinlog_second DROP TABLE one");
    pair.a.until_problem("journaling-error", "table:public.one");
    assert_eq!(
        pair.a.standing("table:public.one"),
        "second journaling-error"
    );
    assert_eq!(after_inserting(&pair), "1|0");
    assert_eq!(pair.a.audit("--all", 3), ["table:public.one journaling"]);
    assert_eq!(pair.a.audit("--repair", 0), ["table:public.one journaling"]);
    assert_eq!(pair.backup.sql("SELECT count(*) FROM one"), "2");
    pair.a.run("status").exits(0);
}

#[test]
fn a_moved_table_is_held_until_its_old_group_has_applied_the_end() {
    let mut pair = with_second_group("commit_mode = 'delayed'");
    pair.b.run("pause --group shop").exits(0);
    pair.primary.sql("INSERT INTO one VALUES (-1)");
    pair.a
        .run("journal move table:public.one --group second")
        .exits(0);
    pair.primary.sql("UPDATE one SET id = 0");
    pair.a.until_state("table:public.one", "held-retry");
    pair.b.kill();
    pair.b.start();
    pair.a.until_problem("held-retry", "group shop");
    pair.a.run("wait --group second --timeout 0.5").exits(3);
    assert_eq!(pair.backup.sql("TABLE one"), "");
    pair.b.run("resume").exits(0);
    assert_eq!(after_inserting(&pair), "2|1");
    assert_eq!(pair.a.standing("table:public.one"), "second active");
    pair.assert_equal();
    assert!(!pair.b.log().contains("object-held"));
}

#[test]
fn a_table_that_is_held_after_a_move_or_spilled_stays_so_across_a_switchover() {
    let mut pair = Databases::configured("", TWO_TABLES);
    let server = Server::create(&pair.sandbox, 5434, "wal_level = logical");
    let mut gamma = pair.add_third("");
    let gammas = format!("postgres = {{ gamma = '{}', ", server.url());
    pair.edit_config("postgres = { ", &gammas);
    pair.add_to_config("[groups.second]\nSTORES\n[groups.third]\nSTORES");
    gamma.start();
    pair.start();
    let move_to = |table: &str, group: &str| {
        let command = format!("journal move table:public.{table} --group {group}");
        pair.a.run(&command).exits(0);
    };
    let on_gamma =
        |table: &str| pair.b.object(&format!("table:public.{table}"))["backups"][1].take();
    move_to("two", "second");
    pair.a.wait();
    pair.a.run("spill table:public.two --backup gamma").exits(0);
    gamma.run("pause --group shop").exits(0);
    pair.primary
        .sql("INSERT INTO one VALUES (-1); INSERT INTO two VALUES (1)");
    move_to("one", "second");
    pair.primary.sql("UPDATE one SET id = 0");
    until_true("beta has its copy, and gamma waits", || {
        let backups = pair.a.object("table:public.one")["backups"].take();
        pair.backup.sql("TABLE one") == "0"
            && [&backups[0]["state"], &backups[1]["state"]] == ["active", "held-retry"]
    });
    pair.a.run("switchover --to beta --yes").exits(0);

    until_true("gamma knows the tables by their new ids", || {
        on_gamma("one")["state"] == "held-retry" && on_gamma("two")["state"] == "spilling"
    });
    // The new primary does not know that the first group ever had it.
    move_to("one", "third");
    until_true("gamma says what the table waits for", || {
        let reason = pair.b.object("table:public.one")["reason"].to_string();
        on_gamma("one")["state"] == "held" && reason.contains("group shop")
    });
    assert_eq!(server.sql("TABLE one UNION ALL TABLE two"), "");

    gamma.run("resume").exits(0);
    pair.b.run("activate table:public.two").exits(0);
    until_true("the table is copied", || {
        on_gamma("one")["state"] == "active"
    });
    pair.b.wait();
    assert_eq!(server.sql("TABLE one"), "0");
    assert_eq!(server.dump(), pair.backup.dump());
}

#[test]
fn tables_may_move_between_groups_under_pgbench() {
    let mut pair = Databases::configured("", "");
    pair.primary.fill_small_pgbench();
    pair.add_to_config("[groups.second]\nSTORES\nstart_journaling = ['table:*history']");
    pair.start();
    assert_eq!(
        pair.a.standing("table:public.pgbench_history"),
        "second active"
    );
    let load = pair.primary.pgbench();
    for (table, group) in [
        ("tellers", "second"),
        ("history", "shop"),
        ("tellers", "shop"),
        ("branches", "second"),
        ("history", "second"),
    ] {
        pair.a
            .run(&format!(
                "journal move table:public.pgbench_{table} --group {group}"
            ))
            .exits(0);
    }
    pair.a.wait();
    drop(load);
    pair.until_quiet();
    pair.assert_equal();
    assert!(!pair.b.log().contains("object-held"));
}

#[test]
fn start_journaling_exclude_and_types_choose_tables() {
    let schema = format!("{TWO_TABLES}; CREATE UNLOGGED TABLE scratch (id int)");
    let mut pair = Databases::running(
        "start_journaling = ['table:public.one', 'table:public.s*']\nexclude = ['table:*.scratch']",
        &schema,
    );
    assert_eq!(after_inserting(&pair), "1|0");
    pair.a.run("status").exits(0);
    pair.edit_config("public.one", "public.*");
    pair.restart();
    assert_eq!(pair.a.standing("table:public.two"), "shop not-journaled");
    pair.a.run("deploy").exits(0).says("table:public.two");
    assert_eq!(after_inserting(&pair), "2|2");

    pair.edit_config("exclude =", "types = ['file']\nexclude =");
    pair.restart();
    assert_eq!(after_inserting(&pair), "2|2");
    assert!(
        pair.a.object("table:public.one")["reason"]
            .as_str()
            .unwrap()
            .contains("`types`")
    );
    pair.edit_config("types = ['file']\nexclude =", "#");
    pair.restart();
    assert_eq!(after_inserting(&pair), "4|4");
    assert_eq!(pair.a.standing("table:public.scratch"), "shop unprotected");
}

#[test]
fn the_tables_of_a_removed_group_count_as_new_and_its_slot_is_dropped() {
    let mut pair = with_second_group("start_journaling = ['table:public.two']");
    assert_eq!(after_inserting(&pair), "1|1");
    pair.configure("");
    pair.restart();
    assert_eq!(after_inserting(&pair), "2|2");
    assert_eq!(pair.primary.sql("SELECT count(*) FROM pg_replication_slots UNION ALL SELECT count(*) FROM pg_publication"), "1\n1");
    pair.a.run("status").exits(0);

    pair.a.stop();
    let alias = pair.primary.url().replace("&port", "/.&port");
    pair.add_to_config(&format!(
        "[groups.alias]\nnodes = ['alpha']\npostgres = '{}'",
        alias.replace("host=/", "host=/tmp/../")
    ));
    pair.a.failed_start().exits(2).says("by another name");
}

//! One table is spilled, resynced, held and activated while the others go on.

use std::process::Stdio;

use rig::postgres::{Databases, MODES, some_modes};
use rig::process::Running;
use rig::{until, until_true};

use super::{ITEMS, insert};
use crate::spill::{activate_and_watch_segments, until_segments};

const ACCOUNTS: &str = "table:public.pgbench_accounts";

fn with_pgbench_tables(settings: &str) -> Databases {
    let mut pair = Databases::configured(settings, "");
    pair.primary.fill_small_pgbench();
    pair.start();
    pair
}

#[track_caller]
fn assert_others_arrive(pair: &Databases) {
    let rows = pair.primary.sql("SELECT count(*) FROM pgbench_history");
    pair.backup.until_sql(
        &format!("SELECT count(*) > {rows} FROM pgbench_history"),
        "t",
    );
}

#[test]
fn under_pgbench_a_table_is_spilled_activated_and_resynced_while_the_others_arrive() {
    for mode in some_modes() {
        let pair = with_pgbench_tables(&format!("{mode}\nspill_segment_size = '1KiB'"));
        let load = pair.primary.pgbench();
        pair.a.run(&format!("spill {ACCOUNTS}")).exits(0);
        let frozen = pair.backup.digest("pgbench_accounts");
        until_segments(&pair.b, 60);
        assert_others_arrive(&pair);
        assert_eq!(pair.backup.digest("pgbench_accounts"), frozen);
        activate_and_watch_segments(&pair.b, ACCOUNTS);

        pair.a.run(&format!("spill {ACCOUNTS}")).exits(0);
        pair.backup
            .tamper("DELETE FROM pgbench_accounts WHERE aid % 100 = 0");
        pair.a.run(&format!("resync {ACCOUNTS}")).exits(0);
        pair.a.run(&format!("activate {ACCOUNTS}")).exits(0);
        pair.a.run("resync table:*").exits(0);
        assert_others_arrive(&pair);
        drop(load);
        pair.until_quiet();
        pair.assert_equal_by_journal();
    }
}

#[test]
fn a_segment_ends_only_at_a_commit() {
    let pair = Databases::running("spill_segment_size = '1KiB'", ITEMS);
    pair.a.run("spill table:public.items").exits(0);
    for first in [1, 101, 201] {
        pair.primary.sql(&insert(first, first + 99));
    }
    pair.a.run("refresh").exits(0);
    let sizes = Vec::from_iter(
        pair.b
            .spill_segments()
            .iter()
            .map(|file| file.metadata().unwrap().len()),
    );
    assert!(
        sizes.len() == 3 && sizes.iter().all(|&size| size > 10_000),
        "{sizes:?}"
    );
    pair.a.run("activate table:public.items").exits(0);
    pair.assert_equal_by_journal();
}

fn kill_in_each_state(mode: &str) {
    let mut pair = with_pgbench_tables(&format!("{mode}\nspill_segment_size = '2KiB'"));
    let load = pair.primary.pgbench();
    // A change that lands twice or never shows in the keyless table.
    let both = "table:public.pgbench_[ah]*";
    let history = "table:public.pgbench_history";
    for kills_primary in [false, true] {
        for (command, state) in [
            ("spill", "spilling"),
            ("activate", "catching-up"),
            ("resync", "syncing"),
        ] {
            pair.b.run(&format!("spill {both}")).exits(0);
            until_segments(&pair.b, 10);
            let mut running = Running::start(
                pair.b
                    .command(&format!("{command} {both}"))
                    .stdout(Stdio::null())
                    .stderr(Stdio::null()),
            );
            until_true("it is in that state, or past it", || {
                pair.b.object(history)["state"] == state || running.exited().is_some()
            });
            let node = if kills_primary {
                &mut pair.a
            } else {
                &mut pair.b
            };
            node.kill();
            node.start();
            running.finish();
            if command == "spill" {
                assert_eq!(pair.a.standing(history), "shop spilling");
                pair.a.run(&format!("activate {both}")).exits(0);
            }
            pair.a.wait();
            assert_eq!(pair.a.audit(history, 0), [""; 0]);
        }
    }
    drop(load);
    pair.until_quiet();
    pair.assert_equal_by_journal();
}

#[test]
fn in_immediate_mode_either_daemon_may_be_killed_in_each_state_of_a_table() {
    kill_in_each_state(MODES[0]);
}

#[test]
fn in_delayed_mode_either_daemon_may_be_killed_in_each_state_of_a_table() {
    kill_in_each_state(MODES[1]);
}

#[test]
fn a_transaction_that_is_open_across_a_spill_or_a_resync_lands_once_or_not_at_all() {
    for mode in some_modes() {
        let pair = Databases::running(
            mode,
            "CREATE TABLE items (id int, note text); CREATE TABLE others (id int)",
        );
        let mut session = pair.primary.session();
        for (before, after, ending) in [
            ("spill", "activate", "COMMIT"),
            ("resync", "activate", "COMMIT"),
            ("spill", "resync", "ROLLBACK"),
        ] {
            session.run(&format!(
                "BEGIN; INSERT INTO others VALUES (1); {}",
                insert(1, 3000)
            ));
            pair.until_cycle(|_| true);
            pair.a.run(&format!("{before} table:public.items")).exits(0);
            session.run(&format!(
                "SAVEPOINT s; {0}; ROLLBACK TO s; {0}",
                insert(1, 3000)
            ));
            pair.until_shipped();
            pair.a.run(&format!("{after} table:public.items")).exits(0);
            session.run(ending);
            pair.assert_equal_by_journal();
        }
    }
}

#[test]
fn a_missing_row_holds_its_table_alone_which_heals_unasked() {
    for mode in MODES {
        let schema = format!("{ITEMS}; {}; CREATE TABLE others (id int)", insert(1, 1000));
        let mut pair = Databases::running(&format!("{mode}\nauto_repair = false"), &schema);
        let break_row = |pair: &Databases, id| {
            pair.backup
                .tamper(&format!("DELETE FROM items WHERE id = {id}"));
            pair.primary.sql(&format!("INSERT INTO others VALUES (1); UPDATE items SET note = 'new' WHERE id IN ({id}, 900)"));
        };
        break_row(&pair, 7);
        pair.a.until_problem("object-held", "table:public.items");
        pair.primary.sql("INSERT INTO others VALUES (2)");
        pair.backup.until_sql("SELECT count(*) FROM others", "2");
        pair.b.kill();
        pair.b.start();
        assert_eq!(pair.a.standing("table:public.items"), "shop held");
        assert_eq!(pair.a.audit("--repair", 0), ["table:public.items rows"]);
        pair.assert_equal();

        pair.edit_config("auto_repair = false", "");
        pair.restart();
        break_row(&pair, 8);
        pair.backup
            .until_sql("SELECT note FROM items WHERE id = 8", "new");
        pair.assert_equal();
        pair.a.run("status").exits(0);
        assert_eq!(pair.b.log().matches("needs a copy of tables").count(), 1);
    }
}

#[test]
fn a_repair_that_keeps_failing_backs_off_and_goes_through_once_it_can() {
    let pair = Databases::running("", ITEMS);
    pair.backup
        .tamper("ALTER TABLE items ADD CONSTRAINT small CHECK (id < 5)");
    pair.primary.sql(&insert(1, 9));
    pair.a.until_problem("object-held", "small");
    let attempts = || {
        let log = pair.backup.log();
        let times = log
            .lines()
            .filter(|line| line.contains("ERROR") && line.contains("small"));
        Vec::from_iter(times.map(|line| {
            line[11..23]
                .split(':')
                .fold(0.0, |sum, part| sum * 60.0 + part.parse::<f64>().unwrap())
        }))
    };
    until_true("two attempts are a second apart", || {
        attempts().windows(2).any(|two| two[1] - two[0] > 1.0)
    });
    assert!(attempts().len() < 20);
    pair.backup
        .tamper("ALTER TABLE items DROP CONSTRAINT small");
    pair.assert_equal();
}

#[test]
fn a_table_that_was_restored_by_hand_goes_on_from_a_position_and_is_audited() {
    let pair = Databases::running("", "CREATE TABLE items (id int, note text)");
    pair.a.run("spill table:public.items").exits(0);
    // What is skipped has not even reached the queue.
    pair.b.run("pause").exits(0);
    for id in 1..=6 {
        pair.primary.sql(&insert(id, id));
        pair.until_shipped();
    }
    let entries = pair
        .b
        .run("journal show table:public.items --json")
        .exits(0)
        .stdout;
    let last: serde_json::Value = serde_json::from_str(entries.lines().last().unwrap()).unwrap();
    pair.backup.tamper(&insert(1, 5));
    pair.a
        .run("activate table:public.items --from 1:99999")
        .exits(5)
        .says("past the journal's end");
    pair.a
        .run("activate table:public.items --from 2999-01-01")
        .exits(2)
        .says("future");
    pair.a
        .run(&format!(
            "activate table:public.items --from {}",
            last["position"].as_str().unwrap()
        ))
        .exits(0);
    pair.b.run("resume").exits(0);
    until_true("it is audited", || {
        pair.a.run("history").stdout.contains("activate --from")
    });
    pair.assert_equal_by_journal();
}

#[test]
fn a_queue_that_lacks_a_segment_or_is_damaged_gives_way_to_a_resync() {
    let mut pair = Databases::running(
        "spill_segment_size = '1KiB'",
        "CREATE TABLE items (id int, note text)",
    );
    for damage in [
        "rm *1.spill",
        "rm *3.spill",
        "rm -r $PWD",
        "echo x 1<>$(ls *2.spill)",
        "truncate -s -9 *3.spill",
    ] {
        pair.a.run("spill table:public.items").exits(0);
        pair.primary.script(&(insert(1, 20) + ";").repeat(3));
        pair.a.run("refresh").exits(0);
        pair.b.stop();
        rig::process::sh(pair.b.spill_segments()[0].parent().unwrap(), damage);
        pair.b.start();
        pair.a.run("activate table:public.items").exits(0);
        assert_eq!(
            pair.backup.digest("items"),
            pair.primary.digest("items"),
            "{damage}"
        );
    }
}

#[test]
fn a_copy_that_is_overtaken_never_keeps_apply_waiting() {
    let mut pair = Databases::running("", &format!("{ITEMS}; {}", insert(1, 30_000)));
    pair.add_to_config("copy_rate = '16KiB'");
    pair.restart();
    pair.backup.tamper("UPDATE items SET note = ''");
    let _resync = Running::start(
        pair.b
            .command("resync table:public.items")
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    );
    pair.backup.until_sql(
        "SELECT count(*) > 0 FROM pg_locks WHERE relation = 'items'::regclass",
        "t",
    );
    pair.b.run("spill table:public.items").exits(0);
    pair.b.run("activate table:public.items").exits(0);
    pair.primary.sql("TRUNCATE items");
    pair.assert_equal();
}

#[test]
fn a_commit_that_is_journaled_and_not_yet_visible_is_not_lost_to_a_resync() {
    let pair = Databases::running("", "CREATE TABLE items (id int, note text)");
    let standby = |name: &str| {
        pair.primary.script(&format!(
            "ALTER SYSTEM SET synchronous_standby_names = '{name}'; SELECT pg_reload_conf()"
        ))
    };
    pair.primary
        .sql("ALTER DATABASE shop SET synchronous_commit = local");
    standby("absent");
    let waiting = format!("SET synchronous_commit = on; {}", insert(1, 1));
    let _client = until("a commit waits for the standby", || {
        let client = Running::start(
            pair.primary
                .program("psql")
                .args(["-qc", &waiting])
                .stderr(Stdio::null()),
        );
        pair.backup.until_sql("SELECT count(*) > 0 FROM items", "t");
        (pair
            .primary
            .sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
            != "0")
            .then_some(client)
    });
    pair.primary.sql(&insert(2, 2));
    let mut resync = Running::start(
        pair.b
            .command("resync table:public.items")
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    );
    pair.primary.until_sql("SELECT count(*) > 0 FROM pg_stat_activity WHERE query LIKE '%LOCK ONLY public.items%' AND pid <> pg_backend_pid()", "t");
    assert_eq!(resync.exited(), None);
    standby("");
    pair.assert_equal_by_journal();
}

#[test]
fn a_queue_ends_though_its_table_changes_faster_than_it_can_be_applied() {
    let schema = format!(
        "{ITEMS}; CREATE TABLE pace (id int PRIMARY KEY, seconds real); INSERT INTO pace VALUES (1, 0.006);
         CREATE FUNCTION slowly(new items) RETURNS void LANGUAGE sql AS
           'SELECT pg_sleep(seconds) FROM public.pace; INSERT INTO public.items VALUES (new.*)'"
    );
    let settings = "spill_segment_size = '1KiB'\nprocedures.'public.items' = { insert = 'slowly' }";
    let pair = Databases::running(settings, &schema);
    pair.a.run("spill table:public.items").exits(0);
    let writes = "DO $$ DECLARE n int = 0; BEGIN WHILE (SELECT seconds FROM pace) > 0 LOOP
        n = n + 1; INSERT INTO items VALUES (n); COMMIT; PERFORM pg_sleep(0.002); END LOOP; END $$";
    let writer = Running::start(pair.primary.program("psql").args(["-qc", writes]));
    until_segments(&pair.b, 4);
    let mut activate = pair.b.command("activate table:public.items");
    let mut activate = Running::start(activate.stdout(Stdio::null()));
    until_true("the table is active", || activate.exited().is_some());
    assert_eq!(activate.finish(), Some(0));

    pair.backup.tamper("UPDATE pace SET seconds = 0");
    pair.primary.sql("UPDATE pace SET seconds = 0");
    assert_eq!(writer.finish(), Some(0));
    pair.assert_equal_by_journal();
}

//! Kills, stops and lost slots. Each committed change lands exactly once.

use nix::sys::signal::Signal;

use super::{ITEMS, insert};
use crate::crashes::{crash_and_restart, let_run};
use rig::postgres::{Databases, MODES, some_modes};
use rig::process::{Running, sh};
use rig::{seeded, until_true};

#[test]
fn pgbench_that_began_before_the_first_copy_arrives() {
    for mode in some_modes() {
        let mut pair = Databases::configured(mode, "");
        pair.primary.fill_pgbench();
        let mut load = pair.primary.pgbench();
        pair.primary
            .until_sql("SELECT count(*) > 0 FROM pgbench_history", "t");
        pair.start();
        let copied: u64 = pair
            .backup
            .sql("SELECT count(*) FROM pgbench_history")
            .parse()
            .unwrap();
        pair.backup.until_sql(
            &format!("SELECT count(*) > {copied} + 3000 FROM pgbench_history"),
            "t",
        );
        assert_eq!(load.exited(), None);
        drop(load);
        pair.until_quiet();
        pair.assert_equal_by_journal();
    }
}

fn crash_anything_under_pgbench(mode: &str) {
    let mut pair = Databases::configured(mode, "");
    let mut rng = seeded();
    pair.primary.fill_pgbench();
    let mut load = pair.primary.pgbench();
    pair.a.start();
    pair.b.start();
    let mut copies = 0;
    for round in 0..rig::sized(20, 28) {
        // The first rounds hit the first copy.
        if round == 8 {
            pair.a.wait();
            copies = pair.b.log().matches("needs a copy").count();
        }
        let_run(&mut rng, 700);
        match (round + rng.usize(..2)) % 4 {
            0 => crash_and_restart(&mut pair.a, &mut rng),
            1 => crash_and_restart(&mut pair.b, &mut rng),
            2 => {
                pair.primary.stop(Signal::SIGQUIT);
                pair.primary.start();
                load = pair.primary.pgbench();
            }
            _ => {
                pair.backup.stop(Signal::SIGQUIT);
                pair.backup.start();
            }
        }
    }
    drop(load);
    pair.until_quiet();
    // Only its next list of running transactions tells of those that a crash has ended.
    pair.primary.sql("CHECKPOINT");
    pair.assert_equal();
    assert_eq!(pair.b.log().matches("needs a copy").count(), copies);
    pair.a.run("status").exits(0);
}

#[test]
fn in_immediate_mode_any_daemon_or_server_may_crash_under_pgbench() {
    crash_anything_under_pgbench(MODES[0]);
}

#[test]
fn in_delayed_mode_any_daemon_or_server_may_crash_under_pgbench() {
    crash_anything_under_pgbench(MODES[1]);
}

/// A lock holds one worker back while the others commit their shares of the batch.
#[test]
fn a_batch_that_only_some_workers_committed_lands_once_whatever_the_settings_become() {
    for after in ["workers = 3", "commit_mode = 'delayed'"] {
        let mut pair = Databases::running(
            "workers = 4",
            &format!("{ITEMS}; INSERT INTO items VALUES (0, '')"),
        );
        let mut holder = pair.backup.session();
        holder.run("BEGIN READ WRITE; SELECT FROM items FOR UPDATE");
        pair.b.run("pause").exits(0);
        pair.primary.sql("UPDATE items SET note = 'held'");
        for first in (1..2000).step_by(200) {
            pair.primary.sql(&insert(first, first + 199));
        }
        pair.until_shipped();
        pair.b.run("resume").exits(0);
        pair.backup.until_sql("SELECT count(*) BETWEEN 2 AND 2000 AND (SELECT count(*) = 3 FROM twinlog.applied WHERE worker > 0) FROM items", "t");
        pair.b.kill();
        drop(holder);
        pair.configure(after);
        pair.a.stop();
        pair.start();
        pair.assert_equal_by_journal();
    }
}

#[test]
fn a_copy_of_300000_rows_lands_once_though_capture_is_killed_inside_it() {
    for mode in some_modes() {
        let mut pair = Databases::running(mode, "CREATE TABLE lines (n int)");
        let mut psql = pair.primary.program("psql");
        psql.args(["-Xqc", "COPY lines FROM PROGRAM 'seq 150000; until [ -e go ]; do sleep 0.05; done; seq 150000'"]);
        let copy = Running::start(&mut psql);
        pair.until_cycle(|cycle| cycle["entries"].as_u64() > Some(50_000));
        pair.a.kill();
        std::fs::write(pair.primary.home.join("data/go"), "").unwrap();
        pair.a.start();
        assert_eq!(copy.finish(), Some(0));
        pair.assert_equal_by_journal();
        assert_eq!(pair.backup.sql("SELECT count(*) FROM lines"), "300000");
    }
}

#[test]
fn transactions_that_are_open_across_restarts_land_once_or_not_at_all() {
    for mode in MODES {
        let mut pair = Databases::running(mode, ITEMS);
        let [mut small, mut large, mut doomed] = [(); 3].map(|()| pair.primary.session());
        small.run("BEGIN; INSERT INTO items VALUES (-1)");
        large.run(&format!("BEGIN; {}", insert(1, 5000)));
        doomed.run(&format!("BEGIN; {}", insert(5001, 10_000)));
        pair.primary.sql("INSERT INTO items VALUES (-2)");
        pair.a.wait();
        pair.b.kill();
        pair.b.start();
        pair.a.kill();
        doomed.run("ROLLBACK");
        pair.a.start();
        pair.a.wait();
        pair.b.stop();
        pair.b.start();
        small.run("COMMIT");
        large.run("COMMIT");
        pair.assert_equal_by_journal();
        assert_eq!(
            pair.a.status()["groups"][0]["open_cycles"],
            serde_json::json!([])
        );
    }
}

#[test]
fn the_slot_advances_while_only_another_database_is_busy() {
    let pair = Databases::running("", ITEMS);
    pair.primary
        .admin("CREATE TABLE busy AS SELECT generate_series(1, 500000)");
    let end = pair.primary.admin("SELECT pg_current_wal_lsn()");
    until_true("the slot lets go of that WAL", || {
        pair.primary.admin("INSERT INTO busy VALUES (1)");
        pair.primary.admin("CHECKPOINT");
        pair.primary.admin(&format!(
            "SELECT restart_lsn >= '{end}' FROM pg_replication_slots"
        )) == "t"
    });
    assert_eq!(pair.primary.sql("SHOW max_slot_wal_keep_size"), "10GB");
}

#[test]
fn postgresql_stops_while_the_backup_is_down_and_capture_resumes_with_no_gap() {
    for mode in MODES {
        let mut pair = Databases::running(mode, ITEMS);
        pair.b.stop();
        pair.primary.sql(&insert(1, 1000));
        let mut open = pair.primary.session();
        open.run(&format!("BEGIN; {}", insert(1001, 5000)));
        pair.primary.stop(Signal::SIGINT);
        assert!(!pair.primary.log().contains("timeout"));
        pair.a
            .until_problem("store-down", "tables are not being captured");
        pair.a.stop();
        pair.a.start();
        pair.primary.start();
        pair.primary.sql(&insert(1001, 2000));
        pair.b.start();
        pair.assert_equal_by_journal();
    }
}

#[test]
fn a_slot_that_cannot_vouch_for_every_commit_is_a_gap_and_is_healed_by_a_copy() {
    let each_slot = |call| format!("SELECT {call} FROM pg_replication_slots");
    let invalidate = "ALTER SYSTEM SET max_slot_wal_keep_size = '1MB'; SELECT pg_reload_conf(); \
                      INSERT INTO items VALUES (-1); SELECT pg_switch_wal(); DELETE FROM items WHERE id = -1; \
                      SELECT pg_switch_wal(); CHECKPOINT; SELECT pg_switch_wal(); CHECKPOINT; \
                      ALTER SYSTEM SET max_slot_wal_keep_size = '1GB'; SELECT pg_reload_conf()";
    let losses = [
        (
            each_slot("pg_drop_replication_slot(slot_name)"),
            "slot was dropped",
        ),
        (
            each_slot("pg_replication_slot_advance(slot_name, pg_current_wal_lsn())"),
            "has moved",
        ),
        (invalidate.to_owned(), "was invalidated"),
        (
            "ALTER EVENT TRIGGER twinlog_ddl DISABLE; ALTER TABLE items ADD more int".to_owned(),
            "event triggers",
        ),
    ];
    for mode in some_modes() {
        let mut pair = Databases::running(mode, ITEMS);
        for (round, (loss, report)) in (0..).zip(&losses) {
            pair.a.stop();
            pair.primary
                .until_sql("SELECT active FROM pg_replication_slots", "f");
            pair.primary.sql(&insert(round, round));
            pair.primary.script(loss);
            pair.a.start();
            pair.assert_equal();
            pair.a.run("status").exits(0).says("gap").says(report);
        }
        pair.primary
            .script("DROP PUBLICATION twinlog_shop; INSERT INTO items VALUES (100)");
        pair.assert_equal();
    }
}

#[test]
fn a_copy_from_another_database_leaves_a_spilled_table_as_it_is() {
    let tables = format!("{ITEMS}; CREATE TABLE others (id int)");
    let rows = |id| format!("INSERT INTO items VALUES ({id}); INSERT INTO others VALUES ({id})");
    let mut pair = Databases::running("", &format!("{tables}; {}", rows(1)));
    pair.a.run("spill table:public.items").exits(0);
    pair.a.stop();
    pair.primary
        .until_sql("SELECT active FROM pg_replication_slots", "f");
    pair.primary.admin("DROP DATABASE shop WITH (FORCE)");
    pair.primary.admin("CREATE DATABASE shop");
    pair.primary.sql(&format!("{tables}; {}", rows(2)));
    pair.a.launch("run --accept-database");
    pair.a.until_up();
    pair.backup.until_sql("TABLE others", "2");
    pair.a.until_state("table:public.others", "active");
    pair.b.kill();
    pair.b.start();
    pair.a.until_state("table:public.items", "spilling");
    assert_eq!(pair.backup.sql("SELECT id FROM items"), "1");
    pair.a.run("activate table:public.items").exits(0);
    pair.assert_equal();
}

#[test]
fn a_database_that_was_made_anew_is_refused_and_the_backup_is_untouched() {
    let mut pair = Databases::running("", &format!("{ITEMS}; INSERT INTO items VALUES (1)"));
    let before = pair.backup.dump();
    pair.a.stop();
    pair.primary
        .until_sql("SELECT active FROM pg_replication_slots", "f");
    pair.primary.admin("DROP DATABASE shop WITH (FORCE)");
    pair.a.failed_start().exits(5).says("is gone");
    pair.primary.admin("CREATE DATABASE shop");
    pair.primary.sql(ITEMS);
    pair.a.failed_start().exits(5).says("--accept-database");

    // The same, if the daemon is already running when it finds out.
    pair.primary.stop(Signal::SIGINT);
    pair.a.start();
    pair.primary.start();
    pair.b.until_problem(
        "capture-failed",
        "is not the one that twinlog last replicated",
    );
    pair.a.run("wait --timeout 0.5").exits(3);
    assert!(pair.backup.dump() == before);

    pair.a.stop();
    pair.a.launch("run --accept-database");
    pair.a.until_up();
    pair.assert_equal();
}

#[test]
fn a_server_that_was_restored_from_earlier_is_refused_however_much_it_has_written_since() {
    let mut pair = Databases::running("", ITEMS);
    pair.primary.stop(Signal::SIGINT);
    sh(&pair.primary.home, "cp -a data earlier");
    pair.primary.start();
    pair.primary.sql(&insert(1, 100));
    pair.assert_equal();
    let before = pair.backup.dump();
    pair.a.stop();
    pair.primary.stop(Signal::SIGINT);
    sh(&pair.primary.home, "rm -r data; mv earlier data");
    pair.primary.start();
    pair.primary.sql(&insert(1000, 20_000));
    pair.a
        .failed_start()
        .exits(5)
        .says("has gone back to an earlier state");
    assert!(pair.backup.dump() == before);
}

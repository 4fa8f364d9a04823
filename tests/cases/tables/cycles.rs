//! Open transactions, the two commit modes, and deadlocks.

use super::{ITEMS, insert};
use rig::postgres::{Databases, MODES, Session, some_modes};
use rig::until_true;

const SMALL_LOG: &str = "work_log_size = '1MiB'";

fn applied(cycle: &serde_json::Value) -> u64 {
    cycle["applied_entries"].as_u64().unwrap()
}

#[test]
fn immediate_mode_applies_an_open_transaction_unseen_and_undoes_its_rollback() {
    let pair = Databases::running(MODES[0], ITEMS);
    let mut session = pair.primary.session();
    let pid: u32 = session.run("SELECT pg_backend_pid()").parse().unwrap();
    for (ending, rows) in [
        ("ROLLBACK", "0"),
        ("ROLLBACK TO half; COMMIT", "20000"),
        ("COMMIT", "40000"),
    ] {
        session.run(&format!("BEGIN; {}", insert(1, 20_000)));
        let cycle = pair.until_cycle(|cycle| applied(cycle) > 15_000);
        assert_eq!(
            (&cycle["state"], &cycle["holder"]["pid"]),
            (&"open".into(), &pid.into())
        );
        assert_eq!(
            (&cycle["holder"]["user"], &cycle["holder"]["application"]),
            (&"postgres".into(), &"import".into())
        );
        session.run(&format!("SAVEPOINT half; {}", insert(20_001, 40_000)));
        pair.until_cycle(|cycle| applied(cycle) > 35_000);
        pair.b.run("status").exits(0).says(&format!("pid {pid}"));
        pair.a.wait();
        assert_eq!(pair.backup.sql("SELECT count(*) FROM items"), "0");

        session.run(ending);
        pair.assert_equal_by_journal();
        assert_eq!(pair.backup.sql("SELECT count(*) FROM items"), rows);
        assert_eq!(
            pair.a.status()["groups"][0]["open_cycles"],
            serde_json::json!([])
        );
        session.run("TRUNCATE items");
    }
}

#[test]
fn in_delayed_mode_a_reader_sees_only_whole_transactions() {
    let mut pair = Databases::configured("commit_mode = 'delayed'\nbatch_size = 3", "");
    pair.primary.fill_small_pgbench();
    pair.start();
    let load = pair.primary.pgbench();
    let sums = "SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers), \
                (SELECT sum(bbalance) FROM pgbench_branches), (SELECT coalesce(sum(delta), 0) FROM pgbench_history)";
    let mut reader = pair.backup.session();
    let mut seen = std::collections::HashSet::new();
    until_true("many states have been read", || {
        let row = reader.run(sums);
        let first = row.split('|').next().unwrap();
        assert!(row.split('|').all(|sum| sum == first), "{row}");
        seen.insert(row);
        seen.len() >= rig::sized(25, 50)
    });
    drop(load);
    pair.until_quiet();
    pair.assert_equal_by_journal();
}

/// In immediate mode the only worker is taken first, by a transaction that stays open.
fn with_no_worker_free(test: impl Fn(&Databases)) {
    for mode in ["workers = 1", "commit_mode = 'delayed'"] {
        let pair = Databases::running(&format!("{mode}\n{SMALL_LOG}"), ITEMS);
        let mut other = pair.primary.session();
        if mode == "workers = 1" {
            other.run(&format!("BEGIN; {}", insert(900_000, 902_000)));
            pair.until_cycle(|cycle| applied(cycle) > 0);
            pause_in_the_middle_of_a_chunk(&pair, &mut other);
        }
        test(&pair);
        other.run("COMMIT");
        pair.assert_equal_by_journal();
    }
}

/// The open transaction must keep its worker. A row of the backup's own keeps the chunk waiting.
fn pause_in_the_middle_of_a_chunk(pair: &Databases, open: &mut Session) {
    let mut holder = pair.backup.session();
    holder.run("BEGIN READ WRITE; SET twinlog.unfenced = on; INSERT INTO items VALUES (902001)");
    open.run(&insert(902_001, 904_000));
    pair.until_shipped();
    pair.backup
        .until_sql("SELECT bool_or(NOT granted) FROM pg_locks", "t");
    pair.b.run("pause").exits(0);
    holder.run("ROLLBACK");
    pair.b.run("resume").exits(0);
    pair.a.wait();
}

#[test]
fn a_deadlock_is_resolved_by_an_outcome_that_is_found_ahead() {
    with_no_worker_free(|pair| {
        for (ending, rows) in [("rollback", "0"), ("commit", "10000")] {
            pair.b.run("pause").exits(0);
            let mut session = pair.primary.session();
            session.run(&format!(
                "BEGIN; {}; SAVEPOINT s; {}",
                insert(1, 10_000),
                insert(10_001, 20_000)
            ));
            pair.until_shipped();
            session.run(&format!("ROLLBACK TO s; {ending}"));
            pair.until_shipped();
            pair.b.run("resume").exits(0);
            pair.a.wait();
            pair.a
                .run("status")
                .exits(0)
                .says("deadlock-resolved")
                .says(&format!("its {ending} was found ahead"));
            assert_eq!(pair.backup.sql("SELECT count(*) FROM items"), rows);
        }
        assert!(!pair.b.log().contains("deadlock: "));
    });
}

#[test]
fn a_deadlock_with_no_outcome_names_its_holder_and_lets_other_commits_through() {
    with_no_worker_free(|pair| {
        let mut session = pair.primary.session();
        let pid = session.run("SELECT pg_backend_pid()");
        for (round, ending) in [(1, "ROLLBACK"), (2, "COMMIT")] {
            session.run(&format!("BEGIN; {}", insert(1, 20_000)));
            for node in [&pair.a, &pair.b] {
                node.until_problem(
                    "deadlock",
                    &format!("pid {pid}, user \"postgres\", application \"import\""),
                );
            }
            assert_eq!(
                applied(&pair.until_cycle(|cycle| cycle["state"] == "deadlocked")),
                0
            );
            pair.primary
                .sql(&format!("INSERT INTO items VALUES (-{round})"));
            pair.a.wait();
            assert_eq!(
                pair.backup.sql("SELECT count(*) FROM items"),
                round.to_string()
            );

            session.run(ending);
            pair.a.wait();
            pair.a.run("status").exits(0);
        }
    });
}

/// The two transactions delete different rows, which the backup cannot tell apart.
#[test]
fn an_open_transaction_that_blocks_a_worker_on_the_backup_is_parked() {
    let pair = Databases::running(
        MODES[0],
        &format!("{ITEMS}; CREATE TABLE twins AS VALUES (1), (1)"),
    );
    let mut session = pair.primary.session();
    let pid = session.run("SELECT pg_backend_pid()");
    session.run(&format!(
        "BEGIN; DELETE FROM twins WHERE ctid = '(0,1)'; {}",
        insert(1, 3000)
    ));
    pair.until_cycle(|cycle| applied(cycle) > 0);
    pair.primary.sql("DELETE FROM twins WHERE ctid = '(0,2)'");
    pair.a.wait();
    assert!(
        pair.a
            .until_problem("deadlock", "held a lock")
            .contains(&format!("pid {pid}"))
    );
    assert_eq!(pair.backup.sql("SELECT count(*) FROM twins"), "1");
    session.run("COMMIT");
    pair.assert_equal_by_journal();
}

/// The server gives a silent client only 5 s, and the backup stands still for longer than that.
#[test]
fn a_large_transaction_passes_a_paused_backup_once_and_in_bounded_memory() {
    for mode in rig::postgres::some_modes() {
        let mut pair = Databases::configured(&format!("{mode}\nwork_log_size = '16MiB'"), ITEMS);
        pair.primary
            .admin("ALTER SYSTEM SET wal_sender_timeout = '5s'");
        pair.primary.admin("SELECT pg_reload_conf()");
        pair.start();
        pair.b.run("pause").exits(0);
        pair.primary.sql(&insert(1, 700_000));
        until_true("the backup is 6 s behind", || {
            pair.a.figure("lag_seconds").as_f64() > Some(6.0)
        });
        pair.b.run("resume").exits(0);
        pair.a.wait();
        let digest = "SELECT count(*), sum(hashtext(id || note)::bigint) FROM items";
        assert_eq!(pair.backup.sql(digest), pair.primary.sql(digest));
        assert!(!pair.a.log().contains("store-down"));
        let pair = &mut *pair;
        // The rows alone take 100 MB.
        assert!(
            [&mut pair.a, &mut pair.b]
                .into_iter()
                .all(|node| node.peak_bytes() < 90 << 20)
        );
    }
}

#[test]
fn a_transaction_that_outgrows_the_journal_arrives_by_a_copy() {
    for mode in some_modes() {
        let pair = Databases::running(&format!("{mode}\njournal_limit = '1MiB'"), ITEMS);
        let mut session = pair.primary.session();
        session.run("BEGIN; INSERT INTO items SELECT n, md5(n::text) || md5(random()::text) FROM generate_series(1, 60000) AS n");
        pair.b.until_problem("syncing", "");
        session.run("COMMIT");
        pair.assert_equal();
    }
}

//! What a failover would lose is never understated, and an idle pair's heartbeats cost no room.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rig::ledger::{self, Shop};
use rig::pair::Pair;
use rig::postgres::Databases;
use rig::process::{Running, sh};
use rig::terminal::Terminal;
use rig::until_true;

#[test]
fn on_a_slow_link_neither_node_understates_the_loss_and_a_failover_shows_it_before_it_asks() {
    let mut pair = ledger::pair("");
    let shop = Shop::open_on(&[(&pair.a.tree, &pair.primary)]);
    shop.until_more(20);
    pair.b.until_safe();
    sh(
        pair.sandbox.top(),
        "ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 2mbit burst 16kb limit 1mb",
    );
    // The link needs two minutes for it.
    pair.primary.sql("CREATE TABLE blobs (content bytea)");
    fs::write(pair.sandbox.top().join("noise"), rig::noise(30 << 20)).unwrap();
    pair.primary.sql(&format!(
        "INSERT INTO blobs SELECT pg_read_binary_file('{}/noise')",
        pair.sandbox.top().display()
    ));
    let backlog_began = Instant::now();
    until_true("the backlog is some seconds old", || {
        for node in [&pair.a, &pair.b] {
            let safe_until = node.safe_until().unwrap();
            assert!(safe_until < backlog_began, "on {}", node.name);
        }
        backlog_began.elapsed() > Duration::from_secs(4)
    });
    let said = [&pair.a, &pair.b].map(|node| node.safe_until().unwrap());
    pair.a.kill();
    pair.primary.stop(Signal::SIGQUIT);
    let mut ledger = shop.close();
    sh(pair.sandbox.top(), "tc qdisc del dev lo root");

    let asked = Instant::now();
    let plan = pair
        .b
        .run("failover --force --dry-run --json")
        .exits(0)
        .json();
    let planned = asked - Duration::from_secs_f64(plan["loss_seconds"].as_f64().unwrap());
    let mut terminal = Terminal::start(&pair.b.command("failover --force"));
    terminal.expect("loses at most the last ").expect("[y/N]");
    terminal.press("y\n").exits(0);
    let rows = ledger.assert_sound(&pair.b.tree, &pair.backup);
    assert!(ledger.rows.keys().any(|name| !rows.contains_key(name)));
    ledger.excuse_from(said.into_iter().fold(planned, Instant::max));
    ledger.assert_kept(&pair.b.tree, &pair.backup);
}

#[test]
fn while_capture_stands_still_the_loss_grows_on_both_nodes_and_neither_is_ok() {
    let pair = ledger::pair("");
    let sender = pair
        .primary
        .sql("SELECT active_pid FROM pg_replication_slots");
    sh(pair.sandbox.top(), &format!("kill -STOP {sender}"));
    pair.primary
        .sql("INSERT INTO orders (name) VALUES ('uncaptured')");
    let written = Instant::now();
    until_true("both nodes tell of it", || {
        pair.a.sh("date >>busy");
        [&pair.a, &pair.b].into_iter().all(|node| {
            assert!(node.safe_until() < Some(written), "on {}", node.name);
            let status = node.status();
            status["health"] != "ok" && status["switch_ready"] == false
        })
    });
    pair.b.until_problem("capture-behind", "tables");
    sh(pair.sandbox.top(), &format!("kill -CONT {sender}"));
    pair.b.until_safe();
    pair.b.until_ready();
    pair.assert_equal_by_journal();
}

#[test]
fn a_primary_whose_mount_is_gone_says_so_and_vouches_for_no_later_write() {
    let pair = Pair::running();
    sh(&pair.a.home, "umount -l tree; echo 1 >tree/unseen");
    let written = Instant::now();
    pair.a.until_problem("mount-lost", "restart the daemon");
    pair.b.until_blocker("mount-lost");
    assert!(pair.a.safe_until() < Some(written) && pair.b.safe_until() < Some(written));
}

#[test]
fn the_heartbeats_of_an_idle_pair_add_nothing_to_the_journal_or_the_wal() {
    let pair = ledger::pair("");
    pair.primary.sql("INSERT INTO orders (name) VALUES ('one')");
    pair.a.sh("echo 1 >one; rm one");
    pair.a.wait();
    let extent = || {
        let written = pair.primary.sql("SELECT pg_current_wal_insert_lsn()");
        (
            pair.a.status()["groups"][0]["last_entry"].as_u64().unwrap(),
            written,
        )
    };
    // The server writes a little of its own after a commit.
    until_true("several heartbeats in a row write nothing", || {
        let before = extent();
        (0..4).for_each(|_| pair.b.until_safe());
        extent() == before
    });
}

#[test]
fn a_table_that_is_unprotected_counts_from_when_it_became_so() {
    let pair = ledger::pair("");
    pair.primary
        .sql("ALTER TABLE lines SET UNLOGGED; INSERT INTO orders (name) VALUES ('one')");
    let written = Instant::now();
    pair.b.until_problem("unprotected", "lines");
    until_true("both count from there", || {
        written.elapsed().as_secs() >= 2
            && pair.a.safe_until() < Some(written)
            && pair.b.safe_until() < Some(written)
    });
    pair.primary.sql("ALTER TABLE lines SET LOGGED");
    pair.b.until_safe();
    pair.assert_equal();
}

#[test]
fn a_table_that_leaves_its_group_with_a_queue_counts_until_the_other_has_copied_it() {
    let mut pair = Databases::configured("", "CREATE TABLE one (id int PRIMARY KEY)");
    pair.add_to_config("[groups.second]\nSTORES");
    pair.start();
    pair.b.run("spill --yes table:public.one").exits(0);
    pair.b.run("pause --group second").exits(0);
    pair.primary.sql("INSERT INTO one VALUES (1)");
    let written = Instant::now();
    let stays_behind = |pair: &Databases| {
        let began = Instant::now();
        until_true("some heartbeats have passed", || {
            for node in [&pair.a, &pair.b] {
                assert!(node.safe_until() < Some(written), "on {}", node.name);
            }
            began.elapsed() > Duration::from_secs(2)
        })
    };
    stays_behind(&pair);
    pair.a
        .run("journal move table:public.one --group second")
        .exits(0);
    pair.a.run("wait --group shop").exits(0);
    stays_behind(&pair);
    pair.b.kill();
    pair.b.start();
    stays_behind(&pair);
    assert_eq!(pair.backup.sql("TABLE one"), "");
    pair.b.run("resume").exits(0);
    pair.b.until_safe();
    assert_eq!(pair.backup.sql("TABLE one"), "1");
}

#[test]
fn a_new_table_that_only_a_poll_can_publish_is_vouched_for_once_it_is_copied() {
    let settings = "delivery = 'sync'\nexclude = ['table:*.scratch']";
    let pair = Databases::running(settings, "CREATE TABLE one (id int PRIMARY KEY)");
    // Its commit then stays invisible for longer than a poll takes to come.
    pair.b.run("pause").exits(0);
    pair.primary.sql("CREATE TABLE two (id int PRIMARY KEY)");
    pair.b.run("resume").exits(0);
    pair.primary.sql("INSERT INTO two VALUES (1)");
    pair.b.until_safe();
    assert_eq!(pair.backup.sql("TABLE two"), "1");
}

#[test]
fn tables_that_come_and_go_all_the_time_do_not_hold_the_figure_back() {
    let mut pair = Databases::configured("", "");
    pair.add_to_config("[groups.second]\nSTORES");
    pair.start();
    let churn = "DO $$ BEGIN FOR n IN 1..100000 LOOP EXECUTE format(\
        'CREATE TABLE t%s (id int); DROP TABLE IF EXISTS t%s', n, greatest(n - 50, 0)); \
        COMMIT; PERFORM pg_sleep(0.04); END LOOP; END $$";
    let mut psql = pair.primary.program("psql");
    let _load = Running::start(psql.args(["-Xqc", churn]).stderr(Stdio::null()));
    pair.primary.until_sql(
        "SELECT count(*) > 0 FROM pg_class WHERE relname LIKE 't1__'",
        "t",
    );
    pair.b.until_safe();
}

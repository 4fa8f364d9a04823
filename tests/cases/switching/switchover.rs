use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::Signal;
use rig::ledger::{self, PATHS, SCHEMA, Shop};
use rig::pair::Pair;
use rig::postgres::{Databases, Server, some_modes};
use rig::process::Running;
use rig::{is_thorough, seeded, until_true};
use serde_json::json;

use super::{
    add_hooks, add_http, assert_fenced, assert_files_fenced, assert_same, assert_same_files,
    copies, get, hooks_run, set_hook,
};

#[test]
fn switchovers_back_and_forth_under_load_lose_nothing_and_copy_nothing() {
    let rounds = rig::sized(6, 20);
    for mode in some_modes() {
        let mut pair = ledger::pair(mode);
        let threads = |pair: &mut Databases| {
            fs::read_dir(format!("/proc/{}/task", pair.a.daemon().0.id()))
                .unwrap()
                .count()
        };
        let shop = Shop::open(&pair);
        let copied = copies(&pair.b);
        let mut early_threads = 0;
        for round in 1..=rounds {
            shop.until_more(10);
            let outcome = [&pair.a, &pair.b, &pair.b, &pair.a][round % 4]
                .run("switchover --yes --json")
                .exits(0)
                .json();
            assert_eq!(outcome["primary"], ["alpha", "beta"][round % 2]);
            assert_eq!(outcome["epoch"], round + 1);
            if round == 2 {
                early_threads = threads(&mut pair);
            }
        }
        shop.until_more(10);
        let ledger = shop.close();
        assert_same(&pair);
        ledger.assert_kept(&pair.a.tree, &pair.primary);
        assert_eq!(ledger.changes_of_node(), rounds);
        assert_eq!((copies(&pair.a), copies(&pair.b)), (0, copied));
        assert!(
            threads(&mut pair) < early_threads + 16,
            "each role leaves threads behind"
        );
        assert_eq!(pair.a.audit("--all", 0), [""; 0]);
        let mut gaps = ledger.gaps();
        gaps.sort();
        println!(
            "{} rows; gaps in writes: median {:?}, longest {:?}",
            ledger.rows.len(),
            gaps[gaps.len() / 2],
            gaps.last().unwrap()
        );
    }
}

#[test]
fn a_switchover_cuts_off_what_was_open_and_carries_all_that_was_written() {
    let mut pair = Databases::configured(
        &format!("{PATHS}\nexclude = ['file:*.tmp']"),
        &format!("{SCHEMA}; CREATE TABLE ended (n int); CREATE SEQUENCE down INCREMENT -1"),
    );
    add_hooks(&pair, &["stop", "start", "fence"], "1m");
    add_http(&pair);
    pair.start();
    pair.a
        .sh("echo own >alpha.tmp; echo old >ended; head -c 8192 /dev/zero >mapped");
    pair.a.run("journal end file:ended --yes").exits(0);
    pair.a.run("journal end table:public.ended --yes").exits(0);
    pair.primary.sql("INSERT INTO orders (name) VALUES ('one'), ('two'); SELECT nextval('down'), nextval('down'); CREATE ROLE clerk");
    let mut descriptor = File::create(pair.a.tree.join("open")).unwrap();
    let mapping = rig::mapping::Mapping::of(&pair.a.tree.join("mapped"));
    mapping.store(0, b"stored");
    let mut writer = pair.primary.session();
    let mut reader = pair.backup.session();
    writer.run("BEGIN; INSERT INTO orders (name) SELECT n FROM generate_series(1, 3000) AS n");
    reader.run("BEGIN; SELECT count(*) FROM orders");
    pair.until_cycle(|cycle| cycle["applied_entries"].as_u64() > Some(0));
    assert_eq!(
        [
            get(8001, "/primary"),
            get(8002, "/primary"),
            get(8002, "/health"),
            get(8001, "/other")
        ],
        [200, 503, 200, 404]
    );

    pair.b.run("switchover").exits(5).says("--yes");
    pair.b
        .run("switchover --to delta --yes")
        .exits(2)
        .says("alpha, beta");
    pair.b
        .run("switchover --dry-run")
        .exits(0)
        .says("running the stop hook on alpha");
    assert_eq!(
        pair.b.run("switchover --to alpha --json").exits(0).json()["changed"],
        false
    );
    pair.b
        .run("failover --force --yes")
        .exits(5)
        .says("working primary");
    assert_eq!(hooks_run(&pair), [""; 0]);
    pair.b
        .run("switchover --yes")
        .exits(0)
        .says("beta is the primary, in epoch 2");
    assert_eq!(
        hooks_run(&pair),
        ["stop alpha alpha beta", "start beta alpha beta"]
    );

    descriptor.write_all(b"late").unwrap_err();
    assert_fenced(&pair.a, &pair.primary);
    assert_eq!(
        pair.primary
            .sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'import'"),
        "0"
    );
    assert_eq!([get(8001, "/primary"), get(8002, "/primary")], [503, 200]);
    assert!(
        fs::read(pair.b.tree.join("mapped"))
            .unwrap()
            .starts_with(b"stored")
    );
    assert_eq!(
        pair.backup
            .sql("SELECT nextval('down'), nextval('orders_id_seq'), (SELECT count(*) FROM orders)"),
        "-3|3003|2"
    );
    assert_eq!(
        pair.primary
            .sql("SELECT count(*) FROM pg_replication_slots"),
        "0"
    );

    // The trigger and the cascade work, and the schema and the roles follow the other way.
    pair.backup.sql("INSERT INTO orders (name) VALUES ('three'); DELETE FROM orders WHERE name = 'one'; ALTER TABLE orders ADD paid bool;
        CREATE TABLE later AS SELECT 1 AS n; ALTER ROLE clerk CREATEDB");
    pair.b
        .sh("echo own >beta.tmp; echo new >ended; mkdir d; mv open d");
    pair.assert_equal();
    assert_eq!(
        pair.primary.sql(
            "SELECT count(*), (SELECT rolcreatedb FROM pg_roles WHERE rolname = 'clerk') FROM lines"
        ),
        "2|t"
    );
    assert_eq!(
        pair.a.sh("ls . d; cat ended"),
        ".:\nalpha.tmp\nd\nended\nmapped\n\nd:\nopen\nold\n"
    );
    assert_eq!(
        [
            pair.b.standing("file:ended"),
            pair.b.standing("table:public.ended")
        ],
        ["shop not-journaled"; 2]
    );
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    pair.a
        .run("history")
        .exits(0)
        .says("fencing alpha")
        .says("switchover from alpha to beta");
    pair.restart();
    assert_eq!(
        [
            pair.a.status()["role"].take(),
            pair.b.status()["role"].take()
        ],
        ["backup", "primary"]
    );
    pair.a.stop();
    pair.b.stop();
    let mounts = pair.sandbox.mounts();
    assert!(mounts.contains(&pair.a.tree) && !mounts.contains(&pair.b.tree));
}

#[test]
fn a_kill_at_any_step_and_the_same_command_again_leave_one_primary() {
    const STEPS: [&str; 6] = [
        "checking that",
        "the stop hook",
        "fencing",
        "apply the last changes",
        "making",
        "the start hook",
    ];
    let mut pair = Databases::configured(PATHS, SCHEMA);
    let mut rng = seeded();
    add_hooks(&pair, &["stop", "start"], "1m");
    set_hook(&pair, "stop", "sleep 0.05");
    set_hook(&pair, "start", "sleep 0.05");
    pair.start();
    let shop = Shop::open(&pair);
    let all = (0..STEPS.len()).flat_map(|step| (0..3).map(move |victim| (step, victim)));
    let offset = rng.usize(..2);
    for (round, (step, victim)) in all
        .filter(|(step, victim)| is_thorough() || (step + victim + offset).is_multiple_of(2))
        .enumerate()
    {
        shop.until_more(5);
        pair.a.wait();
        let pair: &mut Pair = &mut pair;
        let (old, new) = if round % 2 == 0 {
            (&mut pair.a, &mut pair.b)
        } else {
            (&mut pair.b, &mut pair.a)
        };
        let arguments = format!("switchover --to {} --yes", new.name);
        let seen = || (old.log() + &new.log()).matches(STEPS[step]).count();
        let before = seen();
        let command = Running::start(
            new.command(&arguments)
                .stdout(Stdio::null())
                .stderr(Stdio::null()),
        );
        let began = std::time::Instant::now();
        while seen() == before {
            assert!(
                began.elapsed() < rig::patience(),
                "{} is never reached",
                STEPS[step]
            );
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(rng.u64(..20)));
        println!(
            "{} is killed at {:?}",
            [old.name, new.name, "the command"][victim],
            STEPS[step]
        );
        match [Some(&mut *old), Some(&mut *new), None]
            .into_iter()
            .nth(victim)
            .unwrap()
        {
            Some(node) => {
                node.kill();
                node.start();
                command.finish();
            }
            None => drop(command),
        }
        // A killed primary has files in doubt, and a switchover waits only so long for their resync.
        rig::until_true("no resync is in the way", || {
            let outcome = new.run(&arguments);
            let is_done = outcome.code == Some(0);
            if !is_done {
                outcome.exits(5).says("syncing in group");
            }
            is_done
        });
        assert_eq!(new.status()["role"], "primary");
        old.until_role("backup");
        assert_eq!(
            hooks_run(pair)
                .last()
                .unwrap()
                .split(' ')
                .take(2)
                .collect::<Vec<_>>(),
            ["start", ["beta", "alpha"][round % 2]]
        );
    }
    shop.until_more(5);
    let ledger = shop.close();
    assert_same(&pair);
    ledger.assert_kept(&pair.a.tree, &pair.primary);
    assert_eq!(ledger.changes_of_node(), rig::sized(9, 18));
}

#[test]
fn a_hook_that_fails_or_hangs_leaves_one_primary() {
    let mut pair = Pair::configured("");
    add_hooks(&pair, &["stop", "start"], "1s");
    pair.start();
    for (script, saying) in [
        ("echo no such unit >&2; exit 3", "no such unit"),
        ("sleep 1234", "was killed"),
    ] {
        set_hook(&pair, "stop", script);
        pair.a
            .run("switchover --yes")
            .exits(1)
            .says(saying)
            .says("alpha stays the primary");
        assert_eq!(hooks_run(&pair), ["stop alpha alpha beta"]);
        pair.a.sh("echo more >>file");
    }
    assert_eq!(
        pair.a
            .sh("cat /proc/[0-9]*/cmdline 2>/dev/null | grep -ac 'sleep.123[4]' || true"),
        "0\n"
    );
    set_hook(&pair, "stop", "");
    for script in ["exit 1", "sleep 1234"] {
        set_hook(&pair, "start", script);
        pair.a
            .run("switchover --yes")
            .exits(1)
            .says("beta is the primary, but the start hook");
        pair.b.until_problem("hook-failed", "switchover --to beta");
        pair.b.sh("echo more >>file");
        assert_files_fenced(&pair.a);
    }
    set_hook(&pair, "start", "");
    pair.a
        .run("switchover --yes")
        .exits(0)
        .says("beta is the primary, in epoch 2");
    assert_eq!(
        hooks_run(&pair),
        [
            "stop alpha alpha beta",
            "start beta alpha beta",
            "start beta alpha beta",
            "start beta alpha beta"
        ]
    );
    assert_same_files(&pair.a, &pair.b);

    // The application has been stopped by the time that the candidate turns out to be gone.
    let kill = format!("kill -9 {}", pair.a.daemon().0.id());
    set_hook(&pair, "stop", &kill);
    pair.b
        .run("switchover --yes")
        .exits(4)
        .says("the switch is undone");
    assert_eq!(
        hooks_run(&pair),
        ["stop beta beta alpha", "start beta beta beta"]
    );
    pair.b.sh("echo more >>file");
    pair.a.start();
    assert_same_files(&pair.a, &pair.b);
}

#[test]
fn a_switchover_that_would_lose_something_is_refused_before_anything_is_stopped() {
    let mut pair = ledger::pair("");
    let refused = |pair: &Databases, saying| {
        pair.a.run("switchover --yes").exits(5).says(saying);
        assert_eq!(pair.a.status()["switch_ready"], false);
        assert!(!pair.a.log().contains("fencing"));
    };
    pair.b.run("pause").exits(0);
    refused(&pair, "paused");
    pair.b.run("resume").exits(0);
    pair.a.run("spill table:public.orders").exits(0);
    refused(&pair, "object-spilled");
    pair.a.run("activate table:public.orders").exits(0);
    pair.primary.sql("CREATE UNLOGGED TABLE cache ()");
    refused(&pair, "unlogged");
    pair.primary.sql("DROP TABLE cache");
    pair.a.wait();

    pair.backup.configure("wal_level = replica");
    pair.backup.stop(Signal::SIGINT);
    pair.backup.start();
    pair.b.stop();
    pair.b.start();
    until_true("the server is named", || {
        pair.a.status()["switch_blockers"]
            .to_string()
            .contains("wal_level = logical")
    });
    refused(&pair, "wal_level = logical");

    // The application comes first.
    pair.a.wait();
    pair.a.kill();
    pair.b.run("failover --force --yes").exits(0);
    pair.backup.sql("INSERT INTO orders (name) VALUES ('one')");
    pair.b
        .until_problem("capture-failed", "wal_level = logical");
}

#[test]
fn a_command_that_has_stopped_reading_holds_no_switchover_up() {
    let mut pair = Pair::configured("");
    pair.a.sh("seq -f %0250.0f 3000 | xargs touch");
    pair.start();
    // What `twinlog objects` asks, just before Ctrl-Z.
    let job = json!({"on": "alpha", "job": {"group": null, "work": {"List": null}}});
    let socket = UnixStream::connect(pair.a.state.join("control.sock")).unwrap();
    writeln!(
        &socket,
        "{}",
        json!({"node": "alpha", "verb": {"Job": job}})
    )
    .unwrap();
    let mut replies = BufReader::new(socket).lines().map(Result::unwrap);
    assert!(replies.any(|reply| reply.starts_with("{\"Part\"")));

    pair.a.run("switchover --yes").exits(0);
    let last = replies.last().unwrap();
    assert!(last.contains("its role has changed"), "{last}");
}

#[test]
fn a_third_node_follows_each_new_primary_with_no_copy() {
    let mut pair = Databases::configured(PATHS, SCHEMA);
    let server = Server::create(&pair.sandbox, 5434, "wal_level = logical");
    let mut gamma = pair.add_third(", follows = 'beta'");
    pair.edit_config(
        "postgres = { ",
        &format!("postgres = {{ gamma = '{}', ", server.url()),
    );
    gamma.start();
    pair.start();
    let shop = Shop::open_on(&[
        (&pair.a.tree, &pair.primary),
        (&pair.b.tree, &pair.backup),
        (&gamma.tree, &server),
    ]);
    let copied = copies(&gamma);
    pair.a.run("switchover --yes").exits(2).says("--to");
    for to in ["beta", "gamma", "alpha"] {
        shop.until_more(10);
        pair.a.run(&format!("switchover --to {to} --yes")).exits(0);
    }
    // It misses two epochs.
    gamma.kill();
    for to in ["beta", "alpha"] {
        shop.until_more(10);
        pair.a.run(&format!("switchover --to {to} --yes")).exits(0);
    }
    let ledger = shop.close();
    gamma.start();
    assert_same(&pair);
    assert_same_files(&pair.a, &gamma);
    assert_eq!(server.dump(), pair.primary.dump());
    ledger.assert_kept(&gamma.tree, &server);
    assert_eq!((copies(&pair.a), copies(&gamma)), (0, copied));
}

#[test]
fn groups_that_share_their_stores_switch_together_also_with_snapshots() {
    for capture in ["journal", "snapshot"] {
        let settings = format!("{PATHS}\ncapture = '{capture}'");
        let mut pair =
            Databases::configured(&settings, &format!("{SCHEMA}; CREATE TABLE events (n int)"));
        let stores = format!(
            "postgres = {{ alpha = '{}', beta = '{}' }}",
            pair.primary.url(),
            pair.backup.url()
        );
        pair.add_to_config(&format!("[groups.logs]\n{stores}\n{settings}\nstart_journaling = ['file:logs', 'table:public.events']"));
        pair.a.sh("mkdir logs pictures");
        pair.start();
        for round in 0..2 {
            pair.a.run("switchover --yes").exits(0);
            let (node, server) = [(&pair.b, &pair.backup), (&pair.a, &pair.primary)][round];
            node.sh(&format!("echo {round} | tee logs/{round} pictures/{round}"));
            server.sql(&format!(
                "INSERT INTO events VALUES ({round}); INSERT INTO orders (name) VALUES ('{round}')"
            ));
            assert_same(&pair);
            assert_eq!(
                ["file:logs/0", "file:pictures/0", "table:public.events"]
                    .map(|name| node.standing(name)),
                ["logs active", "shop active", "logs active"]
            );
        }
    }
}

#[test]
fn a_demoted_primary_hands_over_to_whichever_node_is_promoted() {
    let mut pair = ledger::pair("");
    let shop = Shop::open(&pair);
    shop.until_more(10);
    pair.a.run("demote --yes").exits(0);
    assert_fenced(&pair.a, &pair.primary);
    pair.a.run("failover --yes").exits(0).says("epoch 1");
    shop.until_more(10);
    pair.a.run("demote --yes").exits(0);
    pair.b
        .run("failover --yes")
        .exits(0)
        .says("switchover from alpha to beta");
    shop.until_more(10);
    let ledger = shop.close();
    assert_same(&pair);
    ledger.assert_kept(&pair.b.tree, &pair.backup);

    pair.b.stop();
    pair.b.launch("run --demoted");
    pair.b.until_up();
    pair.b.until_problem("fenced", "demoted");
    assert_fenced(&pair.b, &pair.backup);
}

#[test]
fn a_pair_switches_from_one_major_version_to_another_and_back() {
    let schema = format!(
        "{SCHEMA}; CREATE TABLE sums (n int, twice int GENERATED ALWAYS AS (n * 2) STORED)"
    );
    let mut pair = Databases::across_versions(PATHS, &schema);
    pair.start();
    assert_ne!(
        pair.primary.sql("SHOW server_version"),
        pair.backup.sql("SHOW server_version")
    );
    let shop = Shop::open(&pair);
    let copied = copies(&pair.b);
    // Each version dumps these in its own words.
    pair.primary.sql(
        r#"CREATE TABLE "User" ("Id" serial, name text NOT NULL); ALTER TABLE "User" RENAME name TO title;
           CREATE TABLE heir (PRIMARY KEY (title)) INHERITS ("User"); CREATE VIEW ids AS SELECT "Id" FROM "User";
           CREATE TABLE base (id int); CREATE TABLE derived (PRIMARY KEY (id)) INHERITS (base);
           GRANT SELECT, INSERT, UPDATE, DELETE, TRUNCATE, REFERENCES, TRIGGER ON heir TO PUBLIC"#,
    );
    for server in [&pair.backup, &pair.primary] {
        shop.until_more(20);
        pair.a.run("switchover --yes").exits(0);
        server.sql("INSERT INTO sums VALUES (1); UPDATE sums SET n = n + 1; CREATE TABLE IF NOT EXISTS later (id serial PRIMARY KEY); INSERT INTO later DEFAULT VALUES");
    }
    let ledger = shop.close();
    pair.a.wait();
    for (node, server) in [(&pair.a, &pair.primary), (&pair.b, &pair.backup)] {
        ledger.assert_kept(&node.tree, server);
        assert_eq!(
            server.sql("SELECT sum(twice), (SELECT count(*) FROM later) FROM sums"),
            "10|2"
        );
    }
    assert_eq!((copies(&pair.a), copies(&pair.b)), (0, copied));
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
}

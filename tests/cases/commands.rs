//! The commands, their exit codes and their JSON, as a user's program meets them.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use rig::pair::{Node, Pair};
use rig::process::{Outcome, Running, binary, command, sh};
use rig::sandbox::Sandbox;
use rig::until_true;

#[test]
fn init_writes_a_pair_that_works_and_never_replaces_one() {
    let sandbox = Sandbox::enter();
    let [mut a, mut b] = ["alpha", "beta"].map(|name| Node::new(&sandbox, name));
    let long = "s".repeat(120);
    let init = |more: &str| {
        let arguments = format!(
            "init --primary alpha=127.0.0.1 --backup beta=localhost:7451 --path alpha=alpha/tree \
             --path beta=beta/\"new'/tree --state-dir alpha={long} --state-dir beta=beta/state {more}"
        );
        Outcome::of(a.command(&arguments).current_dir(sandbox.top()))
    };
    init("--group ../up").exits(2).says("cannot be a name");
    init("--backup gamma=127.0.0.1:7452")
        .exits(2)
        .says("--path gamma=");
    assert!(!a.config.exists());
    let key = init("--json").exits(0).json()["key_file"].take();
    let secret = fs::read(key.as_str().unwrap()).unwrap();
    assert_eq!(sh(sandbox.top(), "stat -c %a twinlog.key"), "600\n");
    init("--json").exits(0);
    init("--group other").exits(5).says("already exists");
    assert_eq!(a.run("keygen --json").exits(0).json()["created"], false);
    assert_eq!(fs::read(key.as_str().unwrap()).unwrap(), secret);

    a.start();
    b.start();
    a.sh("echo x >file");
    b.wait();
    assert_eq!(sh(&b.home, "cat */tree/file"), "x\n");
    a.stop();
    b.stop();
    assert_eq!(sandbox.mounts().len(), 1, "the backup's fence");
    assert_eq!(a.sh("cat file"), "x\n");
}

#[test]
fn status_gives_the_promised_fields_and_null_for_what_it_cannot_know() {
    let mut pair = Pair::configured("");
    pair.a.start();
    let alone = pair.a.run("status --json").exits(3).json();
    assert_eq!(
        (&alone["health"], &alone["switch_ready"]),
        (&json!("degraded"), &json!(false))
    );
    assert_eq!(alone["problems"][0]["code"], "peer-lost");
    let unknown = json!({ "node": "beta", "connected": false, "fed_by": null,
        "unshipped_entries": null, "unapplied_entries": null, "lag_seconds": null,
        "failover_loss_seconds": null, "drain_seconds": null, "copy": null });
    assert_eq!(alone["groups"][0]["backups"], json!([unknown]));

    pair.b.start();
    pair.b.wait();
    let caught_up = json!({ "node": "beta", "connected": true, "fed_by": "alpha",
        "unshipped_entries": 0, "unapplied_entries": 0, "lag_seconds": 0.0,
        "failover_loss_seconds": null, "drain_seconds": 0.0, "copy": null });
    for (node, name, role) in [(&pair.a, "alpha", "primary"), (&pair.b, "beta", "backup")] {
        let mut status = node.run("status --json").exits(0).json();
        let loss = status["groups"][0]["backups"][0]["failover_loss_seconds"].take();
        assert!(
            loss.is_f64() && loss == status["failover_loss_seconds"],
            "{loss}"
        );
        let expected = json!({ "/node": name, "/role": role, "/epoch": 1, "/health": "ok",
            "/switch_ready": true, "/problems": [], "/groups/0/name": "shop",
            "/groups/0/backups": [caught_up], "/groups/0/open_cycles": [] });
        for (pointer, value) in expected.as_object().unwrap() {
            assert_eq!(status.pointer(pointer), Some(value), "{pointer}");
        }
        assert!(
            node.run("status")
                .stdout
                .starts_with(&format!("ok: {name} is"))
        );
    }
}

#[test]
fn a_pause_stops_apply_but_not_receiving_and_outlasts_a_restart() {
    let mut pair = Pair::running();
    pair.a.run("pause").exits(2).says("run this on a backup");
    pair.b.run("resume").exits(0);
    for _ in 0..2 {
        assert_eq!(pair.b.run("pause --json").exits(0).json()["paused"], true);
    }
    pair.a.sh("echo x >file");
    pair.b.kill();
    pair.b.start();
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    assert_eq!(pair.b.figure("unapplied_entries"), 2);
    pair.a
        .run("wait --timeout 300ms")
        .exits(3)
        .says("twinlog resume");
    assert_eq!(pair.b.sh("ls"), "");
    pair.b.run("resume").exits(0);
    assert_eq!(pair.assert_equal_by_journal().objects(), 2);
}

#[test]
fn wait_waits_for_the_daemons_too() {
    let mut pair = Pair::configured("");
    pair.a.sh("echo x >file");
    pair.a
        .run("wait --timeout 0.1")
        .exits(3)
        .says("is not running");
    let waiting = Running::start(pair.b.command("wait --timeout 3m").stdout(Stdio::null()));
    pair.b.start();
    pair.a.start();
    assert_eq!(waiting.finish(), Some(0));
    assert_eq!(pair.b.sh("cat file"), "x\n");
}

#[test]
fn each_kind_of_failure_has_its_exit_code_and_one_json_document() {
    let pair = Pair::configured("");
    let failures = [
        ("status", 4, "twinlog run"),
        ("pause", 4, "twinlog run"),
        ("journal verify", 1, "no journal"),
        ("wait --timeout soon", 2, "such as 90s"),
        ("wait --group other", 2, "its groups are: shop"),
        ("journal show uploads", 2, "write file:PATH"),
        ("journal show --from soon", 2, "write a position"),
        ("frobnicate", 2, "unrecognized"),
    ];
    for (arguments, code, advice) in failures {
        assert_eq!(pair.a.run(arguments).exits(code).says(advice).stdout, "");
        let error = pair
            .a
            .run(&format!("{arguments} --json"))
            .exits(code)
            .json();
        assert!(error["error"].as_str().unwrap().contains(advice));
    }

    let from_environment = |node| {
        let mut twinlog = command(binary());
        twinlog
            .env("TWINLOG_CONFIG", &pair.a.config)
            .env("TWINLOG_NODE", node);
        Outcome::of(twinlog.arg("status"))
    };
    from_environment("beta").exits(4).says("daemon of beta");
    from_environment("gamma").exits(2).says("alpha, beta");
    sh(pair.sandbox.top(), "rmdir alpha/tree");
    pair.a.failed_start().exits(2).says("does not exist");
    sh(pair.sandbox.top(), "rm twinlog.key");
    pair.a.failed_start().exits(2).says("twinlog keygen");
    sh(pair.sandbox.top(), "echo 'wokers = 2' >>twinlog.toml");
    pair.a
        .failed_start()
        .exits(2)
        .says("line 7, column 1")
        .says("`workers`");
}

fn entries(node: &Node, filters: &str) -> Vec<Value> {
    let lines = node
        .run(format!("journal show --json {filters}").trim())
        .exits(0)
        .stdout;
    lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn told(entries: &[Value]) -> Vec<String> {
    let text = |entry: &Value, field: &str| entry[field].as_str().unwrap_or("").to_owned();
    let line = |entry| {
        ["operation", "object", "to"]
            .map(|field| text(entry, field))
            .join(" ")
    };
    entries
        .iter()
        .map(|entry| line(entry).trim().to_owned())
        .collect()
}

#[test]
fn journal_show_tells_paths_as_they_were_and_filters_them() {
    let mut pair = Pair::configured("");
    pair.a
        .sh("mkdir -p old/deep kept; touch old/deep/file kept/log");
    pair.start();
    pair.a
        .sh("echo x >>old/deep/file; mv old new; echo y >>kept/log; rm -r new");
    pair.a.wait();
    let all = [
        "write file:old/deep/file",
        "rename file:old file:new",
        "write file:kept/log",
        "unlink file:new/deep/file",
        "unlink file:new/deep",
        "unlink file:new",
    ];
    let found = entries(&pair.a, "file:.");
    assert_eq!(told(&found), all);
    assert_eq!(entries(&pair.b, "file:."), found);
    assert_eq!(told(&entries(&pair.a, "file:old")), all[..2]);
    assert_eq!(told(&entries(&pair.a, "file:**/log")), all[2..3]);
    for field in ["position", "time"] {
        let [from, to] = [1, 3].map(|index| found[index][field].as_str().unwrap());
        assert_eq!(
            told(&entries(&pair.a, &format!("--from {from} --to {to}"))),
            all[1..4]
        );
    }

    pair.a.stop();
    assert_eq!(entries(&pair.a, "file:. --from 1h"), found);
    assert_eq!(
        pair.a.run("journal verify --json").exits(0).json()["ok"],
        true
    );
    pair.b.kill();
    assert_eq!(entries(&pair.b, "file:."), found);
}

#[test]
fn journal_show_follows_new_entries_across_a_restart() {
    let mut pair = Pair::running();
    let mut follower = Running::start(
        pair.a
            .command("journal show -f file:.")
            .stdout(Stdio::piped()),
    );
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    for name in ["one", "two"] {
        pair.a.sh(&format!("mkdir {name}"));
        assert!(
            lines
                .next()
                .unwrap()
                .unwrap()
                .contains(&format!("file:{name}"))
        );
        pair.a.stop();
        pair.a.start();
    }
}

#[test]
fn groups_are_journaled_and_paused_apart() {
    let mut pair =
        Pair::configured("[groups.logs]\npath = { alpha = 'alpha/logs', beta = 'beta/logs' }");
    sh(&pair.a.home, "mkdir logs");
    pair.start();
    pair.b.run("pause --group logs").exits(0);
    sh(&pair.a.home, "touch logs/one tree/two");
    pair.a.run("wait --group shop").exits(0);
    assert_eq!(
        sh(&pair.b.home, "ls logs tree | xargs"),
        "logs: tree: two\n"
    );
    pair.a.run("journal show").exits(2).says("shop, logs");
    pair.b.run("resume").exits(0);
    pair.a.wait();
    assert_eq!(
        told(&entries(&pair.b, "file:. --group logs"))[0],
        "create file:one"
    );
}

#[test]
fn key_file_says_where_the_key_is() {
    let mut pair = Pair::configured("");
    pair.edit_config("first_primary", "key_file = 'moved.key'\nfirst_primary");
    pair.a.failed_start().says("moved.key");
    rig::process::sh(pair.sandbox.top(), "mv twinlog.key moved.key");
    pair.start();
    pair.assert_equal();
}

//! The application follows the role: hooks are owed until they have run, and anyone can ask `is-primary`.

use std::fs;

use rig::pair::Pair;
use rig::process::{Outcome, Running, command_as, sh};
use rig::until_true;

use super::{add_hooks, assert_files_fenced, hooks_run, set_hook};

#[track_caller]
fn until_hook(pair: &Pair, wanted: &str) {
    until_true(&format!("{wanted:?} has run"), || {
        let all = fs::read_to_string(pair.sandbox.top().join("hooks")).unwrap_or_default();
        all.lines().any(|line| line == wanted)
    });
    hooks_run(pair);
}

#[test]
fn after_a_reboot_the_start_hook_runs_once_the_node_takes_writes_and_until_it_succeeds() {
    let mut pair = Pair::configured("");
    add_hooks(&pair, &["start"], "1m");
    pair.start();
    pair.restart();
    assert_eq!(hooks_run(&pair), [""; 0]);

    pair.a.stop();
    pair.b.stop();
    pair.sandbox.reboot();
    pair.a.start();
    pair.a.until_problem("fenced", "failover --force");
    assert_eq!(hooks_run(&pair), [""; 0]);
    set_hook(&pair, "start", "echo no address >&2; exit 1");
    pair.b.start();
    pair.a.until_problem("hook-failed", "no address");
    pair.a.kill();
    set_hook(&pair, "start", "touch alpha/tree/started");
    hooks_run(&pair);
    pair.a.start();
    until_true("the application has started", || {
        pair.b.tree.join("started").exists()
    });
    pair.a.until_ready();
    pair.restart();
    assert_eq!(hooks_run(&pair), ["start alpha alpha alpha"]);
}

#[test]
fn a_primary_that_hears_of_a_takeover_runs_its_stop_hook_even_across_a_crash() {
    let mut pair = Pair::configured("");
    add_hooks(&pair, &["stop", "fence"], "1m");
    pair.start();
    set_hook(&pair, "fence", "until [ -e go ]; do sleep 0.05; done");
    set_hook(&pair, "stop", "until [ -e go ]; do sleep 0.05; done");
    pair.sandbox.set_link(false);
    let failover = Running::start(
        pair.b
            .command("failover --yes")
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null()),
    );
    until_hook(&pair, "fence beta alpha beta");
    pair.sandbox.set_link(true);
    until_hook(&pair, "stop alpha alpha beta");
    assert_files_fenced(&pair.a);
    pair.a.kill();
    sh(pair.sandbox.top(), "touch go");
    assert_eq!(failover.finish(), Some(0));

    pair.a.start();
    until_hook(&pair, "stop alpha alpha beta");
    pair.a.run("rejoin --yes").exits(0);
    pair.restart();
    assert_eq!(hooks_run(&pair), [""; 0]);
}

#[test]
fn is_primary_answers_any_user_in_silence_with_or_without_a_daemon() {
    let mut pair = Pair::running();
    let top = pair.sandbox.top().to_owned();
    fs::copy(&pair.a.binary, top.join("twinlog")).unwrap();
    sh(&top, "chmod 755 .; chmod 600 twinlog.toml");
    let codes = |pair: &Pair| {
        [&pair.a, &pair.b].map(|node| {
            let mut nobody = command_as(
                &["--reuid=65534", "--regid=65534", "--clear-groups"],
                top.join("twinlog"),
            );
            nobody
                .args(["is-primary", "--node", node.name, "--config"])
                .arg(&node.config);
            let [theirs, roots] = [Outcome::of(&mut nobody), node.run("is-primary")];
            assert_eq!(
                (theirs.code, theirs.stdout + &theirs.stderr),
                (roots.code, String::new())
            );
            roots.code.unwrap()
        })
    };
    assert_eq!(codes(&pair), [0, 3]);
    pair.a.run("switchover --yes").exits(0);
    assert_eq!(codes(&pair), [3, 0]);
    pair.a.stop();
    pair.b.stop();
    assert_eq!(codes(&pair), [3, 0]);
    pair.sandbox.reboot();
    assert_eq!(codes(&pair), [3, 3]);
    pair.start();
    pair.b.until_ready();
    assert_eq!(codes(&pair), [3, 0]);
    pair.b.run("demote --yes").exits(0);
    assert_eq!(codes(&pair), [3, 3]);
    sh(&top, "rm twinlog.toml");
    pair.a.run("is-primary").exits(2).says("--config");
}

#[test]
fn a_user_with_another_id_on_the_backup_is_a_fault_on_both_nodes_and_blocks_a_switchover() {
    let mut pair = Pair::configured("");
    sh(
        pair.sandbox.top(),
        "(cat /etc/passwd; echo shop:x:61235:0::/:/bin/false) >/run/betas-users
        (cat /etc/passwd; echo shop:x:61234:0::/:/bin/false) >/run/users
        mount --bind /run/users /etc/passwd",
    );
    pair.b.wrapper = &[
        "unshare",
        "--mount",
        "sh",
        "-c",
        "mount --bind /run/betas-users /etc/passwd; exec \"$@\"",
        "-",
    ];
    pair.start();
    pair.a.until_ready();
    pair.a.sh("install -o shop /dev/null upload");
    for node in [&pair.a, &pair.b] {
        node.until_blocker("61234");
        node.run("check").exits(3).says("61234");
    }
    pair.a.run("switchover --yes").exits(5).says("61234");
    pair.a.sh("echo 1 >file");
    sh(pair.sandbox.top(), "cat /run/users >/run/betas-users");
    pair.a.until_ready();
    pair.b.until_ready();
    pair.add_to_config("misspelt = 1");
    pair.a.until_logged("check-failed");
}

#[test]
fn a_start_hook_that_hangs_outlasts_neither_its_daemon_nor_a_takeover() {
    let mut pair = Pair::configured("");
    add_hooks(&pair, &["start"], "1h");
    pair.start();
    set_hook(
        &pair,
        "start",
        "[ $TWINLOG_NODE = beta ] || exec flock --no-fork running sleep 1000",
    );
    let is_running =
        |pair: &Pair| sh(pair.sandbox.top(), "flock -n running true || echo yes") == "yes\n";
    pair.a.stop();
    pair.sandbox.reboot();
    pair.a.start();
    until_true("the hook runs", || is_running(&pair));
    pair.a.kill();
    until_true("the hook has ended", || !is_running(&pair));

    pair.a.start();
    until_true("the hook runs again", || is_running(&pair));
    pair.a.wait();
    pair.sandbox.set_link(false);
    pair.b.run("failover --force --yes").exits(0);
    pair.sandbox.set_link(true);
    pair.a.until_problem("fenced", "twinlog rejoin");
    assert_files_fenced(&pair.a);
    assert!(!is_running(&pair));
}

//! `twinlog check`: each fault with its fix, and its exit code.

use std::net::TcpListener;

use nix::sys::signal::Signal;

use super::{assert_fits, names_in, schema};
use rig::pair::{Node, Pair};
use rig::postgres::Databases;
use rig::process::sh;

/// The message of the one finding of `check` that has this result.
#[track_caller]
fn finding(node: &Node, code: i32, check: &str, result: &str) -> String {
    let report = node.run("check --json").exits(code).json();
    assert_eq!(report["ok"], code == 0);
    let mut found = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|one| one["check"] == check && one["result"] == result);
    let first = found
        .next()
        .unwrap_or_else(|| panic!("{check} is not {result}: {report:#}"));
    first["message"].as_str().unwrap().to_owned()
}

#[test]
fn check_names_each_fault_of_a_new_node_and_changes_nothing() {
    let pair = Pair::configured("");
    let a = &pair.a;
    let b = &pair.b;
    let top = pair.sandbox.top();
    sh(top, "rmdir alpha/state beta/tree");
    let text = a
        .run("check")
        .exits(0)
        .says("the daemon of beta is not started yet")
        .stdout;
    assert!(text.starts_with("ok: alpha has no fault"), "{text}");
    assert_fits(&text);
    b.run("check").exits(0);
    assert_eq!(
        [names_in(&a.home), names_in(&b.home)],
        [["tree"], ["state"]]
    );

    for (node, harm, undo, check, fix) in [
        (
            a,
            "chmod 644 twinlog.key",
            "chmod 600 twinlog.key",
            "key",
            "chmod 600",
        ),
        (
            a,
            "mv twinlog.key k",
            "mv k twinlog.key",
            "key",
            "twinlog keygen",
        ),
        (
            a,
            "touch alpha/state",
            "rm alpha/state",
            "state",
            "correct state_dir",
        ),
        (
            b,
            "echo x >beta/state/node.state",
            "rm beta/state/*",
            "state",
            "afresh",
        ),
        (
            a,
            "rmdir alpha/tree",
            "mkdir alpha/tree",
            "directory",
            "mount its disk",
        ),
        (
            b,
            "mkdir -p beta/tree/own",
            "rmdir beta/tree/own",
            "directory",
            "twinlog rejoin",
        ),
        (
            a,
            "mount -t tmpfs -o ro none alpha/tree",
            "umount alpha/tree",
            "directory",
            "read-only",
        ),
        (
            a,
            "mkdir alpha/tree/in; mount -t tmpfs none alpha/tree/in",
            "umount alpha/tree/in",
            "directory",
            "one file system",
        ),
        (
            a,
            "mount --bind /dev/null /dev/fuse; mount -o remount,bind,nodev /dev/fuse",
            "umount /dev/fuse",
            "fuse",
            "modprobe fuse",
        ),
        (
            a,
            "echo 5.4.0 >old; mount --bind old /proc/sys/kernel/osrelease",
            "umount /proc/sys/kernel/osrelease",
            "kernel",
            "5.12",
        ),
    ] {
        sh(top, harm);
        let message = finding(node, 1, check, "fault");
        assert!(message.contains(fix), "{harm}: {message}");
        sh(top, undo);
    }
    let taken = TcpListener::bind(Pair::PRIMARY_ADDRESS).unwrap();
    assert!(finding(a, 1, "daemon", "fault").contains("a free port"));
    drop(taken);
    pair.edit_config("127.0.0.1:7451", "192.0.2.2:7451");
    assert!(finding(a, 4, "peer", "fault").contains("firewall"));
    pair.edit_config("192.0.2.2:7451", "127.0.0.1:7451");
    pair.add_to_config("[hooks]\nstop = ['true']\nstart = ['./absent']");
    assert!(finding(a, 3, "hooks", "fault").contains("the start hook"));
    assert!(finding(a, 3, "hooks", "ok").contains("the stop hook"));
    pair.add_to_config(
        "[alerts.email]\nto = 'root'\nsmtp = 'smtp://127.0.0.1'\nuser = 'u'\npassword_file = 'old'",
    );
    assert!(finding(a, 1, "alerts", "fault").contains("chmod 600"));
    pair.edit_config("[groups.shop]", "[groups.shop]\nwokers = 2");
    a.run("check").exits(2).says("did you mean `workers`");
}

#[test]
fn check_compares_keys_settings_and_owners_with_a_peer() {
    let mut pair = Pair::configured("");
    let top = pair.sandbox.top().to_owned();
    let name_owner = |name| {
        let script = format!(
            "(cat /etc/passwd; echo {name}:x:61234:0::/:/bin/false) >{name}; mount --bind {name} /etc/passwd"
        );
        sh(&top, &script);
    };
    pair.a.sh("touch file; chown 61234 file");
    name_owner("shop");
    // From here on, it has mounts of its own.
    pair.b.wrapper = &["unshare", "--mount"];
    pair.b.start();
    assert!(finding(&pair.a, 0, "peer", "ok").contains("the same key"));
    pair.a.start();
    for check in ["daemon", "clock", "owners", "directory"] {
        finding(&pair.a, 0, check, "ok");
    }
    sh(&top, "umount /etc/passwd");
    name_owner("games2");
    assert!(
        finding(&pair.a, 3, "owners", "fault")
            .contains("user 61234 is games2 here and shop on beta")
    );

    pair.add_to_config("workers = 3");
    assert!(finding(&pair.a, 3, "peer", "fault").contains("another configuration"));
    assert!(finding(&pair.a, 3, "daemon", "fault").contains("restart it"));
    sh(&top, "rm twinlog.key");
    pair.a.run("keygen").exits(0);
    assert!(finding(&pair.a, 4, "peer", "fault").contains("copy the same key"));
    pair.b.stop();
    assert!(finding(&pair.a, 4, "peer", "fault").contains("is not running"));
    pair.a.kill();
    assert!(finding(&pair.a, 1, "directory", "fault").contains("twinlog release"));
}

#[test]
fn check_gives_the_statements_that_make_postgresql_fit() {
    let mut pair = Databases::configured(
        "",
        "CREATE TABLE items (id int); CREATE ROLE clerk LOGIN PASSWORD 'x'",
    );
    let before = schema(&pair.primary);
    assert!(finding(&pair.b, 0, "database", "ok").contains("the first copy"));
    finding(&pair.a, 0, "pg_dump", "ok");
    pair.primary.sql(
        "SELECT pg_create_physical_replication_slot('other' || n) FROM generate_series(1, 9) AS n",
    );
    assert!(finding(&pair.a, 1, "decoding", "fault").contains("SET max_replication_slots = 22"));

    pair.backup.configure("wal_level = replica");
    pair.backup.stop(Signal::SIGINT);
    assert!(finding(&pair.b, 1, "postgres", "fault").contains("start the server"));
    pair.backup.start();
    assert!(finding(&pair.b, 3, "decoding", "fault").contains("SET wal_level = logical"));

    pair.connect_by(&pair.backup.url(), &pair.primary.url(), "");
    assert!(finding(&pair.a, 1, "database", "fault").contains("does not exist"));
    assert!(finding(&pair.b, 1, "database", "fault").contains("has tables of its own"));
    pair.connect_by(
        "postgresql://clerk@127.0.0.1/shop?passfile=absent",
        "host=127.0.0.1 dbname=shop user=clerk password=x",
        "",
    );
    assert!(finding(&pair.b, 1, "config", "fault").contains("chmod 600"));
    assert!(finding(&pair.b, 1, "postgres", "fault").contains("SUPERUSER"));
    assert!(finding(&pair.a, 1, "postgres", "fault").contains("asks for a password"));
    assert_eq!(schema(&pair.primary), before);
}

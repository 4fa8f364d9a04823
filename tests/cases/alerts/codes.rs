//! Each promised code, from its real cause.

use std::fs;

use rig::noise;
use rig::pair::Pair;
use rig::postgres::Databases;
use rig::receivers::{Hook, Journald, MailServer};
use serde_json::{Value, json};

use super::{assert_says, hooked, listed};

#[test]
fn a_deadlock_is_mailed_with_its_holder_and_a_table_that_heals_itself_still_alerts() {
    let schema = "CREATE TABLE items (id int PRIMARY KEY, note text); INSERT INTO items VALUES (0)";
    let mut pair = Databases::configured("commit_mode = 'delayed'\nwork_log_size = '1MiB'", schema);
    let hook = Hook::add(&pair);
    let journald = Journald::start(&pair.sandbox);
    let server = MailServer::start(&pair.sandbox, &["2525:plain"]);
    pair.add_to_config(
        "[alerts.email]\nto = ['ops@example.org']\nfrom = 'twinlog@example.org'\nsmtp = 'smtp://127.0.0.1:2525'",
    );
    pair.start();

    let mut session = pair.primary.session();
    let pid = session.run("SELECT pg_backend_pid()");
    session.run("BEGIN; INSERT INTO items SELECT n, repeat(md5(n::text), 4) FROM generate_series(1, 20000) AS n");
    let holder = format!("pid {pid}, user \"postgres\", application \"import\"");
    let mail = server.until(&holder);
    assert_eq!(
        mail["headers"]["Subject"],
        "[twinlog] error: deadlock (shop on beta)"
    );
    assert_eq!(
        (&mail["sender"], &mail["recipients"]),
        (&json!("twinlog@example.org"), &json!(["ops@example.org"]))
    );
    let alert = hook.until(&pair.b, "deadlock raised");
    assert_says(&alert["message"], &holder);
    assert_eq!(
        alert,
        json!({ "code": "deadlock", "severity": "error", "state": "raised", "node": "beta", "group": "shop",
                "peer": null, "object": null, "message": alert["message"], "time": alert["time"] })
    );
    assert_eq!(listed(&pair.a)["active"], json!([alert]));
    pair.a
        .run("alerts")
        .exits(0)
        .says("1 alert is active")
        .says(&holder);

    session.run("ROLLBACK");
    hook.until(&pair.b, "deadlock cleared");
    assert_says(
        &hook.until(&pair.b, "deadlock-resolved raised")["message"],
        &holder,
    );
    assert!(
        !server
            .until("This is over")
            .to_string()
            .contains("deadlock-resolved")
    );

    pair.backup.tamper("DELETE FROM items");
    pair.primary.sql("UPDATE items SET note = 'new'");
    assert_eq!(
        hook.until(&pair.b, "object-held cleared")["object"],
        "table:public.items"
    );
    let entry = journald.until(&["TWINLOG_CODE=object-held", "TWINLOG_STATE=raised"]);
    let fields = [
        "PRIORITY",
        "TWINLOG_NODE",
        "TWINLOG_GROUP",
        "TWINLOG_OBJECT",
    ];
    assert_eq!(
        fields.map(|name| &entry[name]),
        ["3", "beta", "shop", "table:public.items"]
    );

    pair.primary.sql("CREATE UNLOGGED TABLE scratch (id int)");
    assert_says(
        &hook.until(&pair.a, "unprotected raised")["message"],
        "table:public.scratch",
    );
    pair.primary.sql("DROP TABLE scratch");
    hook.until(&pair.a, "unprotected cleared");
    let story = hook.story(&pair.a).join(", ");
    assert!(
        !story.contains("deadlock"),
        "that was the backup's to alert: {story}"
    );
}

#[test]
fn a_start_and_a_switchover_alert_only_the_change_of_role_and_a_failover_what_it_leaves() {
    let (pair, hook) = hooked("", "");
    pair.a.sh("echo 1 >file");
    pair.a.run("switchover --yes").exits(0);
    for (node, words) in [
        (
            &pair.a,
            "alpha is now a backup of beta, in epoch 2; it was the primary",
        ),
        (
            &pair.b,
            "beta is now the primary, in epoch 2; it was a backup of alpha",
        ),
    ] {
        let alert = hook.until(node, "role-changed raised");
        assert_eq!([&alert["severity"], &alert["message"]], ["warning", words]);
    }
    pair.b.wait();
    let all = listed(&pair.a);
    assert_eq!(
        (&all["active"], all["recent"].as_array().unwrap().len()),
        (&json!([]), 2),
        "{all}"
    );

    pair.sandbox.set_link(false);
    pair.b.sh("echo 2 >file");
    pair.a.run("failover --force --yes").exits(0);
    pair.sandbox.set_link(true);
    for code in ["fenced", "diverged"] {
        let alert = hook.until(&pair.b, &format!("{code} raised"));
        assert_eq!(
            (&alert["severity"], &alert["group"]),
            (&json!("critical"), &Value::Null)
        );
    }
    pair.b.run("rejoin --yes").exits(0);
    hook.until(&pair.b, "fenced cleared");
    hook.until(&pair.b, "diverged cleared");
}

#[test]
fn lag_is_a_problem_of_the_primary_that_names_the_backup() {
    let (pair, hook) = hooked("", "lag = '1s'");
    pair.b.run("pause").exits(0);
    pair.a.sh("echo 1 >file");
    let alert = hook.until(&pair.a, "lag raised");
    assert_eq!([&alert["severity"], &alert["peer"]], ["warning", "beta"]);
    pair.a.run("status").exits(3).says("lag");
    pair.b.run("resume").exits(0);
    pair.a.wait();
    pair.a.run("status").exits(0);
    hook.until(&pair.a, "lag cleared");
}

#[test]
fn an_absent_backup_costs_synchronous_delivery_and_then_the_backlog() {
    let (mut pair, hook) = hooked(
        "delivery = 'sync'\nsync_timeout = '100ms'\njournal_limit = '1MiB'",
        "",
    );
    pair.b.stop();
    fs::write(pair.a.tree.join("file"), noise(3 << 20)).unwrap();
    pair.a.sh("sync file");
    hook.until(&pair.a, "sync-degraded raised");
    hook.until(&pair.a, "journal-limit raised");
    pair.b.start();
    hook.until(&pair.a, "sync-degraded cleared");
    hook.until(&pair.a, "journal-limit cleared");
}

#[test]
fn damage_that_is_mended_at_once_still_alerts() {
    let ((pair, hook), data) = (hooked("", ""), noise(20_000));
    pair.b.run("pause").exits(0);
    fs::write(pair.a.tree.join("file"), &data).unwrap();
    rig::until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    crate::journal::damage(&pair.b, &data);
    pair.b.run("resume").exits(0);
    hook.until(&pair.b, "journal-damaged raised");
    assert_says(
        &hook.until(&pair.b, "journal-damaged cleared")["message"],
        ".journal",
    );
}

#[test]
fn an_object_that_should_be_journaled_is_named() {
    let (pair, hook) = hooked("select = 'entries'\nentries = ['file:*']", "");
    pair.a.sh("echo 1 >file");
    pair.a.run("journal end file:file").exits(0);
    assert_eq!(
        hook.until(&pair.a, "journaling-error raised")["object"],
        "file:file"
    );
    pair.a.run("audit --repair").exits(0);
    hook.until(&pair.a, "journaling-error cleared");
}

#[test]
fn an_audit_names_any_file_as_plain_text_in_every_channel() {
    let mut pair = Pair::configured("auto_repair = false");
    let hook = Hook::add(&pair);
    let journald = Journald::start(&pair.sandbox);
    let server = MailServer::start(&pair.sandbox, &["2525:plain"]);
    pair.add_to_config("[alerts.email]\nto = 'ops@example.org'\nsmtp = 'smtp://localhost:2525'\nevents = ['audit-differences']");
    let write = |tree: &std::path::Path, byte: u8| {
        let name = r#"$'é"\r\nBcc: x@example.org\n.\nPRIORITY=0\e[2J\xff'"#;
        rig::process::sh(
            tree,
            &format!("echo {byte} >{name}; touch -d 2001-01-01 {name}"),
        );
    };
    write(&pair.a.tree, 1);
    pair.start();
    pair.b.beneath(|tree| write(tree, 2));
    pair.a.run("audit --all").exits(3);

    let shown = r#"file:é"\r\nBcc: x@example.org\n.\nPRIORITY=0\u{1b}[2J\xff"#;
    assert_eq!(
        hook.until(&pair.b, "audit-differences raised")["object"],
        shown
    );
    let entry = journald.until(&["TWINLOG_CODE=audit-differences"]);
    assert_eq!([&entry["TWINLOG_OBJECT"], &entry["PRIORITY"]], [shown, "3"]);
    let mail = server.until(shown);
    assert_says(&mail["headers"]["Subject"], shown);
    assert_eq!(
        (&mail["headers"]["Bcc"], &mail["recipients"]),
        (&Value::Null, &json!(["ops@example.org"]))
    );
    pair.a.run("alerts").exits(0).says(shown);

    pair.a.run("audit --repair").exits(0);
    hook.until(&pair.b, "audit-differences cleared");
}

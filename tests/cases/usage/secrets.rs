//! What other users of a machine must not get at.

use std::fs;

use super::add_directories;
use rig::pair::Pair;
use rig::postgres::Databases;
use rig::process::{Outcome, command_as, sh};

const NOBODY: &[&str] = &["--reuid=65534", "--regid=65534", "--clear-groups"];

#[test]
fn the_key_the_socket_and_the_journal_are_closed_to_other_users() {
    let mut pair = Pair::configured("");
    pair.a.start();
    let top = pair.sandbox.top();
    // The checkout may be out of that user's reach.
    sh(
        top,
        &format!(
            "install -m 755 {} twinlog",
            rig::process::binary().display()
        ),
    );
    let as_nobody = |script: &str| {
        Outcome::of(
            command_as(NOBODY, "sh")
                .args(["-c", script])
                .current_dir(top),
        )
    };
    as_nobody("cat twinlog.key")
        .exits(1)
        .says("Permission denied");
    as_nobody("ls alpha/state/groups/shop")
        .exits(2)
        .says("Permission denied");
    for command in ["status", "pause", "uninstall --yes"] {
        as_nobody(&format!(
            "./twinlog {command} --config twinlog.toml --node alpha"
        ))
        .exits(4)
        .says("run this as root");
    }
    pair.a.run("status").exits(3);
}

#[test]
fn no_form_of_a_password_is_printed_logged_or_put_in_a_programs_arguments() {
    const SECRET: &str = "hunter2";
    let mut pair = Databases::configured("", "CREATE TABLE items (id int PRIMARY KEY)");
    for server in [&pair.primary, &pair.backup] {
        server.admin(&format!("ALTER ROLE postgres PASSWORD '{SECRET}@'"));
    }
    // The pg_dump that twinlog runs notes its arguments.
    let programs = rig::postgres::programs();
    let top = pair.sandbox.top().to_owned();
    let script = format!(
        r#"mkdir real; mount --bind {0}/.. real; touch arguments; chmod 666 arguments
           printf '#!/bin/sh\necho "$@" >>%s\nexec %s "$@"\n' $PWD/arguments $PWD/real/bin/pg_dump >pg_dump
           chmod 755 pg_dump; mount --bind pg_dump {0}/pg_dump"#,
        programs.display()
    );
    sh(&top, &format!("chmod 600 twinlog.toml; {script}"));

    let mut said = String::new();
    let mut hear = |outcome: Outcome| said += &(outcome.stdout + &outcome.stderr);
    let keywords = format!("host=127.0.0.1 port=5433 dbname=shop user=postgres password={SECRET}@");
    for wrong in [
        format!("postgresql://postgres:{SECRET}@127.0.0.1/shop"),
        format!("postgresql://postgres:{SECRET}@127.0.0.1:1/shop"),
        format!("postgresql://127.0.0.1/shop?user=postgres&password={SECRET}"),
        format!("postgresql://postgres:1/{SECRET}@127.0.0.1/shop"),
        format!("postgresql://postgres:1?{SECRET}=@127.0.0.1/shop"),
        format!("mysql://postgres:{SECRET}@127.0.0.1/shop"),
        format!("dbname=shop password=my {SECRET}"),
    ] {
        pair.connect_by(&wrong, &keywords, "");
        let outcome = pair.a.run("check --json");
        assert!(matches!(outcome.code, Some(1 | 2)), "{outcome:?}");
        hear(outcome);
    }
    pair.connect_by(
        &format!("postgresql://postgres:{SECRET}%40@127.0.0.1/shop"),
        &keywords,
        "",
    );
    add_directories(&pair);
    pair.start();
    for command in ["status", "check", "history", "uninstall --dry-run"] {
        for node in [&pair.a, &pair.b] {
            hear(node.run(&format!("{command} --json")).exits(0));
        }
    }
    pair.primary.admin("ALTER ROLE postgres PASSWORD 'changed'");
    pair.primary
        .admin("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'shop'");
    pair.a.until_logged("password authentication failed");
    hear(pair.a.run("status"));

    let arguments = fs::read_to_string(top.join("arguments")).unwrap();
    assert!(arguments.contains("--snapshot="));
    for text in [said, arguments, pair.a.log(), pair.b.log()] {
        assert!(!text.contains(SECRET), "{text}");
    }
}

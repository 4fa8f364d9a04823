//! A rehearsal runs real programs on a clone, and leaves the pair as it was.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rig::ledger::PATHS;
use rig::postgres::{Databases, programs};
use rig::process::{Outcome, Running, sh};
use rig::until_true;
use serde_json::Value;

use super::assert_no_clone_is_left;

fn rehearse(pair: &Databases, script: &str) -> Command {
    let mut command = pair.b.command("rehearse --json");
    command
        .args(["--", "bash", "-euc", script])
        .env("PROGRAMS", programs())
        .env("TREE", &pair.b.tree);
    command
}

#[test]
fn pgbench_and_git_write_to_the_clone_and_nothing_is_left_however_it_ends() {
    let mut pair = Databases::configured(PATHS, "");
    pair.edit_config("'beta/state'", "'beta/state', http = '127.0.0.1:8002'");
    pair.primary.fill_small_pgbench();
    pair.a.sh("git init -q repository; cd repository; git -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m first");
    pair.start();
    assert_eq!(pair.b.status()["last_rehearsal"], Value::Null);

    let application = r#"
        [ "$TWINLOG_CLONE_PATH" = "$TREE" ]
        cd "$TREE/repository"
        git -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m drill
        [ "$(git rev-list --count HEAD)" = 2 ]
        as() { setpriv --reuid=postgres --regid=postgres --init-groups "$PROGRAMS/$1" "${@:2}"; }
        as pgbench -n -t20
        [ "$(as psql -XAt -d "$TWINLOG_CLONE_POSTGRES" -c 'SELECT count(*) FROM pgbench_history')" = 20 ]
        setsid sleep 1234567 &"#;
    let result = Outcome::of(&mut rehearse(&pair, application))
        .exits(0)
        .says("20/20")
        .json();
    assert_eq!(result["passed"], true);
    assert_eq!(
        sh(
            pair.sandbox.top(),
            "grep -las 'sleep.123456[7]' /proc/[0-9]*/cmdline || true"
        ),
        ""
    );
    assert_eq!(pair.b.status()["last_rehearsal"]["passed"], true);
    assert_no_clone_is_left(&pair.b, &pair.backup);

    Outcome::of(&mut rehearse(&pair, "rm -r \"$TREE\"/*; exit 7")).exits(1);
    let failed = pair.b.status()["last_rehearsal"].take();
    assert_eq!(failed["passed"], false);
    pair.b
        .run("status")
        .exits(0)
        .says("the last rehearsal failed");
    let metrics = sh(
        pair.sandbox.top(),
        r"exec 3<>/dev/tcp/127.0.0.1/8002; printf 'GET /metrics HTTP/1.1\r\n\r\n' >&3; cat <&3",
    );
    assert!(
        metrics.contains("twinlog_last_rehearsal_passed{node=\"beta\"} 0"),
        "{metrics}"
    );

    // Ctrl-C comes while the clone is being built, and then while the program runs.
    let sign = pair.sandbox.top().join("running");
    let is_building = || {
        !pair
            .backup
            .admin("SELECT 1 FROM pg_database WHERE datname LIKE 'twinlog%'")
            .is_empty()
    };
    for has_got_there in [&is_building as &dyn Fn() -> bool, &|| sign.exists()] {
        let mut command = rehearse(&pair, &format!("touch {}; sleep 600", sign.display()));
        let running = Running::start(
            command
                .process_group(0)
                .stdout(Stdio::null())
                .stderr(Stdio::null()),
        );
        until_true("it is under way", has_got_there);
        killpg(Pid::from_raw(running.0.id().cast_signed()), Signal::SIGINT).unwrap();
        assert_eq!(running.finish(), Some(1));
        assert_no_clone_is_left(&pair.b, &pair.backup);
    }

    pair.assert_equal_by_journal();
    pair.pair.assert_equal_by_journal();
    assert_eq!(pair.backup.sql("SELECT count(*) FROM pgbench_history"), "0");
    pair.restart();
    assert_eq!(pair.b.status()["last_rehearsal"], failed);
}

//! Alerts across restarts, failing disks and a failing command.

use std::fs;

use rig::disk::memory_disk;
use rig::pair::Pair;
use rig::process::sh;
use rig::receivers::Hook;
use rig::until_true;
use serde_json::json;

use super::{assert_says, hooked, listed, pause_and_resume};

#[test]
fn an_alert_is_raised_once_and_cleared_once_however_often_its_daemon_restarts() {
    let mut pair = Pair::configured("journal_limit = '2GiB'");
    let hook = Hook::add(&pair);
    pair.a.start();
    pair.edit_config("2GiB", "3GiB");
    pair.b.start();
    hook.until(&pair.a, "config-mismatch raised");
    pair.b.stop();
    assert_eq!(hook.until(&pair.a, "peer-lost raised")["peer"], "beta");
    let before = listed(&pair.a);
    assert_eq!(before["unreachable"], json!(["beta"]));

    pair.a.stop();
    pair.a.run("alerts").exits(4);
    pair.a.start();
    pair.a.kill();
    pair.a.start();
    assert_eq!(listed(&pair.a)["recent"], before["recent"]);
    pair.b.start();
    hook.until(&pair.a, "config-mismatch cleared");
    hook.until(&pair.a, "peer-lost cleared");
    assert_eq!(hook.story(&pair.a).len(), 4, "{:?}", hook.story(&pair.a));
}

#[test]
fn a_hanging_command_holds_up_nothing_and_gets_its_alerts_in_order_after_a_restart() {
    let (mut pair, hook) = hooked("", "timeout = '1h'");
    hook.set_first("echo $$ >../hanging; while [ -e first ]; do sleep 1; done");
    pause_and_resume(&pair.b);
    let pid = rig::until("the command hangs", || {
        fs::read_to_string(pair.sandbox.top().join("hanging"))
            .ok()?
            .trim()
            .parse::<u32>()
            .ok()
    });
    pair.a.sh("echo 1 >file");
    pair.assert_equal();
    pair.b.stop();
    until_true("the command is killed", || {
        !fs::exists(format!("/proc/{pid}/cwd")).unwrap_or(false)
    });

    pair.edit_config("'1h'", "'100ms'");
    pair.b.start();
    until_true("status shows the failure", || {
        pair.b.run("status").stdout.contains("command-failed")
    });
    pair.b
        .run("alerts")
        .exits(0)
        .says("with 2 unsent")
        .says("was killed");
    pair.b.stop();

    pair.edit_config("'100ms'", "'1h'");
    hook.set_first("");
    pair.b.start();
    hook.until(&pair.b, "paused cleared");
    assert_eq!(hook.story(&pair.b), ["paused raised", "paused cleared"]);
    until_true("the failure is over", || {
        !pair.b.run("status").stdout.contains("command-failed")
    });
}

#[test]
fn a_damaged_file_or_a_full_disk_silences_nothing() {
    let mut pair = Pair::configured("");
    let hook = Hook::add(&pair);
    memory_disk(&pair.a.state, 8);
    fs::write(pair.a.state.join("alerts.state"), "damaged").unwrap();
    pair.start();
    pair.a.until_logged("earlier alerts are forgotten");

    sh(&pair.a.state, "! cat /dev/zero >filler");
    pair.b.stop();
    assert_says(&hook.until(&pair.a, "peer-lost raised")["message"], "beta");
    pair.a.until_logged("alerts go on");
}

//! A daemon is killed while the kernel waits for a page, on its behalf, that waits for the daemon.

use std::fs;

use rig::pair::Pair;
use rig::process::{Outcome, Running, sh, shell};
use rig::slow_disk::SlowDisk;
use rig::until_true;

use super::{UNIT, supervise};

/// `outside` is a way around the mount to `file`.
fn pair_with_a_way_around() -> Pair {
    let pair = Pair::configured("");
    sh(
        pair.sandbox.top(),
        "echo first >alpha/tree/file; ln alpha/tree/file outside",
    );
    pair
}

/// Returns the reader whose page is in the way.
fn kill_amid_the_wait(pair: &Pair, daemon: u32) -> Running {
    let top = pair.sandbox.top();
    let disk = SlowDisk::attach(daemon, "pread64", &[pair.a.tree.join("file")], top);
    let reader = Running::start(&mut shell(top, "cat alpha/tree/file >read 2>&1"));
    until_true("the read has reached the disk", || disk.has_call_on("file"));
    sh(top, "echo FIRST 1<>outside");
    let waiting = format!(
        "grep -qs ^folio_wait /proc/{daemon}/task/*/wchan \
         $(cat /proc/{daemon}/task/*/children | xargs -r printf '/proc/%s/wchan ')"
    );
    until_true("the kernel is told to drop the page", || {
        Outcome::of(&mut shell(top, &waiting)).code == Some(0)
    });
    sh(top, &format!("kill -KILL {daemon}"));
    reader
}

#[test]
fn the_next_daemon_answers_the_call() {
    let mut pair = pair_with_a_way_around();
    let systemd = supervise(&mut pair);
    let pid = systemd.property(UNIT, "MainPID");
    let config = pair.a.config.display();
    let outer_pid = sh(
        pair.sandbox.top(),
        &format!(
            "grep -lsz '={config}$' $(pgrep -fx '/usr/bin/twinlog run' | xargs printf '/proc/%s/environ ') | cut -d / -f 3"
        ),
    );
    let reader = kill_amid_the_wait(&pair, outer_pid.trim().parse().unwrap());
    systemd.until_replaced(UNIT, &pid);
    assert_eq!(reader.finish(), Some(0));
    let read = fs::read_to_string(pair.sandbox.top().join("read"));
    assert_eq!(read.unwrap(), "FIRST\n");
    pair.assert_equal();
}

#[test]
fn with_no_systemd_the_next_daemon_ends_the_call_and_starts() {
    let mut pair = pair_with_a_way_around();
    pair.start();
    let daemon = pair.a.daemon().0.id();
    let reader = kill_amid_the_wait(&pair, daemon);
    until_true("the daemon has ended", || {
        pair.a.daemon().exited().is_some()
    });
    pair.a.abandon();
    pair.a.start();
    reader.finish();
    assert_eq!(pair.a.sh("cat file"), "FIRST\n");
    pair.assert_equal();
}

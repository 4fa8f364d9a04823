//! One file is spilled, resynced and activated while the others go on.

use std::path::PathBuf;

use rig::pair::{Node, Pair};
use rig::process::{Running, sh};
use rig::scribbler::Scribbler;
use rig::{until, until_true};

fn with_large_file(settings: &str) -> Pair {
    let mut pair = Pair::configured(settings);
    pair.a.sh("head -c 32M /dev/urandom >large");
    pair.start();
    pair
}

#[track_caller]
fn assert_others_arrive(pair: &Pair) {
    let text = pair.a.sh("date +%N | tee other");
    until_true("another file has arrived", || {
        pair.b.sh("cat other || true") == text
    });
}

#[track_caller]
pub(super) fn until_segments(node: &Node, count: usize) -> Vec<PathBuf> {
    until("the queue has grown", || {
        Some(node.spill_segments()).filter(|all| all.len() >= count)
    })
}

/// Runs `activate`, while changes keep coming. The oldest segment must go while a newer one that
/// was begun after the command is there.
#[track_caller]
pub(super) fn activate_and_watch_segments(node: &Node, object: &str) {
    let before = node.spill_segments();
    let queue = before[0].parent().unwrap().to_owned();
    let mut activate = Running::start(
        node.command(&format!("activate {object}"))
            .stdout(std::process::Stdio::null()),
    );
    let mut has_overlapped = false;
    while activate.exited().is_none() {
        let names = std::fs::read_dir(&queue).into_iter().flatten().flatten();
        let now = Vec::from_iter(names.map(|entry| entry.path()));
        has_overlapped |= !now.contains(&before[0]) && now.iter().max() > before.last();
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_eq!(activate.finish(), Some(0));
    assert!(has_overlapped);
    assert_eq!(node.spill_segments(), [] as [PathBuf; 0]);
}

#[test]
fn a_file_under_random_writes_is_spilled_activated_and_resynced_while_others_arrive() {
    let pair = with_large_file("spill_segment_size = '16KiB'");
    let writes = Scribbler::start(&pair.a.tree.join("large"));
    pair.a
        .run("spill file:large")
        .exits(0)
        .says("spilling on beta");
    let frozen = pair.b.sh("cksum <large");
    until_segments(&pair.b, 200);
    pair.a.sh("ln large link");
    assert_others_arrive(&pair);
    assert_eq!(pair.b.sh("cksum <link"), frozen);
    assert_eq!(pair.a.standing("file:large"), "shop spilling");
    pair.a.until_problem("object-spilled", "file:large");
    activate_and_watch_segments(&pair.b, "file:large");

    pair.b.run("spill file:large").exits(0);
    pair.b.beneath(|tree| {
        sh(
            tree,
            "dd if=/dev/zero of=large bs=1M seek=3 count=2 conv=notrunc status=none",
        )
    });
    pair.b
        .run("resync file:large")
        .exits(0)
        .says("active on beta");
    pair.b.run("activate file:large").exits(0);
    drop(writes);
    pair.assert_equal();
    assert_eq!(pair.b.log().matches("needs a copy of files").count(), 1);
}

#[test]
fn a_spill_does_not_pass_to_the_files_that_get_its_ids_after_a_crash() {
    let mut pair = Pair::configured("");
    pair.start();
    pair.a.sh("mkdir frozen others");
    pair.a
        .sh("for n in $(seq 20); do echo f$n >frozen/$n; echo o$n >others/$n; done");
    pair.a.wait();
    pair.b.run("spill file:frozen").exits(0);
    pair.a.kill();
    pair.a.start();
    pair.b.run("refresh").exits(0);
    assert_eq!(pair.b.sh("cat others/*"), pair.a.sh("cat others/*"));
    pair.b.run("activate file:frozen").exits(0);
    pair.assert_equal();
}

/// Opening a pipe would wait for its other end, and a switchover for that.
#[test]
fn a_copy_of_a_file_whose_id_a_pipe_has_got_after_a_crash_holds_nothing_up() {
    let mut pair = Pair::running();
    pair.a.sh("echo x >file");
    pair.a.wait();
    pair.b.run("spill --discard --yes file:file").exits(0);
    pair.b.stop();
    // The copy begins while this backlog keeps the backup from learning of the crash.
    pair.a.sh("head -c 200M /dev/urandom >file");
    pair.a.kill();
    pair.b.start();
    pair.b.run("activate file:file");
    pair.a.tamper("rm file; mkfifo pipe");
    pair.a.start();
    pair.assert_equal();
    pair.a.run("switchover --yes").exits(0);
}

#[test]
fn a_deleted_queue_that_a_power_cut_brings_back_is_not_taken_for_the_next_one() {
    let mut pair = Pair::running();
    pair.a.sh("echo first >file");
    pair.b.run("spill file:file").exits(0);
    pair.a.sh("echo stale 1<>file");
    pair.b.run("refresh");
    let queue = until_segments(&pair.b, 1)[0]
        .parent()
        .unwrap()
        .display()
        .to_string();
    sh(&pair.b.home, &format!("cp -a {queue} deleted"));
    pair.b.run("activate file:file").exits(0);
    pair.a.sh("echo fresh 1<>file");
    pair.a.wait();

    pair.b.run("spill file:file").exits(0);
    pair.b.kill();
    sh(&pair.b.home, &format!("mv -T deleted {queue}"));
    pair.b.start();
    pair.b.run("activate file:file").exits(0);
    assert_eq!(pair.b.sh("cat file"), pair.a.sh("cat file"));
    pair.assert_equal();
}

#[test]
fn either_daemon_may_be_killed_in_each_state_of_a_file() {
    let mut pair = with_large_file("spill_segment_size = '16KiB'\ncopy_rate = '64MiB'");
    let writes = Scribbler::start(&pair.a.tree.join("large"));
    for kills_primary in [false, true] {
        for (command, state) in [
            ("spill", "spilling"),
            ("activate", "catching-up"),
            ("resync", "syncing"),
        ] {
            pair.b.run("spill file:large").exits(0);
            until_segments(&pair.b, 50);
            let mut quiet = pair.b.command(&format!("{command} file:large"));
            let mut running = Running::start(
                quiet
                    .stdout(std::process::Stdio::null())
                    .stderr(std::process::Stdio::null()),
            );
            until_true("it is in that state, or past it", || {
                pair.b.object("file:large")["state"] == state || running.exited().is_some()
            });
            let node = if kills_primary {
                &mut pair.a
            } else {
                &mut pair.b
            };
            node.kill();
            node.start();
            running.finish();
            if command == "spill" {
                assert_others_arrive(&pair);
                assert_eq!(pair.a.standing("file:large"), "shop spilling");
                pair.a.run("activate file:large").exits(0);
            }
            pair.a.wait();
            assert_eq!(pair.a.audit("file:large", 0), [""; 0]);
        }
    }
    drop(writes);
    pair.assert_equal();
    assert!(!pair.b.log().contains("found different"));
}

#[test]
fn a_discard_asks_first_and_a_queue_past_its_limit_gives_way_to_a_resync() {
    let pair = with_large_file("spill_limit = '1MiB'");
    pair.b.run("pause").exits(0);
    pair.a.sh("echo lost >>large");
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    pair.a
        .run("spill file:large --discard")
        .exits(5)
        .says("--yes");
    pair.a.run("spill file:large --discard --dry-run").exits(0);
    assert_eq!(pair.a.standing("file:large"), "shop active");
    pair.a.run("spill file:large --discard --yes").exits(0);
    pair.b.run("resume").exits(0);
    assert_others_arrive(&pair);
    assert_eq!(pair.b.sh("stat -c %s large"), format!("{}\n", 32 << 20));
    pair.a.run("activate file:large").exits(0);
    pair.assert_equal();

    pair.a.run("spill file:large").exits(0);
    pair.a.sh("head -c 4M /dev/urandom >>large");
    assert_others_arrive(&pair);
    pair.a.until_problem("object-spilled", "spill_limit");
    assert_eq!(pair.b.spill_segments().len(), 0);
    pair.a.run("activate file:large").exits(0);
    pair.assert_equal();
    pair.a
        .run("spill file:nowhere")
        .exits(2)
        .says("no replicated object");
}

#[test]
fn a_backup_that_is_killed_at_any_moment_of_a_resync_converges() {
    let mut pair = with_large_file("");
    let mut rng = rig::seeded();
    for round in 0..8 {
        pair.b.run("spill file:large --discard --yes").exits(0);
        pair.a.sh(&format!(
            "dd if=/dev/urandom of=large bs=1M seek={round} count=4 conv=notrunc status=none"
        ));
        let old = pair.b.sh("cksum <large");
        let new = pair.a.sh("cksum <large");
        let written = |pair: &Pair| {
            pair.b
                .tree
                .join("large")
                .metadata()
                .unwrap()
                .modified()
                .unwrap()
        };
        let before = written(&pair);
        let resync = Running::start(
            pair.b
                .command("resync file:large")
                .stdout(std::process::Stdio::null())
                .stderr(std::process::Stdio::null()),
        );
        if round % 2 == 0 {
            // The copy is in place, and is about to be recorded as done.
            while written(&pair) == before {}
        } else {
            super::crashes::let_run(&mut rng, 300);
        }
        pair.b.kill();
        resync.finish();
        assert!(
            [old, new].contains(&pair.b.sh("cksum <large")),
            "the copy is half written"
        );
        pair.a.sh("echo more >>large");
        pair.b.start();
        pair.b.run("activate file:large").exits(0);
        pair.assert_equal();
    }
}

//! Whatever goes around the primary's mount or a backup's fence is copied or undone, and is named.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use nix::sys::signal::Signal;
use rig::disk::{Disk, FileSystem};
use rig::pair::{Node, Pair};
use rig::process::{Running, sh, shell};
use rig::until_true;

/// A shell that has run `first`, and runs whatever it is told later.
pub(crate) struct Shell(Running);

impl Shell {
    pub(crate) fn start(directory: &Path, through: &str, first: &str) -> Self {
        let script = format!("exec {through} bash -eu");
        let mut command = shell(directory, &script);
        let mut shell = Self(Running::start(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()),
        ));
        shell.run(first);
        shell
    }

    /// Returns when that is done.
    #[track_caller]
    pub(crate) fn run(&mut self, script: &str) {
        let child = &mut self.0.0;
        writeln!(child.stdin.as_ref().unwrap(), "{script}\nprintf .").unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    }

    pub(crate) fn name(&self) -> String {
        format!("process {} (bash)", self.0.0.id())
    }
}

/// Waits for a problem or a notice.
#[track_caller]
pub(crate) fn until_said(node: &Node, text: &str) {
    until_true(&format!("{} says {text:?}", node.name), || {
        node.status().to_string().contains(text)
    });
}

/// With no command that would make the daemons look.
#[track_caller]
fn until_holds(node: &Node, name: &str, content: &str) {
    until_true(&format!("{name} on {} is {content:?}", node.name), || {
        fs::read_to_string(node.tree.join(name)).unwrap_or_default() == content
    });
}

/// The content of each saved copy of a file, oldest first.
pub(crate) fn saved(node: &Node, cause: &str, name: &str) -> String {
    let script = format!("cat saved/*-{cause}/shop/files/{name} 2>/dev/null || true");
    sh(&node.state, &script)
}

#[test]
fn a_container_from_before_the_daemon_and_a_link_from_outside_are_copied_and_named() {
    let mut pair = Pair::configured("");
    // btrfs takes no mark by way of a subvolume.
    let _disk = Disk::with(FileSystem::Btrfs, &pair.a.home, 128);
    sh(
        &pair.a.home,
        "btrfs -q subvolume create sub; mkdir -p sub/tree/d; echo old >sub/tree/linked; mount --bind sub .",
    );
    let mut container = Shell::start(&pair.a.home, "unshare -m", "mount --bind tree tree");
    pair.start();
    // The kernel now remembers that there is no such name.
    assert!(!pair.a.tree.join("d/new").exists());

    container.run("echo unseen >tree/d/new");
    until_holds(&pair.b, "d/new", "unseen\n");
    until_said(&pair.a, &format!("was changed by {}", container.name()));
    assert_eq!(pair.a.sh("cat d/new"), "unseen\n");

    // The application's own write gives the file a change time that hides the other one.
    container.run("umount tree; ln tree/linked outside");
    pair.a.wait();
    container.run("printf O 1<>outside");
    pair.a.sh("echo more >>linked");
    until_holds(&pair.b, "linked", "Old\nmore\n");
    container.run("rm outside; mv tree/d tree/e; chmod 700 tree/e");
    pair.assert_equal();
    assert!(saved(&pair.b, "replaced", "linked").starts_with("old\n"));
}

#[test]
fn what_the_mount_cuts_off_is_named_and_a_loop_devices_writes_are_copied() {
    let mut pair = Pair::configured("");
    pair.a.sh("truncate -s 1M image; touch lock; mkfifo pipe");
    let listen = "import socket, time; s = socket.socket(socket.AF_UNIX); s.bind('tree/socket'); time.sleep(600)";
    let listener = Running::start(&mut shell(
        &pair.a.home,
        &format!("exec python3 -c \"{listen}\""),
    ));
    until_true("it listens", || pair.a.tree.join("socket").exists());
    let mut locker = Shell::start(&pair.a.home, "", "exec 7<tree/lock; flock 7");
    let piper = Shell::start(&pair.a.home, "", "exec 7<>tree/pipe");
    let attach = "device=$(losetup -f --show tree/image); exec 7<>$device; losetup -d $device";
    // The device goes with its last user, however the test ends.
    let mut user = Shell::start(&pair.a.home, "", attach);
    pair.a.start();
    pair.b.start();

    let lock = pair.a.tree.join("lock");
    let locked = format!("{} has {} locked", locker.name(), lock.display());
    pair.a.until_problem("unprotected", &locked);
    pair.a.until_problem("unprotected", &piper.name());
    drop(piper);
    locker.run("flock -u 7");
    let message = pair.a.until_problem("unprotected", "listens on");
    assert!(message.contains(&format!("process {}", listener.0.id())));
    drop(listener);
    pair.a
        .until_problem("unprotected", "the loop device /dev/loop");
    pair.a.run("switchover --yes").exits(5).says("loop device");

    user.run("echo unseen >&7; sync $device");
    drop(user);
    pair.assert_equal();
    assert_eq!(pair.b.sh("head -1 image"), "unseen\n");

    // A reader may take its lock at any time.
    locker.run("flock 7");
    pair.a.until_problem("unprotected", &locked);
}

#[test]
fn what_a_watcher_has_open_in_order_to_look_at_it_is_no_way_around() {
    let mut pair = Pair::configured("");
    pair.a.sh("mkdir d; mkfifo pipe");
    let hold = |first: &str| {
        let script = format!(
            "exec python3 -c \"import ctypes, os, time; {first}; os.open('tree/pipe', os.O_PATH); \
             os.open('tree/d', os.O_PATH); open(f'ready-{{os.getpid()}}', 'w'); time.sleep(600)\""
        );
        let holder = Running::start(&mut shell(&pair.a.home, &script));
        let ready = pair.a.home.join(format!("ready-{}", holder.0.id()));
        until_true("it has them open", || ready.exists());
        holder
    };
    let watcher = hold("assert ctypes.CDLL(None).fanotify_init(0, 0) > 0");
    let application = hold("pass");
    pair.a.start();
    pair.b.start();

    let directory = pair.a.tree.join("d");
    let message = (pair.a).until_problem("unprotected", &format!("{} open", directory.display()));
    assert!(message.contains(&format!("process {} ", application.0.id())));
    assert!(!message.contains(&format!("process {} ", watcher.0.id())));
    drop(application);
    pair.assert_equal();
}

#[test]
fn daemons_that_watch_one_file_system_do_not_take_each_other_for_a_way_around() {
    let pair = Pair::running();
    pair.a.sh("touch file");
    // The backup's watcher looks at each directory that the primary's daemon makes.
    let churn = "while :; do mkdir d{1..300}; touch d{1..300}/file; rm -r d*; done";
    let _churn = Running::start(&mut shell(&pair.a.tree, churn));
    for _ in 0..rig::sized(100, 2000) {
        // After a foreign open, `wait` has the primary search for holders.
        pair.a.beneath(|tree| fs::read(tree.join("file")).unwrap());
        pair.a.wait();
    }
    assert!(!pair.a.log().contains("unprotected"));
}

#[test]
fn a_mapping_by_a_way_around_and_a_mount_within_are_named() {
    let mut pair = Pair::configured("");
    rig::disk::memory_disk(&pair.a.home, 64);
    sh(&pair.a.home, "mkdir tree");
    pair.start();
    pair.a.sh("echo 000 >file; mkdir d");
    pair.a.wait();
    let mapping = (pair.a).beneath(|tree| rig::mapping::Mapping::of(&tree.join("file")));
    mapping.store(0, b"one");
    pair.a.until_problem("unprotected", "file mapped");
    drop(mapping);
    until_holds(&pair.b, "file", "one\n");

    sh(&pair.a.home, "mount -o remount,bind,noexec \"$PWD\"");
    until_true("the mount has the new flag of its disk", || {
        pair.a.sh("findmnt -no OPTIONS .").contains("noexec")
    });

    pair.a.sh("mount -t tmpfs none d");
    pair.a
        .until_problem("unprotected", "is a mount point within");
    pair.a.sh("umount d");
    pair.assert_equal();

    let mapping = (pair.b).beneath(|tree| rig::mapping::Mapping::of(&tree.join("file")));
    mapping.store(0, b"two");
    pair.b.until_problem("backup-changed", "file mapped");
    drop(mapping);
    until_holds(&pair.b, "file", "one\n");
    assert_eq!(saved(&pair.b, "stray", "file"), "two\n");
}

#[test]
fn a_daemon_whose_mount_nobody_else_sees_says_so() {
    let mut pair = Pair::configured("");
    pair.a.wrapper = &["unshare", "-m"];
    pair.a.start();
    pair.a.wrapper = &[];
    pair.b.start();
    pair.a
        .until_problem("unprotected", "mount namespace of its own");
    pair.a.sh("echo unseen >file");
    until_holds(&pair.b, "file", "unseen\n");
    pair.a.run("status").exits(3);
}

#[test]
fn a_stray_write_on_a_backup_is_saved_and_undone_before_a_switchover() {
    let mut pair = Pair::configured("");
    let mut stray = Shell::start(&pair.b.tree, "", ":");
    pair.start();
    // Twenty levels of these are longer than any path may be.
    let descend = "for _ in {1..20}; do name=$(printf %0250d 0); mkdir -p $name; cd -P $name; done";
    pair.a.sh(&format!(
        "echo right | tee file >gone; {descend}; echo right >deep"
    ));
    pair.a.wait();

    stray.run(&format!("({descend}; echo wrong >deep; echo mine >added)"));
    until_said(&pair.b, "someone else has changed");
    pair.a.wait();
    assert_eq!(pair.b.sh(&format!("{descend}; cat ./*")), "right\n",);
    assert_eq!(
        sh(&pair.b.state, "cat saved/*/shop/too-deep/*/{added,deep}"),
        "mine\nwrong\n"
    );
    pair.a.sh("rm -r 0*");
    pair.a.wait();

    stray.run("echo wrong >file; rm gone; mkdir d; echo mine >d/added; cd /");
    pair.a.run("switchover --yes").exits(0);
    assert!(pair.b.log().contains(&stray.name()));
    assert_eq!(pair.b.sh("ls; cat ./*"), "file\ngone\nright\nright\n");
    assert_eq!(saved(&pair.b, "stray", "{file,d/added}"), "wrong\nmine\n");
    std::mem::swap(&mut pair.a, &mut pair.b);
    pair.assert_equal();
}

#[test]
fn a_pipe_or_a_device_that_is_used_on_a_backup_has_not_changed() {
    let mut pair = Pair::configured("");
    let mut stray = Shell::start(&pair.b.tree, "", ":");
    pair.start();
    pair.a.sh("mkfifo pipe; mknod null c 1 3");
    pair.a.wait();

    // A read-only mount allows both.
    pair.b.sh("echo word 1<>pipe; echo word >null");
    assert_eq!(pair.b.audit("--all", 0), [""; 0]);
    assert!(!pair.b.log().contains("someone else has changed"));

    stray.run("touch -m -d @5 pipe");
    until_said(&pair.b, "file:pipe was changed");
    pair.assert_equal();
}

#[test]
fn with_no_mark_scans_find_the_same() {
    let mut pair = Pair::configured("");
    // File handles cannot be opened without it.
    let unwatched = &["setpriv", "--bounding-set=-dac_read_search"];
    pair.a.wrapper = unwatched;
    pair.b.wrapper = unwatched;
    pair.start();
    until_said(&pair.a, "unwatched");
    pair.a.sh("echo old | tee one two >three");
    pair.a.wait();

    pair.a.tamper("echo new >one");
    until_holds(&pair.b, "one", "new\n");
    pair.a.wait();
    pair.a.tamper("printf O 1<>two");
    pair.a.sh("echo more >>two");
    pair.assert_equal();

    pair.b.tamper("echo wrong >three");
    pair.a.run("switchover --yes").exits(0);
    assert_eq!(pair.b.sh("cat three"), "old\n");
    assert_eq!(saved(&pair.b, "stray", "three"), "wrong\n");
}

#[test]
fn events_that_are_lost_cost_a_scan_and_hide_nothing() {
    let mut pair = Pair::configured("");
    for node in [&pair.a, &pair.b] {
        rig::disk::memory_disk(&node.home, 64);
        sh(&node.home, "mkdir tree other");
    }
    pair.a.sh("echo old | tee idle >busy");
    pair.start();
    let limit = fs::read_to_string("/proc/sys/fs/fanotify/max_queued_events").unwrap();
    let unheard = |node: &mut Node, script: &str| {
        node.daemon().signal(Signal::SIGSTOP);
        for number in 0..=limit.trim().parse::<u32>().unwrap() {
            let path = node.home.join(format!("other/{number}"));
            fs::write(&path, "").and(fs::remove_file(&path)).unwrap();
        }
        node.tamper(script);
        node.daemon().signal(Signal::SIGCONT);
    };
    unheard(&mut pair.a, ":");
    pair.assert_equal_by_journal();

    unheard(&mut pair.a, "echo new | tee idle >busy");
    pair.a.sh("echo 1 >>busy");
    pair.assert_equal();
    assert_eq!(pair.b.sh("cat idle busy"), "new\nnew\n1\n");

    // The entry arrives while the backup is stopped, and is applied the moment that it goes on.
    pair.b.daemon().signal(Signal::SIGSTOP);
    pair.a.sh("echo 2 >>busy");
    unheard(&mut pair.b, "printf N 1<>busy; printf N 1<>idle");
    pair.a.run("switchover --yes").exits(0);
    assert_eq!(pair.b.sh("cat idle busy"), "new\nnew\n1\n2\n");
}

#[test]
fn what_a_stray_writes_is_saved_whatever_comes_before_or_after_its_repair() {
    let mut pair = Pair::configured("");
    let mut stray = Shell::start(&pair.b.tree, "", ":");
    pair.start();
    pair.a
        .sh("echo right | tee log edited removed emptied >busy");
    pair.a.wait();

    stray.run("exec 7>>log; echo one >&7");
    until_holds(&pair.b, "log", "right\n");
    stray.run("echo two >&7; exec 7>&-");
    until_true("the later write is saved", || {
        saved(&pair.b, "stray", "log").ends_with("right\none\ntwo\n")
    });

    pair.b.run("pause").exits(0);
    stray.run("echo mine >new; mv new edited; echo mine | tee -a removed >>emptied");
    pair.b.until_problem("backup-changed", "someone else");
    pair.a.sh("rm edited removed; : >emptied");
    pair.b.run("resume").exits(0);
    pair.assert_equal();
    assert_eq!(
        saved(&pair.b, "stray", "{edited,removed,emptied}"),
        "mine\nright\nmine\nright\nmine\n"
    );

    // A stop records the change time that apply has given the file after the stray write.
    pair.b.daemon().signal(Signal::SIGSTOP);
    pair.a.sh("echo more >>busy");
    stray.run("printf R 1<>busy");
    pair.b.daemon().signal(Signal::SIGCONT);
    pair.b.stop();
    pair.b.start();
    pair.assert_equal();
}

#[test]
fn no_store_to_a_mapping_vanishes_at_a_stop_and_the_processes_to_restart_are_named() {
    let mut pair = Pair::running();
    pair.a.sh("echo 000000 >file; touch queue");
    let mapping = rig::mapping::Mapping::of(&pair.a.tree.join("file"));
    mapping.store(0, b"one");
    let user = Shell::start(&pair.a.home, "", "exec 7>>tree/queue");
    pair.a.stop();

    assert!(mapping.try_store(3, b"two").is_err());
    drop(mapping);
    assert_eq!(pair.a.sh("cat file"), "one000\n");
    assert!(pair.a.log().contains(&user.name()));
    pair.a.run("status").exits(4).says(&user.name());
    pair.a.start();
    until_said(&pair.a, &user.name());
    drop(user);
    until_true("the notice has gone", || {
        !pair.a.status().to_string().contains("restart-needed")
    });
    pair.assert_equal();
}

#[test]
fn a_switchover_is_undone_if_mappings_cannot_be_flushed() {
    let mut pair = Pair::configured("");
    sh(
        pair.sandbox.top(),
        r#"cp /bin/sync real-sync
           printf '#!/bin/sh\n[ ! -e %s/fails ] && exec %s/real-sync "$@"' "$PWD" "$PWD" >sync
           printf '#!/bin/sh\nmv %s/armed %s/fails || true' "$PWD" "$PWD" >stop
           printf '#!/bin/sh\nrm -f %s/fails' "$PWD" >start
           chmod +x sync stop start; touch armed; mount --bind sync /bin/sync"#,
    );
    pair.add_to_config("[hooks]\nstop = ['./stop']\nstart = ['./start']");
    pair.start();
    pair.a.sh("echo 000 >file");
    let mapping = rig::mapping::Mapping::of(&pair.a.tree.join("file"));
    mapping.store(0, b"one");
    let undone = pair.a.run("switchover --yes").exits(5);
    undone.says("the switch is undone").says("mapped files");

    mapping.store(0, b"two");
    pair.a.run("switchover --yes").exits(0);
    assert_eq!(pair.b.sh("cat file"), "two\n");
}

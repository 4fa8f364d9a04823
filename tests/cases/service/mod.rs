//! The units and the package, under a real systemd.

mod boot;
mod stuck_calls;
mod writer;

use std::fs::{self, File};
use std::io::Write;

use rig::mapping::Mapping;
use rig::pair::Pair;
use rig::postgres::Databases;
use rig::process::{Running, sh};
use rig::systemd::Systemd;
use rig::{seeded, until_true};

use self::writer::Writer;

const UNIT: &str = "twinlog";

/// The primary runs under systemd.
fn supervise(pair: &mut Pair) -> Systemd {
    let systemd = Systemd::boot(&pair.sandbox);
    systemd.start(UNIT, &pair.a);
    pair.b.start();
    pair.a.wait();
    systemd
}

fn is_mounted(pair: &Pair) -> bool {
    pair.sandbox.mounts().contains(&pair.a.tree)
}

#[test]
fn the_package_has_units_that_verify_a_manual_and_a_demo_and_leaves_no_trace() {
    let mut pair = Pair::configured("");
    let systemd = supervise(&mut pair);
    let verify = "systemd-analyze verify --man=no --recursive-errors=no twinlog.service twinlog@shop.service twinlog-release@twinlog.service \
        twinlog-fence.service twinlog-fence@shop.service twinlog-primary.target twinlog-primary@shop.target 2>&1";
    assert_eq!(systemd.sh(verify), "");
    assert!(
        systemd
            .sh("zcat /usr/share/man/man1/twinlog-switchover.1.gz")
            .contains("backup")
    );
    assert!(
        systemd
            .sh("source /usr/share/bash-completion/completions/twinlog; complete -p twinlog")
            .contains("_twinlog")
    );
    until_true("systemd shows the status", || {
        systemd
            .property(UNIT, "StatusText")
            .starts_with("ok: alpha")
    });
    systemd
        .try_sh("cd /; twinlog demo")
        .exits(0)
        .says("switchover");

    systemd.sh("dpkg --remove twinlog; test ! -e /usr/bin/twinlog; test -z \"$(find /etc/systemd -name 'twinlog*')\"");
    assert!(!is_mounted(&pair));
}

#[test]
fn kills_restarts_and_an_upgrade_only_pause_the_application() {
    let mut pair = Pair::configured("");
    let mut random = seeded();
    let systemd = supervise(&mut pair);
    systemd.amend(UNIT, "StartLimitBurst=1000");
    let plain = pair.sandbox.directory("plain");
    let writer = Writer::start(&pair.a.tree, &plain);
    for _ in 0..rig::sized(30, 300) {
        systemd.until_replaced(UNIT, &systemd.signal(UNIT, "KILL"));
        // The others die as they start.
        if random.u8(..4) > 0 {
            writer.until_progress();
        }
    }
    pair.a.sh("echo -- >mapped");
    sh(&plain, "echo ++ >mapped");
    let mapping = Mapping::of(&pair.a.tree.join("mapped"));
    let restarts: [&dyn Fn(); 2] = [&|| drop(systemd.sh("systemctl restart twinlog")), &|| {
        systemd.install()
    }];
    for (offset, restart) in restarts.into_iter().enumerate() {
        writer.until_progress();
        let before = systemd.property(UNIT, "MainPID");
        mapping.store(offset, b"+");
        let stops = || pair.a.log().matches("has stopped").count();
        let earlier = stops();
        restart();
        assert_ne!(systemd.property(UNIT, "MainPID"), before);
        assert_eq!(stops(), earlier + 1, "it has had to be killed");
    }
    drop(mapping);
    writer.finish();
    pair.assert_equal();

    let held = "find /proc/$(systemctl show --value -p MainPID twinlog)/fd -lname '*/tree/*' -exec stat -Lc %h {} +";
    until_true("the deleted files are freed", || {
        systemd
            .try_sh(held)
            .stdout
            .lines()
            .min()
            .is_some_and(|links| links != "0")
    });
    systemd.sh("systemctl stop twinlog");
    assert!(!is_mounted(&pair));
}

/// The kernel fails a call whose request it cannot store without a page fault, if the daemon has just been killed.
/// Few kills meet that, so this looks at the pages themselves.
#[test]
fn a_child_of_the_daemon_is_given_none_of_the_buffers_that_take_requests() {
    let mut pair = Pair::configured("");
    let systemd = supervise(&mut pair);
    let flags = "grep ^VmFlags /proc/$(systemctl show --value -p MainPID twinlog)/smaps";
    let locked = || {
        let mappings = systemd.sh(flags);
        let locked = mappings.lines().filter(|flags| flags.contains(" lo"));
        locked.map(str::to_owned).collect::<Vec<_>>()
    };
    until_true("the buffers are locked in memory", || locked().len() >= 8);
    for flags in locked() {
        assert!(flags.contains(" dc"), "a fork would copy it: {flags}");
    }
}

#[test]
fn a_restart_under_load_copies_nothing_and_leaves_the_backup_able_to_take_over() {
    let mut pair = Pair::configured("");
    let systemd = supervise(&mut pair);
    let writer = Writer::start(&pair.a.tree, &pair.sandbox.directory("plain"));
    crate::restarts::while_able_to_take_over(pair.b.command(crate::restarts::DRY_RUN), || {
        for _ in 0..rig::sized(3, 20) {
            writer.until_progress();
            systemd.sh("systemctl reset-failed; systemctl restart twinlog");
        }
        writer.until_progress();
    });
    writer.finish();
    pair.assert_equal_by_journal();
}

#[test]
fn the_mount_of_a_node_that_has_taken_over_is_kept_too() {
    const BETA_UNIT: &str = "twinlog@beta";
    let pair = Pair::configured("");
    let systemd = Systemd::boot(&pair.sandbox);
    systemd.start(UNIT, &pair.a);
    systemd.start(BETA_UNIT, &pair.b);
    pair.a.run("switchover --yes").exits(0);
    let writer = Writer::start(&pair.b.tree, &pair.sandbox.directory("plain"));
    for unit in [BETA_UNIT, UNIT, BETA_UNIT] {
        systemd.until_replaced(unit, &systemd.signal(unit, "KILL"));
        writer.until_progress();
    }
    writer.finish();
    pair.b.wait();
    pair.b.run("switchover --yes").exits(0);
    pair.assert_equal();
}

#[test]
fn a_process_that_waits_for_the_second_mount_does_not_hold_up_the_first() {
    let mut pair = Pair::configured("");
    let second = ["alpha", "beta"].map(|node| pair.sandbox.directory(&format!("{node}/second")));
    pair.add_to_config("[groups.uploads]\npath = { alpha = 'alpha/second', beta = 'beta/second' }");
    let systemd = supervise(&mut pair);
    // It holds the lock on its own mappings for as long as it waits in `munmap`.
    let script = "import ctypes, mmap, os, time\n\
        file = open('alpha/second/mapped', 'r+b'); mapping = mmap.mmap(file.fileno(), 0); mapping[0] = ord('+')\n\
        os.mkdir('stored')\n\
        while not os.path.exists('go'): time.sleep(0.01)\n\
        ctypes.CDLL(None).munmap(ctypes.byref(ctypes.c_char.from_buffer(mapping)), 1); os.mkdir('done'); os._exit(0)";
    let top = pair.sandbox.top();
    fs::write(top.join("application.py"), script).unwrap();
    let pid =
        systemd.sh("echo - >alpha/second/mapped; python3 application.py >/dev/null 2>&1 & echo $!");
    until_true("the store is made", || top.join("stored").exists());
    systemd.signal(UNIT, "STOP");
    sh(top, "touch go");
    until_true("it waits for the daemon", || {
        systemd.sh(&format!("cut -d ' ' -f 1 /proc/{pid}/syscall")) == libc::SYS_munmap.to_string()
    });
    systemd.until_replaced(UNIT, &systemd.signal(UNIT, "KILL"));
    until_true("it goes on", || top.join("done").exists());
    assert_eq!(
        pair.a
            .log()
            .matches("serving the mount that was kept")
            .count(),
        2
    );
    pair.a.wait();
    assert_eq!(sh(&second[1], "cat mapped"), "+\n");
}

#[test]
fn the_watchdog_replaces_a_daemon_that_hangs() {
    let mut pair = Pair::configured("");
    let systemd = supervise(&mut pair);
    systemd.amend(UNIT, "WatchdogSec=3s\nLimitCORE=0");
    systemd.sh("systemctl restart twinlog");
    let mut file = File::create(pair.a.tree.join("order")).unwrap();
    let hung = systemd.signal(UNIT, "STOP");
    systemd.until_replaced(UNIT, &hung);
    file.write_all(b"paid").unwrap();
    pair.assert_equal();
    assert_eq!(pair.b.sh("cat order"), "paid");
}

#[test]
fn a_daemon_that_cannot_come_back_leaves_the_application_its_directory_and_its_commits() {
    let mut pair = Databases::configured(
        "path = { alpha = 'alpha/tree', beta = 'beta/tree' }\ndelivery = 'sync'",
        "CREATE TABLE items (id int)",
    );
    let systemd = supervise(&mut pair);
    let config = fs::read_to_string(&pair.a.config).unwrap();
    let dying = "ExecStart=\nExecStart=/bin/sh -c \"kill -KILL $$$$\"\nStartLimitBurst=3";
    for (lines, more_config) in [
        ("", "misspelt = 1"),
        ("ExecStart=\nExecStart=/bin/false", ""),
        ("Restart=no", ""),
        (dying, ""),
    ] {
        assert_ne!(pair.primary.sql("SHOW synchronous_standby_names"), "");
        systemd.amend(UNIT, lines);
        pair.add_to_config(more_config);
        systemd.signal(UNIT, "KILL");
        let commit = Running::start(
            pair.primary
                .program("psql")
                .args(["-qc", "INSERT INTO items VALUES (1)"]),
        );
        until_true("the directory is plain", || !is_mounted(&pair));
        pair.a.sh("echo more >>orders");
        assert_eq!(commit.finish(), Some(0));

        systemd.sh("systemctl stop twinlog");
        fs::write(&pair.a.config, &config).unwrap();
        systemd.amend(UNIT, "");
        systemd.sh("systemctl reset-failed; systemctl start twinlog");
        pair.a.wait();
    }
    pair.assert_equal();
    assert_eq!(
        (
            pair.b.sh("wc -l <orders"),
            pair.backup.sql("SELECT count(*) FROM items")
        ),
        ("4\n".into(), "4".into())
    );
}

#[test]
fn a_node_that_takes_no_writes_stays_read_only_whatever_becomes_of_its_daemon() {
    const BACKUP: &str = "twinlog@beta";
    let pair = Pair::configured("");
    let systemd = Systemd::boot(&pair.sandbox);
    systemd.start(UNIT, &pair.a);
    systemd.start(BACKUP, &pair.b);
    pair.a.sh("echo 1 >order");
    pair.a.wait();
    let assert_read_only =
        |tree| assert!(sh(tree, "cat order; ! touch new 2>&1").contains("Read-only"));

    // What is open on the kept mount breaks if another node has taken over meanwhile.
    systemd.amend(UNIT, "RestartSec=1h");
    let mut file = File::create(pair.a.tree.join("late")).unwrap();
    systemd.signal(UNIT, "KILL");
    pair.b.run("failover --force --yes").exits(0);
    systemd.sh("systemctl restart twinlog");
    assert!(file.write_all(b"lost").is_err());
    assert_read_only(&pair.a.tree);
    pair.a.run("rejoin --yes").exits(0);
    pair.b.run("demote --yes").exits(0);

    systemd.amend(UNIT, "");
    pair.add_to_config("misspelt = 1");
    for (unit, node) in [(UNIT, &pair.a), (BACKUP, &pair.b)] {
        systemd.signal(unit, "KILL");
        systemd.until_state(unit, "failed");
        assert_read_only(&node.tree);
    }
}

#[test]
fn release_is_refused_while_the_daemon_runs_and_clears_its_mount_once_it_is_dead() {
    let mut pair = Pair::running();
    pair.a.run("release").exits(5).says("already running");
    pair.a.kill();
    pair.a
        .run("release")
        .exits(0)
        .says("The application goes on");
    pair.a.sh("echo 1 >order");
    pair.a.start();
    pair.assert_equal();
}

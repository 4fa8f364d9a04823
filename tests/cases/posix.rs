//! The mount behaves as a plain disk does, and the odd corners of that reach the backup.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use rig::disk::memory_disk;
use rig::mapping::Mapping;
use rig::mix::{Mix, RACING_STORES};
use rig::pair::Pair;
use rig::process::{Outcome, command, sh, shell, tool};
use rig::tree::Tree;

#[test]
fn pjdfstest_passes_on_the_mount_all_that_it_passes_on_the_disk() {
    let pair = Pair::running();
    let config = pair.sandbox.top().join("pjdfstest.toml");
    let settings = "[features]\nposix_fallocate = {}\nrename_ctime = {}\n\
                    utime_now = {}\nutimensat = {}\n\
                    [settings]\nnaptime = 0.02\nallow_remount = false\n\
                    [dummy_auth]\nentries = [['nobody', 'nogroup'], ['daemon', 'daemon'], ['bin', 'bin']]\n";
    fs::write(&config, settings).unwrap();
    let passes = |top: &Path| {
        let mut suite = command(tool("pjdfstest"));
        let report = Outcome::of(suite.arg("-c").arg(&config).arg("-p").arg(top));
        let passed = report
            .stdout
            .lines()
            .filter_map(|line| line.strip_suffix(" ok"));
        let passed = BTreeSet::from_iter(passed.map(|name| name.trim().to_owned()));
        assert!(passed.len() > 300, "{report:?}");
        passed
    };
    let on_disk = passes(&pair.sandbox.directory("plain"));
    let on_mount = passes(&pair.a.tree);
    println!(
        "{} pass on the disk, and {} on the mount",
        on_disk.len(),
        on_mount.len()
    );
    // It skips itself where the C library cannot tell the limit on links, as on any FUSE mount.
    let lost = on_disk
        .difference(&on_mount)
        .filter(|name| *name != "link::link_count_max");
    assert_eq!(Vec::from_iter(lost), [""; 0]);
    pair.assert_equal_by_journal();
}

#[test]
fn names_are_any_bytes() {
    let awkward = r#"touch $'a\r' $'b\nc' $'\xff\xfe' ./-rf $'\e[2J' "$(printf 'n%.0s' {1..255})""#;
    let mut pair = Pair::configured("");
    pair.a.sh(&format!("mkdir before; cd before; {awkward}"));
    pair.start();
    pair.a.sh(&format!(
        "{awkward}; ln -s $'\\xfe\\n' link; mv $'b\\nc' $'before/\\x80'"
    ));
    assert_eq!(pair.assert_equal_by_journal().objects(), 15);

    let text = pair
        .b
        .run("journal show")
        .exits(0)
        .says(r"file:\xff\xfe")
        .stdout;
    assert!(!text.contains(['\r', '\x1b']));
    let lines = pair.b.run("journal show --json").exits(0).stdout;
    assert_eq!(lines.lines().count(), text.lines().count());
    for line in lines.lines() {
        serde_json::from_str::<serde_json::Value>(line).unwrap();
    }
}

#[test]
fn a_path_may_be_longer_than_any_system_call_takes() {
    let descend = "for _ in {1..40}; do n=$(printf 'd%.0s' {1..200}); mkdir -p $n; cd $n; done";
    let mut pair = Pair::configured("");
    pair.a.sh(&format!("{descend}; echo copied >old"));
    pair.start();
    pair.a.sh(&format!("{descend}; echo journaled >new"));
    pair.a.wait();
    assert_eq!(
        pair.b.sh(&format!("{descend}; cat old new")),
        "copied\njournaled\n"
    );
}

#[test]
fn a_write_to_a_deleted_file_never_reaches_its_successor() {
    let pair = Pair::running();
    pair.a.sh(
        "mkdir w; exec 7<>w/t; rm w/t; rmdir w; mkdir w; echo new >w/t; echo old >&7
               [ \"$(ls -A . w | xargs)\" = '.: w w: t' ]; [ \"$(cat /dev/fd/7)\" = old ]",
    );
    assert_eq!(pair.assert_equal_by_journal().objects(), 3);
    assert_eq!(pair.b.sh("cat w/t"), "new\n");
}

#[test]
fn owners_groups_acls_and_set_id_bits_come_out_as_on_a_plain_disk() {
    let script = "
        member() { setpriv --reuid 1001 --regid 1001 --groups 2000 \"$@\"; }
        stranger() { setpriv --reuid 1002 --regid 1002 --clear-groups \"$@\"; }
        mkdir -m 2770 team; chgrp 2000 team; setfacl -d -m u:1003:rw,g::rwx,o::- team
        member sh -ec 'umask 077; cd team; echo x >file; mkdir sub; mkfifo sub/pipe; ln -s file link'
        if stranger touch team/forbidden 2>/dev/null; then exit 1; fi
        mkdir -m 1777 public; member sh -ec 'umask 027; echo x >public/mine'
        if stranger rm -f public/mine 2>/dev/null; then exit 1; fi
        mkdir -m 2777 open; chgrp 2000 open; stranger install -m 2755 /dev/null open/tool
        for file in written cut owned; do echo x >$file; chmod 6777 $file; done
        stranger sh -ec 'echo y >>written; truncate -s 1 cut'; chown 5 owned";
    let pair = Pair::running();
    let plain = pair.sandbox.directory("plain");
    sh(&plain, script);
    pair.a.sh(script);
    let backup = pair.assert_equal_by_journal().without_times();
    backup.assert_same(&Tree::read(&plain).without_times());
    assert_eq!(pair.b.sh("stat -c '%u %g %a' team/file"), "1001 2000 660\n");
}

#[test]
fn a_store_through_a_mapping_arrives_without_msync() {
    let pair = Pair::running();
    pair.a.sh("echo before >mapped");
    let mapping = Mapping::of(&pair.a.tree.join("mapped"));
    mapping.store(0, b"stored");
    pair.a.wait();
    assert_eq!(pair.b.sh("cat mapped"), "stored\n");
}

#[test]
fn stores_that_race_with_writes_and_punches_leave_both_disks_equal() {
    let pair = Pair::running();
    let mut rng = rig::seeded();
    for _ in 0..5 {
        let mix = Mix::start(&pair.a.tree, &[RACING_STORES], &mut rng);
        mix.advance(1000);
        mix.finish();
        // What the kernel has cached of the mount may differ, until it is dropped.
        pair.a
            .sh("for file in *; do dd if=\"$file\" iflag=nocache count=0 status=none; done");
        pair.assert_equal_by_journal();
    }
}

#[test]
fn a_lock_keeps_others_out_under_any_name() {
    let pair = Pair::running();
    pair.a.sh("touch one; ln one two");
    let [one, two] = ["one", "two"].map(|name| File::open(pair.a.tree.join(name)).unwrap());
    one.lock().unwrap();
    assert!(matches!(two.try_lock(), Err(TryLockError::WouldBlock)));
    one.unlock().unwrap();
    two.try_lock().unwrap();
}

#[test]
fn the_backup_is_read_only_even_after_its_daemon_is_killed() {
    let mut pair = Pair::running();
    pair.a.sh("echo x >file");
    pair.a.wait();
    let assert_fenced = |pair: &Pair| {
        for script in ["touch new", "echo y >>file", "rm file", "chmod 0 file"] {
            Outcome::of(&mut shell(&pair.b.tree, script))
                .exits(1)
                .says("Read-only");
        }
    };
    assert_fenced(&pair);
    pair.b.kill();
    assert_fenced(&pair);
    pair.b.start();
    assert_fenced(&pair);
    pair.assert_equal();
}

#[test]
fn a_daemon_with_1024_descriptors_serves_any_number_of_files_with_5000_open() {
    let mut pair = Pair::configured("");
    // Creating them on a disk would take most of the test's time.
    for node in [&pair.a, &pair.b] {
        memory_disk(&node.home, 1024);
        sh(&node.home, "mkdir tree");
    }
    let each = if rig::is_thorough() { 2000 } else { 200 };
    pair.a.sh(&format!(
        "for d in {{1..100}}; do mkdir $d; (cd $d; touch {{1..{each}}}); done"
    ));
    // The hard limit too, so that raising the soft one is no way out.
    let limited = &["prlimit", "--nofile=1024:1024"];
    (pair.a.wrapper, pair.b.wrapper) = (limited, limited);
    pair.start();
    assert_eq!(
        pair.a.sh("find . -type f -size 0 | wc -l"),
        format!("{}\n", each * 100)
    );

    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    assert!(
        hard > 6000,
        "this test needs a hard limit of over 6,000 open files"
    );
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let open = |n| File::create(pair.a.tree.join(format!("{}/{}", n % 100 + 1, n / 100 + 1)));
    let held = Vec::from_iter((0..5000).map(|number| open(number).unwrap()));
    for file in &held {
        file.write_all_at(b"held", 0).unwrap();
    }
    assert_eq!(pair.assert_equal_by_journal().objects(), each * 100 + 101);
}

#[test]
fn a_hole_that_has_been_stored_to_is_not_reported_as_a_hole() {
    let pair = Pair::running();
    pair.a.sh("truncate -s 1M sparse");
    let file = File::open(pair.a.tree.join("sparse")).unwrap();
    let mapping = Mapping::of(&pair.a.tree.join("sparse"));
    mapping.store(500_000, b"stored");
    let data = rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(0)).unwrap();
    assert!(data <= 500_000);
}

#[test]
fn a_program_that_has_arrived_can_be_run_on_the_backup() {
    let pair = Pair::running();
    pair.a.sh("cp /bin/echo .; ./echo");
    pair.a.wait();
    assert_eq!(pair.b.sh("./echo runs"), "runs\n");
}

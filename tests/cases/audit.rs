//! Audits of files: what they find, what a repair costs, and when it refuses.

use rig::mix::{CONTENT, Mix, RENAMES};
use rig::pair::Pair;
use rig::process::sh;
use rig::tree::Tree;
use rig::{seeded, until_true};

use rig::tree::write_small_files;

const TREE: &str =
    "mkdir -p d/inner; echo content | tee d/inner/file byte gone mode owner xattr hard longer >time
    ln hard d/hard; ln -s byte soft; touch $'a\\r' $'b\\nc' $'\\xff\\xfe' ./-rf";

/// A script for the backup's directory, and a finding that it must cause.
const DRIFTS: [(&str, &str); 14] = [
    (
        "touch -r byte ../t; echo Content 1<>byte; touch -r ../t byte",
        "file:byte content",
    ),
    ("rm gone", "file:gone existence"),
    ("echo x >d/extra", "file:d/extra existence"),
    (
        "mkdir -p more/deep; touch more/deep/x",
        "file:more existence",
    ),
    ("rm -r d/inner", "file:d/inner existence"),
    ("chmod 600 mode", "file:mode attributes"),
    ("chown 7 owner", "file:owner attributes"),
    ("setfacl -m u:9:r xattr", "file:xattr attributes"),
    ("touch -d 2001-01-01 time", "file:time attributes"),
    ("echo x >>longer", "file:longer content"),
    (
        "touch -hr soft ../t; ln -sfn gone soft; touch -hr ../t soft",
        "file:soft ",
    ),
    ("cp -a hard copy; mv copy d/hard", "hard "),
    ("rm gone; mkdir gone", "file:gone "),
    (
        "echo x | tee $'b\\nc' >$'\\xff\\xfe'",
        "file:\\xff\\xfe content",
    ),
];

#[test]
fn every_kind_of_drift_is_found_left_alone_and_then_repaired() {
    let mut pair = Pair::configured("auto_repair = false");
    pair.a.sh(TREE);
    pair.start();
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    for (script, finding) in DRIFTS {
        pair.b.tamper(script);
        let drifted = Tree::read(&pair.b.tree);
        let found = pair.b.audit("--all", 3);
        assert!(
            found.iter().any(|line| line.contains(finding)),
            "{script}: {found:?}"
        );
        drifted.assert_same(&Tree::read(&pair.b.tree));
        pair.a.until_problem("audit-differences", "");
        assert_ne!(pair.a.audit("--repair", 0), [""; 0], "{script}");
        let status = pair.b.run("status").stdout;
        assert!(!status.contains("backup-changed"), "{script}: {status}");
        pair.assert_equal();
    }
    pair.b.tamper("touch d/extra; chmod 700 d");
    for pattern in ["file:d/*", "file:d/extra"] {
        assert_eq!(
            pair.a.audit(pattern, 3),
            ["file:d attributes", "file:d/extra existence"]
        );
    }
    pair.b
        .beneath(|tree| DRIFTS.map(|(script, _)| sh(tree, &script.replace("rm gone;", ""))));
    pair.a.audit("--all --repair", 0);
    pair.assert_equal();
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
}

#[test]
fn one_wrong_byte_in_1_gib_is_repaired_with_under_1_percent_on_the_wire() {
    let mut pair = Pair::configured("auto_repair = false");
    pair.a.sh(
        "head -c 1G < <(openssl enc -aes-128-ctr -nosalt -K 0 -iv 0 </dev/zero 2>/dev/null) >large",
    );
    pair.start();
    let before = pair.sandbox.wire_bytes();
    pair.b.tamper("touch -r large ../t; printf x | dd of=large bs=1 seek=777777777 conv=notrunc status=none; touch -r ../t large");
    assert_eq!(pair.b.audit("--all --repair", 0), ["file:large content"]);
    let wire = pair.sandbox.wire_bytes() - before;
    println!("{wire} bytes on the wire");
    assert!(wire < (1 << 30) / 100);
    pair.a
        .tamper(&format!("cmp large {}/large", pair.b.tree.display()));
}

#[test]
fn audits_amid_every_kind_of_change_find_nothing_and_resyncs_break_nothing() {
    let pair = Pair::running();
    let mut rng = seeded();
    let mix = Mix::start(&pair.a.tree, &[RENAMES, CONTENT], &mut rng);
    for round in 0..12 {
        mix.advance(100);
        assert_eq!(pair.a.audit("--all", 0), [""; 0]);
        if round % 3 == 1 {
            pair.a.run("spill file:.").exits(0);
            mix.advance(100);
            pair.a
                .run(["activate file:.", "resync file:."][round % 2])
                .exits(0);
        }
    }
    mix.finish();
    pair.assert_equal_by_journal();
}

#[test]
fn a_priority_audit_takes_only_what_is_due_and_audit_every_runs_one_unasked() {
    let mut pair = Pair::configured("");
    pair.a.sh("touch a b");
    pair.start();
    let audited = |pair: &Pair, arguments: &str| {
        pair.a
            .run(&format!("audit --json{arguments}"))
            .exits(0)
            .json()["audited"]
            .take()
    };
    assert!(pair.a.object("file:a")["last_audit"].is_null());
    assert_eq!(audited(&pair, ""), 3);
    assert!(pair.a.object("file:a")["last_audit"].is_string());
    pair.a.sh("touch c");
    pair.a.wait();
    pair.restart();
    assert_eq!(
        [
            audited(&pair, ""),
            audited(&pair, " file:a"),
            audited(&pair, " --all")
        ],
        [1, 1, 4]
    );

    pair.add_to_config("audit_every = '1s'");
    pair.restart();
    pair.b.tamper("echo rot >a");
    until_true("it is repaired", || pair.b.sh("cat a").is_empty());
    pair.assert_equal();
    until_true("that is in the history", || {
        pair.a.run("history").stdout.contains("1 repaired: file:a")
    });
}

#[test]
fn no_repair_deletes_most_of_a_backup_without_force() {
    for command in ["audit --all --repair", "resync file:."] {
        let mut pair = Pair::configured("");
        write_small_files(&pair.a.tree, 60);
        pair.a.sh("touch last");
        pair.start();
        let whole = Tree::read(&pair.b.tree);
        pair.a.tamper("rm -r d*");
        pair.a.run(command).exits(5).says("--force");
        pair.a.stop();
        pair.a.start();
        pair.a.until_problem("apply-failed", "most of this backup");
        whole.assert_same(&Tree::read(&pair.b.tree));
        pair.a.run(&format!("{command} --force")).exits(0);
        assert_eq!(pair.assert_equal().objects(), 2);
    }
}

#[test]
fn batches_that_overlap_lose_no_finding_and_leave_access_times_alone() {
    let mut pair = Pair::configured("auto_repair = false");
    write_small_files(&pair.a.tree, 2500);
    pair.a
        .sh("find . -type f -exec touch -ad 2001-01-01 {} +; touch -d 2002-01-01 ../old");
    pair.start();
    pair.b.tamper("chmod 600 d0/f1 d12/f1250 d24/f2499");
    let expected =
        ["d0/f1", "d12/f1250", "d24/f2499"].map(|name| format!("file:{name} attributes"));
    assert_eq!(pair.b.audit("--all", 3), expected);
    assert_eq!(
        pair.a
            .beneath(|tree| sh(tree, "find . -type f -anewer ../old | wc -l"))
            .trim(),
        "0"
    );
}

#[test]
fn an_application_may_delete_everything_without_force() {
    let mut pair = Pair::configured("");
    write_small_files(&pair.a.tree, 60);
    pair.start();
    pair.a.sh("rm -r ./*");
    assert_eq!(pair.assert_equal_by_journal().objects(), 1);
}

#[test]
fn copy_rate_holds_an_audit_back_and_the_journal_goes_on_meanwhile() {
    let mut pair = Pair::configured("");
    pair.a.sh("head -c 16M /dev/urandom >large");
    pair.start();
    pair.add_to_config("copy_rate = '1KiB'");
    pair.restart();
    let mut audit = rig::process::Running::start(&mut pair.a.command("audit --all"));
    for round in 0..20 {
        pair.a.sh(&format!("echo {round} >other"));
        pair.a.wait();
    }
    assert_eq!(audit.exited(), None);
    pair.b.stop();
}

#[test]
fn a_dry_run_applies_nothing_that_waits_for_apply_every() {
    let mut pair = Pair::configured("apply_every = '10m'");
    pair.a.sh("echo 1 >precious");
    pair.start();
    pair.a.sh("rm precious");
    rig::until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    for node in [&pair.a, &pair.b] {
        for command in ["audit --dry-run", "audit --all --repair --dry-run"] {
            node.run(command).exits(0).says("apply_every");
        }
        for command in [
            "switchover --dry-run",
            "failover --dry-run",
            "resync file:precious --dry-run",
            "check",
        ] {
            node.run(command);
        }
    }
    assert_eq!(pair.b.sh("cat precious"), "1\n");
}

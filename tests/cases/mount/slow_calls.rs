//! A call that waits for the disk holds up no unrelated one.

use std::fs;

use rig::pair::Pair;
use rig::process::{Running, shell};
use rig::slow_disk::SlowDisk;
use rig::until_true;

/// Of each kind of call. It is more than the daemon has threads on a machine with few cores.
const AT_ONCE: usize = 9;
/// The call that the daemon makes on the disk, and a script that has it do so for `$f`.
const CALLS: [(&str, &str); 5] = [
    ("fsync", "sync $f"),
    ("pread64", "cat $f >/dev/null"),
    ("pwrite64", "echo more >>$f"),
    ("fallocate", "fallocate -l 8k $f"),
    ("ftruncate", "truncate -s 2 $f"),
];

#[test]
fn slow_calls_hold_up_no_others_and_a_switchover_waits_for_them() {
    let mut pair = Pair::configured("");
    let names = |call| (0..AT_ONCE).map(move |number| format!("{call}-{number}"));
    let slow_files: Vec<_> = CALLS.iter().flat_map(|(call, _)| names(*call)).collect();
    for name in &slow_files {
        fs::write(pair.a.tree.join(name), "first\n").unwrap();
    }
    pair.a.sh("mkdir other; echo cold >other/file");
    pair.start();

    // Declared before the slow disk, since a caller cannot be killed while its call hangs.
    let mut callers = Vec::new();
    let calls = CALLS.map(|(call, _)| call).join(",");
    let paths: Vec<_> = slow_files.iter().map(|it| pair.a.tree.join(it)).collect();
    let disk = SlowDisk::attach(pair.a.daemon().0.id(), &calls, &paths, pair.sandbox.top());

    for (call, script) in CALLS {
        let start = |name| Running::start(shell(&pair.a.tree, script).env("f", name));
        callers.extend(names(call).map(start));
    }
    until_true("every slow call has reached the disk", || {
        slow_files.iter().all(|name| disk.has_call_on(name))
    });

    let unrelated = "cd other; mv file moved; [ $(cat moved) = cold ]; [ ! -e absent ]
                     echo new >new; sync new; truncate -s 1 new; rm moved";
    assert_eq!(
        Running::start(&mut shell(&pair.a.tree, unrelated)).finish(),
        Some(0)
    );

    // The changes that are under way when the fence goes up must still reach the new primary.
    let switchover = Running::start(&mut pair.a.command("switchover --yes"));
    until_true("the fence is up", || {
        fs::write(pair.a.tree.join("other/probe"), "").is_err()
    });
    assert!(callers.iter_mut().all(|caller| caller.exited().is_none()));
    drop(disk);
    assert_eq!(switchover.finish(), Some(0));
    assert_eq!(pair.b.sh("cat pwrite64-*"), "first\nmore\n".repeat(AT_ONCE));
    assert_eq!(pair.b.sh("cat ftruncate-*"), "fi".repeat(AT_ONCE));
    pair.b.wait();
    assert_eq!(pair.b.audit("--all", 0), [""; 0]);
}

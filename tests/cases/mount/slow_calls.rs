//! A call that waits for the disk holds up no unrelated one.

use std::fs;

use rig::pair::Pair;
use rig::process::{Outcome, Running, command, shell};
use rig::{patience, until_true};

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

    // Declared before strace, since a caller cannot be killed while its call hangs.
    let mut callers = Vec::new();
    // Each of those calls on those files hangs until strace is killed.
    let trace = pair.sandbox.top().join("trace");
    let calls = CALLS.map(|(call, _)| call).join(",");
    let daemon = pair.a.daemon().0.id();
    let mut strace = command("strace");
    strace
        .args(["-fqqy", &format!("--attach={daemon}"), "-o"])
        .arg(&trace);
    strace.arg(format!("--trace={calls}"));
    let seconds = 2 * patience().as_secs();
    strace.arg(format!("--inject={calls}:delay_enter={seconds}s"));
    for name in &slow_files {
        strace.arg("-P").arg(pair.a.tree.join(name));
    }
    let strace = Running::start(&mut strace);
    until_true("strace is attached to every thread", || {
        let untraced = format!("grep -qsx 'TracerPid:.0' /proc/{daemon}/task/*/status");
        Outcome::of(&mut shell(pair.sandbox.top(), &untraced)).code != Some(0)
    });

    for (call, script) in CALLS {
        let start = |name| Running::start(shell(&pair.a.tree, script).env("f", name));
        callers.extend(names(call).map(start));
    }
    until_true("every slow call has reached the disk", || {
        let trace = fs::read_to_string(&trace).unwrap_or_default();
        slow_files.iter().all(|name| trace.contains(name))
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
    drop(strace);
    assert_eq!(switchover.finish(), Some(0));
    assert_eq!(pair.b.sh("cat pwrite64-*"), "first\nmore\n".repeat(AT_ONCE));
    assert_eq!(pair.b.sh("cat ftruncate-*"), "fi".repeat(AT_ONCE));
    pair.b.wait();
    assert_eq!(pair.b.audit("--all", 0), [""; 0]);
}

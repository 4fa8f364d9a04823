//! The demo works for root and for a plain user, and leaves nothing behind.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use rig::process::{Outcome, Running, binary, command_as, sh};
use rig::sandbox::Sandbox;
use rig::tree::Tree;

const ROOT: &[&str] = &[];
const USER: &[&str] = &["--reuid=65534", "--regid=65534", "--clear-groups"];

/// `mode` is that of `/dev/fuse`, as this test alone sees it.
fn sandbox_with_fuse(mode: &str) -> Sandbox {
    let sandbox = Sandbox::enter();
    // The build directory may be closed to other users.
    fs::copy(binary(), sandbox.top().join("twinlog")).unwrap();
    let script = format!(
        "mkdir -m 1777 'scratch here' dev; mount -t tmpfs tmpfs dev
         mknod -m {mode} dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse; umount dev"
    );
    sh(sandbox.top(), &script);
    sandbox
}

fn demo(sandbox: &Sandbox, identity: &[&str]) -> Command {
    let mut demo = command_as(identity, sandbox.top().join("twinlog"));
    demo.arg("demo").current_dir(sandbox.top());
    demo.env("TMPDIR", sandbox.top().join("scratch here"));
    demo
}

#[track_caller]
fn assert_nothing_is_left(sandbox: &Sandbox) {
    assert_eq!(sandbox.mounts().len(), 0);
    assert_eq!(sh(sandbox.top(), "ls -A 'scratch here'"), "");
    let program = sandbox.top().join("twinlog");
    for process in fs::read_dir("/proc").unwrap().flatten() {
        let link = |name| fs::read_link(process.path().join(name)).unwrap_or_default();
        assert!(
            link("exe") != program && !link("cwd").starts_with(sandbox.top().join("scratch here"))
        );
    }
}

#[test]
fn the_demo_shows_equal_trees_and_cleans_up() {
    let sandbox = sandbox_with_fuse("666");
    for identity in [ROOT, USER] {
        Outcome::of(&mut demo(&sandbox, identity))
            .exits(0)
            .says("2 differences found and repaired")
            .says("all 200 files are as they were")
            .says("so are all 9001 rows")
            .says("Equal: 706 objects")
            .says("Equal: 9001 rows");
        assert_nothing_is_left(&sandbox);
    }
}

#[test]
fn the_demo_uses_a_copy_of_the_users_tree() {
    let sandbox = sandbox_with_fuse("666");
    let own = sandbox.directory("own");
    sh(
        &own,
        "mkdir shop; echo x >shop/$'\\xff\\n'; ln shop/* hard; ln -s /nowhere soft; mkfifo pipe; chmod -R a-w .",
    );
    let before = Tree::read(&own);
    for identity in rig::sized(&[USER][..], &[ROOT, USER]) {
        let result = Outcome::of(demo(&sandbox, identity).args(["--json", "--path", "own"]));
        assert_eq!(result.exits(0).json()["objects"], before.objects() + 204);
        before.assert_same(&Tree::read(&own));
    }
    Outcome::of(demo(&sandbox, ROOT).args(["--path", "nowhere"]))
        .exits(2)
        .says("not a directory");
    Outcome::of(demo(&sandbox, ROOT).args(["--path", "."]))
        .exits(2)
        .says("TMPDIR");
    assert_nothing_is_left(&sandbox);
}

#[test]
fn ctrl_c_at_any_step_of_the_demo_cleans_up() {
    let sandbox = sandbox_with_fuse("666");
    for step in rig::sized(
        &["A pair", "2. "][..],
        &["A pair", "1. ", "2. ", "3. ", "4. "],
    ) {
        let mut command = demo(&sandbox, ROOT);
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0);
        let mut demo = Running::start(&mut command);
        let mut lines = BufReader::new(demo.0.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with(step)));
        killpg(Pid::from_raw(demo.0.id().cast_signed()), Signal::SIGINT).unwrap();
        // It may have been quicker than the signal.
        assert!(matches!(demo.finish(), Some(0 | 1)));
        assert_nothing_is_left(&sandbox);
    }
}

#[test]
fn without_access_to_fuse_the_demo_takes_snapshots_and_says_so() {
    let sandbox = sandbox_with_fuse("600");
    Outcome::of(&mut demo(&sandbox, USER))
        .exits(0)
        .says("needs access to FUSE")
        .says("capture = \"snapshot\"")
        .says("2 differences found and repaired")
        .says("Equal: 9001 rows");
    assert_nothing_is_left(&sandbox);
}

#[test]
fn without_postgresql_the_demo_shows_files_and_says_how_to_get_it() {
    let sandbox = sandbox_with_fuse("666");
    sh(sandbox.top(), "mount -t tmpfs tmpfs /usr/lib/postgresql");
    Outcome::of(&mut demo(&sandbox, ROOT))
        .exits(0)
        .says("apt install postgresql")
        .says("Equal: 706 objects");
    assert_nothing_is_left(&sandbox);
}

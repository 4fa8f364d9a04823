//! Starts that could destroy the only copy are refused, and change nothing.

use rig::disk::Disk;
use rig::pair::Pair;
use rig::process::sh;
use rig::tree::Tree;

#[test]
fn a_backup_with_files_of_its_own_is_refused() {
    let mut pair = Pair::configured("");
    pair.b.sh("echo precious >.hidden");
    let before = Tree::read(&pair.b.tree);
    pair.a.start();
    for _ in 0..2 {
        pair.b
            .failed_start()
            .exits(5)
            .says("is not empty: it holds .hidden");
    }
    before.assert_same(&Tree::read(&pair.b.tree));
    assert_eq!(pair.sandbox.mounts(), [pair.a.tree.clone()]);

    pair.b.sh("rm .hidden");
    pair.b.start();
    pair.assert_equal();
}

#[test]
fn a_second_daemon_on_the_same_state_or_tree_is_refused() {
    let mut pair = Pair::running();
    for node in [&mut pair.a, &mut pair.b] {
        node.failed_start()
            .exits(5)
            .says("another daemon is already running");
        let other =
            "sed 's/state.\\? }/other-state'\\'' }/; s/:745/:746/' twinlog.toml >other.toml";
        sh(pair.sandbox.top(), other);
        node.config.set_file_name("other.toml");
        node.failed_start()
            .exits(5)
            .says("in use by another twinlog daemon");
        node.config.set_file_name("twinlog.toml");
    }
    pair.a.sh("echo x >file");
    pair.assert_equal_by_journal();
}

#[test]
fn a_primary_whose_disk_is_not_mounted_is_refused() {
    for clean_stop in [true, false] {
        let mut pair = Pair::configured("");
        let disk = Disk::new(&pair.a.tree, 16);
        pair.start();
        pair.a.sh("echo precious >file");
        pair.a.wait();
        let before = Tree::read(&pair.b.tree);
        if clean_stop {
            pair.a.stop();
        } else {
            pair.a.kill();
            sh(&pair.a.home, "umount tree");
        }
        disk.unmount();
        pair.a.failed_start().exits(5).says("is its disk mounted?");
        // The application may have started, and written to the bare mount point.
        pair.a.sh("mkdir cache");
        pair.a.failed_start().exits(5).says("is its disk mounted?");
        before.assert_same(&Tree::read(&pair.b.tree));

        disk.mount();
        pair.a.start();
        pair.a.wait();
        before.assert_same(&Tree::read(&pair.b.tree));
    }
}

#[test]
fn an_emptied_primary_needs_the_operators_word() {
    let mut pair = Pair::running();
    pair.a.sh("echo x >file");
    pair.a.wait();
    pair.a.kill();
    sh(&pair.a.home, "umount tree; rm tree/file");
    pair.a.failed_start().exits(5).says("--accept-directory");
    assert_eq!(pair.b.sh("cat file"), "x\n");
    pair.a.launch("run --accept-directory");
    pair.a.until_up();
    assert_eq!(pair.assert_equal().objects(), 1);
}

#[test]
fn a_primary_that_lost_its_state_or_was_rolled_back_overwrites_nothing() {
    for loss in [
        "rm -r state tree/*",
        "rm -r state tree/new; mv old-state state",
    ] {
        let mut pair = Pair::running();
        pair.a.sh("echo x >old");
        pair.a.stop();
        sh(&pair.a.home, "cp -a state old-state");
        pair.a.start();
        pair.a.sh("echo precious >new");
        let before = pair.assert_equal();
        pair.a.stop();
        sh(&pair.a.home, loss);
        pair.a.start();
        if pair.a.status()["role"] == "fenced" {
            pair.a.run("failover --force --yes").exits(5);
            pair.a
                .run("failover --force --accept-incomplete --yes")
                .exits(0);
        }
        pair.a.sh("for n in {1..50}; do touch $n; done");
        pair.b
            .until_problem("diverged", "Nothing here is overwritten");
        pair.a.until_problem("diverged", "beta");
        assert_eq!(
            pair.b.run("status --json").exits(1).json()["role"],
            "diverged"
        );
        before.assert_same(&Tree::read(&pair.b.tree));

        pair.b.run("rejoin --yes").exits(0);
        assert_eq!(
            sh(&pair.b.state, "cat saved/*/shop/files/new"),
            "precious\n"
        );
        pair.assert_equal();
    }
}

#[test]
fn a_wrong_first_primary_can_be_corrected() {
    let mut pair = Pair::configured("");
    pair.b.sh("echo precious >file");
    pair.b.failed_start().exits(5);
    sh(pair.sandbox.top(), "sed -i \"1s/alpha/beta/\" twinlog.toml");
    pair.start();
    assert_eq!(pair.b.status()["role"], "primary");
    assert_eq!(pair.a.sh("cat file"), "precious\n");

    // From now on the roles are settled.
    sh(pair.sandbox.top(), "sed -i \"1s/beta/alpha/\" twinlog.toml");
    pair.a.stop();
    pair.a.start();
    assert_eq!(pair.a.status()["role"], "backup");
}

#[test]
fn the_daemons_own_files_may_not_lie_in_the_tree() {
    let mut pair = Pair::configured("");
    sh(
        pair.sandbox.top(),
        "mv twinlog.key alpha/tree; ln -s alpha/tree/twinlog.key .",
    );
    pair.a.failed_start().exits(2).says("the key lies within");
    sh(
        pair.sandbox.top(),
        "mv alpha/tree/twinlog.key .; ln -s alpha/tree/log alpha.log",
    );
    pair.a.launch("run");
    pair.a.until_logged("log lies within");
}

//! Changes that go around the journal are found, and only what differs is copied.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;

use rig::disk::memory_disk;
use rig::mapping::Mapping;
use rig::pair::Pair;
use rig::process::{Running, sh, shell};
use rig::tree::Tree;
use rig::tree::write_small_files;
use rig::until_true;

#[test]
fn a_first_copy_carries_every_kind_of_object() {
    let mut pair = Pair::configured("");
    pair.a.sh("mkdir -p d/empty; echo x >d/file; ln d/file hard; ln -s nowhere soft; ln -P soft soft2
               mkfifo pipe; mknod null c 1 3; mknod disk b 300 70000; touch nothing
               truncate -s 50M sparse; echo x | dd of=sparse bs=1M seek=20 conv=notrunc status=none
               chown -h 7:8 soft d/file; chmod 4711 d/file; setfacl -m u:9:rw hard; setfacl -dm g:9:r d
               touch -h -d '1960-01-01 00:00:00.5' soft d; chmod 0 d/empty; chown 3 .; chmod 1750 .");
    xattr::set(pair.a.tree.join("hard"), "user.note", b"\0\xff").unwrap();
    pair.start();
    assert_eq!(pair.assert_equal_by_journal().objects(), 12);
}

#[test]
fn after_a_stop_only_what_changed_is_copied() {
    let mut pair = Pair::configured("");
    write_small_files(&pair.a.tree, 300);
    pair.a
        .sh("mkdir videos; head -c 20M /dev/urandom >videos/big");
    pair.start();
    pair.a.stop();
    assert_eq!(pair.sandbox.mounts(), [pair.b.tree.clone()]);
    pair.a
        .sh("mv videos films; echo x >>d0/f1; rm -r d1; mv d2 d1");
    let before = pair.sandbox.wire_bytes();
    pair.a.start();
    pair.assert_equal();
    assert!(pair.sandbox.wire_bytes() - before < 1 << 20);
}

#[test]
fn changes_to_a_stopped_backup_are_reported_and_undone_and_what_was_written_is_kept() {
    let mut pair = Pair::running();
    pair.a
        .sh("echo same >edited; echo x >removed; mkdir d; echo x | tee d/mode >d/grown");
    pair.a.wait();
    pair.b.stop();
    pair.b.tamper(
        "touch -r edited ../time; echo SAME >edited; touch -r ../time edited
               rm removed; chmod 0 d/mode; echo mine | tee added >d/added; echo more >>d/grown",
    );
    pair.b.start();
    pair.assert_equal();
    pair.b.run("status").says("someone else has changed");
    let log = pair.b.log();
    let (_, named) = log.split_once("rewrote is kept in ").unwrap();
    let folder = Path::new(named.lines().next().unwrap());
    assert!(folder.starts_with(pair.b.state.join("saved")));
    assert_eq!(
        sh(folder, "cd files; cat added d/added d/grown"),
        "mine\nmine\nx\nmore\n"
    );
}

#[test]
fn a_file_that_vanishes_behind_the_backups_back_is_copied_again_and_holds_up_no_other() {
    let mut pair = Pair::configured("auto_repair = false");
    pair.start();
    pair.a.sh("echo 1 >p");
    pair.a.wait();
    pair.b.tamper("rm p");
    pair.a.sh("mv p q; echo 2 >other");
    pair.a.until_problem("object-held", "file:q");
    until_true("the other file has arrived", || {
        pair.b.sh("cat other || true") == "2\n"
    });
    pair.edit_config("auto_repair = false", "");
    pair.b.stop();
    pair.b.start();
    pair.a.wait();
    pair.restart();
    pair.assert_equal();
    pair.a.run("history").exits(0).says("resynced file:q");
}

#[test]
fn a_symlink_planted_on_the_backup_is_never_followed() {
    let mut pair = Pair::running();
    let outside = pair.sandbox.directory("outside");
    pair.a.sh("mkdir d; echo 1 >d/file");
    pair.a.wait();
    pair.b.stop();
    pair.b
        .tamper("rm -r d; ln -s ../../outside d; echo untouched >d/file");
    pair.a.sh("echo 2 >d/file; echo 3 >d/new");
    pair.b.start();
    pair.assert_equal();
    assert_eq!(sh(&outside, "ls; cat file"), "file\nuntouched\n");
}

#[test]
fn a_writer_from_before_the_mount_is_named_and_its_changes_are_copied_when_it_ends() {
    let holds = [
        (
            "exec 7>>tree/log",
            "echo unseen >&7",
            "log open for writing",
        ),
        ("cd tree", "echo unseen >>log", "as its working directory"),
    ];
    for (hold, write, report) in holds {
        let mut pair = Pair::configured("");
        let ready = pair.a.home.join("ready");
        let script = format!("{hold}; : >{}; read -r _ || {write}", ready.display());
        let mut writer = Running::start(shell(&pair.a.home, &script).stdin(Stdio::piped()));
        until_true("it has its hold", || ready.exists());
        pair.a.start();
        pair.b.start();
        let message = pair.a.until_problem("unprotected", report);
        assert!(message.contains(&format!("process {} (bash)", writer.0.id())));
        pair.a.run("wait --timeout 0.5").exits(3);

        drop(writer.0.stdin.take());
        assert_eq!(writer.finish(), Some(0));
        pair.assert_equal();
        assert_eq!(pair.b.sh("cat log"), "unseen\n");
    }
}

#[test]
fn a_bind_mount_from_before_the_mount_is_named() {
    let mut pair = Pair::configured("");
    sh(
        &pair.a.home,
        "mkdir tree/d volume; mount --bind tree/d volume",
    );
    pair.a.start();
    pair.b.start();
    pair.a
        .until_problem("unprotected", "volume is a bind mount");
    sh(&pair.a.home, "echo unseen >volume/file; umount volume");
    pair.assert_equal();
    assert_eq!(pair.b.sh("cat d/file"), "unseen\n");
}

#[test]
fn another_directory_under_the_same_path_in_a_container_is_no_way_around_the_mount() {
    let mut pair = Pair::configured("");
    let script = "mkdir other; exec unshare --mount sh -c 'mount --bind other tree; cd tree; exec sleep 600 >open'";
    let _container = rig::process::Running::start(&mut rig::process::shell(&pair.a.home, script));
    rig::until_true("it has begun", || pair.a.home.join("other/open").exists());
    pair.start();
    pair.assert_equal();
}

#[test]
fn a_mount_that_someone_removes_is_reported() {
    let mut pair = Pair::running();
    sh(&pair.a.home, "umount -l tree; echo unseen >tree/file");
    pair.a.run("wait --timeout 0.5").exits(3);
    pair.a.until_problem("unprotected", "restart the daemon");
    pair.a.stop();
    pair.a.start();
    assert_eq!(pair.assert_equal().objects(), 2);
}

#[test]
fn a_fence_that_someone_removes_is_put_back_and_the_tree_is_checked() {
    let pair = Pair::running();
    pair.a.sh("echo x >file");
    pair.a.wait();
    sh(&pair.b.home, "umount -l tree");
    pair.b.tamper("echo stray >file");
    pair.b.until_logged("someone removed the read-only mount");
    until_true("the file is mended", || {
        pair.b.sh("cat file || true") == "x\n"
    });
    assert_eq!(pair.sandbox.mounts().len(), 2);
}

#[test]
fn a_stray_file_does_not_keep_a_backup_from_draining_without_its_primary() {
    let mut pair = Pair::running();
    pair.b.run("pause").exits(0);
    pair.a.sh("echo last >last");
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    pair.a.kill();
    pair.b.stop();
    pair.b.tamper("touch stray");
    pair.b.start();
    pair.b.run("resume").exits(0);
    until_true("the backup has drained", || {
        pair.b.figure("unapplied_entries") == 0
    });
    assert_eq!(pair.b.sh("cat ./*"), "last\n");
}

#[test]
fn a_name_that_is_reused_after_an_unseen_deletion_converges() {
    let pair = Pair::running();
    pair.a.sh("echo old >file");
    pair.a.wait();
    pair.a.tamper("rm file");
    // The kernel forgets the name, and so creates it anew.
    pair.a
        .sh("mount -i -o remount \"$PWD\"; echo new >file || echo new >file");
    pair.assert_equal();
    assert_eq!(pair.b.sh("cat file"), "new\n");
}

#[test]
fn a_store_beneath_the_mount_that_changes_no_time_is_copied() {
    let mut pair = Pair::configured("");
    memory_disk(&pair.a.home, 64);
    sh(&pair.a.home, "mkdir tree; echo 000 >tree/file");
    let mapping = Mapping::of(&pair.a.tree.join("file"));
    mapping.store(0, b"one");
    // Old enough that its time alone does not make it suspect.
    let stored = std::time::Instant::now();
    until_true("the clock has moved on", || {
        stored.elapsed().as_millis() > 100
    });
    pair.a.start();
    pair.b.start();
    until_true("the first copy is done", || {
        pair.b.tree.join("file").exists()
    });
    mapping.store(0, b"two");
    drop(mapping);
    pair.a.wait();
    assert_eq!(pair.b.sh("cat file"), "two\n");
}

#[test]
fn a_stop_waits_until_a_resync_is_in_place() {
    let mut pair = Pair::configured("");
    write_small_files(&pair.a.tree, 5000);
    pair.start();
    pair.a.stop();
    pair.a.sh("touch ./*/*");
    pair.a.start();
    let inode = |pair: &Pair| {
        pair.b
            .tree
            .join("d25/f2500")
            .metadata()
            .ok()
            .map(|file| file.ino())
    };
    let old = inode(&pair);
    until_true("the copy is being put in place", || inode(&pair) != old);
    pair.b.stop();
    Tree::read(&pair.a.tree).assert_same(&Tree::read(&pair.b.tree));
}

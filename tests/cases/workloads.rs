//! Real programs on the primary, and an equal tree on the backup.

use std::fs;

use fastrand::Rng;

use rig::mix::{CONTENT, Mix, RENAMES, RESERVING};
use rig::pair::Pair;
use rig::process::{Outcome, command, sh, tool};
use rig::seeded;
use rig::tree::write_small_files;

#[test]
fn an_untar_arrives() {
    let count = rig::sized(4000, 20_000);
    let pair = Pair::running();
    let source = pair.sandbox.directory("source");
    write_small_files(&source, count);
    sh(
        &source,
        "ln d0/f1 d1/hard; ln -s ../d0/f2 d1/soft; chown -R 12:34 d2; chmod -R a-w d3",
    );
    sh(&source, "tar cf ../all.tar .");
    pair.a.sh("tar xf ../../all.tar");
    assert!(pair.assert_equal_by_journal().objects() > count);
    pair.b.sh("tar df ../../all.tar");

    pair.a.sh("rm -rf ./*");
    assert_eq!(pair.assert_equal_by_journal().objects(), 1);
}

#[test]
fn a_git_clone_checkout_and_gc_arrive() {
    let pair = Pair::running();
    let origin = pair.sandbox.directory("origin");
    write_small_files(&origin, 600);
    sh(
        &origin,
        "commit() { git add -A; git -c user.name=test -c user.email=test@example.com commit -qm $1; }
         git init -qb main; commit one
         git checkout -qb other; git mv d1 moved; git rm -rq d2; ln -s d3 d2; chmod +x d4/*
         echo more | tee -a d5/* >/dev/null; commit two; git checkout -q main",
    );
    for step in [
        "git clone -q ../../origin clone",
        "git -C clone checkout -q other",
        "git -C clone gc -q --aggressive --prune=now",
    ] {
        pair.a.sh(step);
        pair.assert_equal_by_journal();
    }
    pair.b.sh("git -C clone fsck --full");
}

#[test]
fn fsx_passes_on_the_mount_and_its_file_arrives() {
    let pair = Pair::running();
    let config = pair.sandbox.top().join("fsx.toml");
    let rare = "close_open fsync fdatasync invalidate posix_fallocate punch_hole sendfile \
                posix_fadvise copy_file_range";
    let weights = String::from_iter(rare.split(' ').map(|name| format!("{name} = 1\n")));
    fs::write(&config, format!("flen = 1048576\n[weights]\n{weights}")).unwrap();
    let mut fsx = command(tool("fsx"));
    fsx.args([
        "-N",
        rig::sized("6000", "20000"),
        "-S",
        &seeded().u32(1..).to_string(),
        "-f",
    ])
    .arg(config);
    fsx.arg("-P")
        .arg(pair.sandbox.top())
        .arg(pair.a.tree.join("file"));
    Outcome::of(&mut fsx).exits(0).says("A-OK");
    assert_eq!(pair.assert_equal_by_journal().objects(), 2);
}

/// The journal alone must carry each round's 5,000 changes.
pub(super) fn mix_every_operation(pair: &Pair, rounds: usize, rng: &mut Rng) {
    for _ in 0..rounds {
        let mix = Mix::start(&pair.a.tree, &[RENAMES, CONTENT, RESERVING], rng);
        mix.advance(5000);
        mix.finish();
        pair.assert_equal_by_journal();
    }
}

#[test]
fn a_random_mix_of_every_operation_from_four_threads_arrives() {
    mix_every_operation(&Pair::running(), rig::sized(2, 4), &mut seeded());
}

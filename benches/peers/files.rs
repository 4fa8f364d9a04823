//! Replicating files, against lsyncd and rsync.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rig::noise;
use rig::pair::Pair;
use rig::process::sh;
use rig::tree::{Tree, write_small_files};

use crate::rsync::{Lsyncd, Receiver};
use crate::table::{Target, apart, compare, medians, percentile, time, watch};

pub(crate) const FILES: usize = 20_000;
const CLOSES: usize = 31;
/// So that no file waits for the one before it.
const BETWEEN_CLOSES: Duration = Duration::from_millis(100);

fn write_large_file(tree: &Path) {
    let mut file = File::create(tree.join("large")).unwrap();
    let mut piece = vec![0; 1 << 20];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1024 {
        random.fill(&mut piece);
        file.write_all(&piece).unwrap();
    }
}

/// Leaves it as `all.tar` in the scratch folder.
pub(crate) fn pack(pair: &Pair, files: usize) {
    let source = pair.sandbox.directory("source");
    write_small_files(&source, files);
    sh(&source, "tar cf ../all.tar .");
}

pub(crate) fn unpack(pair: &Pair, tree: &Path) {
    sh(
        tree,
        &format!("tar xf {}/all.tar", pair.sandbox.top().display()),
    );
}

fn assert_copied(tree: &Path, copy: &Path) {
    sh(tree, &format!("diff -r . {}", copy.display()));
}

/// twinlog's directories and lsyncd's, each with its copy.
fn side_by_side(fill: impl Fn(&Path), measure: impl Fn(&Path, &Path) -> Duration) -> [Duration; 2] {
    let mut pair = Pair::configured("");
    fill(&pair.a.tree);
    pair.start();
    let receiver = Receiver::start(&pair.sandbox);
    let lsyncd = Lsyncd::start(&pair.sandbox, fill);
    let sides = [(&pair.a.tree, &pair.b.tree), (&lsyncd.tree, &receiver.tree)];
    let times = medians(|| sides.map(|(tree, copy)| measure(tree, copy)));
    sides
        .into_iter()
        .for_each(|(tree, copy)| assert_copied(tree, copy));
    times
}

pub(crate) fn close() {
    let [ours, theirs] = side_by_side(
        |_| {},
        |tree, copy| {
            let delay = |_| {
                std::thread::sleep(BETWEEN_CLOSES);
                let name = fastrand::u64(..).to_string();
                let content = noise(4096);
                fs::write(tree.join(&name), &content).unwrap();
                let closed = Instant::now();
                watch(|| fs::read(copy.join(&name)).is_ok_and(|found| found == content));
                closed.elapsed()
            };
            percentile((0..CLOSES).map(delay).collect(), 50)
        },
    );
    compare(
        "File close to visible, median",
        ours,
        "lsyncd",
        theirs,
        Target::Speed(10.0),
    );
}

pub(crate) fn small_write() {
    let [ours, theirs] = side_by_side(write_large_file, |tree, copy| {
        let (offset, content, mut found) =
            (fastrand::u64(..1 << 18) << 12, noise(4096), vec![0; 4096]);
        // rsync takes a file for unchanged if its time is within a second.
        std::thread::sleep(Duration::from_secs(1));
        time(|| {
            File::options()
                .write(true)
                .open(tree.join("large"))
                .unwrap()
                .write_all_at(&content, offset)
                .unwrap();
            watch(|| {
                File::open(copy.join("large"))
                    .unwrap()
                    .read_exact_at(&mut found, offset)
                    .is_ok()
                    && found == content
            });
        })
    });
    compare(
        "One 4 KiB write in 1 GiB",
        ours,
        "lsyncd",
        theirs,
        Target::Speed(100.0),
    );
}

pub(crate) fn untar() {
    let [ours, theirs] = medians(|| {
        apart(|| {
            let pair = Pair::running();
            pack(&pair, FILES);
            let ours = time(|| {
                unpack(&pair, &pair.a.tree);
                pair.a.wait();
            });
            pair.assert_equal_by_journal();
            let receiver = Receiver::start(&pair.sandbox);
            let lsyncd = Lsyncd::start(&pair.sandbox, |_| {});
            let theirs = time(|| {
                unpack(&pair, &lsyncd.tree);
                fs::write(lsyncd.tree.join("end"), "").unwrap();
                watch(|| receiver.tree.join("end").exists() && lsyncd.is_idle());
            });
            assert_copied(&lsyncd.tree, &receiver.tree);
            [ours, theirs]
        })
    });
    compare(
        "Untar of 20,000 files until the backup is equal",
        ours,
        "lsyncd",
        theirs,
        Target::Speed(1.3),
    );
}

pub(crate) fn copies_and_audits() {
    let small: fn(&Path) = |tree| write_small_files(tree, FILES);
    for (what, fill, least) in [
        ("20,000 small files", small, 1.0),
        ("1 GiB", write_large_file, 0.7),
    ] {
        let [copy, rsync, audit, checksums] = medians(|| apart(|| copy_and_audit(fill)));
        compare(
            &format!("First copy of {what}"),
            copy,
            "`rsync -a`, then `sync`",
            rsync,
            Target::Speed(least),
        );
        compare(
            "A full audit of that",
            audit,
            "`rsync -ac`",
            checksums,
            Target::Speed(1.0),
        );
    }
}

/// A virtual machine may have given its free pages to its host, and whoever touches them first would pay for that.
fn warm_free_memory() {
    std::hint::black_box(vec![1_u8; 3 << 30]);
}

fn copy_and_audit(fill: fn(&Path)) -> [Duration; 4] {
    let mut pair = Pair::configured("");
    let receiver = Receiver::start(&pair.sandbox);
    let source = pair.a.tree.clone();
    fill(&source);
    warm_free_memory();
    let rsync = time(|| {
        receiver.take(&source, "-a");
        rustix::fs::sync();
    });
    let checksums = time(|| receiver.take(&source, "-ac"));
    assert_copied(&source, &receiver.tree);
    warm_free_memory();
    let copy = time(|| pair.start());
    let audit = time(|| assert!(pair.b.audit("--all", 0).is_empty()));
    pair.a
        .beneath(Tree::read)
        .assert_same(&Tree::read(&pair.b.tree));
    [copy, rsync, audit, checksums]
}

//! Torn and damaged journals, and the two ways of reading one.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rig::pair::{Node, Pair};
use rig::postgres::Databases;
use rig::{noise, seeded, until, until_true};

/// Where `needle` is in a node's journal. Bytes that do not compress are stored as they are.
fn find(node: &Node, needle: &[u8]) -> (PathBuf, u64) {
    until("the journal holds the write", || {
        node.segments().into_iter().find_map(|file| {
            let bytes = fs::read(&file).ok()?;
            let at = bytes
                .windows(64)
                .position(|window| window == &needle[1000..1064])?;
            Some((file, at as u64))
        })
    })
}

fn flip_a_bit(file: &Path, offset: u64) {
    let file = File::options().read(true).write(true).open(file).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 0x10], offset).unwrap();
}

/// Flips a bit in the entry that holds `data`. Returns the report that is due.
pub(crate) fn damage(node: &Node, data: &[u8]) -> String {
    node.run("journal verify").exits(0);
    let (file, offset) = find(node, data);
    flip_a_bit(&file, offset);
    let report = node.run("journal verify --json").exits(3).json();
    let found = &report["groups"][0]["damage"][0];
    assert_eq!(found["file"], file.to_str().unwrap());
    let frame = found["offset"].as_u64().unwrap();
    assert!((offset.saturating_sub(2000)..=offset).contains(&frame));
    let report = format!("{} is damaged at offset {frame}", file.display());
    node.run("journal verify").exits(3).says(&report);
    node.run("journal show").exits(3).says(&report);
    report
}

#[test]
fn a_flipped_bit_on_the_primary_is_reported_and_mended_by_a_resync() {
    for restart in [false, true] {
        let mut pair = Pair::running();
        let data = noise(20_000);
        pair.b.stop();
        fs::write(pair.a.tree.join("file"), &data).unwrap();
        pair.a.sh("echo later >later");
        find(&pair.a, &data);
        if restart {
            pair.a.stop();
        } else {
            until_true("the write is durable", || {
                pair.a
                    .run("journal show file:later")
                    .stdout
                    .contains("write")
            });
        }
        let report = damage(&pair.a, &data);
        if restart {
            pair.a.start();
        }
        pair.b.start();
        pair.assert_equal();
        assert!(pair.a.log().contains(&report));
        pair.a.run("status").says(&report);
    }
}

#[test]
fn a_flipped_bit_on_the_backup_is_reported_and_never_applied() {
    for restart in [false, true] {
        let mut pair = Pair::running();
        let data = noise(20_000);
        pair.b.run("pause").exits(0);
        fs::write(pair.a.tree.join("file"), &data).unwrap();
        until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
        // With no primary, nothing can cover up a wrong byte.
        pair.a.stop();
        if restart {
            pair.b.stop();
        }
        let report = damage(&pair.b, &data);
        if restart {
            pair.b.start();
        }
        pair.b.run("resume").exits(0);
        pair.b.until_problem("journal-damaged", &report);
        until_true("the backup has drained", || {
            pair.b.figure("unapplied_entries") == 0
        });
        assert_eq!(fs::read(pair.b.tree.join("file")).unwrap_or_default(), b"");

        pair.a.start();
        pair.assert_equal();
        pair.b.run("journal verify").exits(0);
    }
}

/// The journal's own tests cut at every byte. This shows that the daemons go on from there.
#[test]
fn either_journal_may_be_cut_anywhere_in_its_tail() {
    let mut pair = Pair::running();
    let mut rng = seeded();
    for round in 0..24 {
        pair.a.sh(&format!(
            "echo {round} >>log; mv log log2; mv log2 log; mkdir {round}"
        ));
        let node = if round % 2 == 0 {
            &mut pair.a
        } else {
            &mut pair.b
        };
        node.kill();
        let last = node.segments().pop().unwrap();
        let cut = last
            .metadata()
            .unwrap()
            .len()
            .saturating_sub(rng.u64(1..400));
        File::options()
            .write(true)
            .open(last)
            .unwrap()
            .set_len(cut)
            .unwrap();
        node.start();
        pair.assert_equal();
    }
}

#[test]
fn segments_go_once_the_backup_has_applied_them() {
    let mut pair = Pair::configured("journal_limit = '64MiB'");
    pair.start();
    pair.b.run("pause").exits(0);
    pair.a.sh("head -c 30M /dev/urandom >big");
    until_true("all is shipped", || pair.a.figure("unshipped_entries") == 0);
    assert!(pair.a.segments().len() > 2 && pair.b.segments().len() > 2);
    pair.b.run("resume").exits(0);
    pair.assert_equal_by_journal();
    for node in [&pair.a, &pair.b] {
        until_true("only the newest is left", || node.segments().len() == 1);
    }
}

#[test]
fn where_io_uring_is_forbidden_the_reader_uses_pread_and_says_so() {
    let mut pair = Pair::configured("");
    pair.a.start();
    rig::sandbox::forbid_io_uring();
    pair.b.start();
    pair.a.wait();
    pair.a.sh("head -c 9M /dev/urandom >file");
    pair.assert_equal_by_journal();
    let readers = [&pair.a, &pair.b].map(|node| node.status()["groups"][0]["reader"].take());
    assert_eq!(
        readers,
        ["io_uring", "pread"],
        "this test needs a kernel that allows io_uring"
    );
}

#[test]
fn damage_among_rows_heals_on_either_node() {
    let mut pair = Databases::running("", "CREATE TABLE items (id int)");
    for on_primary in [true, false] {
        if on_primary {
            pair.b.stop();
        } else {
            pair.b.run("pause").exits(0);
        }
        pair.primary
            .sql("INSERT INTO items SELECT generate_series(1, 1000)");
        let node = if on_primary { &mut pair.a } else { &mut pair.b };
        until_true("the rows are in its journal", || {
            node.run("journal show")
                .stdout
                .trim_end()
                .lines()
                .last()
                .is_some_and(|line| line.contains("commit"))
        });
        node.stop();
        let file = node.segments().pop().unwrap();
        flip_a_bit(&file, file.metadata().unwrap().len() - 20);
        node.run("journal verify").exits(3);
        node.start();
        if on_primary {
            pair.b.start();
        } else {
            pair.b.run("resume").exits(0);
        }
        pair.assert_equal();
        pair.a.run("status").exits(0).says("is damaged at offset");
    }
}

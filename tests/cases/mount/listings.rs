//! A listing ends, though each file is replaced as it is listed.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags};

use super::give_disk;
use rig::disk::{FileSystem, memory_disk};
use rig::pair::Pair;
use rig::process::sh;

/// More than the C library reads with one call.
const FILES: usize = 1500;

fn fill(directory: &Path) {
    for number in 0..FILES {
        fs::write(directory.join(format!("file-{number:04}")), "").unwrap();
    }
}

/// Returns how many names the listing gave.
fn replace_each_as_listed(directory: &Path) -> usize {
    let mut listed = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let new = path.with_extension("new");
        fs::write(&new, "").unwrap();
        fs::rename(&new, &path).unwrap();
        listed.push(path);
        assert!(listed.len() < 2 * FILES, "the listing does not end");
    }
    assert_eq!(listed.iter().collect::<BTreeSet<_>>().len(), FILES);
    listed.len()
}

#[test]
fn a_listing_ends_on_btrfs_and_shows_new_names_once_rewound() {
    let mut pair = Pair::configured("");
    let _disk = give_disk(&pair.a, FileSystem::Btrfs);
    let plain = pair.sandbox.directory("alpha/plain");
    fill(&plain);
    fill(&pair.a.tree);
    pair.a.start();
    let expected = replace_each_as_listed(&plain);
    assert_eq!(replace_each_as_listed(&pair.a.tree), expected);

    let opened = rustix::fs::open(&pair.a.tree, OFlags::CLOEXEC, Mode::empty());
    let mut listing = Dir::new(opened.unwrap()).unwrap();
    assert_eq!(listing.by_ref().count(), FILES + 2);
    pair.a.sh("touch one-more; chattr +c one-more; lsattr -d .");
    listing.rewind();
    assert_eq!(listing.count(), FILES + 3);
}

#[test]
fn a_listing_ends_on_ext4_xfs_and_tmpfs() {
    for file_system in [Some(FileSystem::Ext4), Some(FileSystem::Xfs), None] {
        // A thread enters one sandbox only.
        let listing = std::thread::spawn(move || {
            let mut pair = Pair::configured("");
            if let Some(file_system) = file_system {
                give_disk(&pair.a, file_system);
            } else {
                memory_disk(&pair.a.home, 256);
                sh(&pair.a.home, "mkdir tree state");
            }
            fill(&pair.a.tree);
            pair.a.start();
            replace_each_as_listed(&pair.a.tree);
        });
        assert!(listing.join().is_ok(), "on {file_system:?}");
    }
}

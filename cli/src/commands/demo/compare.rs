//! Compares two trees from outside, by plain system calls.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use twinlog_problems::{Context, Failure};
use twinlog_replicator::ObjectName;
use walkdir::WalkDir;

#[derive(Serialize)]
pub(super) struct Compared {
    pub(super) equal: bool,
    pub(super) objects: u64,
    pub(super) bytes: u64,
    /// Absent if the demo had no tables.
    pub(super) rows: Option<usize>,
}

#[derive(PartialEq, Eq)]
struct Facts {
    type_and_mode: u32,
    owner: (u32, u32),
    mtime: (i64, i64),
    device: u64,
    xattrs: BTreeMap<OsString, Option<Vec<u8>>>,
    /// The first name of the same inode.
    same_as: PathBuf,
    target: Option<PathBuf>,
    content: Option<(u64, blake3::Hash)>,
}

/// A difference is a failure.
pub(super) fn compare(primary: &Path, backup: &Path) -> Result<Compared, Failure> {
    let ours = scan(primary)?;
    let theirs = scan(backup)?;
    let mut names = ours.keys().chain(theirs.keys());
    if let Some(name) = names.find(|name| ours.get(*name) != theirs.get(*name)) {
        let name = ObjectName::File(name.clone());
        return Err(Failure::failed(format!("the trees differ at {name}")));
    }
    let sizes = ours.values().filter_map(|facts| Some(facts.content?.0));
    Ok(Compared {
        equal: ours == theirs,
        objects: ours.len() as u64,
        bytes: sizes.sum(),
        rows: None,
    })
}

fn scan(top: &Path) -> Result<BTreeMap<PathBuf, Facts>, Failure> {
    let mut all = BTreeMap::new();
    let mut first_names = HashMap::new();
    for entry in WalkDir::new(top).sort_by_file_name() {
        let path = entry.context("list", top)?.into_path();
        let name = path.strip_prefix(top).unwrap_or(&path).to_owned();
        let first_name = |inode| first_names.entry(inode).or_insert(name.clone()).clone();
        let facts = facts(&path, first_name).context("read", &path)?;
        all.insert(name, facts);
    }
    Ok(all)
}

fn facts(path: &Path, first_name: impl FnOnce(u64) -> PathBuf) -> io::Result<Facts> {
    let found = fs::symlink_metadata(path)?;
    let mut content = None;
    if found.is_file() {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(File::open(path)?)?;
        content = Some((found.len(), hasher.finalize()));
    }
    let target = if found.is_symlink() {
        Some(fs::read_link(path)?)
    } else {
        None
    };
    let names = xattr::list(path).into_iter().flatten();
    // A FUSE mount has one label for all its files.
    let names = names.filter(|name| name != "security.selinux");
    let xattrs = names.map(|name| xattr::get(path, &name).map(|value| (name, value)));
    Ok(Facts {
        type_and_mode: found.mode(),
        owner: (found.uid(), found.gid()),
        mtime: (found.mtime(), found.mtime_nsec()),
        device: found.rdev(),
        xattrs: xattrs.collect::<io::Result<_>>()?,
        same_as: first_name(found.ino()),
        target,
        content,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_changed_byte_is_a_difference_even_with_the_same_size_and_time() {
        let trees = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let write = |index: usize, content| {
            let top = trees[index].path();
            fs::write(top.join("a"), content).unwrap();
            for path in [&top.join("a"), top] {
                let file = File::open(path).unwrap();
                file.set_modified(std::time::UNIX_EPOCH).unwrap();
            }
        };
        write(0, "same");
        write(1, "same");
        assert_eq!(compare(trees[0].path(), trees[1].path()).unwrap().bytes, 4);
        write(1, "sane");
        let failure = compare(trees[0].path(), trees[1].path()).err().unwrap();
        assert_eq!(failure.message, "the trees differ at file:a");
    }
}

//! The judge of whether two trees are equal.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, SeekFrom, fadvise, seek, syncfs};

#[derive(Clone, Debug, PartialEq, Eq)]
struct Facts {
    type_and_mode: u32,
    owner: (u32, u32),
    mtime: (i64, i64),
    device: u64,
    xattrs: BTreeMap<OsString, Vec<u8>>,
    /// The first name that leads to the same inode.
    same_as: PathBuf,
    target: Option<PathBuf>,
    /// A file's size, and a hash of its bytes.
    content: Option<(u64, u64)>,
    /// What is not a hole.
    extents: Vec<Range<u64>>,
}

#[derive(Clone)]
pub struct Tree(BTreeMap<PathBuf, Facts>);

impl Tree {
    pub fn read(top: &Path) -> Self {
        syncfs(File::open(top).unwrap()).unwrap();
        let mut tree = BTreeMap::new();
        let mut first_names = HashMap::new();
        let mut unread = BTreeSet::from([PathBuf::new()]);
        while let Some(name) = unread.pop_first() {
            let path = top.join(&name);
            let found = fs::symlink_metadata(&path).unwrap();
            if found.is_dir() {
                let entries = fs::read_dir(&path).unwrap();
                unread.extend(entries.map(|entry| name.join(entry.unwrap().file_name())));
            }
            let value = |key| (xattr::get(&path, &key).unwrap().unwrap(), key);
            let xattrs = xattr::list(&path).unwrap().filter(is_compared).map(value);
            let file = found.is_file().then(|| File::open(&path).unwrap());
            let facts = Facts {
                type_and_mode: found.mode(),
                owner: (found.uid(), found.gid()),
                mtime: (found.mtime(), found.mtime_nsec()),
                device: found.rdev(),
                xattrs: xattrs.map(|(value, key)| (key, value)).collect(),
                same_as: first_names
                    .entry((found.dev(), found.ino()))
                    .or_insert(name.clone())
                    .clone(),
                target: fs::read_link(&path).ok(),
                content: file.as_ref().map(|file| (found.len(), hash(file))),
                extents: file.as_ref().map_or(Vec::new(), extents),
            };
            tree.insert(name, facts);
        }
        Self(tree)
    }

    pub fn objects(&self) -> usize {
        self.0.len()
    }

    pub fn without_holes(mut self) -> Self {
        self.0.values_mut().for_each(|facts| facts.extents.clear());
        self
    }

    pub fn without_times(mut self) -> Self {
        self.0.values_mut().for_each(|facts| facts.mtime = (0, 0));
        self
    }

    pub fn only_names_of(mut self, other: &Self) -> Self {
        self.0.retain(|name, _| other.0.contains_key(name));
        self
    }

    pub fn differences(&self, other: &Self) -> Vec<String> {
        let names = BTreeSet::from_iter(self.0.keys().chain(other.0.keys()));
        let differing = names.into_iter().filter_map(|name| {
            let ours = self.0.get(name);
            let theirs = other.0.get(name);
            (ours != theirs).then(|| format!("{name:?}\n  {ours:?}\n  {theirs:?}"))
        });
        differing.collect()
    }

    #[track_caller]
    pub fn assert_same(&self, other: &Self) {
        let all = self.differences(other);
        let first = all[..all.len().min(5)].join("\n");
        assert!(all.is_empty(), "{} objects differ:\n{first}", all.len());
    }
}

/// Attributes that are private to a file system are not replicated.
fn is_compared(xattr: &OsString) -> bool {
    const PRIVATE: [&str; 3] = ["trusted.SGI_", "btrfs.", "security.evm"];
    let name = xattr.to_string_lossy();
    !PRIVATE.iter().any(|prefix| name.starts_with(prefix))
}

fn hash(file: &File) -> u64 {
    let mut hasher = DefaultHasher::new();
    let mut buffer = Vec::new();
    while file.take(1 << 20).read_to_end(&mut buffer).unwrap() > 0 {
        hasher.write(&buffer);
        buffer.clear();
    }
    hasher.finish()
}

fn extents(file: &File) -> Vec<Range<u64>> {
    let list = || {
        let next = |after: u64| {
            let start = seek(file, SeekFrom::Data(after)).ok()?;
            Some(start..seek(file, SeekFrom::Hole(start)).unwrap())
        };
        Vec::from_iter(std::iter::successors(next(0), |last| next(last.end)))
    };
    // Space that is reserved but unwritten passes for data while it is cached.
    fadvise(file, 0, None, Advice::DontNeed).unwrap();
    list()
}

/// A hundred files to each directory.
pub fn write_small_files(top: &Path, count: usize) {
    for number in 0..count {
        let directory = top.join(format!("d{}", number / 100));
        if number % 100 == 0 {
            fs::create_dir(&directory).unwrap();
        }
        fs::write(
            directory.join(format!("f{number}")),
            crate::noise(number * 7 % 6000),
        )
        .unwrap();
    }
}

//! One machine's disk. Its files are real ones, and it remembers how to undo what has not been synced.
//!
//! A power cut keeps any of a file's unsynced sectors, and any length that it has had since its last sync.
//! Changes to names reach the disk in their order, and must have only once their directory is synced.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::{Range, RangeInclusive};
use std::os::fd::RawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use fastrand::Rng;

const SECTOR_BYTES: u64 = 512;

pub(crate) struct Disk {
    /// The longest that a sync takes.
    pub(crate) sync_time: Duration,
    /// Present while it is nearly full.
    pub(crate) free_bytes: Option<u64>,
    /// The chance that a sync fails, and drops some of what it was to write.
    pub(crate) failure_rate: f64,
    /// The same, for a directory in which a node has just recorded its role.
    pub(crate) role_failure_rate: f64,
    /// The next sync of a journal's marks fails.
    pub(crate) fails_marks_once: bool,
    pub(super) boot_id_file: PathBuf,
    /// Keeps what has been deleted, so that it can come back.
    attic: PathBuf,
    /// By inode.
    files: BTreeMap<u64, Unsynced>,
    /// Each with the inode of its directory.
    names: Vec<(u64, Undo)>,
}

struct Unsynced {
    file: File,
    /// In turn. A write passes through all that lie between its start and its end.
    lengths: Vec<RangeInclusive<u64>>,
    /// What each changed sector held, as far as the file reached.
    sectors: BTreeMap<u64, Vec<u8>>,
}

pub(super) enum Undo {
    Remove(PathBuf),
    MakeDirectory(PathBuf),
    Link {
        kept: PathBuf,
        name: PathBuf,
    },
    Rename {
        now: PathBuf,
        before: PathBuf,
        replaced: Option<PathBuf>,
    },
}

pub(super) fn path_of(descriptor: RawFd) -> PathBuf {
    format!("/proc/self/fd/{descriptor}").into()
}

impl Unsynced {
    fn lose_sectors(&mut self, rate: f64, random: &mut Rng) {
        for (sector, mut old) in std::mem::take(&mut self.sectors) {
            if random.f64() < rate {
                old.resize(SECTOR_BYTES as usize, 0);
                self.file.write_all_at(&old, sector * SECTOR_BYTES).unwrap();
            }
        }
    }
}

impl Undo {
    fn run(self) -> std::io::Result<()> {
        match self {
            Self::Remove(name) if name.is_dir() => fs::remove_dir_all(name),
            Self::Remove(name) => fs::remove_file(name),
            Self::MakeDirectory(name) => fs::create_dir(name),
            Self::Link { kept, name } => fs::hard_link(kept, name),
            Self::Rename {
                now,
                before,
                replaced,
            } => {
                fs::rename(&now, before)?;
                replaced.map_or(Ok(()), |kept| fs::hard_link(kept, now))
            }
        }
    }
}

impl Disk {
    pub(crate) const USUAL_SYNC_TIME: Duration = Duration::from_millis(4);

    pub(crate) fn new(attic: PathBuf) -> Self {
        fs::create_dir_all(&attic).unwrap();
        let boot_id_file = attic.join("boot_id");
        fs::write(&boot_id_file, "first").unwrap();
        Self {
            sync_time: Self::USUAL_SYNC_TIME,
            free_bytes: None,
            failure_rate: 0.0,
            role_failure_rate: 0.0,
            fails_marks_once: false,
            files: BTreeMap::new(),
            names: Vec::new(),
            boot_id_file,
            attic,
        }
    }

    /// The machine's processes must be dead.
    pub(crate) fn cut_power(&mut self, random: &mut Rng) {
        for mut unsynced in std::mem::take(&mut self.files).into_values() {
            let old = *unsynced.lengths[0].start();
            let new = unsynced.file.metadata().unwrap().len();
            let between = random
                .choice(&unsynced.lengths)
                .cloned()
                .map(|lengths| random.u64(lengths))
                .unwrap();
            let (rate, length) = [
                (1.0, old),
                (0.0, new),
                (0.0, between),
                (0.5, new),
                (0.5, between),
            ][random.usize(..5)];
            unsynced.lose_sectors(rate, random);
            unsynced.file.set_len(length).unwrap();
        }
        let kept = random.usize(..=self.names.len());
        for (_, undo) in std::mem::take(&mut self.names).into_iter().skip(kept).rev() {
            undo.run().unwrap();
        }
        fs::write(&self.boot_id_file, random.u64(..).to_string()).unwrap();
    }

    /// Takes room for a file to grow, and returns how much of that there was.
    pub(super) fn allocate(&mut self, bytes: u64) -> u64 {
        let granted = bytes.min(self.free_bytes.unwrap_or(u64::MAX));
        self.free_bytes = self.free_bytes.map(|free| free - granted);
        granted
    }

    pub(super) fn release(&mut self, bytes: u64) {
        self.free_bytes = self.free_bytes.map(|free| free + bytes);
    }

    /// To be called before those bytes, or the file's length, are changed.
    pub(super) fn remember(&mut self, descriptor: RawFd, bytes: Range<u64>) {
        let path = path_of(descriptor);
        let found = path.metadata().unwrap();
        let unsynced = self.files.entry(found.ino()).or_insert_with(|| Unsynced {
            file: File::options().read(true).write(true).open(path).unwrap(),
            lengths: Vec::new(),
            sectors: BTreeMap::new(),
        });
        unsynced
            .lengths
            .push(found.len()..=found.len().max(bytes.end));
        let start = bytes.start - bytes.start % SECTOR_BYTES;
        let mut old = vec![
            0;
            bytes
                .end
                .next_multiple_of(SECTOR_BYTES)
                .min(found.len())
                .saturating_sub(start) as usize
        ];
        unsynced.file.read_exact_at(&mut old, start).unwrap();
        let mut old = old.chunks(SECTOR_BYTES as usize);
        for sector in start / SECTOR_BYTES..bytes.end.div_ceil(SECTOR_BYTES) {
            let old = old.next().unwrap_or_default();
            unsynced.sectors.entry(sector).or_insert_with(|| old.into());
        }
    }

    /// False if it fails.
    pub(super) fn sync(&mut self, descriptor: RawFd, random: &mut Rng) -> bool {
        let inode = path_of(descriptor).metadata().unwrap().ino();
        let is_role = |(directory, undo): &(u64, Undo)| {
            *directory == inode
                && matches!(undo, Undo::Rename { now, .. } if now.ends_with("node.state"))
        };
        let rate = if self.names.last().is_some_and(is_role) {
            self.role_failure_rate.max(self.failure_rate)
        } else if self.fails_marks_once
            && path_of(descriptor).read_link().unwrap().ends_with("marks")
        {
            self.fails_marks_once = false;
            1.0
        } else {
            self.failure_rate
        };
        if random.f64() < rate {
            // Linux marks those pages clean, so they may leave the cache at any time.
            if let Some(unsynced) = self.files.get_mut(&inode) {
                let length = unsynced.file.metadata().unwrap().len();
                unsynced.lose_sectors(0.5, random);
                unsynced.file.set_len(length).unwrap();
            }
            return false;
        }
        self.files.remove(&inode);
        if let Some(last) = self
            .names
            .iter()
            .rposition(|(directory, _)| *directory == inode)
        {
            self.names.drain(..=last);
        }
        true
    }

    /// Gives a file that is about to lose its name another one. `None` if there is no such file.
    pub(super) fn keep(&mut self, name: &Path) -> Option<PathBuf> {
        let found = name.metadata().ok().filter(|found| found.is_file())?;
        let kept = self.attic.join(format!("{:020}", found.ino()));
        if !kept.exists() {
            fs::hard_link(name, &kept).unwrap();
        }
        self.release(found.len());
        Some(kept)
    }

    /// To be called once a name has been changed.
    pub(super) fn note(&mut self, name: &Path, undo: Undo) {
        self.names
            .push((name.with_file_name(".").metadata().unwrap().ino(), undo));
    }
}

//! Threads that make every kind of change at random, to the same few names, so that they collide.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, RwLock};
use std::thread::JoinHandle;

use fastrand::Rng;
use rustix::fs::{
    AtFlags, CWD, FallocateFlags, FileType, Mode, RenameFlags, Timespec, Timestamps, fallocate,
    linkat, makedev, mknodat, renameat_with, utimensat,
};

use crate::mapping::Mapping;
use crate::until_true;

const THREADS: usize = 4;
const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g h", "é\n"];
const LARGEST_FILE: u64 = 300_000;

/// Its name, how often it is chosen, and the change.
type Operation = (&'static str, usize, fn(&mut Actor) -> io::Result<()>);

pub const RENAMES: &[Operation] = &[
    ("create", 3, |x| x.create().and_then(|file| x.write(&file))),
    ("mkdir", 2, |x| fs::create_dir(x.new_name())),
    ("rename", 6, |x| fs::rename(x.existing(), x.new_name())),
    ("exchange", 4, |x| x.rename(RenameFlags::EXCHANGE)),
    ("link", 1, |x| fs::hard_link(x.existing(), x.new_name())),
    ("unlink", 1, |x| fs::remove_file(x.existing())),
    ("rmdir", 1, |x| fs::remove_dir(x.existing())),
];

pub const CONTENT: &[Operation] = &[
    ("write", 8, |x| x.open().and_then(|file| x.write(&file))),
    ("append", 2, |x| x.append()),
    ("truncate", 2, |x| x.truncate()),
    ("punch", 2, |x| x.punch()),
    ("map", 1, |x| x.store_alone()),
    ("fsync", 1, |x| x.open()?.sync_all()),
    ("write unlinked", 1, |x| x.write_after_unlink()),
    ("tmpfile", 1, |x| x.link_an_unnamed_file()),
    ("no-replace", 1, |x| x.rename(RenameFlags::NOREPLACE)),
    ("symlink", 1, |x| symlink(x.name(), x.new_name())),
    ("mknod", 1, |x| x.make_special_file()),
    ("chmod", 2, |x| {
        fs::set_permissions(x.existing(), Permissions::from_mode(x.rng.u32(..0o10000)))
    }),
    ("chown", 2, |x| {
        lchown(x.existing(), Some(x.rng.u32(..3)), Some(x.rng.u32(..3)))
    }),
    ("utimes", 2, |x| x.set_times()),
    ("setxattr", 3, |x| {
        xattr::set(x.existing(), x.xattr_name(), &x.bytes(300))
    }),
    ("removexattr", 3, |x| {
        xattr::remove(x.existing(), x.xattr_name())
    }),
    ("acl", 2, |x| x.set_acl()),
];

/// A copy carries reserved space as a hole or as zeros, so these suit only tests with no resync.
pub const RESERVING: &[Operation] = &[
    ("allocate", 1, |x| x.allocate(FallocateFlags::empty())),
    ("reserve", 1, |x| x.allocate(FallocateFlags::KEEP_SIZE)),
    ("zero", 1, |x| x.allocate(FallocateFlags::ZERO_RANGE)),
];

/// These may leave the kernel's cache of the mount unlike the disk beneath it.
pub const RACING_STORES: &[Operation] = &[
    ("create", 1, |x| x.create().and_then(|file| x.write(&file))),
    ("write", 4, |x| x.open().and_then(|file| x.write(&file))),
    ("truncate", 1, |x| x.truncate()),
    ("punch", 8, |x| x.punch()),
    ("map", 8, |x| x.store_through_a_mapping()),
];

struct Shared {
    operations: Vec<(Operation, AtomicUsize)>,
    stopping: AtomicBool,
}

pub struct Mix {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Mix {
    /// A change that fails is passed over: names collide, and the daemon may be dead.
    pub fn start(top: &Path, kinds: &[&[Operation]], rng: &mut Rng) -> Self {
        let operations = kinds.concat().into_iter();
        let shared = Arc::new(Shared {
            operations: operations.map(|each| (each, AtomicUsize::new(0))).collect(),
            stopping: AtomicBool::new(false),
        });
        let bytes_lock = Arc::default();
        let spawn = |_| {
            let actor = Actor {
                top: top.to_owned(),
                rng: rng.fork(),
                bytes_lock: Arc::clone(&bytes_lock),
            };
            let shared = Arc::clone(&shared);
            std::thread::spawn(move || actor.act(&shared))
        };
        let threads = (0..THREADS).map(spawn).collect();
        Self { shared, threads }
    }

    /// Returns once `count` more changes have been made.
    #[track_caller]
    pub fn advance(&self, count: usize) {
        let counts = || {
            self.shared
                .operations
                .iter()
                .map(|(_, done)| done.load(Relaxed))
        };
        let goal = counts().sum::<usize>() + count;
        until_true("the mix has advanced", || counts().sum::<usize>() >= goal);
    }

    /// Stops, once every kind of change has succeeded.
    #[track_caller]
    pub fn finish(self) {
        for ((name, ..), done) in &self.shared.operations {
            until_true(&format!("`{name}` has succeeded"), || {
                done.load(Relaxed) > 0
            });
        }
    }
}

impl Drop for Mix {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Relaxed);
        for thread in self.threads.drain(..) {
            assert!(thread.join().is_ok() || std::thread::panicking());
        }
    }
}

pub struct Actor {
    top: PathBuf,
    rng: Rng,
    /// Calls that change a file's bytes share it. FUSE does not order them against stores to a mapping.
    bytes_lock: Arc<RwLock<()>>,
}

impl Actor {
    fn act(mut self, shared: &Shared) {
        let all = shared.operations.iter();
        let weighted = Vec::from_iter(all.flat_map(|each| std::iter::repeat_n(each, each.0.1)));
        while !shared.stopping.load(Relaxed) {
            let ((.., change), done) = weighted[self.rng.usize(..weighted.len())];
            match change(&mut self) {
                Ok(()) => drop(done.fetch_add(1, Relaxed)),
                Err(_) => std::thread::yield_now(),
            }
        }
    }

    fn name(&mut self) -> &'static str {
        NAMES[self.rng.usize(..NAMES.len())]
    }

    fn xattr_name(&mut self) -> String {
        format!(
            "{}.{}",
            ["user", "trusted"][self.rng.usize(..2)],
            self.rng.u8(..2)
        )
    }

    fn offset(&mut self) -> u64 {
        self.rng.u64(..LARGEST_FILE)
    }

    fn bytes(&mut self, most: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.rng.usize(1..most)];
        self.rng.fill(&mut bytes);
        bytes
    }

    /// A name in some directory, which may be taken.
    fn new_name(&mut self) -> PathBuf {
        let mut path = self.top.clone().join(self.name());
        while self.rng.u8(..5) > 0 && path.is_dir() {
            path.push(self.name());
        }
        path
    }

    fn existing(&mut self) -> PathBuf {
        let tries = std::iter::repeat_with(|| self.new_name());
        let found = tries.take(8).find(|path| path.symlink_metadata().is_ok());
        found.unwrap_or_else(|| self.new_name())
    }

    fn options(flags: i32) -> fs::OpenOptions {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .custom_flags(flags | libc::O_NONBLOCK);
        options
    }

    fn change_bytes<T>(&mut self, change: impl FnOnce(&mut Self) -> T) -> T {
        let lock = Arc::clone(&self.bytes_lock);
        let _shared = lock.read().unwrap();
        change(self)
    }

    fn create(&mut self) -> io::Result<File> {
        self.change_bytes(|x| Self::options(libc::O_CREAT | libc::O_TRUNC).open(x.new_name()))
    }

    fn open(&mut self) -> io::Result<File> {
        Self::options(0).open(self.existing())
    }

    fn write(&mut self, file: &File) -> io::Result<()> {
        self.change_bytes(|x| file.write_all_at(&x.bytes(20_000), x.offset()))
    }

    fn append(&mut self) -> io::Result<()> {
        let mut file = Self::options(libc::O_APPEND).open(self.existing())?;
        self.change_bytes(|x| file.write_all(&x.bytes(3000)))
    }

    fn truncate(&mut self) -> io::Result<()> {
        self.change_bytes(|x| x.open()?.set_len(x.offset()))
    }

    fn punch(&mut self) -> io::Result<()> {
        self.allocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE)
    }

    fn allocate(&mut self, flags: FallocateFlags) -> io::Result<()> {
        self.change_bytes(|x| Ok(fallocate(x.open()?, flags, x.offset(), x.offset() / 4 + 1)?))
    }

    fn store_alone(&mut self) -> io::Result<()> {
        let lock = Arc::clone(&self.bytes_lock);
        let _alone = lock.write().unwrap();
        self.store_through_a_mapping()
    }

    fn store_through_a_mapping(&mut self) -> io::Result<()> {
        let mapping = Mapping::new(&self.open()?)?;
        let offset = self.rng.usize(..mapping.size().max(1));
        mapping.try_store(offset, &self.bytes(5000))
    }

    fn write_after_unlink(&mut self) -> io::Result<()> {
        let path = self.existing();
        let file = Self::options(0).open(&path)?;
        fs::remove_file(path)?;
        self.write(&file)
    }

    fn link_an_unnamed_file(&mut self) -> io::Result<()> {
        let file = Self::options(libc::O_TMPFILE).open(&self.top)?;
        self.write(&file)?;
        Ok(linkat(
            &file,
            "",
            CWD,
            self.new_name(),
            AtFlags::EMPTY_PATH,
        )?)
    }

    fn rename(&mut self, flags: RenameFlags) -> io::Result<()> {
        Ok(renameat_with(
            CWD,
            self.existing(),
            CWD,
            self.new_name(),
            flags,
        )?)
    }

    /// The only device is `/dev/null`, since other changes may write to it.
    fn make_special_file(&mut self) -> io::Result<()> {
        let kinds = [FileType::Fifo, FileType::Socket, FileType::CharacterDevice];
        let kind = kinds[self.rng.usize(..kinds.len())];
        Ok(mknodat(
            CWD,
            self.new_name(),
            kind,
            Mode::RUSR,
            makedev(1, 3),
        )?)
    }

    fn set_times(&mut self) -> io::Result<()> {
        let time = Timespec {
            tv_sec: self.rng.i64(-1_000_000_000..4_000_000_000),
            tv_nsec: self.rng.i64(0..1_000_000_000),
        };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        Ok(utimensat(
            CWD,
            self.existing(),
            &times,
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// In the kernel's form: a version, then the owner, one user, the group, the mask and others.
    fn set_acl(&mut self) -> io::Result<()> {
        let mut acl = 2_u32.to_le_bytes().to_vec();
        for tag in [0x01_u16, 0x02, 0x04, 0x10, 0x20] {
            acl.extend([tag, self.rng.u16(..8)].map(u16::to_le_bytes).concat());
            acl.extend(1234_u32.to_le_bytes());
        }
        let kind = ["access", "default"][self.rng.usize(..2)];
        xattr::set(self.existing(), format!("system.posix_acl_{kind}"), &acl)
    }
}

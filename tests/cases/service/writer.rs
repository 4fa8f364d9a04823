//! An application that makes each call twice: in the replicated directory, and in a plain one.
//! Both must give the same answer, and neither may fail.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use rig::process::sh;
use rig::until_true;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags, XattrFlags};

const THREADS: usize = 3;
/// How many rounds a directory, or a deleted file that is open, is kept for.
const LIFETIME: u64 = 5;
const LARGE_BYTES: usize = 300 << 10;

#[derive(Default)]
struct Progress {
    rounds: AtomicU64,
    is_stopping: AtomicBool,
    /// That of the first call which has failed.
    error: OnceLock<io::Error>,
}

pub(super) struct Writer {
    progress: Arc<Progress>,
    threads: Vec<JoinHandle<()>>,
    trees: [PathBuf; 2],
}

/// One thread's work in one directory.
struct Desk {
    top: PathBuf,
    /// Open from the first round to the last.
    log: File,
    deleted: Vec<File>,
}

impl Desk {
    fn new(top: PathBuf) -> Self {
        fs::create_dir(&top).unwrap();
        ["left", "right"]
            .iter()
            .for_each(|name| fs::write(top.join(name), name).unwrap());
        let log = File::options()
            .append(true)
            .create_new(true)
            .open(top.join("log"))
            .unwrap();
        Self {
            top,
            log,
            deleted: Vec::new(),
        }
    }

    /// Returns what it has read.
    fn round(&mut self, number: u64) -> io::Result<Vec<u8>> {
        let draft = self.top.join("draft");
        let folder = self.top.join(number.to_string());
        fs::create_dir(&draft)?;
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(draft.join("a"))?;
        fs::rename(&draft, &folder)?;
        file.write_all_at(
            &vec![
                number as u8;
                if number.is_multiple_of(8) {
                    LARGE_BYTES
                } else {
                    100
                }
            ],
            0,
        )?;
        rustix::fs::fsetxattr(&file, "user.draft", b"yes", XattrFlags::CREATE)?;
        rustix::fs::fremovexattr(&file, "user.draft")?;
        fs::hard_link(folder.join("a"), folder.join("b"))?;
        symlink("b", folder.join("c"))?;
        fs::remove_file(folder.join("a"))?;
        rustix::fs::renameat_with(
            CWD,
            self.top.join("left"),
            CWD,
            self.top.join("right"),
            RenameFlags::EXCHANGE,
        )?;

        let unnamed = File::from(rustix::fs::open(
            &folder,
            OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
            Mode::RUSR,
        )?);
        unnamed.write_all_at(b"unnamed", 0)?;
        rustix::fs::linkat(
            CWD,
            format!("/proc/self/fd/{}", unnamed.as_raw_fd()),
            CWD,
            folder.join("d"),
            AtFlags::SYMLINK_FOLLOW,
        )?;
        fs::rename(folder.join("d"), folder.join("b"))?;
        self.deleted.push(file);
        writeln!(self.log, "{number}")?;

        let mut read = fs::read(self.top.join("left"))?;
        read.extend(fs::read_dir(&folder)?.count().to_le_bytes());
        if let Some(old) = number.checked_sub(LIFETIME) {
            let file = self.deleted.remove(0);
            let mut bytes = [0; 100];
            file.write_all_at(b"late", 0)?;
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
            file.read_exact_at(&mut bytes, 0)?;
            read.extend(bytes);
            fs::remove_dir_all(self.top.join(old.to_string()))?;
        }
        Ok(read)
    }
}

impl Writer {
    pub(super) fn start(tree: &Path, plain: &Path) -> Self {
        let progress = Arc::<Progress>::default();
        let trees = [tree, plain].map(Path::to_owned);
        let spawn = |index: usize| {
            let progress = Arc::clone(&progress);
            let mut desks = trees
                .clone()
                .map(|tree| Desk::new(tree.join(index.to_string())));
            std::thread::spawn(move || {
                for number in (0..).take_while(|_| !progress.is_stopping.load(Ordering::Relaxed)) {
                    match desks.each_mut().map(|desk| desk.round(number)) {
                        [Ok(replicated), Ok(plain)] => assert_eq!(replicated, plain),
                        [Err(error), _] | [_, Err(error)] => {
                            panic!("{}", progress.error.get_or_init(|| error))
                        }
                    }
                    progress.rounds.fetch_add(1, Ordering::Relaxed);
                }
                desks[0].log.sync_all().unwrap();
            })
        };
        Self {
            threads: (0..THREADS).map(spawn).collect(),
            progress,
            trees,
        }
    }

    #[track_caller]
    pub(super) fn until_progress(&self) {
        let rounds = || self.progress.rounds.load(Ordering::Relaxed);
        let wanted = rounds() + 2 * THREADS as u64;
        until_true("the application goes on", || {
            assert!(
                !self.threads.iter().any(JoinHandle::is_finished),
                "a call of the application's has failed: {:?}",
                self.progress.error.get()
            );
            rounds() >= wanted
        });
    }

    #[track_caller]
    pub(super) fn finish(mut self) {
        self.until_progress();
        self.progress.is_stopping.store(true, Ordering::Relaxed);
        self.threads
            .drain(..)
            .for_each(|thread| thread.join().unwrap());
        sh(
            &self.trees[0],
            &format!("diff -r --no-dereference . {}", self.trees[1].display()),
        );
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.progress.is_stopping.store(true, Ordering::Relaxed);
    }
}

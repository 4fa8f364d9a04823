//! Runs a program in a mount namespace of its own, and ends all that it has started there.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use twinlog_problems::Failure;

const POLL: Duration = Duration::from_millis(20);
/// How long a process may take to end, once it has been told to.
const GRACE: Duration = Duration::from_secs(5);

/// Whatever still runs in it is ended as it is dropped.
pub(super) struct Enclosure {
    child: Child,
    /// While this is open, no other namespace can get its number.
    namespace: File,
}

fn not_allowed(cause: io::Error) -> Failure {
    Failure::failed(format!(
        "cannot give the program mounts of its own: {cause}; run this as root"
    ))
}

/// Only the calling thread gets the new namespace.
fn enter() -> io::Result<File> {
    unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)?;
    mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?;
    File::open("/proc/thread-self/ns/mnt")
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().expect("a panic ends the command"))
}

impl Enclosure {
    /// To be called before the work of a clone is spent.
    pub(super) fn require_allowed() -> Result<(), Failure> {
        on_own_thread(enter).map(drop).map_err(not_allowed)
    }

    /// The program finds the first directory of `cover` in place of the second.
    pub(super) fn start(
        mut command: Command,
        cover: Option<(&Path, &Path)>,
    ) -> Result<Self, Failure> {
        on_own_thread(move || {
            let namespace = enter().map_err(not_allowed)?;
            if let Some((clone, path)) = cover {
                mount_bind(clone, path).map_err(|cause| not_allowed(cause.into()))?;
                // It would otherwise start beneath the cover.
                if let Some(directory) = std::env::current_dir()
                    .ok()
                    .filter(|it| it.starts_with(path))
                {
                    command.current_dir(directory);
                }
            }
            let program = command.get_program().to_owned();
            let child = command
                .spawn()
                .map_err(|cause| Failure::failed(format!("cannot run {program:?}: {cause}")))?;
            Ok(Self { child, namespace })
        })
    }

    /// `None` if `goes_on` has ended the wait.
    pub(super) fn wait(&mut self, goes_on: impl Fn() -> bool) -> Option<ExitStatus> {
        while goes_on() {
            if let Some(status) = self.child.try_wait().ok()? {
                return Some(status);
            }
            std::thread::sleep(POLL);
        }
        None
    }

    fn processes(&self) -> Vec<Pid> {
        let own = self.namespace.metadata().map(|it| it.ino()).ok();
        let member = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
            (Some(entry.path().join("ns/mnt").metadata().ok()?.ino()) == own).then_some(pid)
        };
        fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(member)
            .collect()
    }
}

impl Drop for Enclosure {
    fn drop(&mut self) {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let began = Instant::now();
            let mut told = Vec::new();
            while began.elapsed() < GRACE
                && let running @ [_, ..] = &self.processes()[..]
            {
                // One that has just ended needs no signal.
                running
                    .iter()
                    .filter(|pid| !told.contains(*pid))
                    .for_each(|&pid| _ = kill(pid, signal));
                told = running.to_vec();
                std::thread::sleep(POLL);
            }
        }
        // It may have moved to another namespace.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

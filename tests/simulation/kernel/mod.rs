//! Stands in for Linux beneath unchanged daemons: their threads, clock, randomness, disks and sockets.
//!
//! `calls` takes the place of the C library's functions in this test program. They act as usual,
//! except on the threads that descend from [`run`]. Of those, one runs at a time, and the seed says which.
#![allow(unsafe_code)]

mod calls;
mod disk;
mod heap;
mod threads;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use fastrand::Rng;

pub(super) use self::disk::Disk;
use self::heap::Heap;
use self::threads::{Cause, Scheduler, Thread};

static KERNEL: Mutex<Option<Kernel>> = Mutex::new(None);

thread_local! {
    /// Empty on a thread that is not simulated, and while the kernel's own code runs.
    static CURRENT: Cell<Option<&'static Thread>> = const { Cell::new(None) };
}

struct Kernel {
    random: Rng,
    scheduler: Scheduler,
    /// One for each machine.
    disks: Vec<Disk>,
    descriptors: BTreeMap<RawFd, (&'static Process, Opened)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Opened {
    File {
        appends: bool,
    },
    UnixSocket,
    /// It is a Unix socket all the same.
    TcpSocket,
}

/// Threads that freeze and die together.
#[derive(Default)]
pub(super) struct Process {
    pub(super) name: String,
    /// Absent for the simulation's own, whose files meet no faults.
    machine: Option<usize>,
    is_frozen: AtomicBool,
    /// Steps until it freezes, unless that is zero.
    fuse: AtomicU32,
    heap: Heap,
}

fn with<T>(work: impl FnOnce(&mut Kernel) -> T) -> T {
    let current = CURRENT.take();
    let mut kernel = KERNEL.lock().unwrap_or_else(PoisonError::into_inner);
    let done = work(kernel.as_mut().expect("a simulation is running"));
    drop(kernel);
    CURRENT.set(current);
    done
}

/// Makes the calling thread the first of a simulation, for good.
pub(super) fn run(seed: u64, disks: Vec<Disk>) {
    let (scheduler, first) = Scheduler::new(Process::leak("simulation", None));
    *KERNEL.lock().unwrap() = Some(Kernel {
        random: Rng::with_seed(seed),
        descriptors: BTreeMap::new(),
        scheduler,
        disks,
    });
    CURRENT.set(Some(first));
}

/// A generator that follows from the seed.
pub(super) fn random() -> Rng {
    with(|kernel| kernel.random.fork())
}

/// Since the start.
pub(super) fn now() -> Duration {
    with(|kernel| kernel.scheduler.now)
}

pub(super) fn disk<T>(machine: usize, work: impl FnOnce(&mut Disk, &mut Rng) -> T) -> T {
    with(|kernel| work(&mut kernel.disks[machine], &mut kernel.random))
}

/// Until `wake` is called with that key. No other thread runs between a look at the key's subject and this.
pub(super) fn wait(key: usize, timeout: Duration) {
    threads::block(Some(Cause::Key(key)), now() + timeout);
}

pub(super) fn wake(key: usize) {
    with(|kernel| kernel.scheduler.wake(key, usize::MAX));
}

/// Precedes each change to a disk or a database. It takes time, and a crash can be aimed at it.
pub(super) fn step(longest: Duration) {
    let process = Process::current();
    let burn = |steps: u32| steps.checked_sub(1);
    if process.fuse.fetch_update(Relaxed, Relaxed, burn) == Ok(1) {
        process.set_frozen(true);
        wake(process.key());
    }
    threads::block(None, now() + longest.mul_f64(random().f64()));
}

impl Process {
    fn leak(name: &str, machine: Option<usize>) -> &'static Self {
        Box::leak(Box::new(Self {
            name: name.to_owned(),
            machine,
            ..Self::default()
        }))
    }

    pub(super) fn current() -> &'static Self {
        CURRENT.get().expect("the thread is simulated").process
    }

    pub(super) fn spawn(
        name: &str,
        machine: usize,
        main: impl FnOnce() + Send + 'static,
    ) -> &'static Self {
        let process = Self::leak(name, Some(machine));
        std::thread::spawn(main);
        with(|kernel| kernel.scheduler.give_newest_to(process));
        process
    }

    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn set_frozen(&self, is_frozen: bool) {
        self.is_frozen.store(is_frozen, Relaxed);
    }

    /// Returns once it has frozen just before that step, or else after `timeout`.
    pub(super) fn freeze_at_step(&self, step: u32, timeout: Duration) {
        self.fuse.store(step, Relaxed);
        wait(self.key(), timeout);
        self.fuse.store(0, Relaxed);
    }

    /// As `kill -9`: its threads never run again, and its files and sockets are closed.
    pub(super) fn kill(&self) {
        with(|kernel| {
            kernel.scheduler.forget(self);
            let is_own = |_: &_, (owner, _): &mut (&Self, _)| owner.key() == self.key();
            for (descriptor, _) in kernel.descriptors.extract_if(.., is_own) {
                // SAFETY: it is open, and its owner is on a stack that never runs again.
                drop(unsafe { OwnedFd::from_raw_fd(descriptor) });
            }
        });
    }

    /// The most that it has had allocated at once.
    pub(super) fn peak_bytes(&self) -> usize {
        self.heap.peak_bytes()
    }
}

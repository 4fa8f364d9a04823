//! Runs one thread at a time. Time passes only at a call to the kernel, and jumps when all threads wait.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;

use super::{CURRENT, Process, with};

pub(super) const NEVER: Duration = Duration::MAX;
const SWITCH: Duration = Duration::from_micros(1);

pub(super) struct Thread {
    pub(super) process: &'static Process,
    /// 1 once it is its turn. This alone is a real futex.
    baton: &'static AtomicU32,
}

/// What ends a wait before its time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Key(usize),
    Readable(RawFd),
}

struct Slot {
    thread: &'static Thread,
    handle: libc::pthread_t,
    cause: Option<Cause>,
    /// It can run from then on.
    until: Duration,
}

pub(super) struct Scheduler {
    pub(super) now: Duration,
    slots: Vec<Slot>,
}

impl Scheduler {
    pub(super) fn new(process: &'static Process) -> (Self, &'static Thread) {
        let mut scheduler = Self {
            now: Duration::ZERO,
            slots: Vec::new(),
        };
        let baton = Box::leak(Box::default());
        let first = scheduler.add(process, baton, 0);
        (scheduler, first)
    }

    pub(super) fn add(
        &mut self,
        process: &'static Process,
        baton: &'static AtomicU32,
        handle: libc::pthread_t,
    ) -> &'static Thread {
        let thread = Box::leak(Box::new(Thread { process, baton }));
        self.slots.push(Slot {
            thread,
            handle,
            cause: None,
            until: Duration::ZERO,
        });
        thread
    }

    /// That thread must not have run yet.
    pub(super) fn give_newest_to(&mut self, process: &'static Process) {
        let Slot { thread, handle, .. } = self.slots.pop().expect("a thread was just made");
        self.add(process, thread.baton, handle);
    }

    pub(super) fn forget(&mut self, process: &Process) {
        self.slots
            .retain(|slot| slot.thread.process.key() != process.key());
    }

    pub(super) fn is_running(&self, handle: libc::pthread_t) -> bool {
        self.slots.iter().any(|slot| slot.handle == handle)
    }

    /// Returns how many threads it has woken.
    pub(super) fn wake(&mut self, key: usize, most: usize) -> usize {
        let waiting = self
            .slots
            .iter_mut()
            .filter(|slot| slot.cause == Some(Cause::Key(key)));
        waiting
            .take(most)
            .map(|slot| (slot.cause, slot.until) = (None, Duration::ZERO))
            .count()
    }

    fn place_of(&self, baton: &AtomicU32) -> usize {
        let place = self
            .slots
            .iter()
            .position(|slot| std::ptr::eq(slot.thread.baton, baton));
        place.expect("a thread that runs has a slot")
    }

    /// Sockets are the real kernel's. What is written to one can be read at once, so this is repeatable.
    fn poll(&mut self) {
        let watch = |slot: &Slot| match slot.cause {
            Some(Cause::Readable(fd)) => Some(libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            }),
            _ => None,
        };
        let mut watched: Vec<_> = self.slots.iter().filter_map(watch).collect();
        // SAFETY: the pointer and the length are one vector's.
        unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as libc::nfds_t, 0) };
        for ready in watched.iter().filter(|one| one.revents != 0) {
            for slot in self
                .slots
                .iter_mut()
                .filter(|slot| slot.cause == Some(Cause::Readable(ready.fd)))
            {
                slot.cause = None;
                slot.until = Duration::ZERO;
            }
        }
    }

    fn choose(&mut self, random: &mut Rng) -> &'static AtomicU32 {
        self.poll();
        let thawed = || {
            self.slots
                .iter()
                .filter(|slot| !slot.thread.process.is_frozen.load(SeqCst))
        };
        let soonest = thawed()
            .map(|slot| slot.until)
            .min()
            .filter(|&until| until != NEVER);
        let now = soonest
            .expect("some thread waits for less than ever")
            .max(self.now + SWITCH);
        let due: Vec<_> = thawed()
            .filter(|slot| slot.until <= now)
            .map(|slot| slot.thread.baton)
            .collect();
        self.now = now;
        due[random.usize(..due.len())]
    }
}

fn futex(baton: &AtomicU32, operation: i32, value: u32) {
    let current = CURRENT.take();
    // SAFETY: a baton is never freed, and neither operation reads a further pointer that is not null.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            baton.as_ptr(),
            operation | libc::FUTEX_PRIVATE_FLAG,
            value,
            0usize,
        )
    };
    CURRENT.set(current);
}

fn hand_on(baton: &AtomicU32) {
    baton.store(1, SeqCst);
    futex(baton, libc::FUTEX_WAKE, 1);
}

fn await_turn(baton: &AtomicU32) {
    while baton.swap(0, SeqCst) == 0 {
        futex(baton, libc::FUTEX_WAIT, 0);
    }
}

/// Lets other threads run. True if `cause` has come before the time.
pub(super) fn block(cause: Option<Cause>, until: Duration) -> bool {
    let own = CURRENT.get().expect("the thread is simulated").baton;
    let next = with(|kernel| {
        let place = kernel.scheduler.place_of(own);
        let slot = &mut kernel.scheduler.slots[place];
        slot.cause = cause;
        slot.until = until;
        kernel.scheduler.choose(&mut kernel.random)
    });
    if !std::ptr::eq(next, own) {
        hand_on(next);
        await_turn(own);
    }
    with(|kernel| {
        let place = kernel.scheduler.place_of(own);
        kernel.scheduler.slots[place].cause.take().is_none()
    })
}

/// The whole life of a new thread.
pub(super) fn live(baton: &'static AtomicU32, main: impl FnOnce()) -> ! {
    await_turn(baton);
    CURRENT.set(Some(with(|kernel| {
        kernel.scheduler.slots[kernel.scheduler.place_of(baton)].thread
    })));
    main();
    CURRENT.set(None);
    hand_on(with(|kernel| {
        let scheduler = &mut kernel.scheduler;
        let ended = scheduler.slots.remove(scheduler.place_of(baton));
        scheduler.wake(ended.handle as usize, usize::MAX);
        scheduler.choose(&mut kernel.random)
    }));
    // The C library's own clean-up would run beside the next thread, and move that one's allocations.
    // SAFETY: the stack is never freed, so whatever still points into it stays good.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
    unreachable!("the thread has exited")
}

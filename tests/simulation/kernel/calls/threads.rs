//! Threads, time and randomness.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use libc::{
    c_int, c_long, c_uint, c_void, clockid_t, epoll_event, pthread_attr_t, pthread_t, timespec,
};
use nix::errno::Errno;

use super::fail;
use crate::kernel::threads::{Cause, NEVER, block, live};
use crate::kernel::{Process, now, random, with};

/// What each clock shows at the start. Code may count back from an instant.
const UPTIME: Duration = Duration::from_secs(1_000_000);
const DATE: Duration = Duration::from_secs(1_800_000_000);
/// So that a loop which only watches the clock ends.
const CLOCK_READ: Duration = Duration::from_nanos(100);
const LONGEST_PREEMPTION: Duration = Duration::from_millis(20);

type Main = extern "C" fn(*mut c_void) -> *mut c_void;

struct Start {
    baton: &'static AtomicU32,
    main: Main,
    argument: *mut c_void,
}

extern "C" fn begin(start: *mut c_void) -> *mut c_void {
    // SAFETY: `pthread_create` below has leaked it.
    let start = unsafe { &*start.cast::<Start>() };
    live(start.baton, || _ = (start.main)(start.argument))
}

fn duration(time: &timespec) -> Duration {
    Duration::new(time.tv_sec.unsigned_abs(), time.tv_nsec as u32)
}

fn origin(clock: clockid_t) -> Duration {
    if clock == libc::CLOCK_REALTIME {
        DATE
    } else {
        UPTIME
    }
}

/// Now and then another thread goes first, and seldom for long.
fn preempt() {
    let mut random = random();
    match random.u8(..) {
        0 => _ = block(None, now() + LONGEST_PREEMPTION.mul_f64(random.f64())),
        1..32 => _ = block(None, now()),
        _ => {}
    }
}

fn futex(
    word: &AtomicU32,
    operation: c_int,
    value: u32,
    timeout: impl FnOnce() -> Option<Duration>,
) -> c_long {
    let key = word.as_ptr().addr();
    let until = match operation & libc::FUTEX_CMD_MASK {
        libc::FUTEX_WAKE => {
            let woken = with(|kernel| kernel.scheduler.wake(key, value as usize));
            preempt();
            return woken as c_long;
        }
        libc::FUTEX_WAIT => timeout().map(|timeout| now().saturating_add(timeout)),
        libc::FUTEX_WAIT_BITSET => timeout().map(|deadline| deadline.saturating_sub(UPTIME)),
        other => panic!("the futex operation {other} is not simulated"),
    };
    if word.load(SeqCst) != value {
        fail(Errno::EAGAIN)
    } else if block(Some(Cause::Key(key)), until.unwrap_or(NEVER)) {
        0
    } else {
        fail(Errno::ETIMEDOUT)
    }
}

intercept! {
    // On Linux, a variadic function takes integers just as this one does.
    fn syscall(number: c_long, a: *mut u8, b: usize, c: usize, d: *const timespec, e: usize, f: usize) -> c_long |real| {
        match number {
            libc::SYS_futex => futex(AtomicU32::from_ptr(a.cast()), b as c_int, c as u32, || d.as_ref().map(duration)),
            libc::SYS_getrandom => getrandom(a, b, 0) as c_long,
            libc::SYS_io_uring_setup => fail(Errno::ENOSYS),
            _ => real(number, a, b, c, d, e, f),
        }
    }

    fn getrandom(buffer: *mut u8, length: usize, _flags: c_uint) -> isize |_| {
        if length > 0 {
            random().fill(std::slice::from_raw_parts_mut(buffer, length));
        }
        length.cast_signed()
    }

    fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int |_| {
        let shown = origin(clock) + with(|kernel| {
            kernel.scheduler.now += CLOCK_READ;
            kernel.scheduler.now
        });
        *time = timespec { tv_sec: shown.as_secs().cast_signed(), tv_nsec: shown.subsec_nanos().into() };
        0
    }

    fn nanosleep(time: *const timespec, rest: *mut timespec) -> c_int |_| {
        clock_nanosleep(libc::CLOCK_MONOTONIC, 0, time, rest)
    }

    fn clock_nanosleep(clock: clockid_t, flags: c_int, time: *const timespec, _rest: *mut timespec) -> c_int |_| {
        block(None, match flags {
            libc::TIMER_ABSTIME => duration(&*time).saturating_sub(origin(clock)),
            _ => now() + duration(&*time),
        });
        0
    }

    fn sched_yield() -> c_int |_| {
        if random().u8(..16) == 0 {
            block(None, now());
        }
        0
    }

    fn epoll_wait(epoll: c_int, events: *mut epoll_event, most: c_int, milliseconds: c_int) -> c_int |real| {
        let until = u64::try_from(milliseconds).map_or(NEVER, |timeout| now() + Duration::from_millis(timeout));
        block(Some(Cause::Readable(epoll)), until);
        real(epoll, events, most, 0)
    }

    fn pthread_create(handle: *mut pthread_t, options: *const pthread_attr_t, main: Main, argument: *mut c_void) -> c_int |real| {
let process = Process::current();
let baton = &*Box::leak(Box::default());
        let start = Box::into_raw(Box::new(Start { baton, main, argument }));
        assert_eq!(real(handle, options, begin, start.cast()), 0, "no more threads can be made");
        with(|kernel| kernel.scheduler.add(process, baton, *handle));
        0
    }

    fn pthread_join(handle: pthread_t, _result: *mut *mut c_void) -> c_int |_| {
        while with(|kernel| kernel.scheduler.is_running(handle)) {
            block(Some(Cause::Key(handle as usize)), NEVER);
        }
        0
    }
}

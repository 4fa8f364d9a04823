//! The C library's functions that a simulated thread gets another answer from.

/// Defines each function under its C name. Its body runs on simulated threads only, and may call `real`.
macro_rules! intercept {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty |$real:pat_param| $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            static NEXT: super::AtomicPtr<libc::c_void> = super::AtomicPtr::new(std::ptr::null_mut());
            type Real = unsafe extern "C" fn($($type),*) -> $result;
            // SAFETY: the signatures are the C library's. The caller has vouched for its arguments
            // as it would to that, and a body uses them only as that would.
            unsafe {
                let real = std::mem::transmute::<*mut libc::c_void, Real>(super::next(&NEXT, concat!(stringify!($name), "\0")));
                if super::CURRENT.get().is_none() {
                    return real($($argument),*);
                }
                let $real = real;
                $body
            }
        }
    )*};
}

mod files;
mod sockets;
mod threads;

use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libc::{c_int, c_void};
use nix::errno::Errno;

use super::{CURRENT, Opened, Process, with};

/// The function that would have been called. This takes no lock, since locks come through here.
fn next(known: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    if known.load(Relaxed).is_null() {
        // SAFETY: the name ends in a zero.
        known.store(
            unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) },
            Relaxed,
        );
    }
    known.load(Relaxed)
}

fn fail<T: From<i8>>(error: Errno) -> T {
    error.set();
    T::from(-1)
}

/// Has a new descriptor closed when its process is killed.
fn own(descriptor: c_int, opened: Opened) -> c_int {
    if descriptor >= 0 {
        let process = Process::current();
        with(|kernel| kernel.descriptors.insert(descriptor, (process, opened)));
    }
    descriptor
}

fn opened(descriptor: c_int) -> Option<Opened> {
    with(|kernel| Some(kernel.descriptors.get(&descriptor)?.1))
}

//! Counts the memory of each simulated process, by standing before the C library's allocator.

use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use libc::{c_int, c_void};

use super::CURRENT;

#[derive(Default)]
pub(super) struct Heap {
    bytes: AtomicIsize,
    peak_bytes: AtomicIsize,
}

impl Heap {
    pub(super) fn peak_bytes(&self) -> usize {
        self.peak_bytes.load(Relaxed).unsigned_abs()
    }
}

unsafe extern "C" {
    fn __libc_malloc(bytes: usize) -> *mut c_void;
    fn __libc_calloc(count: usize, bytes: usize) -> *mut c_void;
    fn __libc_memalign(alignment: usize, bytes: usize) -> *mut c_void;
    fn __libc_realloc(block: *mut c_void, bytes: usize) -> *mut c_void;
    fn __libc_free(block: *mut c_void);
}

/// `sign` is 1 for a block that has just been allocated, and -1 for one that is about to be freed.
///
/// # Safety
/// The block must be the allocator's, or null.
unsafe fn count(block: *mut c_void, sign: isize) -> *mut c_void {
    if let Some(thread) = CURRENT.get() {
        let heap = &thread.process.heap;
        // SAFETY: as the caller has promised.
        let growth = sign * unsafe { libc::malloc_usable_size(block) }.cast_signed();
        heap.peak_bytes
            .fetch_max(heap.bytes.fetch_add(growth, Relaxed) + growth, Relaxed);
    }
    block
}

macro_rules! allocator {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: each call goes on to the real allocator as it is.
            unsafe { $body }
        }
    )*};
}

allocator! {
    fn malloc(bytes: usize) -> *mut c_void {
        count(__libc_malloc(bytes), 1)
    }

    fn calloc(items: usize, bytes: usize) -> *mut c_void {
        count(__libc_calloc(items, bytes), 1)
    }

    fn posix_memalign(block: *mut *mut c_void, alignment: usize, bytes: usize) -> c_int {
        *block = count(__libc_memalign(alignment, bytes), 1);
        if (*block).is_null() { libc::ENOMEM } else { 0 }
    }

    fn realloc(block: *mut c_void, bytes: usize) -> *mut c_void {
        count(__libc_realloc(count(block, -1), bytes), 1)
    }

    fn free(block: *mut c_void) -> () {
        __libc_free(count(block, -1))
    }
}

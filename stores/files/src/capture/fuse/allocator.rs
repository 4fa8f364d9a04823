//! Keeps the buffers that requests are read into in memory.
//!
//! A thread that has been killed can still take one more request. If the kernel then has to fault a page
//! in, it gives up, and fails the application's call with `EIO` rather than sending it again. fuser makes
//! those buffers on its own threads and offers no hook before their first read, so the allocator is the one
//! place that sees them in time.

use std::alloc::{GlobalAlloc, Layout, System};

use crate::capture::protocol::MAX_WRITE_BYTES;
use crate::disk::fd_store;

const HEADER_BYTES: usize = 4096;
/// As the pinned release of fuser has it.
const BUFFER_BYTES: usize = (16 << 20) + HEADER_BYTES;

/// The system's allocator, which also locks FUSE's request buffers in memory while mounts are being kept.
///
/// A daemon must make this its `#[global_allocator]`, or a kill can fail a call that should only pause.
pub struct LockingAllocator;

#[expect(unsafe_code, reason = "an allocator cannot be written without")]
// SAFETY: each call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for LockingAllocator {
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller vouches for the layout.
        let memory = unsafe { System.alloc_zeroed(layout) };
        if layout.size() == BUFFER_BYTES && !memory.is_null() && fd_store::exists() {
            // SAFETY: the range lies within what was just allocated, and its bytes stay as they are.
            unsafe { libc::mlock(memory.cast(), MAX_WRITE_BYTES as usize + HEADER_BYTES) };
        }
        memory
    }

    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller vouches for the layout.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the memory came from the system's allocator, and the caller vouches for the rest.
        unsafe { System.realloc(memory, layout, size) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as in `realloc`.
        unsafe { System.dealloc(memory, layout) }
    }
}

//! Keeps the buffers that requests are read into in memory, and writable.
//!
//! A thread that has been killed can still take one more request. If the kernel then has to fault a page
//! in, it gives up, and fails the application's call with `EIO` rather than sending it again. A page needs a
//! fault when it is new or swapped out, and after a `fork`, as for a hook, has made it copy-on-write. fuser makes
//! those buffers on its own threads and offers no hook before their first read, so the allocator is the one
//! place that sees them in time.

#![expect(unsafe_code, reason = "an allocator cannot be written without")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::capture::protocol::MAX_WRITE_BYTES;
use crate::disk::fd_store;

const HEADER_BYTES: usize = 4096;
/// As the pinned release of fuser has it.
const BUFFER: Layout = Layout::new::<[u8; (16 << 20) + HEADER_BYTES]>();
const LARGEST_REQUEST_BYTES: usize = MAX_WRITE_BYTES as usize + HEADER_BYTES;

/// The system's allocator, but for FUSE's request buffers. It locks those in memory while mounts are being kept.
///
/// A daemon must make this its `#[global_allocator]`, or a kill can fail a call that should only pause.
pub struct LockingAllocator;

/// Each has a mapping of its own, so that what is set here ends with it. Null if there is no memory.
fn map_buffer() -> *mut u8 {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks a range that is not in use.
    let mapped =
        unsafe { mm::mmap_anonymous(ptr::null_mut(), BUFFER.size(), access, MapFlags::PRIVATE) };
    let Ok(memory) = mapped else {
        return ptr::null_mut();
    };
    if fd_store::exists() {
        // SAFETY: the range lies within the new mapping, and its bytes stay as they are. A child only runs its
        // program, and never reads a request.
        unsafe {
            let _ = mm::madvise(memory, LARGEST_REQUEST_BYTES, Advice::LinuxDontFork);
            let _ = mm::mlock(memory, LARGEST_REQUEST_BYTES);
        }
    }
    memory.cast()
}

// SAFETY: the layout alone says who makes and frees a block. A new mapping is aligned, and full of zeros.
unsafe impl GlobalAlloc for LockingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout == BUFFER {
            return map_buffer();
        }
        // SAFETY: the caller vouches for the layout.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if layout == BUFFER {
            return map_buffer();
        }
        // SAFETY: the caller vouches for the layout.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the block, and that the new size fits the alignment. What is copied
        // lies within both blocks.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, old.align());
            if old != BUFFER && new != BUFFER {
                return System.realloc(memory, old, size);
            }
            let moved = self.alloc(new);
            if !moved.is_null() {
                ptr::copy_nonoverlapping(memory, moved, old.size().min(size));
                self.dealloc(memory, old);
            }
            moved
        }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller vouches that the block was made with this layout.
        unsafe {
            if layout == BUFFER {
                let _ = mm::munmap(memory.cast(), layout.size());
            } else {
                System.dealloc(memory, layout);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_its_bytes_as_it_grows_to_a_buffers_size_and_past_it() {
        let mut layout = Layout::new::<[u8; 5]>();
        // SAFETY: each call is given the layout that the block has by then.
        unsafe {
            let mut block = LockingAllocator.alloc(layout).cast::<[u8; 5]>();
            block.write(*b"bytes");
            for size in [BUFFER.size(), BUFFER.size() + 1, BUFFER.size(), 5] {
                block = LockingAllocator.realloc(block.cast(), layout, size).cast();
                layout = Layout::array::<u8>(size).unwrap();
                assert_eq!(block.read(), *b"bytes");
            }
            LockingAllocator.dealloc(block.cast(), layout);
        }
    }
}

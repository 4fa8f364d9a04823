//! The C library keeps what is freed for later, and work on a whole store frees more than all that stays.

/// To be called after such work.
#[cfg_attr(
    target_env = "gnu",
    expect(unsafe_code, reason = "no crate of ours wraps malloc_trim")
)]
pub fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that is free, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has large blocks returned to the system as they are freed. Left to itself, the library raises its bound for
/// that to 32 MiB, and each thread then keeps its own.
#[cfg_attr(
    target_env = "gnu",
    expect(unsafe_code, reason = "no crate of ours wraps mallopt")
)]
pub fn keep_no_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set numbers, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}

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

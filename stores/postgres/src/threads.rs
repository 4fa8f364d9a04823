//! Threads that last no longer than the call that starts them.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use crate::Result;

/// A thread's panic goes on in the caller.
pub(crate) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs `work`, and meanwhile calls `watch` at intervals. An error of `watch` is reported in place of
/// that of `work`, which it has usually caused.
pub(crate) fn watched<T>(
    interval: Duration,
    mut watch: impl FnMut() -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (working, ended) = channel::<()>();
    std::thread::scope(|scope| {
        let watching = scope.spawn(move || {
            while ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                watch()?;
            }
            Ok(())
        });
        let done = work();
        drop(working);
        join(watching).and(done)
    })
}

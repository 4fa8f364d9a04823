//! A repair's transactions, which give up on a lock sooner than keep apply waiting behind them.

use super::Mender;
use crate::client::Connection;
use crate::fence::{FENCE_CHANGES, OPEN_LARGE_OBJECTS};
use crate::{Error, Result};

/// Apply queues behind a repair that waits for a lock.
const LOCK_WAIT: &str = "200ms";
/// The server cancels an autovacuum that is in the way only as it looks for a deadlock.
const DEADLOCK_WAIT: &str = "50ms";
const LOCK_TRIES: u32 = 3;

impl Mender<'_> {
    pub(super) fn transaction<T>(
        &mut self,
        work: impl FnMut(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        self.within(work, &format!("{FENCE_CHANGES} COMMIT"))
    }

    /// A transaction that is undone.
    pub(super) fn trial<T>(&mut self, work: impl FnMut(&mut Connection) -> Result<T>) -> Result<T> {
        self.within(work, "ROLLBACK")
    }

    fn within<T>(
        &mut self,
        mut work: impl FnMut(&mut Connection) -> Result<T>,
        end: &str,
    ) -> Result<T> {
        // With snapshots there is no apply to keep waiting.
        let wait = if self.backup.groups.has_journal() {
            LOCK_WAIT
        } else {
            "0"
        };
        let begin = format!(
            "BEGIN; SET LOCAL lock_timeout = '{wait}'; SET LOCAL deadlock_timeout = '{DEADLOCK_WAIT}'; {OPEN_LARGE_OBJECTS}"
        );
        let mut tries = 1..LOCK_TRIES;
        loop {
            let connection = &mut self.connection;
            let done = connection.run(&begin).and_then(|()| work(connection));
            let error = match done.and_then(|done| connection.run(end).map(|()| done)) {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            if !matches!(error, Error::Interrupted)
                && connection.run("ROLLBACK").is_ok()
                && error.is_about_a_lock()
                && tries.next().is_some()
            {
                // An open transaction of the primary's may have the lock, and may stay open for long.
                for set_aside in
                    self.each_group(|group| Ok::<_, Error>(group.applier()?.set_cycles_aside()?))
                {
                    set_aside?;
                }
                continue;
            }
            return Err(error);
        }
    }
}

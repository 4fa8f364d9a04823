//! What a daemon leaves behind when it stops.

use std::sync::atomic::Ordering;

use super::Daemon;
use crate::failure::Failure;

#[derive(Clone, Copy)]
pub(super) enum Parting {
    ForGood,
    /// Another daemon follows at once. Mounts and fences stay, and synchronous commits wait for it.
    ForRestart,
    /// It could not start.
    Refused,
}

impl Daemon {
    /// Leaves every directory plain. A fenced database stays fenced.
    pub(crate) fn stop(&self) -> Result<(), Failure> {
        self.part(Parting::ForGood)
    }

    pub(super) fn part(&self, parting: Parting) -> Result<(), Failure> {
        self.halt.stop();
        let _turn = self.turn.lock();
        let duty = self.duty();
        let stop = || duty.as_ref().map_or(Ok(()), |duty| duty.stop());
        match parting {
            Parting::ForRestart => {
                let primaries = duty.iter().flat_map(|duty| duty.primaries());
                primaries
                    .flat_map(|primary| primary.sources())
                    .for_each(|source| source.expect_restart());
                // The next daemon recovers from it, whereas an exit with a failure would release the mounts.
                if let Err(failure) = stop() {
                    tracing::warn!("{}", failure.message);
                }
                Ok(())
            }
            Parting::Refused
                if self.is_settled.load(Ordering::Relaxed) && !self.role().takes_writes() =>
            {
                stop()
            }
            Parting::ForGood | Parting::Refused => {
                let stopped = stop();
                let paths = self
                    .local
                    .groups()
                    .filter_map(|(_, group)| group.path.as_ref());
                paths
                    .map(|path| twinlog_files::uncover(path).map_err(Failure::from))
                    .fold(stopped, Result::and)
            }
        }
    }
}

//! Lets a pause or a stop reach work that is under way.

use tokio::sync::watch;

use crate::Error;

/// What the operator wants of a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum RunState {
    #[default]
    Run,
    Pause,
    Stop,
}

/// Work that may take long checks this, and gives up with [`Error::Cancelled`].
#[derive(Clone, Default)]
pub struct Cancel(watch::Sender<RunState>);

impl Cancel {
    pub fn check(&self) -> Result<(), Error> {
        match self.run_state() {
            RunState::Run => Ok(()),
            RunState::Pause | RunState::Stop => Err(Error::Cancelled),
        }
    }

    pub fn stop(&self) {
        self.set(RunState::Stop);
    }

    pub fn is_stopping(&self) -> bool {
        self.run_state() == RunState::Stop
    }

    pub(crate) fn run_state(&self) -> RunState {
        *self.0.borrow()
    }

    /// A stop is final.
    pub(crate) fn set(&self, run_state: RunState) {
        self.0.send_modify(|old| {
            if *old != RunState::Stop {
                *old = run_state;
            }
        });
    }

    pub(crate) async fn until(&self, wanted: impl Fn(RunState) -> bool) {
        let _ = self
            .0
            .subscribe()
            .wait_for(|&run_state| wanted(run_state))
            .await;
    }

    pub(crate) async fn guard<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            () = self.until(|run_state| run_state != RunState::Run) => Err(Error::Cancelled),
            result = work => result,
        }
    }
}

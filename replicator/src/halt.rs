//! Lets a pause or a stop reach work that is under way.

use tokio::sync::watch;

use crate::Error;

/// What the operator wants of a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Wish {
    #[default]
    Run,
    Pause,
    Stop,
}

/// Work that may take long checks this, and gives up with [`Error::Halted`].
#[derive(Clone, Default)]
pub struct Halt(watch::Sender<Wish>);

impl Halt {
    pub fn check(&self) -> Result<(), Error> {
        match self.wish() {
            Wish::Run => Ok(()),
            Wish::Pause | Wish::Stop => Err(Error::Halted),
        }
    }

    pub fn stop(&self) {
        self.set(Wish::Stop);
    }

    pub fn is_stopping(&self) -> bool {
        self.wish() == Wish::Stop
    }

    pub(crate) fn wish(&self) -> Wish {
        *self.0.borrow()
    }

    /// A stop is final.
    pub(crate) fn set(&self, wish: Wish) {
        self.0.send_modify(|old| {
            if *old != Wish::Stop {
                *old = wish;
            }
        });
    }

    pub(crate) async fn until(&self, wanted: impl Fn(Wish) -> bool) {
        let _ = self.0.subscribe().wait_for(|&wish| wanted(wish)).await;
    }

    pub(crate) async fn guard<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            () = self.until(|wish| wish != Wish::Run) => Err(Error::Halted),
            result = work => result,
        }
    }
}

//! Keeps a copy or a repair from emptying a backup, as rsync's `--max-delete` does. An unmounted disk on
//! the primary looks like that.

use crate::{Error, StoreKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeleteGuard {
    On,
    /// By the operator's word, or because the journal itself asks for the copy.
    Off,
}

impl DeleteGuard {
    pub fn unless(is_forced: bool) -> Self {
        if is_forced { Self::Off } else { Self::On }
    }

    /// `before` and `after` count all that a group has in the store.
    pub fn check(self, store: StoreKind, before: u64, after: u64) -> Result<(), Error> {
        let (unit, least) = store.facts().guarded;
        let lost = before.saturating_sub(after);
        if self == Self::Off || lost < least || lost <= after {
            return Ok(());
        }
        let everything = store.facts().everything;
        let quote = if everything.contains('*') { "'" } else { "" };
        Err(Error::Guarded(format!(
            "that would delete most of this backup, {lost} of about {before} {unit}, so it is left \
             as it is. If the primary is right, run `twinlog resync {quote}{everything}{quote} --force`"
        )))
    }
}

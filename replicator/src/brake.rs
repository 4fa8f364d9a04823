//! Keeps a copy or a repair from emptying a backup. An unmounted disk on the primary looks like that.

use twinlog_journal::StoreKind;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Brake {
    On,
    /// By the operator's word, or because the journal itself asks for the copy.
    Off,
}

impl Brake {
    /// `before` and `after` count all of a group's files, or all of its rows.
    pub fn check(self, store: StoreKind, before: u64, after: u64) -> Result<(), Error> {
        // Below these, ordinary use would trip it.
        let (least, unit, everything) = match store {
            StoreKind::Files => (10, "files and directories", "file:."),
            StoreKind::Tables => (50, "rows", "'table:*'"),
        };
        let lost = before.saturating_sub(after);
        if self == Self::On && lost >= least && lost > after {
            Err(Error::Braked(format!(
                "that would delete most of this backup, {lost} of about {before} {unit}, so it is \
             left as it is. If the primary is right, run `twinlog resync {everything} --force`"
            )))
        } else {
            Ok(())
        }
    }
}

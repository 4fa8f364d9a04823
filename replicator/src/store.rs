//! What a kind of store provides: a [`Source`] on the primary, and a [`Replica`] on a backup.
//!
//! All of these calls block.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, Sequence, StoreKind};

use crate::{Alarm, Backlog, Channel, Error, OpenCycle};

/// The stretch of the journal during which a copy was read.
///
/// The copy has every change through `as_of`, some later ones, and none after `end`. Replaying
/// the entries in between makes it exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopySpan {
    pub as_of: Sequence,
    pub end: Sequence,
}

/// Captures a store's changes into the journal, through the appender that it was started with.
///
/// Whenever it may have missed a change, it appends a gap mark.
pub trait Source: Send + Sync {
    fn kind(&self) -> StoreKind;

    /// Gets every change made so far into the journal, or behind a gap mark. False if it cannot yet.
    fn settle(&self) -> bool;

    /// Answers [`Replica::fetch`].
    fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, Error>;

    /// Ends capture, and leaves the store as it would be without twinlog.
    fn stop(&self) -> Result<(), Error>;
}

/// What a replica may expect after a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterCheckpoint {
    MoreChanges,
    /// Nothing for now, so any change that is found later was made by someone else.
    Rest,
}

/// Applies a store's changes on a backup.
///
/// After any error, the next call is [`Replica::recover`] or [`Replica::fetch`].
pub trait Replica: Send {
    fn kind(&self) -> StoreKind;

    /// The last entry that is recorded as applied.
    fn applied(&self) -> Sequence;

    /// Reading resumes after this entry. An open cycle holds it back.
    fn needed_after(&self) -> Sequence {
        self.applied()
    }

    fn open_cycles(&self) -> Vec<OpenCycle> {
        Vec::new()
    }

    /// Brings the store to a known state, whatever a crash left of the entries in `backlog`.
    /// It may move the position to the backlog's end.
    fn recover(&mut self, backlog: &Backlog) -> Result<(), Error>;

    /// False before the first copy, or if recovery found objects that only a resync can mend.
    fn is_whole(&self) -> bool;

    /// Applies one of this store's entries, or hands it to a worker.
    fn apply(&mut self, sequence: Sequence, body: &Body<'_>) -> Result<(), Error>;

    /// Called when there is nothing more to apply, and every few seconds while that lasts.
    /// It may ask to be called again sooner.
    fn idle(&mut self) -> Result<Option<Duration>, Error>;

    /// Makes all changes so far durable, and records `through` as the position.
    fn checkpoint(&mut self, through: Sequence, after: AfterCheckpoint) -> Result<(), Error>;

    /// Stages a copy of whatever differs from the source. The store itself stays as it is.
    fn fetch(&mut self, channel: &mut Channel, progress: &Alarm) -> Result<(), Error>;

    /// Commits to the staged copy. The next recovery puts it in place.
    fn adopt(&mut self, as_of: Sequence) -> Result<(), Error>;
}

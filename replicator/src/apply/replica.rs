//! The backup's half of the store contract. Only the store's applier calls it, and each call blocks.

use std::time::Duration;

use twinlog_journal::{Entry, ObjectId, Sequence};

use super::Backlog;
use crate::{
    Alarm, Channel, CopySpan, DeleteGuard, Error, ObjectName, OpenCycle, Pattern, Spilled,
};

/// Blocks until this node has received the journal up to the end of a span.
///
/// A copy that is committed sooner may hold changes that no later primary has, and the journals would not show it.
pub type AwaitSpan<'a> = &'a dyn Fn(CopySpan) -> Result<(), Error>;

/// What a replica may expect after a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterCheckpoint {
    MoreChanges,
    /// Nothing for now, so any change that is found later was made by someone else.
    Rest,
    /// An object is about to leave `active`, so nothing may be left half applied.
    Barrier,
}

/// Applies a store's changes on a backup.
///
/// After any error, the next call is [`Replica::recover`] or [`Replica::fetch`].
pub trait Replica: Send + 'static {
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

    /// False before the first copy, or if only a copy of the whole store can mend it.
    fn is_consistent(&self) -> bool;

    /// As `is_consistent`, from what was found at its opening.
    fn has_copy(&self) -> bool {
        self.is_consistent()
    }

    /// Applies one of this store's entries, hands it to a worker, or diverts it.
    fn apply(&mut self, sequence: Sequence, entry: &Entry<'_>) -> Result<(), Error>;

    /// Durably takes on the ids by which a new primary knows the objects. A recovery follows, since what
    /// has been read so far means nothing now. A store whose ids are the same everywhere meets no such entry.
    fn renumber(&mut self, takeover: Sequence, _detail: &[u8]) -> Result<(), Error> {
        Err(Error::UnknownEntry(takeover))
    }

    /// Durably applies changes from a spill queue. After a crash they may be offered again.
    fn catch_up(&mut self, id: ObjectId, changes: Vec<Spilled>) -> Result<(), Error>;

    /// The objects in the namespace, each under every name of it that fits.
    fn objects(&self, pattern: Option<&Pattern>) -> Vec<(ObjectId, ObjectName)>;

    /// Called when there is nothing more to apply, and every few seconds while that lasts.
    /// It may ask to be called again sooner.
    fn idle(&mut self) -> Result<Option<Duration>, Error>;

    /// Makes all changes so far durable, and records `through` as the position.
    fn checkpoint(&mut self, through: Sequence, after: AfterCheckpoint) -> Result<(), Error>;

    /// Called every few seconds during a pause. It changes nothing in the store.
    fn while_paused(&mut self) {}

    /// Flags all that someone else has changed up to now, whatever that costs. It follows a checkpoint, and
    /// fails if the store is not the one that a takeover would serve.
    fn verify_untouched(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Stages a copy of whatever differs from the source. Readers of the store see nothing of it yet.
    ///
    /// A store that cannot stage commits it here, after a call of `await_span`.
    fn fetch(
        &mut self,
        channel: &mut Channel,
        progress: &Alarm,
        guard: DeleteGuard,
        await_span: AwaitSpan<'_>,
    ) -> Result<(), Error>;

    /// Commits to the staged copy. It is in place once the next recovery has run, at the latest.
    fn adopt(&mut self, as_of: Sequence) -> Result<(), Error>;
}

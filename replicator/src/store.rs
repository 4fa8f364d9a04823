//! What a kind of store provides: a [`Source`] on the primary, and a [`Replica`] on a backup.
//!
//! All of these calls block.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Appender, Entry, ObjectId, Sequence, StoreKind};

use crate::{
    Alarm, Backlog, Brake, Channel, Error, Halt, Listed, ObjectName, OpenCycle, Order, Pattern,
    Problems, Receipts, Roster, Salvage, Spilled,
};

/// What a source is given of its group.
#[derive(Clone)]
pub struct Outlet {
    pub appender: Arc<Appender>,
    pub problems: Problems,
    /// Present with synchronous delivery.
    pub receipts: Option<Arc<Receipts>>,
}

/// What a replica is given of its group.
#[derive(Clone)]
pub struct Inlet {
    pub roster: Arc<Roster>,
    pub salvage: Arc<Salvage>,
    pub halt: Halt,
    pub problems: Problems,
}

/// The stretch of the journal during which a copy was read.
///
/// The copy has every change through `as_of`, some later ones, and none after `end`. Replaying
/// the entries in between makes it exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopySpan {
    pub as_of: Sequence,
    pub end: Sequence,
}

/// Blocks until this node has received the journal up to the end of a span.
///
/// A copy that is committed sooner may hold changes that no later primary has, and the journals would not show it.
pub type AwaitSpan<'a> = &'a dyn Fn(CopySpan) -> Result<(), Error>;

/// Whether the application could write to a store, were it not fenced. The worst is last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StoreCondition {
    Working,
    /// It is fenced at once, or as soon as it comes back.
    Failed,
    /// It can be neither captured nor fenced, but the application may still be writing to it.
    OutOfReach,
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

    /// Answers a backup that audits or copies single objects.
    fn serve_comparison(&self, channel: &mut Channel) -> Result<(), Error>;

    /// The objects of the whole store, whatever their groups. Each name of one is listed.
    fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<Listed>, Error>;

    /// Durable on return. It gives the objects that it changed, as they stood before.
    fn obey(&self, order: &Order) -> Result<Vec<Listed>, Error>;

    fn condition(&self) -> StoreCondition;

    /// How long ago the changes were made that are only now being journaled.
    fn lag(&self) -> Duration {
        Duration::ZERO
    }

    /// Once this has fenced the store, no change is under way, and none succeeds, also through what was
    /// opened before. After a failure it goes on trying.
    fn set_fenced(&self, is_fenced: bool) -> Result<(), Error>;

    /// Says that another daemon follows this one at once. `stop` then leaves in place what makes the
    /// application wait for that.
    fn expect_restart(&self);

    /// Ends capture. A store that is not fenced is left as it would be without twinlog.
    fn stop(&self) -> Result<(), Error>;
}

/// What a replica may expect after a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterCheckpoint {
    MoreChanges,
    /// Nothing for now, so any change that is found later was made by someone else.
    Rest,
    /// The roster is about to change, so nothing may be left half applied.
    Barrier,
}

/// Applies a store's changes on a backup.
///
/// After any error, the next call is [`Replica::recover`] or [`Replica::fetch`].
pub trait Replica: Any + Send {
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

    /// False before the first copy, or if only a copy of the whole store can mend it.
    fn is_whole(&self) -> bool;

    /// Applies one of this store's entries, hands it to a worker, or diverts it.
    fn apply(&mut self, sequence: Sequence, entry: &Entry<'_>) -> Result<(), Error>;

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
        brake: Brake,
        await_span: AwaitSpan<'_>,
    ) -> Result<(), Error>;

    /// Commits to the staged copy. It is in place once the next recovery has run, at the latest.
    fn adopt(&mut self, as_of: Sequence) -> Result<(), Error>;
}

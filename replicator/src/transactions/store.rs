//! What a store with transactions provides. All of these calls block.

use twinlog_journal::{CommitLsn, CycleId, ObjectId, Sequence};

use super::Record;
use crate::{Alarm, AwaitSpan, Channel, DeleteGuard, Error, ObjectName, Spilled};

/// One change, whole even if the journal holds it in parts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub object: ObjectId,
    pub payload: Box<[u8]>,
    pub(super) savepoint: Option<CycleId>,
    pub(super) route: Route,
}

/// Which worker may apply a change. It must depend on nothing but the change and the schema,
/// and be the same in every release, because recorded progress relies on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Changes with equal hashes keep their order. Others are independent.
    Hashed(u32),
    /// It keeps its place among all changes.
    Ordered,
    /// The same, and it locks readers out, so it waits for its commit.
    Exclusive,
    /// The same, and it changes how all later ones are routed and applied. It is given to a session
    /// by itself.
    Schema,
    /// It cannot be applied. A copy from after its commit takes its place.
    Copy,
    /// The store lacks its object. That is no loss, since the object is copied if it ever joins.
    Unknown,
}

/// How the store itself knows a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId(pub i64);

/// One connection to the store. Dropping it rolls back what it has not committed.
pub trait Session: Send {
    fn id(&self) -> SessionId;

    /// Has the effect of the items in their order. Begins a transaction if none is open.
    fn apply(&mut self, items: &[Item]) -> Result<(), Error>;

    /// Stores `record` in the same transaction, in place of that worker's last one.
    ///
    /// A crash may take back a commit that is not `durable`, but only with all that followed it.
    fn commit(&mut self, record: &Record, durable: bool) -> Result<(), Error>;
}

pub trait CycleStore: Send {
    /// Ends every earlier session, also those of a killed daemon, and then reads what they stored.
    /// There are no records before the first copy.
    fn recover(&mut self) -> Result<Vec<Record>, Error>;

    fn session(&self) -> Result<Box<dyn Session>, Error>;

    fn route(&self, object: ObjectId, payload: &[u8]) -> Route;

    /// Called before the commit `lsn` changes the schema, with all earlier commits applied. It may wait a
    /// moment for other groups on the store.
    fn await_turn(&mut self, _lsn: CommitLsn) -> Result<(), Error> {
        Ok(())
    }

    /// Takes note of a change to the schema that a session has applied, and not yet committed.
    fn revise(&mut self);

    /// Whether the object is one that this group does not carry.
    fn ignores(&self, object: ObjectId) -> bool;

    fn members(&self) -> Vec<(ObjectId, ObjectName)>;

    /// `None` for an object that the schema lacks.
    fn name(&self, object: ObjectId) -> Option<ObjectName>;

    /// The last entry that changed the members.
    fn members_as_of(&self) -> Sequence;

    /// Durable on return.
    fn set_member(
        &mut self,
        object: ObjectId,
        is_member: bool,
        entry: Sequence,
    ) -> Result<(), Error>;

    /// Each object's id now, and its id from a takeover entry on.
    fn new_ids(&self, detail: &[u8]) -> Result<Vec<(ObjectId, ObjectId)>, Error>;

    /// Durably takes on the new primary's ids, and `record` in place of all others.
    fn renumber(&mut self, detail: &[u8], record: &Record) -> Result<(), Error>;

    /// Durably applies those of the changes that it has not applied before.
    fn catch_up(&mut self, object: ObjectId, changes: Vec<Spilled>) -> Result<(), Error>;

    /// The sessions that hold a lock which one of `waiting` needs. Until the next call, the store
    /// itself reports any that are someone else's.
    ///
    /// It fails if the store is down, or has restarted since the last recovery.
    fn blockers(&mut self, waiting: &[SessionId]) -> Result<Vec<SessionId>, Error>;

    /// Replaces the store's records with one for a place in the journal. It either gives the store the
    /// source's content as of there, or asks for a resync of each object.
    fn fetch(
        &mut self,
        channel: &mut Channel,
        progress: &Alarm,
        guard: DeleteGuard,
        await_span: AwaitSpan<'_>,
    ) -> Result<(), Error>;
}

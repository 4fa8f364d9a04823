//! What a journal records. Whatever derives `Serialize` here is stored: add enum variants at the end,
//! and no fields.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::stored::StoredBody;
use crate::{Sequence, Timestamp};

/// An object's identity within its store. It is the same on all nodes and outlives renames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u64);

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Which of a group's stores an entry belongs to. Only that store can read the entry's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StoreId(pub u8);

/// A transaction, or a savepoint within one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CycleId(pub u64);

/// A commit's place in its store's own order. It tells one that was journaled twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CommitLsn(pub u64);

/// The transaction that a change belongs to, and the innermost savepoint that can undo it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cycle {
    pub id: CycleId,
    pub savepoint: Option<CycleId>,
}

/// How far a change reaches, or that it is not yet whole. It lets one be routed without reading its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// Only its own object. It may be reordered against other objects' changes, or set aside.
    Content,
    /// Which objects exist, what they are called, or how they are defined. It keeps its place in the order.
    Names,
    /// The payload is too large for one entry, and goes on in its cycle's next change.
    Part,
    /// As `Names`, and it takes a name away that a row may refer to. It waits for a [`Mark::ConsistencyPoint`].
    Removal,
}

/// One change to one object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change<'a> {
    pub store: StoreId,
    pub object: ObjectId,
    pub scope: Scope,
    /// Absent in a store that has no transactions.
    pub cycle: Option<Cycle>,
    #[serde(borrow, with = "serde_bytes")]
    pub payload: &'a [u8],
}

/// An entry that changes no object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// The store may have changed in ways that the journal lacks. A backup must resync.
    Gap(StoreId),
    /// Someone waits for a backup to apply the journal up to here.
    Barrier,
    /// The journal is being written again after entries were lost. It makes the hole visible.
    Resumed,
    /// Every open cycle is void. Those that are still going are journaled again from their start.
    Abandon(StoreId),
    /// A gap that follows a clean stop. The journal lacks only what has changed since that, so a backup
    /// which stands here can still take over.
    Downtime { store: StoreId, since: Timestamp },
    /// Every change that the store had taken by that time is in an earlier entry.
    Heartbeat { store: StoreId, as_of: Timestamp },
    /// The commits up to here go with the files as they were just before that entry, or else here.
    ConsistencyPoint { next_removal: Option<Sequence> },
    /// A new primary has taken over without some entries, and so no backup applies them.
    Discard(Discard),
    /// Objects are about to leave for another group.
    Departure,
    /// Every change from before that time is in an earlier entry, but for those of objects that are not journaled. It
    /// stands in for a heartbeat that such an object holds back.
    Settled(Timestamp),
}

/// The end of a journal that no consistency point covers. Each store has its own last entry before that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Discard {
    pub files_after: Sequence,
    pub tables_after: Sequence,
    pub through: Sequence,
}

/// What an entry says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredBody<'a>", into = "StoredBody<'a>")]
pub enum Body<'a> {
    Change(#[serde(borrow)] Change<'a>),
    Mark(Mark),
    /// Journaling starts for an object that already exists.
    Start {
        store: StoreId,
        object: ObjectId,
        /// What the store needs to take the object in.
        detail: &'a [u8],
    },
    /// Journaling ends for an object that goes on existing.
    End {
        store: StoreId,
        object: ObjectId,
    },
    Commit {
        store: StoreId,
        cycle: CycleId,
        lsn: CommitLsn,
    },
    /// Undoes a whole cycle, or just one of its savepoints.
    Rollback {
        store: StoreId,
        cycle: Cycle,
    },
    /// Who has a cycle open.
    Holder {
        store: StoreId,
        cycle: CycleId,
        holder: &'a [u8],
    },
    /// A new primary goes on from the entry before, and knows the store's objects by other ids.
    Takeover {
        store: StoreId,
        detail: &'a [u8],
    },
    /// The operator's name for this place, from `twinlog mark`.
    Label(&'a str),
}

impl Body<'_> {
    /// `None` for a mark that is about the journal, and that no store applies.
    pub fn store(&self) -> Option<StoreId> {
        match *self {
            Self::Change(Change { store, .. })
            | Self::Mark(Mark::Gap(store) | Mark::Abandon(store) | Mark::Downtime { store, .. })
            | Self::Start { store, .. }
            | Self::End { store, .. }
            | Self::Commit { store, .. }
            | Self::Rollback { store, .. }
            | Self::Holder { store, .. }
            | Self::Takeover { store, .. } => Some(store),
            Self::Mark(_) | Self::Label(_) => None,
        }
    }
}

/// One journal record. Its position follows from its place in its frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry<'a> {
    /// When it was journaled. For a commit, when its store made that, by this clock and never too early.
    pub time: Timestamp,
    #[serde(borrow)]
    pub body: Body<'a>,
}

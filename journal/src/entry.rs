//! What a journal records. These types are stored: add enum variants at the end, and no fields.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// An object's identity within its store. It is the same on all nodes and outlives renames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u64);

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The kind of store that an object lives in, which alone can read a change's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum StoreKind {
    Files,
    Tables,
}

impl StoreKind {
    /// Its objects, in a message or a file's name.
    pub fn objects(self) -> &'static str {
        match self {
            Self::Files => "files",
            Self::Tables => "tables",
        }
    }
}

/// A transaction, or a savepoint within one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CycleId(pub u64);

/// A commit's place in its store's own order. It tells one that was journaled twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp(pub u64);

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
    /// Which objects exist, or what they are called. It keeps its place in the order.
    Names,
    /// The payload is too large for one entry, and goes on in its cycle's next change.
    Part,
}

/// One change to one object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change<'a> {
    pub store: StoreKind,
    pub object: ObjectId,
    pub scope: Scope,
    /// Absent where a change stands alone, as every change to a file does.
    pub cycle: Option<Cycle>,
    #[serde(borrow, with = "serde_bytes")]
    pub payload: &'a [u8],
}

/// An entry that changes no object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    /// The store may have changed in ways that the journal lacks. A backup must resync.
    Gap(StoreKind),
    /// Someone waits for a backup to apply the journal up to here.
    Barrier,
    /// The journal is being written again after entries were lost. It makes the hole visible.
    Resumed,
    /// Every open cycle is void. Those that are still going are journaled again from their start.
    Abandon,
}

/// What an entry says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body<'a> {
    Change(#[serde(borrow)] Change<'a>),
    Mark(Mark),
    /// Journaling starts for an object that already exists.
    Start {
        store: StoreKind,
        object: ObjectId,
        /// What the store needs to take the object in.
        #[serde(with = "serde_bytes")]
        detail: &'a [u8],
    },
    /// Journaling ends for an object that goes on existing.
    End {
        store: StoreKind,
        object: ObjectId,
    },
    Commit {
        cycle: CycleId,
        stamp: Stamp,
    },
    /// Undoes a whole cycle, or just one of its savepoints.
    Rollback(Cycle),
    /// Who has a cycle open.
    Holder {
        cycle: CycleId,
        #[serde(with = "serde_bytes")]
        holder: &'a [u8],
    },
    /// A new primary goes on from the entry before, and knows the store's objects by other ids.
    Takeover {
        store: StoreKind,
        #[serde(with = "serde_bytes")]
        detail: &'a [u8],
    },
}

impl Body<'_> {
    /// `None` for a mark that is about the journal as a whole.
    pub fn store(&self) -> Option<StoreKind> {
        match *self {
            Self::Change(Change { store, .. })
            | Self::Mark(Mark::Gap(store))
            | Self::Start { store, .. }
            | Self::End { store, .. }
            | Self::Takeover { store, .. } => Some(store),
            Self::Commit { .. }
            | Self::Rollback(_)
            | Self::Holder { .. }
            | Self::Mark(Mark::Abandon) => Some(StoreKind::Tables),
            Self::Mark(Mark::Barrier | Mark::Resumed) => None,
        }
    }
}

/// One journal record. Its position follows from its place in its frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry<'a> {
    pub time: Timestamp,
    #[serde(borrow)]
    pub body: Body<'a>,
}

//! The payload of a table's journal entry. These types are stored and sent: add enum variants at
//! the end, and no fields.

use serde::{Deserialize, Serialize};
use twinlog_journal::{ObjectId, StoreId};
use twinlog_replicator::StoreKind;

/// What this store's entries name as theirs.
pub(crate) const STORE: StoreId = StoreKind::Tables.id();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Cell<'a> {
    Null,
    /// A large value that an update left as it was.
    Unchanged,
    Text(#[serde(with = "serde_bytes")] &'a [u8]),
}

pub(crate) type Cells<'a> = Vec<Cell<'a>>;

/// An old row has just its key, or all its cells if the table's replica identity is FULL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum TableChange<'a> {
    Insert(#[serde(borrow)] Cells<'a>),
    /// There may be no old row if the key stays the same.
    Update {
        old: Option<Cells<'a>>,
        new: Cells<'a>,
    },
    Delete(Cells<'a>),
    /// The journal has one entry for each table, which names just that one.
    Truncate(Vec<ObjectId>),
    /// It belongs to a cycle only if that has DDL, since no rollback undoes a sequence's state.
    Sequence(SequenceState),
    /// Of a materialized view, which the backup works out anew. Only format 1 has journaled these.
    Refresh {
        with_data: bool,
    },
    /// DDL of which nothing is known, not even what it has touched. Its object is 0, as with all that follow.
    Schema,
    /// A [`Ddl`](crate::schema::ddl::Ddl), as JSON.
    Ddl(&'a str),
    /// All of the server's, as JSON. Unless they are current, some may be missing.
    Roles {
        all: &'a str,
        is_current: bool,
    },
    /// The transaction's DDL has overlapped with another's, so its replay may have had another effect.
    Overlap,
    /// The materialized view has other rows now, so the backup must fetch those.
    Refreshed {
        view: ObjectId,
        is_populated: bool,
    },
    /// The backup must compare itself with the primary. It belongs to no cycle.
    Verify(Doubt),
    /// The transaction has changed this table, and the server could not send how. Its object is 0 too.
    Unsent(ObjectId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Doubt {
    /// The schema may have changed in more than the statements that were journaled.
    Replay,
    /// The schema has changed, and no statement was journaled.
    Unjournaled,
    /// An earlier release may have left any table wrong.
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SequenceState {
    pub(crate) last_value: i64,
    pub(crate) is_called: bool,
}

impl<'a> Cell<'a> {
    pub(crate) fn text(self) -> Option<&'a [u8]> {
        match self {
            Self::Text(text) => Some(text),
            Self::Null | Self::Unchanged => None,
        }
    }
}

/// Gives `new` the values that it left unchanged, as far as `earlier` has them.
pub(crate) fn fill_in<'a>(new: &mut [Cell<'a>], earlier: &[Cell<'a>]) {
    for (cell, earlier) in new.iter_mut().zip(earlier) {
        if let (Cell::Unchanged, Cell::Text(_)) = (*cell, earlier) {
            *cell = *earlier;
        }
    }
}

/// Whether a list has all of the server's roles. Only a current one lets a backup drop a role.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RoleList {
    Current,
    Partial,
}

//! What a backup and the primary say to each other during a copy or an audit. Each direction has one
//! enum, so a message out of turn is an error, and is never read as something else. Nothing here is stored.
//!
//! **A copy of the whole database** begins at a place in the journal. With snapshots, it also brings the rows.
//!
//! | Backup | Primary |
//! |---|---|
//! | `CopyDatabase` | A [`Manifest`], in `Part`s |
//! | `CountRows`, if the delete guard needs that | `Count` |
//! | With snapshots, table after table; then `EndOfTables` | |
//!
//! **A [`Question`]** begins with both sides at about one place, so that no snapshot is kept for long.
//!
//! | Backup | Primary |
//! |---|---|
//! | `Ask` | `Position` |
//! | `Applied` | `Ready` |
//! | `TrySnapshot`, until it has one | `Snapshot`; then `Totals`, or the [`Catalog`] of the tables that it can copy |
//! | For a copy, table after table; then `EndOfTables` | |
//!
//! **One table.** The primary may end any answer with `Unread`, and the backup may always say `NoRows`.
//!
//! | Backup | Primary |
//! |---|---|
//! | `Table`, if it has no rows | `MissingRows`, then `Extra` |
//! | or `Table` | `Total` |
//! | and then `NoRows` | |
//! | or `AllRows` | `MissingRows`, then `Extra` |
//! | or `Digests` | `Differing` |
//! | and then `Hashes`, until an empty lot | For each lot `MissingRows`, then `Extra` |

use std::collections::BTreeMap;
use std::mem::discriminant;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use twinlog_journal::{CommitLsn, ObjectId, Sequence};
use twinlog_replicator::state_file::{decode, encode};
use twinlog_replicator::{
    Channel, CopySpan, DialogueMessage, Handover, QueueStart, SnapshotBoundary,
};

use crate::catalog::Catalog;
use crate::change::SequenceState;
use crate::digest::{Differing, Total};
use crate::schema::definitions::{Definitions, Synonyms};
use crate::{Error, Result};

pub(crate) const PIECE_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// Every cycle that has an entry up to its start is in the copy, or was rolled back.
    pub(crate) span: CopySpan,
    /// The copy has exactly the commits up to this one.
    pub(crate) lsn: CommitLsn,
    pub(crate) queue_start: QueueStart,
    /// The encoding and the locale, as a CREATE DATABASE has them.
    pub(crate) locale: String,
    /// As [`TableChange::Roles`](crate::change::TableChange::Roles) has them.
    pub(crate) roles: String,
    pub(crate) catalog: Catalog,
    /// The tables that the group carries, each with the groups that must first let go of it.
    pub(crate) members: BTreeMap<ObjectId, Vec<Handover>>,
    /// The operator has said that this database is the one to replicate.
    pub(crate) is_accepted: bool,
    /// Present for a group that takes snapshots.
    pub(crate) snapshot: Option<SnapshotContents>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SnapshotContents {
    pub(crate) schema: Schema,
    /// Those that the group carries.
    pub(crate) sequences: Vec<(ObjectId, SequenceState)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Schema {
    pub(crate) definitions: Definitions,
    /// Those that the primary learnt while it was a backup.
    pub(crate) synonyms: Synonyms,
    /// The replica identities that twinlog has replaced, by each table's name in SQL.
    pub(crate) original_identities: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToPrimary {
    CopyDatabase,
    CountRows,
    Table {
        id: ObjectId,
        has_rows: bool,
    },
    EndOfTables,
    Ask(Question),
    Applied,
    TrySnapshot,
    /// The backup has read its own definitions, so the primary's are no older.
    DefinitionsRead,
    NoRows,
    AllRows,
    Digests(Vec<Total>),
    /// Of the rows in the buckets that differ, in order. As bytes, since no hash would be a short varint.
    Hashes(Vec<[u8; 8]>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToBackup {
    /// Of a value that may be too large for one message. An empty one ends it.
    Part(ByteBuf),
    Position(Sequence),
    Ready,
    /// The error is why there is none this time.
    Snapshot(Result<SnapshotBoundary, String>),
    Count(Option<u64>),
    Totals(Vec<Total>),
    Total(Total),
    Differing(Differing),
    /// Those that the backup lacks, in the text format of COPY. A long line goes on in the next piece.
    MissingRows(ByteBuf),
    /// Ends the answer to a lot of hashes, with the places of those that the primary lacks.
    Extra(Vec<u32>),
    Unread(Unread),
}

/// Why the primary does not send a table.
#[derive(Serialize, Deserialize)]
pub(crate) enum Unread {
    /// It has been dropped or renamed since the snapshot.
    Gone,
    Failed(String),
    /// It has let go of the snapshot, so no other table follows.
    GaveWay,
}

impl DialogueMessage for ToPrimary {}
impl DialogueMessage for ToBackup {}

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    Totals(Vec<ObjectId>),
    Copy(Vec<ObjectId>, QueueStart),
    /// Answered for one table after another, with no snapshot.
    Counts(Vec<ObjectId>),
    /// Answered with a [`Description`] in `Part`s, after `DefinitionsRead`. The answer is `None` if a
    /// migration is in the way. Unless it is quiet, the primary calls for a comparison again later.
    Definitions {
        with_schema: bool,
        /// A repair can make use of a description that is not quiet.
        is_for_repair: bool,
    },
    /// Has the roles and every sequence journaled anew.
    Restate,
}

/// All of a database but its rows.
#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) schema: Option<Schema>,
    pub(crate) catalog: Catalog,
    /// No statement was committed between the question and this entry.
    pub(crate) is_quiet: bool,
    pub(crate) end: Sequence,
    pub(crate) locale: String,
    pub(crate) roles: String,
    /// Those that the group carries, and that have not moved during the comparison.
    pub(crate) sequences: BTreeMap<ObjectId, SequenceState>,
}

pub(crate) fn unexpected() -> Error {
    Channel::unexpected().into()
}

/// Receives a message that carries nothing, and fails unless it is `wanted`.
pub(crate) fn expect<M: DialogueMessage + DeserializeOwned>(
    channel: &mut Channel,
    wanted: M,
) -> Result<()> {
    if discriminant(&channel.receive::<M>()?) != discriminant(&wanted) {
        return Err(unexpected());
    }
    Ok(())
}

pub(crate) fn send_parts(channel: &mut Channel, value: &impl Serialize) -> Result<()> {
    for part in encode(value).chunks(PIECE_BYTES).chain([&[][..]]) {
        channel.send(&ToBackup::Part(part.to_vec().into()))?;
    }
    Ok(())
}

pub(crate) fn receive_parts<T: DeserializeOwned>(channel: &mut Channel) -> Result<T> {
    let mut bytes = Vec::new();
    loop {
        match channel.receive()? {
            ToBackup::Part(part) if part.is_empty() => {
                return decode(&bytes).ok_or_else(unexpected);
            }
            ToBackup::Part(part) => bytes.extend_from_slice(&part),
            _ => return Err(unexpected()),
        }
    }
}

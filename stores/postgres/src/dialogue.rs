//! What the two sides of a copy or an audit say to each other.
//!
//! **A copy of the whole database** is of one instant. The backup sends a number of streams, and
//! the primary a [`Manifest`] in pieces. The backup answers with [`Wanted`]. The tables that it
//! loads anew come as pieces, several at a time, and at the backup's `()` each of the others by difference.
//!
//! **Single tables.** The backup sends a [`Question`], and the primary the entry that it has got
//! to. At each `()` from the backup it tries to take a snapshot, and answers with the cut or with
//! why it could not. Then come the totals, or the table by difference.
//!
//! **By difference.** The primary sends its total. If that differs, the backup sends its buckets'
//! digests, and is told which differ. It sends those buckets' hashes in order, some at a time, and
//! each lot is answered with [`Mend`]s. A backup with no rows sends no digests, and is sent all.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use twinlog_journal::{CommitLsn, ObjectId};
use twinlog_replicator::state_file::{decode, encode};
use twinlog_replicator::{Channel, CopySpan, Error, Handover};

use crate::catalog::Catalog;
use crate::change::SequenceState;
use crate::schema::definitions::{Definitions, Synonyms};
use crate::schema::script::Entry;

pub(crate) const PIECE_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// Every cycle that has an entry up to its start is in the copy, or was rolled back.
    pub(crate) span: CopySpan,
    /// The copy has exactly the commits up to this one.
    pub(crate) lsn: CommitLsn,
    /// Of the primary's server, as `server_version_num` has it.
    pub(crate) version: u32,
    /// The encoding and the locale, as a CREATE DATABASE has them.
    pub(crate) locale: String,
    /// As [`TableChange::Roles`](crate::change::TableChange::Roles) has them.
    pub(crate) roles: String,
    pub(crate) before_rows: Vec<Entry>,
    pub(crate) after_rows: Vec<Entry>,
    /// What those entries make.
    pub(crate) objects: Vec<String>,
    pub(crate) catalog: Catalog,
    /// The tables that the group carries, each with the groups that must first let go of it.
    pub(crate) members: BTreeMap<ObjectId, Vec<Handover>>,
    /// Each with whether the group carries it.
    pub(crate) sequences: Vec<(ObjectId, SequenceState, bool)>,
    /// The operator has said that this database is the one to replicate.
    pub(crate) is_accepted: bool,
    /// The replica identities that twinlog has replaced, by each table's name in SQL.
    pub(crate) original_identities: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Piece {
    /// Of a value that may be too large for one message. An empty one ends it.
    Part(ByteBuf),
    /// In the text format of COPY. A long line goes on in the table's next piece.
    Rows(ObjectId, ByteBuf),
    End,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Wanted {
    pub(crate) whole: Vec<ObjectId>,
    pub(crate) by_difference: Vec<ObjectId>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    Totals(Vec<ObjectId>),
    Copy(ObjectId),
    /// Answered for one table after another, with no cut.
    Counts(Vec<ObjectId>),
    /// Answered with a [`Description`] once the backup has read its own. The answer is `None` if a
    /// migration is in the way, and the primary then calls for the comparison again later.
    Definitions {
        with_schema: bool,
    },
    /// Has the roles and every sequence journaled anew.
    Restate,
}

/// All of a database but its rows.
#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) schema: Option<Definitions>,
    /// Those that the primary learnt while it was a backup.
    pub(crate) synonyms: Synonyms,
    pub(crate) locale: String,
    pub(crate) roles: String,
    /// Those that the group carries, and that have not moved during the comparison.
    pub(crate) sequences: Vec<(ObjectId, SequenceState)>,
}

impl Manifest {
    pub(crate) fn definitions(&self) -> Definitions {
        Definitions {
            version: self.version,
            entries: [&self.before_rows[..], &self.after_rows].concat(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Mend {
    /// Those that the backup lacks, as in [`Piece::Rows`].
    Rows(ByteBuf),
    /// Ends the answer to a lot of hashes, with the places of those that the primary lacks.
    Extra(Vec<u32>),
}

pub(crate) fn parts(value: &impl Serialize) -> Vec<Piece> {
    encode(value)
        .chunks(PIECE_BYTES)
        .chain([&[][..]])
        .map(|part| Piece::Part(part.to_vec().into()))
        .collect()
}

pub(crate) fn receive_parts<T: DeserializeOwned>(channel: &mut Channel) -> Result<T, Error> {
    let mut bytes = Vec::new();
    loop {
        match channel.receive()? {
            Piece::Part(part) if part.is_empty() => {
                return decode(&bytes).ok_or_else(Channel::unexpected);
            }
            Piece::Part(part) => bytes.extend_from_slice(&part),
            _ => return Err(Channel::unexpected()),
        }
    }
}

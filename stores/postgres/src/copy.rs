//! What the two sides of a copy say to each other.
//!
//! The backup sends a number of streams. The primary answers with a [`Manifest`] in pieces. When
//! the backup says that it is ready, the primary sends the rows of that many tables at a time, then [`Piece::End`]. All of it is of one instant.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use twinlog_journal::{ObjectId, Sequence, Stamp};

use crate::catalog::Catalog;
use crate::change::SequenceState;

pub(crate) const PIECE_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// Every cycle that has an entry up to here is in the copy, or was rolled back.
    pub(crate) as_of: Sequence,
    /// The copy has exactly the commits up to this one.
    pub(crate) stamp: Stamp,
    pub(crate) encoding: String,
    /// As SQL writes it.
    pub(crate) owner: String,
    /// What follows the name in a CREATE DATABASE.
    pub(crate) database_options: String,
    /// A statement each.
    pub(crate) roles: Vec<String>,
    pub(crate) before_rows: String,
    pub(crate) after_rows: String,
    /// What those two scripts make.
    pub(crate) objects: Vec<String>,
    pub(crate) catalog: Catalog,
    pub(crate) sequences: Vec<(ObjectId, SequenceState)>,
    pub(crate) populated_views: Vec<ObjectId>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Piece {
    /// An empty one ends the manifest.
    Manifest(ByteBuf),
    /// In the text format of COPY. A long line goes on in the table's next piece.
    Rows(ObjectId, ByteBuf),
    End,
}

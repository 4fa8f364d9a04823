//! The auditor's part of the store contract. Each call blocks, and runs beside apply.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;

use crate::history::BaseWriter;
use crate::{CopyLease, DeleteGuard, Error, Pattern};

/// An object that can be audited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject {
    pub id: ObjectId,
    /// Any other value means that it has changed.
    pub version: u64,
    /// About what comparing it reads.
    pub bytes: u64,
    /// There are signs that someone else has changed it.
    pub is_suspect: bool,
}

pub struct Named {
    pub id: ObjectId,
    /// As a subject's.
    pub version: u64,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DifferenceKind {
    /// It is missing, extra, or lacks one of its names.
    Existence,
    Attributes,
    Content,
    Rows,
    Journaling,
    Schema,
}

#[derive(Clone, Debug)]
pub struct Difference {
    /// The object whose resync mends it. For an extra one, that is its directory.
    pub id: ObjectId,
    pub name: String,
    pub kind: DifferenceKind,
    pub detail: String,
}

/// How many objects are best taken at once.
pub struct BatchSizes {
    pub compared: usize,
    pub copied: usize,
    /// Two may be compared at once, so that neither node waits for the other.
    pub overlaps: bool,
}

pub trait Verifier: Send + Sync {
    fn batch(&self) -> BatchSizes;

    /// `None` for a store that cannot be cloned.
    fn base_writer(&self) -> Option<Box<dyn BaseWriter>> {
        None
    }

    /// What an object differs in if its changes cannot be applied.
    fn kind_of_content(&self) -> DifferenceKind {
        DifferenceKind::Content
    }

    /// Those that match, or else all.
    fn subjects(&self, pattern: Option<&Pattern>) -> Result<Vec<Subject>, Error>;

    /// Those of `ids` that are still there.
    fn describe(&self, ids: &[ObjectId]) -> Result<Vec<(Subject, String)>, Error>;

    /// As `describe`, for a caller that needs to know nothing of them on the disk.
    fn name(&self, ids: &[ObjectId]) -> Result<Vec<Named>, Error> {
        let named = |(Subject { id, version, .. }, name)| Named { id, version, name };
        Ok(self.describe(ids)?.into_iter().map(named).collect())
    }

    /// Changes nothing. Whatever the application does meanwhile, it finds no difference in a
    /// backup that is right.
    fn compare(&self, ids: &[ObjectId]) -> Result<Vec<Difference>, Error>;

    /// Whether an object that is flagged for verification must be resynced.
    fn differs(&self, id: ObjectId) -> Result<bool, Error> {
        Ok(!self.compare(&[id])?.is_empty())
    }

    /// Mends whatever a resync of single objects would not.
    fn prepare_repair(&self, differences: &[Difference], guard: DeleteGuard) -> Result<(), Error>;

    /// How much of the store these objects are, as the delete guard counts.
    fn weight(&self, ids: &BTreeSet<ObjectId>) -> Result<u64, Error> {
        Ok(ids.len() as u64)
    }

    /// How many threads work on a copy of the whole store, if that goes object by object.
    fn copiers(&self) -> usize {
        2
    }

    /// About what a copy of the object brings, where that is known. `None` while it cannot be copied yet.
    /// It must not block.
    fn bytes_to_copy(&self, _id: ObjectId) -> Option<u64> {
        Some(0)
    }

    /// Copies what differs, and tells the lease how each object fared.
    fn resync(&self, lease: &CopyLease) -> Result<(), Error>;
}

//! What a backup has stored of one group, as a change of role reads and writes it.

use std::path::Path;

use twinlog_journal::Sequence;
use twinlog_replicator::state_table::StateTable;
use twinlog_replicator::{Error, state_file};

use super::{Phase, ReplicaHeader};
use crate::catalog::Catalog;
use crate::catalog::file::{CatalogFile, REPLICA_CATALOG};
use crate::change::Name;
use crate::disk::InodeKey;

pub(crate) const DETACHED_INODES: &str = "relics.redb";

pub(crate) struct Stored {
    /// Empty before the first copy.
    pub(crate) catalog: Catalog,
    pub(crate) detached: Vec<InodeKey>,
    pub(crate) stage: Name,
    pub(crate) applied: Sequence,
    /// The disk holds just the catalog.
    pub(crate) is_at_rest: bool,
}

impl Stored {
    pub(crate) fn load(directory: &Path) -> Result<Option<Self>, Error> {
        let mut file = CatalogFile::new(directory.join(REPLICA_CATALOG));
        let Some((header, mut catalog)) = file.load::<ReplicaHeader>()? else {
            return Ok(None);
        };
        if !header.has_copy() {
            catalog = Catalog::default();
        }
        let detached = StateTable::new(directory.join(DETACHED_INODES)).load()?;
        Ok(Some(Self {
            catalog,
            detached: detached.into_iter().map(|(_, key)| key).collect(),
            is_at_rest: header.phase == Phase::Resting
                && !header.needs_copy
                && header.unswept.is_empty(),
            stage: header.stage,
            applied: header.applied,
        }))
    }

    /// With no `applied` entry, the node is rejoining.
    pub(crate) fn create(
        directory: &Path,
        mut catalog: Catalog,
        detached: &[InodeKey],
        applied: Option<Sequence>,
    ) -> Result<(), Error> {
        state_file::remove(directory, [REPLICA_CATALOG, DETACHED_INODES])?;
        StateTable::new(directory.join(DETACHED_INODES))
            .store(detached.iter().map(|key| (key.number, Some(key))))?;
        let position = applied.unwrap_or_default();
        let is_rejoining = applied.is_none();
        let header = ReplicaHeader {
            position,
            applied: position,
            high_water: position,
            needs_copy: is_rejoining,
            is_rejoining,
            ..ReplicaHeader::default()
        };
        Ok(CatalogFile::new(directory.join(REPLICA_CATALOG))
            .store(&header, &catalog.take_unsaved())?)
    }
}

//! What a base says besides the rows. These types are stored: add no fields.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};

use serde::{Deserialize, Serialize};
use twinlog_journal::{CommitLsn, ObjectId};
use twinlog_replicator::state_file::{decode, encode, io_error};
use twinlog_replicator::{Base, BaseDraft, INDEX, Monitor, Parts};

use crate::catalog::{Catalog, Table};
use crate::change::SequenceState;
use crate::dialogue::Schema;
use crate::error::{Result, protocol};

#[derive(Serialize, Deserialize)]
pub(crate) struct Index {
    /// The group's, by the primary's oids.
    pub(crate) catalog: Catalog,
    /// Each table as the backup had it. Its rows are in the part whose number is its place here, from 1.
    pub(crate) tables: Vec<SavedTable>,
    /// Absent in a partial base.
    pub(crate) whole: Option<Whole>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedTable {
    pub(crate) table: Table,
    /// False for a materialized view that cannot be read.
    pub(crate) is_populated: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Whole {
    pub(crate) members: BTreeSet<ObjectId>,
    /// It has exactly the commits up to this one.
    pub(crate) lsn: CommitLsn,
    pub(crate) locale: String,
    pub(crate) roles: String,
    pub(crate) schema: Schema,
    /// By the oids that the schema has, which are the backup's own.
    pub(crate) own_catalog: Catalog,
    pub(crate) sequences: BTreeMap<ObjectId, SequenceState>,
    /// The materialized views that had yet to be fetched, each by its name with whether it is to have rows.
    pub(crate) stale_views: Vec<(String, bool)>,
}

impl Index {
    pub(crate) fn write(&self, draft: &mut BaseDraft<'_>) -> Result<()> {
        let mut file = draft.create(INDEX)?;
        file.write_all(&encode(self))
            .map_err(|cause| io_error("write", draft.directory(), cause))?;
        Ok(draft.seal(INDEX, &file)?)
    }

    pub(crate) fn read(base: &Base, monitor: &Monitor) -> Result<(Self, Parts)> {
        let parts = base.open()?;
        let mut bytes = Vec::new();
        let read = parts
            .read(INDEX, || monitor.check())?
            .read_to_end(&mut bytes);
        read.map_err(|cause| io_error("read", parts.directory(), cause))?;
        Ok((
            decode(&bytes).ok_or_else(|| protocol("a base that this release cannot read"))?,
            parts,
        ))
    }

    /// Each table with the number of its part.
    pub(crate) fn numbered(&self) -> impl Iterator<Item = (u64, &SavedTable)> {
        (1..).zip(&self.tables)
    }

    /// The primary's oid of a table that the base has.
    pub(crate) fn id_of(&self, table: &Table) -> Option<ObjectId> {
        self.catalog
            .names()
            .find(|(_, name)| *name == table.sql_name)
            .map(|(id, _)| id)
    }
}

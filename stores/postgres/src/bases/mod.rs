//! A database's bases: an index with the definitions, and a part with each table's rows.
//!
//! A base is what a snapshot of the backup's own database holds, with the group's place in the journal, which apply
//! commits together with the rows. A *partial* base has just the tables that were resynced, or the materialized views
//! that were fetched. A replay takes their rows from there as it passes.

pub(crate) mod index;
pub(crate) mod rows;
mod save;

pub(crate) use self::save::TableBases;

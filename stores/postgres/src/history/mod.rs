//! A database's bases, and the clones that are built from them.
//!
//! A base is what a snapshot of the backup's own database holds: the definitions, each table's rows, and the group's
//! place in the journal, which apply commits together with those. A clone is made as a backup is. It gets its
//! definitions from a repair and its rows from a copy, and apply replays the journal. Then twinlog is taken out of it.
//!
//! A *partial* base has just the tables that were resynced, or the materialized views that were fetched. A replay takes
//! their rows from there as it passes.

mod export;
mod graft;
mod index;
mod later;
mod rebuild;

mod rows;
mod save;
mod scratch;
mod selection;

pub use self::rebuild::{ClonedTables, DatabaseClone};

pub(crate) use self::save::TableBases;
pub use self::scratch::ScratchDatabase;

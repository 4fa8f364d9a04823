//! Builds clones from a database's bases.
//!
//! A clone is made as a backup is. It gets its definitions from a repair and its rows from a copy, and apply replays
//! the journal. Then twinlog is taken out of it.

mod export;
mod graft;
mod later;
mod rebuild;
mod scratch;
mod selection;

pub use self::rebuild::{ClonedTables, DatabaseClone};
pub use self::scratch::ScratchDatabase;

//! Replicates the tables of a PostgreSQL database.
//!
//! On the primary, [`Capture`] turns logical decoding into journal entries. On a backup, [`TableReplica`]
//! applies the net effect of each batch with a few statements for each table.
//!
//! Values travel as text, in the database's own encoding, under the same fixed settings on both servers.
//! That is exact for every type, and depends neither on type oids nor on a type having a binary form.

mod apply;
mod capture;
mod catalog;
mod change;
mod client;
mod describe;
mod dialogue;
mod digest;
mod error;
mod fence;
mod installation;
mod installed;
mod lifecycle;
mod lines;
mod reading;
mod replica;
mod resync;
mod schema;
mod source;
mod verify;

pub use apply::procedures::Procedures;
#[cfg(feature = "bench")]
pub use apply::rehearsal::Rehearsal;
#[cfg(feature = "fuzz")]
pub use capture::pgoutput::fuzz as fuzz_pgoutput;
pub use catalog::own_name;
pub use client::Target;
pub use describe::{Narrator, Told};
pub use error::Error;
pub use installation::{Installation, Removal, Requirement, Usage};
pub use lifecycle::{Database, GroupOptions};

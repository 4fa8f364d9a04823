//! Replicates the tables of a PostgreSQL database.
//!
//! On the primary, [`Capture`] turns logical decoding into journal entries. On a backup, [`Mirror`]
//! applies the net effect of each batch with a few statements for each table.
//!
//! Values travel as text, in the database's own encoding, under the same fixed settings on both servers.
//! That is exact for every type, and depends neither on type oids nor on a type having a binary form.

mod capture;
mod catalog;
mod change;
mod client;
mod conversion;
mod copy;
mod ddl;
mod definitions;
mod digest;
mod error;
mod fence;
mod installation;
mod installed;
mod lines;
mod mirror;
mod narrator;
mod reading;
mod script;

#[cfg(feature = "fuzz")]
pub use capture::fuzz_pgoutput;
pub use catalog::own_name;
pub use client::Target;
pub use conversion::{Database, GroupOptions};
pub use error::Error;
pub use installation::{Installation, Removal, Requirement, Usage};
pub use mirror::Procedures;
#[cfg(feature = "bench")]
pub use mirror::Rehearsal;
pub use narrator::{Narrator, Told};

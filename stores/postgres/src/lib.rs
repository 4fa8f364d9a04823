//! Replicates the tables of a PostgreSQL database.
//!
//! On the primary, logical decoding is turned into journal entries. On a backup, the net effect of each
//! batch is applied with a few statements for each table.
//!
//! Values travel as text, in the database's own encoding, under the same fixed settings on both servers.
//! That is exact for every type, and depends neither on type oids nor on a type having a binary form.
//!
//! # Layers
//!
//! Each uses only those below it.
//!
//! | Modules | Do |
//! |---|---|
//! | `lifecycle`, `installation` | The store as a whole: open, promote, demote; check and uninstall |
//! | `source`, `replica` | The store contract for one group, on the primary and on a backup |
//! | `verify` | Compares rows and the schema, and chooses a repair |
//! | `bases`, `history` | Bases, and the clones that are built from them |
//! | `resync` | Repairs the definitions, and copies tables |
//! | `capture`, `apply` | From the server to the journal, and from the journal to the server |
//! | `schema`, `client`, `sql/` and the other files | What both roles use |
//!
//! # Lock order
//!
//! A thread takes these from left to right, and may skip any.
//!
//! - On the primary, a group's `Capture` has: `poller`, `fencing` or `changing`, `finding_boundary`,
//!   `sequences`, and last `members` or `flow`. Only `poller` and `finding_boundary` are held while
//!   waiting for the stream, whose thread therefore never waits for them.
//! - On a backup: `mending`, an applier's hold, `turns` or `missing_tablespaces`, and last `view`,
//!   `refreshes`, `migrated`, `unmade`, `stillborn` or `rejoin_folder`.
//!
//! The last ones of each list are never held across a query, or while another is taken.

mod apply;
mod bases;
mod capture;
mod catalog;
mod change;
mod client;
mod describe;
mod dialogue;
mod digest;
mod error;
mod fence;
mod history;
mod installation;
mod installed;
mod lifecycle;
mod lines;
mod options;
mod reading;
mod replica;
mod resync;
mod schema;
mod source;
mod threads;
mod verify;

#[cfg(feature = "bench")]
pub use apply::rehearsal::Rehearsal;
#[cfg(feature = "fuzz")]
pub use capture::pgoutput::fuzz as fuzz_pgoutput;
pub use catalog::own_name;
pub use client::Target;
pub use describe::{Describer, EntryDescription};
pub use error::Error;
use error::{Result, StoreResult};
pub use history::{ClonedTables, DatabaseClone, ScratchDatabase};
pub use installation::{Installation, Removal, Requirement, Usage};
pub use lifecycle::Database;
pub use options::{GroupOptions, Procedures};

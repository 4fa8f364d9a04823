//! The `twinlog` command: its verbs, how their results are shown, and the stores that they work on.

mod commands;
mod global;
mod offline;
mod output;

mod stores;

pub use commands::{Args, dispatch};
pub use offline::DATABASE_SYNTAX;
pub use output::Output;
pub use stores::RealStores;

//! A backup's half of a copy. Rows that no journal accounts for are saved before a copy destroys them.

pub(crate) mod database;
pub(crate) mod definitions;
mod difference;
pub(crate) mod fetch;
pub(crate) mod load;
mod salvage;
pub(crate) mod snapshot;
pub(crate) mod tables;

//! A backup's half of a copy. Rows that no journal accounts for are saved before a copy destroys them.

pub(crate) mod database;
pub(crate) mod definitions;
pub(crate) mod difference;
pub(crate) mod fetch;
pub(crate) mod load;
pub(crate) mod old_rows;
pub(crate) mod salvage;
pub(crate) mod schema;
pub(crate) mod table;

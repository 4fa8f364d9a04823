//! The primary's half of a copy. It reads from snapshots, and gives way to the application's locks.

mod difference;
pub(crate) mod serve;
pub(crate) mod snapshot;
pub(crate) mod tables;

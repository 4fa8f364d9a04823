//! Keeps a backup's database equal to the primary's, and read-only to everyone else.
//!
//! Rows are committed together with the record of their [`progress`], so no crash applies a change twice or
//! skips one. A change that does not fit is never passed over: its table is held.
//!
//! A change is given a worker by [`route`]. That worker's [`session`] reduces its changes to their [`net`]
//! effect, and writes the [`rows`] as the table's [`owner`]. DDL is replayed by [`migrate`], or else costs
//! what [`skip`] says. Sessions run with `session_replication_role = replica`, so triggers and foreign keys do not fire again.

mod blame;
pub(crate) mod clone_roles;
pub(crate) mod dependents;
pub(crate) mod groups;
pub(crate) mod migrate;
mod net;
pub(crate) mod outdated;
pub(crate) mod owner;
pub(crate) mod ownership;
mod procedures;
pub(crate) mod progress;
#[cfg(any(test, feature = "bench"))]
pub(crate) mod rehearsal;
pub(crate) mod relations;
pub(crate) mod renumber;
pub(crate) mod route;
mod rows;
pub(crate) mod session;
mod skip;
pub(crate) mod state;
pub(crate) mod unmade;
pub(crate) mod views;

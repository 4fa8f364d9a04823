//! A backup's side.

pub(crate) mod blame;
pub(crate) mod copies;
pub(crate) mod migrate;
pub(crate) mod net;
pub(crate) mod owner;
pub(crate) mod ownership;
pub(crate) mod procedures;
pub(crate) mod progress;
#[cfg(any(test, feature = "bench"))]
pub(crate) mod rehearsal;
pub(crate) mod relations;
pub(crate) mod renumber;
pub(crate) mod route;
pub(crate) mod rows;
pub(crate) mod session;
pub(crate) mod state;
pub(crate) mod views;

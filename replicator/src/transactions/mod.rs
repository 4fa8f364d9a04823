//! Applies a store whose changes come in commit cycles. Each committed change lands exactly once.
//!
//! Work is done in *rounds*, one at a time: a batch of committed changes spread over the workers,
//! or a chunk of one cycle in a transaction of its own. So a chunk always follows the commits
//! before it, and commits after a cycle always follow that cycle. The reader gathers the next round
//! while one runs.

mod deadlock;
mod driver;
mod pool;
mod progress;
mod store;
mod work_log;

pub use self::driver::{CycleReplica, SnapshotBoundary};
pub use self::progress::{OutOfOrder, Record, Watermark};
pub use self::store::{CycleStore, Item, Route, Session, SessionId};

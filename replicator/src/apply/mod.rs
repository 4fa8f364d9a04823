//! Applies a backup's journal to one store. Each store of a group has an applier of its own, so one that
//! is slow or down keeps no other waiting.
//!
//! The applier is a thread that owns the store's [`Replica`], and runs this state machine:
//!
//! ```text
//! start, or any error ─► Recovering ── consistent ──► Following
//!                          ▲     │                        │ a gap, a hole, or a request
//!             copy adopted │     └─ not consistent ─► Resyncing
//!                          └──────────────────────────────┘
//! ```
//!
//! Audits, repairs and commands never touch the replica. They have a [`StoreApplier`], through which they
//! read the applier's status and send it messages. One that needs apply to stand still asks for a [`Hold`].

mod commands;
mod cursor;
mod follow;
mod handle;
mod hold;
mod machine;
mod on_error;
mod pin;
mod replica;
mod resync;
mod schedule;
mod takeover;

pub use self::cursor::Backlog;
pub(crate) use self::handle::Shared;
pub use self::handle::StoreApplier;
pub use self::hold::{Hold, ReplicaAccess};
pub(crate) use self::hold::{Host, host};
pub(crate) use self::machine::spawn;
pub use self::replica::{AfterCheckpoint, AwaitSpan, Replica};

//! The objects of one store that are not active on this backup, each with its spill queue.
//!
//! ```text
//! active ─► spilling ─┬───────────────────► catching-up ─► active
//!    └────► held ─────┴► syncing (a copy) ──────┘
//! ```
//!
//! Whoever records progress past a diverted change calls [`Roster::sync`] first. The journal is
//! read again from that progress after a crash, so a queue never lacks a change.

mod queue;
mod roster;
pub(crate) mod segment;
mod state;

pub use self::roster::{Census, Claim, Flag, FlagCause, Roster};
pub(crate) use self::roster::{RosterSettings, Slice, state_files};
pub use self::segment::{SpillKey, Spilled};
pub use self::state::Skip;

/// Stands for what belongs to no one object, such as a database's schema.
pub const WHOLE_STORE: twinlog_journal::ObjectId = twinlog_journal::ObjectId(u64::MAX);

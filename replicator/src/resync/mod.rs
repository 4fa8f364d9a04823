//! What a backup has to copy from the primary, and the changes that wait for that.
//!
//! A [`Resync`] asks for a copy of one object, of the definitions, or of the whole store. The applier
//! begins the last itself, and a store may then turn it into one for each object. An object leaves `active`, and its changes go to a spill queue
//! while one of the auditor's threads holds a [`CopyLease`] on it.
//!
//! ```text
//! active ─► spilling ─┬───────────────────► catching-up ─► active
//!    └────► held ─────┴► syncing (a copy) ──────┘
//! ```
//!
//! Whoever records progress past a diverted change calls [`SyncStates::sync`] first. The journal is
//! read again from that progress after a crash, so a queue never lacks a change.

mod delete_guard;
mod queue;
pub(crate) mod segment;
mod state;
mod states;

pub use self::delete_guard::DeleteGuard;
pub use self::segment::{SpillKey, Spilled};
pub use self::state::Skip;
pub use self::states::{
    Census, CopyLease, Flag, FlagCause, LeaseLimits, QueueStart, Resync, ResyncCause, ResyncScope,
    SyncStates, Waived, Waiver,
};
pub(crate) use self::states::{Slice, SyncStatesSettings};

/// The id under which a store's definitions are audited, flagged and stored, as if they were an object.
pub const DEFINITIONS: twinlog_journal::ObjectId = twinlog_journal::ObjectId(u64::MAX);

//! Decides which node is the primary, and how that changes. It does no I/O, and has no clock.
//!
//! Two nodes that can reach each other never both take writes (split brain). That rests on [`Role`]: a node
//! records its role before it acts on it, and learns of the others only from their [`Report`]s.
//!
//! A switchover, a failover and a rejoin are each a state machine, `(state, event) -> effects`. The daemon
//! performs the [`Effect`]s, and tells the machine how that went. No machine's own state is stored: after a
//! crash, [`reconcile`] goes on from the recorded role alone.

mod candidate;
mod consent;
mod demote;
mod effect;
mod failover;
mod machine;
mod plan;
mod readiness;
mod reconcile;
mod rejoin;
mod request;
mod role;
mod routine;
mod switchover;
mod view;

pub use effect::{BackupEffect, Effect, Hook, HookKind, PrimaryEffect, RoleEffect};
pub use machine::{Runtime, answer, perform_all};
pub use readiness::{Readiness, require_protected};
pub use reconcile::{conclude_rejoin, fence_message, on_reports, reconcile};
pub use request::{Answer, Consent, Ends, Fork, Incomplete, Outcome, Request};
pub use role::{FenceReason, Intent, Phase, Report, Role, RoleV1, Stop};
pub use routine::Routine;
pub use view::{Links, Running, View};

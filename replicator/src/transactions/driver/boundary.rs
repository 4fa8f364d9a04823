//! Brings a backup to exactly the commits that one snapshot of the primary sees.
//!
//! A snapshot is not always a position: a commit can be in the journal and not yet visible while a
//! later one is. Such *out-of-order commits* are applied ahead of their turn. They cannot depend on the
//! commits that they pass, since those still held their locks.

use serde::{Deserialize, Serialize};
use twinlog_journal::{CommitLsn, Sequence};

use super::CycleReplica;
use crate::BaseSpan;
use crate::transactions::OutOfOrder;
use crate::{AfterCheckpoint, Error, ReplicaAccess, Skip, StoreApplier};

/// The commits that a snapshot sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotBoundary {
    /// All up to this entry,
    pub through: Sequence,
    /// and these,
    pub out_of_order: Vec<CommitLsn>,
    /// of which none is after this entry. It must be durable on the primary, or a crash there
    /// could give these numbers to other entries.
    pub end: Sequence,
    /// The commits up to `end` that it does not see.
    pub unseen: Vec<CommitLsn>,
}

impl SnapshotBoundary {
    /// The queued changes that a copy from the snapshot has.
    pub fn skip(&self) -> Skip {
        Skip::AllBut(self.end, self.unseen.iter().map(|lsn| lsn.0).collect())
    }

    /// Holds apply while `ask` has the primary take a snapshot, which must see every commit that is
    /// journaled by then. It calls `look` when the store has just the commits of that snapshot.
    pub fn meet<T>(
        applier: &StoreApplier,
        replica: &ReplicaAccess<CycleReplica>,
        ask: impl FnOnce() -> Result<Self, Error>,
        look: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let hold = applier.hold()?;
        let apply_through = |end| {
            hold.advance_to(end)?;
            hold.checkpoint(AfterCheckpoint::MoreChanges)
        };
        let Self {
            through,
            out_of_order,
            end,
            ..
        } = ask()?;
        apply_through(through)?;
        if !hold.visit(replica, |replica| Ok(replica.progress.is_in_step()))? {
            return Err(Error::Busy("the workers are not level yet".into()));
        }
        if out_of_order.is_empty() {
            return look();
        }
        tracing::debug!(
            "{} commits are applied ahead of their turn",
            out_of_order.len()
        );
        hold.visit(replica, |replica| replica.apply_only(out_of_order))?;
        let seen = apply_through(end).and_then(|()| look());
        // The commits that were passed are read again.
        hold.rewind();
        seen
    }
}

impl CycleReplica {
    /// Where a base stands that is read just after a checkpoint. `None` until what a crash has left is level.
    pub fn base_span(&self) -> Option<BaseSpan> {
        self.progress.is_in_step().then_some(BaseSpan {
            replay_after: self.durable.needed_after,
            exact_from: self.durable.position,
            is_partial: false,
        })
    }

    fn apply_only(&mut self, out_of_order: Vec<CommitLsn>) -> Result<(), Error> {
        self.park_eager()?;
        self.progress.early = OutOfOrder {
            lsns: Vec::new(),
            except: self.states.diverted(),
        };
        self.out_of_order = Some(out_of_order);
        Ok(())
    }
}

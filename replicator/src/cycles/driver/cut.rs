//! Brings a backup to exactly the commits that one snapshot of the primary sees.
//!
//! A snapshot is not always a position: a commit can be in the journal and not yet visible while a
//! later one is. Such *stragglers* are applied ahead of their turn. They cannot depend on the
//! commits that they pass, since those still held their locks.

use serde::{Deserialize, Serialize};
use twinlog_journal::{Sequence, Stamp};

use super::CycleReplica;
use crate::cycles::Taken;
use crate::{AfterCheckpoint, Error, Lane, Skip, Turn};

/// The commits that a snapshot sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    /// All up to this entry,
    pub through: Sequence,
    /// and these,
    pub stragglers: Vec<Stamp>,
    /// of which none is after this entry. It must be durable on the primary, or a crash there
    /// could give these numbers to other entries.
    pub end: Sequence,
}

impl Cut {
    /// The queued changes that a copy from the snapshot has.
    pub fn skip(&self) -> Skip {
        Skip::Through(
            self.through,
            self.stragglers.iter().map(|stamp| stamp.0).collect(),
        )
    }

    /// Holds apply while `ask` has the primary take a snapshot, which must see every commit that is
    /// journaled by then. It calls `look` when the store has just the commits of that snapshot.
    pub fn meet<T>(
        lane: &Lane,
        ask: impl FnOnce() -> Result<Self, Error>,
        look: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let flush =
            |turn: &mut Turn| turn.change(|turn| turn.checkpoint(AfterCheckpoint::MoreChanges));
        lane.with(|turn| {
            let cut = ask()?;
            turn.advance_to(cut.through)?;
            flush(turn)?;
            if !turn.replica::<CycleReplica>().progress.is_level() {
                return Err(Error::Busy("the workers are not level yet".into()));
            }
            if cut.stragglers.is_empty() {
                return look();
            }
            tracing::debug!(
                "{} commits are applied ahead of their turn",
                cut.stragglers.len()
            );
            turn.change(|turn| turn.replica::<CycleReplica>().take_only(cut.stragglers))?;
            let seen = turn
                .advance_to(cut.end)
                .and_then(|()| flush(turn))
                .and_then(|()| look());
            // The commits that were passed are read again.
            turn.restart();
            seen
        })
    }
}

impl CycleReplica {
    fn take_only(&mut self, stragglers: Vec<Stamp>) -> Result<(), Error> {
        self.park_eager()?;
        self.progress.taken = Taken {
            stamps: Vec::new(),
            except: self.roster.diverted(),
        };
        self.stragglers = Some(stragglers);
        Ok(())
    }
}

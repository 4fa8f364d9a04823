//! What a change of role asks of a group on a backup.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;
use twinlog_journal::{Frame, Sequence, StoreKind};

use super::Turn;
use super::lane::Hindrance;
use super::{Backlog, Backup, Lane};
use crate::wire::{LinkError, Message, Purpose};
use crate::{AfterCheckpoint, Alarm, Code, Error, Flag, FlagCause, ObjectState, Peer, WHOLE_STORE};

const POLL: Duration = Duration::from_millis(2);
/// The applier tries again within this time, so a failure that lasts longer is still there.
const FAILURE_PATIENCE: Duration = Duration::from_secs(6);

/// Something of which a backup has less than its journal says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shortfall {
    pub group: String,
    pub object: String,
    pub reason: String,
}

impl Backup {
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn received(&self) -> Sequence {
        self.watermarks().received
    }

    /// Whether a store has yet to find out how it stands.
    pub fn is_starting(&self) -> bool {
        let published = self.published.borrow().clone();
        self.lanes.iter().zip(published).any(|(lane, published)| {
            published.is_adopting || (!published.is_whole && lane.hindrance.lock().is_none())
        })
    }

    /// A cut returns once nothing more can arrive from the primary.
    pub async fn set_cut_off(&self, is_cut_off: bool) {
        self.is_cut_off.send_replace(is_cut_off);
        let _ = self
            .link
            .subscribe()
            .wait_for(|link| !is_cut_off || link.report.is_none())
            .await;
    }

    /// Receives what another backup has past this one. Returns how far that one has got. The group
    /// must be cut off.
    pub async fn fetch_remainder(&self, peer: &Peer) -> Result<Sequence, Error> {
        let (mut connection, welcome) = self.dial(peer, self.hello(Purpose::Remainder)?).await?;
        let mut durable = self.journal.extent().durable;
        let mut history = Some(welcome.history);
        while let Message::Frame(bytes) = connection.receive().await? {
            if let Some(history) = history.take() {
                block_in_place(|| self.remember(|remembered| remembered.history = history))?;
            }
            let frame = Frame::parse(bytes).map_err(LinkError::BadFrame)?;
            let frames = [frame];
            let full = Alarm::unseen(Code::JournalLimit);
            let mut link = self.link.subscribe();
            durable = tokio::select! {
                stored = self.store(durable, &frames, &full) => stored?,
                _ = link.wait_for(|link| link.journal_stuck) => break,
            };
        }
        Ok(welcome.written)
    }

    /// Rolls back what has been applied of open cycles. They are read again at their commits.
    pub fn set_cycles_aside(self: &Arc<Self>) -> Result<(), Error> {
        self.lanes().try_for_each(|lane| {
            lane.persist(|| {
                lane.with(|turn| turn.change(|turn| turn.checkpoint(AfterCheckpoint::Barrier)))
            })
        })
    }

    /// Blocks until every store has applied all entries up to `end`, or can get no further without a
    /// primary. It gives up as soon as `check` fails.
    pub fn drain(
        self: &Arc<Self>,
        end: Sequence,
        check: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Error> {
        *self.urgent.lock() = end;
        self.lanes.iter().for_each(|lane| lane.wake.notify_one());
        for lane in self.lanes() {
            let mut failing_since = None;
            while !lane.has_drained(end, &mut failing_since)? {
                check().and(self.halt.check())?;
                std::thread::sleep(POLL);
            }
        }
        Ok(())
    }

    /// Has each database's definitions compared with the primary's, and mended if they differ.
    pub fn verify_definitions(self: &Arc<Self>) -> Result<(), Error> {
        let flag = Flag {
            reason: "a switchover is about to begin".into(),
            cause: FlagCause::Unverified,
        };
        for lane in self.lanes() {
            if lane.kind() == StoreKind::Tables && !lane.takes_snapshots() {
                lane.roster().flag(WHOLE_STORE, &flag);
                lane.roster().sync()?;
            }
        }
        Ok(())
    }

    /// Has each directory flag whatever someone else has changed up to now. It fails if one is no longer
    /// under its path. A store that awaits a copy is passed over, since that is a shortfall anyway.
    pub fn verify_untouched(self: &Arc<Self>) -> Result<(), Error> {
        self.lanes()
            .filter(|lane| lane.kind() == StoreKind::Files)
            .try_for_each(|lane| lane.verify_untouched())
    }

    /// Whether an object is being verified, or is on its way back after that.
    pub fn is_verifying(self: &Arc<Self>) -> bool {
        self.lanes().any(|lane| {
            let roster = lane.roster();
            roster.awaits_verification()
                || (lane.kind() == StoreKind::Files && roster.has_flags())
                || (roster.diverted().into_iter()).any(|id| roster.outcome(id).is_none())
        })
    }

    /// What would not be whole once all that has been received is applied. It reads the backlog.
    pub fn shortfalls(self: &Arc<Self>) -> Result<Vec<Shortfall>, Error> {
        self.verify_untouched()?;
        let mut all = Vec::new();
        for lane in self.lanes() {
            let shortfall = |(object, reason)| Shortfall {
                group: self.settings.name.clone(),
                object,
                reason,
            };
            all.extend(lane.shortfalls()?.into_iter().map(shortfall));
        }
        Ok(all)
    }
}

impl Lane {
    fn verify_untouched(&self) -> Result<(), Error> {
        let state = self.state();
        loop {
            let has_failed = match *state.hindrance.lock() {
                Some(Hindrance::Copying | Hindrance::Braked(_)) => return Ok(()),
                Some(Hindrance::Failed(_)) => true,
                None => false,
            };
            let Some(mut guard) = state.turn.try_lock_for(POLL) else {
                continue;
            };
            let turn = guard.as_mut().ok_or(Error::Halted)?;
            if !has_failed && turn.halt.check().is_ok() {
                let checkpoint = |turn: &mut Turn| turn.checkpoint(AfterCheckpoint::MoreChanges);
                if !turn.is_following() || turn.change(checkpoint).is_err() {
                    // The applier recovers first, or finds that it cannot.
                    drop(guard);
                    state.wake.notify_one();
                    std::thread::sleep(POLL);
                    continue;
                }
            }
            let verified = turn.replica.verify_untouched();
            state.wake.notify_one();
            return verified.map_err(|error| Error::Refused(error.to_string()));
        }
    }

    fn has_drained(
        &self,
        end: Sequence,
        failing_since: &mut Option<Instant>,
    ) -> Result<bool, Error> {
        let published = self.backup.published.borrow()[self.index].clone();
        match self.state().hindrance.lock().clone() {
            Some(Hindrance::Failed(reason))
                if failing_since.get_or_insert_with(Instant::now).elapsed() > FAILURE_PATIENCE =>
            {
                Err(Error::Unavailable(reason))
            }
            Some(Hindrance::Failed(_)) => Ok(false),
            Some(Hindrance::Braked(_)) => Ok(true),
            Some(Hindrance::Copying) => Ok(self.state().needs_primary.load(Ordering::Relaxed)),
            None => Ok(published.is_whole
                && published.applied >= end
                && !published.is_adopting
                && !self.roster().is_catching_up()),
        }
    }

    fn shortfalls(&self) -> Result<Vec<(String, String)>, Error> {
        let everything = match self.kind() {
            StoreKind::Files => "file:.",
            StoreKind::Tables => "table:*",
        };
        let backlog = Backlog::new(&self.backup.journal, self.kind());
        let received = self.backup.journal.extent().durable;
        let published = self.backup.published.borrow()[self.index].clone();
        let reaches_end = || {
            Ok::<_, Error>(
                backlog.scan(published.applied, |_, _| Ok(ControlFlow::Continue(())))? >= received,
            )
        };
        let is_copying = matches!(
            *self.state().hindrance.lock(),
            Some(Hindrance::Copying | Hindrance::Braked(_))
        );
        let mut found = Vec::new();
        if !published.is_whole {
            found.push((everything.into(), "their copy is not finished".into()));
        } else if !self.takes_snapshots() && (is_copying || !reaches_end()?) {
            found.push((
                everything.into(),
                "they await a resync, and are as they were before that".into(),
            ));
        }
        let inactive = self
            .roster()
            .inactive()
            .into_iter()
            .filter(|(_, state, _)| *state != ObjectState::CatchingUp);
        found.extend(
            inactive
                .map(|(name, state, reason)| (name, format!("it is {}: {reason}", state.name()))),
        );
        let mut doubts: Vec<_> = self
            .roster()
            .flags()
            .into_values()
            .filter(|flag| flag.cause.is_shortfall())
            .map(|flag| flag.reason)
            .collect();
        doubts.dedup();
        found.extend(doubts.into_iter().map(|reason| (everything.into(), reason)));
        Ok(found)
    }

    /// Has every spill queue applied, for what it is worth.
    pub fn activate_all(&self) -> Result<(), Error> {
        self.activate(&self.roster().diverted(), None)
    }
}

//! The applier while it follows the journal: frames, spill queues and checkpoints.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use twinlog_journal::{Body, Sequence};

use super::AfterCheckpoint;
use super::cursor::Step;
use super::handle::RECHECK;
use super::hold::{HoldRequest, interrupted};
use super::machine::{Applier, IDLE_EVERY, State, Wait};
use crate::resync::Slice;
use crate::{DeleteGuard, Delivery, Error};

/// While both have work, spill queues and the journal each get at least this long at a time.
const SHARE: Duration = Duration::from_millis(100);

impl Applier {
    /// Applies one frame, or finds that it cannot, and keeps track of the pace.
    pub(super) fn follow(&mut self) -> Result<Wait, Error> {
        let began = Instant::now();
        let before = self.position();
        let wait = self.follow_frame();
        let entries = self.position().since(before);
        if entries > 0 {
            let is_first = self.pace.entries_per_second().is_none();
            self.pace.note(entries, began.elapsed());
            if is_first {
                self.publish(|status| status.entries_per_second = self.pace.entries_per_second());
            }
        }
        wait
    }

    fn follow_frame(&mut self) -> Result<Wait, Error> {
        let extent = self.shared.uplink.journal.extent();
        let now = Instant::now();
        if self.rounds.is_due(now) {
            self.publish(|status| status.rounds += 1);
        }
        let awaited = self.waiting.iter().map(HoldRequest::after);
        let allowed = self.rounds.allowed(now, extent.durable);
        let allowed = awaited.fold(allowed.max(self.hurried_to), Sequence::max);
        let step = if self.is_resync_due(allowed) {
            Step::Broken
        } else {
            self.apply_frame(allowed)?
        };
        let mut is_urgent = matches!(step, Step::Held | Step::Waiting) || self.is_disturbed;
        let mut idle_for = IDLE_EVERY;
        match step {
            _ if !self.is_following() => return Ok(Wait::Nothing),
            Step::Broken => {
                self.checkpoint(AfterCheckpoint::Rest)?;
                self.begin_resync(DeleteGuard::On);
                return self.publish_progress().map(|()| Wait::Nothing);
            }
            Step::Passed { bytes, barrier } => {
                self.schedule.applied(bytes, Instant::now());
                is_urgent |= barrier;
            }
            Step::CaughtUp | Step::Held | Step::Waiting => {
                idle_for = self.replica().idle()?.unwrap_or(idle_for);
                self.clear_failures();
                if self.reviewed_at.elapsed() >= IDLE_EVERY / 2 {
                    self.reviewed_at = Instant::now();
                    self.shared.salvage.review();
                }
            }
        }
        let hurried_to = self.hurried_to;
        is_urgent |= self.replica().applied() < hurried_to && hurried_to <= self.position();
        let open_cycles = self.replica().open_cycles();
        self.publish(|status| status.open_cycles = open_cycles);
        let is_busy = matches!(step, Step::Passed { .. });
        if self.shared.states.is_catching_up() && (!is_busy || now >= self.queues_due_at) {
            let has_worked = self.apply_queues()?;
            self.queues_due_at = Instant::now() + SHARE;
            self.publish_progress()?;
            if has_worked {
                return Ok(Wait::Nothing);
            }
        }
        let due_at = self.schedule.due_at(extent.budget_bytes);
        if is_urgent || due_at.is_some_and(|at| at <= Instant::now()) {
            let began = Instant::now();
            self.checkpoint(AfterCheckpoint::MoreChanges)?;
            self.schedule.checkpointed(began.elapsed());
            self.publish_progress()?;
        } else if step == Step::CaughtUp {
            self.require_room()?;
            return Ok(Wait::Entries {
                after: self.position(),
                until: due_at.map_or(now + idle_for, |at| at.min(now + idle_for)),
            });
        }
        Ok(match step {
            Step::Held => Wait::Time(self.rounds.next_at().min(now + IDLE_EVERY)),
            Step::Waiting => Wait::Time(now + RECHECK),
            _ => Wait::Nothing,
        })
    }

    /// What was acknowledged before a resync was asked for is applied first, since the copy may never come.
    fn is_resync_due(&mut self, allowed: Sequence) -> bool {
        if self.shared.states.store_resync().is_none() {
            return false;
        }
        let uplink = &self.shared.uplink;
        let acknowledged = match uplink.settings.delivery {
            Delivery::Synchronous { .. } => uplink.lookahead.limit(self.shared.kind),
            Delivery::Asynchronous => Sequence::NONE,
        };
        let due_after = *self.resync_after.get_or_insert(acknowledged.min(allowed));
        self.position() >= due_after
    }

    /// Applies the next frame, but no change or commit after `allowed`. A takeover entry ends it, and
    /// leaves the applier to recover.
    pub(super) fn apply_frame(&mut self, allowed: Sequence) -> Result<Step, Error> {
        let State::Following(cursor) = &mut self.state else {
            return Err(interrupted());
        };
        let replica = self.host.replica();
        let mut is_renumbered = false;
        let waits = |mark, began: &mut _| self.shared.waits_at_downtime(mark, began);
        let uplink = &self.shared.uplink;
        let limit = uplink.lookahead.limit(self.shared.kind);
        let step = cursor.step(limit, waits, |sequence, entry| match entry.body {
            Body::Change(_) | Body::Commit { .. } if sequence > allowed => {
                Ok(ControlFlow::Break(()))
            }
            Body::Takeover { detail, .. } => {
                is_renumbered = true;
                replica.renumber(sequence, detail).map(ControlFlow::Break)
            }
            _ => replica.apply(sequence, entry).map(ControlFlow::Continue),
        })?;
        let is_gated = step == Step::CaughtUp && uplink.lookahead.is_holding();
        self.shared.publish(|status| {
            status.downtime = cursor.downtime();
            status.is_gated = is_gated;
        });
        if is_renumbered {
            self.state = State::Recovering;
        }
        Ok(step)
    }

    /// An open cycle keeps its entries. If they fill the journal, its outcome can never arrive.
    fn require_room(&mut self) -> Result<(), Error> {
        let marks = self.shared.uplink.watermarks();
        let is_pinned =
            self.replica().needed_after() < marks.applied && marks.applied == marks.received;
        if is_pinned && self.shared.uplink.link.borrow().journal_stuck {
            let reason = "an open transaction has outgrown this backup's journal";
            return Err(Error::Outdated(reason.into()));
        }
        Ok(())
    }

    /// Applies spill queues for their share of the time, or until each has shrunk, and makes those
    /// objects active that have no more. False if nothing could be done.
    fn apply_queues(&mut self) -> Result<bool, Error> {
        // Only what is behind the recorded progress is applied, so that no crash has it diverted again.
        self.checkpoint(AfterCheckpoint::MoreChanges)?;
        let shared = self.shared.clone();
        let states = &shared.states;
        if let Some(took) = states.take_ended_store_copy() {
            self.record_store_copy(took);
        }
        let through = self.replica().applied();
        let began = Instant::now();
        let mut drained = Vec::new();
        let mut has_worked = false;
        for id in states.catching_up() {
            let is_behind = || states.owes(id) && shared.cancel.check().is_ok();
            while !has_worked || began.elapsed() < SHARE || is_behind() {
                match states.next_slice(id, through) {
                    Some(Slice::Changes(changes, passed)) => {
                        if !changes.is_empty() {
                            self.replica().catch_up(id, changes)?;
                        }
                        if states.pass(id, passed)? {
                            has_worked = true;
                            continue;
                        }
                    }
                    Some(Slice::Drained) => drained.push(id),
                    None => {}
                }
                break;
            }
        }
        if !drained.is_empty() {
            self.checkpoint(AfterCheckpoint::MoreChanges)?;
            for &id in &drained {
                if states.next_slice(id, through).is_some() {
                    states.release(id);
                }
            }
        }
        states.sync()?;
        Ok(has_worked || !drained.is_empty())
    }
}

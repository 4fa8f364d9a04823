//! What a switch does to a backup's groups.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use twinlog_cluster::{
    Answer, BackupEffect, Effect, Ends, Incomplete, Phase, Readiness, Runtime, conclude_rejoin,
    perform_all,
};
use twinlog_journal::{Epoch, Timestamp};
use twinlog_problems::{Code, Exit, Failure, Severity};
use twinlog_replicator::{Backup, Error, StoreApplier};

use super::Executor;
use crate::active_role::{ActiveRole, in_group, peer};
use crate::stores;

/// How long a copy that is under way is waited for, or a backup that has only just started.
const READY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long production may be fenced for the sake of one drain, or of one verification.
const FENCED_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a verification is waited for, with its repair, while production runs.
const VERIFICATION_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the last entries of a primary that has consented are waited for.
const LAST_ENTRIES_TIMEOUT: Duration = Duration::from_secs(5);
/// The same, for the consistency point that follows them if its database still works.
const LAST_POINT_TIMEOUT: Duration = Duration::from_millis(300);
/// How long apply may wait for a lock that no session has, such as a prepared transaction's.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a failure may last before `twinlog rejoin` gives up. The daemon goes on trying.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(10);
/// Production may be fenced meanwhile, so it is short.
const POLL: Duration = Duration::from_millis(5);
const RESERVATION_TRIES: u32 = 3;

/// False if `is_done` has not held within that time.
fn wait_until(
    timeout: Duration,
    mut is_done: impl FnMut() -> Result<bool, Failure>,
) -> Result<bool, Failure> {
    let began = Instant::now();
    while !is_done()? {
        if began.elapsed() > timeout {
            return Ok(false);
        }
        std::thread::sleep(POLL);
    }
    Ok(true)
}

impl Executor<'_> {
    pub(super) fn perform_on_backup(&mut self, effect: BackupEffect) -> Result<Answer, Failure> {
        let daemon = self.daemon;
        match effect {
            BackupEffect::AwaitReady(epoch) => self.await_ready(&epoch)?,
            BackupEffect::VerifyUntouched => self
                .candidate()?
                .appliers()
                .try_for_each(StoreApplier::verify_untouched)?,
            BackupEffect::VerifyDefinitions => self
                .candidate()?
                .appliers()
                .try_for_each(StoreApplier::verify_definitions)?,
            BackupEffect::AwaitVerified { is_fenced } => self.await_verified(is_fenced)?,
            BackupEffect::ClearWay => self.begin_clearing(),
            BackupEffect::Reserve => self.reserve()?,
            BackupEffect::Drain { ends, is_fenced } => self.drain(&ends, is_fenced)?,
            BackupEffect::RequireCopies => require_copies(&*daemon.require_active()?)?,
            BackupEffect::FindIncomplete => {
                return incomplete(&*daemon.require_active()?).map(Answer::Incomplete);
            }
            BackupEffect::AwaitEntries(ends) => {
                if let Some(active) = daemon.active() {
                    let has_all = || {
                        active
                            .backups()
                            .all(|it| Some(&it.uplink.received()) >= ends.get(it.name()))
                    };
                    wait_until(LAST_ENTRIES_TIMEOUT, || Ok(has_all()))?;
                    let is_coming =
                        |it: &Arc<Backup>| it.uplink.awaits_tables() && it.uplink.is_connected();
                    wait_until(LAST_POINT_TIMEOUT, || Ok(!active.backups().any(is_coming)))?;
                }
            }
            BackupEffect::SetCutOff(is_cut_off) => {
                for backup in daemon.active().iter().flat_map(|active| active.backups()) {
                    Handle::current().block_on(backup.uplink.set_cut_off(is_cut_off));
                    backup.follow_pause();
                }
            }
            BackupEffect::ApplyAll {
                others,
                accept_incomplete,
            } => {
                return self
                    .apply_all(&others, accept_incomplete)
                    .map(Answer::Incomplete);
            }
            BackupEffect::AwaitRejoin => self.await_rejoin()?,
        }
        Ok(Answer::Done)
    }

    /// Its groups, if it can be the candidate of a switchover.
    fn candidate(&self) -> Result<Arc<ActiveRole>, Failure> {
        match (self.daemon.role().phase, self.daemon.active()) {
            (Phase::Backup, Some(active)) => Ok(active),
            _ => Err(Failure::refused(
                "it is not a backup just now; run `twinlog status` there",
            )),
        }
    }

    fn await_ready(&self, epoch: &Epoch) -> Result<(), Failure> {
        let mut outcome = Ok(());
        wait_until(READY_TIMEOUT, || {
            outcome = match self.candidate() {
                Ok(active) if active.node.epoch == *epoch => {
                    // A repair may begin or end while the problems are read.
                    let was_repairing = is_verifying(&active);
                    match Readiness::of(&active.problems(), was_repairing || is_verifying(&active))
                    {
                        Readiness::Ready => Ok(()),
                        Readiness::NotYet(failure) => Err(failure),
                        Readiness::No(failure) => return Err(failure),
                    }
                }
                other => other.and(Err(Failure::refused("it is in another epoch"))),
            };
            Ok(outcome.is_ok())
        })?;
        outcome
    }

    fn await_verified(&self, is_fenced: bool) -> Result<(), Failure> {
        let active = self.candidate()?;
        let timeout = if is_fenced {
            FENCED_TIMEOUT
        } else {
            VERIFICATION_TIMEOUT
        };
        let mut is_verified = false;
        wait_until(timeout, || {
            self.daemon.cancel.check()?;
            is_verified = !is_verifying(&active);
            Ok(is_verified || !active.is_in_touch())
        })?;
        if is_verified {
            return Ok(());
        }
        Err(Failure::refused(
            "it is still being compared with the primary; run `twinlog wait`, and then this again",
        ))
    }

    fn reserve(&mut self) -> Result<(), Failure> {
        let active = self.candidate()?;
        self.change().reserved = None;
        let as_primary = active.node.epoch.next(&active.node.name, Timestamp::now());
        let mut stores = self.daemon.role_in(&as_primary).stores();
        for shared in &mut stores {
            let mut tries = 1..RESERVATION_TRIES;
            let reserved = loop {
                // They would be open transactions in its way.
                let mut appliers = active
                    .appliers()
                    .filter(|it| it.kind() == shared.store.kind());
                let set_aside = appliers.try_for_each(StoreApplier::set_cycles_aside);
                match set_aside.and_then(|()| shared.store.reserve()) {
                    Err(Error::Busy(_)) if tries.next().is_some() => {}
                    Err(Error::Busy(reason)) => break Err(Error::Refused(reason)),
                    reserved => break reserved,
                }
            };
            reserved.map_err(|error| shared.failure(error))?;
        }
        self.change().reserved = Some((Instant::now(), stores));
        Ok(())
    }

    fn drain(&self, ends: &Ends, is_fenced: bool) -> Result<(), Failure> {
        let active = self.candidate()?;
        let began = Instant::now();
        // The primary may be fenced meanwhile, so nothing is waited for that may not come.
        let unblocked = self.while_unblocked(&active);
        let check = || {
            let reason = if is_fenced && began.elapsed() > FENCED_TIMEOUT {
                "it cannot apply the last entries"
            } else if !active.is_in_touch() {
                "its link to the primary is down"
            } else {
                return unblocked();
            };
            Err(Error::Unavailable(reason.into()))
        };
        for backup in active.backups() {
            let Some(&end) = ends.get(backup.name()) else {
                return Err(Failure::refused("its configuration has other groups"));
            };
            backup.drain(end, check).map_err(in_group(backup.name()))?;
        }
        Ok(())
    }

    /// A check that fails once apply waits for something that will not end by itself.
    fn while_unblocked(&self, active: &ActiveRole) -> impl Fn() -> Result<(), Error> {
        let unblocked_at = Cell::new(Instant::now());
        move || {
            let problems = active.problems();
            let find = |code| {
                problems
                    .iter()
                    .find(|it| it.is(code) && it.severity > Severity::Notice)
            };
            let blocked = find(Code::ApplyBlocked);
            if blocked.is_none() {
                unblocked_at.set(Instant::now());
            }
            match find(Code::DiskFull)
                .or(blocked.filter(|_| unblocked_at.get().elapsed() > LOCK_TIMEOUT))
            {
                Some(problem) => Err(Error::Unavailable(problem.message.clone())),
                None => self.daemon.cancel.check(),
            }
        }
    }

    fn apply_all(
        &self,
        others: &[String],
        accept_incomplete: bool,
    ) -> Result<Vec<Incomplete>, Failure> {
        let active = self.daemon.require_active()?;
        let unfetched = |backup: &Arc<Backup>| fetch_remainder(&active, backup, others);
        let mut found: Vec<_> = active.backups().filter_map(unfetched).collect();
        // A failover that is refused anyway leaves a pause as it was.
        if found.is_empty() || accept_incomplete {
            let check = self.while_unblocked(&active);
            for backup in active.backups() {
                backup.overrule_pause();
                drain_for_takeover(backup, accept_incomplete, &check)
                    .map_err(in_group(backup.name()))?;
            }
        }
        found.extend(incomplete(&active)?);
        Ok(found)
    }

    fn await_rejoin(&mut self) -> Result<(), Failure> {
        let mut sound_at = Instant::now();
        loop {
            self.perform(&Effect::Lock)?;
            perform_all(self, conclude_rejoin(&self.view()))?;
            self.perform(&Effect::Unlock)?;
            let active = self.daemon.require_active()?;
            if self.daemon.role().phase == Phase::Backup {
                return Ok(active.appliers().try_for_each(StoreApplier::catch_up)?);
            }
            let mut problems = active.problems().into_iter();
            match problems.find(|it| it.severity > Severity::Notice && !it.is(Code::Syncing)) {
                None => sound_at = Instant::now(),
                Some(problem) if sound_at.elapsed() > REJOIN_TIMEOUT => {
                    let exit = if problem.is(Code::PeerLost) {
                        Exit::Unreachable
                    } else {
                        Exit::Failed
                    };
                    return Err(Failure::new(exit, problem.message));
                }
                Some(_) => {}
            }
            std::thread::sleep(POLL * 4);
        }
    }
}

/// Returns what another backup has beyond this one, and cannot pass on.
fn fetch_remainder(active: &ActiveRole, backup: &Backup, others: &[String]) -> Option<Incomplete> {
    let local = &active.local;
    let known = others
        .iter()
        .filter(|node| local.config.nodes.contains_key(*node));
    let reached = known.filter_map(|node| {
        let last = Handle::current().block_on(backup.uplink.fetch_remainder(&peer(local, node)));
        Some((last.ok()?, node))
    });
    let (last, node) = reached.max()?;
    let more = last.since(backup.uplink.received());
    let reason = format!(
        "{node} has {more} more entries, and cannot pass them on; a failover there would keep them"
    );
    (more > 0).then(|| Incomplete::of_group(backup.name(), reason))
}

fn drain_for_takeover(
    backup: &Backup,
    applies_queues: bool,
    check: impl Fn() -> Result<(), Error>,
) -> Result<(), Error> {
    if applies_queues {
        // First, so that no queue outgrows its limit. The drain may then take more objects out of the stream.
        let apply_queues = || (backup.appliers().iter()).try_for_each(|it| it.apply_queues(&check));
        apply_queues()?;
        backup.drain_all(&check)?;
        apply_queues()?;
    }
    backup.drain_all(&check)
}

/// Whether something that may be wrong is being compared or repaired.
fn is_verifying(active: &ActiveRole) -> bool {
    active.appliers().any(StoreApplier::is_verifying)
        || active.auditors.iter().any(|it| it.is_auditing_flags())
}

fn require_copies(active: &ActiveRole) -> Result<(), Failure> {
    if stores::each(active.stores(), |shared| shared.store.exists())?.contains(&false) {
        let name = &active.node.name;
        return Err(Failure::refused(format!(
            "{name} has no copy of the database at all"
        )));
    }
    wait_until(READY_TIMEOUT, || {
        Ok(!active.appliers().any(StoreApplier::is_starting))
    })
    .map(drop)
}

fn incomplete(active: &ActiveRole) -> Result<Vec<Incomplete>, Failure> {
    let mut all = Vec::new();
    for applier in active.appliers() {
        for shortfall in applier.incomplete()? {
            all.push(Incomplete {
                group: applier.group().into(),
                object: shortfall.object,
                reason: shortfall.reason,
                is_consistent: shortfall.is_consistent,
            });
        }
    }
    for problem in active.problems() {
        if (problem.is(Code::AuditDifferences) || problem.is(Code::OutOfOrder))
            && problem.severity > Severity::Notice
        {
            all.push(Incomplete::of_group(&problem.group, problem.message));
        }
    }
    Ok(all)
}

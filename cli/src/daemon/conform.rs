//! Makes what the node does match the role that it has recorded. A start, a switch and a recovery from
//! a crash within a switch all come through here.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use twinlog_journal::StoreKind;
use twinlog_replicator::{
    Alarm, Cause, Code, Hold, Lineage, Phase, Problems, Report, Role, Salvage, Served,
    saved_directory,
};

use super::Daemon;
use crate::commands::journal::show;
use crate::duty::{Accepted, Duty, Ends, Promotion, Reservations, Start, Writes};
use crate::failure::Failure;

/// How long a request waits for another change of role to end.
const TURN_PATIENCE: Duration = Duration::from_secs(3);

/// The right to change the node's role.
pub(crate) struct Turn {
    /// Counts the requests that have had it, each of which outdates what was heard before.
    pub(super) number: u64,
    /// The last attempt to conform has succeeded.
    pub(super) is_conformed: bool,
    /// These three are for the daemon's first duty.
    pub(super) is_starting: bool,
    pub(super) accepted: Accepted,
    pub(super) promotes_to: Option<Hold>,
    /// Slots for a promotion that is expected, and since when.
    pub(crate) reserved: Option<(Instant, Reservations)>,
    /// The start hook has failed, and runs again only at the operator's word.
    pub(crate) start_has_failed: bool,
    pub(crate) hook_failed: Alarm,
    pub(super) diverged: Alarm,
    fenced: Alarm,
    stalled: Alarm,
}

impl Turn {
    pub(super) fn new(problems: &Problems) -> Self {
        Self {
            number: 0,
            is_conformed: false,
            is_starting: false,
            accepted: Accepted::default(),
            promotes_to: None,
            reserved: None,
            start_has_failed: false,
            hook_failed: problems.alarm(Code::HookFailed),
            diverged: problems.alarm(Code::Diverged),
            fenced: problems.alarm(Code::Fenced),
            stalled: problems.alarm(Code::SwitchStalled),
        }
    }
}

impl Daemon {
    /// Waits for as long as another change of role takes.
    pub(crate) fn take_turn(&self) -> Result<MutexGuard<'_, Turn>, Failure> {
        self.count(self.turn.lock())
    }

    /// For another node, which may have its own turn meanwhile.
    pub(crate) fn try_take_turn(&self) -> Result<MutexGuard<'_, Turn>, Failure> {
        let busy = || {
            Failure::refused(format!(
                "{} is busy with another change of role; run this again when that has ended",
                self.local.name
            ))
        };
        self.count(self.turn.try_lock_for(TURN_PATIENCE).ok_or_else(busy)?)
    }

    fn count<'a>(&self, mut turn: MutexGuard<'a, Turn>) -> Result<MutexGuard<'a, Turn>, Failure> {
        turn.number += 1;
        self.require_running().map(|()| turn)
    }

    /// Records what follows from `reports`. The stores are fenced even if that fails.
    pub(crate) fn hear(&self, turn: &mut Turn, reports: &[Report]) -> Result<(), Failure> {
        let old = self.role();
        let new = self.hearing(reports);
        if old == new {
            return Ok(());
        }
        if old.takes_writes() {
            self.fence();
            // It must not forget this, even if it cannot record it.
            *self.role.lock() = new.clone();
        }
        turn.is_conformed = false;
        let event = match &new.phase {
            Phase::Primary(None) => "every backup has answered, so the fence is lifted".into(),
            Phase::Primary(Some(_)) => "fenced, because a backup is taking over".into(),
            Phase::Deposed => format!(
                "fenced, because {} has taken over, in epoch {}",
                new.term.primary, new.term.epoch.0
            ),
            _ => format!(
                "the primary of epoch {} is {}",
                new.term.epoch.0, new.term.primary
            ),
        };
        let heir = Some(new.term.primary.clone())
            .filter(|_| old.takes_writes() && new.phase == Phase::Deposed);
        self.record(new).map(|()| self.note(event))?;
        heir.inspect(|heir| crate::switch::stop_application(self, heir));
        Ok(())
    }

    /// After a failure the node takes no writes that it should not, and this is tried again.
    pub(crate) fn conform(&self, turn: &mut Turn) -> Result<(), Failure> {
        let conformed = self
            .end_doubt()
            .and_then(|()| self.convert(turn))
            .and_then(|promotion| self.take_up(turn, promotion));
        turn.is_conformed = conformed.is_ok();
        match &conformed {
            Ok(()) => turn.stalled.clear(),
            // A daemon that cannot start says why as it exits.
            Err(_) if turn.is_starting && self.duty().is_none() => {}
            Err(failure) => turn.stalled.raise(format!(
                "this node cannot take up its role: {}. It keeps trying",
                failure.message
            )),
        }
        let role = self.role();
        match fence_message(&role) {
            Some(message) => turn.fenced.raise(message),
            None => turn.fenced.clear(),
        }
        if role.phase != Phase::Deposed {
            turn.diverged.clear();
        }
        if role.starts_after.is_none() {
            turn.start_has_failed = false;
            turn.hook_failed.clear();
        }
        conformed
    }

    fn end_doubt(&self) -> Result<(), Failure> {
        if self.is_in_doubt.load(Ordering::Relaxed) {
            self.record(self.role()).inspect_err(|_| self.fence())
        } else {
            Ok(())
        }
    }

    /// A failure comes again, and is reported then.
    fn fence(&self) {
        let _ = self.duty().map(|duty| duty.set_fenced(true));
    }

    pub(crate) fn saved_folder(&self, name: &str) -> PathBuf {
        saved_directory(&self.local.state_dir).join(name)
    }

    /// The duty that its role calls for, with no group open.
    pub(crate) fn next_duty(&self) -> Duty {
        Duty::new(&self.local, &self.key, &self.role().term)
    }

    /// Finishes a phase that is on the way to another.
    fn convert(&self, turn: &mut Turn) -> Result<Option<Promotion>, Failure> {
        let role = self.role();
        let next = self.next_duty();
        if !matches!(
            role.phase,
            Phase::Promoting { .. } | Phase::Demoting | Phase::Rejoining { .. }
        ) {
            return Ok(None);
        }
        self.end_duty();
        let (phase, promotion) = match role.phase.clone() {
            Phase::Promoting { is_complete } => {
                let reserved = turn.reserved.take().map(|(_, reserved)| reserved);
                (
                    Phase::Primary(turn.promotes_to.or(role.hold_after_promotion())),
                    Some(next.promote(reserved.unwrap_or_default(), is_complete)?),
                )
            }
            Phase::Rejoining { folder, forks } => {
                self.save_journals(&next, &folder, &forks)?;
                next.rejoin(&forks)
                    .map(|()| (Phase::Resyncing { folder }, None))?
            }
            _ => next.demote().map(|()| (Phase::Backup, None))?,
        };
        self.record(role.in_phase(phase))?;
        if let Err(failure) = next.forget_other_role() {
            tracing::warn!("{}", failure.message);
        }
        Ok(promotion)
    }

    /// Lists each group's entries past its fork, as `twinlog journal show` would.
    fn save_journals(&self, next: &Duty, folder: &str, forks: &Ends) -> Result<(), Failure> {
        // The command names it, so it is there even if nothing needs saving.
        super::create_private(&self.saved_folder(""))?;
        super::create_private(&self.saved_folder(folder))?;
        let name = Path::new("journal.txt");
        for (group, config) in next.local.groups() {
            let fork = forks.get(group).copied().unwrap_or_default();
            // An earlier attempt may have got further.
            let is_saved = self.saved_folder(folder).join(group).join(name).exists();
            if is_saved || Lineage(self.local.group_directory(group)).last_entry()? <= fork {
                continue;
            }
            // No group is open. Once it is, it reports what the saved data calls for.
            let unreported = Problems::of_node(&self.local.name);
            let salvage = Salvage::open(next.salvage_settings(group, config), &unreported);
            let mut batch = salvage.begin(Cause::Rejoin(folder.to_owned()));
            show::save(&self.local, group, fork, batch.create(name)?)?;
            batch.commit()?;
        }
        Ok(())
    }

    fn take_up(&self, turn: &mut Turn, promotion: Option<Promotion>) -> Result<(), Failure> {
        let role = self.role();
        if matches!(role.phase, Phase::Deposed | Phase::Stateless) {
            self.end_duty();
            return self.next_duty().fence_stores();
        }
        let is_current =
            |duty: &Arc<Duty>| duty.node.term == role.term && duty.writes() != Writes::Sealed;
        let duty = match self.duty().filter(is_current) {
            Some(duty) => duty,
            None => {
                let follows_another = self.duty().is_some_and(|duty| !duty.is_primary());
                self.end_duty();
                if follows_another {
                    self.next_duty().forget_audits(&[StoreKind::Tables])?;
                }
                let rejoin_folder = match &role.phase {
                    Phase::Resyncing { folder } => Some(folder.clone()),
                    _ => None,
                };
                // After a promotion no store takes writes until all can.
                let is_fenced = !role.takes_writes() || promotion.is_some();
                self.begin_duty(&Start {
                    accepted: turn.accepted,
                    is_fenced,
                    promotion,
                    rejoin_folder,
                })?
            }
        };
        duty.set_fenced(!role.takes_writes())
    }

    fn begin_duty(&self, start: &Start) -> Result<Arc<Duty>, Failure> {
        let mut duty = self.next_duty();
        // A first primary must have recorded its role before a backup can remember it as that.
        let started = duty.start_groups(start).and_then(|()| {
            if self.is_settled.load(Ordering::Relaxed) {
                Ok(())
            } else {
                self.record(self.role())
            }
        });
        let duty = Arc::new(duty);
        if let Err(failure) = started {
            let _ = duty.stop();
            Duty::wind_up(duty);
            return Err(failure);
        }
        let name = &self.local.name;
        let term = &duty.node.term;
        if duty.is_primary() {
            tracing::info!("{name} is the primary, in epoch {}", term.epoch.0)
        } else {
            tracing::info!(
                "{name} is a backup of {}, in epoch {}",
                term.primary,
                term.epoch.0
            )
        }
        self.served.send_replace(Some(Served {
            groups: duty.groups.clone(),
            node: Arc::clone(&duty.node),
        }));
        self.duty.send_replace(Some(Arc::clone(&duty)));
        Ok(duty)
    }

    /// It leaves the stores fenced, as far as they can be reached.
    fn end_duty(&self) {
        let Some(duty) = self.duty.send_replace(None) else {
            return;
        };
        self.served.send_replace(None);
        for failure in [duty.set_fenced(true), duty.stop()]
            .into_iter()
            .filter_map(Result::err)
        {
            tracing::warn!("{}", failure.message);
        }
        Duty::wind_up(duty);
    }
}

fn fence_message(role: &Role) -> Option<String> {
    let node = &role.node;
    let primary = &role.term.primary;
    Some(match role.phase {
        Phase::Primary(Some(Hold::Unconfirmed)) => format!(
            "{node} takes no writes until every backup has said that it has not taken over. If \
             one is gone for good, or is known not to have, run `twinlog failover --force` here"
        ),
        Phase::Primary(Some(Hold::Demoted)) => format!(
            "{node} was demoted, and takes no writes; run `twinlog failover` on the node that is \
             to take them"
        ),
        Phase::Deposed => format!(
            "{primary} has taken over, so {node} takes no writes; `twinlog rejoin` saves its own \
             changes, and makes it a backup"
        ),
        Phase::Stateless => format!(
            "{node} has lost the state that it had as the primary, and takes no writes; run \
             `twinlog failover` on a backup, or `twinlog failover --force --accept-incomplete` \
             here if its data is the right one"
        ),
        _ => return None,
    })
}

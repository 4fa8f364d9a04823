//! A takeover without the primary.

use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use twinlog_journal::Timestamp;
use twinlog_replicator::{Group, Hold, Intent, Peer, Phase, Report, Role, Shortfall};

use super::consent::Consent;
use super::{Outcome, Request, Switch, ask, heir, hooks, poll, start_application};
use crate::daemon::{Daemon, Turn};
use crate::duty::{Duty, Ends};
use crate::failure::{Exit, Failure};

/// How long the last entries of a primary that has consented are waited for.
const LAST_ENTRIES: Duration = Duration::from_secs(5);
/// How long a backup that has only just started may take to look at its stores.
const STARTING: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

/// Shows this node's intent to the others, until it is dropped.
struct Declared<'a>(&'a Daemon);

impl Declared<'_> {
    fn set(&self, intent: Intent) {
        *self.0.intent.lock() = intent;
    }
}

impl Drop for Declared<'_> {
    fn drop(&mut self) {
        self.set(Intent::None);
    }
}

impl Switch<'_> {
    pub(super) fn failover(
        mut self,
        force: bool,
        accept_incomplete: bool,
    ) -> Result<Outcome, Failure> {
        let daemon = self.daemon;
        if let Some(outcome) = self.ask_for_handover()? {
            return Ok(outcome);
        }
        let mut turn = daemon.take_turn()?;
        let declared = Declared(daemon);
        declared.set(Intent::Considering);
        let reports = self.refresh(&mut turn)?;
        let role = daemon.role();
        let name = &role.node;
        let old = &role.term.primary;
        if let Some(rival) = reports
            .iter()
            .find(|report| report.intent == Intent::TakingOver)
        {
            return Err(Failure::refused(format!("{} is taking over", rival.node)));
        }
        if matches!(role.phase, Phase::Primary(_) | Phase::Promoting { .. }) {
            return self.resume(&mut turn, &role, force);
        }
        heir::require_all_groups(daemon, name)?;
        let duty = daemon.duty();
        let has_answered = reports.iter().any(|report| report.node == *old)
            || duty
                .iter()
                .flat_map(|duty| &duty.groups)
                .any(Group::is_in_touch);
        let ask_consent = |dry_run| {
            ask::<Consent>(
                daemon,
                old,
                Request::Consent {
                    heir: name.clone(),
                    dry_run,
                },
            )
        };
        let consent = match (old != name && has_answered).then(|| ask_consent(true)) {
            Some(Err(failure)) if failure.exit != Exit::Unreachable => return Err(failure),
            answer => answer.and_then(Result::ok),
        };
        let hook = daemon
            .local
            .config
            .hooks
            .fence
            .as_ref()
            .filter(|_| old != name);
        let require_fence = |consent: Option<&Consent>| {
            let reason = match consent {
                _ if hook.is_some() || force => return Ok(()),
                Some(consent) if consent.can_fence => return Ok(()),
                Some(_) => {
                    "cannot fence one of its stores, which the application may still be writing to"
                }
                None => "does not answer, which it would not do behind a cut link either",
            };
            Err(Failure::refused(format!(
                "{old} {reason}, and no `fence` hook can stop it. Make sure that it takes no more \
                 writes, and then add --force"
            )))
        };
        require_fence(consent.as_ref())?;
        let mut incomplete = self.expected_shortfalls(&role, duty.as_deref())?;
        require_accepted(name, &incomplete, accept_incomplete)?;

        let mut ends = Ends::new();
        if consent.is_some() && self.step(format!("having {old} fence itself")) {
            let consent = ask_consent(false)?;
            require_fence(Some(&consent))?;
            ends = consent.ends;
        }
        if !self.dry_run {
            declared.set(Intent::TakingOver);
            duty.iter().for_each(|duty| await_entries(duty, &ends));
        }
        if let Some(program) = hook
            && self.step(format!("running the fence hook against {old}"))
        {
            hooks::run(daemon, "fence", program, old, name)
                .map_err(|failure| failure.because(&format!("{name} has not taken over")))?;
        }
        if let Some(duty) = duty
            && self.step("applying all that any backup has received".into())
        {
            let drained = self.drain(&duty, &reports, accept_incomplete);
            let drained = drained.and_then(|found| {
                require_accepted(name, &found, accept_incomplete).map(|()| found)
            });
            incomplete = drained.inspect_err(|_| set_cut_off(&duty, false))?;
        }
        let next = role.term.next(name, Timestamp::now());
        let mut lacking = Some(format!(", without: {}", heir::list(&incomplete)))
            .filter(|_| !incomplete.is_empty())
            .unwrap_or_default();
        if let Some(Err(unfit)) = daemon
            .duty()
            .map(|duty| duty.each_database(|database| database.require_fit()))
        {
            lacking += &format!(
                ". Its tables are not replicated until this is mended: {}",
                unfit.message
            );
        }
        let mut summary = format!(
            "{name} takes over from {old}, and whatever has not reached a backup stays behind \
             there{lacking}"
        );
        if self.step(format!(
            "undoing open transactions, and making {name} the primary, in epoch {}",
            next.epoch.0
        )) {
            let recorded = daemon.record(
                role.clone()
                    .taking_over(next.clone(), incomplete.is_empty()),
            );
            recorded.inspect_err(|_| {
                daemon
                    .duty()
                    .iter()
                    .for_each(|duty| set_cut_off(duty, false))
            })?;
            drop(declared);
            self.take_writes(&mut turn)?;
            summary = format!(
                "{name} is the primary, in epoch {}, after a failover from {old}{lacking}",
                next.epoch.0
            );
        }
        Ok(Outcome {
            incomplete,
            ..self.outcome(old, &next, summary)
        })
    }

    /// `None` unless a demoted primary has handed over.
    fn ask_for_handover(&mut self) -> Result<Option<Outcome>, Failure> {
        let daemon = self.daemon;
        let dry_run = self.dry_run;
        let role = self.daemon.role();
        let is_linked = daemon
            .duty()
            .is_some_and(|duty| !duty.is_primary() && duty.groups.iter().all(Group::is_in_touch));
        let is_reached = || {
            poll(daemon)
                .iter()
                .any(|report| report.node == role.term.primary)
        };
        let consent = || {
            ask::<Consent>(
                daemon,
                &role.term.primary,
                Request::Consent {
                    heir: role.node.clone(),
                    dry_run: true,
                },
            )
        };
        if !(is_linked && is_reached() && consent().is_ok_and(|consent| consent.can_hand_over)) {
            return Ok(None);
        }
        match ask(
            daemon,
            &role.term.primary,
            Request::Switchover {
                to: Some(role.node),
                epoch: role.term.epoch,
                dry_run,
            },
        ) {
            Err(failure) if daemon.role().term != role.term => Err(failure),
            // A failover asks for less.
            answer => Ok(answer
                .inspect_err(|failure| tracing::warn!("{}", failure.message))
                .ok()),
        }
    }

    /// On a node that is the primary already.
    fn resume(&mut self, turn: &mut Turn, role: &Role, force: bool) -> Result<Outcome, Failure> {
        let daemon = self.daemon;
        let name = &role.node;
        if matches!(role.phase, Phase::Promoting { .. }) && !self.dry_run {
            // That may leave it fenced.
            daemon.conform(turn)?;
            return self.resume(turn, &daemon.role(), force);
        }
        let mut term = role.term.clone();
        let mut summary = None;
        if let Phase::Primary(Some(hold)) = role.phase {
            let unconfirmed = role
                .clone()
                .in_phase(Phase::Primary(Some(Hold::Unconfirmed)));
            if !unconfirmed
                .hearing(&poll(daemon), false, &daemon.local.partners())
                .takes_writes()
            {
                if !force {
                    return Err(Failure::refused(format!(
                        "a backup does not answer, and may have taken over from {name}. Make sure \
                         that it has not, and then add --force"
                    )));
                } else if hold == Hold::Unconfirmed {
                    term = term.overruling(Timestamp::now());
                }
            }
            if self.step(format!("lifting the fence on {name}")) {
                daemon.record(role.clone().taking_over(term.clone(), true))?
            } else {
                summary = Some(format!("{name} takes writes again"))
            }
        }
        if !self.dry_run {
            self.take_writes(turn)?;
        }
        let summary =
            summary.unwrap_or(format!("{name} is the primary, in epoch {}", term.epoch.0));
        Ok(self.outcome(name, &term, summary))
    }

    fn take_writes(&self, turn: &mut Turn) -> Result<(), Failure> {
        self.daemon.conform(turn)?;
        let started = start_application(self.daemon, turn);
        // The other backups would find out by themselves, only later.
        self.daemon.news.notify_one();
        started
    }

    fn expected_shortfalls(
        &self,
        role: &Role,
        duty: Option<&Duty>,
    ) -> Result<Vec<Shortfall>, Failure> {
        let Some(duty) = duty else {
            if !matches!(role.phase, Phase::Deposed | Phase::Stateless) {
                return Err(Failure::refused(format!(
                    "{} is not a backup just now; run `twinlog status`",
                    role.node
                )));
            }
            let shortfall = |(group, _): (&str, _)| Shortfall {
                group: group.into(),
                object: "*".into(),
                reason: "this node was not a backup, so it lacks whatever only the others have"
                    .into(),
            };
            return Ok(self.daemon.local.groups().map(shortfall).collect());
        };
        let exists = duty.each_database(|database| database.exists())?;
        if exists.contains(&false) {
            return Err(Failure::refused(format!(
                "{} has no copy of the database at all",
                role.node
            )));
        }
        let began = Instant::now();
        while duty.backups().any(|backup| backup.is_starting()) && began.elapsed() < STARTING {
            std::thread::sleep(POLL);
        }
        heir::shortfalls(duty)
    }

    /// Leaves the groups cut off from the old primary.
    fn drain(
        &self,
        duty: &Duty,
        reports: &[Report],
        accept_incomplete: bool,
    ) -> Result<Vec<Shortfall>, Failure> {
        let runtime = Handle::current();
        let nodes = &self.daemon.local.config.nodes;
        let mut found = Vec::new();
        set_cut_off(duty, true);
        for backup in duty.backups() {
            runtime.block_on(backup.set_paused(false))?;
            if accept_incomplete {
                backup.lanes().try_for_each(|lane| lane.activate_all())?;
            }
            let others = reports
                .iter()
                .filter(|report| report.node != duty.node.primary.name && !report.is_blank);
            let peers = others.filter_map(|report| {
                Some(Peer {
                    name: report.node.clone(),
                    address: nodes.get(&report.node)?.address.clone(),
                })
            });
            let reached: Vec<_> = peers
                .filter_map(|peer| {
                    Some((
                        runtime.block_on(backup.fetch_remainder(&peer)).ok()?,
                        peer.name,
                    ))
                })
                .collect();
            if let Some((last, node)) = reached
                .into_iter()
                .max()
                .filter(|(last, _)| *last > backup.received())
            {
                let reason = format!(
                    "{node} has {} more entries, and cannot pass them on; a failover there would \
                     keep them",
                    last.since(backup.received())
                );
                found.push(Shortfall {
                    group: backup.name().into(),
                    object: "*".into(),
                    reason,
                });
            }
            backup
                .drain(backup.received(), || self.daemon.halt.check())
                .map_err(|error| Failure::from(error).in_group(backup.name()))?;
        }
        found.extend(heir::shortfalls(duty)?);
        Ok(found)
    }
}

fn set_cut_off(duty: &Duty, is_cut_off: bool) {
    duty.backups()
        .for_each(|backup| Handle::current().block_on(backup.set_cut_off(is_cut_off)));
}

fn await_entries(duty: &Duty, ends: &Ends) {
    let began = Instant::now();
    while duty
        .backups()
        .any(|backup| Some(&backup.received()) < ends.get(backup.name()))
        && began.elapsed() < LAST_ENTRIES
    {
        std::thread::sleep(POLL);
    }
}

fn require_accepted(
    name: &str,
    shortfalls: &[Shortfall],
    accept_incomplete: bool,
) -> Result<(), Failure> {
    if shortfalls.is_empty() || accept_incomplete {
        Ok(())
    } else {
        Err(Failure::refused(format!(
            "{name} has not taken over, because its copy is not whole: {}. To take over all the \
         same, add --accept-incomplete",
            heir::list(shortfalls)
        )))
    }
}

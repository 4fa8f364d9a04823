//! The primary's part in a switchover, which it leads.
//!
//! Until it has recorded the next term, a failure or a crash leaves it the primary. From then on it is a
//! backup, and the heir, which has every entry by then, takes over as soon as it hears of that.

use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use twinlog_journal::{Epoch, Timestamp};
use twinlog_replicator::{Code, Hold, Phase, Role, Severity, Term};

use super::{Outcome, Request, Switch, ask, heir, hooks, poll, start_application};
use crate::daemon::Turn;
use crate::duty::{Duty, Ends, Writes};
use crate::failure::{Exit, Failure};

/// How long capture may take to journal what has been written.
const SETTLING: Duration = Duration::from_secs(60);
/// How long a demotion waits for the backups.
const FAREWELL: Duration = Duration::from_secs(10);
/// How long a store may take to find that a hindrance is gone.
const SECOND_LOOK: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(50);

/// With any of these, the primary has something that its backups have not.
const HINDRANCES: [Code; 4] = [
    Code::Unprotected,
    Code::JournalingError,
    Code::StoreDown,
    Code::CaptureFailed,
];

impl Switch<'_> {
    /// `epoch` is the one that the command was given in.
    pub(super) fn switchover(mut self, to: Option<&str>, epoch: Epoch) -> Result<Outcome, Failure> {
        let daemon = self.daemon;
        let name = self.name().to_owned();
        let mut turn = daemon.take_turn()?;
        self.refresh(&mut turn)?;
        let role = daemon.role();
        let is_unfinished = role.starts_after.as_ref().is_some_and(|old| *old != name)
            || matches!(role.phase, Phase::Promoting { .. });
        if to.map_or(role.term.epoch != epoch || is_unfinished, |to| {
            to == role.term.primary
        }) {
            drop(turn);
            return self.finish_earlier(&role);
        }
        if !matches!(role.phase, Phase::Primary(_)) {
            return Err(Failure::refused(format!(
                "it is not the primary, which is {}; run `twinlog status`, and then this again",
                role.term.primary
            )));
        }
        if role.phase == Phase::Primary(Some(Hold::Unconfirmed)) {
            return Err(Failure::refused(format!(
                "{name} is fenced, because a backup that does not answer may have taken over; run \
                 `twinlog status` there"
            )));
        }
        let heir = self.choose(to)?;
        let next = role.term.next(&heir, Timestamp::now());
        let began = Instant::now();
        let ready = self.prepare(&role, &heir);
        ready.map_err(|failure| failure.because(&format!("{name} stays the primary")))?;

        if let Err(failure) = self.hand_over(&role, &next) {
            return Err(self.undo(&mut turn, failure));
        }
        let summary = format!("switchover from {name} to {heir}");
        if !self.step(format!(
            "making {heir} the primary, in epoch {}, and {name} its backup",
            next.epoch.0
        )) {
            return Ok(self.outcome(
                &name,
                &next,
                format!("a {summary} ends the application's connections, and loses nothing"),
            ));
        }
        if let Err(failure) = daemon.record(daemon.role().handing_over(next.clone())) {
            return Err(self.undo(&mut turn, failure));
        }
        let runtime = Handle::current();
        let (finished, demoted) = std::thread::scope(|scope| {
            let finishing = scope.spawn(|| {
                let _within = runtime.enter();
                ask::<()>(daemon, &heir, Request::Finish(daemon.report()))
            });
            let demoted = daemon.conform(&mut turn);
            (finishing.join().unwrap_or(Ok(())), demoted)
        });
        // The other backups would find out by themselves, only later.
        poll(daemon);
        finished.map_err(|failure| match failure.exit {
            Exit::Unreachable => failure.because(&format!(
                "{name} has handed over, and {heir} takes writes as soon as its daemon is back; \
                 if it stays away, run `twinlog failover` here"
            )),
            _ => failure.because(&format!("{name} has handed over to {heir}")),
        })?;
        demoted.map_err(|failure| {
            failure.because(&format!(
                "{heir} is the primary, but {name} is not yet its backup"
            ))
        })?;
        let seconds = began.elapsed().as_secs_f64();
        Ok(self.outcome(
            &name,
            &next,
            format!(
                "{heir} is the primary, in epoch {}, after a {summary} of {seconds:.1} s",
                next.epoch.0
            ),
        ))
    }

    /// The goal holds, but the primary may still owe its last steps.
    fn finish_earlier(&mut self, role: &Role) -> Result<Outcome, Failure> {
        let primary = &role.term.primary;
        let is_owed = role.starts_after.is_some() && *primary == role.node;
        if is_owed {
            self.step(format!("finishing the switch to {primary}"));
        }
        if !self.dry_run {
            ask::<()>(self.daemon, primary, Request::Finish(self.daemon.report()))?;
        }
        let summary = if is_owed && self.dry_run {
            format!("the start hook is run on {primary}")
        } else {
            format!("{primary} is the primary, in epoch {}", role.term.epoch.0)
        };
        Ok(self.outcome(
            role.starts_after.as_ref().unwrap_or(primary),
            &role.term,
            summary,
        ))
    }

    fn choose(&self, to: Option<&str>) -> Result<String, Failure> {
        let backups = self.daemon.local.partners();
        let heir = match (to, &backups[..]) {
            (_, []) => return Err(Failure::refused("there is no backup")),
            (None, [only]) => only,
            (Some(to), _) if backups.contains(&to) => to,
            _ => {
                return Err(Failure::usage(format!(
                    "give --to with one of: {}",
                    backups.join(", ")
                )));
            }
        };
        heir::require_all_groups(self.daemon, heir).map(|()| heir.to_owned())
    }

    /// The application runs meanwhile, so most of a backlog is gone before it is stopped.
    fn prepare(&mut self, role: &Role, heir: &str) -> Result<(), Failure> {
        let daemon = self.daemon;
        let duty = self.daemon.require_duty()?;
        if require_protected(&duty).is_err() {
            // Its cause may have been removed a moment ago. Settling has each store look again.
            for primary in duty.primaries() {
                let _ = Handle::current()
                    .block_on(async { tokio::time::timeout(SECOND_LOOK, primary.settle()).await });
            }
            require_protected(&duty)?;
        }
        duty.each_database(|database| database.require_fenceable())?;
        for object in duty
            .each_database(|database| database.left_behind())?
            .concat()
        {
            self.step(format!("leaving {object} behind; make it anew on {heir}"));
        }
        let catches_up = self.step(format!(
            "checking that {heir} is ready, and letting it catch up"
        ));
        let prepare = |dry_run| {
            ask::<()>(
                daemon,
                heir,
                Request::Prepare {
                    term: role.term.clone(),
                    dry_run,
                },
            )
        };
        prepare(true)?;
        if catches_up {
            self.catch_up(&duty, heir)?;
            prepare(false)?;
        }
        require_protected(&duty)
    }

    fn hand_over(&mut self, role: &Role, next: &Term) -> Result<(), Failure> {
        let daemon = self.daemon;
        let duty = self.daemon.require_duty()?;
        let heir = &next.primary;
        self.fence(role, &duty, heir)?;
        if !self.step(format!("letting {heir} apply the last changes")) {
            return Ok(());
        }
        self.catch_up(&duty, heir)?;
        require_protected(&duty)?;
        ask(
            daemon,
            heir,
            Request::Drain {
                ends: duty.seal()?,
                is_fenced: true,
                offer: Some(next.clone()),
            },
        )
    }

    fn fence(&mut self, role: &Role, duty: &Duty, heir: &str) -> Result<(), Failure> {
        let daemon = self.daemon;
        let name = &role.node;
        if !role.takes_writes() {
            return if self.dry_run {
                Ok(())
            } else {
                duty.set_fenced(true)
            };
        }
        if let Some(program) = &daemon.local.config.hooks.stop
            && self.step(format!("running the stop hook on {name}"))
        {
            // After a crash, the application is started again.
            let mut stopping = role.clone();
            stopping.starts_after = Some(name.clone());
            daemon.record(stopping)?;
            if let Err(failure) = hooks::run(daemon, "stop", program, name, heir) {
                // What a hook that was cut short by a stop has done is undone at the next start.
                daemon
                    .require_running()
                    .and_then(|()| daemon.record(role.clone()))?;
                return Err(Failure::failed(format!(
                    "{}; see whether the application is still running",
                    failure.message
                )));
            }
        }
        if self.step(format!(
            "fencing {name}, and ending the application's connections"
        )) {
            duty.set_fenced(true)
        } else {
            Ok(())
        }
    }

    fn catch_up(&self, duty: &Duty, heir: &str) -> Result<(), Failure> {
        ask(
            self.daemon,
            heir,
            Request::Drain {
                ends: self.settle(duty)?,
                is_fenced: duty.writes() != Writes::Taken,
                offer: None,
            },
        )
    }

    /// An entry of each group that follows every change so far.
    fn settle(&self, duty: &Duty) -> Result<Ends, Failure> {
        let mut ends = Ends::new();
        let began = Instant::now();
        for primary in duty.primaries() {
            let barrier = Handle::current().block_on(async {
                let mut settling = std::pin::pin!(primary.settle());
                loop {
                    if let Ok(barrier) = tokio::time::timeout(POLL, &mut settling).await {
                        return Ok(barrier);
                    }
                    self.daemon
                        .require_running()
                        .and_then(|()| require_protected(duty))?;
                    if began.elapsed() > SETTLING {
                        return Err(Failure::failed(format!(
                            "capture has not caught up after {SETTLING:?}; run `twinlog status`"
                        )));
                    }
                }
            })?;
            ends.insert(primary.name().to_owned(), barrier);
        }
        Ok(ends)
    }

    fn undo(&mut self, turn: &mut Turn, failure: Failure) -> Failure {
        let daemon = self.daemon;
        let name = self.name().to_owned();
        let mut failure = failure.because(&format!(
            "the switch is undone, and {name} stays the primary"
        ));
        daemon.note(failure.message.clone());
        let undone = daemon
            .require_running()
            .and_then(|()| daemon.conform(turn))
            .and_then(|()| start_application(daemon, turn));
        if let Err(second) = undone {
            failure.message += &format!(". Besides, {}", second.message);
        }
        failure
    }

    /// The first half of a switchover, for a cluster manager that chooses the heir later.
    pub(super) fn demote(mut self) -> Result<Outcome, Failure> {
        let daemon = self.daemon;
        let demoted = Phase::Primary(Some(Hold::Demoted));
        let mut turn = daemon.take_turn()?;
        let role = daemon.role();
        let name = &role.node;
        let term = &role.term;
        if role.phase == demoted
            || !matches!(role.phase, Phase::Primary(_) | Phase::Promoting { .. })
        {
            return Ok(self.outcome(&term.primary, term, format!("{name} takes no writes")));
        }
        let duty = daemon.require_duty()?;
        // A database that is down is fenced when it comes back.
        if let Err(failure) = self.fence(&role, &duty, "")
            && duty.has_working_stores()
        {
            return Err(self.undo(&mut turn, failure));
        }
        if !self.step("letting the backups receive the last changes".into()) {
            return Ok(self.outcome(
                name,
                term,
                format!(
                    "{name} takes no more writes, and no other node does until `twinlog failover`"
                ),
            ));
        }
        daemon.record(daemon.role().in_phase(demoted))?;
        let _ = daemon.conform(&mut turn);
        if duty
            .groups
            .iter()
            .any(twinlog_replicator::Group::is_in_touch)
            && duty.has_working_stores()
        {
            let waiting = async {
                for group in &duty.groups {
                    group.wait().await;
                }
            };
            let _ =
                Handle::current().block_on(async { tokio::time::timeout(FAREWELL, waiting).await });
        }
        Ok(self.outcome(
            name,
            term,
            format!("{name} is demoted, and takes no writes"),
        ))
    }
}

fn require_protected(duty: &Duty) -> Result<(), Failure> {
    let mut problems = duty.primaries().flat_map(|primary| primary.own_problems());
    match problems.find(|problem| {
        problem.severity > Severity::Notice && HINDRANCES.iter().any(|&code| problem.is(code))
    }) {
        Some(problem) => Err(Failure::refused(format!(
            "{} in group {}: {}",
            problem.code, problem.group, problem.message
        ))),
        None => Ok(()),
    }
}

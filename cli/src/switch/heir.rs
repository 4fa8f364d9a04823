//! The part of the backup that a switchover makes the primary.

use std::sync::Arc;
use std::time::{Duration, Instant};

use twinlog_replicator::{
    Code, Error, Group, Hold, Phase, Problem, Report, Severity, Shortfall, Term, first_few,
};

use super::start_application;
use crate::daemon::Daemon;
use crate::duty::{Duty, Ends};
use crate::failure::Failure;

/// How long a copy that is under way is waited for.
const COPY_PATIENCE: Duration = Duration::from_secs(10);
/// How long production may be fenced for the sake of one drain.
const LAST_ENTRIES: Duration = Duration::from_secs(20);
/// How long the comparison of the schemas is waited for, with its repair, while production runs.
const VERIFICATION_PATIENCE: Duration = Duration::from_secs(60);
const VERIFICATION_POLL: Duration = Duration::from_millis(5);
const POLL: Duration = Duration::from_millis(50);
const RESERVATION_TRIES: u32 = 3;

pub(super) fn list(shortfalls: &[Shortfall]) -> String {
    first_few(shortfalls.iter().map(
        |Shortfall {
             group,
             object,
             reason,
         }| format!("{object} in group {group} ({reason})"),
    ))
}

/// Each group that has several nodes needs its primary among them.
pub(super) fn require_all_groups(daemon: &Daemon, node: &str) -> Result<(), Failure> {
    match daemon
        .local
        .config
        .groups
        .iter()
        .find(|(_, nodes)| nodes.len() > 1 && !nodes.contains_key(node))
    {
        Some((group, _)) => Err(Failure::refused(format!(
            "{node} does not carry the group {group}, so it cannot be the primary; choose another \
             node"
        ))),
        None => Ok(()),
    }
}

pub(super) fn shortfalls(duty: &Duty) -> Result<Vec<Shortfall>, Failure> {
    let mut all = Vec::new();
    for backup in duty.backups() {
        all.extend(backup.shortfalls()?);
        let differences = backup.problems().list().into_iter().filter(|problem| {
            problem.is(Code::AuditDifferences) && problem.severity > Severity::Notice
        });
        all.extend(differences.map(|problem| Shortfall {
            group: problem.group,
            object: "*".into(),
            reason: problem.message,
        }));
    }
    Ok(all)
}

fn duty(daemon: &Daemon) -> Result<Arc<Duty>, Failure> {
    let is_backup = daemon.role().phase == Phase::Backup;
    daemon
        .duty()
        .filter(|_| is_backup)
        .ok_or_else(|| Failure::refused("it is not a backup just now; run `twinlog status` there"))
}

/// Whether something that may be wrong is being compared or repaired.
fn is_verifying(duty: &Duty) -> bool {
    duty.backups().any(|backup| backup.is_verifying())
        || duty.auditors.iter().any(|it| it.is_auditing_flags())
}

/// The inner error may pass by itself.
fn readiness(duty: &Duty) -> Result<Result<(), Failure>, Failure> {
    let was_mending = is_verifying(duty);
    let harmless = [Code::Deadlock, Code::ApplyBlocked];
    let problems = duty.backups().flat_map(|backup| backup.problems().list());
    let mut problems: Vec<_> = problems
        .filter(|problem| {
            problem.severity > Severity::Notice && !harmless.iter().any(|&code| problem.is(code))
        })
        .collect();
    // A repair may have begun or ended while the problems were read.
    let is_mending = was_mending || is_verifying(duty);
    let passing = [Code::Syncing, Code::PeerLost];
    let of_mending = [
        Code::BackupChanged,
        Code::AuditDifferences,
        Code::ObjectHeld,
    ];
    let may_pass = |problem: &Problem| {
        let is = |&code: &Code| problem.is(code);
        passing.iter().any(is) || (is_mending && of_mending.iter().any(is))
    };
    problems.sort_by_key(may_pass);
    match problems.first() {
        None => Ok(Ok(())),
        Some(problem) => {
            let failure = Failure::refused(format!(
                "{} in group {}: {}",
                problem.code, problem.group, problem.message
            ));
            if may_pass(problem) {
                Ok(Err(failure))
            } else {
                Err(failure)
            }
        }
    }
}

fn until_ready(daemon: &Daemon, term: &Term) -> Result<(), Failure> {
    let began = Instant::now();
    let look = || match duty(daemon) {
        Ok(duty) if duty.node.term == *term => readiness(&duty),
        other => Ok(other.and(Err(Failure::refused("it is in another epoch")))),
    };
    while let Err(passing) = look()? {
        if began.elapsed() > COPY_PATIENCE {
            return Err(passing);
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

/// False if that takes longer than `patience`.
fn until_verified(daemon: &Daemon, duty: &Duty, patience: Duration) -> Result<bool, Failure> {
    let began = Instant::now();
    while is_verifying(duty) {
        if began.elapsed() > patience || !duty.groups.iter().all(Group::is_in_touch) {
            return Ok(false);
        }
        daemon.halt.check()?;
        std::thread::sleep(VERIFICATION_POLL);
    }
    Ok(true)
}

fn unverified() -> Failure {
    Failure::refused(
        "it is still being compared with the primary; run `twinlog wait`, and then this again",
    )
}

/// `term` is the present one.
pub(super) fn prepare(daemon: &Daemon, term: &Term, dry_run: bool) -> Result<(), Failure> {
    until_ready(daemon, term)?;
    (duty(daemon)?.backups()).try_for_each(|backup| backup.verify_untouched())?;
    if !dry_run {
        let duty = duty(daemon)?;
        duty.backups()
            .try_for_each(|backup| backup.verify_definitions())?;
        if !until_verified(daemon, &duty, VERIFICATION_PATIENCE)? {
            return Err(unverified());
        }
        until_ready(daemon, term)?;
    }
    let mut turn = daemon.try_take_turn()?;
    let duty = duty(daemon)?;
    duty.each_database(|database| database.require_fit())
        .map_err(|failure| Failure::refused(failure.message))?;
    if dry_run {
        return Ok(());
    }
    turn.reserved = None;
    let reserved = duty.each_database(|database| {
        let mut tries = 1..RESERVATION_TRIES;
        loop {
            // They would keep a new slot waiting.
            duty.backups()
                .try_for_each(|backup| backup.set_cycles_aside())?;
            match database.reserve() {
                Err(Error::Busy(_)) if tries.next().is_some() => {}
                Err(Error::Busy(reason)) => return Err(Error::Refused(reason)),
                reserved => return reserved,
            }
        }
    })?;
    turn.reserved = Some((Instant::now(), reserved));
    Ok(())
}

pub(super) fn drain(
    daemon: &Daemon,
    ends: &Ends,
    is_fenced: bool,
    offer: Option<Term>,
) -> Result<(), Failure> {
    let duty = duty(daemon)?;
    let began = Instant::now();
    // The primary may be fenced meanwhile, so nothing is waited for that may not come.
    let check = || {
        let mut problems = duty.backups().flat_map(|backup| backup.problems().list());
        match problems.find(|problem| problem.is(Code::DiskFull) || problem.is(Code::ApplyBlocked))
        {
            _ if is_fenced && began.elapsed() > LAST_ENTRIES => Err(Error::Unavailable(
                "it cannot apply the last entries".into(),
            )),
            _ if !duty.groups.iter().all(Group::is_in_touch) => {
                Err(Error::Unavailable("its link to the primary is down".into()))
            }
            Some(problem) => Err(Error::Unavailable(problem.message)),
            None => daemon.halt.check(),
        }
    };
    for backup in duty.backups() {
        let end = ends
            .get(backup.name())
            .ok_or_else(|| Failure::refused("its configuration has other groups"))?;
        backup
            .drain(*end, check)
            .map_err(|error| Failure::from(error).in_group(backup.name()))?;
    }
    // What the last entries call for needs a primary that still captures, so it is not left for the offer.
    if is_fenced && offer.is_none() {
        duty.backups()
            .try_for_each(|backup| backup.verify_untouched())?;
        if !until_verified(daemon, &duty, LAST_ENTRIES)? {
            return Err(unverified());
        }
    }
    let Some(offer) = offer else { return Ok(()) };
    let missing = shortfalls(&duty)?;
    if !missing.is_empty() {
        return Err(Failure::refused(format!(
            "it is not whole: {}",
            list(&missing)
        )));
    }
    let _turn = daemon.try_take_turn()?;
    daemon.record(daemon.role().accepting(offer))
}

pub(super) fn finish(daemon: &Daemon, report: Report) -> Result<(), Failure> {
    let mut turn = daemon.take_turn()?;
    if report.term.supersedes(&daemon.role().term) {
        daemon.hear(&mut turn, &[report])?;
    }
    daemon.conform(&mut turn)?;
    if daemon.role().phase == Phase::Primary(Some(Hold::Unconfirmed)) {
        daemon.hear(&mut turn, &super::poll(daemon))?;
        daemon.conform(&mut turn)?;
    }
    if !daemon.role().takes_writes() {
        return Err(Failure::failed("it is fenced; run `twinlog status` there"));
    }
    start_application(daemon, &mut turn)
}

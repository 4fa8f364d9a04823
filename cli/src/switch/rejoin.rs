//! Makes a node that has data of its own a backup, and keeps what only it had.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use twinlog_replicator::{Cause, Code, History, Phase, Severity};

use super::{Outcome, Request, Switch, ask};
use crate::daemon::Daemon;
use crate::duty::Ends;
use crate::failure::{Exit, Failure};
use crate::output::counted;

const POLL: Duration = Duration::from_millis(20);
/// How long a failure may last before the command gives up. The daemon goes on trying.
const PATIENCE: Duration = Duration::from_secs(10);

/// Where this node's history has parted from the primary's.
pub(crate) struct Fork {
    shared: Ends,
    pub(crate) own_entries: u64,
}

pub(super) fn histories(daemon: &Daemon) -> Result<BTreeMap<String, History>, Failure> {
    let duty = daemon.duty().filter(|duty| duty.is_primary());
    duty.ok_or_else(|| {
        Failure::refused("it is not the primary just now; run `twinlog status` there")
    })?
    .each_lineage(|_, lineage| lineage.history())
}

impl Fork {
    /// The caller has the turn.
    pub(crate) fn find(daemon: &Daemon) -> Result<Self, Failure> {
        let theirs: BTreeMap<String, History> =
            ask(daemon, &daemon.role().term.primary, Request::Histories)?;
        let duty = daemon.duty();
        let found = daemon.next_duty().each_lineage(|group, lineage| {
            let open = duty
                .iter()
                .flat_map(|duty| duty.backups())
                .find(|backup| backup.name() == group);
            let last = match open {
                Some(backup) => backup.received(),
                None if lineage.0.exists() => lineage.last_entry()?,
                None => Default::default(),
            };
            Ok((
                lineage.fork(last, &theirs.get(group).cloned().unwrap_or_default())?,
                last,
            ))
        })?;
        Ok(Self {
            own_entries: found.values().map(|(fork, last)| last.since(*fork)).sum(),
            shared: found
                .into_iter()
                .map(|(group, (fork, _))| (group, fork))
                .collect(),
        })
    }
}

/// Records that the first copy is in place, if it is. The caller has the turn.
pub(crate) fn conclude_rejoin(daemon: &Daemon) -> Result<(), Failure> {
    let role = daemon.role();
    let is_whole = || {
        daemon.duty().is_some_and(|duty| {
            duty.auditors
                .iter()
                .all(|auditor| auditor.lane().is_whole())
        })
    };
    if let Phase::Resyncing { folder } = &role.phase
        && is_whole()
    {
        let event = format!(
            "{} has rejoined, and its own changes are in {}",
            role.node,
            daemon.saved_folder(folder).display()
        );
        daemon.record(role.in_phase(Phase::Backup))?;
        daemon.note(event);
    }
    Ok(())
}

impl Switch<'_> {
    pub(super) fn rejoin(mut self) -> Result<Outcome, Failure> {
        let daemon = self.daemon;
        let mut turn = daemon.take_turn()?;
        self.refresh(&mut turn)?;
        let role = daemon.role();
        let name = &role.node;
        let primary = &role.term.primary;
        let folder = match &role.phase {
            _ if name == primary => {
                return Err(Failure::refused(format!(
                    "{name} is the primary, as far as any node that answers knows; run this on a \
                     node that is to be a backup"
                )));
            }
            Phase::Rejoining { folder, .. } => folder.clone(),
            // After another failover, it may have received entries that the new primary lacks.
            Phase::Resyncing { folder }
                if !Fork::find(daemon).is_ok_and(|fork| fork.own_entries > 0) =>
            {
                folder.clone()
            }
            phase => {
                let fork = Fork::find(daemon)?;
                if *phase == Phase::Demoting
                    || (*phase == Phase::Backup
                        && fork.own_entries == 0
                        && self.starts_as_backup(&mut turn)?)
                {
                    return Ok(self.outcome(
                        primary,
                        &role.term,
                        format!("{name} is a backup of {primary}"),
                    ));
                }
                let folder = Cause::rejoin_folder();
                let entries = counted(fork.own_entries, "entry", "entries");
                if self.step(format!(
                    "finding what {name} has changed by itself; it has {entries} past the fork"
                )) {
                    daemon.record(role.clone().in_phase(Phase::Rejoining {
                        folder: folder.clone(),
                        forks: fork.shared,
                    }))?;
                }
                folder
            }
        };
        let saved_in = daemon.saved_folder(&folder).display().to_string();
        let mut summary = format!(
            "the data on {name} is made to match {primary}'s, and what only {name} has is first \
             saved in {saved_in}"
        );
        if self.step(format!(
            "copying what differs from {primary}, and saving what that replaces"
        )) {
            daemon.conform(&mut turn)?;
            drop(turn);
            self.await_copy().map_err(|failure| {
                failure.because(
                    "the rejoin is not finished, and goes on for as long as the daemon runs",
                )
            })?;
            summary =
                format!("{name} is a backup of {primary}. What only it had is saved in {saved_in}");
        }
        Ok(Outcome {
            saved_in: Some(saved_in),
            ..self.outcome(primary, &role.term, summary)
        })
    }

    /// False if it is refused because of data of its own.
    fn starts_as_backup(&self, turn: &mut crate::daemon::Turn) -> Result<bool, Failure> {
        match self.daemon.conform(turn) {
            Err(failure) if failure.exit == Exit::Refused => Ok(false),
            conformed => conformed.map(|()| true),
        }
    }

    fn await_copy(&self) -> Result<(), Failure> {
        let daemon = self.daemon;
        let mut sound_at = Instant::now();
        loop {
            let turn = daemon.take_turn()?;
            conclude_rejoin(daemon)?;
            drop(turn);
            let duty = daemon.require_duty()?;
            if daemon.role().phase == Phase::Backup {
                return Ok(duty
                    .auditors
                    .iter()
                    .try_for_each(|auditor| auditor.lane().catch_up())?);
            }
            let mut problems = duty.backups().flat_map(|backup| backup.problems().list());
            match problems
                .find(|problem| problem.severity > Severity::Notice && !problem.is(Code::Syncing))
            {
                None => sound_at = Instant::now(),
                Some(problem) if sound_at.elapsed() > PATIENCE => {
                    return Err(Failure::new(
                        if problem.is(Code::PeerLost) {
                            Exit::Unreachable
                        } else {
                            Exit::Failed
                        },
                        problem.message,
                    ));
                }
                Some(_) => {}
            }
            std::thread::sleep(POLL);
        }
    }
}

//! Spills, activates and resyncs objects, on a backup.

use std::collections::{BTreeMap, BTreeSet};

use twinlog_auditor::Auditor;
use twinlog_problems::Failure;
use twinlog_replicator::{
    DeleteGuard, Error, Flag, FlagCause, ObjectState, Pattern, StoreApplier, Waived,
};

use super::Sink;
use crate::protocol::{ObjectCommand, ObjectOutcome};

pub(super) fn run(
    auditor: &Auditor,
    pattern: &Pattern,
    how: &ObjectCommand,
    dry_run: bool,
    sink: &mut Sink<'_>,
) -> Result<(), Error> {
    let applier = auditor.applier();
    let states = auditor.applier().states();
    let guard = DeleteGuard::unless(matches!(how, ObjectCommand::Resync { force: true }));
    let is_forced = guard == DeleteGuard::Off;
    let list = || applier.retrying(|| applier.objects(Some(pattern)));
    let diverts = !dry_run && !matches!(how, ObjectCommand::Activate { .. });
    let _announcement = diverts.then(|| states.announce_diversion());
    let mut overruling = None;
    let mut earlier = Vec::new();
    match (!dry_run).then(|| prepare(applier, how)) {
        Some(Err(Error::Guarded(reason))) if is_forced => {
            earlier = list()?;
            overruling = Some(auditor.overrule(Some(pattern), &reason)?);
            applier.catch_up()?;
        }
        prepared => prepared.unwrap_or(Ok(()))?,
    }
    let objects = list()?;
    let ids: BTreeSet<_> = objects.iter().map(|(id, _)| *id).collect();
    let ids: Vec<_> = ids.into_iter().collect();
    let mut failures = BTreeMap::new();
    match how {
        _ if dry_run || ids.is_empty() => {}
        ObjectCommand::Spill { discard } => {
            applier.retrying(|| applier.spill(pattern, *discard))?
        }
        ObjectCommand::Activate { from } => {
            let flag = Flag {
                reason: "`twinlog activate --from` was run".into(),
                cause: FlagCause::Precaution,
            };
            ids.iter()
                .filter(|&&id| from.is_some() && states.diverts(id))
                .for_each(|&id| states.flag(id, &flag));
            applier.retrying(|| applier.activate(&ids, from.as_ref()))?;
            if from.is_some() && applier.require_flowing().is_ok() {
                applier.catch_up()?;
            }
            failures = match applier.until_settled(&ids, sink.progress(applier)) {
                // It goes on when apply does.
                Err(Error::Cancelled) => BTreeMap::new(),
                settled => settled?,
            };
        }
        ObjectCommand::Resync { .. } => {
            // An object's copy may have to replace what is in its way, or its definition.
            let store = overruling.is_none().then_some(Waived::Store);
            let waived = ids.iter().copied().map(Waived::Object).chain(store);
            let _waiver = is_forced.then(|| states.waive_saving(waived));
            auditor.resync(&objects, guard)?;
            failures = applier.until_settled(&ids, sink.progress(applier))?;
        }
    }
    // The resync that was overruled may have deleted them all, and that is no error.
    for (id, name) in if objects.is_empty() { earlier } else { objects } {
        let (state, reason) = states.state(id).unzip();
        sink.item(&ObjectOutcome {
            object: name.to_string(),
            group: applier.group().to_owned(),
            state: state.unwrap_or(ObjectState::Active),
            failure: failures.remove(&id).map(Failure::from),
            reason,
        })?;
    }
    Ok(())
}

/// Answers with the objects that are not active.
pub(super) fn refresh(applier: &StoreApplier, sink: &mut Sink<'_>) -> Result<(), Error> {
    applier.catch_up()?;
    for (object, state, reason) in applier.states().inactive() {
        sink.item(&ObjectOutcome {
            object,
            group: applier.group().to_owned(),
            state,
            reason: Some(reason),
            failure: None,
        })?;
    }
    Ok(())
}

/// Applies what came before the command, so that an object which was just made is known.
fn prepare(applier: &StoreApplier, how: &ObjectCommand) -> Result<(), Error> {
    match how {
        ObjectCommand::Resync { .. } => {
            applier.retrying(|| applier.require_flowing())?;
            applier.catch_up_on_journal()
        }
        // A spill also works while apply is paused, or the primary is away.
        ObjectCommand::Spill { discard: false } if applier.require_flowing().is_ok() => {
            applier.catch_up_on_journal().or(Ok(()))
        }
        ObjectCommand::Spill { .. } | ObjectCommand::Activate { .. } => Ok(()),
    }
}

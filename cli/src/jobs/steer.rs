//! Spills, activates and resyncs objects, on a backup.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use twinlog_auditor::Auditor;
use twinlog_journal::ObjectId;
use twinlog_replicator::{
    Brake, Error, Flag, FlagCause, Lane, ObjectState, Pattern, Skip, WHOLE_STORE,
};

use super::Sink;
use crate::failure::Failure;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Steering {
    Spill { discard: bool },
    Activate { from: Option<Skip> },
    Resync { force: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Steered {
    pub(crate) object: String,
    pub(crate) group: String,
    pub(crate) state: ObjectState,
    pub(crate) reason: Option<String>,
    pub(crate) failure: Option<Failure>,
}

pub(super) fn run(
    auditor: &Auditor,
    pattern: &Pattern,
    how: &Steering,
    dry_run: bool,
    sink: &mut Sink<'_>,
) -> Result<(), Error> {
    let lane = auditor.lane();
    let roster = auditor.lane().roster();
    let brake = if matches!(how, Steering::Resync { force: true }) {
        Brake::Off
    } else {
        Brake::On
    };
    let is_forced = brake == Brake::Off && !dry_run;
    let _whole_waiver = is_forced.then(|| roster.waive_saving(&[WHOLE_STORE]));
    if !dry_run {
        prepare(lane, how, brake)?;
    }
    let objects = lane.persist(|| lane.objects(Some(pattern)))?;
    let ids: Vec<_> = BTreeSet::from_iter(objects.iter().map(|(id, _)| *id))
        .into_iter()
        .collect();
    let mut failures = BTreeMap::new();
    match how {
        _ if dry_run || ids.is_empty() => {}
        Steering::Spill { discard } => lane.persist(|| lane.spill(pattern, *discard))?,
        Steering::Activate { from } => {
            let flag = Flag {
                reason: "`twinlog activate --from` was run".into(),
                cause: FlagCause::Precaution,
            };
            ids.iter()
                .filter(|&&id| from.is_some() && roster.diverts(id))
                .for_each(|&id| roster.flag(id, &flag));
            lane.persist(|| lane.activate(&ids, from.as_ref()))?;
            if from.is_some() && lane.require_flowing().is_ok() {
                lane.catch_up()?;
            }
            failures = match until_active(lane, &ids, sink) {
                // It goes on when apply does.
                Err(Error::Halted) => BTreeMap::new(),
                settled => settled?,
            };
        }
        Steering::Resync { .. } => {
            let _waiver = is_forced.then(|| roster.waive_saving(&ids));
            auditor.resync(&objects, brake)?;
            failures = until_active(lane, &ids, sink)?;
        }
    }
    for (id, name) in objects {
        let (state, reason) = roster.state(id).unzip();
        sink.item(&Steered {
            object: name.to_string(),
            group: lane.group().to_owned(),
            state: state.unwrap_or(ObjectState::Active),
            failure: failures.remove(&id).map(Failure::from),
            reason,
        })?;
    }
    Ok(())
}

/// Answers with the objects that are not active.
pub(super) fn refresh(lane: &Lane, sink: &mut Sink<'_>) -> Result<(), Error> {
    lane.catch_up()?;
    for (object, state, reason) in lane.roster().inactive() {
        sink.item(&Steered {
            object,
            group: lane.group().to_owned(),
            state,
            reason: Some(reason),
            failure: None,
        })?;
    }
    Ok(())
}

/// Applies what came before the command, so that an object which was just made is known.
fn prepare(lane: &Lane, how: &Steering, brake: Brake) -> Result<(), Error> {
    let catch_up = || {
        if lane.takes_snapshots() {
            Ok(())
        } else {
            lane.catch_up()
        }
    };
    match how {
        Steering::Resync { .. } => match lane
            .persist(|| lane.require_flowing())
            .and_then(|()| catch_up())
        {
            Err(Error::Braked(_)) if brake == Brake::Off => {
                lane.resync_all(brake);
                lane.catch_up()
            }
            prepared => prepared,
        },
        // A spill also works while apply is paused, or the primary is away.
        Steering::Spill { discard: false } if lane.require_flowing().is_ok() => {
            catch_up().or(Ok(()))
        }
        Steering::Spill { .. } | Steering::Activate { .. } => Ok(()),
    }
}

fn until_active(
    lane: &Lane,
    ids: &[ObjectId],
    sink: &mut Sink<'_>,
) -> Result<BTreeMap<ObjectId, Error>, Error> {
    let mut progress = sink.progress(lane);
    Ok(lane
        .until_settled(ids, |done| progress(done as u64, ids.len() as u64))?
        .into_iter()
        .collect())
}

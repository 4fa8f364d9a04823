//! The objects and events that one node knows.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use twinlog_auditor::Auditor;
use twinlog_journal::{ObjectId, StoreKind, Timestamp};
use twinlog_replicator::{Chronicle, Error, Event, Listed, ObjectState, Pattern};

use super::{Sink, Task};
use crate::daemon::Daemon;
use crate::failure::Failure;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Known {
    pub(crate) store: StoreKind,
    pub(crate) id: ObjectId,
    /// Absent if a backup has only the object's id so far.
    pub(crate) name: Option<String>,
    pub(crate) group: Option<String>,
    pub(crate) state: ObjectState,
    pub(crate) reason: Option<String>,
    /// When, and whether it found a difference.
    pub(crate) last_audit: Option<(Timestamp, bool)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Happened {
    /// Absent for a change of role.
    pub(crate) group: Option<String>,
    pub(crate) event: Event,
}

impl Task<'_> {
    pub(super) fn list(
        &self,
        pattern: Option<&Pattern>,
        sink: &mut Sink<'_>,
    ) -> Result<(), Failure> {
        for store in self.captured(pattern) {
            let (first, source) = store.groups[0];
            for Listed { id, name, standing } in source
                .objects(pattern)
                .map_err(|error| Failure::from(error).in_group(first))?
            {
                if standing
                    .group
                    .as_deref()
                    .is_none_or(|group| self.wants(group))
                {
                    let group = standing.group;
                    let state = standing.state;
                    let reason = standing.reason;
                    sink.item(&Known {
                        store: store.kind,
                        id,
                        name: Some(name),
                        group,
                        state,
                        reason,
                        last_audit: None,
                    })?;
                }
            }
        }
        self.each_lane(pattern, |auditor| list_lane(auditor, pattern, sink))
    }
}

pub(super) fn history(
    daemon: &Daemon,
    wanted: Option<&str>,
    sink: &mut Sink<'_>,
) -> Result<(), Failure> {
    let mut send = |group: Option<&str>, events: Vec<Event>| {
        events.into_iter().try_for_each(|event| {
            sink.item(&Happened {
                group: group.map(String::from),
                event,
            })
        })
    };
    send(None, daemon.chronicle.events())?;
    for (group, _) in daemon
        .local
        .groups()
        .filter(|(group, _)| wanted.is_none_or(|wanted| wanted == *group))
    {
        send(
            Some(group),
            Chronicle::open(&daemon.local.group_directory(group)).events(),
        )?;
    }
    Ok(())
}

fn list_lane(
    auditor: &Auditor,
    pattern: Option<&Pattern>,
    sink: &mut Sink<'_>,
) -> Result<(), Error> {
    let lane = auditor.lane();
    let named = match lane.objects(pattern) {
        // All of them are being copied.
        Err(Error::Busy(_)) => Vec::new(),
        named => named?,
    };
    let mut nameless = BTreeSet::from_iter(lane.roster().diverted());
    named.iter().for_each(|(id, _)| _ = nameless.remove(id));
    let named = named
        .into_iter()
        .map(|(id, name)| (id, Some(name.to_string())));
    let copying = (!lane.is_whole()).then(|| {
        (
            ObjectState::Syncing,
            format!("all {} await a copy", lane.kind().objects()),
        )
    });
    let objects: Vec<_> = named
        .chain(nameless.into_iter().map(|id| (id, None)))
        .collect();
    let last_audits = auditor.last_audits(objects.iter().map(|(id, _)| *id))?;
    for ((id, name), last_audit) in objects.into_iter().zip(last_audits) {
        let (state, reason) = lane.roster().state(id).or(copying.clone()).unzip();
        sink.item(&Known {
            store: lane.kind(),
            group: Some(lane.group().to_owned()),
            state: state.unwrap_or(ObjectState::Active),
            last_audit,
            id,
            name,
            reason,
        })?;
    }
    Ok(())
}

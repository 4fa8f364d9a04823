//! The objects and events that one node knows.

use std::collections::BTreeSet;

use twinlog_auditor::Auditor;
use twinlog_problems::Failure;
use twinlog_replicator::{Error, Listed, ObjectState, Pattern};
use twinlog_state::{Event, EventLog};

use super::{Sink, Task};
use crate::Daemon;
use crate::protocol::{Happened, Known};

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
        self.each_store(pattern, |auditor| list_applier(auditor, pattern, sink))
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
    send(None, daemon.event_log.events())?;
    for (group, _) in daemon
        .local
        .groups()
        .filter(|(group, _)| wanted.is_none_or(|wanted| wanted == *group))
    {
        send(
            Some(group),
            EventLog::open(&daemon.local.group_directory(group)).events(),
        )?;
    }
    Ok(())
}

fn list_applier(
    auditor: &Auditor,
    pattern: Option<&Pattern>,
    sink: &mut Sink<'_>,
) -> Result<(), Error> {
    let applier = auditor.applier();
    let named = match applier.objects(pattern) {
        // All of them are being copied.
        Err(Error::Busy(_)) => Vec::new(),
        named => named?,
    };
    let mut nameless = BTreeSet::from_iter(applier.states().diverted());
    named.iter().for_each(|(id, _)| _ = nameless.remove(id));
    let named = named
        .into_iter()
        .map(|(id, name)| (id, Some(name.to_string())));
    let copying = (!applier.is_consistent()).then(|| {
        (
            ObjectState::Syncing,
            format!("all {} await a copy", applier.kind().objects()),
        )
    });
    let objects: Vec<_> = named
        .chain(nameless.into_iter().map(|id| (id, None)))
        .collect();
    let last_audits = auditor.last_audits(objects.iter().map(|(id, _)| *id))?;
    for ((id, name), last_audit) in objects.into_iter().zip(last_audits) {
        let (state, reason) = applier.states().state(id).or(copying.clone()).unzip();
        sink.item(&Known {
            store: applier.kind(),
            group: Some(applier.group().to_owned()),
            state: state.unwrap_or(ObjectState::Active),
            last_audit,
            id,
            name,
            reason,
        })?;
    }
    Ok(())
}

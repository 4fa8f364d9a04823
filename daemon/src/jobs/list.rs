//! The objects and events that one node knows.

use std::collections::BTreeSet;

use twinlog_auditor::Auditor;
use twinlog_problems::Failure;
use twinlog_replicator::{Error, Listed, ObjectState, Pattern};
use twinlog_state::EventLog;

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
            for Listed { id, name, standing } in store.objects(pattern)? {
                if standing.group.iter().all(|group| self.wants(group)) {
                    sink.item(&Known {
                        store: store.kind,
                        id,
                        name: Some(name),
                        group: standing.group,
                        state: standing.state,
                        reason: standing.reason,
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
    let mut send = |group: Option<&str>, log: &EventLog| {
        log.events().into_iter().try_for_each(|event| {
            let group = group.map(String::from);
            sink.item(&Happened { group, event })
        })
    };
    send(None, &daemon.event_log)?;
    let local = &daemon.local;
    for (group, _) in local.groups() {
        if wanted.is_none_or(|wanted| wanted == group) {
            send(Some(group), &EventLog::open(&local.group_directory(group)))?;
        }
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
    let mut nameless: BTreeSet<_> = applier.states().diverted().into_iter().collect();
    let mut objects = Vec::new();
    for (id, name) in named {
        nameless.remove(&id);
        objects.push((id, Some(name.to_string())));
    }
    objects.extend(nameless.into_iter().map(|id| (id, None)));
    let reason = format!("all {} await a copy", applier.kind().objects());
    let copying = (!applier.is_consistent()).then_some((ObjectState::Syncing, reason));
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

//! The tree's objects as commands see them, and the commands that start or end their journaling.

use std::collections::HashSet;
use std::io;

use twinlog_journal::ObjectId;
use twinlog_replicator::{GroupIndex, Journaling, JournalingCommand, Listed, ObjectName};

use super::regroup::OldCopy;
use super::tree::CapturedTree;

/// How many objects are looked at before the application's changes are let through.
const BATCH: usize = 1024;

impl CapturedTree {
    /// Each name for which `wanted` holds, with the object's journaling.
    pub(crate) fn listed(&self, wanted: impl Fn(&ObjectName, Journaling) -> bool) -> Vec<Listed> {
        let ids = self.state.lock().catalog.ids();
        let rules = &self.journals.rules;
        let mut listed = Vec::new();
        for batch in ids.chunks(BATCH) {
            let catalog = &self.state.lock().catalog;
            for &id in batch {
                let journaling = catalog.membership(id).journaling;
                let names: Vec<_> = catalog.names(id).collect();
                // One name that is admitted has a file carried under all of them.
                let is_admitted = |name: &&ObjectName| rules.carrier(journaling, name).is_some();
                let admitted = names.iter().find(is_admitted);
                for name in names.iter().filter(|name| wanted(name, journaling)) {
                    listed.push(Listed {
                        id,
                        name: name.to_string(),
                        standing: rules.standing(journaling, admitted.unwrap_or(name)),
                    });
                }
            }
        }
        // A directory comes before all that it holds.
        listed.sort_by_cached_key(|listed| (listed.name != "file:.", listed.name.clone()));
        listed
    }

    pub(crate) fn execute(
        &self,
        group: GroupIndex,
        order: &JournalingCommand,
    ) -> io::Result<Vec<Listed>> {
        let decide = |name: &ObjectName, now| {
            let decided = self.journals.rules.decide(order.action, group, name, now);
            decided.filter(|_| order.covers(name))
        };
        let chosen = self.listed(|name, now| decide(name, now).is_some());
        if order.dry_run {
            return Ok(chosen);
        }
        let mut done = HashSet::<ObjectId>::new();
        for &Listed { id, .. } in &chosen {
            if done.contains(&id) {
                continue;
            }
            let _names = self.names.write();
            let mut state = self.state.lock();
            if state.is_closed {
                return Err(io::Error::other("the daemon is stopping"));
            }
            let now = state.catalog.membership(id).journaling;
            let decided = |(index, name)| Some((index, decide(&name, now)?));
            let found = state.catalog.names(id).enumerate().find_map(decided);
            let (Some((index, journaling)), Some(object)) = (found, state.catalog.get_mut(id))
            else {
                continue;
            };
            if !self.journals.mode.journals_changes() {
                // The next rescan works out the rest.
                object.membership.journaling = journaling;
                object.membership.is_carried = false;
                continue;
            }
            let link = object.links.get(index).cloned();
            drop(state);
            let mut plan = self.plan(id, link.as_ref(), link.as_ref(), |name, now, _| {
                decide(name, now).unwrap_or(now)
            })?;
            done.extend(plan.ids());
            self.expel(&mut plan, OldCopy::Stays);
            self.or_gap(self.admit(plan))?;
        }
        Ok(chosen)
    }
}

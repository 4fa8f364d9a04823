//! Starts, ends and moves journaling, on the primary.

use std::collections::HashSet;

use twinlog_problems::Failure;
use twinlog_replicator::{Action, JournalingCommand, Listed, ObjectState, Pattern, Source};

use super::{Captured, Sink, Task};
use crate::active_role::in_group;
use crate::protocol::JournalingOutcome;

impl<'a> Task<'a> {
    pub(super) fn change_journaling(
        &self,
        command: &JournalingCommand,
        sink: &mut Sink<'_>,
    ) -> Result<(), Failure> {
        let Some(pattern) = &command.pattern else {
            return self.deploy(command, sink);
        };
        let store = self.store_with(pattern)?;
        let mut groups = store.groups.clone();
        groups.retain(|(name, _)| self.wants(name));
        let receiver = match groups[..] {
            _ if command.action == Action::End => None,
            [(only, _)] => Some(only),
            _ => return Err(ambiguous("could go to", groups.iter(), pattern)),
        };
        let mut changed = HashSet::new();
        for (group, source) in groups {
            let listed = source.execute(command).map_err(in_group(group))?;
            changed.extend(listed.into_iter().map(|listed| listed.id));
        }
        let after = store.objects(Some(pattern))?;
        let has_arrived = |Listed { standing, .. }: &Listed| {
            standing.is_journaled && standing.group.as_deref() == receiver
        };
        if let Some((receiver, Listed { name, standing, .. })) = receiver.zip(after.first())
            && changed.is_empty()
            && !after.iter().any(has_arrived)
        {
            return Err(Failure::usage(match (&standing.group, &standing.reason) {
                (Some(other), _) if standing.is_journaled && command.action == Action::Start => {
                    format!(
                        "{name} is journaled to group {other}; use `twinlog journal move` to give \
                         it to {receiver}"
                    )
                }
                (_, Some(reason)) if standing.state == ObjectState::Unprotected => {
                    format!("{name} cannot be journaled: {reason}")
                }
                _ => format!(
                    "{name} cannot be journaled to group {receiver}, since its `exclude` matches \
                     it; change that first"
                ),
            }));
        }
        for Listed { id, name, standing } in after {
            let changed = changed.contains(&id);
            let mut group = standing.group.filter(|_| standing.is_journaled);
            let mut reason = standing.reason;
            if command.dry_run && changed {
                group = receiver.map(String::from);
                reason = None;
            }
            sink.item(&JournalingOutcome {
                object: name,
                group,
                changed,
                reason,
            })?;
        }
        Ok(())
    }

    fn deploy(&self, command: &JournalingCommand, sink: &mut Sink<'_>) -> Result<(), Failure> {
        let groups = self.captured(None).into_iter().flat_map(|it| it.groups);
        for (group, source) in groups.filter(|(name, _)| self.wants(name)) {
            for listed in source.execute(command).map_err(in_group(group))? {
                sink.item(&JournalingOutcome {
                    object: listed.name,
                    group: Some(group.to_owned()),
                    changed: true,
                    reason: None,
                })?;
            }
        }
        Ok(())
    }

    /// The one store in which the pattern matches something.
    fn store_with(&self, pattern: &Pattern) -> Result<Captured<'a>, Failure> {
        let mut stores = Vec::new();
        for store in self.captured(Some(pattern)) {
            if !store.objects(Some(pattern))?.is_empty() {
                stores.push(store);
            }
        }
        if stores.len() > 1 {
            let groups = stores.iter().flat_map(|store| &store.groups);
            return Err(ambiguous("matches in", groups, pattern));
        }
        let none = format!("no object matches {pattern}; `twinlog objects` lists them");
        stores.pop().ok_or(Failure::usage(none))
    }
}

fn ambiguous<'a>(
    how: &str,
    groups: impl Iterator<Item = &'a (&'a str, &'a dyn Source)>,
    pattern: &Pattern,
) -> Failure {
    let names = groups.map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    Failure::usage(format!(
        "{pattern} {how} several groups; give --group with one of: {names}"
    ))
}

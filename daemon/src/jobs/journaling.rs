//! Starts, ends and moves journaling, on the primary.

use std::collections::HashSet;

use twinlog_problems::Failure;
use twinlog_replicator::{Action, JournalingCommand, Listed, Pattern, Source};

use super::{Captured, Sink, Task};
use crate::protocol::JournalingOutcome;

fn execute(
    (group, source): (&str, &dyn Source),
    command: &JournalingCommand,
) -> Result<Vec<Listed>, Failure> {
    source
        .execute(command)
        .map_err(|error| Failure::from(error).in_group(group))
}

impl Captured<'_> {
    fn objects(&self, pattern: &Pattern) -> Result<Vec<Listed>, Failure> {
        let (group, source) = self.groups[0];
        source
            .objects(Some(pattern))
            .map_err(|error| Failure::from(error).in_group(group))
    }
}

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
        let groups: Vec<_> = store
            .groups
            .iter()
            .filter(|(name, _)| self.wants(name))
            .copied()
            .collect();
        let receiver = match groups[..] {
            _ if command.action == Action::End => None,
            [(only, _)] => Some(only),
            _ => {
                return Err(ambiguous(
                    "could go to",
                    groups.iter().map(|(name, _)| *name),
                    pattern,
                ));
            }
        };
        let mut changed = HashSet::new();
        for &group in &groups {
            changed.extend(execute(group, command)?.into_iter().map(|listed| listed.id));
        }
        let after = store.objects(pattern)?;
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
                (_, Some(reason))
                    if standing.state == twinlog_replicator::ObjectState::Unprotected =>
                {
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
            let (group, reason) = if command.dry_run && changed {
                (receiver.map(String::from), None)
            } else {
                (
                    standing.group.filter(|_| standing.is_journaled),
                    standing.reason,
                )
            };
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
        for group in self
            .captured(None)
            .into_iter()
            .flat_map(|store| store.groups)
            .filter(|(name, _)| self.wants(name))
        {
            for listed in execute(group, command)? {
                sink.item(&JournalingOutcome {
                    object: listed.name,
                    group: Some(group.0.to_owned()),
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
            if !store.objects(pattern)?.is_empty() {
                stores.push(store);
            }
        }
        if stores.len() > 1 {
            let names = stores
                .iter()
                .flat_map(|store| &store.groups)
                .map(|(name, _)| *name);
            return Err(ambiguous("matches in", names, pattern));
        }
        stores.pop().ok_or_else(|| {
            Failure::usage(format!(
                "no object matches {pattern}; `twinlog objects` lists them"
            ))
        })
    }
}

fn ambiguous<'a>(how: &str, groups: impl Iterator<Item = &'a str>, pattern: &Pattern) -> Failure {
    Failure::usage(format!(
        "{pattern} {how} several groups; give --group with one of: {}",
        groups.collect::<Vec<_>>().join(", ")
    ))
}

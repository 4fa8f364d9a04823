//! The rules between groups. They may name the same directory or database, but none may overlap.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::path::{Component, Path};

use twinlog_replicator::{Delivery, GroupIndex, StoreKind};

use super::GroupReader;
use crate::GroupConfig;
use crate::document::{Fault, Value};

impl GroupReader<'_> {
    pub(super) fn check_directory(
        &self,
        value: &Value<'_>,
        path: &Path,
        node: &str,
    ) -> Result<(), Fault> {
        // What `..` leads to is known only on the node, which checks again when it starts.
        let holds = |outer: &Path, inner: &Path| {
            let rest = inner.strip_prefix(outer);
            rest.is_ok_and(|rest| rest.components().all(|part| part != Component::ParentDir))
        };
        let state_dir = &self.nodes[node].state_dir;
        if holds(path, state_dir) {
            return Err(value.fault(format!(
                "holds the state_dir of {node}, {}; move one of them",
                state_dir.display()
            )));
        }
        let mut others = self
            .groups
            .iter()
            .filter_map(|(name, nodes)| Some((name, nodes.get(node)?.path.as_deref()?)));
        match others.find(|(_, other)| holds(path, other) != holds(other, path)) {
            Some((other, _)) => Err(value.fault(format!(
                "overlaps the path of group {other} on {node}; give both the same path, and \
                 divide it with `start_journaling`, or give each its own"
            ))),
            None => Ok(()),
        }
    }

    /// A PostgreSQL server has one setting for synchronous standbys.
    pub(super) fn check_standby(
        &self,
        group: &Value<'_>,
        carried: &BTreeMap<String, GroupConfig>,
    ) -> Result<(), Fault> {
        let server = |config: &GroupConfig| match config.delivery {
            Delivery::Asynchronous => None,
            _ => Some(config.postgres.as_ref()?.server.clone()),
        };
        for (other, theirs) in &self.groups {
            let clashes = |(node, own): &(&String, &GroupConfig)| {
                server(own).is_some() && server(own) == theirs.get(*node).and_then(server)
            };
            if let Some((node, _)) = carried.iter().find(clashes) {
                return Err(group.key_fault(format!(
                    "groups {other} and {} have `delivery = \"sync\"` on the same PostgreSQL \
                     server on {node}, and only one can; make the other \"async\"",
                    group.key
                )));
            }
        }
        Ok(())
    }

    /// `carried` is a new group's settings on each of its nodes.
    pub(super) fn check_sharing(
        &mut self,
        group: &Value<'_>,
        carried: &BTreeMap<String, GroupConfig>,
    ) -> Result<(), Fault> {
        let name = group.key;
        let own_name = (self.syntax.own_name)(name);
        for (kind, key) in [(StoreKind::Files, "path"), (StoreKind::Tables, "postgres")] {
            let mut sharers = 1;
            for (other, theirs) in &self.groups {
                let (same, different): (Vec<_>, Vec<_>) = carried
                    .iter()
                    .filter_map(|(node, own)| Some((node, own, theirs.get(node)?)))
                    .partition(|(_, own, theirs)| own.shares(theirs, kind));
                let Some((shared_on, ..)) = same.first() else {
                    continue;
                };
                let refuse = |rest: String| {
                    Err(group.key_fault(format!(
                        "groups {other} and {name} have the same `{key}` on {shared_on}, {rest}"
                    )))
                };
                if let Some((node, ..)) = different.first() {
                    return refuse(format!(
                        "but not on {node}; make it the same on every node, or on none"
                    ));
                }
                let differ_in_capture = same.iter().any(|(_, own, theirs)| {
                    discriminant(&own.capture) != discriminant(&theirs.capture)
                });
                if kind == StoreKind::Files && differ_in_capture {
                    return refuse("but not the same `capture`; give both the same".into());
                }
                if kind == StoreKind::Tables && own_name == (self.syntax.own_name)(other) {
                    return refuse(format!("where both would be called {own_name}; rename one"));
                }
                sharers += 1;
                if sharers > GroupIndex::LIMIT {
                    return refuse(format!(
                        "and at most {} groups can share one; merge some",
                        GroupIndex::LIMIT
                    ));
                }
                self.agreed
                    .push(format!("{name}/shares {key} after {other}"));
            }
        }
        Ok(())
    }
}

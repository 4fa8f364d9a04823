//! A group's settings on each node, and the rules between groups.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use bytesize::{GIB, KIB, MIB};
use twinlog_postgres::{Procedures, Target};

use super::GroupConfig;
use super::document::{Fault, Table, Value};
use super::read::{Groups, Nodes, node_name};
use super::values::suggestion;

const MOST_WORKERS: usize = 256;
pub(super) const BATCH_SIZE: usize = 10_000;
const LARGEST_BATCH: usize = 1_000_000;

pub(super) struct GroupReader<'a> {
    pub(super) base: &'a Path,
    pub(super) nodes: &'a Nodes,
    pub(super) groups: Groups,
    /// What the digest covers. Defaults are left out, so that releases may differ in them.
    pub(super) agreed: Vec<String>,
}

/// A group's table, as one node sees it.
struct OnNode<'a, 'v> {
    table: &'a Table<'v>,
    nodes: &'a Nodes,
    node: &'a str,
    /// Each value that is given, in one spelling.
    given: Vec<String>,
}

impl<'v> OnNode<'_, 'v> {
    /// A value is for all nodes, or is a table with one for each node that is to have it.
    fn get(&self, key: &str) -> Result<Option<Value<'v>>, Fault> {
        let Some((value, Ok(per_node))) = self.table.get(key).map(|v| (v.clone(), v.table()))
        else {
            return Ok(self.table.get(key));
        };
        let each = per_node.values();
        if key == "procedures" && !each.iter().all(|each| self.nodes.contains_key(each.key)) {
            return Ok(Some(value));
        }
        for each in each {
            node_name(&each, each.key, self.nodes)?;
        }
        Ok(per_node.get(self.node))
    }

    /// A store that any node has, all of the group's nodes must have.
    fn store(&self, key: &str) -> Result<Option<Value<'v>>, Fault> {
        match (self.get(key)?, self.table.get(key)) {
            (None, Some(all)) => Err(all.fault(format!("lacks {0}; add: {0} = \"…\"", self.node))),
            (value, _) => Ok(value),
        }
    }

    fn number<T: ToString>(
        &mut self,
        key: &str,
        read: impl FnOnce(&Value<'v>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        let number = self.get(key)?.as_ref().map(read).transpose()?;
        self.given.extend(
            number
                .iter()
                .map(|number| format!("{key}={}", number.to_string())),
        );
        Ok(number)
    }

    fn only(&self, key: &str, supported: &'static str, other: &'static str) -> Result<(), Fault> {
        match self.get(key)? {
            Some(value) if value.keyword(&[supported, other])? == other => Err(value.fault(
                format!("cannot be {other:?} in this release; write {supported:?}"),
            )),
            _ => Ok(()),
        }
    }

    fn procedures(&mut self) -> Result<BTreeMap<String, Procedures>, Fault> {
        let mut all = BTreeMap::new();
        let Some(value) = self.get("procedures")? else {
            return Ok(all);
        };
        if self.table.get("postgres").is_none() {
            return Err(
                value.key_fault("`procedures` needs `postgres`; add that, or remove this".into())
            );
        }
        for table in value.table()?.values() {
            if !table.key.contains('.') {
                return Err(table.key_fault("write the table as \"SCHEMA.NAME\", in quotes".into()));
            }
            let mut procedures = Procedures::default();
            for function in table.table()?.values() {
                let slot = match function.key {
                    "insert" => &mut procedures.insert,
                    "update" => &mut procedures.update,
                    "delete" => &mut procedures.delete,
                    other => {
                        let advice = suggestion(other, ["insert", "update", "delete"]);
                        return Err(function
                            .key_fault(format!("unknown key `{}`; {advice}", function.title())));
                    }
                };
                let name = slot.insert(function.text()?.trim().to_owned());
                self.given
                    .push(format!("procedures.{}.{}={name}", table.key, function.key));
            }
            all.insert(table.key.to_owned(), procedures);
        }
        Ok(all)
    }
}

impl GroupReader<'_> {
    pub(super) fn read(&mut self, name: &str, table: &Table<'_>) -> Result<(), Fault> {
        if table.get("postgres").is_none() {
            table.require(
                "path",
                "path = \"/srv/shop/uploads\", or postgres = \"postgresql:///shop\"",
            )?;
        }
        let mut carried = BTreeMap::new();
        for node in self.carriers(table)? {
            let mut values = OnNode {
                table,
                nodes: self.nodes,
                node: &node,
                given: Vec::new(),
            };
            let settings = self.settings(&mut values)?;
            self.agreed.extend(
                values
                    .given
                    .iter()
                    .map(|given| format!("{name}/{node}/{given}")),
            );
            carried.insert(node, settings);
        }
        self.groups.insert(name.to_owned(), carried);
        Ok(())
    }

    fn carriers(&self, table: &Table<'_>) -> Result<Vec<String>, Fault> {
        let Some(value) = table.get("nodes") else {
            return Ok(self.nodes.keys().cloned().collect());
        };
        let items = value.list()?;
        if items.is_empty() {
            return Err(value.fault("is empty; list the nodes, or remove it to mean all"));
        }
        let name = |item: &Value<'_>| node_name(item, item.text()?, self.nodes);
        let mut names = items.iter().map(name).collect::<Result<Vec<_>, _>>()?;
        names.sort();
        names.dedup();
        Ok(names)
    }

    fn settings(&self, values: &mut OnNode<'_, '_>) -> Result<GroupConfig, Fault> {
        let (mut path, mut postgres) = (None, None);
        if let Some(value) = values.store("path")? {
            self.check_own_directory(&value, path.insert(value.path(self.base)?), values.node)?;
            values
                .given
                .push(format!("path={}", value.path(Path::new(""))?.display()));
        }
        if let Some(value) = values.store("postgres")? {
            let target = value
                .text()?
                .parse()
                .map_err(|reason| value.fault(reason))?;
            self.check_own_database(&value, postgres.insert(target), values.node)?;
            // Not its text, since each node's file may hold only that node's password.
            values.given.push("postgres".into());
        }
        values.only("delivery", "async", "sync")?;
        values.only("capture", "journal", "snapshot")?;
        let delayed = values.number("commit_mode", |v| v.keyword(&["immediate", "delayed"]))?
            == Some("delayed");
        let workers = values.number("workers", |value| match value.count(1..=MOST_WORKERS)? {
            2.. if delayed => {
                Err(value.fault("must be 1 when commit_mode is \"delayed\"; remove it"))
            }
            count => Ok(count),
        })?;
        let apply_every = values.number("apply_every", |v| {
            Ok(humantime::Duration::from(v.interval()?))
        })?;
        let copy_rate = values.number("copy_rate", |v| Ok(v.rate(KIB)?.unwrap_or(0)))?;
        Ok(GroupConfig {
            procedures: values.procedures()?,
            workers: workers.or(delayed.then_some(1)),
            batch_size: values
                .number("batch_size", |v| v.count(1..=LARGEST_BATCH))?
                .unwrap_or(BATCH_SIZE),
            apply_every: apply_every.map(Into::into),
            work_log_bytes: values
                .number("work_log_size", |v| v.size(MIB))?
                .unwrap_or(64 * MIB),
            journal_limit_bytes: values
                .number("journal_limit", |v| v.size(MIB))?
                .unwrap_or(10 * GIB),
            copy_bytes_per_second: copy_rate.filter(|&rate| rate > 0),
            path,
            postgres,
            delayed,
        })
    }

    /// The first earlier group whose settings on `node` clash.
    fn other_group(&self, node: &str, clashes: impl Fn(&GroupConfig) -> bool) -> Option<&String> {
        let mut others = self.groups.iter();
        others
            .find(|(_, nodes)| nodes.get(node).is_some_and(&clashes))
            .map(|(name, _)| name)
    }

    fn check_own_directory(&self, value: &Value<'_>, path: &Path, node: &str) -> Result<(), Fault> {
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
        let overlaps = |other: &Path| holds(path, other) || holds(other, path);
        match self.other_group(node, |other| other.path.as_deref().is_some_and(overlaps)) {
            Some(other) => Err(value.fault(format!(
                "overlaps the path of group {other} on {node}; give each group its own directory"
            ))),
            None => Ok(()),
        }
    }

    fn check_own_database(
        &self,
        value: &Value<'_>,
        target: &Target,
        node: &str,
    ) -> Result<(), Fault> {
        let is_same = |other: &Target| other.is_same_database(target);
        match self.other_group(node, |other| other.postgres.as_ref().is_some_and(is_same)) {
            Some(other) => Err(value.fault(format!(
                "is also the database of group {other} on {node}; give each group its own"
            ))),
            None => Ok(()),
        }
    }
}

//! A group's settings on each node.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use bytesize::{GIB, KIB, MIB};
use twinlog_replicator::{CaptureMode, Delivery};

use super::document::{Fault, Table, Value};
use super::read::{Groups, Nodes, node_name};
use super::values::suggestion;
use super::{DatabaseSyntax, GroupConfig, Procedures};

const MOST_WORKERS: usize = 256;
pub(super) const BATCH_SIZE: usize = 10_000;
const LARGEST_BATCH: usize = 1_000_000;
const REFRESH_EVERY: Duration = Duration::from_secs(60);
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
const AUDIT_EVERY: Duration = Duration::from_secs(3600);

pub(super) struct GroupReader<'a> {
    pub(super) base: &'a Path,
    pub(super) syntax: DatabaseSyntax,
    pub(super) nodes: &'a Nodes,
    pub(super) groups: Groups,
    /// What the digest covers. Defaults are left out, so that releases may differ in them.
    pub(super) agreed: Vec<String>,
}

/// A group's table, as one node sees it.
pub(super) struct OnNode<'a, 'v> {
    pub(super) table: &'a Table<'v>,
    nodes: &'a Nodes,
    node: &'a str,
    /// Each value that is given, in one spelling.
    pub(super) given: Vec<String>,
}

impl<'v> OnNode<'_, 'v> {
    /// A value is for all nodes, or is a table with one for each node that is to have it.
    pub(super) fn get(&self, key: &str) -> Result<Option<Value<'v>>, Fault> {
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

    pub(super) fn agreed<T: ToString>(
        &mut self,
        key: &str,
        read: impl FnOnce(&Value<'v>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        let value = self.get(key)?.as_ref().map(read).transpose()?;
        self.given.extend(
            value
                .iter()
                .map(|value| format!("{key}={}", value.to_string())),
        );
        Ok(value)
    }

    fn interval(&mut self, key: &str) -> Result<Option<Duration>, Fault> {
        let interval = self.agreed(key, |value| {
            Ok(humantime::Duration::from(value.interval()?))
        })?;
        Ok(interval.map(Into::into))
    }

    fn capture(&mut self) -> Result<CaptureMode, Fault> {
        let capture = self.agreed("capture", |value| value.keyword(&["journal", "snapshot"]))?;
        let every = self.interval("refresh_every")?.unwrap_or(REFRESH_EVERY);
        Ok(match capture {
            Some("snapshot") => CaptureMode::Snapshot { every },
            _ => CaptureMode::Journal,
        })
    }

    fn delivery(&mut self) -> Result<Delivery, Fault> {
        let is_synchronous =
            self.agreed("delivery", |value| value.keyword(&["async", "sync"]))? == Some("sync");
        let timeout = match self.get("sync_timeout")? {
            Some(value) if value.keyword(&["never"]).is_ok() => {
                self.agreed("sync_timeout", |_| Ok("never")).map(|_| None)?
            }
            _ => Some(self.interval("sync_timeout")?.unwrap_or(SYNC_TIMEOUT)),
        };
        match self.get("capture")? {
            _ if !is_synchronous => Ok(Delivery::Asynchronous),
            Some(value) if value.keyword(&["snapshot"]).is_ok() => Err(value.fault(
                "journals no change that `delivery = \"sync\"` could wait for; remove one of them",
            )),
            _ => Ok(Delivery::Synchronous { timeout }),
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
    pub(super) fn read(&mut self, group: &Value<'_>, table: &Table<'_>) -> Result<(), Fault> {
        let name = group.key;
        if table.get("postgres").is_none() {
            table.require(
                "path",
                "path = \"/srv/shop/uploads\", or postgres = \"postgresql:///shop\"",
            )?;
        }
        let mut carried = BTreeMap::new();
        let carriers = self.carriers(table)?;
        let has_backups = carriers.len() > 1;
        for node in carriers {
            let mut values = OnNode {
                table,
                nodes: self.nodes,
                node: &node,
                given: Vec::new(),
            };
            let settings = self.settings(name, has_backups, &mut values)?;
            self.agreed.extend(
                values
                    .given
                    .iter()
                    .map(|given| format!("{name}/{node}/{given}")),
            );
            carried.insert(node, settings);
        }
        self.check_sharing(group, &carried)?;
        self.check_standby(group, &carried)?;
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

    fn settings(
        &self,
        name: &str,
        has_backups: bool,
        values: &mut OnNode<'_, '_>,
    ) -> Result<GroupConfig, Fault> {
        let mut path = None;
        let mut postgres = None;
        if let Some(value) = values.store("path")? {
            self.check_directory(&value, path.insert(value.path(self.base)?), values.node)?;
            values
                .given
                .push(format!("path={}", value.path(Path::new(""))?.display()));
        }
        if let Some(value) = values.store("postgres")? {
            let database = (self.syntax.read)(value.text()?);
            postgres = Some(database.map_err(|reason| value.fault(reason))?);
            // Not its text, since each node's file may hold only that node's password.
            values.given.push("postgres".into());
        }

        let delayed = values.agreed("commit_mode", |v| v.keyword(&["immediate", "delayed"]))?
            == Some("delayed");
        let workers = values.agreed("workers", |value| match value.count(1..=MOST_WORKERS)? {
            2.. if delayed => {
                Err(value.fault("must be 1 when commit_mode is \"delayed\"; remove it"))
            }
            count => Ok(count),
        })?;
        let copy_rate = values.agreed("copy_rate", |v| Ok(v.rate(KIB)?.unwrap_or(0)))?;
        Ok(GroupConfig {
            procedures: values.procedures()?,
            delivery: values.delivery()?,
            workers: workers.or(delayed.then_some(1)),
            batch_size: values
                .agreed("batch_size", |v| v.count(1..=LARGEST_BATCH))?
                .unwrap_or(BATCH_SIZE),
            apply_every: values.interval("apply_every")?,
            selection: values.selection(name, has_backups)?,
            capture: values.capture()?,
            saved_limit_bytes: values
                .agreed("saved_limit", |v| v.size(64 * KIB))?
                .unwrap_or(10 * GIB),
            spill_limit_bytes: values
                .agreed("spill_limit", |v| v.size(64 * KIB))?
                .unwrap_or(10 * GIB),
            spill_segment_bytes: values
                .agreed("spill_segment_size", |v| v.size(KIB))?
                .unwrap_or(64 * MIB),
            audit_every: values.interval("audit_every")?.unwrap_or(AUDIT_EVERY),
            auto_repair: values.agreed("auto_repair", Value::truth)?.unwrap_or(true),
            work_log_bytes: values
                .agreed("work_log_size", |v| v.size(MIB))?
                .unwrap_or(64 * MIB),
            journal_limit_bytes: values
                .agreed("journal_limit", |v| v.size(MIB))?
                .unwrap_or(10 * GIB),
            copy_bytes_per_second: copy_rate.filter(|&rate| rate > 0),
            path,
            postgres,
            delayed,
        })
    }
}

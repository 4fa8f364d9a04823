//! A group's settings on each node.

mod selection;
mod sharing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;
use twinlog_replicator::HistorySettings;

use bytesize::{GIB, KIB, MIB};
use twinlog_replicator::{CaptureMode, Delivery};

use crate::document::{Fault, Key, Value};
use crate::section::section;
use crate::values::{Nodes, suggestion};
use crate::{DatabaseSyntax, GroupConfig, Procedures};

const MOST_WORKERS: usize = 256;
pub(super) const BATCH_SIZE: usize = 10_000;
const LARGEST_BATCH: usize = 1_000_000;
const REFRESH_EVERY: Duration = Duration::from_secs(60);
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
const AUDIT_EVERY: Duration = Duration::from_secs(3600);

section! {
    GroupKeys, "under [groups.NAME]":
    path, postgres, nodes, journal_limit, copy_rate, workers, work_log_size, commit_mode,
    batch_size, apply_every, procedures, delivery, sync_timeout, capture, refresh_every, select,
    entries, types, start_journaling, exclude, saved_limit, spill_limit, spill_segment_size,
    audit_every, auto_repair,
    restore_window, restore_limit
}

pub(super) type Groups = BTreeMap<String, BTreeMap<String, GroupConfig>>;

pub(super) struct GroupReader<'a> {
    pub(super) base: &'a Path,
    pub(super) syntax: DatabaseSyntax,
    pub(super) nodes: &'a Nodes,
    pub(super) groups: Groups,
    /// What the digest covers. Defaults are left out, so that releases may differ in them.
    pub(super) agreed: Vec<String>,
}

/// A group's table, as one node sees it.
struct OnNode<'a, 'v> {
    keys: &'a GroupKeys<'v>,
    nodes: &'a Nodes,
    node: &'a str,
    /// For the digest: each value that the file gives, in a normal spelling.
    given: Vec<String>,
}

impl<'v> OnNode<'_, 'v> {
    /// A value is for all nodes, or is a table with one for each node that is to have it.
    fn get(&self, key: &Key<'v>) -> Result<Option<Value<'v>>, Fault> {
        let Some(Ok(per_node)) = key.value.as_ref().map(Value::table) else {
            return Ok(key.value.clone());
        };
        let all = per_node.values();
        // `procedures` is itself a table. It is by node only if all its keys name nodes.
        let is_node = |each: &Value<'_>| self.nodes.contains_key(each.key);
        if key.name == self.keys.procedures.name && !all.iter().all(is_node) {
            return Ok(key.value.clone());
        }
        for each in all {
            each.node_name(each.key, self.nodes)?;
        }
        Ok(per_node.get(self.node))
    }

    /// A store that any node has, all of the group's nodes must have.
    fn store(&self, key: &Key<'v>) -> Result<Option<Value<'v>>, Fault> {
        match (self.get(key)?, &key.value) {
            (None, Some(all)) => Err(all.fault(format!("lacks {0}; add: {0} = \"…\"", self.node))),
            (value, _) => Ok(value),
        }
    }

    /// Reads a value that the nodes must agree on, and adds it to the digest.
    fn agreed<T: ToString>(
        &mut self,
        key: &Key<'v>,
        read: impl FnOnce(&Value<'v>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        let value = self.get(key)?.as_ref().map(read).transpose()?;
        if let Some(value) = &value {
            let given = format!("{}={}", key.name, value.to_string());
            self.given.push(given);
        }
        Ok(value)
    }

    fn interval(&mut self, key: &Key<'v>) -> Result<Option<Duration>, Fault> {
        let read = |value: &Value<'_>| value.interval().map(humantime::Duration::from);
        Ok(self.agreed(key, read)?.map(Into::into))
    }

    fn keyword(
        &mut self,
        key: &Key<'v>,
        choices: &[&'static str],
    ) -> Result<Option<&'static str>, Fault> {
        self.agreed(key, |value| value.keyword(choices))
    }

    fn size(&mut self, key: &Key<'v>, least_bytes: u64, default_bytes: u64) -> Result<u64, Fault> {
        let bytes = self.agreed(key, |value| value.size(least_bytes))?;
        Ok(bytes.unwrap_or(default_bytes))
    }

    fn capture(&mut self) -> Result<CaptureMode, Fault> {
        let capture = self.keyword(&self.keys.capture, &["journal", "snapshot"])?;
        let every = self
            .interval(&self.keys.refresh_every)?
            .unwrap_or(REFRESH_EVERY);
        Ok(match capture {
            Some("snapshot") => CaptureMode::Snapshot { every },
            _ => CaptureMode::Journal,
        })
    }

    fn delivery(&mut self) -> Result<Delivery, Fault> {
        let keys = self.keys;
        let is_synchronous = self.keyword(&keys.delivery, &["async", "sync"])? == Some("sync");
        let timeout = match self.get(&keys.sync_timeout)? {
            Some(value) if value.keyword(&["never"]).is_ok() => {
                self.keyword(&keys.sync_timeout, &["never"])?;
                None
            }
            _ => Some(self.interval(&keys.sync_timeout)?.unwrap_or(SYNC_TIMEOUT)),
        };
        match self.get(&keys.capture)? {
            _ if !is_synchronous => Ok(Delivery::Asynchronous),
            Some(value) if value.keyword(&["snapshot"]).is_ok() => Err(value.fault(
                "journals no change that `delivery = \"sync\"` could wait for; remove one of them",
            )),
            _ => Ok(Delivery::Synchronous { timeout }),
        }
    }

    fn history(&mut self) -> Result<Option<HistorySettings>, Fault> {
        let keys = self.keys;
        let limit_bytes = self.agreed(&keys.restore_limit, |value| value.size(MIB))?;
        let Some(value) = self.get(&keys.restore_window)? else {
            return Ok(None);
        };
        if value.keyword(&["off"]).is_ok() {
            return Ok(None);
        }
        if self
            .get(&keys.capture)?
            .is_some_and(|it| it.keyword(&["snapshot"]).is_ok())
        {
            return Err(value.fault("needs a journal of changes, which `capture = \"snapshot\"` does not keep; remove one of them"));
        }
        let window = self.interval(&keys.restore_window)?;
        Ok(window.map(|window| HistorySettings {
            window,
            limit_bytes,
        }))
    }

    fn procedures(&mut self) -> Result<BTreeMap<String, Procedures>, Fault> {
        let mut all = BTreeMap::new();
        let Some(value) = self.get(&self.keys.procedures)? else {
            return Ok(all);
        };
        if self.keys.postgres.value.is_none() {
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
                        let message = format!("unknown key `{}`; {advice}", function.title);
                        return Err(function.key_fault(message));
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
    pub(super) fn read(&mut self, group: &Value<'_>, keys: &GroupKeys<'_>) -> Result<(), Fault> {
        let name = group.key;
        if keys.postgres.value.is_none() {
            let example = "path = \"/srv/shop/uploads\", or postgres = \"postgresql:///shop\"";
            keys.path.require(example)?;
        }
        let mut carried = BTreeMap::new();
        let carriers = self.carriers(&keys.nodes)?;
        let has_backups = carriers.len() > 1;
        for node in carriers {
            let mut values = OnNode {
                keys,
                nodes: self.nodes,
                node: &node,
                given: Vec::new(),
            };
            let settings = self.settings(name, has_backups, &mut values)?;
            for given in values.given {
                self.agreed.push(format!("{name}/{node}/{given}"));
            }
            carried.insert(node, settings);
        }
        self.check_sharing(group, &carried)?;
        self.check_standby(group, &carried)?;
        self.groups.insert(name.to_owned(), carried);
        Ok(())
    }

    fn carriers(&self, key: &Key<'_>) -> Result<BTreeSet<String>, Fault> {
        let Some(value) = &key.value else {
            return Ok(self.nodes.keys().cloned().collect());
        };
        let items = value.list()?;
        if items.is_empty() {
            return Err(value.fault("is empty; list the nodes, or remove it to mean all"));
        }
        let name = |item: &Value<'_>| item.node_name(item.text()?, self.nodes);
        items.iter().map(name).collect()
    }

    fn settings(
        &self,
        name: &str,
        has_backups: bool,
        values: &mut OnNode<'_, '_>,
    ) -> Result<GroupConfig, Fault> {
        let keys = values.keys;
        let mut path = None;
        let mut postgres = None;
        if let Some(value) = values.store(&keys.path)? {
            self.check_directory(&value, path.insert(value.path(self.base)?), values.node)?;
            let as_written = value.path(Path::new(""))?;
            values.given.push(format!("path={}", as_written.display()));
        }
        if let Some(value) = values.store(&keys.postgres)? {
            let database = (self.syntax.read)(value.text()?);
            postgres = Some(database.map_err(|reason| value.fault(reason))?);
            // Not its text, since each node's file may hold only that node's password.
            values.given.push("postgres".into());
        }

        let delayed =
            values.keyword(&keys.commit_mode, &["immediate", "delayed"])? == Some("delayed");
        let workers = values.agreed(&keys.workers, |value| {
            match value.count(1..=MOST_WORKERS)? {
                2.. if delayed => {
                    Err(value.fault("must be 1 when commit_mode is \"delayed\"; remove it"))
                }
                count => Ok(count),
            }
        })?;
        let copy_rate = values.agreed(&keys.copy_rate, |value| value.rate(KIB))?;
        Ok(GroupConfig {
            procedures: values.procedures()?,
            delivery: values.delivery()?,
            history: values.history()?,
            workers: workers.or(delayed.then_some(1)),
            batch_size: values
                .agreed(&keys.batch_size, |v| v.count(1..=LARGEST_BATCH))?
                .unwrap_or(BATCH_SIZE),
            apply_every: values.interval(&keys.apply_every)?,
            selection: values.selection(name, has_backups)?,
            capture: values.capture()?,
            saved_limit_bytes: values.size(&keys.saved_limit, 64 * KIB, 10 * GIB)?,
            spill_limit_bytes: values.size(&keys.spill_limit, 64 * KIB, 10 * GIB)?,
            spill_segment_bytes: values.size(&keys.spill_segment_size, KIB, 64 * MIB)?,
            audit_every: values.interval(&keys.audit_every)?.unwrap_or(AUDIT_EVERY),
            auto_repair: values
                .agreed(&keys.auto_repair, Value::truth)?
                .unwrap_or(true),
            work_log_bytes: values.size(&keys.work_log_size, MIB, 64 * MIB)?,
            journal_limit_bytes: values.size(&keys.journal_limit, MIB, 10 * GIB)?,
            copy_bytes_per_second: copy_rate.filter(|&rate| rate > 0),
            path,
            postgres,
            delayed,
        })
    }
}

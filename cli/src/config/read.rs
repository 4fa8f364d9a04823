//! Which keys the file has, and the rules between them.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use bytesize::{GIB, KIB, MIB};

use super::document::{Fault, Table, Value};
use super::values::{check_name, suggestion};
use super::{Config, GroupConfig, NodeConfig, default_key_file};

const DEFAULT_STATE_DIR: &str = "/var/lib/twinlog";
const MOST_WORKERS: usize = 256;

struct Section {
    place: &'static str,
    keys: &'static [&'static str],
    /// Keys of features that this release lacks. Ignoring one would promise what is not done.
    unsupported: &'static [&'static str],
}

const TOP: Section = Section {
    place: "at the top of the file, before any [table]",
    keys: &["first_primary", "key_file", "nodes", "groups"],
    unsupported: &["alerts", "hooks"],
};
const NODE: Section = Section {
    place: "under [nodes.NAME]",
    keys: &["address", "state_dir"],
    unsupported: &["follows", "http"],
};
const GROUP: Section = Section {
    place: "under [groups.NAME]",
    keys: &[
        "path",
        "nodes",
        "journal_limit",
        "copy_rate",
        "workers",
        "work_log_size",
        "commit_mode",
        "delivery",
        "capture",
    ],
    unsupported: &[
        "apply_every",
        "audit_every",
        "auto_repair",
        "batch_size",
        "entries",
        "exclude",
        "postgres",
        "procedures",
        "refresh_every",
        "select",
        "spill_limit",
        "spill_segment_size",
        "start_journaling",
        "sync_timeout",
        "types",
    ],
};

impl Section {
    fn check(&self, table: &Table<'_>) -> Result<(), Fault> {
        let is_stray = |value: &Value<'_>| !self.keys.contains(&value.key);
        let Some(stray) = table.values().into_iter().find(is_stray) else {
            return Ok(());
        };
        let (key, title) = (stray.key, stray.title());
        let sections = [TOP, NODE, GROUP];
        let home = sections.iter().find(|other| other.keys.contains(&key));
        Err(stray.key_fault(match home {
            _ if self.unsupported.contains(&key) => {
                format!("`{title}` is not supported by this release; remove it")
            }
            Some(home) => format!("`{key}` does not belong here; put it {}", home.place),
            None => {
                let advice = suggestion(key, self.keys.iter().copied());
                format!("unknown key `{title}`; {advice}")
            }
        }))
    }
}

type Nodes = BTreeMap<String, NodeConfig>;
type Groups = BTreeMap<String, BTreeMap<String, GroupConfig>>;

pub(super) fn config(file: &Path, top: &Table<'_>) -> Result<Config, Fault> {
    TOP.check(top)?;
    let base = file.parent().unwrap_or(file);
    let nodes = read_nodes(top, base)?;
    let mut reader = GroupReader {
        base,
        nodes: &nodes,
        groups: Groups::new(),
        agreed: Vec::new(),
    };
    for group in named_tables(top, "groups", "[groups.shop]")? {
        reader.read(&group)?;
    }
    let first_primary = top.require("first_primary", "first_primary = \"alpha\"")?;
    let first_primary = node_name(&first_primary, first_primary.text()?, &nodes)?;
    let key_file = top.get("key_file").map(|value| value.path(base));
    reader.agreed.sort();
    Ok(Config {
        file: file.to_owned(),
        key_file: key_file.transpose()?.unwrap_or(default_key_file(file)),
        digest: blake3::hash(reader.agreed.join("\0").as_bytes()).into(),
        groups: reader.groups,
        first_primary,
        nodes,
    })
}

fn named_tables<'a>(top: &Table<'a>, key: &str, example: &str) -> Result<Vec<Value<'a>>, Fault> {
    let parent = top.require(key, example)?;
    let values = parent.table()?.values();
    if values.is_empty() {
        return Err(parent.fault(format!("is empty; add a table such as {example}")));
    }
    for value in &values {
        check_name(value.key).map_err(|reason| value.key_fault(reason))?;
    }
    Ok(values)
}

fn node_name(value: &Value<'_>, name: &str, nodes: &Nodes) -> Result<String, Fault> {
    if nodes.contains_key(name) {
        return Ok(name.to_owned());
    }
    let advice = suggestion(name, nodes.keys().map(String::as_str));
    Err(value.fault(format!("names {name:?}, which is not a node; {advice}")))
}

fn read_nodes(top: &Table<'_>, base: &Path) -> Result<Nodes, Fault> {
    let mut nodes = Nodes::new();
    for node in named_tables(top, "nodes", "[nodes.alpha]")? {
        let table = node.table()?;
        NODE.check(&table)?;
        let value = table.require("address", "address = \"192.0.2.1:7450\"")?;
        let address = value.address()?;
        if let Some((other, _)) = nodes.iter().find(|(_, other)| other.address == address) {
            return Err(value.fault(format!("is also that of {other}; give each node its own")));
        }
        let state_dir = table.get("state_dir").map(|value| value.path(base));
        let state_dir = state_dir.transpose()?.unwrap_or(DEFAULT_STATE_DIR.into());
        nodes.insert(node.key.to_owned(), NodeConfig { address, state_dir });
    }
    Ok(nodes)
}

struct GroupReader<'a> {
    base: &'a Path,
    nodes: &'a Nodes,
    groups: Groups,
    /// What the digest covers. Defaults are left out, so that releases may differ in them.
    agreed: Vec<String>,
}

impl GroupReader<'_> {
    fn read(&mut self, group: &Value<'_>) -> Result<(), Fault> {
        let table = group.table()?;
        GROUP.check(&table)?;
        let mut carried = BTreeMap::new();
        for node in self.carriers(&table)? {
            let settings = self.settings(&table, group.key, &node)?;
            carried.insert(node, settings);
        }
        self.groups.insert(group.key.to_owned(), carried);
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

    /// A value is for all nodes, or is a table with one for each node that is to have it.
    fn on_node<'v>(&self, value: Value<'v>, node: &str) -> Result<Option<Value<'v>>, Fault> {
        let Ok(per_node) = value.table() else {
            return Ok(Some(value));
        };
        for each in per_node.values() {
            node_name(&each, each.key, self.nodes)?;
        }
        Ok(per_node.get(node))
    }

    fn settings(
        &mut self,
        table: &Table<'_>,
        group: &str,
        node: &str,
    ) -> Result<GroupConfig, Fault> {
        let get = |key| table.get(key).map_or(Ok(None), |v| self.on_node(v, node));
        let all_paths = table.require("path", "path = \"/srv/shop/uploads\"")?;
        let lacking = || all_paths.fault(format!("lacks {node}; add: {node} = \"/srv/…\""));
        let path_value = get("path")?.ok_or_else(lacking)?;
        let path = path_value.path(self.base)?;
        self.check_apart(&path_value, &path, node)?;

        for (key, supported, other) in [
            ("delivery", "async", "sync"),
            ("capture", "journal", "snapshot"),
        ] {
            if let Some(value) = get(key)?
                && value.keyword(&[supported, other])? == other
            {
                let advice = format!("in this release; write {supported:?}");
                return Err(value.fault(format!("cannot be {other:?} {advice}")));
            }
        }
        let mode = get("commit_mode")?.map(|value| value.keyword(&["immediate", "delayed"]));
        let delayed = mode.transpose()? == Some("delayed");
        let workers = match get("workers")? {
            Some(value) => match value.count(1..=MOST_WORKERS)? {
                2.. if delayed => {
                    return Err(value.fault("must be 1 when commit_mode is \"delayed\"; remove it"));
                }
                count => Some(count),
            },
            None => delayed.then_some(1),
        };
        let size = |key| get(key)?.map(|value| value.size(MIB)).transpose();
        let (work_log, journal_limit) = (size("work_log_size")?, size("journal_limit")?);
        let rate = get("copy_rate")?.map(|value| value.rate(KIB));
        let rate = rate.transpose()?.flatten();

        let numbers = [
            ("workers", workers.map(|count| count as u64)),
            ("delayed", delayed.then_some(1)),
            ("work_log_size", work_log),
            ("journal_limit", journal_limit),
            ("copy_rate", rate),
        ];
        let given = numbers.map(|(key, number)| number.map(|number| format!("{key}={number}")));
        let written = path_value.path(Path::new(""))?;
        let settings = given.into_iter().flatten();
        let settings = settings.chain([format!("path={}", written.display())]);
        self.agreed
            .extend(settings.map(|setting| format!("{group}/{node}/{setting}")));
        Ok(GroupConfig {
            path,
            workers,
            work_log_bytes: work_log.unwrap_or(64 * MIB),
            journal_limit_bytes: journal_limit.unwrap_or(10 * GIB),
            copy_bytes_per_second: rate,
        })
    }

    /// A replicated directory shares nothing with the node's state, or with another group.
    fn check_apart(&self, value: &Value<'_>, path: &Path, node: &str) -> Result<(), Fault> {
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
        let overlaps = |other: &GroupConfig| holds(path, &other.path) || holds(&other.path, path);
        let mut others = self.groups.iter();
        match others.find(|(_, nodes)| nodes.get(node).is_some_and(overlaps)) {
            Some((other, _)) => Err(value.fault(format!(
                "overlaps the path of group {other} on {node}; give each group its own directory"
            ))),
            None => Ok(()),
        }
    }
}

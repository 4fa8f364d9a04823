//! Which keys the file has, and its top level and nodes.

use std::collections::BTreeMap;
use std::path::Path;

use super::document::{Fault, Table, Value};
use super::group::GroupReader;
use super::values::{check_name, suggestion};
use super::{
    AlertConfig, Config, DatabaseSyntax, GroupConfig, Hooks, NodeConfig, default_key_file,
};

const DEFAULT_STATE_DIR: &str = "/var/lib/twinlog";

struct Section {
    place: &'static str,
    keys: &'static [&'static str],
}

const TOP: Section = Section {
    place: "at the top of the file, before any [table]",
    keys: &[
        "first_primary",
        "key_file",
        "nodes",
        "groups",
        "hooks",
        "alerts",
    ],
};
const NODE: Section = Section {
    place: "under [nodes.NAME]",
    keys: &["address", "state_dir", "follows", "http"],
};
const GROUP: Section = Section {
    place: "under [groups.NAME]",
    keys: &[
        "path",
        "postgres",
        "nodes",
        "journal_limit",
        "copy_rate",
        "workers",
        "work_log_size",
        "commit_mode",
        "batch_size",
        "apply_every",
        "procedures",
        "delivery",
        "sync_timeout",
        "capture",
        "refresh_every",
        "select",
        "entries",
        "types",
        "start_journaling",
        "exclude",
        "saved_limit",
        "spill_limit",
        "spill_segment_size",
        "audit_every",
        "auto_repair",
    ],
};

const HOOKS: Section = Section {
    place: "under [hooks]",
    keys: &["stop", "start", "fence", "timeout"],
};

const ALERTS: Section = Section {
    place: "under [alerts]",
    keys: &["command", "timeout", "lag", "journald", "email"],
};
const EMAIL: Section = Section {
    place: "under [alerts.email]",
    keys: &[
        "to",
        "from",
        "events",
        "smtp",
        "starttls",
        "ca_file",
        "user",
        "password_file",
    ],
};

impl Section {
    /// The checked table under `key`, if there is one.
    fn find<'a>(&self, parent: Option<&Table<'a>>, key: &str) -> Result<Option<Table<'a>>, Fault> {
        let Some(value) = parent.and_then(|parent| parent.get(key)) else {
            return Ok(None);
        };
        let table = value.table()?;
        self.check(&table).map(|()| Some(table))
    }

    fn check(&self, table: &Table<'_>) -> Result<(), Fault> {
        let is_stray = |value: &Value<'_>| !self.keys.contains(&value.key);
        let Some(stray) = table.values().into_iter().find(is_stray) else {
            return Ok(());
        };
        let key = stray.key;
        let title = stray.title();
        let sections = [TOP, NODE, GROUP, HOOKS, ALERTS, EMAIL];
        let home = sections.iter().find(|other| other.keys.contains(&key));
        Err(stray.key_fault(match home {
            Some(home) => format!("`{key}` does not belong here; put it {}", home.place),
            None => {
                let advice = suggestion(key, self.keys.iter().copied());
                format!("unknown key `{title}`; {advice}")
            }
        }))
    }
}

pub(super) type Nodes = BTreeMap<String, NodeConfig>;
pub(super) type Groups = BTreeMap<String, BTreeMap<String, GroupConfig>>;

pub(super) fn config(
    file: &Path,
    top: &Table<'_>,
    syntax: DatabaseSyntax,
) -> Result<Config, Fault> {
    TOP.check(top)?;
    let base = file.parent().unwrap_or(file);
    let nodes = read_nodes(top, base)?;
    let mut reader = GroupReader {
        base,
        syntax,
        nodes: &nodes,
        groups: Groups::new(),
        agreed: Vec::new(),
    };
    let groups = named_tables(top, "groups", "[groups.shop]")?;
    for group in &groups {
        let table = group.table()?;
        GROUP.check(&table)?;
        reader.read(group, &table)?;
    }
    let first_primary = top.require("first_primary", "first_primary = \"alpha\"")?;
    let first_primary = node_name(&first_primary, first_primary.text()?, &nodes)?;
    let key_file = top.get("key_file").map(|value| value.path(base));
    let follows = nodes
        .iter()
        .filter_map(|(name, node)| Some(format!("{name}/follows={}", node.follows.as_ref()?)));
    reader.agreed.extend(follows);
    reader.agreed.sort();
    let hooks = HOOKS.find(Some(top), "hooks")?;
    let alerts = ALERTS.find(Some(top), "alerts")?;
    let email = EMAIL.find(alerts.as_ref(), "email")?;
    Ok(Config {
        file: file.to_owned(),
        key_file: key_file.transpose()?.unwrap_or(default_key_file(file)),
        digest: blake3::hash(reader.agreed.join("\0").as_bytes()).into(),
        hooks: Hooks::read(hooks.as_ref(), base)?,
        alerts: AlertConfig::read(alerts.as_ref(), email.as_ref(), base)?,
        groups: reader.groups,
        group_order: groups.iter().map(|group| group.key.to_owned()).collect(),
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

pub(super) fn node_name(value: &Value<'_>, name: &str, nodes: &Nodes) -> Result<String, Fault> {
    if nodes.contains_key(name) {
        return Ok(name.to_owned());
    }
    let advice = suggestion(name, nodes.keys().map(String::as_str));
    Err(value.fault(format!("names {name:?}, which is not a node; {advice}")))
}

fn read_nodes(top: &Table<'_>, base: &Path) -> Result<Nodes, Fault> {
    let mut nodes = Nodes::new();
    let named = named_tables(top, "nodes", "[nodes.alpha]")?;
    for node in &named {
        let table = node.table()?;
        NODE.check(&table)?;
        let value = table.require("address", "address = \"192.0.2.1:7450\"")?;
        let address = value.address()?;
        if let Some((other, _)) = nodes.iter().find(|(_, other)| other.address == address) {
            return Err(value.fault(format!("is also that of {other}; give each node its own")));
        }
        let state_dir = table.get("state_dir").map(|value| value.path(base));
        let state_dir = state_dir.transpose()?.unwrap_or(DEFAULT_STATE_DIR.into());
        nodes.insert(
            node.key.to_owned(),
            NodeConfig {
                address,
                state_dir,
                http: table.get("http").map(|value| value.address()).transpose()?,
                follows: None,
            },
        );
    }
    for node in named {
        let Some(value) = node.table()?.get("follows") else {
            continue;
        };
        let feeder = node_name(&value, value.text()?.trim(), &nodes)?;
        if feeder == node.key {
            return Err(value
                .fault("names the node itself; name the one that is to feed it, or remove this"));
        }
        nodes
            .entry(node.key.to_owned())
            .and_modify(|node| node.follows = Some(feeder));
    }
    Ok(nodes)
}

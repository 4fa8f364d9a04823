//! Reads the top level of the file and its nodes, and refuses unknown keys in every section.

use std::path::Path;

use crate::alerts::{AlertConfig, AlertKeys, EmailKeys};
use crate::document::{Fault, Key, Table, Value};
use crate::group::{GroupKeys, GroupReader, Groups};
use crate::hooks::{HookKeys, Hooks};
use crate::section::{Section, section};
use crate::values::{Nodes, check_name, suggestion};
use crate::{Config, DatabaseSyntax, NodeConfig, default_key_file};

const DEFAULT_STATE_DIR: &str = "/var/lib/twinlog";

section! {
    TopKeys, "at the top of the file, before any [table]":
    first_primary, key_file, nodes, groups, hooks, alerts
}

section! { NodeKeys, "under [nodes.NAME]": address, state_dir, follows, http }

const SECTIONS: [(&str, &[&str]); 6] = [
    (TopKeys::PLACE, TopKeys::KEYS),
    (NodeKeys::PLACE, NodeKeys::KEYS),
    (GroupKeys::PLACE, GroupKeys::KEYS),
    (HookKeys::PLACE, HookKeys::KEYS),
    (AlertKeys::PLACE, AlertKeys::KEYS),
    (EmailKeys::PLACE, EmailKeys::KEYS),
];

/// An unknown key is reported before any value is read, since a misspelt key also looks missing.
fn checked<'a, S: Section<'a>>(table: &Table<'a>) -> Result<S, Fault> {
    let is_stray = |value: &Value<'_>| !S::KEYS.contains(&value.key);
    let Some(stray) = table.values().into_iter().find(is_stray) else {
        return Ok(S::of(table));
    };
    let key = stray.key;
    let message = match SECTIONS.iter().find(|(_, keys)| keys.contains(&key)) {
        Some((place, _)) => format!("`{key}` does not belong here; put it {place}"),
        None => {
            let advice = suggestion(key, S::KEYS.iter().copied());
            format!("unknown key `{}`; {advice}", stray.title)
        }
    };
    Err(stray.key_fault(message))
}

fn section<'a, S: Section<'a>>(value: &Value<'a>) -> Result<S, Fault> {
    checked(&value.table()?)
}

pub(super) fn config(
    file: &Path,
    top: &Table<'_>,
    syntax: DatabaseSyntax,
) -> Result<Config, Fault> {
    let top: TopKeys<'_> = checked(top)?;
    let base = file.parent().unwrap_or(file);
    let nodes = read_nodes(&top.nodes, base)?;
    let mut reader = GroupReader {
        base,
        syntax,
        nodes: &nodes,
        groups: Groups::new(),
        agreed: Vec::new(),
    };
    let groups = named_tables(&top.groups, "[groups.shop]")?;
    for group in &groups {
        reader.read(group, &section(group)?)?;
    }
    let first_primary = top.first_primary.require("first_primary = \"alpha\"")?;
    let first_primary = first_primary.node_name(first_primary.text()?, &nodes)?;
    let follows = nodes
        .iter()
        .filter_map(|(name, node)| Some(format!("{name}/follows={}", node.follows.as_ref()?)));
    reader.agreed.extend(follows);
    reader.agreed.sort();

    let hooks = top.hooks.read(section)?.unwrap_or_default();
    let alerts: AlertKeys<'_> = top.alerts.read(section)?.unwrap_or_default();
    let email = alerts.email.read(section)?;
    let key_file = top.key_file.read(|value| value.path(base))?;
    Ok(Config {
        file: file.to_owned(),
        key_file: key_file.unwrap_or(default_key_file(file)),
        digest: blake3::hash(reader.agreed.join("\0").as_bytes()).into(),
        hooks: Hooks::read(&hooks, base)?,
        alerts: AlertConfig::read(&alerts, email.as_ref(), base)?,
        groups: reader.groups,
        group_order: groups.iter().map(|group| group.key.to_owned()).collect(),
        first_primary,
        nodes,
    })
}

fn named_tables<'a>(key: &Key<'a>, example: &str) -> Result<Vec<Value<'a>>, Fault> {
    let parent = key.require(example)?;
    let values = parent.table()?.values();
    if values.is_empty() {
        return Err(parent.fault(format!("is empty; add a table such as {example}")));
    }
    for value in &values {
        check_name(value.key).map_err(|reason| value.key_fault(reason))?;
    }
    Ok(values)
}

fn read_nodes(key: &Key<'_>, base: &Path) -> Result<Nodes, Fault> {
    let mut nodes = Nodes::new();
    let mut followers = Vec::new();
    for node in named_tables(key, "[nodes.alpha]")? {
        let keys: NodeKeys<'_> = section(&node)?;
        let value = keys.address.require("address = \"192.0.2.1:7450\"")?;
        let address = value.address()?;
        if let Some((other, _)) = nodes.iter().find(|(_, other)| other.address == address) {
            return Err(value.fault(format!("is also that of {other}; give each node its own")));
        }
        let state_dir = keys.state_dir.read(|value| value.path(base))?;
        let config = NodeConfig {
            address,
            state_dir: state_dir.unwrap_or(DEFAULT_STATE_DIR.into()),
            http: keys.http.read(Value::address)?,
            follows: None,
        };
        nodes.insert(node.key.to_owned(), config);
        followers.extend(keys.follows.value.map(|value| (node.key, value)));
    }
    // A node may follow one that stands later in the file.
    for (name, value) in followers {
        let feeder = value.node_name(value.text()?.trim(), &nodes)?;
        if feeder == name {
            let fault = "names the node itself; name the one that is to feed it, or remove this";
            return Err(value.fault(fault));
        }
        let follower = nodes.entry(name.to_owned());
        follower.and_modify(|node| node.follows = Some(feeder));
    }
    Ok(nodes)
}

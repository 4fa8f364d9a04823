//! The rules for what may depend on what, which the compiler does not keep by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// These know a store only by the contract.
const CORE: [&str; 7] = [
    "journal",
    "state",
    "problems",
    "replicator",
    "auditor",
    "cluster",
    "daemon",
];
const OTHERS: [&str; 5] = ["config", "alerts", "cli", "stores/files", "stores/postgres"];

/// From the crate's root.
type ModulePath = Vec<String>;

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(name)
}

/// Each module's text, up to its tests.
fn modules(folder: &Path, path: &[String], found: &mut BTreeMap<ModulePath, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let file = entry.unwrap().path();
        let name = file.file_stem().unwrap().to_str().unwrap();
        let child = [path, &[name.to_owned()]].concat();
        if file.is_dir() {
            modules(&file, &child, found);
        } else if file.extension().unwrap() == "rs" && !["main", "tests"].contains(&name) {
            let text = fs::read_to_string(&file).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let own = if ["lib", "mod"].contains(&name) {
                path.to_vec()
            } else {
                child
            };
            found.insert(own, code.to_owned());
        }
    }
}

fn modules_of(name: &str) -> BTreeMap<ModulePath, String> {
    let mut found = BTreeMap::new();
    modules(&folder(name).join("src"), &[], &mut found);
    found
}

/// Every path in the code, with the braces of a `use` multiplied out.
fn paths(code: &str) -> Vec<ModulePath> {
    let lines = code.lines().map(|line| line.split("//").next().unwrap());
    let code = lines
        .collect::<Vec<_>>()
        .join("\n")
        .replace("::{", "::\u{1}");
    let mut prefixes = Vec::<String>::new();
    let mut found = Vec::new();
    for piece in code.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_' && c != ':') {
        let word = piece.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
        if piece.ends_with('\u{1}') {
            prefixes.push(word.to_owned());
        } else if !word.is_empty() {
            found.push(
                (prefixes.concat() + word)
                    .split("::")
                    .map(String::from)
                    .collect(),
            );
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    found
}

/// The module that defines what `path` names in the module `from`. It follows re-exports.
fn resolve(all: &BTreeMap<ModulePath, String>, from: &[String], path: &[String]) -> ModulePath {
    let Some((first, rest)) = path.split_first() else {
        return from.to_vec();
    };
    let child = [from, &path[..1]].concat();
    match first.as_str() {
        "crate" => resolve(all, &[], rest),
        "super" => resolve(all, &from[..from.len() - 1], rest),
        "self" => resolve(all, from, rest),
        _ if all.contains_key(&child) => resolve(all, &child, rest),
        _ => {
            let uses = all[from]
                .split(';')
                .filter(|statement| statement.contains("use "));
            let mut imported = uses
                .flat_map(paths)
                .filter(|it| it.len() > 1 && it.last() == Some(first));
            match imported.find(|it| is_local(all, from, it)) {
                Some(origin) => resolve(all, from, &origin),
                None => from.to_vec(),
            }
        }
    }
}

fn is_local(all: &BTreeMap<ModulePath, String>, from: &[String], path: &[String]) -> bool {
    ["crate", "super", "self"].contains(&&*path[0])
        || all.contains_key(&[from, &path[..1]].concat())
}

/// Which module imports from which of its siblings, with all that lies within each.
fn imports(all: &BTreeMap<ModulePath, String>) -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
    let mut edges = BTreeMap::<_, BTreeSet<_>>::new();
    for (from, code) in all {
        for path in paths(code)
            .iter()
            .filter(|path| path.len() > 1 && is_local(all, from, path))
        {
            let to = resolve(all, from, path);
            if let Some(fork) = from.iter().zip(&to).position(|(one, other)| one != other) {
                edges
                    .entry(from[..=fork].to_vec())
                    .or_default()
                    .insert(to[..=fork].to_vec());
            }
        }
    }
    edges
}

/// The shortest ring of imports through each folder that is part of one.
fn rings(all: &BTreeMap<ModulePath, String>) -> Vec<String> {
    let edges = imports(all);
    let is_folder = |module: &&ModulePath| {
        all.keys()
            .any(|it| it.len() > module.len() && it.starts_with(module))
    };
    let ring = |start: &ModulePath| {
        let mut seen = BTreeSet::new();
        let mut ways = std::collections::VecDeque::from([(start, start.join("::"))]);
        while let Some((last, way)) = ways.pop_front() {
            for next in edges
                .get(last)
                .into_iter()
                .flatten()
                .filter(|&next| seen.insert(next))
            {
                let way = format!("{way} -> {}", next.join("::"));
                if next == start {
                    return Some(way);
                }
                ways.push_back((next, way));
            }
        }
        None
    };
    edges.keys().filter(is_folder).filter_map(ring).collect()
}

#[test]
fn a_ring_is_found_through_a_file_and_a_re_export() {
    let module = |path: &str, code: &str| {
        (
            path.split_terminator('/').map(String::from).collect(),
            code.to_owned(),
        )
    };
    let mut all = BTreeMap::from([
        module("", "pub use ship::{Frame, Link};"),
        module("apply", "use crate::{Link, other::{self, Thing}};"),
        module("apply/inner", ""),
        module("other", ""),
        module("ship", "// crate::apply"),
    ]);
    assert_eq!(rings(&all), [""; 0]);
    all.extend([module("ship", "fn send() { super::apply::inner::run() }")]);
    assert_eq!(rings(&all), ["apply -> ship -> apply"]);
}

#[test]
fn no_folder_is_part_of_a_ring_of_imports() {
    let of_crate = |name: &'static str| {
        rings(&modules_of(name))
            .into_iter()
            .map(move |ring| format!("{name}: {ring}"))
    };
    let all: Vec<_> = CORE.into_iter().chain(OTHERS).flat_map(of_crate).collect();
    assert!(all.is_empty(), "{all:#?}");
}

#[test]
fn only_the_command_depends_on_a_store() {
    for name in CORE.into_iter().chain(OTHERS) {
        let manifest = fs::read_to_string(folder(name).join("Cargo.toml")).unwrap();
        let needed = manifest.split("[dev-dependencies]").next().unwrap();
        let has_store = ["\ntwinlog-files", "\ntwinlog-postgres"]
            .iter()
            .any(|store| needed.contains(store));
        assert_eq!(has_store, name == "cli", "{name}");
    }
}

#[test]
fn the_core_names_no_stores_means() {
    for name in CORE {
        for (module, code) in modules_of(name) {
            let code = code.to_lowercase();
            let mut words = code.split(|c: char| !c.is_alphanumeric());
            let named = words
                .find(|word| ["fuse", "fuser", "sql", "postgres", "postgresql"].contains(word));
            assert_eq!(named, None, "in {name}, {module:?}");
        }
    }
}

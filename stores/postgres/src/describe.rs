//! Describes a journal's changes to people. It shows no values, only which table changed and how.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use twinlog_journal::{Body, Change, ObjectId, Scope};
use twinlog_replicator::state_file::{self, decode};

use crate::Result;
use crate::catalog::Catalog;
use crate::change::{STORE, TableChange};
use crate::schema::ddl::Ddl;

type Names = BTreeMap<ObjectId, String>;

fn names_file(state_directory: &Path) -> PathBuf {
    state_directory.join("table-names.state")
}

fn load(file: &Path) -> Names {
    state_file::load(file).ok().flatten().unwrap_or_default()
}

/// Keeps the names where they can be read with no database at hand.
pub(crate) fn remember_names(state_directory: &Path, catalog: &Catalog) -> Result<()> {
    let mut names = catalog.others.clone();
    for (&id, table) in &catalog.tables {
        names.insert(id, table.name.clone());
    }
    // A copy and a poll of the catalog may both be at it.
    static WRITING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _alone = WRITING.lock();
    Ok(state_file::save(&names_file(state_directory), &names)?)
}

pub struct EntryDescription {
    pub operation: &'static str,
    /// Each as `SCHEMA.NAME`, or as `#OID` if it has been dropped.
    pub tables: Vec<String>,
    pub detail: String,
}

pub struct Describer {
    file: PathBuf,
    names: Names,
    /// The last entry was a part of a change, which the next one goes on with.
    in_parts: bool,
}

impl Describer {
    /// `state_directory` is the group's own.
    pub fn new(state_directory: &Path) -> Self {
        let file = names_file(state_directory);
        Self {
            names: load(&file),
            file,
            in_parts: false,
        }
    }

    /// `None` unless the entry changes a table. To be given all entries, in order.
    pub fn describe(&mut self, body: &Body<'_>) -> Option<EntryDescription> {
        let (operation, objects, detail) = match *body {
            Body::Start {
                store: STORE,
                object,
                ..
            } => ("start", vec![object], String::new()),
            Body::End {
                store: STORE,
                object,
            } => ("end", vec![object], String::new()),
            Body::Change(change) if change.store == STORE => self.summarize(change),
            _ => return None,
        };
        let tables = objects.into_iter().map(|id| self.name(id)).collect();
        Some(EntryDescription {
            operation,
            tables,
            detail,
        })
    }

    /// The operation, the objects and the detail.
    fn summarize(&mut self, change: Change<'_>) -> (&'static str, Vec<ObjectId>, String) {
        let is_part = change.scope == Scope::Part;
        let is_rest = change.cycle.is_some() && std::mem::replace(&mut self.in_parts, is_part);
        let own = vec![change.object];
        let size = format!("{} bytes", change.payload.len());
        match decode(change.payload) {
            _ if is_part || is_rest => ("part", own, size),
            None => ("part", own, size),
            Some(TableChange::Insert(_)) => ("insert", own, size),
            Some(TableChange::Update { .. }) => ("update", own, size),
            Some(TableChange::Delete(_)) => ("delete", own, size),
            Some(TableChange::Truncate(all)) => ("truncate", all, String::new()),
            Some(TableChange::Sequence(state)) => {
                ("sequence", own, format!("at {}", state.last_value))
            }
            Some(TableChange::Refresh { .. }) => ("refresh", own, size),
            Some(TableChange::Refreshed { view, .. }) => ("refresh", vec![view], String::new()),
            Some(TableChange::Unsent(table)) => {
                ("unsent", vec![table], "so backups resync it".into())
            }
            Some(TableChange::Roles { .. }) => ("roles", Vec::new(), size),
            Some(TableChange::Overlap | TableChange::Verify(_)) => {
                ("schema", Vec::new(), "so backups audit the schema".into())
            }
            Some(TableChange::Schema) => (
                "schema",
                Vec::new(),
                "so backups compare every table".into(),
            ),
            Some(TableChange::Ddl(json)) => {
                let Ok(ddl) = serde_json::from_str::<Ddl>(json) else {
                    return ("schema", Vec::new(), String::new());
                };
                let objects = ddl.relations.iter().map(|relation| relation.id).collect();
                for relation in ddl.relations {
                    self.names.entry(relation.id).or_insert(relation.sql_name);
                }
                let detail = format!("{} by {}", ddl.tag, ddl.role.escape_debug());
                ("schema", objects, detail)
            }
        }
    }

    fn name(&mut self, id: ObjectId) -> String {
        if !self.names.contains_key(&id) {
            self.names.extend(load(&self.file));
        }
        self.names
            .entry(id)
            .or_insert_with(|| format!("#{id}"))
            .clone()
    }
}

//! Tells a journal's changes to people. It shows no values, only which table changed and how.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use twinlog_journal::{Body, ObjectId, Scope};
use twinlog_replicator::state_file::{self, decode};

use crate::Error;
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
pub(crate) fn remember_names(state_directory: &Path, catalog: &Catalog) -> Result<(), Error> {
    let tables = catalog
        .tables
        .iter()
        .map(|(id, table)| (*id, table.name.clone()));
    let names = Names::from_iter(tables.chain(catalog.others.clone()));
    // A copy and a survey may both be at it.
    static WRITING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _alone = WRITING.lock();
    Ok(state_file::save(&names_file(state_directory), &names)?)
}

pub struct Told {
    pub operation: &'static str,
    /// Each as `SCHEMA.NAME`, or as `#OID` if it has been dropped.
    pub tables: Vec<String>,
    pub detail: String,
}

pub struct Narrator {
    file: PathBuf,
    names: Names,
    /// The last entry was a part of a change, which the next one goes on with.
    in_parts: bool,
}

impl Narrator {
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
    pub fn tell(&mut self, body: &Body<'_>) -> Option<Told> {
        let change = match *body {
            Body::Change(change) => change,
            Body::Start {
                store: STORE,
                object,
                ..
            }
            | Body::End {
                store: STORE,
                object,
            } => {
                let operation = if matches!(body, Body::Start { .. }) {
                    "start"
                } else {
                    "end"
                };
                return Some(Told {
                    operation,
                    tables: vec![self.name(object)],
                    detail: String::new(),
                });
            }
            _ => return None,
        };
        if change.store != STORE {
            return None;
        }
        let is_part = change.scope == Scope::Part;
        let is_rest = change.cycle.is_some() && std::mem::replace(&mut self.in_parts, is_part);
        let mut objects = vec![change.object];
        let mut detail = format!("{} bytes", change.payload.len());
        let operation = match decode(change.payload).filter(|_| !is_part && !is_rest) {
            None => "part",
            Some(TableChange::Insert(_)) => "insert",
            Some(TableChange::Update { .. }) => "update",
            Some(TableChange::Delete(_)) => "delete",
            Some(TableChange::Truncate(all)) => {
                objects = all;
                detail = String::new();
                "truncate"
            }
            Some(TableChange::Sequence(state)) => {
                detail = format!("at {}", state.last_value);
                "sequence"
            }
            Some(TableChange::Refresh { .. }) => "refresh",
            Some(TableChange::Refreshed { view, .. }) => {
                objects = vec![view];
                detail = String::new();
                "refresh"
            }
            Some(TableChange::Ddl(json)) => {
                let ddl = serde_json::from_str::<Ddl>(json).ok();
                let relations = ddl.iter().flat_map(|ddl| &ddl.relations);
                objects = relations
                    .map(|relation| {
                        self.names
                            .entry(relation.id)
                            .or_insert(relation.sql_name.clone());
                        relation.id
                    })
                    .collect();
                detail = ddl
                    .map(|ddl| format!("{} by {}", ddl.tag, ddl.role.escape_debug()))
                    .unwrap_or_default();
                "schema"
            }
            Some(TableChange::Overlap | TableChange::Verify(_)) => {
                objects = Vec::new();
                detail = "so backups audit the schema".into();
                "schema"
            }
            Some(TableChange::Roles { .. }) => {
                objects = Vec::new();
                "roles"
            }
            Some(TableChange::Schema) => {
                objects = Vec::new();
                detail = "so backups copy the database again".into();
                "schema"
            }
        };
        let tables = objects.into_iter().map(|id| self.name(id)).collect();
        Some(Told {
            operation,
            tables,
            detail,
        })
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

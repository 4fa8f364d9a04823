//! The primary's tables. Entries name them by their oids on the primary.
//!
//! A backup stores this as JSON with each copy, and revises it with each statement that it replays.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;
use twinlog_replicator::ObjectName;

use crate::Result;
use crate::client::{Connection, bind, joined, json_literal, literal, number_array};
use crate::lines::copy_options;

/// The first version that sends generated columns, and insists on it for an identity that has them.
pub(crate) const SENDS_GENERATED: u32 = 180_000;

const PAGE_BYTES: u64 = 8192;

/// The publication's name. It needs no quotes.
pub fn own_name(group: &str) -> String {
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_lowercase()
        } else {
            '_'
        }
    };
    "twinlog_"
        .chars()
        .chain(group.chars().take(40).map(plain))
        .collect()
}

pub(crate) fn database_oid(connection: &mut Connection) -> Result<u32> {
    connection.json("SELECT oid FROM pg_database WHERE datname = current_database()")
}

/// The database's encoding and locale, as a CREATE DATABASE has them.
pub(crate) fn read_locale(connection: &mut Connection) -> Result<String> {
    connection.string(include_str!("sql/database.sql"))
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Catalog {
    /// With the materialized views.
    pub(crate) tables: BTreeMap<ObjectId, Table>,
    /// Sequences, by their names in SQL.
    pub(crate) others: BTreeMap<ObjectId, String>,
    /// The database whose oids those are.
    pub(crate) origin: String,
    /// On a backup, the group's tables that it has yet to make or to find, each with its name for people.
    #[serde(default)]
    pub(crate) missing: BTreeMap<ObjectId, String>,
}

/// The detail of a takeover entry. It is stored: add no fields.
#[derive(Serialize, Deserialize)]
pub(crate) struct Takeover {
    pub(crate) origin: String,
    /// Of the new primary's server.
    pub(crate) version: u32,
    /// Its relations, by their names in SQL.
    pub(crate) names: BTreeMap<ObjectId, String>,
    pub(crate) members: BTreeSet<ObjectId>,
    pub(crate) roles: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Table {
    /// `SCHEMA.NAME`, for people.
    pub(crate) name: String,
    pub(crate) partition_of: Vec<String>,
    pub(crate) sql_name: String,
    /// One for each cell of a journaled row.
    pub(crate) columns: Vec<Column>,
    pub(crate) pages: i64,
    /// It has a unique index or an exclusion constraint besides its key.
    pub(crate) has_other_unique: bool,
    pub(crate) has_full_identity: bool,
    /// Writing a row may run code that its owner has chosen, or may judge the row.
    pub(crate) runs_user_code: bool,
    /// It is a materialized view. Its rows are in no journal, and are copied.
    #[serde(default)]
    pub(crate) is_view: bool,
    /// Of its rows, unless that is the connection's.
    #[serde(default)]
    pub(crate) encoding: Option<String>,
    /// The name and the type of each generated column that calls a user's function. That may have been
    /// replaced, so a copy brings the stored values.
    #[serde(default)]
    pub(crate) computed: Vec<(String, String)>,
    /// On a backup, this is how the table is here, and the primary's may be another by now. It takes no
    /// changes and no copy until the definitions have been repaired.
    #[serde(default)]
    pub(crate) is_outdated: bool,
}

/// Its names are as SQL writes them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Column {
    pub(crate) name: String,
    pub(crate) type_name: String,
    /// The same, unless that is a domain.
    pub(crate) base_type: String,
    pub(crate) is_generated: bool,
    pub(crate) is_always_identity: bool,
    /// Two values are equal exactly when their texts are.
    pub(crate) is_plain: bool,
    /// The equality of the table's key, if the column is part of that.
    pub(crate) key_operator: Option<String>,
}

impl Catalog {
    /// Every relation, by its name in SQL.
    pub(crate) fn names(&self) -> impl Iterator<Item = (ObjectId, &str)> {
        let tables = self.tables.iter();
        let tables = tables.map(|(id, table)| (*id, &*table.sql_name));
        tables.chain(self.others.iter().map(|(id, name)| (*id, &**name)))
    }

    /// The table with its id, as lists of tables have it.
    pub(crate) fn entry(&self, id: ObjectId) -> Option<(ObjectId, &Table)> {
        Some((id, self.tables.get(&id)?))
    }

    pub(crate) fn by_sql_name(&self, name: &str) -> Option<&Table> {
        self.tables.values().find(|table| table.sql_name == name)
    }

    pub(crate) fn object_name(&self, id: ObjectId) -> Option<ObjectName> {
        let missing = || self.missing.get(&id).cloned().map(ObjectName::table);
        self.tables
            .get(&id)
            .map(Table::object_name)
            .or_else(missing)
    }

    /// Whether the table is missing or outdated.
    pub(crate) fn awaits_definition(&self, id: ObjectId) -> bool {
        self.tables.get(&id).is_none_or(|table| table.is_outdated)
    }

    pub(crate) fn has_view(&self, id: ObjectId) -> bool {
        self.tables.get(&id).is_some_and(|table| table.is_view)
    }

    /// What a backup has stored for a group, with the group's members.
    pub(crate) fn stored(
        connection: &mut Connection,
        group: &str,
    ) -> Result<(Self, BTreeSet<ObjectId>)> {
        let sql = format!(
            "SELECT json_build_array(catalog, members) FROM information_schema.twinlog_groups WHERE name = {} AND catalog IS NOT NULL",
            literal(group)
        );
        Ok(connection.json::<Option<_>>(&sql)?.unwrap_or_default())
    }

    /// The statement that stores those.
    pub(crate) fn store<'a>(
        &self,
        group: &str,
        members: impl IntoIterator<Item = &'a ObjectId>,
    ) -> Result<String> {
        let members = number_array(members);
        let catalog = json_literal(self)?;
        Ok(format!(
            "UPDATE information_schema.twinlog_groups SET catalog = {catalog}, members = {members} WHERE name = {};",
            literal(group)
        ))
    }

    /// Format 1 had a materialized view among the `others`, and looked for fewer kinds of users' code.
    /// `here` is this server's own. The rows that format 1 has journaled are in the connection's encoding.
    pub(crate) fn migrate_from_format_1(&mut self, here: &Self) {
        for table in self.tables.values_mut() {
            if let Some(own) = here.by_sql_name(&table.sql_name) {
                table.runs_user_code = own.runs_user_code;
                table.computed.clone_from(&own.computed);
            }
        }
        self.others.retain(|&id, name| {
            let view = here.by_sql_name(name).cloned();
            view.map(|view| self.tables.insert(id, view)).is_none()
        });
    }

    pub(crate) fn read(connection: &mut Connection) -> Result<Self> {
        Self::read_some(connection, None, connection.version)
    }

    /// By this server's own oids, with the columns that a primary of `version` sends.
    pub(crate) fn read_some(
        connection: &mut Connection,
        relations: Option<&[u32]>,
        version: u32,
    ) -> Result<Self> {
        let oids = relations.map_or("NULL".into(), number_array) + "::oid[]";
        connection.json(&bind(include_str!("sql/catalog.sql"), &[&oids, &version]))
    }
}

impl Table {
    pub(crate) fn object_name(&self) -> ObjectName {
        ObjectName::Table {
            name: self.name.clone(),
            partition_of: self.partition_of.clone(),
        }
    }

    /// About what its rows take. Even an empty one takes some time to copy.
    pub(crate) fn bytes(&self) -> u64 {
        self.pages.max(1).unsigned_abs() * PAGE_BYTES
    }

    /// Whether rows that were read or queued for the one are right for the other.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.has_layout_of(other)
            && self.is_outdated == other.is_outdated
            && self.computed == other.computed
            && self.runs_user_code == other.runs_user_code
    }

    /// Whether the two have the same name, and journaled rows the same cells and key.
    pub(crate) fn has_layout_of(&self, other: &Self) -> bool {
        self.sql_name == other.sql_name && self.columns == other.columns
    }

    /// For a table that was read on a backup: has its columns in the order of `journaled`, if it has
    /// just those. A journaled row has its cells in the primary's order, whatever the backup's is.
    pub(crate) fn order_like(&mut self, journaled: &Self) {
        let place = |column: &Column| {
            let mut names = journaled.columns.iter().map(|other| &other.name);
            names.position(|name| *name == column.name)
        };
        if self.columns.iter().all(|column| place(column).is_some()) {
            self.columns.sort_by_key(place);
        }
    }

    pub(crate) fn key(&self) -> impl Iterator<Item = (usize, &Column)> + Clone {
        self.columns
            .iter()
            .enumerate()
            .filter(|(_, column)| column.key_operator.is_some())
    }

    /// The columns that are given values.
    pub(crate) fn stored(&self) -> impl Iterator<Item = (usize, &Column)> + Clone {
        self.columns
            .iter()
            .enumerate()
            .filter(|(_, column)| !column.is_generated)
    }

    /// The stored columns outside the key.
    pub(crate) fn settable(&self) -> impl Iterator<Item = (usize, &Column)> {
        let is_settable = |(_, column): &(_, &Column)| column.key_operator.is_none();
        self.stored().filter(is_settable)
    }

    /// The stored columns, in the order of a journaled row.
    pub(crate) fn journaled(&self) -> Fields<'_> {
        let columns = self.stored().map(|(_, column)| column);
        Fields {
            columns: columns.map(|one| (&*one.name, &*one.type_name)).collect(),
            has_generated: false,
        }
    }

    /// The columns that copies and digests have. They are in the order of their names, so that two
    /// servers agree on it whatever their own orders are.
    pub(crate) fn copied(&self) -> Fields<'_> {
        let mut columns = self.journaled().columns;
        columns.extend(self.computed.iter().map(|(name, of)| (&**name, &**of)));
        columns.sort_unstable();
        Fields {
            columns,
            has_generated: !self.computed.is_empty(),
        }
    }

    /// The table with some columns, as COPY and INSERT name it.
    pub(crate) fn with_columns(&self, fields: &Fields<'_>) -> String {
        match fields.names() {
            names if names.is_empty() => self.sql_name.clone(),
            names => format!("{} ({names})", self.sql_name),
        }
    }

    /// `direction` is `TO STDOUT` or `FROM STDIN`.
    pub(crate) fn copy_statement(&self, fields: &Fields<'_>, direction: &str) -> String {
        let table = self.with_columns(fields);
        format!("COPY {table} {direction} {}", copy_options(&self.encoding))
    }
}

/// Some of a table's columns, in the order in which rows have their values.
pub(crate) struct Fields<'a> {
    /// Each name, with its type.
    pub(crate) columns: Vec<(&'a str, &'a str)>,
    pub(crate) has_generated: bool,
}

impl Fields<'_> {
    pub(crate) fn names(&self) -> String {
        joined(self.columns.iter().map(|(name, _)| name), ", ")
    }
}

/// The expression that reads `text` as a value of a type, with that type's own input function.
pub(crate) fn parsed(text: &str, type_name: &str) -> String {
    // A type that is not built in has its schema in its name, and may have a user's cast from text.
    if type_name.contains('.') {
        format!("{text}::twinlog.literal::{type_name}")
    } else {
        format!("{text}::{type_name}")
    }
}

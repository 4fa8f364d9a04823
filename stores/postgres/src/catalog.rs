//! The primary's tables. Entries name them by their oids on the primary.
//!
//! A backup stores this as JSON with each copy, and revises it with each statement that it replays.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;
use twinlog_replicator::ObjectName;

use crate::Error;
use crate::client::{Connection, literal};

/// The first version that sends generated columns, and insists on it for an identity that has them.
pub(crate) const SENDS_GENERATED: u32 = 180_000;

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

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Catalog {
    pub(crate) tables: BTreeMap<ObjectId, Table>,
    /// Sequences and materialized views, by their names in SQL.
    pub(crate) others: BTreeMap<ObjectId, String>,
    /// The database whose oids those are.
    pub(crate) origin: String,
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
    /// Writing a row may run code that its owner has chosen.
    pub(crate) runs_user_code: bool,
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
        let tables = self
            .tables
            .iter()
            .map(|(id, table)| (*id, &*table.sql_name));
        tables.chain(self.others.iter().map(|(id, name)| (*id, &**name)))
    }

    /// What a backup has stored for a group, with the group's members.
    pub(crate) fn stored(
        connection: &mut Connection,
        group: &str,
    ) -> Result<(Self, BTreeSet<ObjectId>), Error> {
        let sql = format!(
            "SELECT json_build_array(catalog, members) FROM twinlog.groups WHERE name = {} AND catalog IS NOT NULL",
            literal(group)
        );
        Ok(connection.json::<Option<_>>(&sql)?.unwrap_or_default())
    }

    /// The statement that stores those.
    pub(crate) fn store<'a>(
        &self,
        group: &str,
        members: impl IntoIterator<Item = &'a ObjectId>,
    ) -> Result<String, Error> {
        let members = Vec::from_iter(members.into_iter().map(ObjectId::to_string)).join(",");
        let catalog = literal(&serde_json::to_string(self).map_err(crate::error::protocol)?);
        Ok(format!(
            "UPDATE twinlog.groups SET catalog = {catalog}, members = '{{{members}}}' WHERE name = {};",
            literal(group)
        ))
    }

    pub(crate) fn read(connection: &mut Connection) -> Result<Self, Error> {
        Self::read_some(connection, None, connection.version)
    }

    /// By this server's own oids, with the columns that a primary of `version` sends.
    pub(crate) fn read_some(
        connection: &mut Connection,
        relations: Option<&[u32]>,
        version: u32,
    ) -> Result<Self, Error> {
        let list = |oids: &[u32]| {
            format!(
                "'{{{}}}'::oid[]",
                Vec::from_iter(oids.iter().map(u32::to_string)).join(",")
            )
        };
        let query = include_str!("sql/catalog.sql")
            .replace("$1", &relations.map_or("NULL::oid[]".into(), list));
        connection.json(&query.replace("$2", &version.to_string()))
    }
}

impl Table {
    pub(crate) fn object_name(&self) -> ObjectName {
        ObjectName::Table {
            name: self.name.clone(),
            partition_of: self.partition_of.clone(),
        }
    }

    /// Whether rows that were read or queued for the one are right for the other.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (&self.sql_name, &self.columns, self.runs_user_code)
            == (&other.sql_name, &other.columns, other.runs_user_code)
    }

    pub(crate) fn stored_names(&self) -> String {
        Vec::from_iter(self.stored().map(|(_, column)| &*column.name)).join(", ")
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

    /// The table with those columns, as COPY and INSERT name it.
    pub(crate) fn with_columns(&self) -> String {
        match self.stored_names() {
            names if names.is_empty() => self.sql_name.clone(),
            names => format!("{} ({names})", self.sql_name),
        }
    }
}

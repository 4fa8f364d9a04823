//! One DDL statement, with all that a backup needs to replay it and to check the result.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;

#[derive(Serialize, Deserialize)]
pub(crate) struct Ddl {
    /// Such as `CREATE TABLE`.
    pub(crate) tag: String,
    /// Empty if it could not be found in what the client has sent.
    #[serde(default)]
    pub(crate) statement: String,
    pub(crate) role: String,
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) relations: Vec<Relation>,
    /// The tables and materialized views that it has dropped.
    pub(crate) dropped: Vec<ObjectId>,
    /// Where groups share the database, the publications that have the tables which it is about.
    #[serde(default)]
    pub(crate) carriers: BTreeSet<String>,
    /// The group that the new tables were journaled to as they were made, and those tables.
    pub(crate) born: Option<(String, Vec<ObjectId>)>,
    /// The primary's.
    pub(crate) version: u32,
    /// Empty stand-ins for the session's temporary objects, which the statement must find. Each is its kind and
    /// name, and its definition.
    #[serde(default)]
    pub(crate) stand_ins: Vec<(String, String)>,
    /// The oids of the values of each enum that it has named, in their order.
    #[serde(default)]
    pub(crate) enums: BTreeMap<String, Vec<u32>>,
    /// Of the rows that follow it, unless that is the connection's.
    #[serde(default)]
    pub(crate) row_encoding: Option<String>,
}

/// As the statement has left it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Relation {
    pub(crate) id: ObjectId,
    pub(crate) sql_name: String,
    pub(crate) shape: String,
    #[serde(default)]
    pub(crate) is_sequence: bool,
    pub(crate) is_rewritten: bool,
    /// The replica identity that twinlog has replaced, as `twinlog.altered` has it.
    pub(crate) original_identity: Option<String>,
    /// What the rows from before a column was added have in it, by column.
    pub(crate) missing_values: BTreeMap<String, String>,
}

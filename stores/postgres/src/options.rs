//! What a group's configuration says that only a database has use for.

use std::collections::BTreeMap;

use crate::Target;

#[derive(Clone)]
pub struct GroupOptions {
    /// Groups that share a database may log in to it differently.
    pub target: Target,
    /// By `SCHEMA.NAME`.
    pub procedures: BTreeMap<String, Procedures>,
}

/// The functions for one table, each as SQL names it. A kind of change with none is applied plainly.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Procedures {
    pub insert: Option<String>,
    pub update: Option<String>,
    pub delete: Option<String>,
}

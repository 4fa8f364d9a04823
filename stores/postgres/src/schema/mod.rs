//! A schema as text, on either node.

pub(crate) mod ddl;
pub(crate) mod definitions;
pub(crate) mod dump;
pub(crate) mod script;
pub(crate) mod statements;
pub(crate) mod synonyms;

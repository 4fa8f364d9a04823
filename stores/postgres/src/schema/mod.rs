//! A schema as text: the statements that change it, its dump, and how two dumps differ. Both nodes use it.

pub(crate) mod ddl;
pub(crate) mod definitions;
pub(crate) mod dump;
pub(crate) mod script;
pub(crate) mod statements;
pub(crate) mod synonyms;

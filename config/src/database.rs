//! A group's database. The PostgreSQL store parses connection strings, through [`DatabaseSyntax`].

use std::fmt;

/// What the configuration needs of that store.
#[derive(Clone, Copy)]
pub struct DatabaseSyntax {
    /// An error is shown after the setting's name.
    pub read: fn(&str) -> Result<Database, String>,
    /// What the store calls a group. No two in one database may be called the same.
    pub own_name: fn(&str) -> String,
}

#[derive(PartialEq)]
pub struct Database {
    /// As the file has it.
    pub text: String,
    pub server: String,
    pub name: String,
    pub has_password: bool,
}

/// The functions that apply a table's changes in place of plain statements.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Procedures {
    pub insert: Option<String>,
    pub update: Option<String>,
    pub delete: Option<String>,
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.server)
    }
}

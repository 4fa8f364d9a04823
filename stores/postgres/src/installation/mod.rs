//! A database as `twinlog check` and `twinlog uninstall` see it, which is with or without a daemon.

mod fitness;
mod removal;

use std::path::PathBuf;
use std::sync::Arc;

pub use self::fitness::{Requirement, Usage};
pub use self::removal::Removal;
use crate::client::{Connection, Interrupt, Purpose};
use crate::error::code;
use crate::{Error, Target};

pub struct Installation {
    pub target: Target,
    /// Those that name the database.
    pub groups: Vec<String>,
    /// The state directory that all groups share. It need not exist.
    pub node_directory: PathBuf,
}

/// A command's wait ends only with its process.
fn never() -> Interrupt {
    Arc::new(|| false)
}

fn connect(target: &Target) -> Result<Connection, Error> {
    Connection::open(target, Purpose::Queries, &never())
}

impl Installation {
    fn connect_if_exists(&self) -> Result<Option<Connection>, Error> {
        match connect(&self.target) {
            Err(error) if error.has_code(code::NO_SUCH_DATABASE) => Ok(None),
            other => other.map(Some),
        }
    }
}

//! A database as `twinlog check` and `twinlog uninstall` see it, which is with or without a daemon.

mod fitness;
mod removal;

use std::path::PathBuf;

pub(crate) use self::fitness::left_behind;
pub use self::fitness::{Requirement, Usage};
pub use self::removal::Removal;
use crate::client::{Connection, Purpose, never};
use crate::{Error, Target};

pub struct Installation {
    pub target: Target,
    /// Those that name the database.
    pub groups: Vec<String>,
    /// The state directory that all groups share. It need not exist.
    pub node_directory: PathBuf,
}

fn connect(target: &Target) -> Result<Connection, Error> {
    Connection::open(target, Purpose::Queries, &never())
}

impl Installation {
    fn connect_if_exists(&self) -> Result<Option<Connection>, Error> {
        Connection::open_if_exists(&self.target, &never())
    }
}

//! A database as `twinlog check` and `twinlog uninstall` see it, which is with or without a daemon.

pub(crate) mod fitness;
mod removal;

use std::path::PathBuf;

pub use self::fitness::{Requirement, Usage};
pub use self::removal::Removal;
use crate::Target;

pub struct Installation {
    pub target: Target,
    /// Those that name the database.
    pub groups: Vec<String>,
    /// The state directory that all groups share. It need not exist.
    pub node_directory: PathBuf,
}

//! Which primary wrote which entries, and how that record passes from one role to the other.

mod group_dir;
mod history;

pub use self::group_dir::GroupDir;
pub(crate) use self::group_dir::{BACKUP_FILE, BackupState, PRIMARY_FILE};
pub use self::history::TimelineHistory;
pub(crate) use self::history::{Timeline, Tip};

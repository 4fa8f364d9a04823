//! The real directory, beneath any mount of ours.
//!
//! Everything is reached one name at a time from a descriptor of the root, and no symbolic link
//! is ever followed. So nothing outside the tree can be touched, and paths may be of any length.

mod attributes;
pub(crate) mod dir_lock;
pub(crate) mod fd_message;
pub(crate) mod fd_store;
pub(crate) mod fence;
mod handle;
pub(crate) mod mounts;
pub(crate) mod ranges;
mod stat;
pub(crate) mod walk;

pub(crate) use attributes::{ACCESS_ACL, DEFAULT_ACL, SELINUX_LABEL, is_portable_xattr};
pub(crate) use handle::{Handle, NewNode, begin_writeback};
pub(crate) use stat::{InodeKey, Stat, device_of, file_time_now, is_subvolume, lasting_volume_id};

pub(crate) fn is_root_user() -> bool {
    rustix::process::geteuid().is_root()
}

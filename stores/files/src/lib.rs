//! Replicates a directory tree.
//!
//! On the primary, `capture` journals each change in the order in which it took effect. On a backup,
//! `apply` makes the same changes. `resync` copies what the journal cannot deliver, and `verify` compares
//! the two trees. `source`, `replica` and `lifecycle` put these behind the replicator's store contract.
//!
//! Both sides keep a *catalog*: every object's id, names, inode and *version*, which is the number of
//! the last entry that changed it. Two nodes that have the same version of an object have the
//! same object, so a resync copies just the objects whose versions differ, and of those just the blocks
//! that differ.
//!
//! Several groups can share a tree. The primary then has one mount and one catalog for them all. A
//! backup has a catalog for each, with the objects that the group *carries* (journals), and the
//! *implied directories* on the way to them, of which it replicates only the names.
//!
//! # Lock order
//!
//! A thread takes these from left to right. Any other lock is private to one type, and no caller holds it.
//!
//! - On the primary: the checkpointer, the schedule of `Bypasses`, an object's lock, and then the tree's
//!   `names`, `state` and `kernel`.
//! - On a backup: `names_lock`, the changes that groups have yet to take, and the owners of inodes.
//! - The fanotify reader's lock comes after the schedule and after those changes. It comes before `state`,
//!   the owners of inodes, and the monitor's own lock.

mod apply;
mod bypass;
mod capture;
mod catalog;
mod change;
mod describe;
mod dialogue;
mod disk;
mod error;
mod history;
mod lifecycle;
mod pace;
mod processes;
mod replica;
mod resync;
mod source;
mod verify;
mod watch;

pub use capture::{LockingAllocator, passes_syncfs_on, stranded_processes};
pub use describe::{Describer, EntryDescription};
pub use disk::dir_lock::{end_unclaimed_mounts, real_path};
pub use disk::fd_store::{FdStore, keep_mounts_in};
pub use error::Error;
pub use history::{ClonedTree, DirectoryClone};
pub use lifecycle::installation::{Placement, Remains, is_covered, remove_mounts, remove_stage};
pub use lifecycle::{Directory, require_outside};

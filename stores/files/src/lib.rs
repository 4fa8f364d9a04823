//! Replicates a directory tree.
//!
//! On the primary, [`Capture`] covers the directory with a FUSE mount and journals each change in
//! the order in which it took effect. On a backup, [`Mirror`] applies those changes.
//!
//! Both keep a *catalog*: every object's id, names, inode and *version*, which is the number of
//! the last entry that changed it. Two nodes that have the same version of an object have the
//! same object, so a resync copies just the objects whose versions differ, and of those just the blocks
//! that differ.
//!
//! Several groups can share a tree. The primary then has one mount and one catalog for them all. A
//! backup has a catalog for each, with the objects that it carries and the directories on the way
//! to them, which are its *scaffold*.

mod blocks;
mod bypass;
mod capture;
mod catalog;
mod catalog_file;
mod change;
mod conversion;
mod copy;
mod disk;
mod error;
mod installation;
mod membership;
mod memory;
mod mirror;
mod narrator;
mod pace;
mod processes;
mod watch;

pub use capture::{passes_syncfs_on, stranded_processes};
pub use conversion::{Directory, require_outside};
pub use disk::claim::{end_unclaimed_mounts, real_path};
pub use disk::depot::{Depot, keep_mounts_in};
pub use error::Error;
pub use installation::{Placement, Remains, is_covered, remove_mounts, remove_stage};
pub use narrator::{Narrator, Told};

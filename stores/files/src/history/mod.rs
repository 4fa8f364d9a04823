//! A tree's bases, and the clones that are built from them.
//!
//! A base has an index of the catalog as of one entry, and a part with each file's content. The files are read while
//! apply goes on, so each may have later changes too. Every change states its result outright, so replaying those
//! makes it exact. That is how a resync works, and it holds apply only for the listing.

mod copy;
mod edited;
mod index;
mod rebuild;
mod save;

pub use self::rebuild::{ClonedTree, DirectoryClone};
pub(crate) use self::save::FileBases;

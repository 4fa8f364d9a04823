//! `twinlog clone`, `export` and `rehearse`. Each builds a copy as of one instant, in the command's own process.

mod build;
pub(super) mod clone;
pub(super) mod export;
mod instant;
mod private_mounts;
pub(super) mod rehearse;
mod source;
mod workshop;

pub(super) use self::workshop::sweep;

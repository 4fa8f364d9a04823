//! Copies.

pub(crate) mod backup;
pub(crate) mod primary;

//! The history's part of the store contract. It runs on a backup, beside apply, and blocks.

use std::collections::BTreeSet;

use twinlog_journal::ObjectId;

use super::{BaseDraft, BaseSpan};
use crate::{Error, ObjectName, Pattern};

/// What a base is to have.
pub struct BaseScope<'a> {
    /// With any, it needs the content only of what they match.
    pub patterns: &'a [Pattern],
    /// A partial base of these objects would do.
    pub only: Option<&'a BTreeSet<ObjectId>>,
    /// It must then have nothing that is still to be verified.
    pub is_for_history: bool,
    /// How many attempts at it have come to nothing.
    pub tries: u32,
}

impl BaseScope<'_> {
    /// So many attempts give way to apply. Later ones make it wait, so that a base is had in the end.
    pub const YIELDING_TRIES: u32 = 4;

    pub fn wants(&self, name: &ObjectName) -> bool {
        Pattern::any_wants(self.patterns, name)
    }
}

pub trait BaseWriter: Send + Sync {
    /// Copies the store as the backup has it. [`Error::Busy`] if it must be tried again.
    fn write(&self, draft: &mut BaseDraft<'_>, scope: &BaseScope<'_>) -> Result<BaseSpan, Error>;
}

//! The record of a clean stop, which lets the next daemon go on with no gap mark.
//!
//! It says that the journals lack no change from before the stop. It is written once no more changes are
//! taken, and removed before the next daemon takes any.

use std::path::Path;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, Mark, ObjectId, Timestamp};
use twinlog_replicator::state_file;

use super::State;
use crate::Error;
use crate::catalog::membership::Groups;

pub(crate) const CLEAN_STOP: &str = "clean-stop.state";

/// It is stored: add no fields.
#[derive(Serialize, Deserialize)]
pub(in crate::capture) struct CleanStop {
    /// That of the stored catalog, so that the record is not taken for another's.
    trusted_until: Timestamp,
    groups: Vec<String>,
    /// The stored catalog has every entry of the journals.
    is_catalog_current: bool,
    /// The catalog does not store these. A backup keeps one that has been emptied, so they cannot be
    /// worked out again either.
    implied: Vec<(ObjectId, Groups)>,
}

impl CleanStop {
    /// A record that cannot be written costs only a resync.
    pub(in crate::capture) fn store(&self, directory: &Path) {
        if let Err(error) = state_file::save(&directory.join(CLEAN_STOP), self) {
            tracing::warn!("{error}; the backups will resync after the next start");
        }
    }

    /// Removes the record durably. One that cannot be read counts as none.
    pub(in crate::capture) fn take(directory: &Path) -> Result<Option<Self>, Error> {
        let stored = state_file::load(&directory.join(CLEAN_STOP)).unwrap_or_default();
        state_file::remove(directory, [CLEAN_STOP])?;
        Ok(stored)
    }
}

impl State {
    /// For a directory that is about to be plain. What the journals miss from here on is missed by the stop.
    pub(in crate::capture) fn begin_downtime(&mut self, since: Timestamp) {
        self.down_since = self.is_protected().then_some(since);
    }

    /// For a tree that takes no more changes, after its last checkpoint. `None` unless it was protected until
    /// its stop.
    pub(in crate::capture) fn clean_stop(&mut self, trusted_until: Timestamp) -> Option<CleanStop> {
        let is_protected = self.is_protected();
        (is_protected || self.down_since.is_some()).then(|| CleanStop {
            trusted_until,
            groups: self.header.groups.clone(),
            is_catalog_current: is_protected && self.catalog.unsaved().is_empty(),
            implied: self.implied(),
        })
    }

    fn implied(&self) -> Vec<(ObjectId, Groups)> {
        let all = self.catalog.iter();
        let all = all.map(|(id, object)| (id, object.membership.implied_for));
        let mut implied: Vec<_> = all.filter(|&(_, groups)| groups != Groups::NONE).collect();
        implied.sort_unstable_by_key(|&(id, _)| id);
        implied
    }

    /// Goes on from the stored catalog if it can, and otherwise begins a rescan. The caller has yet to see
    /// that the tree is as that catalog says.
    pub(in crate::capture) fn resume(&mut self, stop: Option<CleanStop>) {
        let Some(stop) = stop.filter(|stop| stop.trusted_until == self.header.trusted_until) else {
            return self.begin_rescan();
        };
        self.down_since = Some(stop.trusted_until);
        // A change time that is too recent could not show a later change.
        let has_doubts = self
            .catalog
            .iter()
            .any(|(_, object)| (object.inode).is_none_or(|inode| self.header.doubts(inode.ctime)));
        if !stop.is_catalog_current || has_doubts || !self.regroup_as_at(&stop) {
            self.begin_rescan();
        }
    }

    /// False if the configuration has changed what any group knows.
    fn regroup_as_at(&mut self, stop: &CleanStop) -> bool {
        if stop.groups != self.header.groups || self.regroup_all() {
            return false;
        }
        for &(id, groups) in &stop.implied {
            self.add_implied(id, groups);
        }
        self.implied() == stop.implied
    }

    /// Any later gap is no longer one of the time in which no daemon ran.
    pub(in crate::capture) fn end_downtime(&mut self) {
        if self.down_since.take().is_some() && !self.is_rescanning() {
            self.findings.note_unbroken();
            // If a journal has lost its end meanwhile, only a new entry can show the hole.
            for journal in self.journals.all() {
                journal.append(Body::Mark(Mark::Barrier));
            }
        }
    }
}

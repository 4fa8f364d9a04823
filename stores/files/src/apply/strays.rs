//! Flags what others change on a backup while it runs. An audit then compares that, and a repair saves it.

use std::collections::{BTreeSet, HashSet};

use twinlog_journal::ObjectId;
use twinlog_replicator::{Error, Flag, FlagCause, first_few};

use super::FileReplica;
use super::inspect::{Expected, inspect};
use super::salvage::Loss;
use super::tree::ReplicaTree;
use crate::bypass::{Changes, Culprit, Effort};
use crate::change::{Kind, Link};

/// How the reason of every such flag begins.
pub(super) const TAMPERED: &str = "someone else has changed this backup's files";

impl FileReplica {
    /// Fails if the path no longer leads to the tree.
    pub(crate) fn look_for_strays(&mut self, effort: Effort) -> Result<(), Error> {
        let shared = std::sync::Arc::clone(&self.tree.shared);
        shared.check_placement()?;
        if !shared.is_recovered(self.tree.group) {
            return Ok(());
        }
        shared.search_if_due(effort);
        self.tree.take_changes();
        self.tree.orphans.save_closed();
        // Change times say nothing while the disk is ahead of the catalog.
        if self.tree.catalog.unsaved().is_empty() && !self.header.needs_copy {
            let scan = || {
                let _names = shared.names_lock.lock();
                let found = inspect(&mut self.tree, &self.stage, &Expected::default(), None);
                found.map(|found| found.flag(&mut self.tree))
            };
            (shared.monitor).scan_if_due(&mut self.last_scan, effort, scan)?;
        }
        self.tree.states.sync()
    }
}

impl ReplicaTree {
    /// Flags all that the watch has seen up to now.
    pub(super) fn take_changes(&mut self) {
        let changes = self.shared.take_changes(self.group);
        if !changes.culprits.is_empty() {
            self.flag_changes(&changes);
        }
        if let Some(since) = changes.lost_since {
            let flag = precaution("they were being changed while events were lost");
            for (id, object) in self.catalog.iter() {
                let is_recent = object.inode.is_some_and(|inode| inode.ctime >= since);
                if is_recent || self.catalog.is_unsaved(id) {
                    self.states.flag(id, &flag);
                }
            }
        }
    }

    /// To be called before an entry changes or removes a file, which may come sooner than its repair. If the
    /// file cannot be saved, the entry is applied all the same.
    pub(super) fn save_if_stray(&mut self, id: ObjectId) {
        if self.unsaved_strays.is_empty() || !self.unsaved_strays.remove(&id) {
            return;
        }
        let path = self.catalog.path(id);
        let loss = self.handle(id);
        let loss = loss.and_then(|handle| Loss::full(handle, path));
        let Some(loss) = loss.ok().filter(|loss| !self.is_saved(&loss.stat)) else {
            return;
        };
        if let Err(error) = loss.save_alone(&self.salvage) {
            let name = self.catalog.name(id);
            tracing::error!("what someone else wrote to {name} is not saved: {error}");
        }
    }

    pub(super) fn flag_as_tampered(&mut self, ids: &BTreeSet<ObjectId>, reason: String) {
        let flag = Flag {
            reason,
            cause: FlagCause::Tampering,
        };
        ids.iter().for_each(|&id| self.states.flag(id, &flag));
        self.suspects.extend(ids);
    }

    /// To be called before apply first changes an object, which would hide an earlier change from a scan.
    pub(super) fn check_before_change(&mut self, id: ObjectId) {
        if !self.states.diverts(id) && self.was_changed_by_others(id) {
            let reason = format!("{TAMPERED}: {}", self.catalog.name(id));
            self.flag_as_tampered(&[id].into(), reason);
        }
    }

    /// Writing to a pipe or a device sends the events of a change, even on a read-only mount. Such an
    /// object has no content, so its ctime shows any real change, unless apply has just moved that too.
    fn was_only_used(&self, id: ObjectId) -> bool {
        let is_stream = |kind| matches!(kind, Kind::Fifo | Kind::CharDevice | Kind::BlockDevice);
        self.catalog.kind(id).is_some_and(is_stream)
            && !self.catalog.is_unsaved(id)
            && (self.stat(id)).is_ok_and(|stat| !self.looks_changed(id, &stat))
    }

    /// An object that is spilled is the operator's to change.
    fn flag_changes(&mut self, changes: &Changes) {
        let by_inode = self.catalog.by_inode();
        let mut names: HashSet<Link> = (changes.names.iter())
            .filter_map(|(directory, name)| Some(Link::new(*by_inode.get(directory)?, name)))
            .collect();
        let mut changed: BTreeSet<ObjectId> = (changes.objects.iter())
            .filter_map(|key| by_inode.get(key).copied())
            .filter(|&id| self.carries(id) && !self.was_only_used(id))
            .collect();
        for (id, object) in self.catalog.iter() {
            for link in &object.links {
                if !names.is_empty() && names.remove(link) && !self.states.diverts(id) {
                    changed.extend([id, link.parent]);
                }
            }
        }
        // The rest are names that no object of this group has.
        names.retain(|link| self.answers_for(link) || self.carries(link.parent));
        changed.extend(names.iter().map(|link| link.parent));
        changed.retain(|&id| !self.states.diverts(id));
        let written = changes.objects.iter().filter_map(|key| by_inode.get(key));
        let written = written.filter(|id| changed.contains(id) && self.catalog.is_file(**id));
        self.unsaved_strays.extend(written);
        if !changed.is_empty() {
            let describe = |culprit: &Culprit| match by_inode.get(&culprit.object) {
                Some(&id) => culprit.describe(self.catalog.path(id)),
                None => format!("a file was changed by {}", culprit.process),
            };
            let changed_by = first_few(changes.culprits.iter().map(describe));
            let reason = format!(
                "{TAMPERED}: {changed_by}. A repair saves what it wrote; see `twinlog saved`"
            );
            self.flag_as_tampered(&changed, reason);
        }
    }
}

/// Has an audit look at objects which may be fine.
pub(super) fn precaution(reason: &str) -> Flag {
    Flag {
        reason: reason.into(),
        cause: FlagCause::Precaution,
    }
}

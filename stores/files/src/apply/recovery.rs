//! Makes the disk match the catalog again: after a stop, an error, a copy or an audit.
//!
//! Reconciling deletes what the catalog does not know, so an inspection first saves what others have put
//! there. The phase `Reconciling` is stored before anything is moved, and stays until all is in place.

use std::sync::Arc;

use twinlog_journal::Timestamp;
use twinlog_replicator::{Backlog, DeleteGuard, Error};

use super::inspect::{Expected, Inspection, inspect};
use super::last_run::LastRun;
use super::reconcile::reconcile;
use super::replay::Replay;
use super::strays::precaution;
use super::tree::ReplicaTree;
use super::{EVERYTHING, FileReplica, Phase};
use crate::catalog::Catalog;
use crate::catalog::membership::Groups;
use crate::disk::file_time_now;

/// What a rebuild replays.
#[derive(Clone, Copy)]
enum Rebuild<'a> {
    NamesOnly,
    WithBacklog(&'a Backlog),
    /// The objects that it writes are also flagged for an audit.
    AfterKill(&'a Backlog),
}

impl FileReplica {
    pub(crate) fn recover_from(&mut self, backlog: &Backlog) -> Result<(), Error> {
        self.tree.workers.reset();
        let shared = Arc::clone(&self.tree.shared);
        match shared.check_placement() {
            Err(crate::Error::Unfenced(_)) => {}
            other => other?,
        }
        let _names = shared.names_lock.lock();
        self.tree.handles.forget_all();
        self.stage.forget();
        self.touch_logs.drop_all();
        self.staged = None;
        self.is_regrouping = false;
        // First, so that there are never two in memory. Nothing is applied until a recovery has succeeded.
        self.tree.catalog = Catalog::default();
        if let Some((header, catalog)) = self.file.load()? {
            self.header = header;
            self.tree.catalog = catalog;
            self.tree.unswept = self.header.unswept.clone();
        }
        self.tree.publish();
        shared.set_recovered(self.tree.group, self.header.phase == Phase::Resting);

        let phase = self.header.phase;
        let idle_since = self.header.last_run.idle_since();
        let expected = match phase {
            Phase::Resting => Some(Expected::default()),
            Phase::Applying => Some(Expected::from_backlog(backlog, &self.header)?),
            Phase::Reconciling => idle_since.map(Expected::anything_before),
        };
        let mut rebuilds = phase != Phase::Resting || self.has_patches();
        let is_first = !self.recovered;
        let mut has_changes = false;
        let looked_at = self.adopted_at.take().unwrap_or_else(file_time_now);
        if let Some(expected) = &expected {
            let found = inspect(&mut self.tree, &self.stage, expected, None)?;
            has_changes = !found.changed.is_empty();
            rebuilds |= has_changes
                && self.tree.states.repairs_unasked()
                && found.check_guard(&self.tree, DeleteGuard::On).is_ok();
            if rebuilds {
                self.save_and_flag(found, expected, DeleteGuard::On)?;
            } else {
                found.flag(&mut self.tree);
            }
        }
        self.header.last_run = LastRun::begin();
        self.recovered = true;
        // After an error or someone else's change, apply may be stuck at its next entry. Later entries may delete
        // what is in its way, so the rebuild takes in the whole backlog.
        if !is_first || has_changes {
            self.header.high_water = EVERYTHING;
        }
        if rebuilds {
            let source = if is_first && phase == Phase::Applying {
                Rebuild::AfterKill(backlog)
            } else {
                Rebuild::WithBacklog(backlog)
            };
            self.rebuild(source, looked_at)?;
        } else {
            self.store(phase)?;
        }
        if is_first {
            shared.find_silent_writers();
        }
        shared.set_recovered(self.tree.group, true);
        twinlog_replicator::memory::give_back();
        Ok(())
    }

    /// Saves what others have added or rewritten, and flags it. To be called before a reconciliation, which
    /// deletes what it does not know.
    pub(crate) fn save_and_flag(
        &mut self,
        mut found: Inspection,
        expected: &Expected,
        guard: DeleteGuard,
    ) -> Result<(), Error> {
        if found.extraneous > 0 || found.has_rewritten {
            let saving = inspect(&mut self.tree, &self.stage, expected, Some(guard))?;
            found = Inspection {
                changed: found.changed,
                ..saving
            };
        }
        self.header.spared.append(&mut found.spared);
        found.flag(&mut self.tree);
        Ok(())
    }

    /// A stop or a pause waits for this, because meanwhile the tree is torn.
    fn rebuild(&mut self, source: Rebuild<'_>, looked_at: Timestamp) -> Result<(), Error> {
        self.store(Phase::Reconciling)?;
        self.install_patches()?;
        let Self { tree, header, .. } = self;
        let mut replay = None;
        if let Rebuild::WithBacklog(backlog) | Rebuild::AfterKill(backlog) = source
            && !header.needs_copy
        {
            let planned = Replay::plan(tree, backlog, header)?;
            planned.make_room(tree, &header.spared, looked_at)?;
            planned.run_on_files(tree, &mut self.stage)?;
            replay = Some(planned);
        }
        let birth = |id| replay.as_ref()?.birth(id);
        let describe = |id| birth(id).or(header.pending.get(&id));
        let leftovers = reconcile(tree, &mut self.stage, &header.spared, looked_at, describe)?;
        let mut through = self.header.position;
        if let Some(replay) = replay {
            replay.run_on_others(&self.tree)?;
            if let Rebuild::AfterKill(_) = source {
                let flag = precaution("they were being changed at an unclean stop");
                for &id in &replay.edited {
                    self.tree.states.flag(id, &flag);
                }
            }
            through = replay.through;
            self.header.needs_copy = replay.has_misfit;
        }
        if leftovers.has_originals {
            // Until their copies are in the stored catalog, a recovery goes by these.
            let changed = self.tree.catalog.unsaved().clone();
            self.tree.restore_directory_mtimes()?;
            self.record(through, Phase::Reconciling)?;
            self.tree.catalog.unsaved().extend(changed);
        }
        leftovers.remove(&self.tree)?;
        self.stage.remove()?;
        let ReplicaTree { saved, shared, .. } = &mut self.tree;
        saved.retain(|&key, _| shared.holders(key) != Groups::NONE);
        self.tree.restore_directory_mtimes()?;
        self.tree.publish();
        self.record(through, Phase::Resting)
    }

    /// Gives every object that is on the disk its names, and holds the rest. The tree must be at
    /// rest. The inner error is the delete guard's, and leaves all as it was.
    pub(crate) fn tidy(&mut self, guard: DeleteGuard) -> Result<Result<(), Error>, Error> {
        let shared = Arc::clone(&self.tree.shared);
        let _names = shared.names_lock.lock();
        let looked_at = file_time_now();
        let found = self.inspect_at_rest()?;
        if let Err(refusal) = found.check_guard(&self.tree, guard) {
            return Ok(Err(refusal));
        }
        self.save_and_flag(found, &Expected::default(), guard)?;
        self.touch_logs.drop_all();
        self.header.high_water = self.header.position;
        self.rebuild(Rebuild::NamesOnly, looked_at).map(Ok)
    }

    /// Finds what others have changed, in a tree that apply has not touched since its last checkpoint.
    pub(crate) fn inspect_at_rest(&mut self) -> Result<Inspection, Error> {
        inspect(&mut self.tree, &self.stage, &Expected::default(), None)
    }
}

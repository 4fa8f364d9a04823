//! The thread that surveys the tree, has the mount looked after, and takes checkpoints.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use twinlog_journal::Mark;
use twinlog_replicator::{
    Action, Alarm, CaptureContext, Code, GroupIndex, JournalingCommand, JournalingErrors, Listed,
    ObjectState, StoreCondition, first_few,
};

use super::bypasses::{Bypasses, WHOLE_TREE};
use super::checkpoints::{Checkpoints, DiskHealth};
use super::mount::Mounted;
use super::placement::PlacementCheck;
use super::state::CLOCK_TICK_NANOS;
use super::stranded::{self, StrandedNotice, Users};
use super::tree::Tree;
use crate::Error;
use crate::bypass::{self, Effort};
use crate::catalog_file::CatalogFile;
use crate::disk::{fence, identity};
use crate::error::Context;

const ROUND: Duration = Duration::from_millis(500);
/// After a crash, all that changed in about this long is copied again.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(10);

const POLL: Duration = Duration::from_millis(10);

/// The mount, and the watch for ways around it.
pub(super) struct Live {
    pub(super) mounted: Mounted,
    pub(super) bypasses: Bypasses,
    /// The last daemon has left the mount.
    pub(super) is_inherited: bool,
}

pub(super) struct Keeper {
    tree: Arc<Tree>,
    /// Absent with snapshots.
    live: Option<Live>,
    placement: PlacementCheck,
    /// Held for each round of work.
    checkpoints: Mutex<Checkpoints>,
    disk: Arc<DiskHealth>,
    stopping: AtomicBool,
    /// Stores to mappings may have been cut off by the fence.
    has_unflushed: AtomicBool,
    unflushed: Alarm,
    unreadable: Alarm,
    unrecorded: Alarm,
    errors: JournalingErrors,
    /// When journaling errors may next be looked for.
    review_at: Mutex<Instant>,
}

impl Keeper {
    /// `file` is in `state_directory`.
    pub(super) fn start(
        tree: &Arc<Tree>,
        live: Option<Live>,
        file: CatalogFile,
        state_directory: &Path,
        contexts: &[CaptureContext],
    ) -> Arc<Self> {
        let problems = &contexts[tree.journals.rules.steward().get()].problems;
        let disk = DiskHealth::new(problems);
        let keeper = Arc::new(Self {
            tree: Arc::clone(tree),
            live,
            placement: PlacementCheck::new(problems),
            checkpoints: Mutex::new(Checkpoints::new(file, Arc::clone(&disk))),
            disk,
            stopping: AtomicBool::new(false),
            has_unflushed: AtomicBool::new(false),
            unflushed: problems.alarm(Code::Unprotected),
            unreadable: problems.alarm(Code::Unprotected),
            unrecorded: problems.alarm(Code::CheckpointFailed),
            errors: JournalingErrors::new(contexts.iter().map(|context| &context.problems)),
            review_at: Mutex::new(Instant::now()),
        });
        let Some(live) = &keeper.live else {
            return keeper;
        };
        // So that the first `status` already names them. After a restart that could wait for a process which
        // waits for another kept mount, and that one is served only once this returns.
        if !live.is_inherited {
            live.bypasses.find_holders();
        }
        keeper.placement.check_namespace(tree);
        let worker = Arc::clone(&keeper);
        let state_directory = state_directory.to_owned();
        let mut stranded = StrandedNotice::new(problems);
        std::thread::spawn(move || {
            let tree = &worker.tree;
            if let Err(error) = stranded::record_mount(&state_directory, tree.mount_device()) {
                tracing::warn!("{error}");
            }
            while !worker.is_stopping() {
                stranded.review(&tree.claim.path, &state_directory);
                worker.round();
                std::thread::sleep(ROUND);
            }
        });
        keeper
    }

    pub(super) fn settle(&self) -> bool {
        let Some(live) = &self.live else {
            return true;
        };
        let is_protected = || self.tree.state.lock().is_protected();
        if !(self.check_mount()
            && self.placement.is_uncovered(&self.tree, &live.mounted)
            && !self.has_unflushed.load(Ordering::Relaxed)
            && self.tree.flush_mappings()
            && is_protected())
        {
            return false;
        }
        (live.bypasses).look(&live.mounted, Effort::Complete, || self.is_stopping());
        is_protected()
    }

    /// Before a comparison, so that a change which has just gone around the mount is not taken for rot.
    pub(super) fn take_changes(&self) {
        if let Some(live) = &self.live {
            live.bypasses.take_changes(&live.mounted);
        }
    }

    /// With snapshots, it brings the catalog up to date.
    pub(super) fn take_snapshot(&self) -> Result<(), Error> {
        if self.live.is_some() {
            return Ok(());
        }
        identity::require_at(&self.tree.claim.path, self.tree.handles.root())?;
        let mut checkpoints = self.checkpoints.lock();
        if self.is_stopping() {
            return Ok(());
        }
        self.tree.state.lock().begin_survey_at(Mark::Barrier);
        self.survey()?;
        self.review();
        if self.is_stopping() {
            Ok(())
        } else {
            checkpoints.take(&self.tree)
        }
    }

    pub(super) fn until_surveyed(&self) -> Result<(), twinlog_replicator::Error> {
        while self.tree.state.lock().is_surveying() {
            if self.is_stopping() || !self.check_mount() {
                return Err(twinlog_replicator::Error::Unavailable(
                    "the primary's files are not being captured; run `twinlog status`".into(),
                ));
            }
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    pub(super) fn execute(
        &self,
        group: GroupIndex,
        order: &JournalingCommand,
    ) -> Result<Vec<Listed>, twinlog_replicator::Error> {
        if matches!(order.action, Action::Deploy | Action::Repair)
            && !self.tree.journals.rules.reads_names()
        {
            return Ok(Vec::new());
        }
        if order.action != Action::Repair {
            self.take_snapshot()?;
        }
        self.until_surveyed()?;
        let changed = self
            .tree
            .execute(group, order)
            .context("change the journaling in", &self.tree.claim.path)?;
        if !order.dry_run && !changed.is_empty() && !self.is_stopping() {
            self.checkpoints.lock().take(&self.tree)?;
            self.review();
        }
        Ok(changed)
    }

    fn review(&self) {
        let rules = &self.tree.journals.rules;
        let began = Instant::now();
        let mut review_at = self.review_at.lock();
        if rules.has_entry_groups() {
            let errors = self.tree.listed(|name, journaling| {
                rules.standing(journaling, name).state == ObjectState::JournalingError
            });
            // Errors also end as their objects are deleted.
            self.tree.state.lock().needs_review |= !errors.is_empty();
            self.errors.show(rules, &errors);
            *review_at = Instant::now() + began.elapsed() * 10;
        }
    }

    fn is_mounted(&self) -> bool {
        (self.live.as_ref()).is_some_and(|live| live.mounted.is_in_place())
    }

    /// What can still write if the plain directory is fenced, in words.
    fn holders(&self) -> Vec<String> {
        let inodes = Arc::downgrade(&self.tree);
        bypass::find_holders(&self.tree.claim, self.tree.handles.root(), &inodes).all
    }

    pub(super) fn condition(&self) -> StoreCondition {
        if self.disk.sync(&self.tree).is_err() {
            StoreCondition::Failed
        } else if self.live.is_none() || self.is_mounted() {
            StoreCondition::Working
        } else if self.holders().is_empty() {
            StoreCondition::Failed
        } else {
            StoreCondition::OutOfReach
        }
    }

    pub(super) fn set_fenced(&self, is_fenced: bool) -> Result<(), twinlog_replicator::Error> {
        let path = &self.tree.claim.path;
        // The fence goes up whatever fails. A switchover sees the alarm, and is undone.
        if is_fenced && !self.tree.flush_mappings() {
            self.has_unflushed.store(true, Ordering::Relaxed);
            self.unflushed.raise_about(
                WHOLE_TREE,
                format!(
                    "stores to mapped files in {} could not be written before the fence; stop the \
                     processes that map them, and check the disk",
                    path.display()
                ),
            );
        } else if !is_fenced {
            self.has_unflushed.store(false, Ordering::Relaxed);
            self.unflushed.clear();
        }
        self.tree.set_fenced(is_fenced);
        if self.is_mounted() {
            return Ok(());
        } else if !is_fenced {
            return Ok(fence::lift(path)?);
        }
        fence::raise(path)?;
        match first_few(self.holders()) {
            all if all.is_empty() => Ok(()),
            all => Err(twinlog_replicator::Error::Refused(format!(
                "{} cannot be fenced, because {all}; end that first",
                path.display()
            ))),
        }
    }

    pub(super) fn stop(&self) -> Result<(), Error> {
        // Each group that shares the tree asks for this.
        let was_stopping = self.stopping.swap(true, Ordering::Relaxed);
        let mut checkpoints = self.checkpoints.lock();
        if was_stopping {
            return Ok(());
        }
        let tree = &self.tree;
        let mut recorded = Ok(());
        if let Some(live) = self.live.as_ref().filter(|_| self.check_mount()) {
            tree.flush_mappings();
            if !tree.awaits_restart() && !tree.is_fenced() {
                self.cut_off_users(&live.mounted);
            }
            // Lets the clock move on, so that the last changes do not look recent at the next start.
            std::thread::sleep(Duration::from_nanos(CLOCK_TICK_NANOS as u64));
            live.bypasses.take_changes(&live.mounted);
            recorded = checkpoints.take(tree);
        }
        checkpoints.file.close();
        // Whatever changes from here on is newer than the checkpoint, so the next survey finds it.
        let stopped = match self.live.as_ref().map(|live| &live.mounted) {
            None => Ok(()),
            // It is served until the process ends.
            Some(_) if tree.awaits_restart() => return Ok(()),
            // A handover relies on the checkpoint.
            Some(mounted) if tree.is_fenced() => {
                mounted.give_way(tree.handles.root()).and(recorded)
            }
            Some(mounted) => {
                if let Err(error) = recorded {
                    tracing::warn!("{error}; the next start copies recent changes again");
                }
                mounted.detach()
            }
        };
        tree.claim.release();
        stopped
    }

    /// Once the daemon is gone, the kernel would go on taking stores to the pages that it has, and could
    /// never write them. So those are written and dropped now, and none is read again: a later store faults.
    fn cut_off_users(&self, mounted: &Mounted) {
        let device = self.tree.mount_device();
        let users = Users::find(|hold| hold.device == device);
        let Some(advice) = users.advice(&self.tree.claim.path) else {
            return;
        };
        tracing::warn!("{advice}");
        let written = users
            .objects
            .iter()
            .filter(|(_, is_writable)| **is_writable);
        self.tree.kernel.lock().revoked = written.map(|(&id, _)| id).collect();
        for (&id, &is_writable) in &users.objects {
            if is_writable {
                mounted.invalidate(id);
            } else {
                // No other file can then be opened from this directory.
                mounted.invalidate_attributes(id);
            }
        }
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    fn round(&self) {
        let mut checkpoints = self.checkpoints.lock();
        let Some(Live {
            mounted, bypasses, ..
        }) = (self.live.as_ref()).filter(|_| !self.is_stopping() && self.check_mount())
        else {
            return;
        };
        self.placement.is_uncovered(&self.tree, mounted);
        self.placement.check_namespace(&self.tree);
        bypasses.look(mounted, Effort::Paced, || self.is_stopping());
        let (protected, surveying) = {
            let state = self.tree.state.lock();
            (state.is_protected(), state.is_surveying())
        };
        let survey = surveying || (!protected && bypasses.is_survey_due());
        if survey {
            if !surveying {
                bypasses.begin_survey();
            }
            match self.survey() {
                Ok(()) => self.unreadable.clear(),
                Err(error) => self.unreadable.raise_about(
                    WHOLE_TREE,
                    format!("{error}; the backup waits until that can be read"),
                ),
            }
        }
        self.tree
            .survival
            .iter()
            .for_each(|survival| survival.bag.sweep());
        let may_review = *self.review_at.lock() <= Instant::now();
        if may_review && std::mem::take(&mut self.tree.state.lock().needs_review) {
            self.review();
        }
        let due = survey || checkpoints.last.elapsed() >= CHECKPOINT_EVERY;
        if due && !self.is_stopping() && !self.tree.state.lock().catalog.unsaved().is_empty() {
            // A checkpoint vouches for the time up to now.
            bypasses.take_changes(mounted);
            match checkpoints.take(&self.tree) {
                // That has an alarm of its own.
                Ok(()) | Err(Error::DiskFailed { .. }) => self.unrecorded.clear(),
                Err(error) => self.unrecorded.raise(format!(
                    "{error}. Nothing is lost, but a restart would copy more; check the space in \
                     state_dir"
                )),
            }
        }
    }

    fn check_mount(&self) -> bool {
        (self.live.as_ref())
            .is_none_or(|live| self.placement.is_in_place(&self.tree, &live.mounted))
    }

    /// With snapshots there is no mount to go around, and all that matters is which ctimes prove nothing.
    fn find_holders(&self) {
        match &self.live {
            Some(live) => {
                live.bypasses.find_holders();
                live.bypasses.take_changes(&live.mounted);
            }
            None => {
                let inodes = Arc::downgrade(&self.tree);
                let found =
                    bypass::find_holders(&self.tree.claim, self.tree.handles.root(), &inodes);
                let written = found.written_silently.iter().map(|key| key.number);
                self.tree.state.lock().doubt(written);
            }
        }
    }

    /// A writer that ends before the survey begins is covered by it. Any other is seen before or
    /// after it, and calls for one more.
    fn survey(&self) -> Result<(), Error> {
        let tree = &*self.tree;
        self.find_holders();
        let mut has_missed = false;
        let changed = loop {
            has_missed |= tree.list_unlisted(|| self.is_stopping())?;
            if self.is_stopping() {
                return Ok(());
            }
            self.find_holders();
            let _no_change_half_done = tree.names.write();
            if let Some(changed) = tree.state.lock().finish_survey(has_missed) {
                tree.handles.forget_all();
                break changed;
            }
        };
        if let Some(live) = &self.live {
            let cached = changed.into_iter().filter(|&id| tree.is_remembered(id));
            cached.for_each(|id| live.mounted.invalidate(id));
            live.bypasses.end_survey();
        }
        crate::memory::give_back();
        Ok(())
    }
}

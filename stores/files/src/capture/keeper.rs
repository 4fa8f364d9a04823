//! The thread that surveys the tree, watches for ways around the mount, and takes checkpoints.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use twinlog_journal::Mark;
use twinlog_replicator::{
    Action, Alarm, Code, GroupIndex, JournalingErrors, Listed, ObjectState, Order, Outlet,
    StoreCondition, first_few,
};

use super::checkpoints::Checkpoints;
use super::mount::Mounted;
use super::processes;
use super::state::CLOCK_TICK_NANOS;
use super::tree::Tree;
use crate::Error;

use crate::disk::fence;
use crate::error::Context;

const ROUND: Duration = Duration::from_millis(500);
/// After a crash, all that changed in about this long is copied again.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(10);

const WHOLE_TREE: Option<&str> = Some("file:.");
const POLL: Duration = Duration::from_millis(10);

pub(super) struct Keeper {
    tree: Arc<Tree>,
    /// Absent with snapshots.
    mounted: Option<Mounted>,
    /// Held for each round of work.
    checkpoints: Mutex<Checkpoints>,
    stopping: AtomicBool,
    bypassed: Alarm,
    unreadable: Alarm,
    unmounted: Alarm,
    unrecorded: Alarm,
    errors: JournalingErrors,
    /// When journaling errors may next be looked for.
    review_at: Mutex<Instant>,
}

impl Keeper {
    pub(super) fn start(
        tree: &Arc<Tree>,
        mounted: Option<Mounted>,
        is_inherited: bool,
        checkpoints: Checkpoints,
        outlets: &[Outlet],
    ) -> Arc<Self> {
        let problems = &outlets[tree.journals.rules.steward().get()].problems;
        let keeper = Arc::new(Self {
            tree: Arc::clone(tree),
            mounted,
            checkpoints: Mutex::new(checkpoints),
            stopping: AtomicBool::new(false),
            bypassed: problems.alarm(Code::Unprotected),
            unreadable: problems.alarm(Code::Unprotected),
            unmounted: problems.alarm(Code::Unprotected),
            unrecorded: problems.alarm(Code::CheckpointFailed),
            errors: JournalingErrors::new(outlets),
            review_at: Mutex::new(Instant::now()),
        });
        if keeper.mounted.is_none() {
            return keeper;
        }
        // So that the first `status` already names them. After a restart that could wait for a process which
        // waits for another kept mount, and that one is served only once this returns.
        if !is_inherited {
            keeper.find_bypasses();
        }
        let worker = Arc::clone(&keeper);
        std::thread::spawn(move || {
            while worker.round() {
                std::thread::sleep(ROUND);
            }
        });
        keeper
    }

    pub(super) fn settle(&self) -> bool {
        self.mounted.is_none()
            || (self.check_mount()
                && self.tree.flush_mappings()
                && self.tree.state.lock().is_protected())
    }

    /// With snapshots, it brings the catalog up to date.
    pub(super) fn take_snapshot(&self) -> Result<(), Error> {
        if self.mounted.is_some() {
            return Ok(());
        }
        let mut checkpoints = self.checkpoints.lock();
        if self.is_stopping() {
            return Ok(());
        }
        self.tree.state.lock().begin_survey_at(Mark::Barrier);
        self.survey()?;
        self.review();
        match self.is_stopping() {
            true => Ok(()),
            false => checkpoints.take(&self.tree),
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

    pub(super) fn obey(
        &self,
        group: GroupIndex,
        order: &Order,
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
            .obey(group, order)
            .context("change the journaling in", &self.tree.claim.path)?;
        if !order.dry_run && !changed.is_empty() && !self.is_stopping() {
            self.checkpoints.lock().take(&self.tree)?;
            self.review();
        }
        Ok(changed)
    }

    fn review(&self) {
        let (rules, began) = (&self.tree.journals.rules, Instant::now());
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

    pub(super) fn condition(&self) -> StoreCondition {
        let (is_mounted, root) = (
            self.mounted.as_ref().is_none_or(Mounted::is_in_place),
            self.tree.handles.root(),
        );
        match (root.sync_file_system(), is_mounted) {
            (Ok(()), true) => StoreCondition::Working,
            (Ok(()), false)
                if !processes::bypasses(&self.tree.claim, root)
                    .holders
                    .is_empty() =>
            {
                StoreCondition::OutOfReach
            }
            _ => StoreCondition::Failed,
        }
    }

    pub(super) fn set_fenced(&self, is_fenced: bool) -> Result<(), twinlog_replicator::Error> {
        let (tree, path) = (&self.tree, &self.tree.claim.path);
        if is_fenced {
            tree.flush_mappings();
        }
        tree.set_fenced(is_fenced);
        if self.mounted.as_ref().is_some_and(Mounted::is_in_place) {
            return Ok(());
        } else if !is_fenced {
            return Ok(fence::lift(path)?);
        }
        fence::raise(path)?;
        match first_few(processes::bypasses(&tree.claim, tree.handles.root()).holders) {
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
        let (tree, mut recorded) = (&self.tree, Ok(()));
        if self.mounted.is_some() && self.check_mount() {
            tree.flush_mappings();
            // Lets the clock move on, so that the last changes do not look recent at the next start.
            std::thread::sleep(Duration::from_nanos(CLOCK_TICK_NANOS as u64));
            recorded = checkpoints.take(tree);
        }
        checkpoints.file.close();
        // Whatever changes from here on is newer than the checkpoint, so the next survey finds it.
        let stopped = match &self.mounted {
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

    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// False once capture has stopped.
    fn round(&self) -> bool {
        let mut checkpoints = self.checkpoints.lock();
        if self.is_stopping() || !self.check_mount() {
            return !self.is_stopping();
        }
        let (protected, surveying) = {
            let state = self.tree.state.lock();
            (state.is_protected(), state.is_surveying())
        };
        let survey = surveying || (!protected && !self.find_bypasses());
        if survey {
            if !surveying {
                self.tree.state.lock().begin_survey();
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
            match checkpoints.take(&self.tree) {
                Ok(()) => self.unrecorded.clear(),
                Err(error) => self.unrecorded.raise(format!(
                    "{error}. Nothing is lost, but a restart would copy more; check the space in \
                     state_dir"
                )),
            }
        }
        true
    }

    /// While the mount is out of place, changes can go around it.
    fn check_mount(&self) -> bool {
        let in_place = self.mounted.as_ref().is_none_or(Mounted::is_in_place);
        if in_place {
            self.unmounted.clear();
        } else {
            let mut state = self.tree.state.lock();
            if !state.is_surveying() {
                state.begin_survey();
            }
            self.unmounted.raise_about(
                WHOLE_TREE,
                format!(
                    "twinlog's mount on {} was removed or covered, so changes are not captured; \
                     restart the daemon",
                    self.tree.claim.path.display()
                ),
            );
        }
        in_place
    }

    fn find_bypasses(&self) -> bool {
        let bypasses = processes::bypasses(&self.tree.claim, self.tree.handles.root());
        let (found, has_mappings) = (bypasses.holders, !bypasses.mapped.is_empty());
        self.tree.state.lock().doubt(bypasses.mapped);
        if self.mounted.is_none() {
            return has_mappings;
        }
        if !found.is_empty() {
            self.bypassed.raise_about(
                WHOLE_TREE,
                format!(
                    "{} can be changed unseen, by a way that is older than twinlog's mount: {}. \
                     Restart or remove that (in a shell, `cd \"$PWD\"` will do); what it changed \
                     is then copied. Until then its locks and appends do not meet those of other \
                     processes",
                    self.tree.claim.path.display(),
                    first_few(found.iter().cloned())
                ),
            );
        }
        !found.is_empty()
    }

    /// A writer that ends before the survey begins is covered by it. Any other is seen before or
    /// after it, and calls for one more.
    fn survey(&self) -> Result<(), Error> {
        let tree = &*self.tree;
        let mut bypassed = self.find_bypasses();
        let changed = loop {
            bypassed |= tree.list_unlisted(|| self.is_stopping())?;
            if self.is_stopping() {
                return Ok(());
            }
            bypassed |= self.find_bypasses();
            if !bypassed {
                self.bypassed.clear();
            }
            let _no_change_half_done = tree.names.write();
            if let Some(changed) = tree.state.lock().finish_survey(bypassed) {
                tree.handles.forget_all();
                break changed;
            }
        };
        let cached = changed.into_iter().filter(|&id| tree.is_remembered(id));
        if let Some(mounted) = &self.mounted {
            cached.for_each(|id| mounted.invalidate(id));
        }
        crate::memory::give_back();
        Ok(())
    }
}

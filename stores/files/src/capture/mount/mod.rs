//! Capture by a FUSE mount over the directory, which journals each change as it makes it.
//!
//! A thread looks after it. Twice a second that checks that the mount is in place, looks for changes that
//! have gone around it, rescans the tree if there were any, gives a heartbeat, and takes a checkpoint if one is due.

pub(super) mod bypasses;
mod flags;
mod placement;
mod session;
mod stop;
pub(super) mod stranded;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use twinlog_journal::Timestamp;
use twinlog_replicator::{Alarm, Code, HEARTBEAT_EVERY, StoreCondition, StoreKind};

use self::bypasses::{Bypasses, WHOLE_TREE};
use self::placement::PlacementCheck;
use self::session::Mounted;
use self::stranded::StrandedNotice;
use super::StoredCatalog;
use super::checkpointer::Checkpointer;
use super::handoff::KeptMount;
use super::method::CaptureMethod;
use super::scanner::Scanner;
use crate::Error;
use crate::bypass::Effort;
use crate::capture::notification::Notification;
use crate::capture::tree::CapturedTree;

/// After a crash, all that changed in about this long is copied again.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(10);
/// How long an open, a write and a close in a row are given to end, when the mount comes or goes among them.
const LAST_CALLS: Duration = Duration::from_millis(50);
/// How long calls wait at a start for proof that nothing has changed. A tree that takes longer is rescanned
/// while the application runs.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct MountCapture {
    scanner: Arc<Scanner>,
    tree: Arc<CapturedTree>,
    mounted: Mounted,
    bypasses: Bypasses,
    placement: PlacementCheck,
    state_directory: PathBuf,
    /// Stores to mappings may have been cut off by the fence.
    has_unflushed: AtomicBool,
    unflushed: Alarm,
    unreadable: Alarm,
    unrecorded: Alarm,
}

impl MountCapture {
    /// Mounts, or serves the mount that the last daemon has left.
    pub(super) fn start(
        scanner: &Arc<Scanner>,
        bypasses: Bypasses,
        kept_mount: Option<KeptMount>,
        stored: StoredCatalog,
        state_directory: &Path,
    ) -> Result<Arc<Self>, Error> {
        let tree = &scanner.tree;
        let problems = tree.journals.problems();
        let is_kept = kept_mount.is_some();
        // A mount or a fence has covered the directory throughout, so only a way around can have changed it.
        let was_covered = is_kept || stored == StoredCatalog::Exact;
        if was_covered && !tree.state.lock().is_rescanning() {
            bypasses.owe_scan();
        }
        let mounted = match kept_mount {
            // A search for holders could wait for a process which waits for another kept mount, and that one is
            // served only once this returns.
            Some(kept_mount) => Mounted::resume(tree, kept_mount)?,
            None => {
                let mounted = Mounted::over(tree, || {
                    if !was_covered {
                        check_plain_directory(tree, &bypasses);
                    }
                })?;
                // The first `status` already names them. Their stores need not have moved any change time.
                if bypasses.find_holders() && !was_covered {
                    tree.state.lock().ensure_rescan();
                }
                mounted
            }
        };
        tree.state.lock().end_downtime();
        let capture = Arc::new(Self {
            scanner: Arc::clone(scanner),
            tree: Arc::clone(tree),
            mounted,
            bypasses,
            placement: PlacementCheck::new(problems),
            state_directory: state_directory.to_owned(),
            has_unflushed: AtomicBool::new(false),
            unflushed: problems.alarm(Code::Unprotected),
            unreadable: problems.alarm(Code::Unprotected),
            unrecorded: problems.alarm(Code::CheckpointFailed),
        });
        capture.placement.check_namespace(tree);
        let worker = Arc::clone(&capture);
        std::thread::spawn(move || {
            if is_kept {
                worker.bypasses.find_holders();
            }
            worker.run();
        });
        Ok(capture)
    }

    fn run(&self) {
        let state_directory = &self.state_directory;
        let mut stranded = StrandedNotice::new(self.tree.journals.problems());
        if let Err(error) = stranded::record_mount(state_directory, self.tree.mount_device()) {
            tracing::warn!("{error}");
        }
        while !self.scanner.is_stopping() {
            stranded.review(&self.tree.dir_lock.path, state_directory);
            self.round();
            std::thread::sleep(HEARTBEAT_EVERY);
        }
    }

    /// An object that is on its way from one group to another is in neither's journal.
    fn has_no_half_move(&self) -> bool {
        self.tree.names.try_read_for(HEARTBEAT_EVERY).is_some()
    }

    fn round(&self) {
        let Self { scanner, tree, .. } = self;
        let mut checkpointer = scanner.checkpointer.lock();
        if scanner.is_stopping() || !self.is_working() {
            return;
        }
        let began = Timestamp::now();
        let is_uncovered = self.placement.is_uncovered(tree, &self.mounted);
        let is_seen = self.placement.check_namespace(tree);
        self.look_for_bypasses(Effort::Paced);
        let has_rescanned = self.rescan_if_due();
        if is_uncovered && is_seen && self.has_no_half_move() && tree.state.lock().is_protected() {
            for context in &tree.journals.contexts {
                context.heartbeats.beat(StoreKind::Files, began);
            }
        }
        if let Some(handoff) = &tree.handoff {
            handoff.unlinked.sweep();
        }
        scanner.review_if_due();
        let is_due = has_rescanned || checkpointer.last.elapsed() >= CHECKPOINT_EVERY;
        if is_due && !scanner.is_stopping() && !tree.state.lock().catalog.unsaved().is_empty() {
            // A checkpoint vouches for the time up to now.
            self.take_changes();
            match checkpointer.take(tree) {
                // That has an alarm of its own.
                Ok(()) | Err(Error::DiskFailed { .. }) => self.unrecorded.clear(),
                Err(error) => self.unrecorded.raise(format!(
                    "{error}. Nothing is lost, but a restart would copy more; check the space in \
                     state_dir"
                )),
            }
        }
    }

    /// False if none was.
    fn rescan_if_due(&self) -> bool {
        let state = self.tree.state.lock();
        let is_protected = state.is_protected();
        let has_begun = state.is_rescanning();
        drop(state);
        if !has_begun {
            if is_protected || !self.bypasses.is_rescan_due() {
                return false;
            }
            self.bypasses.begin_rescan();
        }
        let changed = self.scanner.rescan(|| {
            self.bypasses.find_holders();
            self.take_changes();
        });
        match changed {
            Ok(Some(changed)) => {
                let cached = changed
                    .into_iter()
                    .filter(|&id| self.tree.is_remembered(id));
                self.mounted
                    .invalidate(cached.map(Notification::drop_pages));
                self.bypasses.end_rescan();
                self.unreadable.clear();
            }
            Ok(None) => self.unreadable.clear(),
            Err(error) => {
                let message = format!("{error}; the backup waits until that can be read");
                self.unreadable.raise_about(WHOLE_TREE, message);
            }
        }
        true
    }

    fn look_for_bypasses(&self, effort: Effort) {
        let is_stopping = || self.scanner.is_stopping();
        self.bypasses.look(&self.mounted, effort, is_stopping);
    }

    fn take_changes(&self) {
        self.bypasses.take_changes(&self.mounted);
    }
}

impl CaptureMethod for MountCapture {
    fn before_comparison(&self) {
        self.tree.flush_mappings();
        self.take_changes();
    }

    fn is_working(&self) -> bool {
        self.placement.is_in_place(&self.tree, &self.mounted)
    }

    fn settle(&self) -> bool {
        let is_protected = || self.tree.state.lock().is_protected();
        let may_be_settled = self.is_working()
            && self.placement.is_uncovered(&self.tree, &self.mounted)
            && !self.has_unflushed.load(Ordering::Relaxed)
            && self.tree.flush_mappings()
            && self.has_no_half_move()
            && is_protected();
        if may_be_settled {
            self.look_for_bypasses(Effort::Complete);
        }
        may_be_settled && is_protected()
    }

    fn condition(&self) -> StoreCondition {
        if self.mounted.is_in_place() {
            StoreCondition::Working
        } else if self.tree.holders().all.is_empty() {
            StoreCondition::Failed
        } else {
            StoreCondition::OutOfReach
        }
    }

    fn set_fenced(&self, is_fenced: bool) -> Result<(), twinlog_replicator::Error> {
        // The fence goes up whatever fails. A switchover sees the alarm, and is undone.
        if !is_fenced {
            self.has_unflushed.store(false, Ordering::Relaxed);
            self.unflushed.clear();
        } else if !self.tree.flush_mappings() {
            self.has_unflushed.store(true, Ordering::Relaxed);
            let message = format!(
                "stores to mapped files in {} could not be written before the fence; stop the \
                 processes that map them, and check the disk",
                self.tree.dir_lock.path.display()
            );
            self.unflushed.raise_about(WHOLE_TREE, message);
        }
        self.tree.set_fenced(is_fenced);
        if self.mounted.is_in_place() {
            return Ok(());
        }
        self.tree.set_plain_fence(is_fenced)
    }

    fn stop(&self, checkpointer: &mut Checkpointer) -> Result<(), Error> {
        let stopped = self.end_capture(checkpointer);
        checkpointer.file.close();
        if !self.tree.awaits_restart() {
            self.tree.dir_lock.release();
        }
        stopped
    }
}

/// Begins a rescan if the directory has been changed while it was plain. The new mount is not served yet.
fn check_plain_directory(tree: &CapturedTree, bypasses: &Bypasses) {
    std::thread::sleep(LAST_CALLS);
    if bypasses.has_seen_changes() {
        tree.state.lock().ensure_rescan();
    }
    tree.rescan_unless_unchanged(LONGEST_PAUSE);
}

//! The work on the whole catalog that every method of capture needs: rescans, reviews and checkpoints.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::{JournalingErrors, ObjectState};

use super::checkpointer::Checkpointer;
use super::tree::CapturedTree;
use crate::Error;
use crate::catalog::file::CatalogFile;

pub(crate) struct Scanner {
    pub(crate) tree: Arc<CapturedTree>,
    /// Held throughout each rescan too, so that a stop waits for it.
    pub(crate) checkpointer: Mutex<Checkpointer>,
    stopping: AtomicBool,
    errors: JournalingErrors,
    /// When journaling errors may next be looked for.
    review_at: Mutex<Instant>,
}

impl Scanner {
    pub(super) fn new(tree: Arc<CapturedTree>, file: CatalogFile) -> Self {
        let last = Instant::now();
        let contexts = tree.journals.contexts.iter();
        Self {
            errors: JournalingErrors::new(contexts.map(|context| &context.problems)),
            checkpointer: Mutex::new(Checkpointer {
                file,
                last,
                trusted_until: Timestamp::default(),
            }),
            stopping: AtomicBool::new(false),
            review_at: Mutex::new(Instant::now()),
            tree,
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// Has all work end soon. False if that has been asked before.
    pub(crate) fn begin_stop(&self) -> bool {
        !self.stopping.swap(true, Ordering::Relaxed)
    }

    /// Carries out the rescan that has been begun. Returns what it found changed or gone, or `None` at a stop.
    ///
    /// A writer that ends before the rescan begins is covered by it. Any other is seen by `find_holders`,
    /// before or after the walk, and calls for one more.
    pub(super) fn rescan(&self, find_holders: impl Fn()) -> Result<Option<Vec<ObjectId>>, Error> {
        let tree = &*self.tree;
        find_holders();
        let mut has_missed = false;
        let changed = loop {
            has_missed |= tree.list_unlisted(|| self.is_stopping())?;
            if self.is_stopping() {
                return Ok(None);
            }
            find_holders();
            let _no_change_half_done = tree.names.write();
            let mut state = tree.state.lock();
            if let Some(changed) = state.finish_rescan() {
                if has_missed {
                    state.distrust();
                }
                tree.handles.forget_all();
                break changed;
            }
        };
        twinlog_replicator::memory::give_back();
        Ok(Some(changed))
    }

    pub(super) fn review_if_due(&self) {
        let may_review = *self.review_at.lock() <= Instant::now();
        if may_review && std::mem::take(&mut self.tree.state.lock().needs_review) {
            self.review();
        }
    }

    /// Reports the objects that are in the state `journaling-error`. It takes at most a tenth of the time.
    pub(crate) fn review(&self) {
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
}

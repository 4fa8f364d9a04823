//! Capture by snapshots: there is no mount, and no entry for any change. Each copy begins with a rescan.

use std::sync::Arc;

use twinlog_journal::Mark;

use super::checkpoints::Checkpoints;
use super::method::CaptureMethod;
use super::scanner::Scanner;
use crate::Error;
use crate::catalog::identity;
use crate::disk::fence;

pub(super) struct SnapshotCapture {
    scanner: Arc<Scanner>,
}

impl SnapshotCapture {
    pub(super) fn start(scanner: &Arc<Scanner>) -> Result<Arc<Self>, Error> {
        let tree = &scanner.tree;
        if tree.is_fenced() {
            fence::raise(&tree.claim.path)?;
        } else {
            fence::lift(&tree.claim.path)?;
        }
        let scanner = Arc::clone(scanner);
        Ok(Arc::new(Self { scanner }))
    }
}

impl CaptureMethod for SnapshotCapture {
    fn refresh(&self) -> Result<(), Error> {
        let Scanner { tree, .. } = &*self.scanner;
        identity::require_at(&tree.claim.path, tree.handles.root())?;
        let mut checkpoints = self.scanner.checkpoints.lock();
        if self.scanner.is_stopping() {
            return Ok(());
        }
        tree.state.lock().begin_survey_at(Mark::Barrier);
        // There is no mount to go around, so all that matters of holders is which ctimes prove nothing.
        self.scanner.survey(|| {
            let written = tree.holders().written_silently;
            tree.state
                .lock()
                .doubt(written.iter().map(|key| key.number));
        })?;
        self.scanner.review();
        if self.scanner.is_stopping() {
            return Ok(());
        }
        checkpoints.take(tree)
    }

    fn set_fenced(&self, is_fenced: bool) -> Result<(), twinlog_replicator::Error> {
        self.scanner.tree.set_fenced(is_fenced);
        self.scanner.tree.set_plain_fence(is_fenced)
    }

    fn stop(&self, checkpoints: &mut Checkpoints) -> Result<(), Error> {
        checkpoints.file.close();
        self.scanner.tree.claim.release();
        Ok(())
    }
}

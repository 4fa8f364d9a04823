//! Capture by snapshots: there is no mount, and no entry for any change. Each copy begins with a rescan.

use std::sync::Arc;

use twinlog_journal::Mark;

use super::checkpointer::Checkpointer;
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
            fence::raise(&tree.dir_lock.path)?;
        } else {
            fence::lift(&tree.dir_lock.path)?;
        }
        let scanner = Arc::clone(scanner);
        Ok(Arc::new(Self { scanner }))
    }
}

impl CaptureMethod for SnapshotCapture {
    fn refresh(&self) -> Result<(), Error> {
        let Scanner { tree, .. } = &*self.scanner;
        identity::require_at(&tree.dir_lock.path, tree.handles.root())?;
        let mut checkpointer = self.scanner.checkpointer.lock();
        if self.scanner.is_stopping() {
            return Ok(());
        }
        tree.state.lock().begin_rescan_at(Mark::Barrier);
        // There is no mount to go around, so all that matters of holders is which ctimes prove nothing.
        self.scanner.rescan(|| {
            let written = tree.holders().written_silently;
            tree.state.lock().doubt(written);
        })?;
        self.scanner.review();
        if self.scanner.is_stopping() {
            return Ok(());
        }
        checkpointer.take(tree)
    }

    fn set_fenced(&self, is_fenced: bool) -> Result<(), twinlog_replicator::Error> {
        self.scanner.tree.set_fenced(is_fenced);
        self.scanner.tree.set_plain_fence(is_fenced)
    }

    fn stop(&self, checkpointer: &mut Checkpointer) -> Result<(), Error> {
        checkpointer.file.close();
        self.scanner.tree.dir_lock.release();
        Ok(())
    }
}

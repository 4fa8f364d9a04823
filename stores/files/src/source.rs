//! The primary's side of the store contract: one group's part in the capture of a tree.

use std::time::Duration;

use twinlog_replicator::{
    Action, Channel, CopySpan, Error, GroupIndex, JournalingCommand, Listed, ObjectName, Pattern,
    Source, StoreCondition, StoreKind,
};

use crate::capture::Capture;
use crate::capture::tree::CapturedTree;
use crate::error::Context;
use crate::resync::{serve_copy, serve_rounds};

const POLL: Duration = Duration::from_millis(10);

pub(crate) struct FileSource {
    pub(crate) capture: Capture,
    pub(crate) group: GroupIndex,
    /// The operator has accepted the directory as it is.
    pub(crate) is_accepted: bool,
}

impl FileSource {
    fn tree(&self) -> &CapturedTree {
        &self.capture.scanner.tree
    }

    fn until_rescanned(&self) -> Result<(), Error> {
        while self.tree().state.lock().is_rescanning() {
            if self.capture.scanner.is_stopping() || !self.capture.method.is_working() {
                let reason = "the primary's files are not being captured; run `twinlog status`";
                return Err(Error::Unavailable(reason.into()));
            }
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}

impl Source for FileSource {
    fn kind(&self) -> StoreKind {
        StoreKind::Files
    }

    fn settle(&self) -> bool {
        self.capture.method.settle()
    }

    fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, Error> {
        self.capture.method.refresh()?;
        serve_copy(self.tree(), self.group, self.is_accepted, channel)
    }

    fn serve_comparison(&self, channel: &mut Channel) -> Result<(), Error> {
        self.capture.method.before_comparison();
        serve_rounds(self.tree(), self.group, channel)
    }

    fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<Listed>, Error> {
        self.capture.method.refresh()?;
        self.until_rescanned()?;
        let matches = |name: &ObjectName, _| pattern.is_none_or(|pattern| pattern.matches(name));
        Ok(self.tree().listed(matches))
    }

    fn execute(&self, order: &JournalingCommand) -> Result<Vec<Listed>, Error> {
        let Capture { scanner, method } = &self.capture;
        let tree = self.tree();
        let applies_rules = matches!(order.action, Action::Deploy | Action::Repair);
        if applies_rules && !tree.journals.rules.reads_names() {
            return Ok(Vec::new());
        }
        if order.action != Action::Repair {
            method.refresh()?;
        }
        self.until_rescanned()?;
        let changed = tree.execute(self.group, order);
        let changed = changed.context("change the journaling in", &tree.dir_lock.path)?;
        if !order.dry_run && !changed.is_empty() && !scanner.is_stopping() {
            scanner.checkpointer.lock().take(tree)?;
            scanner.review();
        }
        Ok(changed)
    }

    fn condition(&self) -> StoreCondition {
        match self.tree().sync_disk() {
            Ok(()) => self.capture.method.condition(),
            Err(_) => StoreCondition::Failed,
        }
    }

    fn set_fenced(&self, is_fenced: bool) -> Result<(), Error> {
        self.capture.method.set_fenced(is_fenced)
    }

    fn expect_restart(&self) {
        self.tree().expect_restart();
    }

    fn stop(&self) -> Result<(), Error> {
        // Each group that shares the tree asks for this. The later ones only wait for the first.
        let is_first = self.capture.scanner.begin_stop();
        let mut checkpointer = self.capture.scanner.checkpointer.lock();
        if is_first {
            self.capture.method.stop(&mut checkpointer)?;
        }
        Ok(())
    }
}

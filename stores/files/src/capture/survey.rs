//! The part of a survey that reads the tree.

use std::io;

use twinlog_journal::ObjectId;

use super::tree::Tree;
use crate::Error;
use crate::change::{Link, ROOT};
use crate::error::Context;

/// How many names are looked at before the application's changes are let through.
const BATCH: usize = 32;

impl Tree {
    /// Lists every directory that the survey has yet to, unless it `is_stopping`. True if one was not
    /// where it should be, so that someone must be writing beneath the mount.
    pub(super) fn list_unlisted(&self, is_stopping: impl Fn() -> bool) -> Result<bool, Error> {
        let (unlisted, mut is_bypassed) = (|| self.state.lock().unlisted(), false);
        while let Some((directory, gap)) = unlisted() {
            match self.sight_children(directory, &is_stopping) {
                _ if is_stopping() => break,
                Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => {
                    is_bypassed |= self.state.lock().catalog.get(directory).is_some();
                }
                other => other.with_path("list", || self.path(directory))?,
            }
            self.state.lock().listed(gap);
        }
        Ok(is_bypassed)
    }

    fn sight_children(&self, parent: ObjectId, is_stopping: impl Fn() -> bool) -> io::Result<()> {
        let directory = self.open(parent)?;
        if parent == ROOT {
            let _no_change_half_done = self.names.write();
            let stat = directory.stat()?;
            self.state.lock().sight(ROOT, &stat);
        }
        for batch in directory.names()?.chunks(BATCH) {
            // An object that is being created must not be taken for an unknown one.
            let _no_change_half_done = self.names.write();
            for name in batch.iter().cloned() {
                match self.find(&directory, &Link { parent, name }) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                    _ if is_stopping() => return Ok(()),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

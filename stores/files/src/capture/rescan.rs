//! Reads the whole tree, for one of two ends. A *rescan* follows a gap mark, and rebuilds the catalog.
//! A *scan* only compares change times with the catalog, to find out whether a rescan is needed.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use twinlog_journal::ObjectId;

use super::state::State;
use super::tree::CapturedTree;
use crate::Error;
use crate::change::{Kind, Link, ROOT};
use crate::disk::walk::walk;
use crate::disk::{Handle, Stat};
use crate::error::Context;

/// How many names are looked at before the application's changes are let through.
const BATCH: usize = 32;

impl CapturedTree {
    /// Lists every directory that the rescan has yet to, unless it `is_stopping`. True if one was not
    /// where it should be, so that someone must be writing beneath the mount.
    pub(super) fn list_unlisted(&self, is_stopping: impl Fn() -> bool) -> Result<bool, Error> {
        let unlisted = || self.state.lock().unlisted();
        let mut is_bypassed = false;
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

    /// For a start, while nothing is served. It gives up at the first difference, or after `longest`.
    pub(super) fn rescan_unless_unchanged(&self, longest: Duration) {
        let mut state = self.state.lock();
        if !state.is_rescanning() && !is_as_stored(self.handles.root(), &state, longest) {
            state.begin_rescan();
        }
    }

    /// Fails with the first object that is not as the daemon left it. A name that has come or gone begins a
    /// rescan by itself.
    pub(super) fn scan(&self, is_stopping: impl Fn() -> bool) -> Result<(), ObjectId> {
        let ids = self.state.lock().catalog.ids();
        for id in ids {
            let is_changed = self.is_changed(id);
            if is_stopping() {
                // The next start goes by the same change times.
                break;
            }
            if is_changed || self.state.lock().is_rescanning() {
                return Err(id);
            }
        }
        Ok(())
    }

    /// What cannot be read is left to an audit.
    fn is_changed(&self, id: ObjectId) -> bool {
        let Ok((handle, stat)) = self.open_named(id) else {
            return false;
        };
        if stat.kind == Kind::Directory {
            let _ = self.sight_children(id, || false);
        }
        if !self.state.lock().looks_changed(id, &stat) {
            return false;
        }
        // That may have been one of the application's own changes, half done.
        let _object = self.objects.lock(id);
        let _no_change_half_done = self.names.write();
        (handle.stat()).is_ok_and(|stat| self.state.lock().looks_changed(id, &stat))
    }

    fn sight_children(&self, parent: ObjectId, is_stopping: impl Fn() -> bool) -> io::Result<()> {
        let directory = self.open(parent)?;
        if parent == ROOT {
            let _no_change_half_done = self.names.write();
            let stat = directory.stat()?;
            self.state.lock().sight(ROOT, &stat);
        }
        for batch in directory.links(parent)?.chunks(BATCH) {
            // An object that is being created must not be taken for an unknown one.
            let _no_change_half_done = self.names.write();
            for link in batch {
                match self.find(&directory, link) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                    _ if is_stopping() => return Ok(()),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

/// Whether the tree has just the catalog's names, each with its inode and change time.
fn is_as_stored(root: &Arc<Handle>, state: &State, longest: Duration) -> bool {
    let began = Instant::now();
    let catalog = &state.catalog;
    let has = |id, stat: &Stat| catalog.inode(id) == Some(stat.into());
    if !root.stat().is_ok_and(|stat| has(ROOT, &stat)) {
        return false;
    }
    let mut names = 0;
    let walked = walk(root, ROOT, |found| {
        let link = Link::new(found.within, found.name);
        let is_known = |&id: &ObjectId| has(id, &found.stat) && catalog.links(id).contains(&link);
        names += 1;
        match state.id_of(found.stat.key).filter(is_known) {
            Some(id) if began.elapsed() < longest => Ok(Some(id)),
            _ => Err(io::ErrorKind::Interrupted.into()),
        }
    });
    let stored = catalog.iter().map(|(_, object)| object.links.len());
    walked.is_ok() && names == stored.sum::<usize>()
}

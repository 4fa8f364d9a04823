//! Applies changes of names. They run on the reader's own thread, in the journal's order.
//!
//! An object that awaits its copy is not on the disk, and its names change in the catalog alone.

use std::io;

use rustix::fs::RenameFlags;
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Error, printable_path};

use super::conflicts::IfExists;
use super::tree::ReplicaTree;
use crate::catalog::Inode;
use crate::change::{FileChange, Link, NameChange, Time};
use crate::error::{Context, is_drift};

impl ReplicaTree {
    /// The catalog must admit the change. Whatever this cannot do, a recovery does.
    pub(super) fn change_names(
        &mut self,
        sequence: Sequence,
        id: ObjectId,
        change: &NameChange,
    ) -> Result<(), Error> {
        if !matches!(change, NameChange::Create { .. } | NameChange::Unlink(_)) {
            // A file that was written and then renamed into place appears complete here too.
            for moved in [id].into_iter().chain(change.other()) {
                self.workers.settle(moved)?;
            }
        }
        let shared = std::sync::Arc::clone(&self.shared);
        let _names = shared.names_lock.lock();
        let mut times: Vec<(ObjectId, Time)> = Vec::new();
        for place in change.places() {
            let parent = place.link.parent;
            if !self.is_on_disk(parent) {
                continue;
            }
            // The time of an implied directory is another group's concern, or nobody's.
            let mtime = if self.carries(parent) {
                place.parent_mtime
            } else {
                let stat = self.open(parent)?.stat();
                stat.with_path("read", || self.path(parent))?.mtime
            };
            times.push((parent, mtime));
        }
        let link = &change.target().link;
        let mut created = None;
        let mut fault = None;
        match self.change_disk(id, change) {
            Err(error)
                if matches!(change, NameChange::Create { .. })
                    && self.space.is_objects_fault(&error)
                    && !(is_drift(&error) && self.is_on_disk(link.parent)) =>
            {
                fault = Some(error)
            }
            Err(error) if self.space.is_objects_fault(&error) => {
                return Err(Error::Drifted(format!(
                    "cannot change the name {}: {error}",
                    printable_path(&self.path_of(link))
                )));
            }
            outcome => created = outcome.with_path("change the name", || self.path_of(link))?,
        }
        self.record(sequence, id, &FileChange::Name(change.clone()));
        if created.is_some() {
            self.set_inode(id, created);
        }
        if let Some(fault) = fault {
            self.hold(id, format!("it cannot be made here ({fault})"));
        }
        for (parent, mtime) in times {
            let timed = self.open(parent)?.set_mtime(mtime);
            self.holding_on_fault(parent, "set the time of", timed)?;
            self.catalog.unsaved().insert(parent);
        }
        Ok(())
    }

    /// Returns the inode that it made, if any.
    fn change_disk(&mut self, id: ObjectId, change: &NameChange) -> io::Result<Option<Inode>> {
        let is_here = self.is_on_disk(id);
        if let NameChange::Rename { .. } | NameChange::Exchange { .. } = change {
            let moved = [id].into_iter().chain(change.other());
            let mut inodes = moved.filter_map(|id| self.catalog.inode(id));
            if inodes.any(|inode| self.is_other_groups(inode.key)) {
                let reason = "another group still has it";
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, reason));
            }
        }
        match change {
            NameChange::Create { place, description } => {
                let made = self.create(id, &place.link, description, IfExists::TakeForeign)?;
                return Ok(Some(made));
            }
            NameChange::Link(place) if is_here => {
                let object = self.handle(id)?;
                self.add_link(&place.link, &object)?;
            }
            NameChange::Link(_) => {}
            NameChange::Unlink(place) => self.unlink(id, &place.link)?,
            NameChange::Rename { from, to, replaced } if is_here => {
                match replaced.and_then(|id| self.catalog.inode(id)) {
                    Some(inode) => {
                        let directory = self.handle(to.link.parent)?;
                        self.remove_replacement(&directory, &to.link, inode)?;
                        self.rename(&from.link, &to.link, RenameFlags::empty())?
                    }
                    None => self.rename(&from.link, &to.link, RenameFlags::NOREPLACE)?,
                }
            }
            NameChange::Rename { from, to, replaced } => {
                self.unlink(id, &from.link)?;
                if let Some(replaced) = *replaced {
                    self.unlink(replaced, &to.link)?;
                }
            }
            NameChange::Exchange { from, to, other } => match (is_here, self.is_on_disk(*other)) {
                (true, true) => self.rename(&from.link, &to.link, RenameFlags::EXCHANGE)?,
                (true, false) => self.rename(&from.link, &to.link, RenameFlags::NOREPLACE)?,
                (false, true) => self.rename(&to.link, &from.link, RenameFlags::NOREPLACE)?,
                (false, false) => {}
            },
        }
        Ok(None)
    }

    fn unlink(&self, id: ObjectId, link: &Link) -> io::Result<()> {
        let Some(object) = self.catalog.get(id) else {
            return Ok(());
        };
        if !self.is_on_disk(link.parent) {
            return Ok(());
        }
        let directory = self.handle(link.parent)?;
        let Some(inode) = object.inode else {
            // Its old copy from an earlier time of journaling goes in its place.
            return match directory.stat_child(&link.name) {
                Ok(old) if self.shared.is_detached(old.key) => self.free_name(&directory, link),
                Ok(old) if self.is_other_groups(old.key) => {
                    self.shared.note_outdated(id, link);
                    Ok(())
                }
                _ => Ok(()),
            };
        };
        if self.is_other_groups(inode.key) {
            // The last group to hear of it removes it.
            return Ok(());
        }
        if self.remove_replacement(&directory, link, inode)? {
            return Ok(());
        }
        let unlink = || directory.unlink(&link.name, object.kind);
        match self.space.wait_for(unlink) {
            Err(error)
                if error.kind() == io::ErrorKind::DirectoryNotEmpty && object.is_directory() =>
            {
                // What others have put there is saved. Anything of our own means that the tree has drifted.
                let inner = directory.child(&link.name)?;
                if inner.names()?.iter().any(|it| self.owns_child(&inner, it)) {
                    return Err(error);
                }
                self.save_and_remove(&directory, std::slice::from_ref(link))
            }
            other => other,
        }
    }

    fn rename(&self, from: &Link, to: &Link, flags: RenameFlags) -> io::Result<()> {
        let source = self.handle(from.parent)?;
        self.with_free_name(to, |target| {
            source.rename(&from.name, (target, &to.name), flags)
        })
    }
}

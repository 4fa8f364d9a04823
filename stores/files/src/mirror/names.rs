//! Applies changes of names. They run on the reader's own thread, in the journal's order.

use std::io;

use rustix::fs::RenameFlags;
use twinlog_journal::ObjectId;
use twinlog_replicator::Error;

use super::tree::Tree;
use crate::catalog::Inode;
use crate::change::{Kind, Link, NameChange};
use crate::error::Context;

impl Tree {
    /// The catalog must admit the change. Returns the inode that it made, if any.
    pub(super) fn change_names(
        &self,
        id: ObjectId,
        change: &NameChange,
    ) -> Result<Option<Inode>, Error> {
        if !matches!(change, NameChange::Create { .. } | NameChange::Unlink(_)) {
            // A file that was written and then renamed into place appears whole here too.
            for moved in [id].into_iter().chain(change.other()) {
                self.workers.settle(moved)?;
            }
        }
        let (action, link, outcome) = match change {
            NameChange::Create { place, description } => {
                let created = self.create(id, &place.link, description);
                ("create", &place.link, created.map(Some))
            }
            NameChange::Link(place) => ("link", &place.link, self.link(id, &place.link)),
            NameChange::Unlink(place) => ("remove", &place.link, self.unlink(id, &place.link)),
            NameChange::Rename { from, to, replaced } => {
                let flags = match replaced {
                    Some(_) => RenameFlags::empty(),
                    None => RenameFlags::NOREPLACE,
                };
                (
                    "rename",
                    &from.link,
                    self.rename(&from.link, &to.link, flags),
                )
            }
            NameChange::Exchange { from, to, .. } => {
                let exchanged = self.rename(&from.link, &to.link, RenameFlags::EXCHANGE);
                ("exchange", &from.link, exchanged)
            }
        };
        let created = outcome.with_path(action, || self.path_of(link))?;
        for place in change.places() {
            let parent = place.link.parent;
            let timed = self.open(parent)?.set_mtime(place.parent_mtime);
            timed.with_path("set the time of", || self.path(parent))?;
        }
        Ok(created)
    }

    fn link(&self, id: ObjectId, link: &Link) -> io::Result<Option<Inode>> {
        let object = self.handles.open(&self.catalog, id)?;
        let directory = self.handles.open(&self.catalog, link.parent)?;
        self.room.wait_for(|| directory.link(&link.name, &object))?;
        Ok(None)
    }

    fn unlink(&self, id: ObjectId, link: &Link) -> io::Result<Option<Inode>> {
        let kind = self.catalog.get(id).map_or(Kind::File, |known| known.kind);
        let directory = self.handles.open(&self.catalog, link.parent)?;
        self.room.wait_for(|| directory.unlink(&link.name, kind))?;
        Ok(None)
    }

    fn rename(&self, from: &Link, to: &Link, flags: RenameFlags) -> io::Result<Option<Inode>> {
        let source = self.handles.open(&self.catalog, from.parent)?;
        let target = self.handles.open(&self.catalog, to.parent)?;
        let rename = || source.rename(&from.name, (&target, &to.name), flags);
        self.room.wait_for(rename)?;
        Ok(None)
    }
}

//! Applies the start and the end of an object's journaling. Each can be done twice.

use std::io;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Error, Resync, ResyncCause};

use super::conflicts::IfExists;
use super::tree::ReplicaTree;
use crate::catalog::Object;
use crate::catalog::membership::{Joining, Membership};
use crate::change::{Description, Kind, Link, ROOT};
use crate::error::{Context, is_drift};

/// A recovery stops short of these entries, so it would never see that one does not fit.
fn misfit(sequence: Sequence) -> Error {
    Error::Mismatch(crate::Error::Misfit(sequence).to_string())
}

impl ReplicaTree {
    /// A directory is put in place at once, for the sake of what it holds. All else awaits its copy.
    pub(super) fn start(
        &mut self,
        sequence: Sequence,
        id: ObjectId,
        joining: Joining,
    ) -> Result<(), Error> {
        let Joining { kind, links, .. } = joining;
        let has_parent = |link: &Link| self.catalog.kind(link.parent) == Some(Kind::Directory);
        let known = self.catalog.get(id);
        if !links.iter().all(has_parent)
            || links.is_empty() != (id == ROOT)
            || known.is_some_and(|known| known.kind != kind || *known.links != *links)
        {
            return Err(misfit(sequence));
        }
        let mtime = joining.description.as_ref().map(|it| it.mtime);
        let membership = Membership::on_backup(joining.is_carried);
        let mut object = Object::awaited(kind, sequence, mtime.unwrap_or_default(), membership);
        object.links = links.into();
        object.inode = self.catalog.inode(id);
        self.catalog.insert(id, object);
        if !self.is_on_disk(id)
            && let Some(description) = joining.description
        {
            let parent = self.catalog.parent(id);
            match self.place_directory(id, &description) {
                Ok(()) => {}
                Err(error) if self.space.is_objects_fault(&error) && !is_drift(&error) => {
                    self.hold(id, format!("it cannot be made here ({error})"))
                }
                Err(error) if !parent.is_some_and(|parent| self.is_on_disk(parent)) => {
                    self.hold(id, format!("its directory is missing ({error})"))
                }
                Err(error) => Err(error).with_path("make", || self.path(id))?,
            }
        }
        if joining.is_carried {
            let cause = ResyncCause::Joined(joining.after);
            let resync = Resync::of_object(id, self.catalog.name(id), cause);
            self.states.request(resync);
            if kind == Kind::Directory {
                self.unswept.insert(id);
            }
        } else if self.is_on_disk(id) {
            self.forget(id);
        }
        Ok(())
    }

    /// One that is already there keeps its attributes until its copy: another group may still have it.
    pub(crate) fn place_directory(
        &mut self,
        id: ObjectId,
        description: &Description,
    ) -> io::Result<()> {
        let link = self.catalog.links(id).first().cloned();
        let link = link.ok_or(io::ErrorKind::NotFound)?;
        let shared = Arc::clone(&self.shared);
        let parent = self.handle(link.parent)?;
        self.catalog.unsaved().insert(link.parent);
        let create = || self.create(id, &link, description, IfExists::KeepAny);
        let inode = shared.keeping_mtime(&parent, create)?;
        self.set_inode(id, Some(inode));
        Ok(())
    }

    /// Whether a directory has anything in it that is not this group's.
    pub(crate) fn holds_others(&self, id: ObjectId) -> bool {
        let Ok(directory) = self.handle(id) else {
            return true;
        };
        let is_own = |name| self.owns_child(&directory, name);
        let names = directory.names();
        !names.as_ref().is_ok_and(|names| names.iter().all(is_own))
    }

    /// The copy stays, unless it is an empty implied directory, or its new group has seen its name go.
    pub(super) fn end(&mut self, sequence: Sequence, id: ObjectId) -> Result<(), Error> {
        self.workers.settle(id)?;
        let is_bare_implied = !self.carries(id) && !self.holds_others(id);
        if id == ROOT {
            return Err(misfit(sequence));
        }
        let object = self.catalog.remove(id).ok_or_else(|| misfit(sequence))?;
        if let Some(inode) = object.inode {
            self.shared.detach_inode(self.group, inode.key);
        }
        self.forget(id);
        let _names = self.shared.names_lock.lock();
        for link in &object.links {
            self.catalog.unsaved().insert(link.parent);
            if !self.shared.take_outdated(id, link) && !is_bare_implied {
                continue;
            }
            let directory = self.open(link.parent)?;
            let found = directory.stat_child(&link.name);
            if found.is_ok_and(|found| self.shared.is_detached(found.key)) {
                let removed = self.shared.keeping_mtime(&directory, || {
                    if is_bare_implied {
                        directory.unlink(&link.name, object.kind)
                    } else {
                        self.free_name(&directory, link)
                    }
                });
                removed.with_path("remove", || self.path_of(link))?;
            }
        }
        Ok(())
    }
}

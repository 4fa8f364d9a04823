//! Applies the start and the end of an object's journaling. Each can be done twice.

use std::io;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Error, Resync, ResyncCause};

use super::conflicts::IfExists;
use super::tree::Tree;
use crate::catalog::Object;
use crate::catalog::membership::Joining;
use crate::change::{Description, ROOT};
use crate::error::{Context, is_drift};

/// A recovery stops short of these entries, so it would never see that one does not fit.
fn misfit(sequence: Sequence) -> Error {
    Error::Mismatch(crate::Error::Misfit(sequence).to_string())
}

impl Tree {
    /// A directory is put in place at once, for the sake of what it holds. All else awaits its copy.
    pub(super) fn start(
        &mut self,
        sequence: Sequence,
        id: ObjectId,
        joining: Joining,
    ) -> Result<(), Error> {
        let Joining {
            kind,
            links,
            is_carried,
            description,
            after,
        } = joining;
        let has_parents = links.iter().all(|link| {
            self.catalog
                .get(link.parent)
                .is_some_and(Object::is_directory)
        });
        let known = self.catalog.get(id);
        if !has_parents
            || links.is_empty() != (id == ROOT)
            || known.is_some_and(|known| known.kind != kind || *known.links != *links)
        {
            return Err(misfit(sequence));
        }
        let mtime = description
            .as_ref()
            .map(|description| description.mtime)
            .unwrap_or_default();
        let inode = known.and_then(|known| known.inode);
        self.catalog.insert(
            id,
            Object {
                links: links.into(),
                inode,
                ..Object::awaited(kind, sequence, mtime, is_carried)
            },
        );
        if let Some(description) = description.filter(|_| inode.is_none()) {
            match self.place_directory(id, &description) {
                Ok(()) => {}
                Err(error) if self.room.is_objects_fault(&error) && !is_drift(&error) => {
                    self.hold(id, format!("it cannot be made here ({error})"))
                }
                Err(error)
                    if !self
                        .catalog
                        .get(id)
                        .is_some_and(|o| self.is_on_disk(o.links[0].parent)) =>
                {
                    self.hold(id, format!("its directory is missing ({error})"))
                }
                Err(error) => Err(error).with_path("make", || self.path(id))?,
            }
        }
        if is_carried {
            self.states.request(Resync::of_object(
                id,
                self.catalog.name(id),
                ResyncCause::Joined(after),
            ));
            self.unswept.extend(
                self.catalog
                    .get(id)
                    .filter(|object| object.is_directory())
                    .map(|_| id),
            );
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
        let site = Arc::clone(&self.site);
        let parent = self.handle(link.parent)?;
        self.catalog.unsaved().insert(link.parent);
        let create = || self.create(id, &link, description, IfExists::KeepAny);
        let inode = site.keeping_mtime(&parent, create)?;
        self.set_inode(id, Some(inode));
        Ok(())
    }

    /// Whether a directory has anything in it that is not this group's.
    pub(crate) fn holds_others(&self, id: ObjectId) -> bool {
        let look = || {
            let directory = self.handle(id)?;
            let is_own = |name| {
                directory
                    .stat_child(name)
                    .is_ok_and(|stat| self.site.holders(stat.key).has(self.group))
            };
            io::Result::Ok(!directory.names()?.iter().all(is_own))
        };
        look().unwrap_or(true)
    }

    /// The copy stays, unless it is mere scaffold or its new group has seen its name go.
    pub(super) fn end(&mut self, sequence: Sequence, id: ObjectId) -> Result<(), Error> {
        self.workers.settle(id)?;
        let is_bare_scaffold = !self.carries(id) && !self.holds_others(id);
        let object = (id != ROOT)
            .then(|| self.catalog.remove(id))
            .flatten()
            .ok_or_else(|| misfit(sequence))?;
        if let Some(inode) = object.inode {
            self.site.abandon(self.group, inode.key);
        }
        self.forget(id);
        let _turn = self.site.turn.lock();
        for link in object
            .links
            .iter()
            .filter(|link| self.site.take_outdated(id, link) || is_bare_scaffold)
        {
            let directory = self.open(link.parent)?;
            if directory
                .stat_child(&link.name)
                .is_ok_and(|found| self.site.is_relic(found.key))
            {
                self.site
                    .keeping_mtime(&directory, || {
                        if is_bare_scaffold {
                            directory.unlink(&link.name, object.kind)
                        } else {
                            self.clear_way(&directory, link)
                        }
                    })
                    .with_path("remove", || self.path_of(link))?;
            }
        }
        self.catalog
            .unsaved()
            .extend(object.links.iter().map(|link| link.parent));
        Ok(())
    }
}

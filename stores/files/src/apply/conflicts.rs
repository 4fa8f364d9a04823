//! Gives objects their names on the disk, whatever has those names now.
//!
//! An inode that any group still has is never removed. Anything else that is in the way is saved first, unless
//! it is a detached copy of a file.

use std::io;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Cause, Error, ObjectName, Resync, ResyncCause, Waived};

use super::salvage::save_tree;
use super::tree::ReplicaTree;
use crate::catalog::Inode;
use crate::change::{Description, Kind, Link, Name};
use crate::disk::{Handle, NewNode, Stat};
use crate::error::Context;

/// What making a directory does about one that already has its name, and is not this group's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfExists {
    /// Takes one that another group has made or left, and sets its attributes. Any other is saved and removed.
    TakeForeign,
    /// Takes any, and sets its attributes.
    TakeAny,
    /// Takes any, and leaves its attributes alone.
    KeepAny,
}

impl ReplicaTree {
    /// Runs a step that needs a free name. Whatever has the name is removed, and saved unless it is an old copy.
    pub(super) fn with_free_name<T>(
        &self,
        link: &Link,
        step: impl Fn(&Handle) -> io::Result<T>,
    ) -> io::Result<T> {
        let directory = self.handle(link.parent)?;
        match self.space.wait_for(|| step(&directory)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.free_name(&directory, link)?
            }
            other => return other,
        }
        self.space.wait_for(|| step(&directory))
    }

    /// Fails if the name leads to an inode that this group or another still has.
    pub(crate) fn free_name(&self, directory: &Handle, link: &Link) -> io::Result<()> {
        let stat = directory.stat_child(&link.name)?;
        if self.is_other_groups(stat.key) {
            let reason = "another group still has its name on this backup";
            Err(io::Error::new(io::ErrorKind::ResourceBusy, reason))
        } else if self.is_own(stat.key) {
            Err(io::ErrorKind::AlreadyExists.into())
        } else if self.shared.is_detached(stat.key) && stat.kind != Kind::Directory {
            self.shared
                .keeping_mtime(directory, || directory.unlink(&link.name, stat.kind))
        } else {
            self.save_and_remove(directory, std::slice::from_ref(link))
        }
    }

    pub(super) fn add_link(&self, link: &Link, object: &Handle) -> io::Result<()> {
        self.with_free_name(link, |directory| directory.link(&link.name, object))
    }

    /// Makes an object with no content, and keeps it open.
    pub(super) fn create(
        &mut self,
        id: ObjectId,
        link: &Link,
        description: &Description,
        if_exists: IfExists,
    ) -> io::Result<Inode> {
        let make = |directory: &Handle| {
            let error = match directory.create(&link.name, NewNode::private(description)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => error,
                made => return Ok((made?, None)),
            };
            if description.kind == Kind::Directory {
                let Stat { kind, key, .. } = directory.stat_child(&link.name)?;
                let is_free = if_exists != IfExists::TakeForeign || self.is_foreign(key);
                if kind == Kind::Directory && is_free && !self.is_own(key) {
                    return Ok((directory.child(&link.name)?, Some(key)));
                }
            }
            Err(error)
        };
        let (handle, taken) = self.with_free_name(link, make)?;
        let sets_attributes = taken.is_none() || if_exists != IfExists::KeepAny;
        if sets_attributes && let Err(error) = self.set_description(&handle, description) {
            if taken.is_none()
                && let Ok(directory) = self.handle(link.parent)
            {
                // It holds nothing yet, and would be in the way of its copy.
                let _ = directory.unlink(&link.name, description.kind);
            }
            return Err(error);
        }
        if sets_attributes && taken.is_some_and(|key| self.shared.is_detached(key)) {
            // It still holds old files, which its own resync clears out.
            self.unswept.insert(id);
            let name = ObjectName::File(self.catalog.path_of(link));
            let cause = ResyncCause::Joined(Vec::new());
            self.states.request(Resync::of_object(id, name, cause));
        }
        Ok(Inode::from(&self.handles.keep(id, handle).stat()?))
    }

    /// For names in one directory that lead to what is not the primary's.
    pub(crate) fn save_and_remove(&self, directory: &Handle, links: &[Link]) -> io::Result<()> {
        let mut saved_as = Vec::new();
        let mut save = || {
            let mut batch = self.salvage.begin(Cause::Stray);
            for link in links {
                let path = self.catalog.path_of(link);
                let object = directory.child(&link.name).context("open", &path)?;
                let stat = object.stat().context("read", &path)?;
                if stat.kind == Kind::Directory || !self.is_saved(&stat) {
                    save_tree(&mut batch, object, path)?;
                }
                saved_as.push(stat);
            }
            batch.commit()
        };
        match save() {
            Err(Error::Guarded(_)) if self.states.is_saving_waived(Waived::Store) => {}
            saved => drop(saved.map_err(io::Error::other)?),
        }
        self.shared.keeping_mtime(directory, || {
            for (index, link) in links.iter().enumerate() {
                let object = Arc::new(directory.child(&link.name)?);
                directory.remove_tree(&link.name)?;
                if let Some(saved) = saved_as.get(index) {
                    (self.orphans).keep(object, self.catalog.path_of(link), saved);
                }
            }
            Ok(())
        })
    }

    /// Saves and removes whatever has taken the name of one of our inodes, as an editor's new file does.
    /// False if the name is still that inode's.
    pub(super) fn remove_replacement(
        &self,
        directory: &Handle,
        link: &Link,
        own: Inode,
    ) -> io::Result<bool> {
        let key = directory.stat_child(&link.name)?.key;
        let is_replaced = key != own.key && self.is_unowned(key);
        if is_replaced {
            self.save_and_remove(directory, std::slice::from_ref(link))?;
        }
        Ok(is_replaced)
    }
}

/// No inode can be moved or linked into another btrfs subvolume or XFS project, so this makes a new one
/// like it there. It is not for a directory.
pub(crate) fn duplicate(old: &Handle, directory: &Handle, name: &Name) -> io::Result<Handle> {
    let stat = old.stat()?;
    let description = old.describe(&stat)?;
    if stat.kind != Kind::File {
        let new = directory.create(name, NewNode::private(&description))?;
        return new.set_description(&description).map(|()| new);
    }
    let new = directory.create_unnamed(0o600)?;
    new.writer()?.set_len(stat.size)?;
    new.copy_from(old, 0..stat.size)?;
    new.set_description(&description)?;
    directory.link(name, &new).map(|()| new)
}

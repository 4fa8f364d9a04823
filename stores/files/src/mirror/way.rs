//! Gives objects their names on the disk, whatever has those names now.

use std::io;
use std::path::Path;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Cause, Error, Resync, ResyncCause, Waived};

use super::salvage::save_tree;
use super::tree::Tree;
use crate::catalog::Inode;
use crate::change::{Description, Kind, Link, Name};
use crate::disk::{Handle, NewNode};
use crate::error::Context;
use crate::membership::Groups;

impl Tree {
    /// Runs a step that needs a free name. If the name is taken, the way is cleared.
    pub(super) fn with_free_name<T>(
        &self,
        link: &Link,
        step: impl Fn(&Handle) -> io::Result<T>,
    ) -> io::Result<T> {
        let directory = self.handles.open(&self.catalog, link.parent)?;
        match self.room.wait_for(|| step(&directory)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.clear_way(&directory, link)?
            }
            other => return other,
        }
        self.room.wait_for(|| step(&directory))
    }

    pub(super) fn clear_way(&self, directory: &Handle, link: &Link) -> io::Result<()> {
        let stat = directory.stat_child(&link.name)?;
        if self.is_neighbours(stat.key) {
            Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                "another group still has its name on this backup",
            ))
        } else if self.site.holders(stat.key).has(self.group) {
            Err(io::ErrorKind::AlreadyExists.into())
        } else if self.site.is_relic(stat.key) && stat.kind != Kind::Directory {
            self.site
                .keeping_mtime(directory, || directory.unlink(&link.name, stat.kind))
        } else {
            self.save_and_remove(directory, std::slice::from_ref(link))
        }
    }

    /// Makes an object with no content, and keeps it open. A directory that another group has
    /// made, or has left, is taken as it is; with `takes_any`, so is any other.
    pub(super) fn create(
        &mut self,
        id: ObjectId,
        link: &Link,
        description: &Description,
        is_carried: bool,
        takes_any: bool,
    ) -> io::Result<Inode> {
        let make = |directory: &Handle| match directory
            .create(&link.name, NewNode::private(description))
        {
            Err(error)
                if error.kind() == io::ErrorKind::AlreadyExists
                    && description.kind == Kind::Directory =>
            {
                let found = directory.stat_child(&link.name)?;
                let is_free = self.is_foreign(found.key) || takes_any;
                if found.kind == Kind::Directory
                    && is_free
                    && !self.site.holders(found.key).has(self.group)
                {
                    Ok((directory.child(&link.name)?, Some(found.key)))
                } else {
                    Err(error)
                }
            }
            made => Ok((made?, None)),
        };
        let (handle, taken) = self.with_free_name(link, make)?;
        if is_carried || taken.is_none() {
            self.room
                .wait_for(|| handle.conform(description))
                .inspect_err(|_| {
                    // It holds nothing yet, and would be in the way of its copy.
                    let directory = self
                        .handles
                        .open(&self.catalog, link.parent)
                        .ok()
                        .filter(|_| taken.is_none());
                    drop(directory.map(|directory| directory.unlink(&link.name, description.kind)));
                })?;
        }
        if is_carried && taken.is_some_and(|key| self.site.is_relic(key)) {
            self.unswept.insert(id);
            self.states.request(Resync::of_object(
                id,
                twinlog_replicator::ObjectName::File(self.catalog.path_of(link)),
                ResyncCause::Joined(Vec::new()),
            ));
        }
        Ok(Inode::from(&self.handles.keep(id, handle).stat()?))
    }

    /// For names in one directory that lead to what is not the primary's.
    pub(super) fn save_and_remove(&self, directory: &Handle, links: &[Link]) -> io::Result<()> {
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
        self.site.keeping_mtime(directory, || {
            for (index, link) in links.iter().enumerate() {
                let object = Arc::new(directory.child(&link.name)?);
                remove_tree(directory, &link.name)?;
                if let Some(saved) = saved_as.get(index) {
                    (self.orphans).keep(object, self.catalog.path_of(link), saved);
                }
            }
            Ok(())
        })
    }

    /// Saves and removes whatever has taken the name of one of our inodes, as an editor's new file does.
    /// False if the name is still that inode's.
    pub(super) fn evict_usurper(
        &self,
        directory: &Handle,
        link: &Link,
        own: Inode,
    ) -> io::Result<bool> {
        let key = directory.stat_child(&link.name)?.key;
        let is_usurper = key != own.key && self.site.holders(key) == Groups::NONE;
        if is_usurper {
            self.save_and_remove(directory, std::slice::from_ref(link))?;
        }
        Ok(is_usurper)
    }
}

/// Removes a name, with all that it holds.
pub(super) fn remove_tree(directory: &Handle, name: &Name) -> io::Result<()> {
    match directory.stat_child(name)?.kind {
        Kind::Directory => {
            std::fs::remove_dir_all(Path::new(&directory.proc_path()).join(name.as_os_str()))
        }
        other => directory.unlink(name, other),
    }
}

/// No inode can be moved or linked into another btrfs subvolume or XFS project, so this makes a new one
/// like it there. It is not for a directory.
pub(super) fn duplicate(old: &Handle, directory: &Handle, name: &Name) -> io::Result<Handle> {
    let stat = old.stat()?;
    let description = old.describe(&stat)?;
    if stat.kind != Kind::File {
        let new = directory.create(name, NewNode::private(&description))?;
        return new.conform(&description).map(|()| new);
    }
    let new = directory.create_unnamed(0o600)?;
    new.writer()?.set_len(stat.size)?;
    new.copy_from(old, 0..stat.size)?;
    new.conform(&description)?;
    directory.link(name, &new).map(|()| new)
}

//! The backup's tree: its catalog, and the means to change it on disk.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Code, Halt, Problems, Workers};

use super::MirrorSettings;
use super::room::Room;
use crate::Error;
use crate::catalog::{Catalog, Inode};
use crate::change::{Description, FileChange, Link};
use crate::disk::{Handle, Handles, NewNode, Stat};
use crate::error::Context;

pub(super) struct Tree {
    pub(super) root_path: PathBuf,
    pub(super) catalog: Catalog,
    pub(super) handles: Handles,
    pub(super) workers: Workers,
    pub(super) room: Arc<Room>,
    pub(super) halt: Halt,
}

impl Tree {
    /// The catalog is empty until a recovery loads it.
    pub(super) fn new(
        root_path: PathBuf,
        root: Handle,
        settings: &MirrorSettings,
        halt: &Halt,
        problems: &Problems,
    ) -> Self {
        let full = problems.alarm(Code::DiskFull);
        Self {
            catalog: Catalog::default(),
            handles: Handles::new(Arc::new(root)),
            workers: Workers::start(settings.workers, settings.work_log_bytes),
            room: Arc::new(Room::new(root_path.clone(), halt.clone(), full)),
            halt: halt.clone(),
            root_path,
        }
    }

    pub(super) fn path(&self, id: ObjectId) -> PathBuf {
        self.root_path.join(self.catalog.path(id))
    }

    pub(super) fn path_of(&self, link: &Link) -> PathBuf {
        self.path(link.parent).join(link.name.as_os_str())
    }

    pub(super) fn open(&self, id: ObjectId) -> Result<Arc<Handle>, Error> {
        let opened = self.handles.open(&self.catalog, id);
        opened.with_path("open", || self.path(id))
    }

    /// Makes an object with no content, and keeps it open.
    pub(super) fn create(
        &self,
        id: ObjectId,
        link: &Link,
        description: &Description,
    ) -> io::Result<Inode> {
        let directory = self.handles.open(&self.catalog, link.parent)?;
        let node = NewNode::private(description);
        let handle = self.room.wait_for(|| directory.create(&link.name, node))?;
        self.room.wait_for(|| handle.conform(description))?;
        Ok(Inode::from(&self.handles.keep(id, handle).stat()?))
    }

    /// Enters a change that has been applied. `created` is the inode that it made.
    pub(super) fn record(
        &mut self,
        sequence: Sequence,
        id: ObjectId,
        change: &FileChange<'_>,
        created: Option<Inode>,
    ) {
        if let Some(gone) = self.catalog.replay(sequence, id, change) {
            self.handles.forget(gone);
        }
        if created.is_some() {
            self.catalog.set_inode(id, created);
        }
    }

    /// The objects that were changed since the last checkpoint, and are on the disk.
    fn changed(&mut self) -> Vec<ObjectId> {
        let mut ids = Vec::from_iter(self.catalog.unsaved().iter().copied());
        ids.retain(|&id| self.catalog.get(id).is_some_and(|o| o.inode.is_some()));
        // Neighbours have neighbouring ids, and share open directories.
        ids.sort_unstable();
        ids
    }

    /// Notes how apply has left each object, so that a later change by someone else shows.
    pub(super) fn note_ctimes(&mut self) -> Result<(), Error> {
        for id in self.changed() {
            let stat = self.stat(id).with_path("read", || self.path(id))?;
            self.catalog.set_inode(id, Some(Inode::from(&stat)));
        }
        Ok(())
    }

    /// Fails unless the object is where the catalog says.
    fn stat(&self, id: ObjectId) -> io::Result<Stat> {
        let object = self.catalog.get(id).ok_or(io::ErrorKind::NotFound)?;
        let stat = match object.links.first() {
            Some(link) => (self.handles.open(&self.catalog, link.parent)?).stat_child(&link.name),
            None => self.handles.root().stat(),
        }?;
        match object.inode.is_some_and(|inode| inode.key == stat.key) {
            true => Ok(stat),
            false => Err(io::Error::other("someone else has replaced it")),
        }
    }

    pub(super) fn restore_directory_mtimes(&mut self) -> Result<(), Error> {
        for id in self.changed() {
            if let Some(object) = self.catalog.get(id).filter(|o| o.is_directory()) {
                let restored = self.open(id)?.set_mtime(object.mtime);
                restored.with_path("set the time of", || self.path(id))?;
            }
        }
        Ok(())
    }

    pub(super) fn sync(&self) -> Result<(), Error> {
        let synced = self.handles.root().sync_file_system();
        synced.context("sync", &self.root_path)
    }
}

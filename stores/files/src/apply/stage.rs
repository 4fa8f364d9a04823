//! A hidden directory in the tree's root, for objects that are on their way into place.
//!
//! It exists only during a resync or a recovery. Being on the same file system, it lets a copy
//! take an old one's place by a rename.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use rustix::fs::RenameFlags;
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{DeleteGuard, Error};

use super::disk_space::DiskSpace;
use super::patch::Patch;
use super::shared_root::SharedRoot;
use super::tree::ReplicaTree;
use crate::catalog::Catalog;
use crate::change::{Description, Kind, Name};
use crate::dialogue::Unexplained;
use crate::disk::walk::{Found, walk};
use crate::disk::{Handle, NewNode};
use crate::error::Context;

/// A copy of the whole tree that waits in the stage to be adopted.
pub(crate) struct StagedCopy {
    /// The primary's catalog, with the inodes that its objects have here.
    pub(crate) catalog: Catalog,
    pub(crate) descriptions: Descriptions,
    /// The files that are changed in place, each with the old object whose inode it takes over.
    pub(crate) patches: HashMap<ObjectId, (Patch, ObjectId)>,
    /// These still exist, but are no longer the group's.
    pub(crate) left: Vec<ObjectId>,
    pub(crate) unexplained: Unexplained,
    /// Off by the operator's word.
    pub(crate) guard: DeleteGuard,
    /// Those that could not be copied, each with the reason.
    pub(crate) failed: HashMap<ObjectId, String>,
    /// Those that were spilled, and for which the copy now stands in.
    pub(crate) renewed: Vec<ObjectId>,
}

impl StagedCopy {
    /// Nothing is staged yet.
    pub(crate) fn new(
        catalog: Catalog,
        left: Vec<ObjectId>,
        unexplained: Unexplained,
        guard: DeleteGuard,
    ) -> Self {
        Self {
            catalog,
            descriptions: Descriptions::new(),
            left,
            unexplained,
            guard,
            patches: HashMap::new(),
            failed: HashMap::new(),
            renewed: Vec::new(),
        }
    }
}

/// Objects that a resync has yet to make, or to give their attributes. A regular file has a patch.
pub(crate) type Descriptions = BTreeMap<ObjectId, Description>;

pub(crate) struct Stage {
    pub(super) name: Name,
    shared: Arc<SharedRoot>,
    space: Arc<DiskSpace>,
    directory: Option<Arc<Handle>>,
    /// Exact copies that are not yet known to be durable, each by its name now and its name then.
    unsealed: Vec<(Name, Name)>,
}

/// The name of a copy that may be partial, and of the blocks of a patch.
pub(crate) fn draft_name(id: ObjectId) -> Name {
    Name::own(&format!("{id}.part"))
}

/// The name of a durable and exact copy, which a later attempt can use.
pub(crate) fn sealed_name(id: ObjectId, version: Sequence) -> Name {
    Name::own(&format!("{id}.{version}"))
}

/// The object that one of those two names belongs to.
pub(crate) fn drafted_id(name: &Name) -> Option<ObjectId> {
    let (id, rest) = name.as_os_str().to_str()?.split_once('.')?;
    let is_draft = rest == "part" || rest.parse::<u64>().is_ok();
    id.parse().ok().filter(|_| is_draft).map(ObjectId)
}

pub(crate) fn plan_name(id: ObjectId) -> Name {
    Name::own(&format!("{id}.plan"))
}

/// The name of the plan of a durable and exact patch, which a later attempt can use.
pub(crate) fn sealed_plan_name(id: ObjectId, version: Sequence) -> Name {
    Name::own(&format!("{id}.{version}.plan"))
}

/// The name under which a recovery makes a file anew.
pub(super) fn replay_name(id: ObjectId) -> Name {
    Name::own(&format!("{id}.replay"))
}

impl Stage {
    pub(super) fn new(name: Name, tree: &ReplicaTree) -> Self {
        Self {
            name,
            shared: Arc::clone(&tree.shared),
            space: Arc::clone(&tree.space),
            directory: None,
            unsealed: Vec::new(),
        }
    }

    pub(super) fn exists(&self) -> bool {
        self.shared.root.stat_child(&self.name).is_ok()
    }

    /// Makes it, if need be.
    pub(crate) fn open(&mut self) -> io::Result<Arc<Handle>> {
        if let Some(directory) = &self.directory {
            return Ok(Arc::clone(directory));
        }
        let root = &self.shared.root;
        let create = || root.create(&self.name, NewNode::plain(Kind::Directory, 0o700));
        let create = || self.space.wait_for(create);
        let directory = match self.shared.keeping_mtime(root, create) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => root.child(&self.name),
            other => other,
        };
        Ok(Arc::clone(self.directory.insert(Arc::new(directory?))))
    }

    /// Moves an object here from anywhere in the tree. Returns its new name.
    pub(super) fn take<T>(&mut self, found: &Found<'_, T>) -> io::Result<Name> {
        let stage = self.open()?;
        let name = Name::passing();
        let rename =
            || (found.directory).rename(found.name, (&stage, &name), RenameFlags::NOREPLACE);
        self.space.wait_for(rename)?;
        Ok(name)
    }

    pub(crate) fn note_exact(&mut self, name: Name, sealed: Name) {
        self.unsealed.push((name, sealed));
    }

    /// Keeps the exact copies so far from being fetched again, even after a crash.
    pub(crate) fn seal(&mut self) -> io::Result<()> {
        let unsealed = std::mem::take(&mut self.unsealed);
        if unsealed.is_empty() {
            return Ok(());
        }
        let stage = self.open()?;
        stage.sync_file_system()?;
        for (from, to) in unsealed {
            self.space
                .wait_for(|| stage.rename(&from, (&stage, &to), RenameFlags::empty()))?;
        }
        Ok(())
    }

    /// To be called before anything is taken from it, or when it may have been tampered with.
    pub(super) fn forget(&mut self) {
        self.unsealed.clear();
        self.directory = None;
    }

    /// Deletes it, and all that is left in it.
    pub(crate) fn remove(&mut self) -> Result<(), Error> {
        if !self.exists() {
            return Ok(());
        }
        let root = Arc::clone(&self.shared.root);
        let path = root.path().unwrap_or_default().join(self.name.as_os_str());
        let stage = self.open().context("open", &path)?;
        // Directories come up to the top and are emptied there, so depth costs nothing.
        walk(&stage, 0, |found| {
            let depth = found.within;
            match found.stat.kind {
                Kind::Directory if depth == 0 => {}
                Kind::Directory => drop(self.take(found)?),
                other => found.directory.unlink(found.name, other)?,
            }
            Ok(Some(depth + 1))
        })?;
        let remove = || {
            for name in stage.names()? {
                stage.unlink(&name, Kind::Directory)?;
            }
            let unlink = || root.unlink(&self.name, Kind::Directory);
            self.shared.keeping_mtime(&root, unlink)
        };
        remove().context("remove", &path)?;
        self.forget();
        Ok(())
    }
}

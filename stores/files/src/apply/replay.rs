//! Replays a backlog over a tree that may already hold any part of it.
//!
//! Files get their content first, wherever they are, and their places afterwards. New ones are made in the
//! stage. So one that was renamed into place is never seen there half written.

use std::collections::{HashMap, HashSet};
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use twinlog_journal::{Body, ObjectId, Sequence, Timestamp};
use twinlog_replicator::{Backlog, Error};

use super::ReplicaHeader;
use super::stage::{Stage, replay_name};
use super::tree::ReplicaTree;
use crate::catalog::{Catalog, Inode};
use crate::change::{ContentChange, Description, FileChange, Kind, Name, NameChange};
use crate::disk::walk::walk;
use crate::disk::{Handle, InodeKey, NewNode, Stat};
use crate::error::Context;

/// What even the smallest file takes on most disks.
const BLOCK_BYTES: u64 = 4096;

pub(super) struct Replay {
    backlog: Backlog,
    after: Sequence,
    /// The last entry that is replayed.
    pub(super) through: Sequence,
    /// The entry after that does not fit the catalog.
    pub(super) has_misfit: bool,
    /// Objects that the backlog creates. They are made anew, whatever a crash left of them.
    births: HashMap<ObjectId, (Sequence, Description)>,
    /// Objects whose content or attributes it changes.
    pub(super) edited: HashSet<ObjectId>,
    /// Attributes that it sets or removes.
    xattrs: HashSet<(ObjectId, Vec<u8>)>,
    /// About what the files that it creates take on the disk.
    born_bytes: u64,
    /// The names that it gives them at any time.
    born_names: HashSet<Name>,
    /// The older inodes whose names it changes.
    renamed: HashSet<InodeKey>,
}

impl Replay {
    /// Moves the catalog to the backlog's end, or to where journaling next starts or ends. The disk
    /// is not touched.
    pub(super) fn plan(
        tree: &mut ReplicaTree,
        backlog: &Backlog,
        header: &ReplicaHeader,
    ) -> Result<Self, Error> {
        let after = header.position;
        let until = header.high_water;
        let mut plan = Self {
            backlog: backlog.up_to(until),
            after,
            through: after,
            has_misfit: false,
            births: HashMap::new(),
            edited: HashSet::new(),
            xattrs: HashSet::new(),
            born_bytes: 0,
            born_names: HashSet::new(),
            renamed: HashSet::new(),
        };
        plan.through = backlog.up_to(until).scan(after, |sequence, entry| {
            let Body::Change(change) = &entry.body else {
                return Ok(ControlFlow::Break(()));
            };
            let decoded = FileChange::of(change).ok_or(Error::UnknownEntry(sequence))?;
            let id = change.object;
            if !tree.catalog.admits(id, &decoded) {
                tracing::warn!("{}, so it resyncs", crate::Error::Misfit(sequence));
                plan.has_misfit = true;
                return Ok(ControlFlow::Break(()));
            }
            plan.note_remnants(&tree.catalog, id, &decoded);
            if let Some(gone) = tree.record(sequence, id, &decoded) {
                plan.births.remove(&gone);
                plan.edited.remove(&gone);
            }
            match decoded {
                FileChange::Name(NameChange::Create { description, .. }) => {
                    plan.births.insert(id, (sequence, description));
                }
                FileChange::Name(_) => {}
                FileChange::Content(_) if tree.divert(sequence, entry.time, change) => {}
                FileChange::Content(content) => {
                    plan.edited.insert(id);
                    if let ContentChange::Xattr { name, .. } = content {
                        plan.xattrs.insert((id, name.to_vec()));
                    }
                }
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(plan)
    }

    /// To be called before the catalog has the change.
    fn note_remnants(&mut self, catalog: &Catalog, id: ObjectId, change: &FileChange<'_>) {
        match change {
            FileChange::Name(change) => {
                for id in change.other().into_iter().chain([id]) {
                    match catalog.inode(id) {
                        Some(inode) => drop(self.renamed.insert(inode.key)),
                        None => {
                            (self.born_names).extend(change.places().map(|it| it.link.name.clone()))
                        }
                    }
                }
            }
            FileChange::Content(_) if !self.births.contains_key(&id) => {}
            FileChange::Content(change) => {
                self.born_bytes = self.born_bytes.saturating_add(match *change {
                    ContentChange::Write { data, .. } => data.len() as u64,
                    ContentChange::Allocate { length, .. } => length,
                    _ => 0,
                })
            }
        }
    }

    /// What a crash has left of the new files usually stays until they are made anew, so that their names are
    /// never missing. Where the disk has no room for both, it goes first. `looked_at` is when the tree was inspected.
    pub(super) fn make_room(
        &self,
        tree: &ReplicaTree,
        spared: &[InodeKey],
        looked_at: Timestamp,
    ) -> Result<(), Error> {
        let most_bytes = (self.births.len() as u64 * BLOCK_BYTES).saturating_add(self.born_bytes);
        if tree
            .space
            .require_free(most_bytes.saturating_mul(2))
            .is_ok()
        {
            return Ok(());
        }
        let spared: HashSet<_> = spared.iter().collect();
        walk(tree.handles.root(), (), |found| {
            let Stat {
                key, kind, ctime, ..
            } = found.stat;
            if tree.is_own(key) {
                return Ok(Some(()));
            }
            if tree.is_foreign(key) || spared.contains(&key) || tree.saved.contains_key(&key) {
                return Ok(None);
            }
            if kind == Kind::File
                && ctime < looked_at
                && self.born_names.contains(found.name)
                && !self.renamed.contains(&key)
            {
                let remove = || found.directory.unlink(found.name, kind);
                tree.shared.keeping_mtime(found.directory, remove)?;
            }
            Ok(Some(()))
        })
    }

    /// Of an object that the reconciliation is to make, which a regular file never is.
    pub(super) fn birth(&self, id: ObjectId) -> Option<&Description> {
        let description = self.births.get(&id).map(|(_, description)| description);
        description.filter(|description| description.kind != Kind::File)
    }

    /// Brings regular files up to date, before the tree is reconciled.
    pub(super) fn run_on_files(
        &self,
        tree: &mut ReplicaTree,
        stage: &mut Stage,
    ) -> Result<(), Error> {
        let touched = self.births.keys().chain(&self.edited).copied();
        let files: HashSet<_> = touched.filter(|&id| tree.catalog.is_file(id)).collect();
        if files.is_empty() {
            return Ok(());
        }
        let places = self.gather(tree, stage, files)?;

        let mut last: Option<(ObjectId, Arc<Handle>)> = None;
        self.run(tree, &places.keys().copied().collect(), |id| {
            let handle = match last.take().filter(|(open, _)| *open == id) {
                Some((_, handle)) => handle,
                None => tree.open_by_names(&places[&id])?,
            };
            Ok(Arc::clone(&last.insert((id, handle)).1))
        })
    }

    /// Brings all other objects up to date, once the tree is reconciled.
    pub(super) fn run_on_others(&self, tree: &ReplicaTree) -> Result<(), Error> {
        let is_due = |&id: &ObjectId| !tree.catalog.is_file(id) && tree.is_on_disk(id);
        let others = self.edited.iter().copied().filter(is_due).collect();
        self.run(tree, &others, |id| tree.handle(id))
    }

    /// Returns the files that it could find or make, each with the names that lead to it from the root.
    fn gather(
        &self,
        tree: &mut ReplicaTree,
        stage: &mut Stage,
        files: HashSet<ObjectId>,
    ) -> Result<HashMap<ObjectId, Vec<Name>>, Error> {
        let stage_name = stage.name.clone();
        let stage = stage.open().context("open the stage in", &tree.root_path)?;
        let mut places = HashMap::new();
        let mut sought = Vec::new();
        for id in files {
            let name = replay_name(id);
            let inode = tree.catalog.inode(id);
            let left = stage.stat_child(&name).ok().map(|stat| stat.key);
            if left.is_some() && left != inode.map(|inode| inode.key) {
                let removed = stage.unlink(&name, Kind::File);
                removed.with_path("stage", || tree.path(id))?;
            }
            if let Some((_, description)) = self.births.get(&id) {
                let create = || {
                    let node = NewNode::private(description);
                    let handle = tree.space.wait_for(|| stage.create(&name, node))?;
                    tree.set_description(&handle, description)?;
                    handle.stat()
                };
                match create() {
                    Ok(stat) => {
                        tree.catalog.set_inode(id, Some(Inode::from(&stat)));
                        places.insert(id, vec![stage_name.clone(), name]);
                    }
                    Err(error) => tree.holding_on_fault(id, "create", Err(error))?,
                }
            } else {
                sought.push(id);
            }
        }
        places.extend(tree.find_on_disk(sought)?);
        Ok(places)
    }

    fn run(
        &self,
        tree: &ReplicaTree,
        objects: &HashSet<ObjectId>,
        mut open: impl FnMut(ObjectId) -> io::Result<Arc<Handle>>,
    ) -> Result<(), Error> {
        if objects.is_empty() {
            return Ok(());
        }
        // An inode has little room for these. Early ones and late ones might not fit together.
        for (id, name) in &self.xattrs {
            if objects.contains(id) && !self.births.contains_key(id) {
                let removed = open(*id).and_then(|handle| handle.ensure_no_xattr(name));
                tree.holding_on_fault(*id, "change", removed)?;
            }
        }
        let reached = self.backlog.scan(self.after, |sequence, entry| {
            let (Body::Change(change), true) = (&entry.body, sequence <= self.through) else {
                return Ok(ControlFlow::Break(()));
            };
            let id = change.object;
            let born = self.births.get(&id).map_or(self.after, |&(at, _)| at);
            if born < sequence
                && objects.contains(&id)
                && let Some(FileChange::Content(content)) = FileChange::of(change)
            {
                tree.change_content(id, open(id), &content)?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        tree.workers.drain()?;
        if reached < self.through {
            return Err(crate::Error::Misfit(reached.next()).into());
        }
        Ok(())
    }
}

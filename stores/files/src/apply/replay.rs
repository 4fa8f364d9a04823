//! Replays a backlog over a tree that may already hold any part of it.
//!
//! Files get their content first, wherever they are, and their places afterwards. New ones are made in the
//! stage. So one that was renamed into place is never seen there half written.

use std::collections::{HashMap, HashSet};
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use twinlog_journal::{Body, ObjectId, Sequence};
use twinlog_replicator::{Backlog, Error};

use super::ReplicaHeader;
use super::stage::{Stage, replay_name};
use super::tree::ReplicaTree;
use crate::catalog::Inode;
use crate::change::{ContentChange, Description, FileChange, Kind, Name, NameChange};
use crate::disk::walk::walk;
use crate::disk::{Handle, NewNode};
use crate::error::Context;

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
        let root = Arc::clone(tree.handles.root());
        let mut last: Option<(ObjectId, Arc<Handle>)> = None;
        self.run(tree, &places.keys().copied().collect(), |id| {
            let handle = match last.take().filter(|(open, _)| *open == id) {
                Some((_, handle)) => handle,
                None => {
                    let step = |at: Arc<Handle>, name| at.child(name).map(Arc::new);
                    places[&id].iter().try_fold(Arc::clone(&root), step)?
                }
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
        let mut sought = HashMap::new();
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
            } else if let Some(inode) = inode {
                sought.insert(inode.key, id);
            }
        }
        if !sought.is_empty() {
            // The walk goes depth first, so this is the path to the name that it is at.
            let mut path = Vec::new();
            walk(tree.handles.root(), 0, |found| {
                path.truncate(found.within);
                path.push(found.name.clone());
                if let Some(id) = sought.remove(&found.stat.key) {
                    places.insert(id, path.clone());
                }
                let is_others = !tree.is_own(found.stat.key) && tree.is_foreign(found.stat.key);
                Ok((!sought.is_empty() && !is_others).then_some(path.len()))
            })?;
        }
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

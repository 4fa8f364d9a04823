//! Finds what someone else has done to the tree, as can happen while the daemon is stopped.
//!
//! A changed object is flagged for an audit. What they added or wrote may be their only copy, so
//! before anything is repaired it is saved.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::IFlags;
use twinlog_journal::{Body, ObjectId, Timestamp};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{Backlog, Batch, Cause, DeleteGuard, Error, StoreKind};

use super::ReplicaHeader;
use super::salvage::save_tree;
use super::stage::Stage;
use super::strays::{TAMPERED, precaution};
use super::tree::ReplicaTree;
use crate::catalog::membership::Joining;
use crate::catalog::{DenseMap, Inode};
use crate::change::{FileChange, Kind, Link, Name, ROOT};
use crate::disk::walk::{Found, walk};
use crate::disk::{InodeKey, Stat};
use crate::error::Context;

/// What apply itself may have changed since the last checkpoint.
#[derive(Default)]
pub(crate) struct Expected {
    anything: bool,
    objects: HashSet<ObjectId>,
    names: HashSet<Name>,
    /// Of directories that a start of journaling has made, or has found there.
    started: HashSet<Link>,
    /// Apply is known to have changed nothing after this.
    idle_since: Option<Timestamp>,
}

impl Expected {
    pub(super) fn anything_before(idle_since: Timestamp) -> Self {
        Self {
            anything: true,
            idle_since: Some(idle_since),
            ..Self::default()
        }
    }

    /// For the part of the backlog that may have touched the disk.
    pub(super) fn from_backlog(backlog: &Backlog, header: &ReplicaHeader) -> Result<Self, Error> {
        let mut expected = Self {
            idle_since: header.last_run.idle_since(),
            ..Self::default()
        };
        let begun = backlog.up_to(header.high_water);
        begun.scan(header.position, |_, entry| {
            match entry.body {
                Body::Change(change) => {
                    expected.objects.insert(change.object);
                    if let Some(FileChange::Name(change)) = FileChange::of(&change) {
                        expected.objects.extend(change.other());
                        for place in change.places() {
                            expected.objects.insert(place.link.parent);
                            expected.names.insert(place.link.name.clone());
                        }
                    }
                }
                Body::Start { detail, .. } => {
                    let joining =
                        decode::<Joining>(detail).filter(|joining| joining.kind == Kind::Directory);
                    for link in joining.into_iter().flat_map(|joining| joining.links) {
                        expected.objects.insert(link.parent);
                        expected.started.insert(link);
                    }
                }
                _ => {}
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(expected)
    }

    fn is_too_late(&self, stat: &Stat) -> bool {
        self.idle_since.is_some_and(|since| stat.ctime > since)
    }

    fn has_object(&self, id: ObjectId) -> bool {
        self.anything || self.objects.contains(&id)
    }
}

#[derive(Default)]
pub(crate) struct Inspection {
    /// Changed or missing, or a directory with an extraneous object in it.
    pub(super) changed: BTreeSet<ObjectId>,
    /// How many objects did not come from the primary, counting all that those hold.
    pub(super) extraneous: u64,
    pub(super) has_rewritten: bool,
    /// What no group knows, and this one does not answer for. A reconciliation must leave it alone.
    pub(super) spared: Vec<InodeKey>,
    /// One folder for all, since the alert names it.
    pub(super) kept_in: Option<PathBuf>,
    /// The directories that hold an extraneous object which could not be saved.
    pub(super) uncleared: BTreeSet<ObjectId>,
}

impl Inspection {
    pub(super) fn check_guard(&self, tree: &ReplicaTree, guard: DeleteGuard) -> Result<(), Error> {
        let own = tree.catalog.len() as u64;
        guard.check(StoreKind::Files, own + self.extraneous, own)
    }

    /// What is known already keeps its reason, which may name a process.
    pub(crate) fn flag(&self, tree: &mut ReplicaTree) {
        // Their own resync tries again until there is room, and says why it cannot.
        for &id in &self.uncleared {
            tree.unswept.insert(id);
            tree.hold(id, "it has a stray file that cannot be saved".into());
        }
        let mut news = &self.changed - &self.uncleared;
        news.retain(|id| !tree.suspects.contains(id));
        let Some(&example) = news.last() else {
            return;
        };
        let mut reason = format!(
            "{TAMPERED}: {} changed or missing, such as {}",
            self.changed.len(),
            tree.catalog.name(example)
        );
        if let Some(folder) = &self.kept_in {
            let folder = folder.display();
            reason += &format!(". What they added or rewrote is kept in {folder}");
        }
        tree.flag_as_tampered(&news, reason);
    }
}

struct Inspector<'a> {
    tree: &'a ReplicaTree,
    expected: &'a Expected,
    /// Present if things are to be saved.
    saving: Option<(Batch, DeleteGuard)>,
    saved: Vec<Stat>,
    /// Objects whose ctime this inspection has moved.
    unlocked: Vec<(ObjectId, Inode)>,
    by_inode: DenseMap<InodeKey, ObjectId>,
    /// A copy, or the operator, may have put a new inode under these.
    spilled: HashMap<Link, ObjectId>,
    /// Those objects, and their directories.
    unsettled: HashSet<ObjectId>,
    seen: HashSet<ObjectId>,
    replaced: Vec<(ObjectId, Inode)>,
    found: Inspection,
}

/// With `saving`, extraneous and rewritten files are saved, so that a reconciliation may follow. An extraneous
/// one that cannot be saved is spared, unless that delete guard is off.
pub(super) fn inspect(
    tree: &mut ReplicaTree,
    stage: &Stage,
    expected: &Expected,
    saving: Option<DeleteGuard>,
) -> Result<Inspection, Error> {
    let root = Arc::clone(tree.handles.root());
    let mut spilled = HashMap::new();
    let mut unsettled = HashSet::new();
    for id in tree.states.diverted() {
        let links = tree.catalog.links(id);
        spilled.extend(links.iter().map(|link| (link.clone(), id)));
        unsettled.extend(links.iter().map(|link| link.parent).chain([id, ROOT]));
    }
    // One that begins within a pause has been asked for, as by a failover.
    let was_paused = tree.cancel.check().is_err();
    let check = || {
        if was_paused && !tree.cancel.is_stopping() {
            Ok(())
        } else {
            tree.cancel.check()
        }
    };
    let mut inspector = Inspector {
        by_inode: tree.catalog.by_inode(),
        seen: HashSet::from([ROOT]),
        replaced: Vec::new(),
        found: Inspection::default(),
        saving: saving.map(|guard| (tree.salvage.begin(Cause::Stray), guard)),
        saved: Vec::new(),
        unlocked: Vec::new(),
        tree,
        expected,
        spilled,
        unsettled,
    };
    // Staging changes the root, and a copy of the whole tree always brings its attributes.
    if !stage.exists() && inspector.is_changed(ROOT, &root.stat().context("read", &tree.root_path)?)
    {
        inspector.found.changed.insert(ROOT);
    }
    let walked = walk(&root, Some(ROOT), |found| {
        check().map_err(|_| io::ErrorKind::Interrupted)?;
        inspector.visit(found)
    });
    check().and(walked)?;

    let Inspector {
        mut found,
        seen,
        replaced,
        saving,
        saved,
        unlocked,
        ..
    } = inspector;
    if let Some((batch, _)) = saving {
        found.kept_in = batch.commit()?;
    }
    (tree.saved).extend(saved.iter().map(|stat| (stat.key, stat.ctime)));
    for (id, inode) in unlocked {
        tree.set_inode(id, Some(inode));
    }
    let is_missing =
        |id| !seen.contains(&id) && !expected.has_object(id) && !tree.states.diverts(id);
    let missing = tree.catalog.ids_where(|id, _| is_missing(id));
    found.changed.extend(missing);
    for (id, inode) in replaced.into_iter().filter(|(id, _)| !seen.contains(id)) {
        tree.handles.forget(id);
        tree.set_inode(id, Some(inode));
    }
    Ok(found)
}

impl ReplicaTree {
    /// Whether the ctime says that someone else has changed an object.
    pub(crate) fn looks_changed(&self, id: ObjectId, stat: &Stat) -> bool {
        let is_shared =
            stat.kind == Kind::Directory && (self.shared.is_shared() || !self.carries(id));
        !is_shared && self.catalog.inode(id) != Some(Inode::from(stat))
    }
}

impl Inspector<'_> {
    fn is_changed(&self, id: ObjectId, stat: &Stat) -> bool {
        self.tree.looks_changed(id, stat)
            && !self.unsettled.contains(&id)
            && (!self.expected.has_object(id) || self.expected.is_too_late(stat))
    }

    /// What it is given and returns is the directory's id, or `None` within an extraneous directory.
    fn visit(
        &mut self,
        found: &Found<'_, Option<ObjectId>>,
    ) -> io::Result<Option<Option<ObjectId>>> {
        let tree = self.tree;
        let stat = &found.stat;
        let Some(parent) = found.within else {
            self.found.extraneous += 1;
            return Ok(Some(None));
        };
        let link = Link::new(parent, found.name);
        if let Some(&id) = self.by_inode.get(&stat.key) {
            if self.seen.insert(id) && self.is_changed(id, stat) {
                self.found.changed.insert(id);
                let known = tree.catalog.get(id);
                if stat.kind == Kind::File && known.is_some_and(|known| known.mtime != stat.mtime) {
                    self.found.has_rewritten = true;
                    self.save(found, &link)?;
                }
            }
            if stat.is_locked {
                self.unlock(id, found)?;
            }
            return Ok(Some(Some(id)));
        }
        if (parent == ROOT && tree.shared.is_stage(found.name)) || tree.is_foreign(stat.key) {
            return Ok(None);
        }
        let expected = self.expected;
        let is_successor = |id: &&ObjectId| {
            stat.kind != Kind::Directory && tree.catalog.kind(**id) == Some(stat.kind)
        };
        if let Some(&id) = self.spilled.get(&link).filter(is_successor) {
            self.replaced.push((id, stat.into()));
            return Ok(None);
        }
        let is_own_work =
            (expected.anything && tree.answers_for(&link)) || expected.names.contains(found.name);
        if is_own_work && !expected.is_too_late(stat) && !expected.started.contains(&link) {
            // The reconciliation deletes it. What it holds may be someone else's all the same.
            return Ok(tree.carries(parent).then_some(Some(parent)));
        }
        if expected.started.contains(&link) || !tree.answers_for(&link) {
            self.found.spared.push(stat.key);
            return Ok(None);
        }
        if tree.shared.has_unrecovered_besides(tree.group) {
            // That group may have made it before a crash, and not know of it yet.
            self.found.spared.push(stat.key);
            let flag = precaution("another group was being recovered beside them");
            tree.states.flag(parent, &flag);
            return Ok(None);
        }
        self.found.changed.insert(parent);
        self.found.extraneous += 1;
        if !self.save(found, &link)? {
            self.found.spared.push(stat.key);
            self.found.uncleared.insert(parent);
        }
        Ok(self.saving.is_none().then_some(None))
    }

    /// False if the object must stay because it cannot be saved.
    fn save(&mut self, found: &Found<'_, Option<ObjectId>>, link: &Link) -> io::Result<bool> {
        let Some((batch, guard)) = &mut self.saving else {
            return Ok(true);
        };
        if found.stat.kind != Kind::Directory && self.tree.is_saved(&found.stat) {
            return Ok(true);
        }
        let path = self.tree.catalog.path_of(link);
        match save_tree(batch, found.directory.child(found.name)?, path) {
            Ok(()) => self.saved.push(found.stat),
            Err(_) if *guard == DeleteGuard::Off => {}
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    /// A file that was made immutable or append-only while this node was the primary would stop apply.
    fn unlock(&mut self, id: ObjectId, found: &Found<'_, Option<ObjectId>>) -> io::Result<()> {
        let object = found.directory.child(found.name)?;
        let clear = |file| {
            let flags = rustix::fs::ioctl_getflags(file)? - IFlags::IMMUTABLE - IFlags::APPEND;
            rustix::fs::ioctl_setflags(file, flags)
        };
        // A daemon that may not do that holds the object when it has to change it.
        if object.reader().is_ok_and(|file| clear(file).is_ok()) {
            let name = self.tree.catalog.name(id);
            tracing::warn!("{name} is no longer immutable or append-only, since this is a backup");
            if !self.found.changed.contains(&id) {
                self.unlocked.push((id, Inode::from(&object.stat()?)));
            }
        }
        Ok(())
    }
}

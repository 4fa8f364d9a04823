//! The backup's half of a copy of the whole tree. It stages what differs, and leaves the tree as
//! it is.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Alarm, Channel, DeleteGuard, Error, ObjectState, StoreKind};

use super::Descriptions;
use super::draft::{Draft, Drafter, Receiver};
use super::stage::{Stage, draft_name, sealed_name};
use super::tree::Tree;
use crate::catalog::{Catalog, DenseMap, Inode, Object};
use crate::change::{Description, Kind, ROOT};
use crate::copy::{Goal, Listed, Round, Unexplained, receive_each, send_all};
use crate::disk::{Handle, NewNode};
use crate::error::Context;

/// An interrupted copy loses about this much work, and the file that it was at.
const SEAL_EVERY: Duration = Duration::from_secs(5);
const SYNC_EVERY: Duration = Duration::from_millis(200);
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

/// The primary's catalog, with the inodes that its objects have here.
pub(super) struct Fetched {
    pub(super) catalog: Catalog,
    pub(super) descriptions: Descriptions,
    /// These still exist, but are no longer the group's.
    pub(super) left: Vec<ObjectId>,
    pub(super) unexplained: Unexplained,
    /// Off by the operator's word.
    pub(super) guard: DeleteGuard,
    failed: HashMap<ObjectId, String>,
    /// Those that were spilled, and for which the copy now stands in.
    renewed: Vec<ObjectId>,
}

impl Fetched {
    /// Makes it the catalog. Returns the objects that an arrangement must still make or conform,
    /// and those that are active once that is recorded.
    pub(super) fn replace(self, tree: &mut Tree) -> (Descriptions, Vec<ObjectId>) {
        let mut left = self.left;
        left.sort_by_cached_key(|&id| std::cmp::Reverse(tree.catalog.path(id)));
        for id in left
            .into_iter()
            .filter(|&id| tree.carries(id) || tree.holds_others(id))
        {
            tree.catalog
                .get(id)
                .and_then(|object| object.inode)
                .inspect(|inode| tree.site.abandon(tree.group, inode.key));
        }
        let ids: Vec<_> = tree.catalog.iter().map(|(id, _)| id).collect();
        let mut released = self.renewed;
        for id in ids.into_iter().filter(|&id| self.catalog.get(id).is_none()) {
            tree.unswept.remove(&id);
        }
        released.extend(
            tree.states
                .diverted()
                .into_iter()
                .filter(|&id| !self.catalog.membership(id).is_carried),
        );
        tree.catalog.replace(self.catalog);
        self.failed
            .into_iter()
            .for_each(|(id, reason)| tree.hold(id, reason));
        (self.descriptions, released)
    }

    /// A snapshot lists files that are gone when it comes to them. They stay as they were.
    fn leave_out(&mut self, old: &Catalog, unsent: impl Iterator<Item = ObjectId>) {
        for id in unsent {
            match (old.get(id), self.catalog.get_mut(id)) {
                (Some(old), Some(new)) if old.kind == new.kind => {
                    (new.version, new.inode) = (old.version, old.inode)
                }
                _ => drop(self.catalog.remove(id)),
            }
        }
        for id in self.catalog.parents_first() {
            let mut links = self
                .catalog
                .get(id)
                .map(|object| object.links.clone())
                .unwrap_or_default();
            links.retain(|link| self.catalog.get(link.parent).is_some());
            match self.catalog.get_mut(id) {
                Some(object) if id == ROOT || !links.is_empty() => object.links = links,
                _ => drop(self.catalog.remove(id)),
            }
        }
    }
}

pub(super) struct Fetch<'a> {
    pub(super) tree: &'a Tree,
    pub(super) stage: &'a mut Stage,
    pub(super) progress: &'a Alarm,
    pub(super) timeout: Duration,
    pub(super) guard: DeleteGuard,
    pub(super) is_rejoining: bool,
    /// The entry that the tree is at.
    pub(super) position: Sequence,
    pub(super) takes_snapshots: bool,
}

impl Fetch<'_> {
    pub(super) fn run(self, channel: &mut Channel) -> Result<Fetched, Error> {
        let Self {
            tree,
            stage,
            progress,
            timeout,
            ..
        } = self;
        let is_accepted: bool = channel.receive()?;
        channel.send(&self.position)?;
        let mut unexplained: Unexplained = channel.receive()?;
        if self.takes_snapshots {
            // Replacing files is all that a snapshot does.
            unexplained = Unexplained::default();
        }
        let mut catalog = receive_listing(channel)?;
        let unlisted = tree
            .catalog
            .iter()
            .filter(|&(id, _)| catalog.get(id).is_none());
        send_all(
            channel,
            unlisted.filter_map(|(id, object)| Some((id, object.links.first()?.clone()))),
        )?;
        let mut left = Vec::new();
        receive_each(channel, |id: ObjectId| {
            left.push(id);
            Ok(())
        })?;
        if !is_accepted && !self.is_rejoining {
            self.guard.check(
                StoreKind::Files,
                tree.catalog.len() as u64,
                (catalog.len() + left.len()) as u64,
            )?;
        }

        let directory = stage.seal().and_then(|()| stage.open());
        let directory = directory.context("stage a copy in", &tree.root_path)?;
        let wanted =
            choose(tree, &directory, &mut catalog).context("stage a copy in", &tree.root_path)?;
        let fetched = Fetched {
            catalog,
            descriptions: Descriptions::new(),
            left,
            unexplained,
            guard: self.guard,
            failed: HashMap::new(),
            renewed: Vec::new(),
        };
        let mut intake = Intake {
            unsent: wanted.iter().copied().collect(),
            wanted: wanted.len(),
            bytes: 0,
            sealed_at: Instant::now(),
            shown_at: Instant::now(),
            tree,
            stage,
            directory,
            progress,
            fetched,
        };
        let mut drafter = Drafter {
            room: Arc::clone(&tree.room),
            timeout,
            bases: HashMap::new(),
        };
        let mut wanted = wanted.into_iter();
        // Each open file is told of a write error once. So the stage's own is open first, and is not the one used here.
        let own = intake
            .directory
            .reader()
            .and_then(|_| intake.directory.reopen(OFlags::RDONLY));
        let stage = own.context("stage a copy in", &tree.root_path)?;
        let mut take_rounds = || loop {
            let new = &intake.fetched.catalog;
            let round = Round::gather(Goal::Copy, || {
                let next = wanted.next().and_then(|id| Some((id, new.get(id)?)));
                next.map(|(id, object)| {
                    drafter.want(id, object.version, base(tree, new, id), channel)
                })
                .transpose()
            })?;
            if round.wants.is_empty() {
                return channel.send(&round);
            }
            drafter.run(&round, channel, &mut intake)?;
        };
        let (taken, synced) = syncing_beside(&stage, &mut take_rounds);
        synced.context("stage a copy in", &tree.root_path)?;
        taken?;
        if self.takes_snapshots {
            intake
                .fetched
                .leave_out(&tree.catalog, intake.unsent.into_iter());
        }
        Ok(intake.fetched)
    }
}

/// Has the disk take what `work` writes while it runs, so that the sync which follows has little to wait for.
fn syncing_beside<T>(directory: &File, work: impl FnOnce() -> T) -> (T, io::Result<()>) {
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let syncer = scope.spawn(move || {
            while ended.recv_timeout(SYNC_EVERY) == Err(RecvTimeoutError::Timeout) {
                rustix::fs::syncfs(directory)?;
            }
            Ok(())
        });
        let done = work();
        drop(running);
        (
            done,
            syncer.join().unwrap_or(Err(io::ErrorKind::Other.into())),
        )
    })
}

/// The old copy that is most likely to be like a file: the one with its path, or else with its id.
fn base(tree: &Tree, new: &Catalog, id: ObjectId) -> Option<Arc<Handle>> {
    let is_file = |catalog: &Catalog| {
        catalog
            .get(id)
            .is_some_and(|object| object.kind == Kind::File)
    };
    let by_id = || {
        is_file(&tree.catalog)
            .then(|| tree.handles.open(&tree.catalog, id).ok())
            .flatten()
    };
    is_file(new)
        .then(|| tree.file_at(&new.path(id)).or_else(by_id))
        .flatten()
}

fn receive_listing(channel: &mut Channel) -> Result<Catalog, Error> {
    let mut objects = DenseMap::default();
    receive_each(
        channel,
        |Listed {
             id,
             kind,
             version,
             mtime,
             is_carried,
             link,
         }| {
            objects
                .entry(id)
                .or_insert(Object::awaited(kind, version, mtime, is_carried))
                .links
                .extend(link);
            Ok(())
        },
    )?;
    objects.retain(|&id, object| (id == ROOT) == object.links.is_empty());
    if objects.get(&ROOT).is_some_and(Object::is_directory) {
        Ok(objects.into())
    } else {
        Err(Channel::unexpected())
    }
}

/// Gives each object the inode that already serves for it, and returns those that must be sent.
fn choose(tree: &Tree, stage: &Handle, new: &mut Catalog) -> io::Result<Vec<ObjectId>> {
    let mut unused = HashSet::<_>::from_iter(stage.names()?);
    let mut ids: Vec<_> = new.iter().map(|(id, _)| id).collect();
    let mut wanted = Vec::new();
    // The order in which they were made, which is near to their order on the primary's disk.
    ids.sort_unstable();
    for id in ids {
        let Some(object) = new.get_mut_quietly(id) else {
            continue;
        };
        let old = tree.catalog.get(id).filter(|old| old.kind == object.kind);
        let is_same = |old: &Object| {
            old.version == object.version
                && old.membership.is_carried
                && id != ROOT
                && !tree.states.diverts(id)
        };
        let is_current = old.is_some_and(|old| {
            let is_served = old.inode.is_some() && (!object.membership.is_carried || is_same(old));
            is_served || stays_out(tree, id, old, object)
        });
        if is_current || object.is_directory() {
            object.inode = old.and_then(|old| old.inode);
        }
        if is_current {
            continue;
        }
        match unused
            .take(&sealed_name(id, object.version))
            .filter(|_| !tree.states.diverts(id))
        {
            Some(name) => object.inode = Some(Inode::from(&stage.stat_child(&name)?)),
            None => wanted.push(id),
        }
    }
    take_over_directories(&tree.catalog, new);
    for name in unused {
        stage.unlink(&name, Kind::File)?;
    }
    Ok(wanted)
}

/// A crash of the primary can have an id given out again, and the operator has not spilled its new bearer.
fn stays_out(tree: &Tree, id: ObjectId, old: &Object, new: &Object) -> bool {
    let has_a_name_left = || id == ROOT || old.links.iter().any(|link| new.links.contains(link));
    match tree.states.state(id) {
        Some((ObjectState::Spilling, _)) => has_a_name_left(),
        _ => tree.states.stays_out(id),
    }
}

/// A directory that has only another id keeps its inode, and so whatever else is in it.
fn take_over_directories(old: &Catalog, new: &mut Catalog) {
    let spare = old
        .iter()
        .filter(|&(id, object)| object.is_directory() && new.get(id).is_none());
    let mut spare =
        HashMap::<_, _>::from_iter(spare.map(|(id, object)| (old.path(id), object.inode)));
    let lacking = new
        .iter()
        .filter(|(_, object)| object.is_directory() && object.inode.is_none() && !spare.is_empty());
    for id in lacking.map(|(id, _)| id).collect::<Vec<_>>() {
        let inode = spare.remove(&new.path(id)).flatten();
        new.set_inode(id, inode);
    }
}

struct Intake<'a> {
    tree: &'a Tree,
    stage: &'a mut Stage,
    directory: Arc<Handle>,
    progress: &'a Alarm,
    fetched: Fetched,
    unsent: HashSet<ObjectId>,
    wanted: usize,
    bytes: u64,
    sealed_at: Instant,
    shown_at: Instant,
}

impl Receiver for Intake<'_> {
    fn create(
        &mut self,
        id: ObjectId,
        description: &Description,
    ) -> Result<io::Result<Option<Handle>>, Error> {
        if !self.unsent.contains(&id)
            || self
                .fetched
                .catalog
                .get(id)
                .is_none_or(|listed| listed.kind != description.kind)
        {
            return Err(Channel::unexpected());
        }
        let create = || {
            // The stage is closed to others, so most drafts can have their mode from the start.
            let node = NewNode::plain(Kind::File, description.mode & 0o777);
            self.directory.create(&draft_name(id), node)
        };
        Ok((description.kind == Kind::File)
            .then(|| self.tree.room.wait_for(create))
            .transpose())
    }

    fn count(&mut self, bytes: usize) -> Result<(), Error> {
        self.bytes += bytes as u64;
        if self.shown_at.elapsed() >= PROGRESS_EVERY {
            self.shown_at = Instant::now();
            self.progress.update(&format!(
                "copying from the primary: at object {} of {}, {} KiB so far; `twinlog wait` \
                 returns when it is done",
                self.wanted - self.unsent.len(),
                self.wanted,
                self.bytes >> 10
            ));
        }
        if self.sealed_at.elapsed() >= SEAL_EVERY {
            self.stage
                .seal()
                .context("stage a copy in", &self.tree.root_path)?;
            self.sealed_at = Instant::now();
        }
        Ok(())
    }

    fn take(&mut self, id: ObjectId, draft: Result<Draft, String>) -> Result<(), Error> {
        let Fetched {
            catalog,
            descriptions,
            failed,
            renewed,
            ..
        } = &mut self.fetched;
        let object = catalog
            .get_mut_quietly(id)
            .filter(|_| self.unsent.remove(&id))
            .ok_or_else(Channel::unexpected)?;
        match draft {
            Ok(Draft {
                file: Some(file),
                is_steady,
                ..
            }) => {
                object.inode = Some(Inode::from(
                    &file
                        .stat()
                        .context("stage a copy in", &self.tree.root_path)?,
                ));
                if is_steady {
                    self.stage.note_exact(id, object.version);
                }
            }
            Ok(Draft { description, .. }) => drop(descriptions.insert(id, description)),
            Err(reason) => {
                object.inode = self
                    .tree
                    .catalog
                    .get(id)
                    .filter(|old| old.kind == object.kind)
                    .and_then(|old| old.inode);
                failed.insert(id, reason);
                return Ok(());
            }
        }
        renewed.extend(
            (self.tree.states.diverts(id) && !self.tree.unswept.contains(&id)).then_some(id),
        );
        self.count(0)
    }
}

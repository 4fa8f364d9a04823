//! Stages a copy of the whole tree on a backup. The tree itself is left as it is, so this can fail anywhere.
//!
//! Only objects whose versions differ are asked for. Files that arrived unchanged are *sealed* in the stage
//! every few seconds, and the next attempt takes them from there.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use twinlog_journal::ObjectId;
use twinlog_replicator::{Alarm, CaptureMode, Channel, DeleteGuard, Error, ObjectState};

use super::draft::{Draft, DraftSink, Drafter};
use super::listing::exchange_listings;
use crate::apply::FileReplica;
use crate::apply::stage::{Stage, StagedCopy, draft_name, sealed_name};
use crate::apply::tree::ReplicaTree;
use crate::catalog::{Catalog, Inode, Object};
use crate::change::{Kind, ROOT};
use crate::dialogue::{FromBackup, Goal, Round};
use crate::disk::{Handle, NewNode};
use crate::error::Context;

/// An interrupted copy loses about this much work, and the file that it was at.
const SEAL_EVERY: Duration = Duration::from_secs(5);
const SYNC_EVERY: Duration = Duration::from_millis(200);
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

/// How long a copy waits for disk space before it asks again what it needs. It doubles with each failure.
const FIRST_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);
const STAGING: &str = "stage a copy in";

/// Leaves the copy in `replica.staged`.
pub(crate) fn fetch_copy(
    replica: &mut FileReplica,
    channel: &mut Channel,
    progress: &Alarm,
    guard: DeleteGuard,
) -> Result<(), Error> {
    replica.staged = None;
    let timeout = FIRST_TIMEOUT.saturating_mul(2_u32.saturating_pow(replica.failed_fetches));
    replica.failed_fetches = replica.failed_fetches.saturating_add(1);
    let listed = exchange_listings(replica, channel, guard)?;
    let timeout = timeout.min(LONGEST_TIMEOUT);
    replica.staged = Some(stage_objects(replica, listed, channel, progress, timeout)?);
    replica.failed_fetches = 0;
    Ok(())
}

/// Has the primary send each object of the listing that differs.
fn stage_objects(
    replica: &mut FileReplica,
    mut staged: StagedCopy,
    channel: &mut Channel,
    progress: &Alarm,
    timeout: Duration,
) -> Result<StagedCopy, Error> {
    let tree = &replica.tree;
    let stage = &mut replica.stage;
    let directory = stage.seal().and_then(|()| stage.open());
    let directory = directory.context(STAGING, &tree.root_path)?;
    let wanted = choose(tree, &directory, &mut staged.catalog).context(STAGING, &tree.root_path)?;
    // Linux tells each open file of a write error once. So the descriptor that seals is opened first, and the
    // background sync gets another, which cannot swallow that error.
    let reopened = directory
        .reader()
        .and_then(|_| directory.reopen(OFlags::RDONLY));
    let for_background = reopened.context(STAGING, &tree.root_path)?;
    let mut sink = TreeSink {
        unsent: wanted.iter().copied().collect(),
        wanted: wanted.len(),
        bytes: 0,
        sealed_at: Instant::now(),
        shown_at: Instant::now(),
        tree,
        stage,
        directory,
        progress,
        staged,
    };
    let mut drafter = Drafter::new(&tree.space, timeout);
    let mut wanted = wanted.into_iter();
    let take_rounds = || loop {
        let new = &sink.staged.catalog;
        let round = Round::gather(Goal::Copy, || {
            let next = wanted
                .next()
                .and_then(|id| Some((id, new.get(id)?.version)));
            next.map(|(id, version)| drafter.want(id, version, base(tree, new, id), channel))
                .transpose()
        })?;
        match round {
            Some(round) => drafter.run(&round, channel, &mut sink)?,
            None => return channel.send(&FromBackup::Done),
        };
    };
    let (taken, synced) = syncing_beside(&for_background, take_rounds);
    synced.context(STAGING, &tree.root_path)?;
    taken?;
    match replica.mode {
        // What was not sent has been deleted, and the journal says so.
        CaptureMode::Journal => {}
        CaptureMode::Snapshot { .. } => {
            leave_out(&mut sink.staged.catalog, &tree.catalog, sink.unsent)
        }
    }
    Ok(sink.staged)
}

/// A snapshot lists files that are gone when it comes to them. They stay as they were.
fn leave_out(new: &mut Catalog, old: &Catalog, unsent: HashSet<ObjectId>) {
    for id in unsent {
        match (old.get(id), new.get_mut(id)) {
            (Some(old), Some(new)) if old.kind == new.kind => {
                new.version = old.version;
                new.inode = old.inode;
            }
            _ => drop(new.remove(id)),
        }
    }
    for id in new.parents_first() {
        new.drop_dangling_links(id);
        if new.is_nameless(id) {
            new.remove(id);
        }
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
        let synced = syncer.join().unwrap_or(Err(io::ErrorKind::Other.into()));
        (done, synced)
    })
}

/// The old copy that is most likely to be like a file: the one with its path, or else with its id.
fn base(tree: &ReplicaTree, new: &Catalog, id: ObjectId) -> Option<Arc<Handle>> {
    if !new.is_file(id) {
        return None;
    }
    match tree.file_at(&new.path(id)) {
        None if tree.catalog.is_file(id) => tree.handle(id).ok(),
        found => found,
    }
}

/// Gives each object the inode that already serves for it, and returns those that must be sent.
fn choose(tree: &ReplicaTree, stage: &Handle, new: &mut Catalog) -> io::Result<Vec<ObjectId>> {
    let mut unused: HashSet<_> = stage.names()?.into_iter().collect();
    let mut wanted = Vec::new();
    for id in new.ids() {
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
        match unused.take(&sealed_name(id, object.version)) {
            Some(name) if !tree.states.diverts(id) => {
                object.inode = Some(Inode::from(&stage.stat_child(&name)?))
            }
            _ => wanted.push(id),
        }
    }
    take_over_directories(&tree.catalog, new);
    for name in unused {
        stage.unlink(&name, Kind::File)?;
    }
    Ok(wanted)
}

/// A crash of the primary can have an id given out again, and the operator has not spilled its new bearer.
fn stays_out(tree: &ReplicaTree, id: ObjectId, old: &Object, new: &Object) -> bool {
    let has_a_name_left = || id == ROOT || old.links.iter().any(|link| new.links.contains(link));
    match tree.states.state(id) {
        Some((ObjectState::Spilling, _)) => has_a_name_left(),
        _ => tree.states.stays_out(id),
    }
}

/// A directory that has only another id keeps its inode, and so whatever else is in it.
fn take_over_directories(old: &Catalog, new: &mut Catalog) {
    let spare = old.ids_where(|id, object| object.is_directory() && new.get(id).is_none());
    let by_path = |id| (old.path(id), old.inode(id));
    let mut spare: HashMap<_, _> = spare.into_iter().map(by_path).collect();
    if spare.is_empty() {
        return;
    }
    for id in new.ids_where(|_, object| object.is_directory() && object.inode.is_none()) {
        let inode = spare.remove(&new.path(id)).flatten();
        new.set_inode(id, inode);
    }
}

struct TreeSink<'a> {
    tree: &'a ReplicaTree,
    stage: &'a mut Stage,
    directory: Arc<Handle>,
    progress: &'a Alarm,
    staged: StagedCopy,
    unsent: HashSet<ObjectId>,
    wanted: usize,
    bytes: u64,
    sealed_at: Instant,
    shown_at: Instant,
}

impl DraftSink for TreeSink<'_> {
    fn expect(&self, id: ObjectId, kind: Kind) -> Result<(), Error> {
        if self.unsent.contains(&id) && self.staged.catalog.kind(id) == Some(kind) {
            return Ok(());
        }
        Err(Channel::unexpected())
    }

    fn create_file(&self, id: ObjectId, mode: u32) -> io::Result<Handle> {
        // The stage is closed to others, so most drafts can have their mode from the start.
        let node = NewNode::plain(Kind::File, mode & 0o777);
        let create = || self.directory.create(&draft_name(id), node);
        self.tree.space.wait_for(create)
    }

    /// The primary may have deleted what does not fit, so the copy is to begin again. The disk's own alarm has
    /// said why.
    fn out_of_space(&self) -> Error {
        Error::Busy("the disk has no room for the copy".into())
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
            self.stage.seal().context(STAGING, &self.tree.root_path)?;
            self.sealed_at = Instant::now();
        }
        Ok(())
    }

    fn take(&mut self, id: ObjectId, draft: Result<Draft, String>) -> Result<(), Error> {
        let Self { tree, staged, .. } = self;
        let was_wanted = self.unsent.remove(&id);
        let (true, Some(object)) = (was_wanted, staged.catalog.get_mut_quietly(id)) else {
            return Err(Channel::unexpected());
        };
        let draft = match draft {
            Ok(draft) => draft,
            Err(reason) => {
                let old = tree.catalog.get(id).filter(|old| old.kind == object.kind);
                object.inode = old.and_then(|old| old.inode);
                staged.failed.insert(id, reason);
                return Ok(());
            }
        };
        if let Some(file) = draft.file {
            let stat = file.stat().context(STAGING, &tree.root_path)?;
            object.inode = Some(Inode::from(&stat));
            if draft.is_steady {
                self.stage.note_exact(id, object.version);
            }
        } else {
            staged.descriptions.insert(id, draft.description);
        }
        if tree.states.diverts(id) && !tree.unswept.contains(&id) {
            staged.renewed.push(id);
        }
        self.count(0)
    }
}

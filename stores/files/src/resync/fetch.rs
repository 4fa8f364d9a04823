//! Stages a copy of the whole tree on a backup. The tree itself is left as it is, so this can fail anywhere.
//!
//! Only objects whose versions differ are asked for. Files that arrived unchanged are *sealed* in the stage
//! every few seconds, and the next attempt takes them from there. Of any other it keeps the blocks that are right.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Alarm, CaptureMode, Channel, DeleteGuard, Error};

use super::choose::{Choice, FreeFiles, base, choose};
use super::draft::{Draft, DraftSink, Drafter};
use super::listing::exchange_listings;
use crate::apply::FileReplica;
use crate::apply::stage::{
    Stage, StagedCopy, draft_name, plan_name, sealed_name, sealed_plan_name,
};
use crate::apply::tree::ReplicaTree;
use crate::catalog::{Catalog, Inode};
use crate::change::Kind;
use crate::dialogue::{FromBackup, FromPrimary, Goal, MOST_QUESTIONS, Round};
use crate::disk::{Handle, NewNode, Stat};
use crate::error::Context;

/// The time between two seals doubles from the first of these to the second, so that even a short attempt gets on.
const FIRST_SEAL: Duration = Duration::from_millis(250);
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
    // Our own descriptors would count as writers of the old copies.
    tree.handles.forget_all();
    let stage = &mut replica.stage;
    let directory = stage.seal().and_then(|()| stage.open());
    let directory = directory.context(STAGING, &tree.root_path)?;
    let Choice {
        wanted,
        leftovers,
        free,
    } = choose(tree, &directory, &mut staged).context(STAGING, &tree.root_path)?;
    // Linux tells each open file of a write error once. So the descriptor that seals is opened first, and the
    // background sync gets another, which cannot swallow that error.
    let reopened = directory
        .reader()
        .and_then(|_| directory.reopen(OFlags::RDONLY));
    let for_background = reopened.context(STAGING, &tree.root_path)?;
    let unsent = measure(&staged.catalog, &wanted, channel)?;
    let mut sink = TreeSink {
        total_objects: unsent.len(),
        total_bytes: unsent.values().sum(),
        finished_bytes: 0,
        began: Instant::now(),
        seal_at: Instant::now() + FIRST_SEAL,
        shown_at: Instant::now(),
        unsent,
        tree,
        stage,
        directory,
        progress,
        staged,
        free,
    };
    let mut drafter = Drafter::new(&tree.space, timeout);
    let mut wanted = wanted.into_iter();
    let take_rounds = || loop {
        let new = &sink.staged.catalog;
        let round = Round::gather(Goal::Copy, || {
            let Some((id, object)) = wanted.next().and_then(|id| Some((id, new.get(id)?))) else {
                return Ok(None);
            };
            let base = base(tree, new, id, sink.unsent.get(&id).copied().unwrap_or(0));
            let leftover = leftovers
                .get(&id)
                .and_then(|_| sink.directory.child(&draft_name(id)).ok());
            (drafter.want(id, object.version, base, leftover.map(Arc::new), channel)).map(Some)
        })?;
        match round {
            Some(round) => drafter.run(&round, channel, &mut sink)?,
            None => return channel.send(&FromBackup::Done),
        };
    };
    let (taken, synced) = syncing_beside(&for_background, take_rounds);
    synced.context(STAGING, &tree.root_path)?;
    // This may be a stop. If sealing fails too, the next attempt compares those files.
    taken.inspect_err(|_| drop(sink.stage.seal()))?;
    match replica.mode {
        // What was not sent has been deleted, and the journal says so.
        CaptureMode::Journal => {}
        CaptureMode::Snapshot { .. } => sink.leave_out_unsent(),
    }
    Ok(sink.staged)
}

/// Each object with its size on the primary, which is 0 unless it is a file.
fn measure(
    new: &Catalog,
    ids: &[ObjectId],
    channel: &mut Channel,
) -> Result<HashMap<ObjectId, u64>, Error> {
    let (files, others): (Vec<_>, Vec<_>) = ids.iter().partition(|&&id| new.is_file(id));
    let mut measured: HashMap<_, _> = others.into_iter().map(|id| (id, 0)).collect();
    for some in files.chunks(MOST_QUESTIONS) {
        channel.send(&FromBackup::Measure(some.to_vec()))?;
        let FromPrimary::Sizes(sizes) = channel.receive()? else {
            return Err(Channel::unexpected());
        };
        // Sparse files can be so large that the total would overflow.
        let most_bytes = u64::MAX / ids.len() as u64;
        measured.extend(
            some.iter()
                .copied()
                .zip(sizes.into_iter().map(|size| size.min(most_bytes))),
        );
    }
    Ok(measured)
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

struct TreeSink<'a> {
    tree: &'a ReplicaTree,
    stage: &'a mut Stage,
    directory: Arc<Handle>,
    progress: &'a Alarm,
    staged: StagedCopy,
    free: FreeFiles,
    /// Each with its size.
    unsent: HashMap<ObjectId, u64>,
    total_objects: usize,
    /// These count whole files, however little of them differs.
    total_bytes: u64,
    finished_bytes: u64,
    began: Instant,
    seal_at: Instant,
    shown_at: Instant,
}

impl TreeSink<'_> {
    /// `offset` is how far the file that is arriving has got.
    fn show_progress(&self, offset: u64) {
        let done_objects = self.total_objects - self.unsent.len();
        let done_bytes = self
            .finished_bytes
            .saturating_add(offset)
            .min(self.total_bytes);
        (self.tree.states).show_store_copy(done_bytes, self.total_bytes);
        self.progress.update(&format!(
            "copying from the primary: at object {done_objects} of {}, {} of {} KiB; `twinlog wait` \
             returns when it is done",
            self.total_objects,
            done_bytes >> 10,
            self.total_bytes >> 10
        ));
    }

    /// Has an object stay as it was. `None` if it has no old copy to stay with.
    fn keep_old(&mut self, id: ObjectId) -> Option<Sequence> {
        let new = self.staged.catalog.get_mut_quietly(id)?;
        let old = self
            .tree
            .catalog
            .get(id)
            .filter(|old| old.kind == new.kind)?;
        new.inode = Some(self.free.keep(old)?);
        Some(old.version)
    }

    /// A snapshot lists files that are gone when it comes to them. They stay as they were.
    fn leave_out_unsent(&mut self) {
        for id in std::mem::take(&mut self.unsent).into_keys() {
            match self.keep_old(id).zip(self.staged.catalog.get_mut(id)) {
                Some((version, new)) => new.version = version,
                None => drop(self.staged.catalog.remove(id)),
            }
        }
        let new = &mut self.staged.catalog;
        for id in new.parents_first() {
            new.drop_dangling_links(id);
            if new.is_nameless(id) {
                new.remove(id);
            }
        }
    }

    fn stage_draft(&mut self, id: ObjectId, version: Sequence, draft: Draft) -> io::Result<()> {
        let (name, sealed) = match (draft.patch, draft.file) {
            (Some((patch, _)), _) => {
                (self.tree.space).wait_for(|| patch.store(&self.directory, id))?;
                self.free.take(self.tree, &mut self.staged, id, patch);
                (plan_name(id), sealed_plan_name(id, version))
            }
            (None, Some(file)) => {
                (self.staged.catalog).set_inode(id, Some(Inode::from(&file.stat()?)));
                (draft_name(id), sealed_name(id, version))
            }
            (None, None) => {
                self.staged.descriptions.insert(id, draft.description);
                return Ok(());
            }
        };
        if draft.is_steady {
            self.stage.note_exact(name, sealed);
        }
        Ok(())
    }
}

impl DraftSink for TreeSink<'_> {
    fn expect(&self, id: ObjectId, kind: Kind) -> Result<(), Error> {
        if self.unsent.contains_key(&id) && self.staged.catalog.kind(id) == Some(kind) {
            return Ok(());
        }
        Err(Channel::unexpected())
    }

    fn create_file(&self, id: ObjectId, mode: u32) -> io::Result<Handle> {
        // The stage is closed to others, so most drafts can have their mode from the start.
        let node = NewNode::plain(Kind::File, mode & 0o777);
        let name = draft_name(id);
        let create = || {
            self.tree
                .space
                .wait_for(|| self.directory.create(&name, node))
        };
        match create() {
            // A leftover that was empty, or could not be read.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => self
                .directory
                .unlink(&name, Kind::File)
                .and_then(|()| create()),
            created => created,
        }
    }

    fn may_patch(&self, _: ObjectId, base: &Stat) -> bool {
        self.free.has(self.tree, base)
    }

    /// The primary may have deleted what does not fit, so the copy is to begin again. The disk's own alarm has
    /// said why.
    fn out_of_space(&self) -> Error {
        Error::Busy("the disk has no room for the copy".into())
    }

    fn count(&mut self, _: usize, offset: u64) -> Result<(), Error> {
        if self.shown_at.elapsed() >= PROGRESS_EVERY {
            self.shown_at = Instant::now();
            self.show_progress(offset);
        }
        if Instant::now() >= self.seal_at {
            self.stage.seal().context(STAGING, &self.tree.root_path)?;
            self.seal_at = Instant::now() + self.began.elapsed().min(SEAL_EVERY);
        }
        Ok(())
    }

    fn take(&mut self, id: ObjectId, draft: Result<Draft, String>) -> Result<(), Error> {
        let tree = self.tree;
        let size = self.unsent.remove(&id);
        let (size, object) = size
            .zip(self.staged.catalog.get(id))
            .ok_or_else(Channel::unexpected)?;
        self.finished_bytes += size;
        match draft {
            Ok(draft) => {
                (self.stage_draft(id, object.version, draft)).context(STAGING, &tree.root_path)?;
                if tree.states.diverts(id) && !tree.unswept.contains(&id) {
                    self.staged.renewed.push(id);
                }
            }
            Err(reason) => {
                self.keep_old(id);
                self.staged.failed.insert(id, reason);
            }
        }
        self.count(0, 0)
    }
}

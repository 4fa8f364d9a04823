//! Copies single objects beside apply, and puts them in place between two of its frames.
//!
//! Meanwhile the objects' changes go to their spill queues. A copy is put in place only when it is durable,
//! when what it replaces is saved, and when its queue has every change that it may hold.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use twinlog_journal::{ObjectId, Sequence, Timestamp};
use twinlog_replicator::{
    AfterCheckpoint, CaptureMode, Cause, CopyLease, DeleteGuard, Error, Hold, ReplicaAccess,
    Salvage, Skip, StoreApplier,
};

use super::draft::{Draft, DraftSink, Drafter};
use super::install::install;
use crate::apply::FileReplica;
use crate::apply::disk_space::DiskSpace;
use crate::apply::salvage::{Loss, Whole};
use crate::apply::tree::ReplicaTree;
use crate::change::Kind;
use crate::dialogue::{Goal, Round};
use crate::disk::{Handle, Stat};
use crate::error::Context;

/// A draft that waited for disk space would keep apply waiting too.
const TIMEOUT: Duration = Duration::ZERO;
/// Where the disk has ample room, a file of up to this size is replaced, which no reader or crash can find half done.
const MOST_REPLACED_BYTES: u64 = 64 << 20;

/// What the applier's thread hands over as a copy begins.
struct CopyJob {
    root: Arc<Handle>,
    space: Arc<DiskSpace>,
    salvage: Arc<Salvage>,
    /// Each object with its version, and the old file that its copy can go on from.
    objects: Vec<(ObjectId, Sequence, Option<Arc<Handle>>)>,
    old_copies: HashMap<ObjectId, OldFile>,
    /// The files whose old copies have just their own names.
    in_place: HashSet<ObjectId>,
}

/// A file that a copy is going to replace.
struct OldFile {
    cause: Cause,
    loss: Loss,
    /// The ctime at which an inspection has already saved it.
    saved_at: Option<Timestamp>,
}

/// Its drafts have no name, so nothing is left of them after a crash.
struct ObjectSink<'a> {
    lease: &'a CopyLease,
    root: &'a Handle,
    space: &'a DiskSpace,
    in_place: &'a HashSet<ObjectId>,
    drafts: HashMap<ObjectId, Result<Draft, String>>,
}

impl DraftSink for ObjectSink<'_> {
    fn create_file(&self, _: ObjectId, _: u32) -> io::Result<Handle> {
        let create = || self.root.create_unnamed(0o600);
        self.space.wait_at_most(TIMEOUT, create)
    }

    fn may_patch(&self, id: ObjectId, base: &Stat) -> bool {
        let is_cheap_to_replace = base.size <= MOST_REPLACED_BYTES && self.space.has_space();
        self.in_place.contains(&id) && !is_cheap_to_replace
    }

    fn out_of_space(&self) -> Error {
        let reason = "the backup's disk has no room for the blocks that differ; free space";
        Error::Unavailable(reason.into())
    }

    fn count(&mut self, bytes: usize, _: u64) -> Result<(), Error> {
        self.lease.count_bytes(bytes)
    }

    fn take(&mut self, id: ObjectId, draft: Result<Draft, String>) -> Result<(), Error> {
        self.drafts.insert(id, draft);
        Ok(())
    }
}

pub(crate) fn resync_objects(
    applier: &StoreApplier,
    replica: &ReplicaAccess<FileReplica>,
    lease: &CopyLease,
) -> Result<(), Error> {
    let ids = lease.ids().collect();
    let begin = |replica: &mut FileReplica| CopyJob::gather(&replica.tree, ids);
    let job = applier.hold()?.visit(replica, begin)?;
    let mut old_copies = job.old_copies;
    let mut objects = job.objects.into_iter();
    let mut channel = applier.compare()?;
    let mut drafter = Drafter::new(&job.space, TIMEOUT);
    loop {
        let round = Round::gather(Goal::Copy, || {
            let want = |(id, version, base)| drafter.want(id, version, base, None, &channel);
            objects.next().map(want).transpose()
        })?;
        let Some(round) = round else { return Ok(()) };
        let mut sink = ObjectSink {
            lease,
            root: &job.root,
            space: &job.space,
            in_place: &job.in_place,
            drafts: HashMap::new(),
        };
        let span = drafter.run(&round, &mut channel, &mut sink)?;
        save_losses(&job.salvage, &mut old_copies, &sink)?;
        // No name may lead to a copy that a power cut could take back.
        let synced = job.root.sync_file_system();
        synced.map_err(|error| Error::Unavailable(format!("cannot sync a copy: {error}")))?;

        // From here on, the queue can make the copy exact with no primary.
        let hold = hold_after_span(applier, span.end)?;
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        let ids = round.wants.iter().map(|want| want.id);
        let ids = ids.filter(|&id| lease.holds(id));
        let lacking = || Err("the primary does not have it".into());
        let drafts = ids.map(|id| (id, sink.drafts.remove(&id).unwrap_or_else(lacking)));
        let drafts = drafts.collect();
        let outcomes;
        (outcomes, old_copies) = hold.visit(replica, move |replica| {
            let outcomes = install(replica, drafts)?;
            let tree = &replica.tree;
            for &(id, _) in outcomes.iter().filter(|(_, outcome)| outcome.is_ok()) {
                if let Some(OldFile { cause, loss, .. }) = old_copies.remove(&id)
                    && cause == Cause::Stray
                    && !tree.catalog.has_inode(id, loss.stat.key)
                {
                    tree.orphans.keep(loss.handle, loss.path, &loss.stat);
                }
            }
            Ok((outcomes, old_copies))
        })?;
        // The new inodes are stored before the lease says that the copies are in place.
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        for (id, outcome) in outcomes {
            match outcome {
                Ok(()) => lease.copied(id, &Skip::Through(span.as_of, Vec::new())),
                Err(reason) => lease.failed(id, &Error::Unavailable(reason)),
            }
        }
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        drop(hold);
    }
}

/// Holds apply once it has read every change that the primary may have seen, the last of which is `end`.
pub(crate) fn hold_after_span(applier: &StoreApplier, end: Sequence) -> Result<Hold, Error> {
    applier.hold_after(match applier.capture() {
        CaptureMode::Journal => end,
        CaptureMode::Snapshot { .. } => Sequence::NONE,
    })
}

impl CopyJob {
    fn gather(tree: &ReplicaTree, ids: Vec<ObjectId>) -> Result<Self, Error> {
        // No worker may still be writing what is about to be hashed.
        tree.workers.drain()?;
        let mut objects = Vec::new();
        let mut old_copies = HashMap::new();
        let mut in_place = HashSet::new();
        for id in ids {
            let Some(object) = tree.catalog.get(id) else {
                tree.states.release(id);
                continue;
            };
            let base = match object.kind {
                Kind::File => tree.file_at(&tree.catalog.path(id)),
                _ => None,
            };
            if let Some(old) = base.clone().and_then(|base| OldFile::of(tree, id, base)) {
                if tree.is_in_place(id, &old.loss.stat) {
                    // Our own descriptor would count as a writer.
                    tree.handles.forget(id);
                    in_place.insert(id);
                }
                old_copies.insert(id, old);
            }
            objects.push((id, object.version, base));
        }
        Ok(Self {
            root: Arc::clone(tree.handles.root()),
            space: Arc::clone(&tree.space),
            salvage: Arc::clone(&tree.salvage),
            objects,
            old_copies,
            in_place,
        })
    }
}

impl OldFile {
    /// `None` if something else has the object's name. That is saved when it is in the way.
    fn of(tree: &ReplicaTree, id: ObjectId, file: Arc<Handle>) -> Option<Self> {
        let loss = Loss::full(file, tree.catalog.path(id)).ok()?;
        let cause = if tree.disputed.contains(&id) {
            Cause::Disputed
        } else if tree.suspects.contains(&id) {
            Cause::Stray
        } else {
            Cause::Replaced
        };
        let saved_at = tree.is_saved(&loss.stat).then_some(loss.stat.ctime);
        let is_old_copy = tree.is_old_copy(id, loss.stat.key);
        is_old_copy.then_some(Self {
            cause,
            loss,
            saved_at,
        })
    }
}

/// It runs beside apply, which leaves these files alone meanwhile. One that cannot be saved is not replaced,
/// except at the operator's word.
fn save_losses(
    salvage: &Arc<Salvage>,
    old_copies: &mut HashMap<ObjectId, OldFile>,
    sink: &ObjectSink<'_>,
) -> Result<(), Error> {
    for cause in [Cause::Disputed, Cause::Stray, Cause::Replaced] {
        let mut batch = salvage.begin(cause.clone());
        for (&id, draft) in &sink.drafts {
            let new = draft.as_ref().ok().and_then(Draft::content);
            let old = old_copies.get_mut(&id).filter(|old| old.cause == cause);
            let Some((new, OldFile { loss, saved_at, .. })) = new.zip(old) else {
                continue;
            };
            // Someone may have gone on writing it.
            loss.stat = loss.handle.stat().context("save", &loss.path)?;
            if *saved_at == Some(loss.stat.ctime) {
                continue;
            }
            let old = loss.clone();
            let loss = match cause {
                Cause::Disputed if old.is_same_as(&new) => None,
                Cause::Disputed => old.clone().against(&new, &batch, Whole::Any).or(Some(old)),
                Cause::Stray => old.against(&new, &batch, Whole::Any),
                _ => old.against(&new, &batch, Whole::Small),
            };
            if let Some(loss) = loss
                && let Err(error) = loss.save(&mut batch)
                && sink.lease.guard == DeleteGuard::On
            {
                sink.lease.failed(id, &error);
            }
        }
        batch.commit()?;
    }
    Ok(())
}

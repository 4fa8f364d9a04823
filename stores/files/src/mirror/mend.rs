//! Copies single objects beside apply, and puts them in place between two of its frames.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::RenameFlags;
use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::{AfterCheckpoint, Cause, CopyLease, DeleteGuard, Error, Salvage, Skip};

use super::draft::{Draft, Drafter, Receiver};
use super::room::Room;
use super::salvage::Loss;
use super::tree::Tree;
use super::way::duplicate;
use super::{FileVerifier, Mirror};
use crate::catalog::{Inode, Object};
use crate::change::{Description, Kind, Link, Name};
use crate::copy::{Goal, Round};
use crate::disk::{Handle, NewNode};
use crate::error::Context;
use crate::membership::Groups;

/// A draft that waited for room would keep apply waiting too.
const TIMEOUT: Duration = Duration::ZERO;

/// Its drafts have no name, so nothing is left of them after a crash.
struct Intake<'a> {
    lease: &'a CopyLease,
    root: Arc<Handle>,
    room: Arc<Room>,
    drafts: HashMap<ObjectId, Result<Draft, String>>,
}

impl Receiver for Intake<'_> {
    fn create(
        &mut self,
        _: ObjectId,
        description: &Description,
    ) -> Result<io::Result<Option<Handle>>, Error> {
        let create = || {
            self.room
                .wait_at_most(TIMEOUT, || self.root.create_unnamed(0o600))
        };
        Ok((description.kind == Kind::File).then(create).transpose())
    }

    fn count(&mut self, bytes: usize) -> Result<(), Error> {
        self.lease.count_bytes(bytes)
    }

    fn take(&mut self, id: ObjectId, draft: Result<Draft, String>) -> Result<(), Error> {
        self.drafts.insert(id, draft);
        Ok(())
    }
}

pub(super) fn resync(verifier: &FileVerifier, lease: &CopyLease) -> Result<(), Error> {
    let FileVerifier {
        applier, mirror, ..
    } = verifier;
    let ids: Vec<_> = lease.ids().collect();
    let (root, room, salvage, objects, mut losses, saved) =
        applier.hold()?.visit(mirror, |Mirror { tree, .. }| {
            // No worker may still be writing what is about to be hashed.
            tree.workers.drain()?;
            let mut losses = HashMap::new();
            // The ctimes at which an inspection has saved some of them.
            let mut saved = HashMap::new();
            let found = |id| {
                let Some(object) = tree.catalog.get(id) else {
                    tree.states.release(id);
                    return None;
                };
                let path = tree.catalog.path(id);
                let base = (object.kind == Kind::File).then(|| tree.file_at(&path));
                let base = base.flatten();
                if let Some((cause, loss)) = base.clone().and_then(|old| tree.loss(id, old, path)) {
                    saved.extend(tree.is_saved(&loss.stat).then_some((id, loss.stat.ctime)));
                    losses.insert(id, (cause, loss));
                }
                Some((id, object.version, base))
            };
            Ok((
                Arc::clone(tree.handles.root()),
                Arc::clone(&tree.room),
                Arc::clone(&tree.salvage),
                ids.into_iter().filter_map(found).collect::<Vec<_>>(),
                losses,
                saved,
            ))
        })?;
    let mut channel = applier.compare()?;
    let mut objects = objects.into_iter();
    let mut drafter = Drafter {
        room: Arc::clone(&room),
        timeout: TIMEOUT,
        bases: HashMap::new(),
    };
    let mut intake = Intake {
        lease,
        root,
        room,
        drafts: HashMap::new(),
    };
    loop {
        let round = Round::gather(Goal::Copy, || {
            objects
                .next()
                .map(|(id, version, base)| drafter.want(id, version, base, &channel))
                .transpose()
        })?;
        if round.wants.is_empty() {
            return Ok(());
        }
        let span = drafter
            .run(&round, &mut channel, &mut intake)
            .map_err(|error| match error {
                Error::Cancelled if applier.require_flowing().is_ok() => Error::Unavailable(
                    "the backup's disk has no room for a second copy of it; free space".into(),
                ),
                other => other,
            })?;
        save_losses(&salvage, &mut losses, &saved, &intake)?;
        // No name may lead to a copy that a power cut could take back.
        intake
            .root
            .sync_file_system()
            .map_err(|error| Error::Unavailable(format!("cannot sync a copy: {error}")))?;
        // From here on, the queue can make the copy exact with no primary.
        let end = if !applier.capture().journals_changes() {
            Default::default()
        } else {
            span.end
        };
        let hold = applier.hold_after(end)?;
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        let ids = round
            .wants
            .iter()
            .map(|want| want.id)
            .filter(|&id| lease.holds(id));
        let lacking = || Err("the primary does not have it".into());
        let drafts = ids.map(|id| (id, intake.drafts.remove(&id).unwrap_or_else(lacking)));
        let drafts = drafts.collect();
        let outcomes;
        (outcomes, losses) = hold.visit(mirror, move |mirror| {
            let outcomes = mirror.install(drafts)?;
            for (id, _) in outcomes.iter().filter(|(_, outcome)| outcome.is_ok()) {
                if let Some((Cause::Stray, old)) = losses.remove(id) {
                    mirror.tree.orphans.keep(old.handle, old.path, &old.stat);
                }
            }
            Ok((outcomes, losses))
        })?;
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        for (id, outcome) in outcomes {
            match outcome {
                Ok(()) => lease.copied(id, &Skip::Through(span.as_of, Vec::new())),
                Err(reason) => lease.failed(id, &Error::Unavailable(reason)),
            }
        }
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        drop(hold);
        intake.drafts.clear();
    }
}

impl Tree {
    /// What replacing `old` may destroy. Anything else under the object's name is saved when it is in the way.
    fn loss(&self, id: ObjectId, old: Arc<Handle>, path: PathBuf) -> Option<(Cause, Loss)> {
        let loss = Loss::whole(old, path).ok()?;
        let own = self.catalog.get(id)?.inode;
        let key = loss.stat.key;
        let is_old_copy = own.is_some_and(|own| own.key == key) || self.site.is_relic(key);
        let cause = if self.disputed.contains(&id) {
            Cause::Disputed
        } else if self.suspects.contains(&id) {
            Cause::Stray
        } else {
            Cause::Replaced
        };
        is_old_copy.then_some((cause, loss))
    }
}

/// It runs beside apply, which leaves these files alone meanwhile. One that cannot be saved is not replaced,
/// except at the operator's word.
fn save_losses(
    salvage: &Arc<Salvage>,
    losses: &mut HashMap<ObjectId, (Cause, Loss)>,
    saved: &HashMap<ObjectId, Timestamp>,
    intake: &Intake<'_>,
) -> Result<(), Error> {
    for cause in [Cause::Disputed, Cause::Stray, Cause::Replaced] {
        let mut batch = salvage.begin(cause.clone());
        for (&id, draft) in &intake.drafts {
            let new = draft.as_ref().ok().and_then(|draft| draft.file.as_ref());
            let old = losses
                .get_mut(&id)
                .filter(|(its_cause, _)| *its_cause == cause);
            let Some((new, (_, old))) = new.zip(old) else {
                continue;
            };
            // Someone may have gone on writing it.
            old.stat = old.handle.stat().context("save", &old.path)?;
            if saved.get(&id) == Some(&old.stat.ctime) {
                continue;
            }
            let old = old.clone();
            let loss = match cause {
                Cause::Disputed => Some(old).filter(|old| !old.is_same_as(new)),
                Cause::Stray => old.against(new, u64::MAX),
                _ => old.against(new, batch.limit_bytes()),
            };
            if let Some(Err(error)) = loss.map(|loss| loss.save(&mut batch))
                && intake.lease.guard == DeleteGuard::On
            {
                intake.lease.failed(id, &error);
            }
        }
        batch.commit()?;
    }
    Ok(())
}

type Outcomes<T> = Vec<(ObjectId, Result<T, String>)>;

impl Mirror {
    /// After a crash, a recovery takes a new inode under a spilled object's name for that object.
    fn install(&mut self, mut drafts: Outcomes<Draft>) -> Result<Outcomes<()>, Error> {
        let site = Arc::clone(&self.tree.site);
        let _turn = site.turn.lock();
        drafts.sort_by_cached_key(|(id, _)| self.tree.catalog.path(*id));
        let awaited = self
            .tree
            .states
            .diverted()
            .into_iter()
            .filter_map(|id| self.tree.catalog.get(id));
        let sweeps = drafts.iter().any(|(id, _)| self.tree.unswept.contains(id));
        let awaited = HashSet::from_iter(
            awaited
                .filter(|_| sweeps)
                .flat_map(|object| object.links.clone()),
        );
        let mut outcomes = Vec::new();
        for (id, draft) in drafts {
            let Some(object) = self.tree.catalog.get_mut(id).cloned() else {
                continue;
            };
            let put = draft.map(|draft| match (object.kind, draft.description.kind) {
                (Kind::Directory, Kind::Directory) => {
                    self.put_directory(id, &object, &draft.description, &awaited)
                }
                (known, sent) if known == sent => self.put_other(id, &object, draft),
                _ => Err(io::ErrorKind::InvalidData.into()),
            });
            if matches!(put, Ok(Ok(()))) {
                self.tree.acquit(id);
            }
            outcomes.push(match put {
                // The journal never said that the other one had gone.
                Ok(Err(error)) if error.kind() == io::ErrorKind::AlreadyExists => {
                    return Err(Error::Mismatch(format!(
                        "another object has the name of {}",
                        self.tree.catalog.name(id)
                    )));
                }
                Ok(Err(error)) if self.tree.room.is_objects_fault(&error) => {
                    (id, Err(format!("it cannot be put in place ({error})")))
                }
                Ok(put) => (
                    id,
                    Ok(put.with_path("put in place", || self.tree.path(id))?),
                ),
                Err(reason) => (id, Err(reason)),
            });
        }
        self.tree.catalog.unsaved().insert(crate::change::ROOT);
        self.stage.remove()?;
        Ok(outcomes)
    }

    fn put_directory(
        &mut self,
        id: ObjectId,
        object: &Object,
        description: &Description,
        awaited: &HashSet<Link>,
    ) -> io::Result<()> {
        let tree = &mut self.tree;
        if let Some(link) = object.links.first().filter(|_| object.inode.is_none()) {
            let site = Arc::clone(&tree.site);
            let parent = tree.handles.open(&tree.catalog, link.parent)?;
            let inode =
                site.keeping_mtime(&parent, || tree.create(id, link, description, false, true))?;
            tree.set_inode(id, Some(inode));
            tree.catalog.unsaved().insert(link.parent);
        }
        let directory = tree.handles.open(&tree.catalog, id)?;
        if tree.unswept.contains(&id) {
            let mut unwanted = Vec::new();
            for link in directory
                .names()?
                .into_iter()
                .map(|name| Link { parent: id, name })
            {
                let is_unheld =
                    tree.site.holders(directory.stat_child(&link.name)?.key) == Groups::NONE;
                if is_unheld
                    && !awaited.contains(&link)
                    && !tree.site.is_stage(&link.name)
                    && tree.answers_for(&link)
                {
                    unwanted.push(link);
                }
            }
            tree.save_and_remove(&directory, &unwanted)?;
            tree.unswept.remove(&id);
        }
        let mtime = if object.membership.is_carried {
            object.mtime
        } else {
            directory.stat()?.mtime
        };
        tree.room.wait_for(|| {
            directory.conform(&Description {
                mtime,
                ..description.clone()
            })
        })
    }

    /// Each name goes from the old copy to the new one in one step.
    fn put_other(&mut self, id: ObjectId, object: &Object, draft: Draft) -> io::Result<()> {
        let stage = self.stage.open()?;
        let tree = &mut self.tree;
        let new = match draft.file {
            Some(file) => file,
            None => {
                let made = tree.room.wait_for(|| {
                    stage.create(&Name::passing(), NewNode::private(&draft.description))
                })?;
                tree.room
                    .wait_for(|| made.conform(&draft.description))
                    .map(|()| made)?
            }
        };
        let mut places = Vec::new();
        for link in &object.links {
            let directory = tree.handles.open(&tree.catalog, link.parent)?;
            let is_old_copy =
                |key| object.inode.is_some_and(|old| old.key == key) || tree.site.is_relic(key);
            if directory
                .stat_child(&link.name)
                .is_ok_and(|found| found.kind == Kind::Directory || !is_old_copy(found.key))
            {
                tree.clear_way(&directory, link)?;
            }
            let passing = Name::passing();
            tree.room.wait_for(|| stage.link(&passing, &new))?;
            places.push((link, passing));
        }
        // The inode that takes the names if they lie in another subvolume or project than the stage.
        let mut across: Option<Handle> = None;
        for (link, passing) in places {
            let directory = tree.handles.open(&tree.catalog, link.parent)?;
            let rename = |from: &Handle| {
                from.rename(&passing, (&directory, &link.name), RenameFlags::empty())
            };
            tree.site.keeping_mtime(&directory, || {
                match tree.room.wait_for(|| rename(&stage)) {
                    Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
                    other => return other,
                }
                match &across {
                    Some(copy) => directory.link(&passing, copy)?,
                    None => {
                        across = Some(duplicate(&new, &directory, &passing)?);
                        stage.sync_file_system()?;
                    }
                }
                rename(&directory)
            })?;
            tree.catalog.unsaved().insert(link.parent);
        }
        tree.handles.forget(id);
        tree.set_inode(id, Some(Inode::from(&across.unwrap_or(new).stat()?)));
        Ok(())
    }
}

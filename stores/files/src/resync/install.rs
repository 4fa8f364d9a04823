//! Puts copies of single objects in place, on the applier's thread.
//!
//! Each name goes from the old copy to the new one in a single rename, so a reader sees one or the other.
//! After a crash, a recovery takes a new inode under a spilled object's name for that object. A file
//! with a patch is changed in place instead, and a recovery finishes that.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use rustix::fs::RenameFlags;
use twinlog_journal::ObjectId;
use twinlog_replicator::Error;

use super::CHANGED_MEANWHILE;
use super::draft::Draft;
use crate::apply::FileReplica;
use crate::apply::conflicts::duplicate;
use crate::apply::patch::Patch;
use crate::apply::stage::{Descriptions, draft_name};
use crate::apply::tree::ReplicaTree;
use crate::catalog::{Inode, Object};
use crate::change::{Description, Kind, Link, Name, ROOT};
use crate::disk::{Handle, NewNode};
use crate::error::Context;

/// For each object, what has become of it, or why it failed.
pub(super) type Outcomes<T> = Vec<(ObjectId, Result<T, String>)>;

pub(super) fn install(
    replica: &mut FileReplica,
    mut drafts: Outcomes<Draft>,
) -> Result<Outcomes<()>, Error> {
    let FileReplica { tree, stage, .. } = replica;
    let shared = Arc::clone(&tree.shared);
    let _names = shared.names_lock.lock();
    // What a copy of the whole tree has left there would be taken for part of this one.
    stage.remove()?;
    drafts.sort_by_cached_key(|(id, _)| tree.catalog.path(*id));
    // A sweep must leave the names of objects that still await their own copies.
    let mut awaited = HashSet::new();
    if drafts.iter().any(|(id, _)| tree.unswept.contains(id)) {
        for id in tree.states.diverted() {
            awaited.extend(tree.catalog.links(id).iter().cloned());
        }
    }
    let mut outcomes = Vec::new();
    let mut patched = Descriptions::new();
    for (id, draft) in drafts {
        let Some(object) = tree.catalog.get_mut(id).cloned() else {
            continue;
        };
        let put = draft.map(|draft| match object.kind {
            kind if kind != draft.description.kind => Err(io::ErrorKind::InvalidData.into()),
            Kind::Directory => put_directory(tree, id, &object, &draft.description, &awaited),
            _ => match (&draft.patch, &draft.file) {
                (Some((patch, _)), Some(blocks)) => {
                    stage_patch(tree, &*stage.open()?, id, patch, blocks)?;
                    patched.insert(id, draft.description);
                    Ok(())
                }
                _ => put_other(tree, &*stage.open()?, id, &object, draft),
            },
        });
        let outcome = match put {
            // The journal never said that the other one had gone.
            Ok(Err(error)) if error.kind() == io::ErrorKind::AlreadyExists => {
                let reason = format!("another object has the name of {}", tree.catalog.name(id));
                return Err(Error::Mismatch(reason));
            }
            Ok(Err(error)) if tree.space.is_objects_fault(&error) => {
                Err(format!("it cannot be put in place ({error})"))
            }
            Ok(put) => {
                put.with_path("put in place", || tree.path(id))?;
                tree.clear_suspicion(id);
                Ok(())
            }
            Err(reason) => Err(reason),
        };
        outcomes.push((id, outcome));
    }
    tree.catalog.unsaved().insert(ROOT);
    if !patched.is_empty() {
        tree.sync()?;
    }
    replica.header.pending = patched;
    let mut failed = replica.install_patches()?;
    for (id, outcome) in &mut outcomes {
        if let Some(reason) = failed.remove(id) {
            *outcome = Err(reason);
        }
    }
    replica.stage.remove()?;
    Ok(outcomes)
}

fn stage_patch(
    tree: &ReplicaTree,
    stage: &Handle,
    id: ObjectId,
    patch: &Patch,
    blocks: &Handle,
) -> io::Result<()> {
    let base = tree.file_at(&tree.catalog.path(id));
    let base = base.ok_or(io::ErrorKind::NotFound)?.stat()?;
    if !patch.fits(&base) || !tree.is_in_place(id, &base) {
        return Err(io::Error::other(CHANGED_MEANWHILE));
    }
    tree.space
        .wait_for(|| stage.link(&draft_name(id), blocks))?;
    tree.space.wait_for(|| patch.store(stage, id))
}

/// A directory keeps its inode, and so what it holds. Only its attributes are replaced.
fn put_directory(
    tree: &mut ReplicaTree,
    id: ObjectId,
    object: &Object,
    description: &Description,
    awaited: &HashSet<Link>,
) -> io::Result<()> {
    if object.inode.is_none() && !object.links.is_empty() {
        tree.place_directory(id, description)?;
    }
    let directory = tree.handle(id)?;
    if tree.unswept.contains(&id) {
        let mut unwanted = Vec::new();
        for link in directory.links(id)? {
            if tree.is_unowned(directory.stat_child(&link.name)?.key)
                && !awaited.contains(&link)
                && !tree.shared.is_stage(&link.name)
                && tree.answers_for(&link)
            {
                unwanted.push(link);
            }
        }
        tree.save_and_remove(&directory, &unwanted)?;
        tree.unswept.remove(&id);
    }
    // Names have gone on changing since the primary described it.
    let mut description = description.clone();
    description.mtime = if object.membership.is_carried {
        object.mtime
    } else {
        directory.stat()?.mtime
    };
    tree.set_description(&directory, &description)
}

/// All that can fail for lack of space is done before the first name is switched.
fn put_other(
    tree: &mut ReplicaTree,
    stage: &Handle,
    id: ObjectId,
    object: &Object,
    draft: Draft,
) -> io::Result<()> {
    let new = match draft.file {
        Some(file) => file,
        None => {
            let node = NewNode::private(&draft.description);
            let create = || stage.create(&Name::passing(), node);
            let made = tree.space.wait_for(create)?;
            tree.set_description(&made, &draft.description)?;
            Arc::new(made)
        }
    };
    let mut places = Vec::new();
    for link in &object.links {
        let directory = tree.handle(link.parent)?;
        if let Ok(found) = directory.stat_child(&link.name)
            && (found.kind == Kind::Directory || !tree.is_old_copy(id, found.key))
        {
            tree.free_name(&directory, link)?;
        }

        let passing = Name::passing();
        tree.space.wait_for(|| stage.link(&passing, &new))?;
        places.push((link, passing));
    }
    // The inode that takes the names if they lie in another subvolume or project than the stage.
    let mut across: Option<Handle> = None;
    for (link, passing) in places {
        let directory = tree.handle(link.parent)?;
        let rename =
            |from: &Handle| from.rename(&passing, (&directory, &link.name), RenameFlags::empty());
        tree.shared.keeping_mtime(&directory, || {
            match tree.space.wait_for(|| rename(stage)) {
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
    tree.set_inode(
        id,
        Some(Inode::from(&across.as_ref().unwrap_or(&new).stat()?)),
    );
    Ok(())
}

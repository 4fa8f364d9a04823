//! Before the first copy of a node that rejoins is put in place, saves what that would destroy.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io};

use twinlog_journal::{ObjectId, StoreKind};
use twinlog_replicator::{Brake, Error};

use super::fetch::Fetched;
use super::stage::{Stage, draft_name, sealed_name};
use super::tree::Tree;
use crate::catalog::Object;
use crate::change::{Kind, Link, ROOT};
use crate::conversion::OWN_VERSION;
use crate::disk::{Handle, NewNode};
use crate::error::Context;

const PIECE_BYTES: usize = 1 << 20;

/// Saves each object that this node may have changed, unless the primary has the same under that name.
pub(super) fn save(
    tree: &Tree,
    stage: &mut Stage,
    fetched: &Fetched,
    folder: &Path,
) -> Result<(), Error> {
    let (old, new) = (&tree.catalog, &fetched.catalog);
    // Where the brake would have held, the primary's word is not taken for what is obsolete.
    let saves_all = Brake::On
        .check(
            StoreKind::Files,
            old.len() as u64,
            (new.len() + fetched.left.len()) as u64,
        )
        .is_err();
    let by_name = HashMap::<&Link, ObjectId>::from_iter(
        new.iter()
            .flat_map(|(id, object)| object.links.iter().map(move |link| (link, id))),
    );
    let (mut namesakes, stage) = (
        HashMap::from([(ROOT, ROOT)]),
        stage.open().context("open the stage in", &tree.root_path)?,
    );
    for id in old.parents_first() {
        tree.halt.check()?;
        let Some((object, link)) = old
            .get(id)
            .and_then(|object| Some((object, object.links.first()?)))
        else {
            continue;
        };
        let namesake = namesakes.get(&link.parent).and_then(|&parent| {
            by_name.get(&Link {
                parent,
                name: link.name.clone(),
            })
        });
        let namesake = namesake
            .and_then(|&id| Some((id, new.get(id)?)))
            .filter(|(_, other)| other.kind == object.kind);
        namesakes.extend(
            namesake
                .filter(|_| object.is_directory())
                .map(|(other, _)| (id, other)),
        );
        let is_own = object.version == OWN_VERSION
            || (saves_all && new.get(id).is_none_or(|new| new.version != object.version));
        if !is_own || !object.membership.is_carried {
            continue;
        }
        let (own, to) = (tree.open(id)?, folder.join(old.path(link.parent)));
        let keep = || match namesake {
            Some(namesake) if is_same(&own, namesake, &stage, fetched)? => Ok(()),
            _ => copy(&own, &to, link),
        };
        keep().with_path("save", || tree.path(id))?;
    }
    if folder.exists() {
        Handle::open_root(folder)
            .and_then(|folder| folder.sync_file_system())
            .context("sync", folder)?;
    }
    Ok(())
}

fn is_same(
    own: &Handle,
    (id, object): (ObjectId, &Object),
    stage: &Handle,
    fetched: &Fetched,
) -> io::Result<bool> {
    match object.kind {
        Kind::Symlink => Ok(fetched
            .descriptions
            .get(&id)
            .map(|theirs| theirs.target.to_vec())
            == Some(own.target()?)),
        Kind::File => {
            let Ok(theirs) = stage
                .child(&draft_name(id))
                .or_else(|_| stage.child(&sealed_name(id, object.version)))
            else {
                return Ok(false);
            };
            let size = own.stat()?.size;
            let mut is_same = size == theirs.stat()?.size;
            for offset in (0..size).step_by(PIECE_BYTES) {
                is_same = is_same
                    && own.read(offset, PIECE_BYTES)? == theirs.read(offset, PIECE_BYTES)?;
            }
            Ok(is_same)
        }
        _ => Ok(true),
    }
}

fn copy(own: &Handle, directory: &Path, link: &Link) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let stat = own.stat()?;
    let (directory, description) = (Handle::open_root(directory)?, own.describe(&stat)?);
    if description.kind == Kind::Directory {
        return fs::create_dir_all(Path::new(&directory.proc_path()).join(link.name.as_os_str()));
    }
    // An earlier attempt may have left a part of it.
    let _ = directory.unlink(&link.name, description.kind);
    let saved = directory.create(&link.name, NewNode::private(&description))?;
    if description.kind == Kind::File {
        saved.writer()?.set_len(stat.size)?;
        for offset in (0..stat.size).step_by(PIECE_BYTES) {
            let piece = own.read(offset, PIECE_BYTES)?;
            if piece.iter().any(|&byte| byte != 0) {
                saved.writer()?.write_all_at(&piece, offset)?;
            }
        }
    }
    // This file system may lack what some attributes need.
    let _ = saved.conform(&description);
    Ok(())
}

//! The backup's half of a resync. It stages what differs, and leaves the tree as it is.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use twinlog_journal::ObjectId;
use twinlog_replicator::{Alarm, Channel, Error};

use super::Descriptions;
use super::room::is_full;
use super::stage::{Stage, draft_name, sealed_name};
use super::tree::Tree;
use crate::catalog::{Catalog, Inode, Object, SUSPECT};
use crate::change::{Description, Kind, ROOT};
use crate::copy::{Batches, Listed, Piece, receive_each};
use crate::disk::{Handle, NewNode};
use crate::error::Context;

/// An interrupted copy loses about this much work, and the file that it was at.
const SEAL_EVERY: Duration = Duration::from_secs(5);
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

/// The primary's catalog, with the inodes that its objects have here.
pub(super) struct Fetched {
    objects: HashMap<ObjectId, Object>,
    descriptions: Descriptions,
}

impl Fetched {
    /// Makes it the catalog. Returns the objects that an arrangement must still make or conform.
    pub(super) fn replace(self, catalog: &mut Catalog) -> Descriptions {
        let ids = Vec::from_iter(catalog.iter().map(|(id, _)| id));
        for id in ids.into_iter().filter(|id| !self.objects.contains_key(id)) {
            catalog.remove(id);
        }
        for (id, mut object) in self.objects {
            let old = catalog.get(id);
            let is_kept =
                |old: &Object| old.inode == object.inode && !self.descriptions.contains_key(&id);
            if old.is_some_and(|old| old.version == SUSPECT && is_kept(old)) {
                object.version = SUSPECT;
            }
            if old != Some(&object) {
                catalog.insert(id, object);
            }
        }
        self.descriptions
    }
}

pub(super) fn fetch(
    tree: &Tree,
    stage: &mut Stage,
    channel: &mut Channel,
    progress: &Alarm,
    patience: Duration,
) -> Result<Fetched, Error> {
    let mut objects = receive_listing(channel)?;
    let directory = stage.seal().and_then(|()| stage.open());
    let directory = directory.context("stage a copy in", &tree.root_path)?;
    let wanted = choose(&tree.catalog, &directory, &mut objects);
    let wanted = wanted.context("stage a copy in", &tree.root_path)?;
    let mut batches = Batches::new(channel);
    for &id in &wanted {
        batches.push(id, size_of::<ObjectId>())?;
    }
    batches.finish()?;

    let mut intake = Intake {
        tree,
        stage,
        directory,
        fetched: Fetched {
            objects,
            descriptions: Descriptions::new(),
        },
        patience,
        draft: None,
        objects: 0,
        bytes: 0,
    };
    let (mut sealed_at, mut shown_at) = (Instant::now(), Instant::now());
    receive_each(channel, |piece| {
        intake.take(piece)?;
        if shown_at.elapsed() >= PROGRESS_EVERY {
            shown_at = Instant::now();
            progress.update(&format!(
                "copying from the primary: at object {} of {}, {} KiB so far; \
                 `twinlog wait` returns when it is done",
                intake.objects,
                wanted.len(),
                intake.bytes >> 10
            ));
        }
        if sealed_at.elapsed() >= SEAL_EVERY {
            intake
                .stage
                .seal()
                .context("stage a copy in", &tree.root_path)?;
            sealed_at = Instant::now();
        }
        Ok(())
    })?;
    match intake.draft {
        Some(_) => Err(Channel::unexpected()),
        None => Ok(intake.fetched),
    }
}

fn receive_listing(channel: &mut Channel) -> Result<HashMap<ObjectId, Object>, Error> {
    let mut objects = HashMap::new();
    receive_each(channel, |listed: Listed| {
        let object = objects.entry(listed.id).or_insert(Object {
            kind: listed.kind,
            version: listed.version,
            mtime: listed.mtime,
            links: Vec::new(),
            inode: None,
        });
        object.links.extend(listed.link);
        Ok(())
    })?;
    objects.retain(|&id, object| (id == ROOT) == object.links.is_empty());
    match objects.get(&ROOT).is_some_and(Object::is_directory) {
        true => Ok(objects),
        false => Err(Channel::unexpected()),
    }
}

/// Gives each object the inode that already serves for it, and returns those that must be sent.
fn choose(
    catalog: &Catalog,
    stage: &Handle,
    objects: &mut HashMap<ObjectId, Object>,
) -> io::Result<Vec<ObjectId>> {
    let mut unused = HashSet::<_>::from_iter(stage.names()?);
    let mut wanted = Vec::new();
    for (&id, object) in objects {
        let old = catalog
            .get(id)
            .filter(|old| old.kind == object.kind && old.inode.is_some());
        let is_current = old.is_some_and(|old| old.version == object.version) && id != ROOT;
        if is_current || object.is_directory() {
            object.inode = old.and_then(|old| old.inode);
        }
        if is_current {
            continue;
        }
        match unused.take(&sealed_name(id, object.version)) {
            Some(name) => object.inode = Some(Inode::from(&stage.stat_child(&name)?)),
            None => wanted.push(id),
        }
    }
    for name in unused {
        stage.unlink(&name, Kind::File)?;
    }
    // The order in which they were made, which is near to their order on the primary's disk.
    wanted.sort_unstable();
    Ok(wanted)
}

/// A regular file that is arriving.
struct Draft {
    id: ObjectId,
    description: Description,
    handle: Handle,
}

struct Intake<'a> {
    tree: &'a Tree,
    stage: &'a mut Stage,
    directory: Arc<Handle>,
    fetched: Fetched,
    patience: Duration,
    draft: Option<Draft>,
    objects: usize,
    bytes: u64,
}

impl Intake<'_> {
    fn take(&mut self, piece: Piece) -> Result<(), Error> {
        let is_listed = |id, kind| {
            self.fetched
                .objects
                .get(&id)
                .is_some_and(|o| o.kind == kind)
        };
        let (id, outcome) = match (piece, self.draft.take()) {
            (Piece::Begin(id, description), None) if is_listed(id, description.kind) => {
                (id, self.begin(id, description))
            }
            (Piece::Data { offset, data }, Some(draft)) => {
                (draft.id, self.write(draft, offset, &data))
            }
            (Piece::End { size, steady }, Some(draft)) => {
                (draft.id, self.end(&draft, size, steady))
            }
            _ => return Err(Channel::unexpected()),
        };
        if is_full(&outcome) && !self.tree.room.has_room() {
            // The primary may have deleted what does not fit, so the copy begins again.
            return Err(Error::Halted);
        }
        let path = || {
            let listed = Catalog::from_iter(self.fetched.objects.clone());
            self.tree.root_path.join(listed.path(id))
        };
        Ok(outcome.with_path("copy", path)?)
    }

    fn begin(&mut self, id: ObjectId, description: Description) -> io::Result<()> {
        self.objects += 1;
        if description.kind != Kind::File {
            self.fetched.descriptions.insert(id, description);
            return Ok(());
        }
        let create = || (self.directory).create(&draft_name(id), NewNode::private(&description));
        let handle = self.tree.room.wait_for(create)?;
        self.draft = Some(Draft {
            id,
            description,
            handle,
        });
        Ok(())
    }

    fn write(&mut self, draft: Draft, offset: u64, data: &[u8]) -> io::Result<()> {
        let file = draft.handle.writer()?;
        self.tree
            .room
            .wait_at_most(self.patience, || file.write_all_at(data, offset))?;
        self.bytes += data.len() as u64;
        self.draft = Some(draft);
        Ok(())
    }

    fn end(&mut self, draft: &Draft, size: u64, steady: bool) -> io::Result<()> {
        self.tree.room.wait_for(|| {
            draft.handle.writer()?.set_len(size)?;
            draft.handle.conform(&draft.description)
        })?;
        if let Some(object) = self.fetched.objects.get_mut(&draft.id) {
            object.inode = Some(Inode::from(&draft.handle.stat()?));
            if steady {
                self.stage.note_exact(draft.id, object.version);
            }
        }
        Ok(())
    }
}

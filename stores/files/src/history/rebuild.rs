//! Builds a plain directory from a base and the journal.
//!
//! It first moves the catalog to the instant, and so knows which objects are wanted. It makes just those, side by side
//! under their ids, and replays their content. Only then do they get their names. So no rename is replayed, and a file
//! that came and went costs nothing.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufReader};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lru::LruCache;
use rustix::fs::RenameFlags;
use twinlog_journal::{Body, Entry, ObjectId, Sequence};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{Error, INDEX, ObjectName, Parts, Pattern, Replay, require_room};

use super::copy::copy_content;
use super::edited::Edited;
use super::index::{Record, records};

use crate::catalog::handles::{Handles, spare_descriptors};
use crate::catalog::membership::{Joining, Membership};
use crate::catalog::{Catalog, DenseMap, Inode, Object};
use crate::change::{ContentChange, Description, FileChange, Kind, Link, Name, NameChange, ROOT};
use crate::disk::{Handle, NewNode};
use crate::error::Context;

/// The disk's room is looked at after each so many bytes.
const ROOM_STEP_BYTES: u64 = 1 << 20;
const TREE: &str = "tree";
const OBJECTS: &str = "objects";

#[derive(Clone, Copy, Default)]
pub struct ClonedTree {
    /// Not counting the top, or a directory that is only on the way to what is wanted.
    pub objects: u64,
    pub bytes: u64,
}

/// A clone in the making. Several groups can each add their part.
pub struct DirectoryClone {
    path: PathBuf,
    workshop: Handle,
}

/// The tree at the instant.
#[derive(Default)]
struct Outline {
    catalog: Catalog,
    /// The objects that are made from an entry, and not from the base. An id can come again after a failover.
    births: HashMap<ObjectId, Sequence>,
    /// Those whose journaling has started, which only a copy could bring.
    uncopied: HashSet<ObjectId>,
}

fn name_of(id: ObjectId) -> Name {
    Name::own(&id.to_string())
}

fn read_index(
    parts: &Parts,
    replay: &Replay,
) -> Result<impl Iterator<Item = Result<Record, Error>>, Error> {
    let index = BufReader::new(parts.read(INDEX, || replay.monitor.check())?);
    Ok(records(index).map(|record| Ok(record.context("read the index in", parts.directory())?)))
}

impl Outline {
    fn read(parts: &Parts, replay: &Replay) -> Result<Self, Error> {
        let objects = read_index(parts, replay)?.map(|record| record.map(|it| (it.id, it.object)));
        let catalog = objects.collect::<Result<DenseMap<_, _>, _>>()?.into();
        let mut outline = Self {
            catalog,
            ..Self::default()
        };
        replay.scan(
            "following the names",
            replay.base.span().replay_after,
            replay.through,
            |sequence, entry| {
                let fits = outline
                    .take(sequence, entry)
                    .ok_or(Error::UnknownEntry(sequence))?;
                outline.catalog.unsaved().clear();
                if fits {
                    Ok(())
                } else {
                    Err(replay.unrestorable(&format!(
                        "entry {sequence} does not fit the files before it"
                    )))
                }
            },
        )?;
        Ok(outline)
    }

    /// Whether the entry fits. `None` if it cannot be read.
    fn take(&mut self, sequence: Sequence, entry: &Entry<'_>) -> Option<bool> {
        match entry.body {
            Body::Change(change) => {
                let decoded = FileChange::of(&change)?;
                if !self.catalog.admits(change.object, &decoded) {
                    return Some(false);
                }
                if let FileChange::Name(NameChange::Create { .. }) = decoded {
                    self.births.insert(change.object, sequence);
                }
                if let Some((gone, _)) = self.catalog.replay(sequence, change.object, &decoded) {
                    self.forget(gone);
                }
            }
            Body::Start {
                object: id, detail, ..
            } => {
                let joining: Joining = decode(detail)?;
                let mtime = joining.description.as_ref().map(|it| it.mtime);
                let membership = Membership::on_backup(joining.is_carried);
                let mut object = Object::awaited(
                    joining.kind,
                    sequence,
                    mtime.unwrap_or_default(),
                    membership,
                );
                object.links = joining.links.into();
                self.catalog.insert(id, object);
                if joining.description.is_some() {
                    self.births.insert(id, sequence);
                } else if joining.is_carried {
                    self.uncopied.insert(id);
                }
            }
            Body::End { object, .. } => {
                self.catalog.remove(object);
                self.forget(object);
            }
            _ => return None,
        }
        Some(true)
    }

    fn forget(&mut self, id: ObjectId) {
        self.births.remove(&id);
        self.uncopied.remove(&id);
    }

    /// Leaves just the names that match, and the directories on the way. Returns how many objects match.
    fn narrow(&mut self, patterns: &[Pattern]) -> u64 {
        let catalog = &mut self.catalog;
        let mut matching =
            catalog.ids_where(|id, object| id != ROOT && object.membership.is_carried);
        if patterns.is_empty() {
            return matching.len() as u64;
        }
        let is_wanted = |catalog: &Catalog, link: &Link| {
            Pattern::any_wants(patterns, &ObjectName::File(catalog.path_of(link)))
        };
        matching.retain(|&id| {
            catalog
                .links(id)
                .iter()
                .any(|link| is_wanted(catalog, link))
        });
        let mut kept = HashSet::from([ROOT]);
        for &id in &matching {
            let links: Vec<_> = catalog
                .links(id)
                .iter()
                .filter(|link| is_wanted(catalog, link))
                .cloned()
                .collect();
            kept.extend(
                links
                    .iter()
                    .flat_map(|link| catalog.upward(link.parent))
                    .chain([id]),
            );
            if let Some(object) = catalog.get_mut_quietly(id) {
                object.links = links.into();
            }
        }
        for id in catalog.ids_where(|id, _| !kept.contains(&id)) {
            catalog.remove(id);
        }
        matching.len() as u64
    }
}

/// One group's objects, each under its id.
struct Objects<'a> {
    directory: Handle,
    path: PathBuf,
    outline: Outline,
    replay: &'a Replay,
    open: LruCache<ObjectId, Edited>,
    /// Written since the disk's room was last looked at.
    unchecked_bytes: std::cell::Cell<u64>,
}

impl Objects<'_> {
    fn account(&self, bytes: u64) -> Result<(), Error> {
        let unchecked = self.unchecked_bytes.take() + bytes;
        if unchecked >= ROOM_STEP_BYTES {
            return self
                .replay
                .monitor
                .check()
                .and_then(|()| require_room(&self.path, unchecked));
        }
        self.unchecked_bytes.set(unchecked);
        Ok(())
    }

    fn about<T>(&self, id: ObjectId, outcome: io::Result<T>) -> Result<T, Error> {
        if crate::apply::disk_space::is_full(&outcome) {
            require_room(&self.path, u64::MAX)?;
        }
        Ok(outcome.with_path("make the clone of", || {
            Path::new(".").join(self.outline.catalog.path(id))
        })?)
    }

    fn lacks(&self, id: ObjectId) -> Error {
        self.replay.unrestorable(&format!(
            "{} had yet to be copied",
            self.outline.catalog.name(id)
        ))
    }

    fn create(&self, id: ObjectId, description: &Description) -> Result<Handle, Error> {
        let mut node = NewNode::private(description);
        // Nobody else can enter the workshop, so most files need no other mode later.
        if description.kind == Kind::File {
            node.mode = description.mode & 0o777 | 0o600;
        }
        self.about(id, self.directory.create(&name_of(id), node))
    }

    fn take_from_base(&mut self, parts: &Parts) -> Result<(), Error> {
        let base = Handle::open_root(parts.directory()).context("open", parts.directory())?;
        let total = self.outline.catalog.len() as u64;
        let mut done = 0;
        for record in read_index(parts, self.replay)? {
            let Record {
                id,
                description,
                has_part,
                ..
            } = record?;
            if self.outline.catalog.get(id).is_none() || self.outline.births.contains_key(&id) {
                continue;
            }
            let description = description.ok_or_else(|| self.lacks(id))?;
            let name = name_of(id);
            let handle = if has_part && parts.is_disposable() {
                self.about(
                    id,
                    base.rename(&name, (&self.directory, &name), RenameFlags::empty())
                        .and_then(|()| self.directory.child(&name)),
                )?
            } else {
                self.create(id, &description)?
            };
            if has_part && !parts.is_disposable() {
                let part = base.adopt(parts.read(id.0, || self.replay.monitor.check())?.into());
                let target = self.about(id, handle.writer())?;
                self.about(
                    id,
                    copy_content(&part, target, |bytes| self.account(bytes))?,
                )?;
            }
            self.about(id, handle.set_description(&description))?;
            done += 1;
            self.replay.monitor.check()?;
            self.replay.monitor.report("copying the files", done, total);
        }
        Ok(())
    }

    fn replay_entry(&mut self, sequence: Sequence, entry: &Entry<'_>) -> Result<(), Error> {
        let (Body::Change(twinlog_journal::Change { object: id, .. })
        | Body::Start { object: id, .. }) = entry.body
        else {
            return Ok(());
        };
        let born = self.outline.births.get(&id).copied().unwrap_or_default();
        let Some(kind) = self.outline.catalog.kind(id).filter(|_| born <= sequence) else {
            return Ok(());
        };
        let description = match entry.body {
            Body::Change(change) => match FileChange::of(&change) {
                Some(FileChange::Content(content)) => return self.change(id, kind, &content),
                Some(FileChange::Name(NameChange::Create { description, .. })) => Some(description),
                _ => None,
            },
            Body::Start { detail, .. } => {
                decode(detail).and_then(|joining: Joining| joining.description)
            }
            _ => None,
        };
        if let Some(description) = description {
            let handle = self.create(id, &description)?;
            let edited = self.about(id, Edited::described(handle, description))?;
            self.keep_open(id, edited)?;
        }
        Ok(())
    }

    fn keep_open(&mut self, id: ObjectId, edited: Edited) -> Result<(), Error> {
        self.open
            .push(id, edited)
            .map_or(Ok(()), |(id, evicted)| self.about(id, evicted.close()))
    }

    fn change(
        &mut self,
        id: ObjectId,
        kind: Kind,
        change: &ContentChange<'_>,
    ) -> Result<(), Error> {
        if let ContentChange::Write { data, .. } = change {
            self.account(data.len() as u64)?;
        }
        let mut edited = match self.open.pop(&id) {
            Some(edited) => edited,
            None => Edited::reopened(self.about(id, self.directory.child(&name_of(id)))?),
        };
        self.about(id, edited.edit(kind, change))?;
        self.keep_open(id, edited)
    }

    /// Moves a directory into place. One that another group has made there stays, and may take its attributes.
    fn place_directory(
        &self,
        id: ObjectId,
        object: &Object,
        parent: &Handle,
        name: &Name,
    ) -> io::Result<Handle> {
        let own = self.directory.child(&name_of(id))?;
        if object.membership.is_carried {
            own.set_mtime(object.mtime)?;
        }
        match parent.keeping_mtime(|| {
            self.directory
                .rename(&name_of(id), (parent, name), RenameFlags::NOREPLACE)
        }) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let shared = parent.child(name)?;
                if object.membership.is_carried {
                    shared.set_description(&own.describe(&own.stat()?)?)?;
                }
                Ok(shared)
            }
            moved => moved.map(|()| own),
        }
    }

    /// Returns its size.
    fn place_other(&self, id: ObjectId, object: &Object, handles: &Handles) -> io::Result<u64> {
        let name = name_of(id);
        let size = self.directory.stat_child(&name)?.size;
        for (place, link) in object.links.iter().enumerate().rev() {
            let parent = handles.open(&self.outline.catalog, link.parent)?;
            match place {
                0 => self
                    .directory
                    .rename(&name, (&parent, &link.name), RenameFlags::NOREPLACE)?,
                _ => parent.link(&link.name, &self.directory.child(&name)?)?,
            }
        }
        Ok(if object.kind == Kind::File { size } else { 0 })
    }

    /// Returns the size of the files.
    fn place_all(&mut self, workshop: &Handle) -> Result<u64, Error> {
        let top = self
            .outline
            .catalog
            .get(ROOT)
            .ok_or_else(|| self.lacks(ROOT))?;
        let top = self.about(
            ROOT,
            self.place_directory(ROOT, top, workshop, &Name::own(TREE)),
        )?;
        // Each is put back once its directory has all its names.
        let mut mtimes = vec![(ROOT, self.about(ROOT, top.stat())?.mtime)];
        let handles = Handles::new(Arc::new(top));
        let mut bytes = 0;
        for id in self.outline.catalog.parents_first() {
            self.replay.monitor.check()?;
            let catalog = &self.outline.catalog;
            match catalog
                .get(id)
                .and_then(|object| Some((object, object.links.first()?)))
            {
                Some((object, link)) if object.is_directory() => {
                    let place = || {
                        self.place_directory(
                            id,
                            object,
                            &*handles.open(catalog, link.parent)?,
                            &link.name,
                        )?
                        .stat()
                    };
                    let placed = self.about(id, place())?;
                    mtimes.push((id, placed.mtime));
                    self.outline
                        .catalog
                        .set_inode(id, Some(Inode::from(&placed)));
                }
                Some((object, _)) => {
                    bytes += self.about(id, self.place_other(id, object, &handles))?
                }
                None => {}
            }
        }
        for (id, mtime) in mtimes {
            let directory = handles.open(&self.outline.catalog, id);
            self.about(id, directory.and_then(|it| it.set_mtime(mtime)))?;
        }
        Ok(bytes)
    }
}

impl DirectoryClone {
    /// `workshop` is a directory that nobody else can enter.
    pub fn new(workshop: &Path) -> Result<Self, Error> {
        Ok(Self {
            workshop: Handle::open_root(workshop).context("open", workshop)?,
            path: workshop.to_owned(),
        })
    }

    /// Where the clone is, once a group has been added.
    pub fn tree(&self) -> PathBuf {
        self.path.join(TREE)
    }

    /// Adds one group's objects, or with patterns those that match at the instant.
    pub fn add(&self, replay: &Replay, patterns: &[Pattern]) -> Result<ClonedTree, Error> {
        let parts = replay.base.open()?;
        let mut outline = Outline::read(&parts, replay)?;
        let count = outline.narrow(patterns);
        let name = Name::own(OBJECTS);
        let mut objects = Objects {
            directory: self
                .workshop
                .create(&name, NewNode::plain(Kind::Directory, 0o700))
                .context("write in", &self.path)?,
            path: self.path.clone(),
            open: LruCache::new(
                NonZeroUsize::new(spare_descriptors()).unwrap_or(NonZeroUsize::MIN),
            ),
            unchecked_bytes: Default::default(),
            outline,
            replay,
        };
        let Outline {
            uncopied, catalog, ..
        } = &objects.outline;
        if let Some(&id) = uncopied.iter().find(|&&id| catalog.get(id).is_some()) {
            return Err(objects.lacks(id));
        }
        objects.take_from_base(&parts)?;
        replay.scan(
            "replaying the files",
            replay.base.span().replay_after,
            replay.through,
            |sequence, entry| objects.replay_entry(sequence, entry),
        )?;
        while let Some((id, edited)) = objects.open.pop_lru() {
            objects.about(id, edited.close())?;
        }
        let bytes = objects.place_all(&self.workshop)?;
        self.workshop
            .remove_tree(&name)
            .context("write in", &self.path)?;
        Ok(ClonedTree {
            objects: count,
            bytes,
        })
    }
}

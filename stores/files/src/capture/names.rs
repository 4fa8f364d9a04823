//! Changes to which objects exist, and what they are called.

use std::io;
use std::sync::Arc;

use rustix::fs::RenameFlags;
use twinlog_journal::ObjectId;

use super::tree::{Node, Tree};
use crate::change::{ContentChange, FileChange, Kind, Link, Name, NameChange, Place};
use crate::disk::{Handle, NewNode, Stat};

/// A name, with its directory open.
struct Spot<'a> {
    link: &'a Link,
    directory: Arc<Handle>,
}

impl Spot<'_> {
    /// The place for an entry, and the directory as the change left it.
    fn after(&self) -> io::Result<(Place, (ObjectId, Stat))> {
        let stat = self.directory.stat()?;
        let place = Place {
            link: self.link.clone(),
            parent_mtime: stat.mtime,
        };
        Ok((place, (self.link.parent, stat)))
    }
}

/// An object that is about to lose a name.
struct Named {
    id: ObjectId,
    handle: Arc<Handle>,
}

impl Tree {
    fn spot<'a>(&self, link: &'a Link) -> io::Result<Spot<'a>> {
        let directory = self.open_locked(link.parent)?;
        Ok(Spot { link, directory })
    }

    fn named(&self, spot: &Spot<'_>) -> io::Result<Named> {
        let id = self.find(&spot.directory, spot.link)?.id;
        let handle = self.open_locked(id)?;
        Ok(Named { id, handle })
    }

    fn commit_name(&self, id: ObjectId, change: NameChange, after: &[(ObjectId, Stat)]) {
        self.commit(id, &FileChange::Name(change), after);
    }

    pub(super) fn create(&self, link: &Link, node: NewNode<'_>) -> io::Result<Node> {
        let _names = self.names.read();
        let spot = self.spot(link)?;
        let handle = spot
            .directory
            .create(&link.name, node)
            .inspect_err(|error| {
                // The object may exist all the same, if only opening it failed.
                let taken = error.kind() == io::ErrorKind::AlreadyExists;
                if !taken && spot.directory.stat_child(&link.name).is_ok() {
                    self.state.lock().begin_survey();
                }
            })?;
        let stat = self.or_gap(handle.stat())?;
        let description = self.or_gap(handle.describe(&stat))?;
        let (place, parent) = self.or_gap(spot.after())?;
        let id = self.state.lock().new_id();
        self.commit_name(
            id,
            NameChange::Create { place, description },
            &[(id, stat), parent],
        );
        self.handles.keep(id, handle);
        self.remember(id);
        Ok(Node { id, stat })
    }

    /// Nothing is journaled until the file gets a name, if it ever does.
    pub(super) fn create_unnamed(&self, parent: ObjectId, mode: u32) -> io::Result<Node> {
        let _names = self.names.read();
        let handle = self.open_locked(parent)?.create_unnamed(mode)?;
        let (stat, id) = (handle.stat()?, self.state.lock().new_id());
        self.remember(id);
        self.hold_nameless(id, &Arc::new(handle));
        Ok(Node { id, stat })
    }

    pub(super) fn link(&self, id: ObjectId, link: &Link) -> io::Result<Node> {
        let _names = self.names.write();
        let (spot, handle) = (self.spot(link)?, self.open_locked(id)?);
        spot.directory.link(&link.name, &handle)?;
        let stat = self.or_gap(handle.stat())?;
        let (place, parent) = self.or_gap(spot.after())?;
        let after = [(id, stat), parent];
        if self.state.lock().catalog.get(id).is_some() {
            self.state.lock().sight(id, &stat);
            self.commit_name(id, NameChange::Link(place), &after);
        } else {
            self.or_gap(self.journal_whole(&handle, place, &after))?;
        }
        self.release_nameless(id);
        self.handles.keep(id, handle);
        self.remember(id);
        Ok(Node { id, stat })
    }

    /// Journals a file that was written while it had no name. It is built under a passing name,
    /// so that on the backup too it appears whole.
    fn journal_whole(
        &self,
        handle: &Handle,
        to: Place,
        after: &[(ObjectId, Stat); 2],
    ) -> io::Result<()> {
        let (id, stat) = after[0];
        let (size, mode, mtime) = (stat.size, stat.mode, stat.mtime);
        let description = handle.describe(&stat)?;
        let xattrs = description.xattrs.clone();
        let mut from = to.clone();
        from.link.name = Name::passing();
        let place = from.clone();
        self.commit_name(id, NameChange::Create { place, description }, after);

        let commit = |change: ContentChange<'_>| self.commit(id, &FileChange::Content(change), &[]);
        let content = || {
            for piece in handle.pieces(size) {
                let (offset, data) = &piece?;
                commit(ContentChange::Write {
                    offset: *offset,
                    data,
                    mtime,
                });
            }
            commit(ContentChange::Truncate { size, mtime });
            // Writing has dropped any file capabilities.
            for (name, value) in &xattrs {
                commit(ContentChange::Xattr {
                    name,
                    value: Some(value),
                    mode,
                });
            }
            Ok(())
        };
        let written = if stat.kind == Kind::File {
            content()
        } else {
            Ok(())
        };
        self.commit_name(
            id,
            NameChange::Rename {
                from,
                to,
                replaced: None,
            },
            &[],
        );
        written
    }

    /// `kind` says only whether the caller means a directory.
    pub(super) fn unlink(&self, link: &Link, kind: Kind) -> io::Result<()> {
        // Declared first, so that a large file is freed after the lock is released.
        let victim;
        let _names = self.names.write();
        let spot = self.spot(link)?;
        victim = self.named(&spot)?;
        self.state.lock().before_unlink();
        let unlinked = spot.directory.unlink(&link.name, kind);
        unlinked.inspect_err(|_| self.state.lock().note_occupancy())?;
        let stat = self.or_gap(victim.handle.stat())?;
        let (place, parent) = self.or_gap(spot.after())?;
        self.commit_name(
            victim.id,
            NameChange::Unlink(place),
            &[(victim.id, stat), parent],
        );
        self.lost_a_name(&victim, &stat);
        Ok(())
    }

    pub(super) fn rename(&self, from: &Link, to: &Link, flags: RenameFlags) -> io::Result<()> {
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        // As in `unlink`.
        let other;
        let _names = self.names.write();
        let (source, target) = (self.spot(from)?, self.spot(to)?);
        let moved = self.named(&source)?;
        other = match self.named(&target) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            found => Some(found?),
        };
        source
            .directory
            .rename(&from.name, (&target.directory, &to.name), flags)?;
        if other.as_ref().is_some_and(|other| other.id == moved.id) {
            // Two names of one file: nothing has changed.
            return Ok(());
        }

        let (from, source) = self.or_gap(source.after())?;
        let (to, target) = self.or_gap(target.after())?;
        let mut after = vec![source, target];
        for object in [&moved].into_iter().chain(&other) {
            after.push((object.id, self.or_gap(object.handle.stat())?));
        }
        let change = match other.as_ref().map(|other| other.id) {
            Some(other) if flags.contains(RenameFlags::EXCHANGE) => {
                NameChange::Exchange { from, to, other }
            }
            replaced => NameChange::Rename { from, to, replaced },
        };
        self.commit_name(moved.id, change, &after);
        if let Some((other, (_, stat))) = other.as_ref().zip(after.last()) {
            self.lost_a_name(other, stat);
        }
        Ok(())
    }

    fn lost_a_name(&self, object: &Named, stat: &Stat) {
        if self.state.lock().after_unlink(object.id, stat) {
            self.hold_nameless(object.id, &object.handle);
        }
    }
}

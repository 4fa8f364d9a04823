//! Puts each change into the journals of the groups that know its object. The caller holds `names`.

use std::io;

use twinlog_journal::{Body, ObjectId, Sequence};
use twinlog_replicator::GroupIndex;
use twinlog_replicator::state_file::encode;

use super::state::State;
use super::tree::Tree;
use crate::catalog::membership::{Groups, Joining};
use crate::change::{ContentChange, FileChange, Kind, Link, Name, NameChange, Place, STORE};
use crate::disk::{Handle, Stat};

impl State {
    /// A name that the backup is to give or take, though the directory has not changed here.
    pub(super) fn place(&self, link: &Link) -> Place {
        let parent_mtime = self
            .catalog
            .get(link.parent)
            .map(|parent| parent.mtime)
            .unwrap_or_default();
        Place {
            link: link.clone(),
            parent_mtime,
        }
    }
}

impl Tree {
    pub(super) fn commit_content(&self, id: ObjectId, change: ContentChange<'_>, after: &Stat) {
        // Only a holder of all of `names` changes this.
        let carrier = self.state.lock().catalog.membership(id).carrier();
        let change = FileChange::Content(change);
        let payload = carrier.map(|_| encode(&change));
        let mut state = self.state.lock();
        if let Some((group, payload)) = carrier.zip(payload) {
            state.journal_encoded(group, id, &change, &payload);
        }
        state.note_inodes(&[(id, *after)]);
    }

    /// `built_at` is where `journal_whole` has just put the object on the backups.
    pub(super) fn commit_name(
        &self,
        id: ObjectId,
        change: &NameChange,
        built_at: Option<Place>,
        after: &[(ObjectId, Stat)],
    ) -> io::Result<()> {
        let known = self.state.lock().catalog.membership(id).known_to();
        let target = change.places().last().expect("every change has a place");
        let announced = known
            .iter()
            .try_for_each(|group| self.announce(target.link.parent, group));
        let mut state = self.state.lock();
        let replaced = change
            .other()
            .filter(|_| matches!(change, NameChange::Rename { .. }));
        let knows_replaced =
            replaced.map_or(Groups::NONE, |id| state.catalog.membership(id).known_to());
        if let Some(replaced) = replaced {
            let unlink = FileChange::Name(NameChange::Unlink(target.clone()));
            knows_replaced
                .without(known)
                .iter()
                .for_each(|group| state.journal(group, replaced, &unlink));
        }
        for group in known.iter() {
            let replaced = replaced.filter(|_| knows_replaced.has(group));
            let seen = match (change, &built_at) {
                (_, Some(from)) | (NameChange::Rename { from, .. }, None) => NameChange::Rename {
                    from: from.clone(),
                    to: target.clone(),
                    replaced,
                },
                _ => change.clone(),
            };
            state.journal(group, id, &FileChange::Name(seen));
        }
        state.catalog.rename(id, change);
        state.note_inodes(after);
        // A directory's own group hears of its new time, even if it does not know the object.
        for &(parent, Stat { mode, mtime, .. }) in after
            .iter()
            .filter(|(id, _)| change.places().any(|place| place.link.parent == *id))
        {
            let directory = state
                .catalog
                .get(parent)
                .filter(|directory| directory.mtime != mtime);
            if let Some(group) = directory.and_then(|directory| directory.membership.carrier()) {
                state.journal(
                    group,
                    parent,
                    &FileChange::Content(ContentChange::Attributes {
                        owner: None,
                        mode,
                        mtime,
                    }),
                );
            }
        }
        drop(state);
        self.or_gap(announced)
    }

    /// Makes a directory, and all above it, known to a group.
    pub(super) fn announce(&self, directory: ObjectId, group: GroupIndex) -> io::Result<()> {
        let unknown = {
            let state = self.state.lock();
            // Backups skip whatever is journaled during a survey, which works this out at its end.
            let catalog = &state.catalog;
            let is_due = !state.is_surveying();
            let upward = std::iter::successors(Some(directory), |&id| {
                Some(catalog.get(id)?.links.first()?.parent)
            });
            upward
                .take(catalog.len())
                .take_while(|&id| is_due && !catalog.membership(id).known_to().has(group))
                .collect::<Vec<_>>()
        };
        for id in unknown.into_iter().rev() {
            let handle = self.open_locked(id)?;
            let description = Some(handle.describe(&handle.stat()?)?);
            let mut state = self.state.lock();
            if let Some(object) = state
                .catalog
                .get(id)
                .filter(|object| !object.membership.known_to().has(group))
            {
                let links = object.links.to_vec();
                self.append_start(
                    group,
                    id,
                    &Joining {
                        kind: Kind::Directory,
                        links,
                        is_carried: false,
                        description,
                        after: Vec::new(),
                    },
                );
                state.add_scaffold(id, group.into());
            }
        }
        Ok(())
    }

    pub(super) fn append_start(
        &self,
        group: GroupIndex,
        object: ObjectId,
        joining: &Joining,
    ) -> Sequence {
        self.journals.of(group).append(Body::Start {
            store: STORE,
            object,
            detail: &encode(joining),
        })
    }

    /// Journals a file that was written out of the group's sight. It is built under a passing name
    /// beside `to`, so that on the backup too it appears whole. Returns that name.
    pub(super) fn journal_whole(
        &self,
        group: GroupIndex,
        id: ObjectId,
        handle: &Handle,
        to: &Place,
    ) -> io::Result<Place> {
        self.announce(to.link.parent, group)?;
        let stat = handle.stat()?;
        let size = stat.size;
        let mode = stat.mode;
        let mtime = stat.mtime;
        let description = handle.describe(&stat)?;
        let xattrs = description.xattrs.clone();
        let mut place = to.clone();
        place.link.name = Name::passing();
        self.state.lock().journal(
            group,
            id,
            &FileChange::Name(NameChange::Create {
                place: place.clone(),
                description,
            }),
        );
        if stat.kind == Kind::File {
            for piece in handle.pieces(0..size) {
                let (offset, data) = &piece?;
                self.commit_content(
                    id,
                    ContentChange::Write {
                        offset: *offset,
                        data,
                        mtime,
                    },
                    &stat,
                );
            }
            self.commit_content(id, ContentChange::Truncate { size, mtime }, &stat);
            // Writing has dropped any file capabilities.
            for (name, value) in &xattrs {
                self.commit_content(
                    id,
                    ContentChange::Xattr {
                        name,
                        value: Some(value),
                        mode,
                    },
                    &stat,
                );
            }
        }
        Ok(place)
    }
}

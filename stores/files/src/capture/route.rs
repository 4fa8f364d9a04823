//! Puts each change into the journals of the groups that know its object. The caller holds `names`.

use std::io;

use twinlog_journal::{Body, ObjectId, Sequence};
use twinlog_replicator::GroupIndex;
use twinlog_replicator::state_file::encode;

use super::state::State;
use super::tree::CapturedTree;
use crate::catalog::membership::{Groups, Joining};
use crate::change::{
    ContentChange, Description, FileChange, Kind, Link, Name, NameChange, Place, STORE,
};
use crate::disk::{Handle, Stat};

impl State {
    /// A name that the backup is to give or take, though the directory has not changed here.
    pub(super) fn place(&self, link: &Link) -> Place {
        let parent = self.catalog.get(link.parent);
        Place {
            link: link.clone(),
            parent_mtime: parent.map(|parent| parent.mtime).unwrap_or_default(),
        }
    }
}

impl CapturedTree {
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

    /// `built_at` is where `journal_in_full` has just put the object on the backups.
    pub(super) fn commit_name(
        &self,
        id: ObjectId,
        change: &NameChange,
        built_at: Option<Place>,
        after: &[(ObjectId, Stat)],
    ) -> io::Result<()> {
        let known = self.known_to(id);
        let target = change.target();
        let announced = known
            .iter()
            .try_for_each(|group| self.announce(target.link.parent, group));
        let mut state = self.state.lock();
        let mut knows_replaced = Groups::NONE;
        if let NameChange::Rename { replaced, .. } = *change
            && let Some(replaced) = replaced
        {
            // To a group that knows only the replaced object, that is simply deleted.
            knows_replaced = state.catalog.membership(replaced).known_to();
            let unlink = FileChange::Name(NameChange::Unlink(target.clone()));
            for group in knows_replaced.without(known).iter() {
                state.journal(group, replaced, &unlink);
            }
        }
        for group in known.iter() {
            let replaced = change.other().filter(|_| knows_replaced.has(group));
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
        for &(id, Stat { mode, mtime, .. }) in after {
            if change.places().any(|place| place.link.parent == id)
                && let Some(directory) = state.catalog.get(id)
                && directory.mtime != mtime
                && let Some(group) = directory.membership.carrier()
            {
                let time = FileChange::Content(ContentChange::mode_and_time(mode, mtime));
                state.journal(group, id, &time);
            }
        }
        drop(state);
        self.or_gap(announced)
    }

    /// Makes a directory, and all above it, known to a group.
    pub(super) fn announce(&self, directory: ObjectId, group: GroupIndex) -> io::Result<()> {
        let is_unknown = |state: &State, id| !state.catalog.membership(id).known_to().has(group);
        let state = self.state.lock();
        // Backups skip whatever is journaled during a rescan, which works this out at its end.
        if state.is_rescanning() {
            return Ok(());
        }
        let upward = state.catalog.upward(directory);
        let unknown: Vec<_> = upward.take_while(|&id| is_unknown(&state, id)).collect();
        drop(state);
        for id in unknown.into_iter().rev() {
            let description = self.describe(id)?;
            let mut state = self.state.lock();
            // Another thread that shares `names` may have announced it meanwhile.
            if is_unknown(&state, id)
                && let Some(object) = state.catalog.get(id)
            {
                self.append_start(group, id, &Joining::implied(object, Some(description)));
                state.add_implied(id, group.into());
            }
        }
        Ok(())
    }

    pub(super) fn describe(&self, id: ObjectId) -> io::Result<Description> {
        let handle = self.open_locked(id)?;
        handle.describe(&handle.stat()?)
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
    /// beside `to`, so that on the backup too it appears complete. Returns that name.
    pub(super) fn journal_in_full(
        &self,
        group: GroupIndex,
        id: ObjectId,
        handle: &Handle,
        to: &Place,
    ) -> io::Result<Place> {
        self.announce(to.link.parent, group)?;
        let stat = handle.stat()?;
        let Stat { mode, mtime, .. } = stat;
        let description = handle.describe(&stat)?;
        let xattrs = description.xattrs.clone();
        let mut place = to.clone();
        place.link.name = Name::passing();
        let create = FileChange::Name(NameChange::Create {
            place: place.clone(),
            description,
        });
        self.state.lock().journal(group, id, &create);
        if stat.kind == Kind::File {
            let size = stat.size;
            for piece in handle.pieces(0..size) {
                let (offset, data) = piece?;
                let write = ContentChange::Write {
                    offset,
                    data: &data,
                    mtime,
                };
                self.commit_content(id, write, &stat);
            }
            self.commit_content(id, ContentChange::Truncate { size, mtime }, &stat);
            // Writing has dropped any file capabilities.
            for (name, value) in &xattrs {
                let value = Some(&value[..]);
                self.commit_content(id, ContentChange::Xattr { name, value, mode }, &stat);
            }
        }
        Ok(place)
    }
}

//! Replays a backlog over a tree that may already hold any part of it.

use std::collections::{HashMap, HashSet};

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Backlog, Error};

use super::tree::Tree;
use crate::catalog::Catalog;
use crate::change::{ContentChange, Description, FileChange, NameChange, ROOT};
use crate::error::Context;

pub(super) struct Replay<'a> {
    backlog: Option<&'a Backlog>,
    after: Sequence,
    /// The last entry that is replayed.
    pub(super) through: Sequence,
    /// Objects that the backlog creates. They are made anew, whatever a crash left of them.
    births: HashMap<ObjectId, (Sequence, Description)>,
    /// Attributes that the backlog sets or removes.
    xattrs: HashSet<(ObjectId, Vec<u8>)>,
}

impl<'a> Replay<'a> {
    /// Moves the catalog to the backlog's end. The disk is not touched.
    pub(super) fn plan(
        catalog: &mut Catalog,
        backlog: Option<&'a Backlog>,
        after: Sequence,
    ) -> Result<Self, Error> {
        let (mut births, mut xattrs, mut misfit) = (HashMap::new(), HashSet::new(), None);
        let mut take = |sequence, change: &twinlog_journal::Change<'_>| {
            let decoded = FileChange::of(change).ok_or(Error::UnknownEntry(sequence))?;
            let id = change.object;
            if misfit.is_some() || !catalog.admits(id, &decoded) {
                misfit.get_or_insert(sequence);
                return Ok(());
            }
            if let Some(gone) = catalog.replay(sequence, id, &decoded) {
                births.remove(&gone);
            }
            match decoded {
                FileChange::Name(NameChange::Create { description, .. }) => {
                    births.insert(id, (sequence, description));
                }
                FileChange::Content(ContentChange::Xattr { name, .. }) => {
                    xattrs.insert((id, name.to_vec()));
                }
                _ => {}
            }
            Ok(())
        };
        let end = backlog.map_or(Ok(after), |backlog| backlog.replay(after, &mut take))?;
        if let Some(misfit) = misfit {
            tracing::warn!("{}, so it resyncs", crate::Error::Misfit(misfit));
            catalog.distrust(ROOT);
        }
        Ok(Self {
            through: misfit.map_or(end, Sequence::previous),
            backlog,
            after,
            births,
            xattrs,
        })
    }

    pub(super) fn birth(&self, id: ObjectId) -> Option<&Description> {
        self.births.get(&id).map(|(_, description)| description)
    }

    /// Applies the changes to content, once the tree is arranged.
    pub(super) fn run(&self, tree: &Tree) -> Result<(), Error> {
        let Some(backlog) = self.backlog else {
            return Ok(());
        };
        let is_on_disk = |id| tree.catalog.get(id).is_some_and(|o| o.inode.is_some());
        // An inode has little room for these. Early ones and late ones might not fit together.
        for (id, name) in &self.xattrs {
            if is_on_disk(*id) && !self.births.contains_key(id) {
                let removed = tree.open(*id)?.ensure_no_xattr(name);
                removed.with_path("change", || tree.path(*id))?;
            }
        }
        let reached = backlog.replay(self.after, |sequence, change| {
            let id = change.object;
            let born = self.births.get(&id).map_or(self.after, |birth| birth.0);
            match FileChange::of(change) {
                Some(FileChange::Content(content))
                    if born < sequence && sequence <= self.through && is_on_disk(id) =>
                {
                    tree.change_content(id, &content)
                }
                _ => Ok(()),
            }
        })?;
        tree.workers.drain()?;
        match reached < self.through {
            true => Err(crate::Error::Misfit(reached.next()).into()),
            false => Ok(()),
        }
    }
}

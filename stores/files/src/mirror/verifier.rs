//! A tree, as the auditor uses it.

use std::sync::atomic::{AtomicBool, Ordering};

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    AfterCheckpoint, BatchSizes, CopyLease, DeleteGuard, Difference, DifferenceKind, Error, Named,
    ObjectName, Pattern, ReplicaAccess, StoreApplier, Subject, Verifier,
};

use super::compare::Comparison;
use super::tree::Tree;
use super::{Mirror, mend};
use crate::change::Link;
use crate::disk::spare_descriptors;

/// How many objects are looked at between two frames of the journal.
const LOOKED_AT_ONCE: usize = 512;

pub(crate) struct FileVerifier {
    pub(super) applier: StoreApplier,
    pub(super) mirror: ReplicaAccess<Mirror>,
    has_misfit: AtomicBool,
}

impl FileVerifier {
    pub(crate) fn new(applier: StoreApplier, mirror: ReplicaAccess<Mirror>) -> Self {
        Self {
            applier,
            mirror,
            has_misfit: AtomicBool::new(false),
        }
    }

    fn each<T: Send + 'static>(
        &self,
        ids: &[ObjectId],
        look: impl Fn(&Tree, ObjectId) -> Option<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>, Error> {
        let mut found = Vec::new();
        for some in ids.chunks(LOOKED_AT_ONCE).map(<[_]>::to_vec) {
            let look = look.clone();
            found.append(
                &mut self.applier.hold()?.visit(&self.mirror, move |mirror| {
                    Ok(some
                        .into_iter()
                        .filter_map(|id| look(&mirror.tree, id))
                        .collect())
                })?,
            );
        }
        Ok(found)
    }
}

fn subject(tree: &Tree, id: ObjectId) -> Option<Subject> {
    let version = tree.catalog.get(id)?.version.0;
    let stat = tree.stat(id);
    let is_suspect = stat.as_ref().map_or(true, |stat| {
        !tree.catalog.is_unsaved(id) && tree.looks_changed(id, stat)
    });
    Some(Subject {
        id,
        version,
        bytes: stat.map_or(0, |stat| stat.size),
        is_suspect,
    })
}

/// Whether a directory holds something that matches, and that no group knows.
fn has_stranger(tree: &Tree, id: ObjectId, pattern: &Pattern) -> bool {
    let look = || {
        tree.catalog
            .get(id)
            .filter(|object| object.is_directory())?;
        let directory = tree.handles.open(&tree.catalog, id).ok()?;
        let path = tree.catalog.path(id);
        let mut names = directory
            .names()
            .ok()?
            .into_iter()
            .filter(|name| pattern.matches(&ObjectName::File(path.join(name.as_os_str()))));
        names.find(|name| {
            directory.stat_child(name).is_ok_and(|stat| {
                tree.is_stranger(
                    stat.key,
                    &Link {
                        parent: id,
                        name: name.clone(),
                    },
                )
            })
        })
    };
    look().is_some()
}

impl Verifier for FileVerifier {
    fn batch(&self) -> BatchSizes {
        // Each is open meanwhile.
        BatchSizes {
            compared: spare_descriptors().max(128),
            copied: 128,
            overlaps: true,
        }
    }

    fn subjects(&self, pattern: Option<&Pattern>) -> Result<Vec<Subject>, Error> {
        let mut ids: Vec<_> = self.applier.hold()?.visit(&self.mirror, |mirror| {
            Ok(mirror.tree.catalog.iter().map(|(id, _)| id).collect())
        })?;
        let pattern = pattern.cloned();
        // Neighbours have neighbouring ids, and share open directories.
        ids.sort_unstable();
        self.each(&ids, move |tree, id| {
            let is_wanted = pattern.as_ref().is_none_or(|pattern| {
                tree.catalog.names(id).any(|name| pattern.matches(&name))
                    || has_stranger(tree, id, pattern)
            });
            is_wanted.then(|| subject(tree, id)).flatten()
        })
    }

    fn describe(&self, ids: &[ObjectId]) -> Result<Vec<(Subject, String)>, Error> {
        self.each(ids, |tree, id| {
            Some((subject(tree, id)?, tree.catalog.name(id).to_string()))
        })
    }

    fn name(&self, ids: &[ObjectId]) -> Result<Vec<Named>, Error> {
        self.each(ids, |tree, id| {
            let version = tree.catalog.get(id)?.version.0;
            Some(Named {
                id,
                version,
                name: tree.catalog.name(id).to_string(),
            })
        })
    }

    fn compare(&self, ids: &[ObjectId]) -> Result<Vec<Difference>, Error> {
        let found = Comparison::run(self, ids)?;
        self.has_misfit
            .fetch_or(found.has_misfit, Ordering::Relaxed);
        Ok(found.differences)
    }

    fn prepare_repair(&self, differences: &[Difference], guard: DeleteGuard) -> Result<(), Error> {
        if self.has_misfit.swap(false, Ordering::Relaxed) {
            self.applier
                .resync_store("its catalog does not fit the primary's", guard);
        }
        let ids: Vec<_> = differences.iter().map(|found| found.id).collect();
        let is_suspect = self
            .each(&ids, subject)?
            .iter()
            .any(|subject| subject.is_suspect);
        if !is_suspect
            && differences
                .iter()
                .all(|found| found.kind != DifferenceKind::Existence)
        {
            return Ok(());
        }
        let hold = self.applier.hold()?;
        // That fails if something which apply has just changed is gone, and a recovery follows.
        hold.checkpoint(AfterCheckpoint::Rest)?;
        hold.visit(&self.mirror, move |mirror| mirror.tidy(guard))?
    }

    fn resync(&self, lease: &CopyLease) -> Result<(), Error> {
        mend::resync(self, lease)
    }
}

//! Compares a backup's tree with the primary's, for the auditor. In a backup that is right it finds no
//! difference, whatever the application does meanwhile.
//!
//! It runs beside apply, and looks at the catalog only in short visits to the applier's thread.

mod ask;
mod compare;

use std::sync::atomic::{AtomicBool, Ordering};

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    AfterCheckpoint, BaseWriter, BatchSizes, CopyLease, DeleteGuard, Difference, DifferenceKind,
    Error, Named, ObjectName, Pattern, ReplicaAccess, StoreApplier, Subject, Verifier,
};

use self::compare::Comparison;
use crate::apply::FileReplica;
use crate::apply::tree::ReplicaTree;
use crate::catalog::handles::spare_descriptors;
use crate::change::Kind;
use crate::disk::Stat;
use crate::history::FileBases;
use crate::resync::resync_objects;

/// How many objects are looked at between two frames of the journal.
const LOOKED_AT_ONCE: usize = 512;

pub(crate) struct FileVerifier {
    applier: StoreApplier,
    replica: ReplicaAccess<FileReplica>,
    has_misfit: AtomicBool,
}

impl FileVerifier {
    pub(crate) fn new(applier: StoreApplier, replica: ReplicaAccess<FileReplica>) -> Self {
        Self {
            applier,
            replica,
            has_misfit: AtomicBool::new(false),
        }
    }

    fn each<T: Send + 'static>(
        &self,
        ids: &[ObjectId],
        look: impl Fn(&ReplicaTree, ObjectId) -> Option<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>, Error> {
        let mut found = Vec::new();
        for some in ids.chunks(LOOKED_AT_ONCE).map(<[_]>::to_vec) {
            let look = look.clone();
            let visit = move |replica: &mut FileReplica| {
                let found = some.into_iter().filter_map(|id| look(&replica.tree, id));
                Ok(found.collect())
            };
            found.append(&mut self.applier.hold()?.visit(&self.replica, visit)?);
        }
        Ok(found)
    }
}

fn subject(tree: &ReplicaTree, id: ObjectId) -> Option<Subject> {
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
fn has_extraneous(tree: &ReplicaTree, id: ObjectId, pattern: &Pattern) -> bool {
    if tree.catalog.kind(id) != Some(Kind::Directory) {
        return false;
    }
    let Ok(directory) = tree.handle(id) else {
        return false;
    };
    let path = tree.catalog.path(id);
    directory.links(id).unwrap_or_default().iter().any(|link| {
        let is_extraneous = |stat: Stat| tree.is_extraneous(stat.key, link);
        pattern.matches(&ObjectName::File(path.join(link.name.as_os_str())))
            && directory.stat_child(&link.name).is_ok_and(is_extraneous)
    })
}

impl Verifier for FileVerifier {
    fn base_writer(&self) -> Option<Box<dyn BaseWriter>> {
        Some(Box::new(FileBases {
            applier: self.applier.clone(),
            replica: self.replica.clone(),
        }))
    }

    fn batch(&self) -> BatchSizes {
        // Each is open meanwhile.
        BatchSizes {
            compared: spare_descriptors().max(128),
            copied: 128,
            overlaps: true,
        }
    }

    fn subjects(&self, pattern: Option<&Pattern>) -> Result<Vec<Subject>, Error> {
        let list = |replica: &mut FileReplica| Ok(replica.tree.catalog.ids());
        let ids = self.applier.hold()?.visit(&self.replica, list)?;
        let pattern = pattern.cloned();
        self.each(&ids, move |tree, id| {
            let is_wanted = pattern.as_ref().is_none_or(|pattern| {
                tree.catalog.names(id).any(|name| pattern.matches(&name))
                    || has_extraneous(tree, id, pattern)
            });
            if is_wanted { subject(tree, id) } else { None }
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
            let name = tree.catalog.name(id).to_string();
            Some(Named { id, version, name })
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
        let subjects = self.each(&ids, subject)?;
        let is_suspect = subjects.iter().any(|subject| subject.is_suspect);
        let is_about_names = |found: &Difference| found.kind == DifferenceKind::Existence;
        if !is_suspect && !differences.iter().any(is_about_names) {
            return Ok(());
        }
        let hold = self.applier.hold()?;
        // That fails if something which apply has just changed is gone, and a recovery follows.
        hold.checkpoint(AfterCheckpoint::Rest)?;
        hold.visit(&self.replica, move |replica| replica.tidy(guard))?
    }

    fn resync(&self, lease: &CopyLease) -> Result<(), Error> {
        resync_objects(&self.applier, &self.replica, lease)
    }
}

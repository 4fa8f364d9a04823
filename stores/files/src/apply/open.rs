//! Takes charge of a backup's directory, for all the groups that share it.

use std::path::Path;
use std::sync::Arc;

use twinlog_journal::Sequence;
use twinlog_replicator::{ApplyContext, Code, Error, Start, StoreSettings};

use super::fence::Fence;
use super::shared_root::SharedRoot;
use super::stage::Stage;
use super::tree::ReplicaTree;
use super::{FileReplica, Phase, ReplicaHeader, guard};
use crate::bypass::LastScan;
use crate::catalog::Object;
use crate::catalog::file::{CatalogFile, REPLICA_CATALOG};
use crate::catalog::identity::{self, Identity};
use crate::change::ROOT;
use crate::disk::dir_lock::{self, DirLock};
use crate::error::Context;

impl FileReplica {
    /// One for each group, in the order of `rules`. Returns once the directory is read-only.
    /// Refuses one that holds files of its own.
    pub(crate) fn open(
        path: &Path,
        settings: &StoreSettings,
        contexts: &[ApplyContext],
        start: &Start,
    ) -> Result<Vec<Self>, Error> {
        let groups = &settings.groups;
        let mut stored = Vec::new();
        for group in groups {
            let mut file = CatalogFile::new(group.directory.join(REPLICA_CATALOG));
            let (header, catalog) = file.load::<ReplicaHeader>()?.unwrap_or_default();
            stored.push((file, header, catalog));
        }
        let headers = || stored.iter().map(|(_, header, _)| header);
        let is_guarded = !start.is_accepted && headers().any(ReplicaHeader::has_copy);
        if is_guarded && dir_lock::is_missing(path) {
            return Err(guard::not_the_copy(path, "is gone"));
        }
        std::fs::create_dir_all(path).context("create the directory", path)?;
        let (dir_lock, root) = DirLock::take(path, &groups[0].directory)?;
        let stat = root.stat().context("read", path)?;
        let mut identities = Vec::new();
        for ((_, header, catalog), group) in stored.iter().zip(groups) {
            identities.push(if header.has_copy() {
                identity::identify(&root, catalog, &group.directory)?
            } else {
                Identity::Other
            });
        }
        if is_guarded && !identities.contains(&Identity::Same) {
            let finding = "is not the one that holds this backup's copy";
            return Err(guard::not_the_copy(path, finding));
        }
        let stages: Vec<_> = headers().map(|header| header.stage.clone()).collect();
        if identities.iter().all(|&it| it == Identity::Other) {
            guard::require_empty(&dir_lock.path, &root, &stages)?;
        }

        let problems = &contexts[0].problems;
        let shared = Arc::new(SharedRoot::new(dir_lock, root, settings, stages, problems)?);
        let mut replicas = Vec::new();
        for ((group, _), (mut file, mut header, mut catalog)) in shared.rules.all().zip(stored) {
            let own = &groups[group.get()];
            if identities[group.get()] == Identity::Other {
                // Nothing that it has known is here.
                for id in catalog.ids() {
                    catalog.remove(id);
                }
                catalog.insert(ROOT, Object::found(&stat, Sequence::NONE));
                header.needs_copy = true;
                header.phase = Phase::Resting;
            }
            identity::record(&shared.root, &own.directory)?;
            file.store(&header, &catalog.take_unsaved())?;
            shared.publish(group, &catalog);
            shared.set_recovered(group, header.phase == Phase::Resting);
            let mut tree = ReplicaTree::new(&shared, group, own.apply, &contexts[group.get()]);
            tree.catalog = catalog;
            replicas.push(Self {
                stage: Stage::new(header.stage.clone(), &tree),
                staged: None,
                failed_fetches: 0,
                recovered: false,
                is_regrouping: false,
                mode: own.capture,
                touch_logs: Default::default(),
                last_scan: LastScan::default(),
                adopted_at: None,
                rejoin_folder: start.rejoin_folder.clone(),
                file,
                header,
                tree,
            });
        }
        let writable = problems.alarm(Code::BackupWritable);
        *shared.fence.lock() = Some(Fence::raise(&shared.dir_lock.path, &writable)?);
        Ok(replicas)
    }
}

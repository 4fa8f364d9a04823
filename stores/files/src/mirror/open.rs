//! Takes charge of a backup's directory, for all the groups that share it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_journal::Sequence;
use twinlog_replicator::state_table::StateTable;
use twinlog_replicator::{ApplyContext, Code, Error, Rules};

use super::fence::Fence;
use super::site::Site;
use super::stage::Stage;
use super::tenure::Tenure;
use super::tree::Tree;
use super::{FIRST_TIMEOUT, Header, Mirror, Phase, RELICS, guard};
use crate::bypass::LastScan;
use crate::catalog::{Catalog, Object};
use crate::catalog_file::{CatalogFile, MIRROR_CATALOG};
use crate::change::{Name, ROOT};
use crate::disk::claim::{self, DirLock};
use crate::disk::identity::{self, Identity};
use crate::error::Context;

/// One group's.
pub(crate) struct MirrorSettings {
    /// The group's own directory.
    pub state_directory: PathBuf,
    pub workers: usize,
    pub work_log_bytes: usize,
    pub takes_snapshots: bool,
    /// While the node rejoins, the name of the folder that its own changes go to.
    pub rejoin_folder: Option<String>,
    /// The operator's word that a directory which was emptied or replaced is the one to fill.
    pub accept_directory: bool,
    pub context: ApplyContext,
}

pub(super) fn blank_header() -> Header {
    Header {
        position: Sequence::NONE,
        applied: Sequence::NONE,
        reach: Sequence::NONE,
        tenure: Tenure::begin(),
        phase: Phase::Resting,
        stage: Name::passing(),
        pending: Default::default(),
        needs_copy: true,
        spared: Vec::new(),
        unswept: Default::default(),
        is_rejoining: false,
    }
}

impl Mirror {
    /// One for each group, in the order of `rules`. Returns once the directory is read-only.
    /// Refuses one that holds files of its own.
    pub(crate) fn open(
        path: &Path,
        rules: Rules,
        groups: &[MirrorSettings],
    ) -> Result<Vec<Self>, Error> {
        let mut stored = Vec::new();
        for settings in groups {
            let mut file = CatalogFile::new(settings.state_directory.join(MIRROR_CATALOG));
            let (header, catalog) = file
                .load()?
                .unwrap_or_else(|| (blank_header(), Catalog::default()));
            stored.push((file, header, catalog));
        }
        let has_copy = |header: &Header| header.position > Sequence::NONE || header.is_rejoining;
        let is_guarded =
            !groups[0].accept_directory && stored.iter().any(|(_, header, _)| has_copy(header));
        if is_guarded && claim::is_missing(path) {
            return Err(guard::not_the_copy(path, "is gone"));
        }
        std::fs::create_dir_all(path).context("create the directory", path)?;
        let (claim, root) = DirLock::take(path, &groups[0].state_directory)?;
        let stat = root.stat().context("read", path)?;
        let mut identities = Vec::new();
        for ((_, header, catalog), settings) in stored.iter().zip(groups) {
            identities.push(if has_copy(header) {
                identity::identify(&root, catalog, &settings.state_directory)?
            } else {
                Identity::Other
            });
        }
        if is_guarded && !identities.contains(&Identity::Same) {
            return Err(guard::not_the_copy(
                path,
                "is not the one that holds this backup's copy",
            ));
        }
        let stages: Vec<_> = stored
            .iter()
            .map(|(_, header, _)| header.stage.clone())
            .collect();
        if identities.iter().all(|&it| it == Identity::Other) {
            guard::require_empty(&claim.path, &root, &stages)?;
        }

        let relic_files = groups
            .iter()
            .map(|settings| StateTable::new(settings.state_directory.join(RELICS)))
            .collect();
        let problems = &groups[0].context.problems;
        let site = Arc::new(Site::new(
            claim,
            root,
            rules,
            stages,
            relic_files,
            problems,
        )?);
        let mut mirrors = Vec::new();
        for (((group, _), settings), (mut file, mut header, mut catalog)) in
            site.rules.all().zip(groups).zip(stored)
        {
            if identities[group.get()] == Identity::Other {
                // Nothing that it has known is here.
                for id in catalog.iter().map(|(id, _)| id).collect::<Vec<_>>() {
                    catalog.remove(id);
                }
                catalog.insert(ROOT, Object::found(&stat, Sequence::NONE));
                header.needs_copy = true;
                header.phase = Phase::Resting;
            }
            identity::record(&site.root, &settings.state_directory)?;
            file.store(&header, &catalog.take_unsaved())?;
            site.publish(group, &catalog);
            site.set_recovered(group, header.phase == Phase::Resting);
            let mut tree = Tree::new(Arc::clone(&site), group, settings);
            tree.catalog = catalog;
            mirrors.push(Self {
                stage: Stage::new(header.stage.clone(), &tree),
                fetched: None,
                timeout: FIRST_TIMEOUT,
                recovered: false,
                is_regrouping: false,
                takes_snapshots: settings.takes_snapshots,
                watches: Default::default(),
                last_scan: LastScan::new(),
                adopted_at: None,
                rejoin_folder: settings.rejoin_folder.clone(),
                file,
                header,
                tree,
            });
        }
        let writable = problems.alarm(Code::BackupWritable);
        *site.fence.lock() = Some(Fence::raise(&site.claim.path, &writable)?);
        Ok(mirrors)
    }
}

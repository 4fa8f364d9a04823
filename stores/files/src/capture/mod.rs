//! The primary's side: a FUSE mount over the directory that journals every change.
//!
//! After any stop the tree is the truth. So each start appends a gap mark, and *surveys* the tree
//! while the application runs, to give a new version to whatever changed unseen.
//!
//! With snapshots there is no mount and no entry for any change. Each copy begins with a survey.

mod bypasses;
mod caller;
mod checkpoints;
mod content;
mod flags;
mod fuse;
mod guard;
mod keeper;
mod listing;
mod locks;
mod mappings;
mod mount;
mod mount_flags;
mod names;
mod placement;
mod regroup;
mod route;
mod serve;
mod state;
mod stranded;
mod survey;
mod survival;
mod tree;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_replicator::{
    CaptureContext, Channel, CopySpan, Error, GroupIndex, JournalingCommand, Listed, Pattern,
    Rules, Source, StoreCondition, StoreKind,
};

use self::bypasses::Bypasses;
pub use self::fuse::passes_syncfs_on;
pub(crate) use self::guard::OCCUPIED;
use self::guard::Occupancy;
use self::keeper::{Keeper, Live};
use self::mount::Mounted;
pub(crate) use self::state::Header;
use self::state::{Journals, State};
pub(crate) use self::stranded::MOUNTS;
pub use self::stranded::stranded_processes;
use self::survival::Taken;
use self::tree::Tree;
use crate::catalog_file::{CAPTURE_CATALOG, CatalogFile};
use crate::disk::fence;
use crate::error::Context;

pub(crate) struct CaptureSettings {
    pub path: PathBuf,
    pub rules: Rules,
    /// Each group's own directory, in the order of `rules`.
    pub state_directories: Vec<PathBuf>,
    /// Those of groups that are no longer configured.
    pub former_directories: Vec<PathBuf>,
    pub takes_snapshots: bool,
    /// The operator's word that an emptied or replaced directory is the one to replicate.
    pub accept_directory: bool,
    pub is_fenced: bool,
    /// This node has only just been promoted, and its catalog is known to be what is on the disk.
    pub is_intact: bool,
}

/// One group's part in a tree.
pub(crate) struct Capture {
    tree: Arc<Tree>,
    keeper: Arc<Keeper>,
    group: GroupIndex,
    accept_directory: bool,
}

/// The directory of the group that has the catalog. If that group has been taken out of the
/// configuration, the first of the others takes the catalog over.
fn keeper_of_catalog(settings: &CaptureSettings) -> Result<&Path, crate::Error> {
    let own = &settings.state_directories;
    let keeps = |directory: &&PathBuf| directory.join(CAPTURE_CATALOG).exists();
    if let Some(directory) = own.iter().find(keeps) {
        return Ok(directory);
    }
    let is_of_this_tree = |directory: &&PathBuf| {
        let stored = CatalogFile::new(directory.join(CAPTURE_CATALOG)).load::<Header>();
        stored.is_ok_and(|stored| {
            stored.is_some_and(|(header, _)| header.has_any_of(&settings.rules))
        })
    };
    if let Some(former) = settings
        .former_directories
        .iter()
        .filter(keeps)
        .find(is_of_this_tree)
    {
        for name in [OCCUPIED, CAPTURE_CATALOG]
            .into_iter()
            .filter(|name| former.join(name).exists())
        {
            std::fs::rename(former.join(name), own[0].join(name))
                .context("move", &former.join(name))?;
        }
    }
    Ok(&own[0])
}

impl Capture {
    /// One for each group. Returns once the mount is in place.
    pub(crate) fn start(
        settings: &CaptureSettings,
        contexts: &[CaptureContext],
    ) -> Result<Vec<Self>, Error> {
        let directory = keeper_of_catalog(settings)?;
        let mut file = CatalogFile::new(directory.join(CAPTURE_CATALOG));
        let (header, catalog) = file.load::<Header>()?.unwrap_or_default();
        let occupancy = Occupancy::open(directory)?;
        guard::require_directory(settings, &catalog)?;
        let Taken {
            claim,
            root,
            survival,
            inheritance,
        } = Taken::new(
            &settings.path,
            directory,
            header.last_id(),
            !settings.takes_snapshots,
        )?;
        let root_stat = guard::require_same_tree(settings, &root, &catalog, &occupancy, directory)?;

        let appenders = contexts
            .iter()
            .map(|context| Arc::clone(&context.appender))
            .collect();
        let journals = Arc::new(Journals {
            appenders,
            sync_acks: contexts
                .iter()
                .map(|context| context.sync_acks.clone())
                .collect(),
            rules: settings.rules.clone(),
            takes_snapshots: settings.takes_snapshots,
        });
        let mut state = State::new(
            catalog,
            header,
            &root_stat,
            Arc::clone(&journals),
            occupancy,
            survival
                .as_ref()
                .map(|survival| Arc::clone(&survival.notes)),
        );
        if settings.is_intact {
            state.regroup_all();
        } else {
            state.begin_survey();
        }
        if settings.accept_directory {
            state.findings.accept();
        }
        let tree = Arc::new(Tree::new(claim, root, state, journals, survival));
        tree.set_fenced(settings.is_fenced);
        if settings.takes_snapshots && settings.is_fenced {
            fence::raise(&tree.claim.path)?;
        } else if settings.takes_snapshots {
            fence::lift(&tree.claim.path)?;
        }
        let mount = || {
            let problems = &contexts[settings.rules.steward().get()].problems;
            let bypasses = Bypasses::watch(&tree, problems);
            if settings.is_intact {
                bypasses.owe_scan();
            }
            let is_inherited = inheritance.is_some();
            let mounted = match inheritance {
                Some(inheritance) => Mounted::resume(&tree, inheritance)?,
                None => Mounted::over(&tree)?,
            };
            Ok::<_, Error>(Live {
                mounted,
                bypasses,
                is_inherited,
            })
        };
        let live = (!settings.takes_snapshots).then(mount).transpose()?;
        let keeper = Keeper::start(&tree, live, file, directory, contexts);
        let capture = |(group, _)| Self {
            tree: Arc::clone(&tree),
            keeper: Arc::clone(&keeper),
            accept_directory: settings.accept_directory,
            group,
        };
        Ok(settings.rules.all().map(capture).collect())
    }
}

impl Source for Capture {
    fn kind(&self) -> StoreKind {
        StoreKind::Files
    }

    fn settle(&self) -> bool {
        self.keeper.settle()
    }

    fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, Error> {
        self.keeper.take_snapshot()?;
        channel.send(&self.accept_directory)?;
        serve::serve_copy(&self.tree, self.group, channel)
    }

    fn serve_comparison(&self, channel: &mut Channel) -> Result<(), Error> {
        self.tree.flush_mappings();
        self.keeper.take_changes();
        serve::serve_rounds(&self.tree, self.group, channel)
    }

    fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<Listed>, Error> {
        self.keeper.take_snapshot()?;
        self.keeper.until_surveyed()?;
        Ok(self
            .tree
            .listed(|name, _| pattern.is_none_or(|pattern| pattern.matches(name))))
    }

    fn execute(&self, order: &JournalingCommand) -> Result<Vec<Listed>, Error> {
        self.keeper.execute(self.group, order)
    }

    fn condition(&self) -> StoreCondition {
        self.keeper.condition()
    }

    fn set_fenced(&self, is_fenced: bool) -> Result<(), Error> {
        self.keeper.set_fenced(is_fenced)
    }

    fn expect_restart(&self) {
        self.tree.expect_restart();
    }

    fn stop(&self) -> Result<(), Error> {
        Ok(self.keeper.stop()?)
    }
}

//! The primary's side: keeps the catalog, and gets every change into the journal or behind a gap mark.
//!
//! After any stop the tree is the truth. A start that follows a clean stop, and finds the tree as that left
//! it, just goes on. Any other appends a gap mark, and *rescans* the tree while the application runs, to give
//! a new version to whatever changed unseen.
//!
//! How changes are noticed after that is up to a [`CaptureMethod`]. There is one for each [`CaptureMode`],
//! and [`Capture::start`] chooses it.

mod caller;
mod checkpointer;
mod content;
mod flags;
mod fuse;
mod guard;
mod handoff;
mod listing;
mod locks;
mod mappings;
mod method;
mod mount;
mod names;
mod notification;
mod protocol;
mod regroup;
mod rescan;
mod route;
mod scanner;
mod snapshot;
mod state;
pub(crate) mod tree;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_replicator::{CaptureContext, CaptureMode, Error, Start, StoreSettings};

pub use self::fuse::LockingAllocator;
use self::handoff::LockedRoot;
use self::method::CaptureMethod;
use self::mount::MountCapture;
use self::mount::bypasses::Bypasses;
pub(crate) use self::mount::stranded::MOUNTS;
pub use self::mount::stranded::stranded_processes;
pub use self::protocol::passes_syncfs_on;
use self::scanner::Scanner;
use self::snapshot::SnapshotCapture;
pub(crate) use self::state::{CLEAN_STOP, CaptureHeader, OCCUPIED};
use self::state::{CleanStop, Journals, Occupancy, State};
use self::tree::CapturedTree;
use crate::catalog::file::{CAPTURE_CATALOG, CatalogFile};
use crate::catalog::identity;
use crate::error::Context;

/// What is known of the stored catalog as capture starts.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum StoredCatalog {
    #[default]
    MayBeStale,
    /// This node has only just been promoted. The catalog is what is on the disk, and what every backup knows.
    Exact,
}

/// The capture of one tree. All groups that share the tree have the same.
#[derive(Clone)]
pub(crate) struct Capture {
    pub(crate) scanner: Arc<Scanner>,
    pub(crate) method: Arc<dyn CaptureMethod>,
}

impl Capture {
    /// Returns once changes are being captured.
    pub(crate) fn start(
        path: &Path,
        settings: &StoreSettings,
        contexts: &[CaptureContext],
        start: &Start,
        stored: StoredCatalog,
    ) -> Result<Self, Error> {
        let mode = settings.groups[0].capture;
        let directory = &catalog_directory(settings)?;
        let mut file = CatalogFile::new(directory.join(CAPTURE_CATALOG));
        let (header, catalog) = file.load::<CaptureHeader>()?.unwrap_or_default();
        let occupancy = Occupancy::open(directory)?;
        guard::require_directory(path, start, &catalog)?;
        let taken = match mode {
            CaptureMode::Journal => LockedRoot::for_mount(path, directory, header.last_id())?,
            CaptureMode::Snapshot { .. } => LockedRoot::plain(path, directory)?,
        };
        let root = taken.root.stat().context("read", path)?;
        if !start.is_accepted {
            guard::require_same_tree(path, &taken.root, &catalog, &occupancy, directory)?;
        }
        identity::record(&taken.root, directory)?;

        let journals = Arc::new(Journals {
            contexts: contexts.to_vec(),
            rules: settings.rules.clone(),
            mode,
        });
        let id_log = taken.handoff.as_ref().map(|kept| Arc::clone(&kept.id_log));
        let mut state = State::new(catalog, header, &root, journals, occupancy, id_log);
        let clean_stop = CleanStop::take(directory)?;
        let clean_stop = clean_stop.filter(|_| mode.journals_changes() && !start.is_accepted);
        match stored {
            StoredCatalog::Exact => drop(state.regroup_all()),
            StoredCatalog::MayBeStale => state.resume(clean_stop),
        }
        if start.is_accepted {
            state.findings.accept();
        }
        let tree = Arc::new(CapturedTree::new(
            taken.dir_lock,
            taken.root,
            state,
            taken.handoff,
        ));
        tree.set_fenced(start.is_fenced);
        let scanner = Arc::new(Scanner::new(tree, file));
        let method: Arc<dyn CaptureMethod> = match mode {
            CaptureMode::Journal => {
                let bypasses = Bypasses::watch(&scanner.tree);
                MountCapture::start(&scanner, bypasses, taken.kept_mount, stored, directory)?
            }
            CaptureMode::Snapshot { .. } => SnapshotCapture::start(&scanner)?,
        };
        Ok(Self { scanner, method })
    }
}

/// The directory of the group that has the catalog. If that group has been taken out of the
/// configuration, the first of the others takes the catalog over.
fn catalog_directory(settings: &StoreSettings) -> Result<PathBuf, crate::Error> {
    let own = settings.directories();
    let has_catalog = |directory: &&PathBuf| directory.join(CAPTURE_CATALOG).exists();
    if let Some(directory) = own.iter().find(has_catalog) {
        return Ok(directory.clone());
    }
    let is_of_this_tree = |directory: &&PathBuf| {
        let stored = CatalogFile::new(directory.join(CAPTURE_CATALOG)).load::<CaptureHeader>();
        matches!(stored, Ok(Some((header, _))) if header.has_any_of(&settings.rules))
    };
    let mut former = settings.former_directories.iter().filter(has_catalog);
    if let Some(former) = former.find(is_of_this_tree) {
        // The catalog goes last, so that a crash in between finds it where it was.
        for name in [OCCUPIED, CAPTURE_CATALOG] {
            let from = former.join(name);
            if from.exists() {
                std::fs::rename(&from, own[0].join(name)).context("move", &from)?;
            }
        }
    }
    Ok(own[0].clone())
}

//! The primary's side: a FUSE mount over the directory that journals every change.
//!
//! After any stop the tree is the truth. So each start appends a gap mark, and *surveys* the tree
//! while the application runs, to give a new version to whatever changed unseen.

mod caller;
mod content;
mod fuse;
mod guard;
mod keeper;
mod mount;
mod names;
mod processes;
mod serve;
mod state;
mod tree;

use std::path::PathBuf;
use std::sync::Arc;

use twinlog_journal::{Appender, StoreKind};
use twinlog_replicator::{Channel, CopySpan, Error, Problems, Source};

use self::guard::Occupancy;
use self::keeper::{Checkpoints, Keeper};
use self::mount::Mounted;
use self::state::State;
use self::tree::Tree;
use crate::catalog_file::{CAPTURE_CATALOG, CatalogFile};
use crate::disk::mounts::Claim;

pub struct CaptureSettings {
    pub path: PathBuf,
    /// The group's own directory.
    pub state_directory: PathBuf,
    /// The operator's word that an emptied or replaced directory is the one to replicate.
    pub accept_directory: bool,
}

pub struct Capture {
    tree: Arc<Tree>,
    keeper: Arc<Keeper>,
}

impl Capture {
    /// Returns once the mount is in place.
    pub fn start(
        settings: &CaptureSettings,
        appender: Arc<Appender>,
        problems: &Problems,
    ) -> Result<Self, Error> {
        let directory = &settings.state_directory;
        let mut file = CatalogFile::new(directory.join(CAPTURE_CATALOG));
        let (header, catalog) = file.load()?.unwrap_or_default();
        let occupancy = Occupancy::open(directory)?;
        guard::require_directory(settings, &catalog)?;
        let (claim, root) = Claim::take(&settings.path, directory)?;
        let root_stat = guard::require_same_tree(settings, &root, &catalog, &occupancy)?;

        let state = State::new(
            catalog,
            header,
            &root_stat,
            Arc::clone(&appender),
            occupancy,
        );
        let tree = Arc::new(Tree::new(claim, root, state, appender));
        let mounted = Mounted::over(&tree)?;
        let keeper = Keeper::start(&tree, mounted, Checkpoints::new(file), problems);
        Ok(Self { tree, keeper })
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
        serve::serve_copy(&self.tree, channel)
    }

    fn stop(&self) -> Result<(), Error> {
        Ok(self.keeper.stop()?)
    }
}

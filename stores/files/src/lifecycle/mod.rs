//! A directory as its node changes role. None of its groups may be open.
//!
//! Both roles know the same ids and versions, so one's catalogs are made from the other's, and
//! nothing is copied. Each step leaves what it has read in place, so it can be done again.

mod convert;
pub(crate) mod installation;
mod reindex;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{
    ApplyContext, CaptureContext, Error, GroupIndex, OpenReplica, Source, Start, Store, StoreKind,
    StoreSettings, state_file,
};

use self::convert::{Gathered, gather, scatter};
use self::installation::remove_mounts;
use self::reindex::Reindex;
use crate::apply::{DETACHED_INODES, FileReplica};
use crate::capture::{CLEAN_STOP, Capture, CaptureHeader, MOUNTS, OCCUPIED, StoredCatalog};
use crate::catalog::file::{CAPTURE_CATALOG, CatalogFile, REPLICA_CATALOG};
use crate::catalog::identity::{self, Identity};
use crate::catalog::{Catalog, OWN_VERSION, Object};
use crate::change::ROOT;
use crate::disk::dir_lock::{self, DirLock, real_path};
use crate::disk::mounts::{self, Mount, MountTable};
use crate::disk::{Handle, fence};
use crate::error::Context;
use crate::source::FileSource;
use crate::verify::FileVerifier;

/// Above any id of a primary's.
const FIRST_OWN_ID: ObjectId = ObjectId(1 << 62);

/// The daemon needs its own files while its mount is dead, or writes them beneath it.
pub fn require_outside(tree: &Path, own_files: &[(&str, &Path)]) -> Result<(), Error> {
    let Ok(tree) = real_path(tree) else {
        return Ok(());
    };
    let is_inside = |file| real_path(file).is_ok_and(|file| file.starts_with(&tree));
    match own_files.iter().find(|(_, file)| is_inside(file)) {
        Some((what, _)) => Err(Error::Unsuitable(format!(
            "{what} lies within the replicated directory {}; put it elsewhere",
            tree.display()
        ))),
        None => Ok(()),
    }
}

pub struct Directory {
    path: PathBuf,
    settings: StoreSettings,
    /// What a promotion has found out for the capture that follows it.
    stored: StoredCatalog,
}

impl Directory {
    pub fn new(path: PathBuf, settings: StoreSettings) -> Self {
        Self {
            path,
            settings,
            stored: StoredCatalog::default(),
        }
    }

    fn take(&self) -> Result<(DirLock, Arc<Handle>), Error> {
        DirLock::take(&self.path, &self.settings.groups[0].directory)
            .map(|(dir_lock, root)| (dir_lock, Arc::new(root)))
    }

    /// Those in which a primary may have kept its catalog.
    fn catalog_directories(&self) -> impl Iterator<Item = &PathBuf> {
        let running = self.settings.groups.iter().map(|group| &group.directory);
        let all = running.chain(&self.settings.idle_directories);
        all.filter(|directory| directory.exists())
    }

    fn captured(&self) -> Result<Option<(CaptureHeader, Catalog)>, Error> {
        let directories = self.catalog_directories();
        let mut files = directories.map(|directory| directory.join(CAPTURE_CATALOG));
        let Some(file) = files.find(|file| file.exists()) else {
            return Ok(None);
        };
        let mut stored = CatalogFile::new(file).load::<CaptureHeader>()?;
        if let Some((header, catalog)) = &mut stored {
            header.renumber_groups(catalog, &self.settings.rules);
        }
        Ok(stored)
    }
}

impl Store for Directory {
    fn kind(&self) -> StoreKind {
        StoreKind::Files
    }

    fn capture(
        &mut self,
        contexts: &[CaptureContext],
        start: &Start,
    ) -> Result<Vec<Box<dyn Source>>, Error> {
        let stored = std::mem::take(&mut self.stored);
        let capture = Capture::start(&self.path, &self.settings, contexts, start, stored)?;
        let source = |(group, _)| {
            Box::new(FileSource {
                capture: capture.clone(),
                group,
                is_accepted: start.is_accepted,
            }) as _
        };
        Ok(self.settings.rules.all().map(source).collect())
    }

    fn apply(&self, contexts: &[ApplyContext], start: &Start) -> Result<Vec<OpenReplica>, Error> {
        let replicas = FileReplica::open(&self.path, &self.settings, contexts, start)?;
        let open = |replica| OpenReplica::new(replica, FileVerifier::new);
        Ok(replicas.into_iter().map(open).collect())
    }

    fn require_apart(&self, own_files: &[(&str, &Path)]) -> Result<(), Error> {
        require_outside(&self.path, own_files)
    }

    /// Leaves the plain directory.
    fn detach(&self) -> Result<(), Error> {
        Ok(real_path(&self.path).map_or(Ok(()), |path| dir_lock::uncover(&path))?)
    }

    /// A fence on a bare mount point would have systemd take the disk for mounted.
    fn is_in_place(&self) -> Result<bool, Error> {
        let Ok(path) = real_path(&self.path) else {
            return Ok(false);
        };
        // Such a mount may be waiting for the next daemon, and so would any call on it.
        if MountTable::own()?.capture_on(&path).is_some() {
            return Ok(false);
        }
        let root = Handle::open_root(&path).context("open the directory", &path)?;
        let mut directories = self.catalog_directories();
        directories.try_fold(false, |found, it| {
            Ok(found || identity::is_recorded(&root, it)?)
        })
    }

    fn fence(&self) -> Result<(), Error> {
        if !dir_lock::is_missing(&self.path) {
            let (dir_lock, _root) = self.take()?;
            fence::raise(&dir_lock.path)?;
        }
        Ok(())
    }

    /// Removes the mount of this node's dead daemon, and fails the calls that wait for it. Unless the
    /// directory `is_writable` from now on, a fence takes its place.
    fn release(&self, is_writable: bool) -> Result<(), Error> {
        let Ok(path) = real_path(&self.path) else {
            return Ok(());
        };
        let state = &self.settings.groups[0].directory;
        if is_writable {
            return Ok(remove_mounts(&path, state)?);
        }
        let is_ours = |top: &Mount| top.is_capture_from(&mounts::capture_source(state));
        if MountTable::own()?.capture_on(&path).is_some_and(is_ours) {
            fence::replace_mount(&path, None)?;
        }
        Ok(())
    }

    fn promote(&mut self, contexts: &[CaptureContext], is_complete: bool) -> Result<(), Error> {
        let (dir_lock, root) = self.take()?;
        let Gathered {
            mut catalog,
            detached,
            is_plain,
        } = gather(&self.path, &self.settings, &root)?;
        // The backup has checked this too, but a reboot or a mount may have come in between.
        if catalog.get(ROOT).is_some()
            && identity::identify(&root, &catalog, &self.settings.groups[0].directory)?
                != Identity::Same
        {
            return Err(crate::Error::Displaced(self.path.clone()).into());
        }
        let is_intact = is_plain && is_complete && fence::is_on_top(&dir_lock.path)?;
        if !is_intact {
            let reindex = Reindex {
                rules: &self.settings.rules,
                next_id: ObjectId(catalog.last_id().0 + 1),
                is_trusted: &|_, _| true,
                new_version: &|group| contexts[group.get()].appender.written().next(),
                detached: &detached,
            };
            catalog = reindex.run(&root, &catalog)?;
            // A stored ctime that a power cut takes back would look like a directory that has gone back.
            root.sync_file_system().context("sync", &self.path)?;
        }
        self.forget_primary()?;
        let mut file = CatalogFile::new(self.settings.groups[0].directory.join(CAPTURE_CATALOG));
        let header = CaptureHeader::new(&catalog, &self.settings.rules);
        file.store(&header, &catalog.take_unsaved())?;
        self.stored = if is_intact {
            StoredCatalog::Exact
        } else {
            StoredCatalog::MayBeStale
        };
        Ok(())
    }

    /// Capture must have been stopped while fenced. `last` is each group's last entry.
    fn demote(&self, last: &[Sequence]) -> Result<(), Error> {
        self.fence()?;
        let (_, catalog) = self.captured()?.unwrap_or_default();
        scatter(&self.settings, &catalog, |group| Some(last[group.get()]))
    }

    /// Takes the directory as it is for the start of a backup. `forks` is the last entry that each group
    /// shares with the primary: what has not changed since then need not be compared.
    fn rejoin(&self, forks: &[Sequence]) -> Result<(), Error> {
        std::fs::create_dir_all(&self.path).context("create the directory", &self.path)?;
        let (dir_lock, root) = self.take()?;
        fence::raise(&dir_lock.path)?;
        let gathered = gather(&self.path, &self.settings, &root)?;
        let (header, captured) = self.captured()?.unzip();
        let old = captured.unwrap_or(gathered.catalog);
        let is_trusted = |group: GroupIndex, object: &Object| {
            let known = header.as_ref().zip(object.inode);
            let is_doubted = known.is_some_and(|(header, inode)| header.doubts(inode.ctime));
            object.version <= forks[group.get()] && !is_doubted
        };
        let reindex = Reindex {
            rules: &self.settings.rules,
            next_id: FIRST_OWN_ID.max(ObjectId(old.last_id().0 + 1)),
            is_trusted: &is_trusted,
            new_version: &|_| OWN_VERSION,
            detached: &gathered.detached,
        };
        scatter(&self.settings, &reindex.run(&root, &old)?, |_| None)?;
        (self.settings.groups.iter()).try_for_each(|it| identity::record(&root, &it.directory))
    }

    fn forget_primary(&self) -> Result<(), Error> {
        for directory in self.catalog_directories() {
            state_file::remove(directory, [CLEAN_STOP, CAPTURE_CATALOG, OCCUPIED, MOUNTS])?;
        }
        Ok(())
    }

    fn forget_backup(&self) -> Result<(), Error> {
        for group in &self.settings.groups {
            state_file::remove(&group.directory, [REPLICA_CATALOG, DETACHED_INODES])?;
        }
        Ok(())
    }
}

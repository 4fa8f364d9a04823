//! A directory as its node changes role. None of its groups may be open.
//!
//! Both roles know the same ids and versions, so one's catalogs are made from the other's, and
//! nothing is copied. Each step leaves what it has read in place, so it can be done again.

mod rescan;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{
    ApplyContext, CaptureContext, Error, GroupIndex, Journaling, OpenReplica, Source, Start, Store,
    StoreKind, StoreSettings, state_file,
};

use self::rescan::Rescan;
use crate::capture::{Capture, CaptureSettings, Header, MOUNTS, OCCUPIED};
use crate::catalog::{Catalog, Object};
use crate::catalog_file::{CAPTURE_CATALOG, CatalogFile, MIRROR_CATALOG};
use crate::change::ROOT;
use crate::disk::claim::{self, DirLock, real_path};
use crate::disk::identity::{self, Identity};
use crate::disk::mounts::{self, MountTable};
use crate::disk::{Handle, InodeKey, fence};
use crate::error::Context;
use crate::membership::{Groups, Membership};
use crate::mirror::{FileVerifier, Mirror, MirrorSettings, RELICS, Stored};

/// The version of what a node that rejoins may have changed by itself. No primary has it.
pub(crate) const OWN_VERSION: Sequence = Sequence(u64::MAX);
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
    state_directories: Vec<PathBuf>,
    /// A promotion has found that the catalog is what is on the disk, and what every backup knows.
    is_intact: bool,
}

/// What the mirrors of all groups know, as one catalog.
#[derive(Default)]
struct Gathered {
    catalog: Catalog,
    relics: HashSet<InodeKey>,
    /// One group carries all that there is, and the disk holds just that.
    is_plain: bool,
}

impl Directory {
    pub fn new(path: PathBuf, settings: StoreSettings) -> Self {
        Self {
            path,
            state_directories: settings.directories(),
            settings,
            is_intact: false,
        }
    }

    fn take(&self) -> Result<(DirLock, Arc<Handle>), Error> {
        DirLock::take(&self.path, &self.state_directories[0])
            .map(|(claim, root)| (claim, Arc::new(root)))
    }

    fn catalog_keepers(&self) -> impl Iterator<Item = &PathBuf> {
        self.state_directories
            .iter()
            .chain(&self.settings.idle_directories)
            .filter(|directory| directory.exists())
    }

    fn captured(&self) -> Result<Option<(Header, Catalog)>, Error> {
        let Some(file) = self
            .catalog_keepers()
            .map(|directory| directory.join(CAPTURE_CATALOG))
            .find(|file| file.exists())
        else {
            return Ok(None);
        };
        let mut stored = CatalogFile::new(file).load::<Header>()?;
        stored
            .iter_mut()
            .for_each(|(header, catalog)| header.conform(catalog, &self.settings.rules));
        Ok(stored)
    }

    /// It removes what a copy has staged. Scaffold counts as not journaled.
    fn gather(&self, root: &Handle) -> Result<Gathered, Error> {
        let mut all = Gathered {
            is_plain: self.state_directories.len() == 1,
            ..Gathered::default()
        };
        for ((group, _), directory) in self.settings.rules.all().zip(&self.state_directories) {
            let Some(stored) = Stored::load(directory)? else {
                all.is_plain = false;
                continue;
            };
            let stage = Path::new(&root.proc_path()).join(stored.stage.as_os_str());
            let is_staging = stage.exists();
            if is_staging {
                let remove = || {
                    let mtime = root.stat()?.mtime;
                    std::fs::remove_dir_all(&stage).and_then(|()| root.set_mtime(mtime))
                };
                remove().context("remove a staged copy from", &self.path)?;
            }
            all.is_plain &= stored.is_at_rest && stored.relics.is_empty() && !is_staging;
            all.relics.extend(stored.relics);
            for (id, object) in stored.catalog.iter() {
                let is_carried = object.membership.is_carried;
                all.is_plain &= is_carried;
                let journaling = if is_carried {
                    Journaling::To(group)
                } else {
                    Journaling::Ended
                };
                if !all.catalog.membership(id).is_carried {
                    all.catalog.insert(
                        id,
                        Object {
                            membership: Membership {
                                journaling,
                                ..object.membership
                            },
                            ..object.clone()
                        },
                    );
                }
            }
        }
        Ok(all)
    }

    /// Gives each group what it carries, and the directories on the way there. All else is a relic.
    fn scatter(
        &self,
        catalog: &Catalog,
        applied: impl Fn(GroupIndex) -> Option<Sequence>,
    ) -> Result<(), Error> {
        let everyone = self
            .settings
            .rules
            .all()
            .fold(Groups::NONE, |all, (group, _)| all | group.into());
        let mut known_to = HashMap::from([(ROOT, everyone)]);
        let mut catalogs: Vec<_> = everyone.iter().map(|_| Catalog::default()).collect();
        let mut relics = Vec::new();
        for (id, object) in catalog
            .parents_first()
            .into_iter()
            .rev()
            .filter_map(|id| Some((id, catalog.get(id)?)))
        {
            let carrier = object.membership.carrier();
            let groups = known_to.remove(&id).unwrap_or_default() | carrier.into();
            for link in &object.links {
                known_to
                    .entry(link.parent)
                    .and_modify(|known| *known = *known | groups)
                    .or_insert(groups);
            }
            relics.extend(
                object
                    .inode
                    .filter(|_| groups == Groups::NONE)
                    .map(|inode| inode.key),
            );
            for group in groups.iter() {
                catalogs[group.get()].insert(
                    id,
                    Object {
                        membership: Membership::on_backup(carrier == Some(group)),
                        ..object.clone()
                    },
                );
            }
        }
        let mut groups = everyone.iter().zip(catalogs).zip(&self.state_directories);
        groups.try_for_each(|((group, catalog), directory)| {
            Stored::create(directory, catalog, &relics, applied(group))
        })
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
        let settings = CaptureSettings {
            path: self.path.clone(),
            rules: self.settings.rules.clone(),
            state_directories: self.state_directories.clone(),
            former_directories: self.settings.former_directories.clone(),
            takes_snapshots: !self.settings.groups[0].capture.journals_changes(),
            accept_directory: start.is_accepted,
            is_fenced: start.is_fenced,
            is_intact: std::mem::take(&mut self.is_intact),
        };
        let sources = Capture::start(&settings, contexts)?.into_iter();
        Ok(sources.map(|source| Box::new(source) as _).collect())
    }

    fn apply(&self, contexts: &[ApplyContext], start: &Start) -> Result<Vec<OpenReplica>, Error> {
        let groups = self.settings.groups.iter().zip(contexts);
        let settings = groups.map(|(group, context)| MirrorSettings {
            state_directory: group.directory.clone(),
            workers: group.apply.workers,
            work_log_bytes: group.apply.work_log_bytes,
            takes_snapshots: !group.capture.journals_changes(),
            rejoin_folder: start.rejoin_folder.clone(),
            accept_directory: start.is_accepted,
            context: context.clone(),
        });
        let settings: Vec<_> = settings.collect();
        let mirrors = Mirror::open(&self.path, self.settings.rules.clone(), &settings)?.into_iter();
        Ok(mirrors
            .map(|mirror| OpenReplica::new(mirror, FileVerifier::new))
            .collect())
    }

    fn require_apart(&self, own_files: &[(&str, &Path)]) -> Result<(), Error> {
        require_outside(&self.path, own_files)
    }

    /// Leaves the plain directory.
    fn detach(&self) -> Result<(), Error> {
        Ok(real_path(&self.path).map_or(Ok(()), |path| claim::uncover(&path))?)
    }

    /// For a node that is neither the primary nor a backup.
    fn fence(&self) -> Result<(), Error> {
        if !claim::is_missing(&self.path) {
            fence::raise(&self.take()?.0.path)?;
        }
        Ok(())
    }

    /// Removes the mount of this node's dead daemon, and fails the calls that wait for it. Unless the
    /// directory `is_writable` from now on, a fence takes its place.
    fn release(&self, is_writable: bool) -> Result<(), Error> {
        let Ok(path) = real_path(&self.path) else {
            return Ok(());
        };
        let source = mounts::capture_source(&self.state_directories[0]);
        match (
            MountTable::own()?
                .capture_on(&path)
                .map(|top| top.is_capture_from(&source)),
            is_writable,
        ) {
            (Some(false), _) | (None, false) => Ok(()),
            (Some(true), false) => fence::replace_mount(&path, None),
            (Some(true), true) => mounts::sever(&path).and_then(|()| claim::uncover(&path)),
            (None, true) => claim::uncover(&path),
        }?;
        Ok(())
    }

    fn promote(&mut self, contexts: &[CaptureContext], is_complete: bool) -> Result<(), Error> {
        let (claim, root) = self.take()?;
        let Gathered {
            mut catalog,
            relics,
            is_plain,
        } = self.gather(&root)?;
        // The backup has checked this too, but a reboot or a mount may have come in between.
        if catalog.get(ROOT).is_some()
            && identity::identify(&root, &catalog, &self.state_directories[0])? != Identity::Same
        {
            return Err(crate::Error::Displaced(self.path.clone()).into());
        }
        let is_intact = is_plain && is_complete && fence::is_on_top(&claim.path)?;
        if !is_intact {
            let rescan = Rescan {
                rules: &self.settings.rules,
                next_id: ObjectId(catalog.last_id().0 + 1),
                is_trusted: &|_, _| true,
                new_version: &|group| contexts[group.get()].appender.written().next(),
                relics: &relics,
            };
            catalog = rescan.run(&root, &catalog)?;
            // A stored ctime that a power cut takes back would look like a directory that has gone back.
            root.sync_file_system().context("sync", &self.path)?;
        }
        self.forget_primary()?;
        let mut file = CatalogFile::new(self.state_directories[0].join(CAPTURE_CATALOG));
        file.store(
            &Header::new(&catalog, &self.settings.rules),
            &catalog.take_unsaved(),
        )?;
        self.is_intact = is_intact;
        Ok(())
    }

    /// Capture must have been stopped while fenced. `last` is each group's last entry.
    fn demote(&self, last: &[Sequence]) -> Result<(), Error> {
        self.fence()?;
        let (_, catalog) = self.captured()?.unwrap_or_default();
        self.scatter(&catalog, |group| Some(last[group.get()]))
    }

    /// Takes the directory as it is for the start of a backup. `forks` is the last entry that each group
    /// shares with the primary: what has not changed since then need not be compared.
    fn rejoin(&self, forks: &[Sequence]) -> Result<(), Error> {
        std::fs::create_dir_all(&self.path).context("create the directory", &self.path)?;
        let (claim, root) = self.take()?;
        fence::raise(&claim.path)?;
        let gathered = self.gather(&root)?;
        let (header, old) = self
            .captured()?
            .map_or((None, gathered.catalog), |(header, catalog)| {
                (Some(header), catalog)
            });
        let is_trusted = |group: GroupIndex, object: &Object| {
            let is_doubted = header
                .as_ref()
                .zip(object.inode)
                .is_some_and(|(header, inode)| header.doubts(inode.ctime));
            object.version <= forks[group.get()] && !is_doubted
        };
        let rescan = Rescan {
            rules: &self.settings.rules,
            next_id: FIRST_OWN_ID.max(ObjectId(old.last_id().0 + 1)),
            is_trusted: &is_trusted,
            new_version: &|_| OWN_VERSION,
            relics: &gathered.relics,
        };
        self.scatter(&rescan.run(&root, &old)?, |_| None)?;
        (self.state_directories.iter()).try_for_each(|directory| identity::record(&root, directory))
    }

    fn forget_primary(&self) -> Result<(), Error> {
        self.catalog_keepers().try_for_each(|directory| {
            Ok(state_file::remove(
                directory,
                [CAPTURE_CATALOG, OCCUPIED, MOUNTS],
            )?)
        })
    }

    fn forget_backup(&self) -> Result<(), Error> {
        self.state_directories
            .iter()
            .try_for_each(|directory| Ok(state_file::remove(directory, [MIRROR_CATALOG, RELICS])?))
    }
}

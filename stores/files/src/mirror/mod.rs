//! A backup's side: keeps a directory equal to the primary's, and read-only to everyone else.
//!
//! The stored catalog says what the tree was at the last checkpoint. The phase says what may have
//! happened to it since, and so what a recovery does:
//!
//! | Phase | The disk holds | Recovery |
//! |---|---|---|
//! | `Resting` | Just the catalog | Any difference is someone else's |
//! | `Applying` | Also any part of the backlog | So is any that the backlog does not explain |
//! | `Arranging` | Every object, but anywhere | Only one that is newer than the last daemon is |
//!
//! It then moves the catalog's names to the backlog's end, replays only content, and arranges the
//! disk to match. So no name operation is ever replayed, and the primary is not needed.

mod arrange;
mod content;
mod fence;
mod fetch;
mod guard;
mod inspect;
mod names;
mod replay;
mod room;
mod stage;
mod tenure;
mod tree;
mod walk;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, ObjectId, Sequence, StoreKind};
use twinlog_replicator::{
    AfterCheckpoint, Alarm, Backlog, Channel, Code, Error, Halt, Problems, Replica,
};

use self::fence::Fence;
use self::fetch::Fetched;
use self::inspect::Expected;
use self::replay::Replay;
use self::stage::Stage;
use self::tenure::Tenure;
use self::tree::Tree;
use crate::catalog::SUSPECT;
use crate::catalog_file::{CatalogFile, MIRROR_CATALOG};
use crate::change::{Description, FileChange, Name, ROOT};
use crate::disk::mounts::Claim;
use crate::error::Context;

/// How many entries apply may go on without saying so on disk. It bounds a recovery's work.
const STRIDE: u64 = 8192;
const EVERYTHING: Sequence = Sequence(u64::MAX);
/// How long a copy waits for room before it asks again what it needs. It doubles each time.
const FIRST_PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_PATIENCE: Duration = Duration::from_secs(3600);

pub struct MirrorSettings {
    pub path: PathBuf,
    /// The group's own directory.
    pub state_directory: PathBuf,
    pub workers: usize,
    pub work_log_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Phase {
    Resting,
    Applying,
    Arranging,
}

/// Objects that a resync has yet to make, or to give their attributes. None is a regular file.
type Descriptions = BTreeMap<ObjectId, Description>;

/// Stored with the catalog.
#[derive(Serialize, Deserialize)]
struct Header {
    /// The entry that the catalog is at. `NONE` until the first copy is adopted.
    position: Sequence,
    /// The same, but behind while an adopted copy is not yet in place.
    applied: Sequence,
    /// No later entry has touched the disk.
    reach: Sequence,
    tenure: Tenure,
    phase: Phase,
    stage: Name,
    pending: Descriptions,
}

pub struct Mirror {
    file: CatalogFile,
    header: Header,
    tree: Tree,
    stage: Stage,
    fetched: Option<Fetched>,
    patience: Duration,
    /// A recovery has been tried, so any further one follows an error.
    recovered: bool,
    /// Where files that are not the primary's are put.
    aside: PathBuf,
    changed: Alarm,
    fence: Option<Fence>,
    _claim: Claim,
}

impl Mirror {
    /// Returns once the directory is read-only. Refuses one that holds files of its own.
    pub fn open(
        settings: &MirrorSettings,
        halt: &Halt,
        problems: &Problems,
    ) -> Result<Self, Error> {
        let (path, directory) = (&settings.path, &settings.state_directory);
        let mut file = CatalogFile::new(directory.join(MIRROR_CATALOG));
        let (header, mut catalog) = file.load()?.unwrap_or_else(|| {
            let header = Header {
                position: Sequence::NONE,
                applied: Sequence::NONE,
                reach: Sequence::NONE,
                tenure: Tenure::begin(),
                phase: Phase::Resting,
                stage: Name::passing(),
                pending: Descriptions::new(),
            };
            (header, Default::default())
        });
        std::fs::create_dir_all(path).context("create the directory", path)?;
        let (claim, root) = Claim::take(path, directory)?;
        guard::require_own_tree(&claim.path, &root, &header, &mut catalog)?;
        file.store(&header, &catalog.take_unsaved())?;

        let fence = Fence::raise(&claim.path, &problems.alarm(Code::BackupWritable))?;
        let tree = Tree::new(claim.path.clone(), root, settings, halt, problems);
        Ok(Self {
            stage: Stage::new(header.stage.clone(), &tree),
            fetched: None,
            aside: directory.join("set-aside"),
            changed: problems.alarm(Code::BackupChanged),
            fence,
            patience: FIRST_PATIENCE,
            recovered: false,
            _claim: claim,
            file,
            header,
            tree,
        })
    }

    fn store(&mut self, phase: Phase) -> Result<(), Error> {
        self.header.phase = phase;
        let rows = self.tree.catalog.take_unsaved();
        Ok(self.file.store(&self.header, &rows)?)
    }

    /// Whether someone else has changed the tree. What they changed becomes suspect.
    fn inspect(&mut self, expected: &Expected) -> Result<bool, Error> {
        let report = inspect::inspect(&mut self.tree, &self.stage, expected, &self.aside)?;
        Ok(report.map(|report| self.changed.raise(report)).is_some())
    }

    /// To be called once the disk matches the catalog and every worker is done.
    fn record(&mut self, through: Sequence, phase: Phase) -> Result<(), Error> {
        if !self.tree.catalog.unsaved().is_empty() {
            self.tree.note_ctimes()?;
            self.tree.sync()?;
        } else if (through, phase) == (self.header.applied, self.header.phase) {
            return Ok(());
        }
        // An open file cannot be run as a program.
        self.tree.handles.forget_all();
        let before = self.header.applied;
        (self.header.position, self.header.applied) = (through, through);
        self.header.reach = Sequence(through.0 + STRIDE);
        self.header.pending.clear();
        self.store(phase)
            .inspect_err(|_| self.header.applied = before)
    }

    /// A stop or a pause waits for this, because meanwhile the tree is torn.
    fn rebuild(&mut self, backlog: &Backlog) -> Result<(), Error> {
        self.store(Phase::Arranging)?;
        let backlog = backlog.up_to(self.header.reach);
        let replay = Replay::plan(&mut self.tree.catalog, &backlog, self.header.position)?;
        replay.run_on_files(&mut self.tree, &mut self.stage)?;
        let describe = |id| replay.birth(id).or(self.header.pending.get(&id));
        arrange::arrange(&mut self.tree, &mut self.stage, describe)?;
        replay.run_on_others(&self.tree)?;
        self.tree.restore_directory_mtimes()?;
        self.record(replay.through, Phase::Resting)
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.tree.workers.reset();
        // What is in memory may be ahead of the disk.
        let ended = self.file.update(|header: &mut Header| {
            if header.phase == Phase::Arranging {
                let path = self.tree.root_path.display();
                tracing::error!("{path} is half recovered, and unfit for use until the next start");
            }
            if header.tenure.idle_since().is_none() {
                header.tenure = Tenure::end();
            }
        });
        if let Err(error) = ended {
            tracing::warn!("{error}");
        }
    }
}

impl Replica for Mirror {
    fn kind(&self) -> StoreKind {
        StoreKind::Files
    }

    fn applied(&self) -> Sequence {
        self.header.applied
    }

    fn recover(&mut self, backlog: &Backlog) -> Result<(), Error> {
        self.tree.workers.reset();
        self.tree.handles.forget_all();
        self.stage.forget();
        self.fetched = None;
        if let Some((header, catalog)) = self.file.load()? {
            (self.header, self.tree.catalog) = (header, catalog);
        }
        let (phase, idle_since) = (self.header.phase, self.header.tenure.idle_since());
        let expected = match phase {
            Phase::Resting => Some(Expected::default()),
            Phase::Applying => {
                let touched = backlog.up_to(self.header.reach);
                Some(Expected::from_backlog(
                    &touched,
                    self.header.position,
                    idle_since,
                )?)
            }
            Phase::Arranging => idle_since.map(Expected::anything_before),
        };
        let changed = expected.map_or(Ok(false), |expected| self.inspect(&expected))?;
        self.header.tenure = Tenure::begin();
        // Apply cannot go on from here, but later entries may delete what is in its way.
        if std::mem::replace(&mut self.recovered, true) || changed {
            self.header.reach = EVERYTHING;
        }
        match phase {
            Phase::Resting if !changed => self.store(phase)?,
            _ => self.rebuild(backlog)?,
        }
        if self.is_whole() {
            self.changed.mark_mended();
        }
        Ok(())
    }

    fn is_whole(&self) -> bool {
        let catalog = &self.tree.catalog;
        catalog.get(ROOT).is_some() && catalog.iter().all(|(_, object)| object.version != SUSPECT)
    }

    fn apply(&mut self, sequence: Sequence, body: &Body<'_>) -> Result<(), Error> {
        let Body::Change(change) = body else {
            return Err(Error::UnknownEntry(sequence));
        };
        let decoded = FileChange::of(change).ok_or(Error::UnknownEntry(sequence))?;
        let id = change.object;
        if !self.tree.catalog.admits(id, &decoded) {
            return Err(crate::Error::Misfit(sequence).into());
        }
        if self.header.phase != Phase::Applying || sequence > self.header.reach {
            (self.header.phase, self.header.reach) =
                (Phase::Applying, Sequence(sequence.0 + STRIDE));
            self.file.store(&self.header, &[])?;
        }
        let created = match &decoded {
            FileChange::Name(change) => self.tree.change_names(id, change)?,
            FileChange::Content(content) => {
                self.tree.change_content(id, self.tree.open(id)?, content)?;
                None
            }
        };
        self.tree.record(sequence, id, &decoded, created);
        Ok(())
    }

    fn idle(&mut self) -> Result<Option<Duration>, Error> {
        self.fence.iter_mut().try_for_each(Fence::keep_up)?;
        Ok(None)
    }

    fn checkpoint(&mut self, through: Sequence, after: AfterCheckpoint) -> Result<(), Error> {
        self.tree.workers.drain()?;
        let phase = match after {
            AfterCheckpoint::MoreChanges => self.header.phase,
            AfterCheckpoint::Rest => Phase::Resting,
        };
        self.record(through, phase)
    }

    fn fetch(&mut self, channel: &mut Channel, progress: &Alarm) -> Result<(), Error> {
        self.fetched = None;
        let fetched = fetch::fetch(
            &self.tree,
            &mut self.stage,
            channel,
            progress,
            self.patience,
        );
        self.patience = match fetched {
            Ok(_) => FIRST_PATIENCE,
            Err(_) => LONGEST_PATIENCE.min(self.patience * 2),
        };
        self.fetched = Some(fetched?);
        Ok(())
    }

    fn adopt(&mut self, as_of: Sequence) -> Result<(), Error> {
        let fetched = self.fetched.take().ok_or_else(Channel::unexpected)?;
        // The last chance to tell someone else's files from old copies of the primary's.
        self.inspect(&Expected::default())?;
        self.tree.sync()?;
        self.header.pending = fetched.replace(&mut self.tree.catalog);
        (self.header.position, self.header.reach) = (as_of, EVERYTHING);
        self.store(Phase::Arranging)
    }
}

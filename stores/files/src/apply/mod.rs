//! A backup's side: keeps a directory equal to the primary's, and read-only to everyone else.
//!
//! The stored catalog says what the tree was at the last checkpoint. The phase says what may have
//! happened to it since, and so what a recovery does:
//!
//! | Phase | The disk holds | Recovery |
//! |---|---|---|
//! | `Resting` | Just the catalog | Any difference is someone else's |
//! | `Applying` | Also any part of the backlog | So is any that the backlog does not explain |
//! | `Reconciling` | Every object, but anywhere | Only one that is newer than the last daemon is |
//!
//! It then finishes any [`patch`] that is committed, moves the catalog's names to the backlog's end, replays
//! only content, and reconciles the disk to match. So no name operation is ever replayed, and the primary is
//! not needed.
//!
//! No start or end of journaling is replayed either. A checkpoint follows each run of them.

pub(crate) mod conflicts;
pub(crate) mod content;
pub(crate) mod disk_space;
mod fence;
mod guard;
pub(crate) mod inspect;
mod last_run;
mod members;
mod names;
mod open;
pub(crate) mod orphans;
pub(crate) mod patch;
mod reconcile;
mod recovery;
mod replay;
pub(crate) mod salvage;
mod shared_root;
pub(crate) mod stage;
mod stored;
mod strays;
pub(crate) mod touches;
pub(crate) mod tree;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Change, Entry, ObjectId, Sequence, Timestamp};
use twinlog_replicator::{AfterCheckpoint, CaptureMode, Error};

use self::last_run::LastRun;
use self::stage::{Descriptions, Stage, StagedCopy};
pub(crate) use self::stored::{DETACHED_INODES, Stored};
use self::touches::TouchLogs;
use self::tree::ReplicaTree;
use crate::bypass::{Effort, LastScan};
use crate::catalog::Rows;
use crate::catalog::file::CatalogFile;
use crate::catalog::membership::Joining;
use crate::change::{FileChange, Name};
use crate::disk::InodeKey;

/// How many entries apply may go on without saying so on disk. It bounds a recovery's work.
const STRIDE: u64 = 8192;
pub(crate) const EVERYTHING: Sequence = Sequence(u64::MAX);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Resting,
    Applying,
    Reconciling,
}

/// It is stored with the catalog: add no fields.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReplicaHeader {
    /// The entry that the catalog is at. `NONE` until the first copy is adopted.
    pub(crate) position: Sequence,
    /// The same, but behind while an adopted copy is not yet in place.
    pub(crate) applied: Sequence,
    /// No later entry has touched the disk.
    pub(crate) high_water: Sequence,
    last_run: LastRun,
    phase: Phase,
    stage: Name,
    pub(crate) pending: Descriptions,
    /// Only a copy of the whole tree can go on from here.
    pub(crate) needs_copy: bool,
    /// What a reconciliation that is under way must leave alone.
    spared: Vec<InodeKey>,
    unswept: BTreeSet<ObjectId>,
    /// The catalog is of this node's own data, so the first copy saves what it replaces.
    pub(crate) is_rejoining: bool,
}

/// For a backup that has nothing yet.
impl Default for ReplicaHeader {
    fn default() -> Self {
        Self {
            position: Sequence::NONE,
            applied: Sequence::NONE,
            high_water: Sequence::NONE,
            last_run: LastRun::begin(),
            phase: Phase::Resting,
            stage: Name::passing(),
            pending: Descriptions::new(),
            needs_copy: true,
            spared: Vec::new(),
            unswept: BTreeSet::new(),
            is_rejoining: false,
        }
    }
}

impl ReplicaHeader {
    /// Whether the catalog describes files that this node has.
    fn has_copy(&self) -> bool {
        self.position > Sequence::NONE || self.is_rejoining
    }
}

/// One group's copy of the tree.
pub(crate) struct FileReplica {
    file: CatalogFile,
    pub(crate) header: ReplicaHeader,
    pub(crate) tree: ReplicaTree,
    pub(crate) stage: Stage,
    pub(crate) staged: Option<StagedCopy>,
    /// How many copies of the whole tree have failed in a row.
    pub(crate) failed_fetches: u32,
    /// A recovery has been tried, so any further one follows an error.
    recovered: bool,
    /// Journaling has started or ended since the last checkpoint.
    is_regrouping: bool,
    pub(crate) mode: CaptureMode,
    pub(crate) touch_logs: TouchLogs,
    last_scan: LastScan,
    /// When the tree was last inspected before a copy was adopted, until that is in place.
    pub(crate) adopted_at: Option<Timestamp>,
    pub(crate) rejoin_folder: Option<String>,
}

impl FileReplica {
    pub(crate) fn store(&mut self, phase: Phase) -> Result<(), Error> {
        self.tree.states.sync()?;
        self.tree.shared.save_detached()?;
        self.header.phase = phase;
        self.header.unswept = self.tree.unswept.clone();
        let rows = self.tree.catalog.take_unsaved();
        Ok(self.file.store(&self.header, &rows)?)
    }

    /// To be called once the disk matches the catalog and every worker is done.
    fn record(&mut self, through: Sequence, phase: Phase) -> Result<(), Error> {
        if !self.tree.catalog.unsaved().is_empty() {
            self.tree.note_ctimes()?;
            // Those ctimes hide what someone else has done until now, so its flags are stored with them.
            self.tree.take_changes();
            self.tree.sync()?;
        } else if (through, phase) == (self.header.applied, self.header.phase) {
            return Ok(());
        }
        // An open file cannot be run as a program.
        self.tree.handles.forget_all();
        let before = self.header.applied;
        self.header.position = through;
        self.header.applied = through;
        self.header.high_water = Sequence(through.0 + STRIDE);
        self.is_regrouping = false;
        self.header.pending.clear();
        if phase != Phase::Reconciling {
            self.header.spared.clear();
        }
        self.store(phase)
            .inspect_err(|_| self.header.applied = before)
    }

    pub(crate) fn take_checkpoint(
        &mut self,
        through: Sequence,
        after: AfterCheckpoint,
    ) -> Result<(), Error> {
        self.tree.workers.drain()?;
        match after {
            // A stop or a pause must come to rest whatever has become of the path, so it does not check that.
            AfterCheckpoint::Rest => self.record(through, Phase::Resting),
            AfterCheckpoint::MoreChanges | AfterCheckpoint::Barrier => {
                self.record(through, self.header.phase)?;
                self.look_for_strays(Effort::Paced)
            }
        }
    }

    /// Records that entries up to `sequence` may touch the disk, before any does. A recovery can then tell
    /// apply's own changes from someone else's.
    fn record_intent(&mut self, sequence: Sequence) -> Result<(), Error> {
        if self.header.phase != Phase::Applying || sequence > self.header.high_water {
            self.header.phase = Phase::Applying;
            self.header.high_water = Sequence(sequence.0 + STRIDE);
            self.file.store(&self.header, &Rows::default())?;
        }
        Ok(())
    }

    pub(crate) fn change(
        &mut self,
        sequence: Sequence,
        entry: &Entry<'_>,
        change: &Change<'_>,
    ) -> Result<(), Error> {
        if self.is_regrouping {
            self.take_checkpoint(sequence.previous(), AfterCheckpoint::MoreChanges)?;
        }
        let id = change.object;
        let decoded = FileChange::of(change).ok_or(Error::UnknownEntry(sequence))?;
        self.record_intent(sequence)?;
        if !self.tree.catalog.admits(id, &decoded) {
            return Err(crate::Error::Misfit(sequence).into());
        }
        if self.tree.shared.has_changes(self.tree.group) {
            self.tree.take_changes();
        }
        self.tree.save_if_stray(id);
        if let FileChange::Name(change) = &decoded
            && let Some(other) = change.other()
        {
            self.tree.save_if_stray(other);
        }
        if self.tree.shared.monitor.may_have_missed(&self.last_scan) {
            self.tree.check_before_change(id);
        }
        self.touch_logs.note(id, &decoded);
        match &decoded {
            FileChange::Name(change) => return self.tree.change_names(sequence, id, change),
            FileChange::Content(_) if self.tree.divert(sequence, entry.time, change) => {}
            FileChange::Content(content) => {
                self.tree
                    .change_content(id, self.tree.handle(id), content)?
            }
        }
        self.tree.record(sequence, id, &decoded);
        Ok(())
    }

    /// `joining` is absent for an end of journaling.
    pub(crate) fn regroup(
        &mut self,
        sequence: Sequence,
        id: ObjectId,
        joining: Option<Joining>,
    ) -> Result<(), Error> {
        self.record_intent(sequence)?;
        self.is_regrouping = true;
        self.touch_logs.drop_object(id);
        let known = self.tree.catalog.get(id).map(|object| &*object.links);
        let links = known.or(joining.as_ref().map(|joining| &*joining.links));
        for link in links.unwrap_or_default() {
            self.touch_logs.note_names_in(link.parent);
        }
        match joining {
            Some(joining) => self.tree.start(sequence, id, joining),
            None => self.tree.end(sequence, id),
        }
    }
}

impl Drop for FileReplica {
    fn drop(&mut self) {
        self.tree.workers.reset();
        // What is in memory may be ahead of the disk.
        let ended = self.file.update(|header: &mut ReplicaHeader| {
            if header.phase == Phase::Reconciling {
                let path = self.tree.root_path.display();
                tracing::error!("{path} is half recovered, and unfit for use until the next start");
            }
            if header.last_run.idle_since().is_none() {
                header.last_run = LastRun::end();
            }
        });
        if let Err(error) = ended {
            tracing::warn!("{error}");
        }
    }
}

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
//!
//! No start or end of journaling is replayed either. A checkpoint follows each run of them.

mod arrange;
mod ask;
mod compare;
mod content;
mod draft;
mod fence;
mod fetch;
mod guard;
mod inspect;
mod losses;
mod members;
mod mend;
mod names;
mod open;
mod orphans;
mod recovery;
mod replay;
mod room;
mod salvage;
mod site;
mod stage;
mod stored;
mod strays;
mod tenure;
mod tree;
mod verifier;
mod watch;
mod way;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, Change, Entry, ObjectId, Sequence, Timestamp};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{
    AfterCheckpoint, Alarm, AwaitSpan, Backlog, Channel, DeleteGuard, Error, ObjectName, Pattern,
    Replica, Spilled,
};

use self::fetch::{Fetch, Fetched};
pub(crate) use self::open::MirrorSettings;
use self::stage::Stage;
pub(crate) use self::stored::{RELICS, Stored};
use self::tenure::Tenure;
use self::tree::Tree;
pub(crate) use self::verifier::FileVerifier;
use self::watch::Watches;
use crate::bypass::{Effort, LastScan};
use crate::catalog::Rows;
use crate::catalog_file::CatalogFile;
use crate::change::{Description, FileChange, Name};
use crate::disk::InodeKey;
use crate::membership::Joining;

/// How many entries apply may go on without saying so on disk. It bounds a recovery's work.
const STRIDE: u64 = 8192;
const EVERYTHING: Sequence = Sequence(u64::MAX);
/// How long a copy waits for room before it asks again what it needs. It doubles each time.
const FIRST_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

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
    /// Only a copy of the whole tree can go on from here.
    needs_copy: bool,
    /// What an arrangement that is under way must leave alone.
    spared: Vec<InodeKey>,
    unswept: BTreeSet<ObjectId>,
    /// The catalog is of this node's own data, so the first copy saves what it replaces.
    is_rejoining: bool,
}

pub(crate) struct Mirror {
    file: CatalogFile,
    header: Header,
    tree: Tree,
    stage: Stage,
    fetched: Option<Fetched>,
    timeout: Duration,
    /// A recovery has been tried, so any further one follows an error.
    recovered: bool,
    /// Journaling has started or ended since the last checkpoint.
    is_regrouping: bool,
    takes_snapshots: bool,
    watches: Watches,
    last_scan: LastScan,
    /// When the tree was last inspected before a copy was adopted, until that is in place.
    adopted_at: Option<Timestamp>,
    rejoin_folder: Option<String>,
}

impl Mirror {
    fn store(&mut self, phase: Phase) -> Result<(), Error> {
        self.tree.states.sync()?;
        self.tree.site.save_relics()?;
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
        self.header.reach = Sequence(through.0 + STRIDE);
        self.is_regrouping = false;
        self.header.pending.clear();
        if phase != Phase::Arranging {
            self.header.spared.clear();
        }
        self.store(phase)
            .inspect_err(|_| self.header.applied = before)
    }

    /// Says on the disk that the tree is about to change.
    fn reach(&mut self, sequence: Sequence) -> Result<(), Error> {
        if self.header.phase != Phase::Applying || sequence > self.header.reach {
            self.header.phase = Phase::Applying;
            self.header.reach = Sequence(sequence.0 + STRIDE);
            self.file.store(&self.header, &Rows::default())?;
        }
        Ok(())
    }

    fn change(
        &mut self,
        sequence: Sequence,
        entry: &Entry<'_>,
        change: &Change<'_>,
    ) -> Result<(), Error> {
        if self.is_regrouping {
            self.checkpoint(sequence.previous(), AfterCheckpoint::MoreChanges)?;
        }
        let id = change.object;
        let decoded = FileChange::of(change).ok_or(Error::UnknownEntry(sequence))?;
        self.reach(sequence)?;
        if !self.tree.catalog.admits(id, &decoded) {
            return Err(crate::Error::Misfit(sequence).into());
        }
        if self.tree.site.has_changes(self.tree.group) {
            self.tree.take_changes();
        }
        self.tree.save_if_stray(id);
        if let FileChange::Name(change) = &decoded {
            change
                .other()
                .into_iter()
                .for_each(|other| self.tree.save_if_stray(other));
        }
        if self.tree.site.monitor.may_have_missed(&self.last_scan) {
            self.tree.check_before_change(id);
        }
        self.watches.note(id, &decoded);
        match &decoded {
            FileChange::Name(change) => return self.tree.change_names(sequence, id, change),
            FileChange::Content(_) if self.tree.divert(sequence, entry.time, change) => {}
            FileChange::Content(content) => self.tree.change_content(
                id,
                self.tree.handles.open(&self.tree.catalog, id),
                content,
            )?,
        }
        self.tree.record(sequence, id, &decoded);
        Ok(())
    }

    /// `joining` is absent for an end of journaling.
    fn regroup(
        &mut self,
        sequence: Sequence,
        id: ObjectId,
        joining: Option<Joining>,
    ) -> Result<(), Error> {
        self.reach(sequence)?;
        self.is_regrouping = true;
        self.watches.drop_object(id);
        let known = self.tree.catalog.get(id).map(|object| &*object.links);
        for link in known
            .or(joining.as_ref().map(|joining| &*joining.links))
            .into_iter()
            .flatten()
        {
            self.watches.note_names_in(link.parent);
        }
        match joining {
            Some(joining) => self.tree.start(sequence, id, joining),
            None => self.tree.end(sequence, id),
        }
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
    fn applied(&self) -> Sequence {
        self.header.applied
    }

    fn recover(&mut self, backlog: &Backlog) -> Result<(), Error> {
        self.recover_from(backlog)
    }

    fn is_consistent(&self) -> bool {
        !self.header.needs_copy
    }

    fn apply(&mut self, sequence: Sequence, entry: &Entry<'_>) -> Result<(), Error> {
        match entry.body {
            Body::Change(change) => self.change(sequence, entry, &change),
            Body::Start { object, detail, .. } => self.regroup(
                sequence,
                object,
                Some(decode(detail).ok_or(Error::UnknownEntry(sequence))?),
            ),
            Body::End { object, .. } => self.regroup(sequence, object, None),
            _ => Err(Error::UnknownEntry(sequence)),
        }
    }

    fn catch_up(&mut self, id: ObjectId, changes: Vec<Spilled>) -> Result<(), Error> {
        self.watches.drop_object(id);
        self.tree.catch_up(id, &changes)
    }

    fn objects(&self, pattern: Option<&Pattern>) -> Vec<(ObjectId, ObjectName)> {
        let catalog = &self.tree.catalog;
        let carried = catalog
            .iter()
            .filter(|(_, object)| object.membership.is_carried);
        let named = carried.flat_map(|(id, _)| catalog.names(id).map(move |name| (id, name)));
        named
            .filter(|(_, name)| pattern.is_none_or(|pattern| pattern.matches(name)))
            .collect()
    }

    fn idle(&mut self) -> Result<Option<Duration>, Error> {
        self.look_for_strays(Effort::Paced)?;
        Ok(None)
    }

    fn checkpoint(&mut self, through: Sequence, after: AfterCheckpoint) -> Result<(), Error> {
        self.tree.workers.drain()?;
        let phase = match after {
            AfterCheckpoint::MoreChanges | AfterCheckpoint::Barrier => self.header.phase,
            AfterCheckpoint::Rest => Phase::Resting,
        };
        self.record(through, phase)?;
        // A stop or a pause must come to rest whatever has become of the path.
        if after != AfterCheckpoint::Rest {
            self.look_for_strays(Effort::Paced)?;
        }
        Ok(())
    }

    fn while_paused(&mut self) {
        // A failure comes again at the resume.
        let _ = self.look_for_strays(Effort::Paced);
    }

    fn verify_untouched(&mut self) -> Result<(), Error> {
        self.look_for_strays(Effort::Complete)
    }

    fn fetch(
        &mut self,
        channel: &mut Channel,
        progress: &Alarm,
        guard: DeleteGuard,
        _: AwaitSpan<'_>,
    ) -> Result<(), Error> {
        self.fetched = None;
        let timeout = self.timeout;
        let takes_snapshots = self.takes_snapshots;
        let fetched = Fetch {
            tree: &self.tree,
            stage: &mut self.stage,
            progress,
            timeout,
            guard,
            is_rejoining: self.header.is_rejoining,
            position: self.header.position,
            takes_snapshots,
        }
        .run(channel);
        self.timeout = match fetched {
            Ok(_) => FIRST_TIMEOUT,
            Err(_) => LONGEST_TIMEOUT.min(self.timeout * 2),
        };
        self.fetched = Some(fetched?);
        Ok(())
    }

    fn adopt(&mut self, as_of: Sequence) -> Result<(), Error> {
        let fetched = self.fetched.take().ok_or_else(Channel::unexpected)?;
        self.adopt_copy(fetched, as_of)
    }
}

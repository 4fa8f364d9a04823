//! The contract between twinlog and a kind of store, such as a directory or a database.
//!
//! A [`Store`] covers the whole life cycle. On the primary it opens a [`Source`] for each group. On a backup
//! it opens a [`Replica`], which applies the journal, and a [`Verifier`], which compares and repairs. A store
//! with transactions gets its replica by being a [`CycleStore`](crate::CycleStore).
//!
//! Nothing outside a store's own crate reads its payloads. All calls block.

mod source;
mod verifier;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_journal::Sequence;

pub use self::source::{CaptureContext, Source};
pub use self::verifier::{BatchSizes, Difference, DifferenceKind, Named, Subject, Verifier};
use crate::apply::{Host, host};
use crate::{
    Cancel, CaptureMode, Delivery, Error, Problems, Replica, ReplicaAccess, Rules, Salvage,
    StoreApplier, StoreKind, SyncStates,
};

/// What any store is made from. Several groups can share one.
#[derive(Clone)]
pub struct StoreSettings {
    /// Which group takes which object.
    pub rules: Rules,
    /// In the order of `rules`. So is every slice that a [`Store`] is given, and every list that it returns.
    pub groups: Vec<StoreGroup>,
    /// The state directory that all groups share.
    pub node_directory: PathBuf,
    /// The state directories of groups on the same store that the primary does not carry.
    pub idle_directories: Vec<PathBuf>,
    /// Those of all groups that are not running, whatever their stores were.
    pub former_directories: Vec<PathBuf>,
}

#[derive(Clone)]
pub struct StoreGroup {
    pub name: String,
    /// Where the group keeps its state.
    pub directory: PathBuf,
    pub capture: CaptureMode,
    pub delivery: Delivery,
    pub apply: ApplySettings,
}

#[derive(Clone, Copy)]
pub struct ApplySettings {
    /// Delayed mode: one worker, and nothing of a cycle is applied before its commit.
    pub delayed: bool,
    pub workers: usize,
    pub batch_size: usize,
    pub work_log_bytes: usize,
}

impl StoreSettings {
    pub fn directories(&self) -> Vec<PathBuf> {
        self.groups
            .iter()
            .map(|group| group.directory.clone())
            .collect()
    }
}

/// How a store's role begins.
#[derive(Clone, Default)]
pub struct Start {
    /// The operator's word that a store which was emptied or replaced is the right one.
    pub is_accepted: bool,
    /// On the primary, the application may not write yet.
    pub is_fenced: bool,
    /// While the node rejoins, the name of the saved folder that takes its own changes.
    pub rejoin_folder: Option<String>,
}

/// What a replica is given of its group.
#[derive(Clone)]
pub struct ApplyContext {
    pub states: Arc<SyncStates>,
    pub salvage: Arc<Salvage>,
    pub cancel: Cancel,
    pub problems: Problems,
}

/// One group's part in a store on a backup, before its applier runs.
pub struct OpenReplica {
    pub(crate) host: Box<dyn Host>,
    pub(crate) verifier: Box<dyn FnOnce(StoreApplier) -> Box<dyn Verifier>>,
}

impl OpenReplica {
    pub fn new<R: Replica, V: Verifier + 'static>(
        replica: R,
        verifier: impl FnOnce(StoreApplier, ReplicaAccess<R>) -> V + 'static,
    ) -> Self {
        let (host, access) = host(replica);
        let verifier = Box::new(|applier| Box::new(verifier(applier, access)) as _);
        Self { host, verifier }
    }
}

pub trait WayClearer {
    /// Ends each of those that there are now, and says who that was.
    fn clear(&mut self) -> Result<Vec<String>, Error>;
}

/// One store on one node, under one primary. Making one touches nothing.
///
/// The same value is given `reserve`, `promote` and then `capture` when those follow each other, so it may
/// keep what one has found out for the next. After a crash, each conversion is run again on a new one.
pub trait Store: Send {
    fn kind(&self) -> StoreKind;

    /// Starts to journal the store's changes.
    fn capture(
        &mut self,
        contexts: &[CaptureContext],
        start: &Start,
    ) -> Result<Vec<Box<dyn Source>>, Error>;

    /// Opens it as a backup's copy. It takes no writes from here on.
    fn apply(&self, contexts: &[ApplyContext], start: &Start) -> Result<Vec<OpenReplica>, Error>;

    // These checks, and `reserve`, may run while its groups are open.

    /// Fails if one of the daemon's own files lies in the store. Each comes with what it is.
    fn require_apart(&self, _own_files: &[(&str, &Path)]) -> Result<(), Error> {
        Ok(())
    }

    /// False if there is nothing at all that a failover could serve.
    fn exists(&self) -> Result<bool, Error> {
        Ok(true)
    }

    /// Fails with [`Error::Unsuitable`] if it could not be captured here.
    fn require_fit(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Fails if something could write to it behind a fence.
    fn require_fenceable(&self) -> Result<(), Error> {
        Ok(())
    }

    /// What belongs to this node's store alone, and so no takeover brings along.
    fn left_behind(&self) -> Result<Vec<String>, Error> {
        Ok(Vec::new())
    }

    /// Opens what ends the sessions that keep twinlog waiting, for a takeover. `None` if none can.
    fn way_clearer(&self) -> Result<Option<Box<dyn WayClearer>>, Error> {
        Ok(None)
    }

    /// Does the slow part of `promote` while production still runs elsewhere. Dropping the store undoes it.
    /// [`Error::Busy`] if an open transaction is in the way.
    fn reserve(&mut self) -> Result<(), Error> {
        Ok(())
    }

    // For the rest, none of its groups is open. Each can be cut short and done again.

    /// Turns a backup's state into a primary's, and leaves the store fenced. `is_complete` if the copy is
    /// just what the journal says.
    fn promote(&mut self, contexts: &[CaptureContext], is_complete: bool) -> Result<(), Error>;

    /// Turns a fenced primary's state into that of a backup which has applied each group's `last` entry.
    fn demote(&self, last: &[Sequence]) -> Result<(), Error>;

    /// Takes the store as it is for the start of a backup. `forks` is the last entry that each group shares
    /// with the primary.
    fn rejoin(&self, forks: &[Sequence]) -> Result<(), Error>;

    /// Removes the state that only a primary has use for.
    fn forget_primary(&self) -> Result<(), Error>;

    /// Removes the state that only a backup has use for.
    fn forget_backup(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Keeps the application from writing, while no group of it runs. That outlasts the daemon.
    fn fence(&self) -> Result<(), Error>;

    /// Whether it is the one that this node has last run with. Early in a boot its disk may be missing.
    fn is_in_place(&self) -> Result<bool, Error> {
        Ok(true)
    }

    /// Ends whatever makes the application wait for a daemon that has died. Unless the store
    /// `is_writable` from now on, it stays fenced.
    fn release(&self, is_writable: bool) -> Result<(), Error>;

    /// For a primary's daemon that stops for good: removes whatever of twinlog's cannot outlast it.
    fn detach(&self) -> Result<(), Error> {
        Ok(())
    }
}

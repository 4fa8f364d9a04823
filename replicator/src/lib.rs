//! Ships a group's journal from the primary to its backups, and drives the store that applies it.
//!
//! A backup applies entries only in an unbroken line from a state that it shares with the primary.
//! Wherever that line is broken it resyncs, and where it belongs to another history it stops.
//!
//! This crate reads no store's payloads. A store plugs in as a [`Store`].

mod apply;
mod backup;
mod cancel;
mod epochs;
mod error;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod group;
mod heartbeats;
mod history;
mod lookahead;
pub mod memory;
mod namespace;
mod node;
mod order;
mod primary;
mod restore;
mod resync;
mod salvage;
mod server;
mod settings;
mod ship;
mod status;
mod store;
mod transactions;
mod wire;
mod workers;

// The contract speaks of these, so a store needs no other crate for them.
pub use twinlog_problems::{Alarm, Code, Problem, Problems, Severity, StoreCondition, first_few};
pub use twinlog_state::{EventKind, EventLog, state_file, state_table};

pub use apply::{AfterCheckpoint, AwaitSpan, Backlog, Hold, Replica, ReplicaAccess, StoreApplier};
pub use backup::{Backup, OpenBackup};
pub use cancel::Cancel;
use cancel::RunState;
pub use epochs::{GroupDir, TimelineHistory};
pub use error::Error;
pub use group::Group;
pub use heartbeats::{HEARTBEAT_EVERY, Heartbeats};
pub use history::{
    Base, BaseDraft, BaseScope, BaseSpan, BaseWriter, HistoryDamage, HistoryStatus, HistorySummary,
    INDEX, Line, Parts, Stretch, require_room,
};
pub use namespace::{
    Action, GroupIndex, Handover, Journaling, JournalingCommand, JournalingErrors, KindFacts,
    Listed, ObjectName, ObjectState, Pattern, Rules, Selection, Standing, StoreKind, printable,
    printable_path,
};
pub use node::Node;
pub use order::{Covered, Order};
pub use primary::Primary;
pub use restore::{
    LoanOrder, Located, Monitor, Piece, PresentOrder, Replay, When, locate, locate_bases,
    locate_in_history,
};
pub use resync::{
    Census, CopyLease, DEFINITIONS, DeleteGuard, Flag, FlagCause, LeaseLimits, QueueStart, Resync,
    ResyncCause, ResyncScope, Skip, SpillKey, Spilled, SyncStates, Waived, Waiver,
};
pub use salvage::{
    Batch, Cause, Salvage, SalvageSettings, SavedFile, SavedFolder, adopt_set_aside,
    saved_directory, saved_folders, set_aside_folders,
};
pub use server::{Served, serve};
pub use settings::{
    CaptureMode, Delivery, GroupSettings, HistorySettings, Peer, journal_directory,
};
pub use ship::{SyncAcks, Uplink};
pub use status::{BackupStatus, CopyProgress, CycleState, GroupStatus, Holder, OpenCycle};
pub use store::{
    ApplyContext, ApplySettings, BatchSizes, CaptureContext, Difference, DifferenceKind, Named,
    OpenReplica, Source, Start, Store, StoreGroup, StoreSettings, Subject, Verifier, WayClearer,
};
pub use transactions::{
    CycleReplica, CycleStore, Item, OutOfOrder, Record, Route, Session, SessionId,
    SnapshotBoundary, Watermark,
};
pub use wire::{Channel, CopySpan, DialogueMessage, Key, KeyError};
pub use workers::Workers;

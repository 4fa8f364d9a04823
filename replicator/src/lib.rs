//! Ships a group's journal from the primary to its backups, and drives the store that applies it.
//!
//! A backup applies entries only in an unbroken line from a state that it shares with the primary.
//! Wherever that line is broken it resyncs, and where it belongs to another history it stops.
//!
//! This crate reads no store's payloads. A store plugs in as a [`Source`] and a [`Replica`]. A store
//! with transactions gets the latter by being a [`CycleStore`].

mod backup;
mod brake;
mod chronicle;
mod cycles;
mod error;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod group;
mod halt;
mod history;
mod lineage;
mod namespace;
mod primary;
mod problems;
mod receipts;
mod role;
mod salvage;
mod server;
mod spill;
pub mod state_file;
pub mod state_table;
mod status;
mod store;
mod wire;
mod workers;

pub use backup::{Backlog, Backup, Lane, Shortfall, Turn};
pub use brake::Brake;
pub use chronicle::{Chronicle, Event, EventKind};
pub use cycles::{
    Cut, CycleReplica, CycleSettings, CycleStore, Item, Level, Record, Route, Session, SessionId,
    Taken,
};
pub use error::Error;
pub use group::{Group, GroupSettings, Node, Peer, journal_directory};
pub use halt::Halt;
pub use history::History;
pub use lineage::{Lineage, remove_state};
pub use namespace::{
    Action, GroupIndex, Handover, Journaling, JournalingErrors, Listed, ObjectName, ObjectState,
    Order, Pattern, Rules, Selection, Standing, first_few, printable, printable_path,
};
pub use primary::Primary;
pub use problems::{ALERTED, Alarm, Code, Condition, Look, Problem, Problems, Severity};
pub use receipts::{Delivery, Receipts};
pub use role::{Hold, Intent, Phase, Report, Role, Term};
pub use salvage::{
    Batch, Cause, Salvage, SalvageSettings, SavedFile, SavedFolder, adopt_set_aside,
    saved_directory, saved_folders, set_aside_folders,
};
pub use server::{Served, serve};
pub use spill::{Census, Claim, Flag, FlagCause, Roster, Skip, SpillKey, Spilled, WHOLE_STORE};
pub use status::{BackupStatus, CycleState, GroupStatus, Holder, OpenCycle};
pub use store::{
    AfterCheckpoint, AwaitSpan, CopySpan, Inlet, Outlet, Replica, Source, StoreCondition,
};
pub use wire::{Channel, Key, KeyError};
pub use workers::Workers;

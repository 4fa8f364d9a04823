//! Ships a group's journal from the primary to its backups, and drives the store that applies it.
//!
//! A backup applies entries only in an unbroken line from a state that it shares with the primary.
//! Wherever that line is broken it resyncs, and where it belongs to another history it stops.
//!
//! This crate knows no kind of store. One plugs in as a [`Source`] and a [`Replica`]. A store
//! with transactions gets the latter by being a [`CycleStore`].

mod backup;
mod cycles;
mod error;
mod group;
mod halt;
mod history;
mod primary;
mod problems;
mod server;
pub mod state_file;
mod status;
mod store;
mod wire;
mod workers;

pub use backup::{Backlog, Backup};
pub use cycles::{
    CycleReplica, CycleSettings, CycleStore, Item, Level, Record, Route, Session, SessionId,
};
pub use error::Error;
pub use group::{Group, GroupSettings, Node, journal_directory};
pub use halt::Halt;
pub use primary::Primary;
pub use problems::{Alarm, Code, Problem, Problems, Severity};
pub use server::serve;
pub use status::{BackupStatus, CycleState, GroupStatus, Holder, OpenCycle};
pub use store::{AfterCheckpoint, CopySpan, Replica, Source};
pub use wire::{Channel, Key, KeyError};
pub use workers::Workers;

//! Takes the place of the PostgreSQL store, with the same steps on a model of a server.
//!
//! Each change names the value that it replaces. So one that is lost, repeated or out of order is
//! noticed as it is committed, before any repair could hide it.

mod capture;
mod compare;
mod examiner;
mod members;
mod mirror;
mod server;

use std::path::{Path, PathBuf};

use twinlog_journal::{Body, ObjectId, Sequence, StoreKind};
use twinlog_postgres::Target;
pub(crate) use twinlog_postgres::{CaptureSettings, MirrorSettings};
use twinlog_replicator::state_file::{self, encode};
use twinlog_replicator::{Error, ObjectName, Outlet, Record, Rules, remove_state};

pub(crate) use self::capture::Capture;
use self::members::Members;
pub(crate) use self::mirror::Mirror;
pub(super) use self::server::{Change, Progress, ROWS, Rows, Server, TABLES};
use super::world::{self, Connection};
use super::{GROUPS, NODES};

/// No slot needs making ahead of time.
pub(crate) struct Reservation;

pub(crate) struct Database {
    pub(crate) target: Target,
    pub(crate) rules: Rules,
    pub(crate) state_directories: Vec<PathBuf>,
    pub(crate) takes_snapshots: Vec<bool>,
    pub(crate) node_directory: PathBuf,
    pub(crate) is_synchronous: bool,
}

/// Each server has ids of its own for the same tables.
fn id_on(machine: usize, table: usize) -> ObjectId {
    ObjectId((100 * (machine + 1) + table) as u64)
}

fn table_of(id: ObjectId) -> usize {
    id.0 as usize % 100
}

fn name_of(table: usize) -> ObjectName {
    ObjectName::table(format!("public.t{table}"))
}

/// Whose state directory holds the path.
fn machine_of(path: &Path) -> usize {
    NODES
        .iter()
        .position(|name| path.iter().any(|part| part == *name))
        .unwrap()
}

fn group_of(name: &str) -> usize {
    GROUPS.iter().position(|group| *group == name).unwrap()
}

impl Database {
    fn connect(&self) -> Result<Connection, Error> {
        Connection::open(machine_of(&self.node_directory))
    }

    pub(crate) fn capture_settings(&self) -> CaptureSettings {
        CaptureSettings {
            target: self.target.clone(),
            rules: self.rules.clone(),
            state_directories: self.state_directories.clone(),
            takes_snapshots: self.takes_snapshots.clone(),
            accept_database: false,
            is_fenced: false,
            was_promoted: false,
        }
    }

    pub(crate) fn exists(&self) -> Result<bool, Error> {
        self.connect().map(|_| true)
    }

    pub(crate) fn require_fit(&self) -> Result<(), Error> {
        self.connect().map(drop)
    }

    pub(crate) fn left_behind(&self) -> Result<Vec<String>, Error> {
        self.connect().map(|_| Vec::new())
    }

    pub(crate) fn require_fenceable(&self) -> Result<(), Error> {
        self.connect().map(drop)
    }

    pub(crate) fn reserve(&self) -> Result<Option<Reservation>, Error> {
        self.connect().map(|_| Some(Reservation))
    }

    pub(crate) fn fence(&self) -> Result<(), Error> {
        self.connect()?.run(|server| {
            server.fence();
            server.is_synchronous = false;
        })
    }

    pub(crate) fn release(&self) -> Result<(), Error> {
        self.connect()?.run(|server| server.is_synchronous = false)
    }

    pub(crate) fn promote(
        &self,
        outlets: &[Outlet],
        _: Option<Reservation>,
        is_complete: bool,
    ) -> Result<(), Error> {
        let connection = self.connect()?;
        let (groups, from) = connection.run(|server| (server.promote(), server.wal_end()))?;
        for ((directory, outlet), Progress { members, .. }) in
            self.state_directories.iter().zip(outlets).zip(groups)
        {
            Members::of(&members).store(directory)?;
            let slot = directory.join(capture::SLOT_FILE);
            state_file::save(&slot, &None::<()>)?;
            if is_complete {
                let detail = &encode(&(connection.machine, members));
                let takeover = outlet.appender.append(Body::Takeover {
                    store: StoreKind::Tables,
                    detail,
                });
                capture::require_durable(&outlet.appender, takeover)?;
                state_file::save(&slot, &Some(from))?;
            }
        }
        Ok(())
    }

    pub(crate) fn demote(&self, last: &[Sequence]) -> Result<(), Error> {
        let machine = machine_of(&self.node_directory);
        let mut groups = Vec::new();
        for (directory, &last) in self.state_directories.iter().zip(last) {
            groups.push(Progress::new(
                machine,
                Members::load(directory)?.tables.into_keys().collect(),
                Record::after(last),
            ));
        }
        self.become_backup(groups)
    }

    pub(crate) fn rejoin(&self) -> Result<(), Error> {
        self.become_backup(vec![Progress::default(); GROUPS.len()])
    }

    fn become_backup(&self, groups: Vec<Progress>) -> Result<(), Error> {
        self.fence()?;
        self.connect()?.run(|server| {
            server.store(true, |contents| {
                contents
                    .groups
                    .iter_mut()
                    .zip(groups)
                    .for_each(|(old, new)| *old = new)
            })
        })
    }

    pub(crate) fn forget_primary(&self) -> Result<(), Error> {
        let mut directories = self.state_directories.iter();
        directories
            .try_for_each(|directory| remove_state(directory, [capture::SLOT_FILE, members::FILE]))
    }
}

/// What is stored of a group on a backup. It does not wait for the server, as the real store's view of it does not.
fn progress<T>(machine: usize, group: usize, look: impl FnOnce(&Progress) -> T) -> T {
    world::look(|world| look(&world.servers[machine].contents.groups[group]))
}

//! A store that takes the same steps as the PostgreSQL one, on a model of a server.
//!
//! Each change names the value that it replaces. So one that is lost, repeated or out of order is
//! noticed as it is committed, before any repair could hide it.

mod capture;
mod compare;
mod members;
mod probes;
mod replica;
mod server;
mod verifier;

use std::path::Path;

use twinlog::RealStores;
use twinlog_config::{GroupConfig, LocalNode};
use twinlog_daemon::Stores;
use twinlog_journal::{Body, ObjectId, Sequence, StoreId};
use twinlog_problems::Failure;
use twinlog_replicator::{
    ApplyContext, CaptureContext, Error, ObjectName, OpenReplica, Record, SavedFile, Source, Start,
    Store, StoreKind, StoreSettings, WayClearer,
};
use twinlog_state::state_file::{self, encode};

use self::capture::Capture;
pub(super) use self::capture::require_durable;
use self::members::Members;
use self::replica::TableReplica;
pub(super) use self::server::{Change, Progress, ROWS, Rows, Server, TABLES};
use super::files::Directory;
use super::tally::{self, Event};
use super::world::{self, Connection};
use super::{GROUPS, NODES};

const STORE: StoreId = StoreKind::Tables.id();

pub(crate) struct ModelStores;

struct Model(StoreSettings);

impl Stores for ModelStores {
    fn make(&self, kind: StoreKind, _: &[&GroupConfig], settings: StoreSettings) -> Box<dyn Store> {
        match kind {
            StoreKind::Files => Box::new(Directory {
                machine: machine_of(&settings.node_directory),
                was_promoted: false,
            }),
            StoreKind::Tables => Box::new(Model(settings)),
        }
    }

    fn save_journal(
        &self,
        local: &LocalNode,
        group: &str,
        after: Sequence,
        file: SavedFile<'_>,
    ) -> Result<(), Failure> {
        RealStores::default().save_journal(local, group, after, file)
    }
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

impl Model {
    fn connect(&self) -> Result<Connection, Error> {
        Connection::open(machine_of(&self.0.node_directory))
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
}

impl WayClearer for Connection {
    fn clear(&mut self) -> Result<Vec<String>, Error> {
        let ended = self.run(Server::end_readers_in_the_way)?;
        ended.iter().for_each(|_| tally::count(Event::ReaderEnded));
        Ok(ended.iter().map(|id| format!("reader {id}")).collect())
    }
}

impl Store for Model {
    fn kind(&self) -> StoreKind {
        StoreKind::Tables
    }

    fn capture(
        &mut self,
        contexts: &[CaptureContext],
        start: &Start,
    ) -> Result<Vec<Box<dyn Source>>, Error> {
        let sources = Capture::start(self.0.clone(), contexts, start)?.into_iter();
        Ok(sources.map(|source| Box::new(source) as _).collect())
    }

    fn apply(&self, contexts: &[ApplyContext], _: &Start) -> Result<Vec<OpenReplica>, Error> {
        let machine = machine_of(&self.0.node_directory);
        let groups = self.0.groups.iter().zip(contexts);
        Ok(groups
            .map(|(group, context)| TableReplica::open(machine, group, context))
            .collect())
    }

    fn exists(&self) -> Result<bool, Error> {
        self.connect().map(|_| true)
    }

    fn require_fit(&self) -> Result<(), Error> {
        self.connect().map(drop)
    }

    fn left_behind(&self) -> Result<Vec<String>, Error> {
        self.connect().map(|_| Vec::new())
    }

    fn require_fenceable(&self) -> Result<(), Error> {
        self.connect().map(drop)
    }

    fn way_clearer(&self) -> Result<Option<Box<dyn WayClearer>>, Error> {
        Ok(Some(Box::new(self.connect()?)))
    }

    fn reserve(&mut self) -> Result<(), Error> {
        self.connect().map(drop)
    }

    fn fence(&self) -> Result<(), Error> {
        self.connect()?.run(|server| {
            server.fence();
            server.is_synchronous = false;
        })
    }

    fn release(&self, _: bool) -> Result<(), Error> {
        self.connect()?.run(|server| server.is_synchronous = false)
    }

    fn promote(&mut self, contexts: &[CaptureContext], is_complete: bool) -> Result<(), Error> {
        let connection = self.connect()?;
        let (groups, from) = connection.run(|server| (server.promote(), server.wal_end()))?;
        for ((directory, context), Progress { members, .. }) in
            self.0.directories().iter().zip(contexts).zip(groups)
        {
            Members::of(&members).store(directory)?;
            let slot = directory.join(capture::SLOT_FILE);
            state_file::save(&slot, &None::<()>)?;
            if is_complete {
                let detail = &encode(&(connection.machine, members));
                let takeover = context.appender.append(Body::Takeover {
                    store: STORE,
                    detail,
                });
                capture::require_durable(&context.appender, takeover)?;
                state_file::save(&slot, &Some(from))?;
            }
        }
        Ok(())
    }

    fn demote(&self, last: &[Sequence]) -> Result<(), Error> {
        let machine = machine_of(&self.0.node_directory);
        let mut groups = Vec::new();
        for (directory, &last) in self.0.directories().iter().zip(last) {
            groups.push(Progress::new(
                machine,
                Members::load(directory)?.tables.into_keys().collect(),
                Record::after(last),
            ));
        }
        self.become_backup(groups)
    }

    fn rejoin(&self, _: &[Sequence]) -> Result<(), Error> {
        self.become_backup(vec![Progress::default(); GROUPS.len()])
    }

    fn forget_primary(&self) -> Result<(), Error> {
        for group in &self.0.groups {
            state_file::remove(&group.directory, [capture::SLOT_FILE, members::FILE])?;
        }
        Ok(())
    }
}

/// What is stored of a group on a backup. It does not wait for the server, as the real store's view of it does not.
fn progress<T>(machine: usize, group: usize, look: impl FnOnce(&Progress) -> T) -> T {
    world::look(|world| look(&world.servers[machine].contents.groups[group]))
}

/// Why a group cannot copy a table yet.
fn obstacle(machine: usize, group: usize, table: usize) -> Option<String> {
    let has_it = |other| progress(machine, other, |it| it.members.contains(&table));
    let other = (0..GROUPS.len()).find(|&other| other != group && has_it(other))?;
    Some(format!("group {} still has it", GROUPS[other]))
}

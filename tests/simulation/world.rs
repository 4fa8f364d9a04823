//! Every machine's database server and folder, and the ledger that judges them.
//!
//! No thread is ever switched away from while it has the world, so none can be killed holding it.

use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use twinlog_replicator::Error;

use super::files::Folder;
use super::ledger::Ledger;
use super::tables::Server;
use super::{NODES, kernel};

const STATEMENT_TIME: Duration = Duration::from_millis(2);

static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);

#[derive(Default)]
pub(super) struct World {
    pub(super) servers: [Server; NODES.len()],
    pub(super) folders: [Folder; NODES.len()],
    pub(super) ledger: Ledger,
}

pub(super) fn look<T>(work: impl FnOnce(&mut World) -> T) -> T {
    work(&mut WORLD.try_lock().expect("one thread runs at a time"))
}

/// As `look`, and wakes whoever waits on that machine.
pub(super) fn change<T>(machine: usize, work: impl FnOnce(&mut World) -> T) -> T {
    let done = look(work);
    kernel::wake(machine);
    done
}

impl World {
    pub(super) fn lift_fence(&mut self, machine: usize) {
        if let Some(other) =
            (0..NODES.len()).find(|&other| other != machine && self.servers[other].takes_writes)
        {
            panic!("{} and {} both take writes", NODES[machine], NODES[other]);
        }
        if !std::mem::replace(&mut self.servers[machine].takes_writes, true) {
            self.ledger.hand_to(
                machine,
                &self.servers[machine].contents.rows,
                &self.folders[machine].names,
            );
        }
    }
}

/// It fails for good once its server has crashed.
pub(super) struct Connection {
    pub(super) machine: usize,
    life: u32,
}

impl Connection {
    pub(super) fn open(machine: usize) -> Result<Self, Error> {
        let connection = Self {
            machine,
            life: look(|world| world.servers[machine].life),
        };
        look(|world| connection.require_up(world)).map(|()| connection)
    }

    fn require_up(&self, world: &World) -> Result<(), Error> {
        let server = &world.servers[self.machine];
        if server.is_up && server.life == self.life {
            Ok(())
        } else {
            Err(Error::Unavailable("the server is down".into()))
        }
    }

    pub(super) fn run<T>(&self, statement: impl FnOnce(&mut Server) -> T) -> Result<T, Error> {
        self.run_in_world(|world| statement(&mut world.servers[self.machine]))
    }

    pub(super) fn run_in_world<T>(
        &self,
        statement: impl FnOnce(&mut World) -> T,
    ) -> Result<T, Error> {
        kernel::step(STATEMENT_TIME);
        change(self.machine, |world| {
            self.require_up(world).map(|()| statement(world))
        })
    }

    /// False if `timeout` has run out.
    pub(super) fn until(
        &self,
        timeout: Duration,
        mut is_done: impl FnMut(&mut Server) -> bool,
    ) -> Result<bool, Error> {
        let deadline = kernel::now() + timeout;
        while !look(|world| {
            self.require_up(world)
                .map(|()| is_done(&mut world.servers[self.machine]))
        })? {
            match deadline.checked_sub(kernel::now()) {
                Some(left) => kernel::wait(self.machine, left),
                None => return Ok(false),
            }
        }
        Ok(true)
    }
}

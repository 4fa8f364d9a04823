//! Writes transactions of every shape, wherever a server lets it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use twinlog_journal::{Cycle, CycleId};

use super::files::Call;
use super::tables::{ROWS, TABLES};
use super::tally::{self, Event};
use super::world::{self, Connection, World};
use super::{NODES, milliseconds};

/// It is larger than any daemon may be.
pub(super) const HUGE_BYTES: usize = 64 << 20;
const HUGE_ROW_BYTES: usize = 320 << 10;

pub(super) struct Client {
    pub(super) random: Rng,
    /// The most that it pads a change with.
    pub(super) padding_bytes: usize,
}

/// For transactions, savepoints and values alike.
fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

struct Transaction {
    machine: usize,
    id: CycleId,
}

impl Transaction {
    fn begin() -> Option<Self> {
        let machine = world::look(|world| {
            (0..NODES.len()).find(|&machine| world.servers[machine].takes_writes)
        })?;
        let id = CycleId(unique());
        world::look(|world| world.servers[machine].begin(id));
        Some(Self { machine, id })
    }

    /// `None` if its session has been ended.
    fn run<T>(&self, statement: impl FnOnce(&mut World) -> T) -> Option<T> {
        world::change(self.machine, |world| {
            world.servers[self.machine]
                .has_session(self.id)
                .then(|| statement(world))
        })
    }

    fn write(
        &self,
        savepoint: Option<CycleId>,
        padding_bytes: usize,
        random: &mut Rng,
    ) -> Option<()> {
        self.write_value(unique(), savepoint, padding_bytes, random)
    }

    fn write_value(
        &self,
        value: u64,
        savepoint: Option<CycleId>,
        padding_bytes: usize,
        random: &mut Rng,
    ) -> Option<()> {
        let cycle = Cycle {
            id: self.id,
            savepoint,
        };
        let row = (random.usize(..TABLES), random.usize(..ROWS));
        self.run(|world| world.servers[self.machine].write(cycle, row, value, padding_bytes))
    }

    fn roll_back(&self, savepoint: Option<CycleId>) -> Option<()> {
        self.run(|world| {
            world.servers[self.machine].roll_back(Cycle {
                id: self.id,
                savepoint,
            })
        })
    }

    /// It takes `delay` until others can see it.
    fn commit(self, delay: Duration) -> Option<()> {
        let lsn = self.run(|world| {
            let (lsn, changes) = world.servers[self.machine].commit(self.id);
            world.ledger.commit(self.id.0, changes);
            lsn
        })?;
        sleep(delay);
        let connection = Connection::open(self.machine).ok()?;
        let mut promise = None;
        let waited = connection.until(Duration::from_secs(3600), |server| {
            promise = server.promise_for(lsn);
            promise.is_some() || !server.has_session(self.id)
        });
        waited.ok()?;
        let unnamed = self.run(|world| {
            world.servers[self.machine].end(self.id);
            Some(world.ledger.acknowledge(self.id.0, promise?))
        })??;
        for name in unnamed {
            Call::Unlink(name).send(self.machine)?;
            tally::count(Event::Unlink);
        }
        Some(())
    }
}

impl Client {
    /// Changes one row, and commits that after `meanwhile`.
    pub(super) fn transact_around(&mut self, meanwhile: impl FnOnce()) -> Option<()> {
        let transaction = Transaction::begin()?;
        transaction.write(None, self.padding_bytes, &mut self.random)?;
        meanwhile();
        transaction.commit(Duration::ZERO)
    }

    /// Makes a file, and then a row that names it. Whoever replaces that row removes the file.
    pub(super) fn file_away(&mut self) -> Option<()> {
        let transaction = Transaction::begin()?;
        let name = unique();
        let Some(promise) = Call::Create(name).send(transaction.machine) else {
            return transaction.roll_back(None).and(None);
        };
        transaction.run(|world| world.ledger.acknowledge_file(name, promise))?;
        transaction.write_value(name, None, 0, &mut self.random)?;
        transaction.commit(Duration::ZERO)
    }

    /// As DDL after which a backup must compare the table.
    pub(super) fn rewrite_table(&mut self) -> Option<()> {
        let transaction = Transaction::begin()?;
        let value = unique();
        transaction.run(|world| world.ledger.rewrites.insert(value))?;
        transaction.write_value(value, None, 0, &mut self.random)?;
        transaction.commit(Duration::ZERO)
    }

    /// `None` unless it is acknowledged.
    pub(super) fn transact(&mut self) -> Option<()> {
        let transaction = Transaction::begin()?;
        let random = &mut self.random;
        let (changes, longest_pause) = match random.u8(..20) {
            0 => (random.u32(64..200), 0),
            1 | 2 => (random.u32(2..10), 600),
            _ => (random.u32(1..5), 0),
        };
        let mut savepoint = None;
        for _ in 0..changes {
            match random.u8(..16) {
                0 => savepoint = Some(CycleId(unique())),
                1 => savepoint = None,
                2..6 if savepoint.is_some() => transaction.roll_back(savepoint.take())?,
                _ => {}
            }
            transaction.write(savepoint, random.usize(..=self.padding_bytes), random)?;
            if longest_pause > 0 {
                sleep(milliseconds(random, longest_pause));
            }
        }
        match random.u8(..10) {
            0 => transaction.roll_back(None).and(None),
            1 | 2 => transaction.commit(milliseconds(random, 200)),
            _ => transaction.commit(Duration::ZERO),
        }
    }

    pub(super) fn transact_hugely(&mut self) -> Option<()> {
        let transaction = Transaction::begin()?;
        (0..HUGE_BYTES.div_ceil(HUGE_ROW_BYTES))
            .try_for_each(|_| transaction.write(None, HUGE_ROW_BYTES, &mut self.random))?;
        transaction.commit(Duration::ZERO)
    }
}

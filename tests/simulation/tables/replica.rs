//! A backup's side: sessions that take locks, and commit rows together with their progress.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_problems::Alarm;
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{
    ApplyContext, AwaitSpan, Channel, CycleReplica, CycleStore, DeleteGuard, Error, Flag,
    FlagCause, Item, ObjectName, OpenReplica, QueueStart, Record, Resync, ResyncCause, Route,
    Session, SessionId, Spilled, StoreGroup, Watermark,
};

use super::compare::{Manifest, ToBackup};
use super::server::{Applier, Server};
use super::verifier::TableVerifier;
use super::{
    Change, Progress, ROWS, TABLES, group_of, id_on, name_of, obstacle, progress, table_of,
};
use crate::tally::{self, Event};
use crate::world::{self, Connection};

const LOCK_POLL: Duration = Duration::from_millis(500);

pub(crate) struct TableReplica {
    machine: usize,
    group: usize,
    context: ApplyContext,
    /// Open since the last recovery, so that it fails if the server has restarted.
    control: Option<Connection>,
}

struct Worker {
    connection: Connection,
    id: i64,
    group: usize,
    context: ApplyContext,
    uncommitted: Vec<Change>,
}

fn parse(id: ObjectId, payload: &[u8]) -> Change {
    let [row, old, new] = [0, 1, 2].map(|field| u64::from_le_bytes(payload.as_chunks().0[field]));
    Change {
        table: table_of(id),
        row: row as usize,
        old,
        new,
    }
}

/// Two rows share a lock. So transactions that did not meet on the primary can meet here.
fn lock_of(change: Change) -> u32 {
    (change.table * ROWS + change.row) as u32 / 2
}

fn ended() -> Error {
    Error::Unavailable("the session was ended".into())
}

impl TableReplica {
    pub(super) fn open(
        machine: usize,
        settings: &StoreGroup,
        context: &ApplyContext,
    ) -> OpenReplica {
        let group = group_of(&settings.name);
        let mut store = Self {
            machine,
            group,
            context: context.clone(),
            control: None,
        };
        let records = store.recover().unwrap_or_default();
        let replica = CycleReplica::new(Box::new(store), records, &settings.apply, context);
        OpenReplica::new(replica, move |applier, replica| TableVerifier {
            applier,
            replica,
            machine,
            group,
        })
    }

    fn progress<T>(&self, look: impl FnOnce(&Progress) -> T) -> T {
        progress(self.machine, self.group, look)
    }

    fn control<T>(&self, work: impl FnOnce(&mut Server) -> T) -> Result<T, Error> {
        self.control.as_ref().ok_or(Error::Cancelled)?.run(work)
    }

    fn store(&self, change: impl FnOnce(&mut Progress)) -> Result<(), Error> {
        self.control(|server| {
            server.store(true, |contents| change(&mut contents.groups[self.group]))
        })
    }

    fn worker(&self) -> Result<Worker, Error> {
        static NEXT_ID: AtomicI64 = AtomicI64::new(1);
        let connection = Connection::open(self.machine)?;
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let group = self.group;
        connection.run(|server| {
            server.appliers.insert(
                id,
                Applier {
                    group,
                    ..Applier::default()
                },
            )
        })?;
        Ok(Worker {
            connection,
            id,
            group,
            context: self.context.clone(),
            uncommitted: Vec::new(),
        })
    }
}

impl CycleStore for TableReplica {
    fn recover(&mut self) -> Result<Vec<Record>, Error> {
        self.control = Some(Connection::open(self.machine)?);
        self.control(|server| {
            server
                .appliers
                .retain(|_, applier| applier.group != self.group);
            server.contents.groups[self.group]
                .records
                .values()
                .cloned()
                .collect()
        })
    }

    fn session(&self) -> Result<Box<dyn Session>, Error> {
        Ok(Box::new(self.worker()?))
    }

    fn route(&self, id: ObjectId, payload: &[u8]) -> Route {
        match parse(id, payload) {
            _ if self.name(id).is_none() => Route::Copy,
            change if change.new % 499 == 0 => Route::Ordered,
            change if change.new % 503 == 0 => Route::Exclusive,
            change => Route::Hashed(lock_of(change)),
        }
    }

    fn revise(&mut self) {}

    fn ignores(&self, id: ObjectId) -> bool {
        self.name(id).is_some()
            && self.progress(|progress| !progress.members.contains(&table_of(id)))
    }

    fn members(&self) -> Vec<(ObjectId, ObjectName)> {
        self.progress(Progress::ids)
            .into_iter()
            .map(|id| (id, name_of(table_of(id))))
            .collect()
    }

    fn name(&self, id: ObjectId) -> Option<ObjectName> {
        (id_on(self.progress(|progress| progress.origin)?, table_of(id)) == id)
            .then(|| name_of(table_of(id)))
    }

    fn members_as_of(&self) -> Sequence {
        self.progress(|progress| progress.members_as_of)
    }

    fn set_member(&mut self, id: ObjectId, is_member: bool, entry: Sequence) -> Result<(), Error> {
        self.store(|progress| {
            progress.members.remove(&table_of(id));
            progress.members.extend(is_member.then_some(table_of(id)));
            progress.members_as_of = entry;
        })
    }

    fn new_ids(&self, detail: &[u8]) -> Result<Vec<(ObjectId, ObjectId)>, Error> {
        let (new, _): (usize, BTreeSet<usize>) = decode(detail).unwrap();
        let old = self.progress(|progress| progress.origin).unwrap();
        Ok((0..TABLES)
            .map(|table| (id_on(old, table), id_on(new, table)))
            .collect())
    }

    fn renumber(&mut self, detail: &[u8], record: &Record) -> Result<(), Error> {
        let (origin, members) = decode(detail).unwrap();
        self.store(|progress| *progress = Progress::new(origin, members, record.clone()))
    }

    fn catch_up(&mut self, id: ObjectId, mut changes: Vec<Spilled>) -> Result<(), Error> {
        let mut worker = self.worker()?;
        let done = self.progress(|progress| progress.drained.get(&id).copied());
        changes.retain(|change| Some(change.key) > done);
        changes
            .iter()
            .try_for_each(|change| worker.write(id, &change.payload, Some(10)))?;
        tally::count(Event::QueueSlice);
        worker.conclude(true, |progress| {
            progress
                .drained
                .extend(changes.last().map(|last| (id, last.key)))
        })
    }

    fn blockers(&mut self, waiting: &[SessionId]) -> Result<Vec<SessionId>, Error> {
        self.control(|server| {
            let awaited = BTreeSet::from_iter(
                waiting
                    .iter()
                    .filter_map(|id| server.appliers.get(&id.0)?.awaited),
            );
            let holders = server
                .appliers
                .iter()
                .filter(|(_, applier)| !applier.locks.is_disjoint(&awaited));
            holders
                .map(|(&id, _)| SessionId(id))
                .inspect(|_| tally::count(Event::Deadlock))
                .collect()
        })
    }

    fn fetch(
        &mut self,
        channel: &mut Channel,
        _: &Alarm,
        _: DeleteGuard,
        await_span: AwaitSpan<'_>,
    ) -> Result<(), Error> {
        let ToBackup::Copy(Manifest {
            origin,
            members,
            rows,
            span,
            lsn,
        }) = channel.receive()?
        else {
            return Err(Channel::unexpected());
        };
        await_span(span)?;
        self.recover()?;
        let states = &self.context.states;
        let mut copied = Vec::new();
        if self.progress(|progress| progress.origin) != Some(origin) {
            let tables = members.iter().map(|(table, _)| *table);
            states.forget_ids(tables.map(|table| (id_on(origin, table), name_of(table))));
        }
        for (table, after) in &members {
            if after.iter().any(|handover| states.awaits(handover)) {
                let cause = ResyncCause::Joined(after.clone());
                states.request(Resync::of_object(
                    id_on(origin, *table),
                    name_of(*table),
                    cause,
                ));
            } else if !states.stays_out(id_on(origin, *table)) {
                match obstacle(self.machine, self.group, *table) {
                    Some(reason) => states.request(Resync::of_object(
                        id_on(origin, *table),
                        name_of(*table),
                        ResyncCause::LeftOut(reason),
                    )),
                    None => copied.push(*table),
                }
            }
        }
        states.drop_queues()?;
        if rows.is_none() {
            for table in copied.drain(..) {
                let cause = ResyncCause::StoreCopy(QueueStart::StoreCopy);
                states.request(Resync::of_object(
                    id_on(origin, table),
                    name_of(table),
                    cause,
                ));
            }
            states.sync()?;
        }
        let rows = rows.unwrap_or_default();
        let record = Record::unsplit(Watermark {
            lsn,
            needed_after: span.as_of,
            position: span.as_of,
        });
        self.control(|server| {
            server.store(true, |contents| {
                copied
                    .iter()
                    .for_each(|&table| contents.replace(table, rows[table]));
                contents.groups[self.group] = Progress::new(
                    origin,
                    members.iter().map(|(table, _)| *table).collect(),
                    record,
                );
            })
        })?;
        copied
            .into_iter()
            .for_each(|table| states.release(id_on(origin, table)));
        tally::count(Event::WholeCopy);
        Ok(())
    }
}

impl Worker {
    /// It waits for its lock for that many polls, or else for ever.
    fn write(&mut self, id: ObjectId, payload: &[u8], mut polls: Option<u32>) -> Result<(), Error> {
        let change = parse(id, payload);
        let mut outcome = Ok(());
        let mut take = |server: &mut Server| {
            let lock = lock_of(change);
            let is_held = server
                .appliers
                .iter()
                .any(|(id, other)| *id != self.id && other.locks.contains(&lock));
            let Some(own) = server.appliers.get_mut(&self.id) else {
                outcome = Err(ended());
                return true;
            };
            own.awaited = is_held.then_some(lock);
            own.locks.extend((!is_held).then_some(lock));
            if server
                .contents
                .tampered
                .contains(&(change.table, change.row))
            {
                outcome = Err(Error::Object {
                    id,
                    name: name_of(change.table).to_string(),
                    reason: "a row is missing".into(),
                });
            }
            !is_held
        };
        while !self.connection.until(LOCK_POLL, &mut take)? {
            self.context.cancel.check()?;
            polls = polls
                .map(|left| left.checked_sub(1).ok_or_else(ended))
                .transpose()?;
        }
        if world::look(|world| world.ledger.rewrites.contains(&change.new)) {
            let flag = Flag {
                reason: "it was rewritten".into(),
                cause: FlagCause::Rewrite,
            };
            self.context.states.flag(id, &flag);
            self.context.states.sync()?;
            tally::count(Event::Rewrite);
        }
        self.uncommitted.push(change);
        outcome
    }

    fn conclude(
        &mut self,
        is_durable: bool,
        record: impl FnOnce(&mut Progress),
    ) -> Result<(), Error> {
        let changes = std::mem::take(&mut self.uncommitted);
        self.connection.run_in_world(|world| {
            let server = &mut world.servers[self.connection.machine];
            let ledger = &world.ledger;
            server
                .appliers
                .get_mut(&self.id)
                .ok_or_else(ended)?
                .locks
                .clear();
            server.store(is_durable, |contents| {
                changes
                    .into_iter()
                    .for_each(|change| ledger.land(change, &mut contents.rows));
                record(&mut contents.groups[self.group]);
            });
            Ok(())
        })?
    }
}

impl Session for Worker {
    fn id(&self) -> SessionId {
        SessionId(self.id)
    }

    fn apply(&mut self, items: &[Item]) -> Result<(), Error> {
        self.context.cancel.check()?;
        items
            .iter()
            .try_for_each(|item| self.write(item.object, &item.payload, None))
    }

    fn commit(&mut self, record: &Record, is_durable: bool) -> Result<(), Error> {
        if record.worker > 0 {
            tally::count(Event::Share);
        }
        if record.early.is_some() {
            tally::count(Event::Straggler);
        }
        self.conclude(is_durable, |progress| {
            _ = progress.records.insert(record.worker, record.clone())
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let machine = self.connection.machine;
        world::change(machine, |world| {
            world.servers[machine].appliers.remove(&self.id)
        });
    }
}

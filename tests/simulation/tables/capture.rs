//! The primary's side: streams the server's log into the journal, open transactions included.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use twinlog_journal::{Appender, Body, CommitLsn, Cycle, CycleId, Mark, Scope, Sequence};
use twinlog_problems::{Alarm, Code};
use twinlog_replicator::{
    Action, CaptureContext, Channel, CopySpan, Error, GroupIndex, Journaling, JournalingCommand,
    Listed, Pattern, Source, Start, StoreCondition, StoreKind, StoreSettings, SyncAcks,
};
use twinlog_state::state_file;

use super::members::Members;
use super::probes::Probes;
use super::server::Logged;
use super::{Change, STORE, TABLES, id_on, machine_of, name_of};
use crate::kernel;
use crate::ledger::Promise;
use crate::world::{self, Connection};

/// Holds the commit LSN up to which the journal has every commit, if there is a slot.
pub(super) const SLOT_FILE: &str = "slot.state";
const ROUND: Duration = Duration::from_millis(500);
const RECORDS_AT_ONCE: usize = 16;
const PART_BYTES: usize = 256 << 10;
/// Larger changes are padded with zeros, which compress.
const NOISE_BYTES: usize = 64 << 10;

/// What the groups of one database share.
pub(super) struct Common {
    settings: StoreSettings,
    is_fenced: AtomicBool,
    pub(super) members: Mutex<Vec<Members>>,
}

#[derive(Default)]
pub(super) struct Flow {
    pub(super) is_streaming: bool,
    pub(super) is_stopping: bool,
    /// Every commit up to here is in the journal, by the entry `written`.
    pub(super) reached: CommitLsn,
    pub(super) written: Sequence,
    /// Commits up to here may have been journaled by an earlier stream.
    pub(super) began_at: CommitLsn,
    /// Each with the entry that it first got.
    pub(super) commits: BTreeMap<CommitLsn, Sequence>,
    /// The next stream is to begin at the slot's position, which it then puts in `place` with a barrier's entry.
    wants_rewind: bool,
    place: Option<(Sequence, CommitLsn)>,
}

pub(super) struct Shared {
    pub(super) common: Arc<Common>,
    pub(super) group: usize,
    pub(super) appender: Arc<Appender>,
    pub(super) sync_acks: Option<Arc<SyncAcks>>,
    context: CaptureContext,
    pub(super) flow: Mutex<Flow>,
    flowed: Condvar,
    pub(super) polling: Mutex<()>,
}

pub(crate) struct Capture {
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

pub(crate) fn require_durable(appender: &Appender, entry: Sequence) -> Result<(), Error> {
    let is_durable = appender.wait_durable(entry, Duration::from_secs(10));
    is_durable
        .then_some(())
        .ok_or_else(|| Error::Store("the journal cannot be written".into()))
}

impl Capture {
    pub(crate) fn start(
        settings: StoreSettings,
        contexts: &[CaptureContext],
        start: &Start,
    ) -> Result<Vec<Self>, Error> {
        let members = settings
            .groups
            .iter()
            .map(|group| Members::load(&group.directory));
        let common = Arc::new(Common {
            members: Mutex::new(members.collect::<Result<_, _>>()?),
            is_fenced: start.is_fenced.into(),
            settings,
        });
        let start = |(group, context): (usize, &CaptureContext)| {
            let shared = Arc::new(Shared {
                common: Arc::clone(&common),
                appender: Arc::clone(&context.appender),
                sync_acks: context.sync_acks.clone(),
                context: context.clone(),
                flow: Mutex::default(),
                flowed: Condvar::new(),
                polling: Mutex::new(()),
                group,
            });
            let streamer = Arc::clone(&shared);
            let poller = Arc::clone(&shared);
            let down = context.problems.alarm(Code::StoreDown);
            let threads = vec![
                std::thread::spawn(move || streamer.keep_streaming(&down)),
                std::thread::spawn(move || {
                    while poller.rest() {
                        poller.try_poll();
                    }
                }),
            ];
            Self {
                shared,
                threads: threads.into(),
            }
        };
        Ok(contexts.iter().enumerate().map(start).collect())
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        assert!(
            self.shared.flow.lock().is_stopping,
            "a capture outlives its role, and would share the slot with the next one"
        );
    }
}

impl Shared {
    pub(super) fn directory(&self) -> &Path {
        &self.common.settings.groups[self.group].directory
    }

    pub(super) fn connect(&self) -> Result<Connection, Error> {
        Connection::open(machine_of(self.directory()))
    }

    fn update_flow(&self, change: impl FnOnce(&mut Flow)) {
        change(&mut self.flow.lock());
        self.flowed.notify_all();
    }

    /// False once capture has stopped.
    fn rest(&self) -> bool {
        self.flowed
            .wait_while_for(&mut self.flow.lock(), |flow| !flow.is_stopping, ROUND)
            .timed_out()
    }

    fn try_poll(&self) -> bool {
        let _alone = self.polling.lock();
        let is_streaming = self.flow.lock().is_streaming;
        is_streaming && self.poll().unwrap_or(false)
    }

    pub(super) fn until_journaled(&self) -> Result<(), Error> {
        let end = self.connect()?.run(|server| server.wal_end())?;
        let mut flow = self.flow.lock();
        self.flowed
            .wait_while(&mut flow, |flow| flow.is_streaming && flow.reached < end);
        (flow.reached >= end)
            .then_some(())
            .ok_or_else(|| Error::Store("capture has not caught up".into()))
    }

    /// Has every commit after the returned commit LSN journaled whole after the returned entry.
    pub(super) fn rewind(&self) -> Result<(Sequence, CommitLsn), Error> {
        let mut flow = self.flow.lock();
        flow.wants_rewind = true;
        self.flowed.wait_while_for(
            &mut flow,
            |flow| (flow.wants_rewind || !flow.is_streaming) && !flow.is_stopping,
            Duration::from_secs(30),
        );
        flow.wants_rewind = false;
        (flow.place.take()).ok_or_else(|| Error::Store("capture has not started again".into()))
    }

    /// Waits out the transactions that are open, as making a slot does.
    pub(super) fn until_straddlers_end(&self, connection: &Connection) -> Result<(), Error> {
        let open = connection.run(|server| server.writers.keys().copied().collect::<Vec<_>>())?;
        while !connection.until(ROUND, |server| {
            open.iter().all(|id| !server.writers.contains_key(id))
        })? {
            if self.flow.lock().is_stopping {
                return Err(Error::Cancelled);
            }
        }
        Ok(())
    }

    fn follow_fence(&self, connection: &Connection) -> Result<(), Error> {
        let confirmed: Option<CommitLsn> =
            state_file::load(&self.directory().join(SLOT_FILE))?.flatten();
        connection.run_in_world(|world| {
            let server = &mut world.servers[connection.machine];
            server.is_synchronous = self.sync_acks.is_some() && confirmed.is_some();
            if self.common.is_fenced.load(Relaxed) {
                server.fence()
            } else {
                world.lift_fence(connection.machine)
            }
        })
    }

    fn keep_streaming(&self, down: &Alarm) {
        loop {
            let Err(error) = self.stream(down);
            self.update_flow(|flow| flow.is_streaming = false);
            if !matches!(error, Error::Cancelled) {
                self.appender.append(Body::Mark(Mark::Abandon(STORE)));
                down.raise(format!("tables are not being captured: {error}"));
            }
            if !self.rest() {
                return;
            }
        }
    }

    /// Returns the commit LSN that the slot has got to.
    fn require_slot(&self, connection: &Connection) -> Result<CommitLsn, Error> {
        let slot = self.directory().join(SLOT_FILE);
        if let Some(confirmed) = state_file::load(&slot)?.flatten() {
            return Ok(confirmed);
        }
        require_durable(
            &self.appender,
            self.appender.append(Body::Mark(Mark::Gap(STORE))),
        )?;
        self.until_straddlers_end(connection)?;
        let start = connection.run(|server| {
            server.degraded_through = server.wal_end();
            server.wal_end()
        })?;
        state_file::save(&slot, &Some(start))?;
        self.follow_fence(connection).map(|()| start)
    }

    fn stream(&self, down: &Alarm) -> Result<Infallible, Error> {
        let connection = self.connect()?;
        self.follow_fence(&connection)?;
        let mut confirmed = self.require_slot(&connection)?;
        connection.run(|server| server.delivered = server.delivered.max(confirmed))?;
        let mut flow = self.flow.lock();
        if std::mem::take(&mut flow.wants_rewind) {
            flow.reached = confirmed;
            flow.place = Some((self.appender.append(Body::Mark(Mark::Barrier)), confirmed));
        }
        let from = confirmed.max(flow.reached);
        drop(flow);
        // Whatever has not committed by then is sent from its start, unless it has been rolled back since.
        let is_over = |(logged, lsn): (&Logged, u64)| match *logged {
            Logged::Commit(id) if CommitLsn(lsn) <= from => Some(id),
            Logged::Rollback(Cycle {
                id,
                savepoint: None,
            }) => Some(id),
            _ => None,
        };
        let (over, began_at) = connection.run(|server| {
            (
                HashSet::<CycleId>::from_iter(server.wal.iter().zip(1..).filter_map(is_over)),
                server.wal_end(),
            )
        })?;
        self.appender.append(Body::Mark(Mark::Abandon(STORE)));
        down.clear();
        let mut probes = Probes::new(&self.context);
        let mut read = 0;
        let mut journaled = HashSet::new();
        let mut confirmed_at = Instant::now();
        // Each commit that no backup has yet, as the commit LSN before it and its entry.
        let mut undelivered = VecDeque::from([(confirmed, self.appender.written())]);
        loop {
            let members = self.common.members.lock()[self.group].clone();
            probes.probe_if_due(&connection, |server| {
                members.due(self.group, server.publication) == Default::default()
            })?;
            let busy_until = connection.run(|server| server.busy_until)?;
            std::thread::sleep(busy_until.saturating_sub(crate::kernel::now()));
            let records = connection.run(|server| {
                let unread = server
                    .wal
                    .iter()
                    .copied()
                    .zip((1..).map(CommitLsn))
                    .skip(read);
                let wanted = unread.filter(|(logged, _)| match logged {
                    Logged::Change { cycle, group, .. } => {
                        *group == self.group && !over.contains(&cycle.id)
                    }
                    Logged::Rollback(Cycle { id, .. }) | Logged::Commit(id) => !over.contains(id),
                });
                let records: Vec<_> = wanted.take(RECORDS_AT_ONCE).collect();
                read = records
                    .get(RECORDS_AT_ONCE - 1)
                    .map_or(server.wal.len(), |(_, lsn)| lsn.0 as usize);
                records
            })?;
            let mut commits = Vec::new();
            for (logged, lsn) in records {
                match logged {
                    Logged::Change {
                        cycle,
                        change,
                        padding_bytes,
                        ..
                    } => {
                        journaled.insert(cycle.id);
                        self.append(connection.machine, cycle, change, padding_bytes);
                    }
                    Logged::Rollback(cycle) if journaled.contains(&cycle.id) => {
                        _ = self.appender.append(Body::Rollback {
                            store: STORE,
                            cycle,
                        })
                    }
                    Logged::Commit(cycle) if journaled.contains(&cycle) => {
                        probes.pass(CommitLsn(lsn.0 - 1));
                        let entry = self.appender.append(Body::Commit {
                            store: STORE,
                            cycle,
                            lsn,
                        });
                        commits.push((lsn, entry));
                        undelivered.push_back((CommitLsn(lsn.0 - 1), entry));
                    }
                    Logged::Rollback(_) | Logged::Commit(_) => {}
                }
            }
            let reached = from.max(CommitLsn(read as u64));
            probes.pass(reached);
            let written = self.appender.written();
            self.update_flow(|flow| {
                flow.is_streaming = true;
                flow.reached = reached;
                flow.written = written;
                flow.began_at = began_at;
                for (lsn, entry) in commits {
                    flow.commits.entry(lsn).or_insert(entry);
                }
            });
            let held = self.sync_acks.as_ref().zip(undelivered.back());
            let held = held.map_or(written, |(sync_acks, &(_, last))| {
                sync_acks.wait(undelivered[0].1..=last, ROUND / 10)
            });
            undelivered.retain(|&(_, entry)| entry > held);
            let position = undelivered.front().map_or(reached, |&(before, _)| before);
            if position > confirmed && (self.sync_acks.is_some() || confirmed_at.elapsed() > ROUND)
            {
                require_durable(&self.appender, written)?;
                if Promise::of_delivery(&self.context.problems) == Promise::Asynchronous {
                    connection.run(|server| server.degraded_through = position)?;
                }
                state_file::save(&self.directory().join(SLOT_FILE), &Some(position))?;
                connection.run(|server| server.delivered = position)?;
                confirmed = position;
                confirmed_at = Instant::now();
            }
            let flow = self.flow.lock();
            let is_over = flow.is_stopping || flow.wants_rewind;
            drop(flow);
            if is_over {
                return Err(Error::Cancelled);
            } else if undelivered.is_empty() {
                connection.until(ROUND / 2, |server| server.wal.len() > read)?;
            }
        }
    }

    fn append(&self, machine: usize, cycle: Cycle, change: Change, padding_bytes: usize) {
        let mut payload = [change.row as u64, change.old, change.new]
            .map(u64::to_le_bytes)
            .concat();
        let start = payload.len();
        payload.resize(start + padding_bytes, 0);
        if padding_bytes <= NOISE_BYTES {
            kernel::random().fill(&mut payload[start..]);
        }
        let store = STORE;
        let object = id_on(machine, change.table);
        let is_rewrite = world::look(|world| world.ledger.rewrites.contains(&change.new));
        let last_scope = if is_rewrite {
            Scope::Names
        } else {
            Scope::Content
        };
        let mut parts = payload.chunks(PART_BYTES).peekable();
        while let Some(payload) = parts.next() {
            let scope = parts.peek().map_or(last_scope, |_| Scope::Part);
            self.appender.append(Body::Change(twinlog_journal::Change {
                store,
                object,
                scope,
                cycle: Some(cycle),
                payload,
            }));
        }
    }
}

impl Source for Capture {
    fn kind(&self) -> StoreKind {
        StoreKind::Tables
    }

    fn settle(&self) -> bool {
        self.shared.try_poll() && self.shared.until_journaled().is_ok()
    }

    fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, Error> {
        self.shared.serve_copy(channel)
    }

    fn serve_comparison(&self, channel: &mut Channel) -> Result<(), Error> {
        self.shared.serve_snapshot(channel)
    }

    fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<Listed>, Error> {
        let connection = self.shared.connect()?;
        let publication = connection.run(|server| server.publication)?;
        let listed = |table: usize| Listed {
            id: id_on(connection.machine, table),
            name: name_of(table).to_string(),
            standing: self.shared.common.settings.rules.standing(
                Journaling::To(GroupIndex(publication[table] as u8)),
                &name_of(table),
            ),
        };
        Ok((0..TABLES)
            .filter(|&table| pattern.is_none_or(|pattern| pattern.matches(&name_of(table))))
            .map(listed)
            .collect())
    }

    /// Every table is always journaled, so only a move changes anything. One move ends before the next begins.
    fn execute(&self, order: &JournalingCommand) -> Result<Vec<Listed>, Error> {
        let shared = &self.shared;
        let mut moved = self.objects(order.pattern.as_ref())?;
        let members = shared.common.members.lock().clone();
        shared.connect()?.run(|server| {
            let is_settled = |(group, members): (usize, &Members)| {
                members.due(group, server.publication) == Default::default()
            };
            let may_move = order.action == Action::Move
                && server.takes_writes
                && members.iter().enumerate().all(is_settled);
            moved.retain(|listed| {
                may_move
                    && std::mem::replace(
                        &mut server.publication[super::table_of(listed.id)],
                        shared.group,
                    ) != shared.group
            });
        })?;
        Ok(moved)
    }

    fn condition(&self) -> StoreCondition {
        self.shared
            .connect()
            .map_or(StoreCondition::Failed, |_| StoreCondition::Working)
    }

    fn set_fenced(&self, is_fenced: bool) -> Result<(), Error> {
        self.shared.common.is_fenced.store(is_fenced, Relaxed);
        self.shared.follow_fence(&self.shared.connect()?)
    }

    fn expect_restart(&self) {}

    fn stop(&self) -> Result<(), Error> {
        self.shared.update_flow(|flow| flow.is_stopping = true);
        self.threads
            .lock()
            .drain(..)
            .for_each(|thread| thread.join().unwrap());
        let machine = machine_of(self.shared.directory());
        world::change(machine, |world| {
            world.servers[machine].is_synchronous = false
        });
        Ok(())
    }
}

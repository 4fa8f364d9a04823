//! One connection's worth of the replication stream, from its set-up until it fails.

use std::collections::{HashMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use bytes::BufMut;
use twinlog_journal::{
    Body, Change, CommitLsn, Cycle, CycleId, Mark, ObjectId, Scope, Sequence, Timestamp,
};
use twinlog_replicator::Holder;
use twinlog_replicator::state_file::encode;

use super::message::{Key, News};
use super::migration::{Migration, Overlaps, read_roles};
use super::pgoutput::{self, Event};
use super::publish::publish;
use super::slot::Slot;
use super::state::Shared;
use super::{Alarms, boundary, setup};
use crate::Error;
use crate::catalog::own_name;
use crate::change::{STORE, TableChange};
use crate::client::{Connection, Purpose, lsn};
use crate::error::{code, protocol};

const CONFIRM_EVERY: Duration = Duration::from_secs(1);
const JOURNAL_WAIT: Duration = Duration::from_secs(10);
/// The server sends each message by itself. Waking for each one would halve its speed.
const GATHER: Duration = Duration::from_millis(1);
/// Commits that are this old are a backlog.
const FAR_BEHIND: Duration = Duration::from_secs(1);
/// Between the journal's syncs meanwhile, since a little more delay does no harm.
const BACKLOG_SPACING: Duration = Duration::from_millis(50);
const DELIVERY_WAIT: Duration = Duration::from_millis(100);
/// From 1970 to 2000, where the server counts from.
const SERVER_EPOCH_MICROS: i64 = 946_684_800_000_000;
const WORTH_A_READ_BYTES: usize = 32 << 10;
const PART_BYTES: usize = 256 << 10;

pub(crate) fn require_durable(shared: &Shared, entry: Sequence) -> Result<(), Error> {
    if shared.appender.wait_durable(entry, JOURNAL_WAIT) {
        Ok(())
    } else {
        Err(Error::Failed(
            "the journal cannot be written; check the space in state_dir".into(),
        ))
    }
}

pub(crate) fn run(shared: &Shared, slot: &mut Slot, alarms: &Alarms) -> Result<Infallible, Error> {
    shared.update_flow(|flow| flow.is_stale = false);
    // The server may be another one by now.
    *shared.sequences.lock() = Default::default();
    let (mut side, server) = setup::connect(shared, slot)?;
    setup::install(shared, &mut side, slot)?;
    if let Some(loss) = slot.loss.take() {
        alarms.gap.raise(format!(
            "{loss}, so the journal has a gap, and the backups copy the tables again"
        ));
    }
    publish(shared, &mut side, &shared.interrupt())?;
    let publication = setup::publication(shared, &mut side)?;
    let had_slot = slot.confirmed().is_some();
    slot.require_publication(publication)?;
    if had_slot && slot.confirmed().is_none() {
        // The journal needs its gap first.
        return Err(Error::Interrupted);
    }
    shared.flow.lock().publication = publication;
    boundary::note_waiting_commits(shared, &mut side)?;
    let mut replication = shared.connect(Purpose::Replication)?;
    let from = match slot.confirmed() {
        Some(confirmed) => confirmed.max(shared.flow.lock().reached),
        None => {
            // The copy that a new slot calls for brings the roles.
            let digest = blake3::hash(read_roles(&mut side)?.as_bytes());
            shared.flow.lock().roles = Some(digest);
            slot.renew(&mut side, &mut replication)?
        }
    };
    shared.flow.lock().has_slot = true;
    if shared.sync_acks.is_some() {
        replication.run(&format!("SET application_name = '{}'", slot.name()))?;
    }
    // The least memory makes the server send a transaction while it is open.
    replication.run("SET logical_decoding_work_mem = '64kB'; SET wal_sender_timeout = '60s'")?;
    // Rows are journaled as they are stored.
    replication.run("SELECT set_config('client_encoding', getdatabaseencoding(), false)")?;
    replication.send_query(&format!(
        "START_REPLICATION SLOT {} LOGICAL {} \
         (proto_version '2', streaming '{}', messages 'true', publication_names '{}')",
        slot.name(),
        lsn(from),
        !slot.is_careful,
        own_name(shared.name())
    ))?;
    let mut stream = Stream {
        key: Key::read(&mut side)?,
        migrations: HashMap::new(),
        overlaps: Overlaps::new(&mut side)?,
        shared,
        side,
        replication,
        current: None,
        in_chunk: false,
        journaled: HashSet::new(),
        commits: Vec::new(),
        publishers: HashSet::new(),
        reached: from,
        undelivered: VecDeque::from_iter(
            slot.confirmed()
                .filter(|&confirmed| confirmed < from)
                .map(|confirmed| (confirmed, shared.appender.written())),
        ),
        lag: Duration::ZERO,
        has_news: true,
        is_untallied: false,
    };
    let careful_until = slot.is_careful.then_some(server.wal_end);
    let Err(mut error) = stream.follow(slot, alarms, careful_until);
    shared.flow.lock().recent.append(&mut stream.commits);
    match error {
        Error::Interrupted => {
            stream.tally(slot);
            drop(stream.confirm(slot));
        }
        // The server can trip over DDL in an open transaction, and would do so at every retry.
        _ if error.has_code(code::INTERNAL_ERROR) => {
            tracing::warn!(
                "group {}: logical decoding has failed: {error}",
                shared.name()
            );
            if std::mem::replace(&mut slot.is_careful, true) {
                slot.give_up("PostgreSQL cannot decode its own WAL")?;
            }
            error = Error::Interrupted;
        }
        // The publication is looked up as of each change, so no retry can get past that.
        _ if error.has_code(code::UNDEFINED_OBJECT) => {
            slot.give_up("the publication or the slot was dropped")?
        }
        _ => {}
    }
    // The server sends open transactions again from their start, and may never send their abort.
    if !stream.journaled.is_empty() {
        shared.appender.append(Body::Mark(Mark::Abandon(STORE)));
    }
    Err(error)
}

struct Stream<'a> {
    shared: &'a Shared,
    side: Connection,
    replication: Connection,
    /// The transaction whose changes are arriving.
    current: Option<u32>,
    in_chunk: bool,
    /// Transactions that have entries and no outcome yet.
    journaled: HashSet<u32>,
    /// Those that the flow has yet to be told of.
    commits: Vec<boundary::Commit>,
    key: Key,
    migrations: HashMap<u32, Migration>,
    overlaps: Overlaps,
    /// Open transactions that have changed a publication.
    publishers: HashSet<u32>,
    reached: CommitLsn,
    /// Commits that may not be confirmed yet, each as the position before it and its entry.
    undelivered: VecDeque<(CommitLsn, Sequence)>,
    lag: Duration,
    has_news: bool,
    /// Commits have been journaled since the tally was raised.
    is_untallied: bool,
}

fn cycle(xid: u32, subtransaction: Option<u32>) -> Cycle {
    let savepoint = subtransaction.filter(|&id| id != xid);
    Cycle {
        id: CycleId(xid.into()),
        savepoint: savepoint.map(|id| CycleId(id.into())),
    }
}

impl Stream<'_> {
    fn follow(
        &mut self,
        slot: &mut Slot,
        alarms: &Alarms,
        careful_until: Option<CommitLsn>,
    ) -> Result<Infallible, Error> {
        let mut confirmed_at = Instant::now();
        let mut has_begun = false;
        self.report(slot.confirmed().unwrap_or_default(), true)?;
        loop {
            let bytes = self.replication.fill()?;
            let mut wants_reply = false;
            while let Some(data) = self.replication.buffered_data()? {
                if !std::mem::replace(&mut has_begun, true) {
                    // For what a daemon that was killed has left open.
                    self.shared
                        .appender
                        .append(Body::Mark(Mark::Abandon(STORE)));
                    alarms.clear();
                }
                let event = pgoutput::parse(&data, self.in_chunk);
                wants_reply |= self.take(event.ok_or_else(|| protocol("a malformed change"))?)?;
            }
            if bytes > 0 && self.lag > FAR_BEHIND && self.shared.sync_acks.is_none() {
                self.shared.appender.take_time(BACKLOG_SPACING);
            }
            let mut is_stale = false;
            self.shared.update_flow(|flow| {
                flow.is_streaming = has_begun;
                flow.reached = self.reached;
                is_stale = flow.is_stale;
                flow.has_news |= std::mem::take(&mut self.has_news);
                flow.recent.append(&mut self.commits);
                flow.written = self.shared.appender.written();
                flow.lag = if bytes == 0 { Duration::ZERO } else { self.lag };
            });
            if careful_until.is_some_and(|end| self.reached >= end) {
                slot.is_careful = false;
                is_stale = true;
            }
            if is_stale || self.shared.is_stopping() {
                return Err(Error::Interrupted);
            }
            let is_awaited = self.await_delivery(if bytes < WORTH_A_READ_BYTES {
                DELIVERY_WAIT
            } else {
                Duration::ZERO
            });
            // A server that is shutting down waits for this.
            if wants_reply || confirmed_at.elapsed() >= CONFIRM_EVERY {
                self.tally(slot);
                self.confirm(slot)?;
                confirmed_at = Instant::now();
            } else if is_awaited && slot.confirmed() < Some(self.confirmable()) {
                self.confirm(slot)?;
            } else if (1..WORTH_A_READ_BYTES).contains(&bytes) {
                std::thread::sleep(GATHER);
            }
        }
    }

    /// True if the server wants a reply.
    fn take(&mut self, event: Event<'_>) -> Result<bool, Error> {
        let appender = &self.shared.appender;
        let current = self.current;
        let current = || current.ok_or_else(|| protocol("a change outside a transaction"));
        match event {
            Event::Keepalive {
                wal_end,
                wants_reply,
            } => {
                self.reached = self.reached.max(wal_end);
                self.lag = Duration::ZERO;
                return Ok(wants_reply);
            }
            Event::Begin { xid } => self.current = Some(xid),
            Event::StreamStart { xid } => (self.current, self.in_chunk) = (Some(xid), true),
            Event::StreamStop => (self.current, self.in_chunk) = (None, false),
            Event::Commit {
                xid,
                end,
                microseconds,
            } => {
                let xid = xid.map_or_else(current, Ok)?;
                self.has_news |= self.publishers.remove(&xid);
                if self.journaled.contains(&xid) {
                    self.commit(xid, end, microseconds)?;
                }
                self.current = None;
                self.reached = self.reached.max(end);
            }
            Event::Abort {
                xid,
                subtransaction,
            } => {
                if self.journaled.contains(&xid) {
                    appender.append(Body::Rollback {
                        store: STORE,
                        cycle: cycle(xid, Some(subtransaction)),
                    });
                }
                self.journaled.remove(&subtransaction);
                self.publishers.remove(&subtransaction);
                self.migrations.remove(&subtransaction);
            }
            Event::Change {
                xid,
                object,
                change,
            } => {
                let cycle = self.enter(current()?, xid)?;
                match change {
                    // Each table may be spilled, or not be carried, whatever the others are.
                    TableChange::Truncate(all) => all.into_iter().for_each(|id| {
                        append(
                            self.shared,
                            id,
                            Some(cycle),
                            &TableChange::Truncate(vec![id]),
                        )
                    }),
                    change => append(self.shared, object, Some(cycle), &change),
                }
            }
            Event::Message(message) => self.take_message(current()?, message)?,
            Event::Other => {}
        }
        Ok(false)
    }

    /// The cycle of a transaction that is about to have an entry.
    fn enter(&mut self, xid: u32, subtransaction: Option<u32>) -> Result<Cycle, Error> {
        let cycle = cycle(xid, subtransaction);
        if self.journaled.insert(xid) && self.in_chunk {
            self.name_holder(cycle.id)?;
        }
        Ok(cycle)
    }

    fn take_message(&mut self, xid: u32, message: &[u8]) -> Result<(), Error> {
        let shared = self.shared;
        let (subtransaction, news) = match self.key.open(xid, message) {
            None => return Ok(()),
            Some((_, News::Members)) => {
                self.publishers.insert(xid);
                return Ok(());
            }
            Some(opened) => opened,
        };
        // A transaction that is sent whole lacks what was rolled back.
        let cycle = self.enter(xid, self.in_chunk.then_some(subtransaction))?;
        match news {
            News::Refresh { view, is_populated } => {
                let change = TableChange::Refreshed { view, is_populated };
                append(shared, ObjectId(0), Some(cycle), &change)
            }
            news => (self.migrations.entry(xid).or_default()).journal(shared, cycle, news),
        }
        Ok(())
    }

    fn commit(&mut self, xid: u32, lsn: CommitLsn, microseconds: i64) -> Result<(), Error> {
        let shared = self.shared;
        let cycle = cycle(xid, None);
        let migration = self.migrations.remove(&xid);
        if migration
            .as_ref()
            .is_some_and(|migration| self.overlaps.note(migration, microseconds))
        {
            append(shared, ObjectId(0), Some(cycle), &TableChange::Overlap);
        }
        let mut sequences = shared.sequences.lock();
        sequences.journal_before(shared, &mut self.side, lsn, migration.is_some())?;
        migration
            .iter()
            .for_each(|migration| sequences.repeat_within(shared, cycle, migration));
        let entry = shared.appender.append(Body::Commit {
            store: STORE,
            cycle: cycle.id,
            lsn,
        });
        drop(sequences);
        if let Some(migration) = migration {
            let mut flow = shared.flow.lock();
            flow.roles
                .take_if(|known| migration.roles.iter().any(|sent| sent != known));
            flow.last_migration = entry;
            if !migration.relations.is_empty() {
                flow.last_ddl = Some(Instant::now());
            }
        }
        self.journaled.remove(&xid);
        self.commits.push(boundary::Commit { xid, lsn, entry });
        self.undelivered
            .extend(shared.sync_acks.iter().map(|_| (self.reached, entry)));
        self.lag = Timestamp::now().since(Timestamp(
            microseconds
                .saturating_add(SERVER_EPOCH_MICROS)
                .saturating_mul(1000),
        ));
        self.has_news = true;
        self.is_untallied = true;
        Ok(())
    }

    fn name_holder(&mut self, cycle: CycleId) -> Result<(), Error> {
        let query = format!("{} '{}'", include_str!("../sql/holder.sql"), cycle.0);
        if let Some(holder) = self.side.json::<Option<Holder>>(&query)? {
            let holder = &encode(&holder);
            self.shared.appender.append(Body::Holder {
                store: STORE,
                cycle,
                holder,
            });
        }
        Ok(())
    }

    /// Forgets the commits that a backup has. True if the application waits for their confirmation.
    fn await_delivery(&mut self, timeout: Duration) -> bool {
        let Some(sync_acks) = &self.shared.sync_acks else {
            self.undelivered.clear();
            return false;
        };
        if let Some(&(_, last)) = self.undelivered.back() {
            let held = sync_acks.wait(last, timeout);
            self.undelivered.retain(|&(_, entry)| entry > held);
        }
        self.shared.flow.lock().is_standby
    }

    fn confirmable(&self) -> CommitLsn {
        self.undelivered
            .front()
            .map_or(self.reached, |&(before, _)| before)
    }

    fn tally(&mut self, slot: &mut Slot) {
        // A server that is shutting down takes no more statements, but waits for the report.
        let is_tallied =
            !std::mem::take(&mut self.is_untallied) || slot.raise_tally(&mut self.side).is_ok();
        if !is_tallied || boundary::prune(self.shared, &mut self.side).is_err() {
            self.shared.update_flow(|flow| flow.is_stale = true);
        }
    }

    fn confirm(&mut self, slot: &mut Slot) -> Result<(), Error> {
        let position = self.confirmable();
        if slot.confirmed() != Some(position) {
            require_durable(self.shared, self.shared.appender.written())?;
            slot.confirm(position)?;
        }
        self.report(position, false)
    }

    fn report(&mut self, position: CommitLsn, wants_reply: bool) -> Result<(), Error> {
        let mut update = vec![b'r'];
        // Written, flushed and applied, then a time that the server only shows.
        [position.0, position.0, position.0, 0]
            .into_iter()
            .for_each(|field| update.put_u64(field));
        update.put_u8(wants_reply.into());
        self.replication.send_data(&update)
    }
}

pub(crate) fn append(
    shared: &Shared,
    object: ObjectId,
    cycle: Option<Cycle>,
    change: &TableChange<'_>,
) {
    let whole = if *change == TableChange::Schema {
        Scope::Names
    } else {
        Scope::Content
    };
    let payload = encode(change);
    let mut parts = payload.chunks(PART_BYTES).peekable();
    while let Some(payload) = parts.next() {
        let scope = parts.peek().map_or(whole, |_| Scope::Part);
        let store = STORE;
        shared.appender.append(Body::Change(Change {
            store,
            object,
            scope,
            cycle,
            payload,
        }));
    }
}

//! One connection's worth of the replication stream, from its set-up until it fails.
//!
//! A transaction's changes are journaled as they arrive, as a cycle, and its commit or rollback follows. The
//! server sends open transactions anew on each connection, so each begins by abandoning the open cycles.

use std::collections::{HashMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use bytes::Bytes;
use twinlog_journal::{Body, CommitLsn, Cycle, CycleId, Mark, ObjectId, Sequence, Timestamp};
use twinlog_replicator::Holder;
use twinlog_replicator::state_file::encode;

use super::message::{MessageKey, News};
use super::migration::{Migration, read_roles};
use super::namespace::Namespace;
use super::pgoutput::{self, Reply, StreamEvent, status_update};
use super::publish::publish;
use super::rewind::{self, Rewind};
use super::slot::{Decoding, Slot};
use super::state::{Capture, Flow};
use super::{Alarms, boundary, setup};
use crate::catalog::own_name;
use crate::change::{STORE, TableChange};
use crate::client::{Connection, Purpose, bind, lsn};
use crate::error::{code, protocol};
use crate::{Error, Result};

const CONFIRM_EVERY: Duration = Duration::from_secs(1);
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

pub(super) fn run(capture: &Capture, slot: &mut Slot, alarms: &Alarms) -> Result<Infallible> {
    capture.update_flow(|flow| flow.is_stale = false);
    // The server may be another one by now.
    *capture.sequences.lock() = Default::default();
    let (mut side, server) = setup::connect(capture, slot)?;
    setup::install(capture, &mut side, slot)?;
    if let Some(loss) = slot.loss.take() {
        alarms.gap.raise(format!(
            "{loss}, so the journal has a gap, and the backups copy the tables again"
        ));
    }
    publish(capture, &mut side, &capture.interrupt())?;
    let publication = setup::publication(capture, &mut side)?;
    let had_slot = slot.confirmed().is_some();
    slot.require_publication(publication)?;
    if had_slot && slot.confirmed().is_none() {
        // The journal needs its gap first.
        return Err(Error::Stale);
    }
    capture.flow.lock().publication = publication;
    if capture.flow.lock().reached == CommitLsn::default() {
        boundary::note_waiting_commits(capture, &mut side)?;
    }
    let mut replication = capture.connect(Purpose::Replication)?;
    let from = match slot.confirmed() {
        Some(confirmed) => rewind::start_position(capture, confirmed),
        None => {
            // The copy that a new slot calls for brings the roles.
            let digest = blake3::hash(read_roles(&mut side)?.as_bytes());
            capture.flow.lock().roles = Some(digest);
            let published = Namespace::read(capture.rules(), &mut side)?
                .members(capture.group)
                .collect();
            let start = slot.renew(&mut side, &mut replication)?;
            capture.flow.lock().published_before_slot = published;
            start
        }
    };
    capture.flow.lock().has_slot = true;
    capture.flow.lock().pids = [side.pid, replication.pid];
    capture.flow.lock().overlaps.begin_at(from);
    if capture.sync_acks.is_some() {
        replication.run(&format!("SET application_name = '{}'", slot.name()))?;
    }
    // The least memory makes the server send a transaction while it is open.
    replication.run("SET logical_decoding_work_mem = '64kB'; SET wal_sender_timeout = '60s'")?;
    // Rows are journaled as they are stored.
    replication.run("SELECT set_config('client_encoding', getdatabaseencoding(), false)")?;
    replication.send_query(&format!(
        "START_REPLICATION SLOT {} LOGICAL {} \
         (proto_version '2', streaming '{}', binary '{}', messages 'true', publication_names '{}')",
        slot.name(),
        lsn(from),
        slot.decoding == Decoding::Everything,
        slot.decoding == Decoding::NextCommitsTables,
        own_name(capture.name())
    ))?;
    // An earlier connection has journaled these commits, and a backup may still lack them.
    let mut undelivered = VecDeque::new();
    if let Some(confirmed) = slot.confirmed()
        && confirmed < from
    {
        undelivered.push_back((confirmed, capture.appender.written()));
    }
    // The first commits are dated by what this finds of the server's clock.
    capture.probes.probe(&mut side)?;
    let mut stream = Stream {
        key: MessageKey::read(&mut side)?,
        migrations: HashMap::new(),
        capture,
        side,
        replication,
        current: None,
        in_chunk: false,
        journaled: HashSet::new(),
        commits: Vec::new(),
        publishers: HashSet::new(),
        special: HashSet::new(),
        reached: from,
        undelivered,
        is_backup_slow: false,
        held_sequence: Sequence::NONE,
        asked_at: Instant::now(),
        lag: Duration::ZERO,

        has_news: true,
        has_uncounted_commits: false,
        is_undecodable: false,
        unsent: (slot.decoding == Decoding::NextCommitsTables).then(HashSet::new),
    };
    let Err(mut error) = stream.follow(slot, alarms, server.wal_end);
    stream.publish_flow(|_| {});
    match error {
        Error::Interrupted | Error::Stale => {
            stream.note_progress(slot);
            drop(stream.confirm(slot));
        }
        // The publication is looked up as of each change, so no retry can get past that.
        _ if error.has_code(code::UNDEFINED_OBJECT) => {
            slot.give_up("the publication or the slot was dropped")?
        }
        _ if stream.is_undecodable => {
            tracing::warn!(
                "group {}: logical decoding has failed: {error}",
                capture.name()
            );
            slot.decoding = match slot.decoding {
                Decoding::Everything => Decoding::Commits,
                Decoding::Commits => Decoding::NextCommitsTables,
                Decoding::NextCommitsTables => {
                    slot.give_up("PostgreSQL cannot decode its own WAL")?;
                    Decoding::Everything
                }
            };
            error = Error::Stale;
        }
        Error::Server { .. } if !error.is_shutdown() => slot.stuck_at = Some(stream.reached),
        _ => {}
    }
    // The server sends open transactions again from their start, and may never send their abort.
    if !stream.journaled.is_empty() {
        capture.appender.append(Body::Mark(Mark::Abandon(STORE)));
    }
    Err(error)
}

struct Stream<'a> {
    capture: &'a Capture,
    side: Connection,
    replication: Connection,
    /// The transaction whose changes are arriving.
    current: Option<u32>,
    in_chunk: bool,
    /// Transactions that have entries and no outcome yet.
    journaled: HashSet<u32>,
    /// Those that the flow has yet to be told of.
    commits: Vec<boundary::Commit>,
    key: MessageKey,
    migrations: HashMap<u32, Migration>,
    /// Open transactions that have changed a publication.
    publishers: HashSet<u32>,
    /// Those with DDL or a refresh, which a copy cannot take from a queue.
    special: HashSet<u32>,
    reached: CommitLsn,
    /// Commits that may not be confirmed yet, each as the position before it and its entry.
    undelivered: VecDeque<(CommitLsn, Sequence)>,
    /// A whole wait has gone by since any of those was delivered.
    is_backup_slow: bool,
    /// The last entry of a sequence that a commit has been held back for.
    held_sequence: Sequence,
    /// When the server was last asked for its position.
    asked_at: Instant,
    /// How old the last commit was when it was journaled.
    lag: Duration,

    has_news: bool,
    /// Commits have been journaled since the commit counter was raised.
    has_uncounted_commits: bool,
    /// The server has ended the stream with an error that it would give again.
    is_undecodable: bool,
    /// Present where rows are not journaled: the tables that have been named in their place.
    unsent: Option<HashSet<ObjectId>>,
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
        wal_end: CommitLsn,
    ) -> Result<Infallible> {
        let capture = self.capture;
        let mut confirmed_at = Instant::now();
        let mut has_begun = false;
        let mut is_failing = true;
        self.report(slot.confirmed().unwrap_or_default(), Reply::Wanted)?;
        loop {
            let bytes = self.replication.fill()?;

            let mut wants_reply = false;
            while let Some(data) = self.next_data()? {
                if !std::mem::replace(&mut has_begun, true) {
                    // For what a daemon that was killed has left open.
                    capture.appender.append(Body::Mark(Mark::Abandon(STORE)));
                    alarms.note_start();
                }

                let event = pgoutput::parse(&data, self.in_chunk);
                let event = event.ok_or_else(|| protocol("a malformed change"))?;
                let is_commit = matches!(event, StreamEvent::Commit { .. });
                wants_reply |= self.take(event)?;
                if is_commit && self.unsent.is_some() {
                    slot.decoding = Decoding::Commits;
                    return Err(Error::Stale);
                }
            }
            // Not at each retry, but only once the stream has got past the place of its failure.
            let is_past = |place| self.reached > place || self.reached >= wal_end;
            if is_failing && has_begun && slot.stuck_at.is_none_or(is_past) {
                is_failing = false;
                alarms.clear_failures();
            }
            if bytes > 0 && self.lag > FAR_BEHIND && self.capture.sync_acks.is_none() {
                self.capture.appender.take_time(BACKLOG_SPACING);
            }
            let mut is_stale = false;
            if has_begun {
                capture
                    .probes
                    .pass(&mut capture.probes.pending(), self.reached);
            }
            self.publish_flow(|flow| {
                flow.is_streaming = has_begun;
                is_stale = flow.is_stale || matches!(flow.rewind, Rewind::Wanted);
            });
            if slot.decoding != Decoding::Everything && self.reached >= wal_end {
                slot.decoding = Decoding::Everything;
                is_stale = true;
            }
            if self.capture.is_stopping() {
                return Err(Error::Interrupted);
            }
            if is_stale {
                return Err(Error::Stale);
            }
            // While more is arriving, reading goes before waiting for a backup, and always for one that is slow.
            let is_due = bytes == 0 || (bytes < WORTH_A_READ_BYTES && !self.is_backup_slow);
            let is_awaited = self.await_delivery(if is_due {
                DELIVERY_WAIT
            } else {
                Duration::ZERO
            });
            // A server that is shutting down waits for this.
            if wants_reply || confirmed_at.elapsed() >= CONFIRM_EVERY {
                self.note_progress(slot);
                self.confirm(slot)?;
                confirmed_at = Instant::now();
            } else if is_awaited && slot.confirmed() < Some(self.confirmable()) {
                self.confirm(slot)?;
            } else if (1..WORTH_A_READ_BYTES).contains(&bytes) {
                std::thread::sleep(GATHER);
            }
        }
    }

    fn next_data(&mut self) -> Result<Option<Bytes>> {
        let data = self.replication.buffered_data();
        self.is_undecodable = data.as_ref().is_err_and(Error::is_rejection);
        data
    }

    /// Tells the other threads how far the stream has got, and makes the change `also`.
    fn publish_flow(&mut self, also: impl FnOnce(&mut Flow)) {
        let catalog_changes = self.capture.probes.pending().coverage.changes;
        self.capture.update_flow(|flow| {
            flow.reached = self.reached;
            flow.catalog_changes = catalog_changes;
            flow.has_news |= std::mem::take(&mut self.has_news);
            flow.recent.append(&mut self.commits);
            flow.written = self.capture.appender.written();
            also(flow);
        });
    }

    /// True if the server wants a reply.
    fn take(&mut self, event: StreamEvent<'_>) -> Result<bool> {
        let appender = &self.capture.appender;
        let current = self.current;
        let current = || current.ok_or_else(|| protocol("a change outside a transaction"));
        match event {
            StreamEvent::Keepalive {
                wal_end,
                wants_reply,
            } => {
                if wal_end > self.reached && self.capture.sync_acks.is_some() {
                    self.hold_for_sequences()?;
                }
                self.reached = self.reached.max(wal_end);
                self.lag = Duration::ZERO;
                return Ok(wants_reply);
            }
            StreamEvent::Begin { xid } => self.current = Some(xid),
            StreamEvent::StreamStart { xid } => {
                self.current = Some(xid);
                self.in_chunk = true;
            }
            StreamEvent::StreamStop => {
                self.current = None;
                self.in_chunk = false;
            }
            StreamEvent::Commit {
                xid,
                end,
                microseconds,
            } => {
                let xid = xid.map_or_else(current, Ok)?;
                let has_published = self.publishers.remove(&xid);
                self.has_news |= has_published;
                if has_published || self.migrations.contains_key(&xid) {
                    self.capture.probes.pending().coverage.changes += 1;
                }
                if self.journaled.contains(&xid) {
                    self.commit(xid, end, microseconds)?;
                }
                self.current = None;
                self.reached = self.reached.max(end);
            }
            StreamEvent::Abort {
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
                self.special.remove(&subtransaction);
                self.migrations.remove(&subtransaction);
            }
            StreamEvent::Change {
                xid,
                object,
                change,
            } => {
                let cycle = self.enter(current()?, xid)?;
                match change {
                    // Each table may be spilled, or not be carried, whatever the others are.
                    TableChange::Truncate(all) => {
                        for id in all {
                            let change = TableChange::Truncate(vec![id]);
                            self.capture.append(id, Some(cycle), &change);
                        }
                    }
                    _ if let Some(unsent) = &mut self.unsent => {
                        if unsent.insert(object) {
                            let change = TableChange::Unsent(object);
                            self.capture.append(ObjectId(0), Some(cycle), &change);
                        }
                    }
                    change => self.capture.append(object, Some(cycle), &change),
                }
            }
            StreamEvent::Message { position, content } => {
                self.take_message(current()?, position, content)?
            }
            StreamEvent::Other => {}
        }
        Ok(false)
    }

    /// The cycle of a transaction that is about to have an entry.
    fn enter(&mut self, xid: u32, subtransaction: Option<u32>) -> Result<Cycle> {
        let cycle = cycle(xid, subtransaction);
        if self.journaled.insert(xid) && self.in_chunk {
            self.name_holder(cycle.id)?;
        }
        Ok(cycle)
    }

    fn take_message(&mut self, xid: u32, position: CommitLsn, message: &[u8]) -> Result<()> {
        let capture = self.capture;
        let (subtransaction, news) = match self.key.open(xid, message) {
            None => return Ok(()),
            Some((_, News::Members)) => {
                self.publishers.insert(xid);
                return Ok(());
            }
            Some(opened) => opened,
        };
        // A transaction that is sent in one piece lacks what was rolled back.
        let cycle = self.enter(xid, self.in_chunk.then_some(subtransaction))?;
        if !matches!(news, News::Roles { .. }) {
            self.special.insert(xid);
        }
        match news {
            News::Refresh { view, is_populated } => {
                let change = TableChange::Refreshed { view, is_populated };
                capture.append(ObjectId(0), Some(cycle), &change)
            }
            news => {
                (self.migrations.entry(xid).or_default()).journal(capture, cycle, position, news)
            }
        }
        Ok(())
    }

    fn commit(&mut self, xid: u32, lsn: CommitLsn, microseconds: i64) -> Result<()> {
        let capture = self.capture;
        let cycle = cycle(xid, None);
        let migration = self.migrations.remove(&xid);
        if let Some(migration) = &migration
            && capture.flow.lock().overlaps.note(migration, microseconds)
        {
            capture.append(ObjectId(0), Some(cycle), &TableChange::Overlap);
        }
        // The sequences go before the commit, so that no backup has a row that its sequence is behind.
        let mut sequences = capture.sequences.lock();
        sequences.journal_before(capture, &mut self.side, lsn, migration.is_some())?;
        if let Some(migration) = &migration {
            sequences.repeat_within(capture, cycle, migration);
        }
        let mut pending = capture.probes.pending();
        capture
            .probes
            .pass(&mut pending, CommitLsn(lsn.0.saturating_sub(1)));
        let commit = Body::Commit {
            store: STORE,
            cycle: cycle.id,
            lsn,
        };
        let since_1970 = microseconds.saturating_add(SERVER_EPOCH_MICROS);
        let time = pending
            .clock
            .local(Timestamp(since_1970.saturating_mul(1000)));
        let entry = capture.appender.append_dated(commit, Some(time));
        capture.probes.pass(&mut pending, lsn);
        drop(pending);
        drop(sequences);
        if let Some(migration) = migration {
            if capture.sync_acks.is_some() {
                // It is acknowledged only once a backup has applied it.
                capture.appender.append(Body::Mark(Mark::Barrier));
            }
            let mut flow = capture.flow.lock();
            flow.roles
                .take_if(|known| migration.roles.iter().any(|sent| sent != known));
            flow.last_migration = entry;
            if !migration.relations.is_empty() {
                flow.last_ddl = Some(Instant::now());
            }
        }
        self.journaled.remove(&xid);
        let is_plain = !self.special.remove(&xid) && self.unsent.is_none();
        if !is_plain {
            capture.flow.lock().last_special = entry;
            if let Some(sync_acks) = &capture.sync_acks {
                sync_acks.waive_copy(entry);
            }
        }
        self.commits.push(boundary::Commit {
            xid,
            lsn,
            entry,
            is_plain,
        });
        if capture.sync_acks.is_some() {
            self.undelivered.push_back((self.reached, entry));
        }
        self.lag = Timestamp::now().since(time);
        self.has_news = true;
        self.has_uncounted_commits = true;
        Ok(())
    }

    /// The WAL after `reached` may have a commit that has only set a sequence. It is to wait for a backup too.
    fn hold_for_sequences(&mut self) -> Result<()> {
        let capture = self.capture;
        let mut sequences = capture.sequences.lock();
        match sequences.journal_if_in_use(capture, &mut self.side) {
            // A server that is shutting down takes no more statements, but waits for the report.
            Err(error) if error.is_transient() => capture.update_flow(|flow| flow.is_stale = true),
            journaled => journaled?,
        }
        if sequences.last_entry > self.held_sequence {
            self.held_sequence = sequences.last_entry;
            self.undelivered
                .push_back((self.reached, capture.appender.written()));
        }
        Ok(())
    }

    fn name_holder(&mut self, cycle: CycleId) -> Result<()> {
        let query = bind(include_str!("../sql/holder.sql"), &[&cycle.0]);
        if let Some(holder) = self.side.json::<Option<Holder>>(&query)? {
            let holder = &encode(&holder);
            self.capture.appender.append(Body::Holder {
                store: STORE,
                cycle,
                holder,
            });
        }
        Ok(())
    }

    /// Forgets the commits that a backup has. True if the application waits for their confirmation.
    fn await_delivery(&mut self, timeout: Duration) -> bool {
        let Some(sync_acks) = &self.capture.sync_acks else {
            self.undelivered.clear();
            return false;
        };
        if let Some((&(_, first), &(_, last))) =
            self.undelivered.front().zip(self.undelivered.back())
        {
            let held = sync_acks.wait(first..=last, timeout);
            self.is_backup_slow = held < first && (self.is_backup_slow || !timeout.is_zero());
            self.undelivered.retain(|&(_, entry)| entry > held);
        }
        self.capture.flow.lock().is_standby
    }

    fn confirmable(&self) -> CommitLsn {
        self.undelivered
            .front()
            .map_or(self.reached, |&(before, _)| before)
    }

    /// Raises the commit counter, and forgets the commits that every snapshot sees by now.
    fn note_progress(&mut self, slot: &mut Slot) {
        // A server that is shutting down takes no more statements, but waits for the report.
        let is_counted = !std::mem::take(&mut self.has_uncounted_commits)
            || slot.raise_commit_counter(&mut self.side).is_ok();
        if !is_counted || boundary::prune(self.capture, &mut self.side).is_err() {
            self.capture.update_flow(|flow| flow.is_stale = true);
        }
    }

    /// The order matters: the journal is durable, then this node records the position, and only then may the
    /// server drop its WAL.
    fn confirm(&mut self, slot: &mut Slot) -> Result<()> {
        let position = self.confirmable();
        if slot.confirmed() != Some(position) {
            self.capture.sync_journal()?;
            slot.confirm(position)?;
            self.capture.flow.lock().rewinds = 0;
        }
        // Amid a long transaction, only an answer says how far the server has got.
        let is_overdue =
            self.capture.probes.is_behind() && self.asked_at.elapsed() >= CONFIRM_EVERY;
        if is_overdue {
            self.asked_at = Instant::now();
        }
        self.report(
            position,
            if is_overdue {
                Reply::Wanted
            } else {
                Reply::Unwanted
            },
        )
    }

    fn report(&mut self, position: CommitLsn, reply: Reply) -> Result<()> {
        self.replication.send_data(&status_update(position, reply))
    }
}

//! What capture's threads share: within one group, and among the groups of one database.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};
use twinlog_journal::{Appender, Body, Change, CommitLsn, Cycle, ObjectId, Scope, Sequence};
use twinlog_replicator::state_file::encode;
use twinlog_replicator::{
    CaptureContext, CaptureMode, Channel, Error as ReplicationError, GroupIndex, JournalingErrors,
    Rules, Start, StoreGroup, StoreSettings, SyncAcks,
};

use super::boundary::Commit;
use super::heartbeat::Probes;
use super::members::Members;
use super::migration::Overlaps;
use super::poll_catalog::CatalogPoller;
use super::rewind::Rewind;
use super::sequences::Sequences;
use super::setup::Identity;
use crate::change::{Doubt, STORE, TableChange};
use crate::client::{Connection, Interrupt, Purpose};
use crate::{Error, Result, StoreResult, Target, fence};

const STREAMING_POLL: Duration = Duration::from_millis(20);
const JOURNAL_WAIT: Duration = Duration::from_secs(10);
const PART_BYTES: usize = 256 << 10;
const COMMAND_WAIT: Duration = Duration::from_secs(5);

/// What the groups of one database share.
pub(crate) struct DatabaseCapture {
    settings: StoreSettings,
    target: Target,
    /// The operator's word that a database which was replaced is the one to replicate.
    pub(crate) is_accepted: bool,
    /// Held while twinlog's own objects or the publications are being changed.
    pub(super) changing: Mutex<()>,
    /// What each group's journal has said.
    pub(crate) members: Vec<Mutex<Members>>,
    pub(crate) errors: JournalingErrors,
    /// Present if one of the groups has synchronous delivery. All of their commits then wait for that group.
    pub(super) standby: Option<(Arc<SyncAcks>, Arc<Appender>)>,
    pub(crate) is_fenced: AtomicBool,
    /// Held while the fence is being raised or lifted.
    pub(super) fencing: Mutex<()>,
}

impl DatabaseCapture {
    /// For a copy that cannot go on until the commits which are waiting now have ended.
    pub(super) fn waive_copy(&self) {
        if let Some((sync_acks, appender)) = &self.standby {
            sync_acks.waive_copy(appender.written());
        }
    }
}

/// How far the stream has got.
#[derive(Default)]
pub(crate) struct Flow {
    pub(crate) is_streaming: bool,
    /// Every commit up to here is in the journal.
    pub(crate) reached: CommitLsn,
    /// The journal's last entry by then.
    pub(crate) written: Sequence,
    /// Journaled up to there, and not yet known to be visible.
    pub(super) recent: Vec<Commit>,
    /// How many commits up to there have changed the catalog.
    pub(super) catalog_changes: u64,
    /// Of the database, and of twinlog's event trigger and the group's publication in it.
    pub(crate) identity: Option<Identity>,
    pub(crate) watcher: Option<u32>,
    pub(crate) publication: Option<u32>,
    /// The digest of the roles, if the journal is sure to end up with those.
    pub(crate) roles: Option<blake3::Hash>,
    /// The last commit that changed the schema or the roles.
    pub(crate) last_migration: Sequence,
    /// The last that was not plain.
    pub(super) last_special: Sequence,
    pub(super) overlaps: Overlaps,
    /// A backup was called on to verify the schema, and a migration was in the way.
    pub(crate) owes_verification: bool,
    pub(crate) last_ddl: Option<std::time::Instant>,
    /// Commits have been journaled since the last poll of the catalog.
    pub(super) has_news: bool,
    /// A poll has found that the set-up must be done again.
    pub(crate) is_stale: bool,
    pub(super) rewind: Rewind,
    /// How many there have been since the slot last moved.
    pub(super) rewinds: u32,
    pub(super) has_slot: bool,
    /// The tables, with their tokens, whose earlier writers the making of the slot has waited out.
    pub(super) published_before_slot: BTreeSet<(ObjectId, u64)>,
    /// Some table's commits are not carried yet, since it awaits the start of its journaling.
    pub(super) awaits_start: bool,
    /// Commits wait for this group.
    pub(crate) is_standby: bool,
    /// They are to go on waiting after a stop.
    pub(crate) awaits_restart: bool,
    /// The stream's sessions on the server.
    pub(super) pids: [i32; 2],
}

/// What one group's threads share.
pub(crate) struct Capture {
    pub(crate) database: Arc<DatabaseCapture>,
    pub(crate) group: GroupIndex,
    pub(crate) appender: Arc<Appender>,
    pub(crate) sync_acks: Option<Arc<SyncAcks>>,
    pub(super) probes: Probes,
    stopping: Arc<AtomicBool>,
    /// Apart from `flowed`, which would wake a resting thread at every read of the stream.
    stopped: Condvar,
    pub(crate) flow: Mutex<Flow>,
    pub(super) flowed: Condvar,
    pub(crate) poller: Mutex<CatalogPoller>,
    /// Held from reading them until they are journaled, so that no older state follows a newer one.
    pub(crate) sequences: Mutex<Sequences>,
    /// Shared by those who need every commit in `recent` to stay there.
    pub(super) finding_boundary: RwLock<()>,
    /// After a promotion, a session that is ready to lift the fence.
    pub(crate) fence_session: Mutex<Option<Connection>>,
    /// Copies in a row that were given up because a table was truncated.
    pub(crate) overtaken_copies: AtomicU32,
}

impl Capture {
    /// One for each group.
    pub(crate) fn open(
        settings: &StoreSettings,
        target: &Target,
        start: &Start,
        contexts: &[CaptureContext],
    ) -> Result<Vec<Arc<Self>>> {
        let load = |group: &StoreGroup| Members::load(&group.directory).map(Mutex::new);
        let members = settings.groups.iter().map(load);
        let database = Arc::new(DatabaseCapture {
            members: members.collect::<Result<_, _>>()?,
            changing: Mutex::new(()),
            errors: JournalingErrors::new(contexts.iter().map(|context| &context.problems)),
            is_fenced: AtomicBool::new(start.is_fenced),
            fencing: Mutex::new(()),
            standby: (contexts.iter())
                .find_map(|it| Some((it.sync_acks.clone()?, Arc::clone(&it.appender)))),
            is_accepted: start.is_accepted,
            settings: settings.clone(),
            target: target.clone(),
        });
        let open = |((group, _), context): ((GroupIndex, _), &CaptureContext)| {
            Arc::new(Self {
                database: Arc::clone(&database),
                appender: Arc::clone(&context.appender),
                sync_acks: context.sync_acks.clone(),
                probes: Probes::new(context),
                stopping: Arc::default(),
                stopped: Condvar::new(),
                flow: Mutex::default(),
                flowed: Condvar::new(),
                poller: Mutex::new(CatalogPoller::new(&context.problems)),
                sequences: Mutex::default(),
                finding_boundary: RwLock::new(()),
                fence_session: Mutex::default(),
                overtaken_copies: AtomicU32::new(0),
                group,
            })
        };
        Ok(settings.rules.all().zip(contexts).map(open).collect())
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.database.is_fenced.load(Ordering::Relaxed)
    }

    /// Raises or lifts the fence, as it is wanted now.
    pub(crate) fn follow_fence(&self, connection: &mut Connection) -> Result<()> {
        let _alone = self.database.fencing.lock();
        let connect = || self.connect(Purpose::Queries);
        if self.is_fenced() {
            fence::raise(connection, &connect)
        } else {
            fence::lift(connection, &connect)
        }
    }

    pub(crate) fn target(&self) -> &Target {
        &self.database.target
    }

    pub(crate) fn rules(&self) -> &Rules {
        &self.database.settings.rules
    }

    pub(crate) fn name(&self) -> &str {
        &self.rules().get(self.group).group
    }

    pub(crate) fn state_directory(&self) -> &std::path::Path {
        &self.database.settings.groups[self.group.get()].directory
    }

    pub(super) fn mode_of(&self, group: GroupIndex) -> CaptureMode {
        self.database.settings.groups[group.get()].capture
    }

    pub(crate) fn mode(&self) -> CaptureMode {
        self.mode_of(self.group)
    }

    /// Whether this group looks after what belongs to the database as a whole.
    pub(super) fn is_owner_group(&self) -> bool {
        self.group == self.rules().owner_group()
    }

    /// What a group's journal has said of its tables.
    pub(crate) fn members(&self, group: GroupIndex) -> MutexGuard<'_, Members> {
        self.database.members[group.get()].lock()
    }

    /// Journals a change, in parts if it is large.
    pub(crate) fn append(&self, object: ObjectId, cycle: Option<Cycle>, change: &TableChange<'_>) {
        let last_scope = match change {
            TableChange::Schema
            | TableChange::Ddl(_)
            | TableChange::Overlap
            | TableChange::Unsent(_) => Scope::Names,
            _ => Scope::Content,
        };
        let payload = encode(change);
        let mut parts = payload.chunks(PART_BYTES).peekable();
        while let Some(payload) = parts.next() {
            let scope = parts.peek().map_or(last_scope, |_| Scope::Part);
            self.appender.append(Body::Change(Change {
                store: STORE,
                object,
                scope,
                cycle,
                payload,
            }));
        }
    }

    /// Has the backups compare themselves with this database. Durable on return.
    pub(super) fn call_for_verification(&self, doubt: Doubt) -> Result<()> {
        self.append(ObjectId(0), None, &TableChange::Verify(doubt));
        self.sync_journal()
    }

    /// Returns once all that is journaled by now is durable.
    pub(super) fn sync_journal(&self) -> Result<()> {
        self.require_durable(self.appender.written())
    }

    pub(crate) fn require_durable(&self, entry: Sequence) -> Result<()> {
        if !self.appender.wait_durable(entry, JOURNAL_WAIT) {
            return Err(Error::Failed(
                "the journal cannot be written; check the space in state_dir".into(),
            ));
        }
        Ok(())
    }

    /// For a backup, which waits for as long as it stays connected.
    pub(crate) fn await_streaming(&self, channel: &mut Channel) -> Result<()> {
        while !self.flow.lock().is_streaming {
            channel.idle(STREAMING_POLL)?;
        }
        Ok(())
    }

    /// Polls the catalog now. What that leaves undone is left to the polling thread.
    pub(crate) fn poll_catalog(&self) {
        if !matches!(self.poller.lock().run(self), Ok(true)) {
            self.flow.lock().has_news = true;
        }
    }

    /// For a command, which must not wait for a server that is down.
    pub(crate) fn require_streaming(&self) -> StoreResult<()> {
        let mut flow = self.flow.lock();
        self.flowed
            .wait_while_for(&mut flow, |flow| !flow.is_streaming, COMMAND_WAIT);
        if !flow.is_streaming {
            return Err(ReplicationError::Unavailable(
                "the primary's tables are not being captured; run `twinlog status`".into(),
            ));
        }
        Ok(())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    pub(crate) fn interrupt(&self) -> Interrupt {
        let stopping = Arc::clone(&self.stopping);
        Arc::new(move || stopping.load(Ordering::Relaxed))
    }

    pub(crate) fn connect(&self, purpose: Purpose) -> Result<Connection> {
        Connection::open(self.target(), purpose, &self.interrupt())
    }

    pub(crate) fn begin_stop(&self) {
        self.update_flow(|_| self.stopping.store(true, Ordering::Relaxed));
        self.stopped.notify_all();
        self.probes.close();
    }

    /// False if capture has stopped.
    pub(crate) fn rest(&self, time: Duration) -> bool {
        self.stopped
            .wait_while_for(&mut self.flow.lock(), |_| !self.is_stopping(), time);
        !self.is_stopping()
    }

    pub(crate) fn update_flow(&self, change: impl FnOnce(&mut Flow)) {
        change(&mut self.flow.lock());
        self.flowed.notify_all();
    }
}

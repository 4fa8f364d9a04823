//! What capture's threads share: within one group, and among the groups of one database.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use twinlog_journal::{Appender, CommitLsn, Sequence};
use twinlog_replicator::{CaptureContext, GroupIndex, JournalingErrors, Rules, SyncAcks};

use super::CaptureSettings;
use super::boundary::Commit;
use super::members::Members;
use super::poll_catalog::Survey;
use super::sequences::Sequences;
use super::setup::Identity;
use crate::client::{Connection, Interrupt, Purpose};
use crate::{Error, fence};

const COMMAND_WAIT: Duration = Duration::from_secs(5);

/// What the groups of one database share.
pub(crate) struct Common {
    pub(crate) settings: CaptureSettings,
    /// Held while twinlog's own objects or the publications are being changed.
    pub(crate) changing: Mutex<()>,
    /// What each group's journal has said.
    pub(crate) members: Vec<Mutex<Members>>,
    pub(crate) errors: JournalingErrors,
    /// One of the groups has synchronous delivery.
    pub(crate) has_standby: bool,
    pub(crate) is_fenced: AtomicBool,
    /// Held while the fence is being raised or lifted.
    pub(crate) fencing: Mutex<()>,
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
    pub(crate) recent: Vec<Commit>,
    /// Of the database, and of twinlog's event trigger and the group's publication in it.
    pub(crate) identity: Option<Identity>,
    pub(crate) watcher: Option<u32>,
    pub(crate) publication: Option<u32>,
    /// The digest of the roles, if the journal is sure to end up with those.
    pub(crate) roles: Option<blake3::Hash>,
    /// The last commit that changed the schema or the roles.
    pub(crate) last_migration: Sequence,
    /// A backup was called on to verify the schema, and a migration was in the way.
    pub(crate) owes_verification: bool,
    pub(crate) last_ddl: Option<std::time::Instant>,
    /// Commits have been journaled since the last survey.
    pub(crate) has_news: bool,
    /// The survey has found that the set-up must be done again.
    pub(crate) is_stale: bool,
    pub(crate) has_slot: bool,
    /// Commits wait for this group.
    pub(crate) is_standby: bool,
    /// They are to go on waiting after a stop.
    pub(crate) awaits_restart: bool,
    /// How old the last commit was when it was journaled, unless the stream has caught up since.
    pub(crate) lag: Duration,
}

/// What one group's threads share.
pub(crate) struct Shared {
    pub(crate) database: Arc<Common>,
    pub(crate) group: GroupIndex,
    pub(crate) appender: Arc<Appender>,
    pub(crate) sync_acks: Option<Arc<SyncAcks>>,
    stopping: Arc<AtomicBool>,
    /// Apart from `flowed`, which would wake a resting thread at every read of the stream.
    stopped: Condvar,
    pub(crate) flow: Mutex<Flow>,
    pub(crate) flowed: Condvar,
    pub(crate) survey: Mutex<Survey>,
    /// Held from reading them until they are journaled.
    pub(crate) sequences: Mutex<Sequences>,
    /// Shared by those who need every commit in `recent` to stay there.
    pub(crate) cutting: RwLock<()>,
    /// After a promotion, a session that is ready to lift the fence.
    pub(crate) lifter: Mutex<Option<Connection>>,
    /// Copies in a row that were given up because a table was truncated.
    pub(crate) overtaken_copies: AtomicU32,
}

impl Shared {
    /// One for each group.
    pub(crate) fn open(
        settings: CaptureSettings,
        contexts: &[CaptureContext],
    ) -> Result<Vec<Arc<Self>>, Error> {
        let members = settings
            .state_directories
            .iter()
            .map(|directory| Members::load(directory).map(Mutex::new));
        let database = Arc::new(Common {
            members: members.collect::<Result<_, _>>()?,
            changing: Mutex::new(()),
            errors: JournalingErrors::new(contexts.iter().map(|context| &context.problems)),
            is_fenced: AtomicBool::new(settings.is_fenced),
            fencing: Mutex::new(()),
            has_standby: contexts.iter().any(|context| context.sync_acks.is_some()),
            settings,
        });
        let open = |((group, _), context): ((GroupIndex, _), &CaptureContext)| {
            Arc::new(Self {
                database: Arc::clone(&database),
                appender: Arc::clone(&context.appender),
                sync_acks: context.sync_acks.clone(),
                stopping: Arc::default(),
                stopped: Condvar::new(),
                flow: Mutex::default(),
                flowed: Condvar::new(),
                survey: Mutex::new(Survey::new(&context.problems)),
                sequences: Mutex::default(),
                cutting: RwLock::new(()),
                lifter: Mutex::default(),
                overtaken_copies: AtomicU32::new(0),
                group,
            })
        };
        Ok(database
            .settings
            .rules
            .all()
            .zip(contexts)
            .map(open)
            .collect())
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.database.is_fenced.load(Ordering::Relaxed)
    }

    /// Raises or lifts the fence, as it is wanted now.
    pub(crate) fn follow_fence(&self, connection: &mut Connection) -> Result<(), Error> {
        let _alone = self.database.fencing.lock();
        let connect = || self.connect(Purpose::Queries);
        if self.is_fenced() {
            fence::raise(connection, &connect)
        } else {
            fence::lift(connection, &connect)
        }
    }

    pub(crate) fn settings(&self) -> &CaptureSettings {
        &self.database.settings
    }

    pub(crate) fn rules(&self) -> &Rules {
        &self.settings().rules
    }

    pub(crate) fn name(&self) -> &str {
        &self.rules().get(self.group).group
    }

    pub(crate) fn state_directory(&self) -> &std::path::Path {
        &self.settings().state_directories[self.group.get()]
    }

    pub(crate) fn takes_snapshots(&self) -> bool {
        self.settings().takes_snapshots[self.group.get()]
    }

    /// For a command, which must not wait for a server that is down.
    pub(crate) fn require_streaming(&self) -> Result<(), twinlog_replicator::Error> {
        let mut flow = self.flow.lock();
        self.flowed
            .wait_while_for(&mut flow, |flow| !flow.is_streaming, COMMAND_WAIT);
        if flow.is_streaming {
            Ok(())
        } else {
            Err(twinlog_replicator::Error::Unavailable(
                "the primary's tables are not being captured; run `twinlog status`".into(),
            ))
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    pub(crate) fn interrupt(&self) -> Interrupt {
        let stopping = Arc::clone(&self.stopping);
        Arc::new(move || stopping.load(Ordering::Relaxed))
    }

    pub(crate) fn connect(&self, purpose: Purpose) -> Result<Connection, Error> {
        Connection::open(&self.settings().target, purpose, &self.interrupt())
    }

    pub(crate) fn begin_stop(&self) {
        self.update_flow(|_| self.stopping.store(true, Ordering::Relaxed));
        self.stopped.notify_all();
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

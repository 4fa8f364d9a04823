//! The primary's side: logical decoding, with open transactions streamed as they grow.
//!
//! A position is confirmed to the server only once the journal durably holds every commit before
//! it. So after any stop a commit may be journaled twice, which a backup notices by its stamp, and
//! is never missed. Where the slot cannot vouch for that, a gap mark has the backups copy anew.
//!
//! Each group has its own publication and slot. With snapshots it has no slot, and its publication
//! only says which tables are its own.

mod compare;
mod cut;
mod difference;
mod dump;
mod members;
mod namespace;
mod pgoutput;
mod promote;
mod publish;
mod read_rows;
mod schema;
mod sequences;
mod serve;
mod setup;
mod slot;
pub(crate) mod standby;
mod statements;
mod stream;
mod survey;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use twinlog_journal::{Appender, Sequence, Stamp, StoreKind};
use twinlog_replicator::{
    Alarm, Channel, Code, CopySpan, GroupIndex, JournalingErrors, Listed, Order, Outlet, Pattern,
    Receipts, Rules, Source, StoreCondition,
};

use self::cut::Commit;
pub(crate) use self::dump::{dump_schema, require_dumper};
pub(crate) use self::members::Members;
use self::namespace::Namespace;
pub use self::promote::Reservation;
pub(crate) use self::promote::promote;
use self::sequences::Sequences;
use self::setup::Identity;
pub(crate) use self::setup::require_fit;
pub(crate) use self::setup::{
    NOTE_WAL_BOUND, WAL_BOUND, no_such_database, require_no_backup, require_writable,
};
use self::slot::Slot;
use self::survey::Survey;
use crate::catalog::Installed;
use crate::client::{Connection, Interrupt, Purpose};
use crate::error::code;
use crate::{Error, Target, fence};

/// What a group has only on the primary.
pub(crate) const STATE_FILES: [&str; 2] = [slot::FILE, members::FILE];

const RETRY: Duration = Duration::from_millis(250);
const FAILED_RETRY: Duration = Duration::from_secs(2);
const COMMAND_WAIT: Duration = Duration::from_secs(5);
const SURVEY_EVERY: Duration = Duration::from_secs(1);

pub struct CaptureSettings {
    pub target: Target,
    pub rules: Rules,
    /// Each group's own directory, in the order of `rules`.
    pub state_directories: Vec<PathBuf>,
    /// In the same order.
    pub takes_snapshots: Vec<bool>,
    /// The operator's word that a database which was replaced is the one to replicate.
    pub accept_database: bool,
    pub is_fenced: bool,
    /// A node that has just taken over serves the application even if its server is unfit for capture.
    pub was_promoted: bool,
}

/// What the groups of one database share.
struct Common {
    settings: CaptureSettings,
    /// Held while twinlog's own objects or the publications are being changed.
    changing: Mutex<()>,
    /// What each group's journal has said.
    members: Vec<Mutex<Members>>,
    errors: JournalingErrors,
    /// One of the groups has synchronous delivery.
    has_standby: bool,
    is_fenced: AtomicBool,
    /// Held while the fence is being raised or lifted.
    fencing: Mutex<()>,
}

/// How far the stream has got.
#[derive(Default)]
struct Flow {
    is_streaming: bool,
    /// Every commit up to here is in the journal.
    reached: Stamp,
    /// The journal's last entry by then.
    written: Sequence,
    /// Journaled up to there, and not yet known to be visible.
    recent: Vec<Commit>,
    /// Of the database, and of twinlog's event trigger and the group's publication in it.
    identity: Option<Identity>,
    watcher: Option<u32>,
    publication: Option<u32>,
    /// The digest of the roles, if the journal is sure to end up with those.
    roles: Option<blake3::Hash>,
    /// The last commit that changed the schema or the roles.
    last_migration: Sequence,
    last_ddl: Option<std::time::Instant>,
    /// Commits have been journaled since the last survey.
    has_news: bool,
    /// The survey has found that the set-up must be done again.
    is_stale: bool,
    has_slot: bool,
    /// Commits wait for this group.
    is_standby: bool,
    /// They are to go on waiting after a stop.
    awaits_restart: bool,
    /// How old the last commit was when it was journaled, unless the stream has caught up since.
    lag: Duration,
}

/// What one group's threads share.
struct Shared {
    database: Arc<Common>,
    group: GroupIndex,
    appender: Arc<Appender>,
    receipts: Option<Arc<Receipts>>,
    stopping: Arc<AtomicBool>,
    flow: Mutex<Flow>,
    flowed: Condvar,
    survey: Mutex<Survey>,
    /// Held from reading them until they are journaled.
    sequences: Mutex<Sequences>,
    /// Shared by those who need every commit in `recent` to stay there.
    cutting: RwLock<()>,
    /// After a promotion, a session that is ready to lift the fence.
    lifter: Mutex<Option<Connection>>,
    /// Copies in a row that were given up because a table was truncated.
    overtaken_copies: AtomicU32,
}

/// One group's part in a database.
pub struct Capture {
    shared: Arc<Shared>,
    /// With its neighbours'.
    all: Vec<Arc<Shared>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Alarms {
    starting: Alarm,
    down: Alarm,
    failed: Alarm,
    gap: Alarm,
}

impl Capture {
    /// One for each group. Fails if the server answers and is unfit. One that is down is waited
    /// for in the background.
    pub fn start(settings: CaptureSettings, outlets: &[Outlet]) -> Result<Vec<Self>, Error> {
        let (all, mut slots) = (Shared::open(settings, outlets)?, Vec::new());
        for shared in &all {
            let mut slot = Slot::load(shared)?;
            match setup::connect(shared, &mut slot) {
                Err(error) if !error.is_transient() && !shared.settings().was_promoted => {
                    return Err(error);
                }
                Ok((connection, _)) if shared.settings().was_promoted => {
                    *shared.lifter.lock() = Some(connection)
                }
                _ => {}
            }
            slots.push(slot);
        }
        let start = |((shared, slot), Outlet { problems, .. }): ((&Arc<Shared>, Slot), &Outlet)| {
            let alarms = Alarms {
                starting: problems.alarm(Code::Syncing),
                down: problems.alarm(Code::StoreDown),
                failed: problems.alarm(Code::CaptureFailed),
                gap: problems.alarm(Code::Gap),
            };
            alarms
                .starting
                .update("table capture is starting; it waits for transactions that are open");
            let (streamer, surveyor) = (Arc::clone(shared), Arc::clone(shared));
            let mut threads = vec![
                std::thread::spawn(move || streamer.keep_streaming(slot, &alarms)),
                std::thread::spawn(move || surveyor.keep_surveying()),
            ];
            if let Some(receipts) = shared.receipts.clone() {
                let (shared, alarm) = (Arc::clone(shared), problems.alarm(Code::SyncDegraded));
                threads.push(std::thread::spawn(move || {
                    standby::keep(&shared, &receipts, &alarm)
                }));
            }
            Self {
                shared: Arc::clone(shared),
                all: all.clone(),
                threads: threads.into(),
            }
        };
        Ok(all.iter().zip(slots).zip(outlets).map(start).collect())
    }
}

impl Alarms {
    fn clear(&self) {
        self.gap.mark_mended();
        for alarm in [&self.starting, &self.down, &self.failed] {
            alarm.clear();
        }
    }
}

impl Shared {
    /// One for each group.
    fn open(settings: CaptureSettings, outlets: &[Outlet]) -> Result<Vec<Arc<Self>>, Error> {
        let members = settings
            .state_directories
            .iter()
            .map(|directory| Members::load(directory).map(Mutex::new));
        let database = Arc::new(Common {
            members: members.collect::<Result<_, _>>()?,
            changing: Mutex::new(()),
            errors: JournalingErrors::new(outlets),
            is_fenced: AtomicBool::new(settings.is_fenced),
            fencing: Mutex::new(()),
            has_standby: outlets.iter().any(|outlet| outlet.receipts.is_some()),
            settings,
        });
        let open = |((group, _), outlet): ((GroupIndex, _), &Outlet)| {
            Arc::new(Self {
                database: Arc::clone(&database),
                appender: Arc::clone(&outlet.appender),
                receipts: outlet.receipts.clone(),
                stopping: Arc::default(),
                flow: Mutex::default(),
                flowed: Condvar::new(),
                survey: Mutex::new(Survey::new(&outlet.problems)),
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
            .zip(outlets)
            .map(open)
            .collect())
    }

    fn is_fenced(&self) -> bool {
        self.database.is_fenced.load(Ordering::Relaxed)
    }

    /// Raises or lifts the fence, as it is wanted now.
    fn follow_fence(&self, connection: &mut Connection) -> Result<(), Error> {
        let (_alone, connect) = (self.database.fencing.lock(), || {
            self.connect(Purpose::Queries)
        });
        if !self.is_fenced() {
            return fence::lift(connection, &connect);
        }
        if Installed::read(connection)?.is_none() {
            connection.run(&Installed::script("primary", self.name(), ""))?;
        }
        fence::raise(connection, &connect)
    }

    fn settings(&self) -> &CaptureSettings {
        &self.database.settings
    }

    fn rules(&self) -> &Rules {
        &self.settings().rules
    }

    fn name(&self) -> &str {
        &self.rules().get(self.group).group
    }

    fn state_directory(&self) -> &std::path::Path {
        &self.settings().state_directories[self.group.get()]
    }

    fn takes_snapshots(&self) -> bool {
        self.settings().takes_snapshots[self.group.get()]
    }

    /// For a command, which must not wait for a server that is down.
    fn require_streaming(&self) -> Result<(), twinlog_replicator::Error> {
        let mut flow = self.flow.lock();
        self.flowed
            .wait_while_for(&mut flow, |flow| !flow.is_streaming, COMMAND_WAIT);
        match flow.is_streaming {
            true => Ok(()),
            false => Err(twinlog_replicator::Error::Unavailable(
                "the primary's tables are not being captured; run `twinlog status`".into(),
            )),
        }
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    fn interrupt(&self) -> Interrupt {
        let stopping = Arc::clone(&self.stopping);
        Arc::new(move || stopping.load(Ordering::Relaxed))
    }

    fn connect(&self, purpose: Purpose) -> Result<Connection, Error> {
        Connection::open(&self.settings().target, purpose, &self.interrupt())
    }

    /// False if capture has stopped.
    fn rest(&self, time: Duration) -> bool {
        self.flowed
            .wait_while_for(&mut self.flow.lock(), |_| !self.is_stopping(), time);
        !self.is_stopping()
    }

    fn update_flow(&self, change: impl FnOnce(&mut Flow)) {
        change(&mut self.flow.lock());
        self.flowed.notify_all();
    }

    fn keep_streaming(&self, mut slot: Slot, alarms: &Alarms) {
        loop {
            let Err(error) = match self.takes_snapshots() {
                true => setup::stand_by(self, &mut slot, alarms),
                false => stream::run(self, &mut slot, alarms),
            };
            self.update_flow(|flow| flow.is_streaming = false);
            let pause = match error {
                Error::Interrupted => Duration::ZERO,
                _ if error.is_transient() => {
                    alarms.down.raise(format!("tables are not being captured: {error}. PostgreSQL keeps the changes meanwhile"));
                    RETRY
                }
                _ => {
                    alarms.down.clear();
                    alarms
                        .failed
                        .raise(format!("tables are not being captured: {error}"));
                    FAILED_RETRY
                }
            };
            if !self.rest(pause) {
                return;
            }
        }
    }

    fn keep_surveying(&self) {
        while self.rest(SURVEY_EVERY) {
            let mut flow = self.flow.lock();
            // With snapshots nothing tells of news, and another group may be waiting for a table.
            let is_blind = self.takes_snapshots() && self.database.members.len() > 1;
            if flow.is_streaming && (std::mem::take(&mut flow.has_news) || is_blind) {
                drop(flow);
                if !matches!(self.survey.lock().run(self), Ok(true)) {
                    self.flow.lock().has_news = true;
                }
            } else if flow.is_streaming {
                drop(flow);
                // The stream reports a server that is down.
                let _ = self.survey.lock().poll_roles(self);
            }
        }
    }
}

impl Source for Capture {
    fn kind(&self) -> StoreKind {
        StoreKind::Tables
    }

    fn settle(&self) -> bool {
        let shared = &*self.shared;
        if !shared.flow.lock().is_streaming {
            return false;
        }
        let settled = shared.survey.lock().settle(shared);
        let flow = shared.flow.lock();
        let is_armed = flow.is_standby
            || shared
                .receipts
                .as_ref()
                .is_none_or(|receipts| receipts.is_degraded());
        matches!(settled, Ok(true)) && !flow.is_stale && is_armed
    }

    fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, twinlog_replicator::Error> {
        serve::serve_copy(&self.shared, channel)
    }

    fn serve_comparison(&self, channel: &mut Channel) -> Result<(), twinlog_replicator::Error> {
        Ok(compare::serve(&self.shared, channel)?)
    }

    fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<Listed>, twinlog_replicator::Error> {
        self.shared.require_streaming()?;
        let namespace = Namespace::read(
            self.shared.rules(),
            &mut self.shared.connect(Purpose::Queries)?,
        )?;
        Ok(namespace.listed(pattern))
    }

    fn obey(&self, order: &Order) -> Result<Vec<Listed>, twinlog_replicator::Error> {
        self.shared.require_streaming()?;
        let changed = publish::obey(&self.shared, order)?;
        if !order.dry_run && !changed.is_empty() {
            // The groups that have lost a table say so before the one that has gained it.
            for shared in self
                .all
                .iter()
                .filter(|shared| shared.group != self.shared.group)
                .chain([&self.shared])
            {
                if !matches!(shared.survey.lock().run(shared), Ok(true)) {
                    shared.flow.lock().has_news = true;
                }
            }
        }
        Ok(changed)
    }

    fn condition(&self) -> StoreCondition {
        use std::io::ErrorKind::{ConnectionRefused, NotFound};
        match self.shared.connect(Purpose::Queries) {
            Ok(mut connection) => match setup::require_same_database(&self.shared, &mut connection)
            {
                Ok(_) => StoreCondition::Working,
                Err(_) => StoreCondition::Failed,
            },
            Err(error) if error.has_code(code::TOO_MANY_CONNECTIONS) => StoreCondition::Working,
            Err(error) if error.has_code(code::NO_SUCH_DATABASE) => StoreCondition::Failed,
            Err(Error::Unreachable { cause, .. })
                if matches!(cause.kind(), NotFound | ConnectionRefused) =>
            {
                StoreCondition::Failed
            }
            // A server that turns us away, or is frozen, still has the sessions that it had.
            Err(_) => StoreCondition::OutOfReach,
        }
    }

    fn lag(&self) -> Duration {
        self.shared.flow.lock().lag
    }

    fn set_fenced(&self, is_fenced: bool) -> Result<(), twinlog_replicator::Error> {
        let shared = &*self.shared;
        shared
            .database
            .is_fenced
            .store(is_fenced, Ordering::Relaxed);
        if is_fenced {
            // A backup's fence does not stop `setval`, so a switchover states every sequence anew.
            shared.sequences.lock().restate();
        }
        let lifter = shared.lifter.lock().take();
        let followed = lifter
            .map_or_else(|| shared.connect(Purpose::Queries), Ok)
            .and_then(|mut connection| shared.follow_fence(&mut connection));
        // Each new connection tries again.
        Ok(followed.inspect_err(|_| shared.update_flow(|flow| flow.is_stale = true))?)
    }

    fn expect_restart(&self) {
        self.shared.flow.lock().awaits_restart = true;
    }

    /// The slot stays, so that the next start goes on from here.
    fn stop(&self) -> Result<(), twinlog_replicator::Error> {
        self.shared
            .update_flow(|_| self.shared.stopping.store(true, Ordering::Relaxed));
        if let Some(mut survey) = self.shared.survey.try_lock() {
            survey.wake_stream();
        }
        for thread in self.threads.lock().drain(..) {
            let _ = thread.join();
        }
        Ok(())
    }
}

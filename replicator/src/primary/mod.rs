//! A group on the primary: capture goes into the journal, and each backup is fed at its own pace.

mod attend;
mod feed;
mod follower;
mod handover;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{block_in_place, spawn_blocking};
use twinlog_journal::{Appender, Body, Damage, Journal, Mark, Position, Sequence, Timestamp};

use self::follower::Follower;
use crate::epochs::{PRIMARY_FILE, Timeline, TimelineHistory};
use crate::history::History;
use crate::ship::DamageAlarm;
use crate::status::Watermarks;
use crate::{
    Alarm, BackupStatus, Cancel, CaptureContext, CaptureMode, Code, CycleState, Delivery, Error,
    GroupSettings, GroupStatus, Heartbeats, Node, Order, Problem, Problems, Salvage, Severity,
    Source, StoreKind, SyncAcks, journal_directory, state_file,
};

const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// A store that has given no heartbeat for this long is not known to be captured.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const BARRIER_WAIT: Duration = Duration::from_secs(1);
const SETTLE_RETRY: Duration = Duration::from_millis(100);
/// How long a clean stop waits for connected backups to receive the last entries.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

const MARK_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Primary {
    pub(crate) settings: GroupSettings,
    pub(crate) journal: Arc<Journal>,
    appender: Arc<Appender>,
    heartbeats: Arc<Heartbeats>,
    order: Arc<Order>,
    /// Until a backup reports, it is taken to need all that the journal held then.
    first_at_start: Sequence,
    history: TimelineHistory,
    sources: Vec<Box<dyn Source>>,
    /// What it has kept as a backup goes on for one more window.
    past: Option<Arc<History>>,
    followers: watch::Sender<Vec<Follower>>,
    pub(crate) problems: Problems,
    /// What this node saved as a backup may still need the operator.
    salvage: Arc<Salvage>,
    unwritable: Alarm,
    behind: Alarm,
    damage: DamageAlarm,
    cancel: Cancel,
    sync_acks: Option<Arc<SyncAcks>>,
    node: Arc<Node>,
}

impl Primary {
    /// Opens the journal. Groups can share a store, so all are opened before any is started.
    pub fn open(node: Arc<Node>, settings: GroupSettings) -> Result<Self, Error> {
        let directory = journal_directory(&settings.directory);
        let (journal, damage) = Journal::open(&directory, settings.journal_limit_bytes)?;
        let problems = Problems::new(&node.name, &settings.name);

        let past = History::open(&settings, &journal, true, &problems);
        // The timeline is on disk before any of its entries can be.
        let history_file = settings.directory.join(PRIMARY_FILE);
        let mut history: TimelineHistory = state_file::load(&history_file)?.unwrap_or_default();
        let epoch = node.epoch.number;
        let first = journal.first_unused(history.last_start());
        let id = fastrand::u64(..);
        history.begin(Timeline { epoch, id, first });
        state_file::save(&history_file, &history)?;

        let extent = journal.extent();
        let first_at_start = if extent.bytes > 0 {
            extent.first
        } else {
            first
        };
        let sequence = first;
        let appender = Appender::start(Arc::clone(&journal), Position { epoch, sequence });

        let followers = settings.backups.iter();
        let followers = followers.map(|name| Follower::new(name, &problems));
        let sync_acks = match settings.delivery {
            Delivery::Synchronous { timeout } if !settings.backups.is_empty() => {
                Some(Arc::new(SyncAcks::new(timeout, &problems)))
            }
            _ => None,
        };
        let primary = Self {
            sync_acks,
            heartbeats: Arc::new(Heartbeats::new(Arc::clone(&appender))),
            order: Arc::new(Order::new(Arc::clone(&appender), settings.is_ordered)),
            behind: problems.alarm(Code::CaptureBehind),
            followers: watch::Sender::new(followers.collect()),
            salvage: Salvage::open(settings.salvage.clone(), &problems),
            unwritable: problems.alarm(Code::JournalLimit),
            damage: DamageAlarm::new(&problems),
            cancel: Cancel::default(),
            first_at_start,
            settings,
            node,
            journal,
            appender,
            history,
            sources: Vec::new(),
            past,
            problems,
        };
        if let Some(damage) = damage {
            primary.report_damage(&damage, first);
        }
        Ok(primary)
    }

    pub fn context(&self) -> CaptureContext {
        CaptureContext {
            appender: Arc::clone(&self.appender),
            heartbeats: Arc::clone(&self.heartbeats),
            order: Arc::clone(&self.order),
            problems: self.problems.clone(),
            sync_acks: self.sync_acks.clone(),
        }
    }

    pub fn add(&mut self, source: Box<dyn Source>) {
        self.sources.push(source);
        // The cheapest is asked first whether it has settled.
        self.sources.sort_by_key(|source| source.kind());
    }

    /// Must be called within a runtime.
    pub fn start(self) -> Arc<Self> {
        // A clone tells by an epoch's first entry from when on there was a primary again.
        let epoch = self.node.epoch.number;
        if epoch.0 > 1 && self.history.start_of(epoch) > Some(self.appender.written()) {
            self.appender.append(Body::Mark(Mark::Barrier));
        }
        let primary = Arc::new(self);
        let reviewed = Arc::clone(&primary);
        primary.node.spawn(async move {
            loop {
                block_in_place(|| reviewed.release_entries());
                tokio::time::sleep(REVIEW_EVERY).await;
            }
        });
        if let CaptureMode::Snapshot { every } = primary.settings.capture {
            let refreshed = Arc::clone(&primary);
            primary.node.spawn(async move {
                loop {
                    tokio::time::sleep(every).await;
                    refreshed.call_for_snapshot();
                }
            });
        }
        if let Some(past) = primary.past.clone() {
            primary.node.spawn(past.keep_reviewing());
        }
        if let Some(sync_acks) = primary.sync_acks.clone() {
            primary
                .node
                .spawn(async move { sync_acks.keep_time().await });
        }
        primary
    }

    pub fn sources(&self) -> &[Box<dyn Source>] {
        &self.sources
    }

    pub fn source(&self, kind: StoreKind) -> Option<&dyn Source> {
        let mut sources = self.sources.iter().map(Box::as_ref);
        sources.find(|source| source.kind() == kind)
    }

    /// A gap has the backups take a copy, which is all that a snapshot is.
    fn call_for_snapshot(&self) {
        for source in &self.sources {
            self.appender
                .append(Body::Mark(Mark::Gap(source.kind().id())));
        }
    }

    /// Returns an entry that follows every change made before the call.
    pub async fn settle(self: &Arc<Self>) -> Sequence {
        loop {
            let primary = Arc::clone(self);
            match spawn_blocking(move || primary.try_to_settle()).await {
                Ok(Some(barrier)) => return barrier,
                _ => tokio::time::sleep(SETTLE_RETRY).await,
            }
        }
    }

    fn try_to_settle(&self) -> Option<Sequence> {
        let began = Timestamp::now();
        if !self.sources.iter().all(|source| source.settle()) {
            return None;
        }
        if self.settings.capture.journals_changes() {
            let mut have_all_beaten = true;
            for source in &self.sources {
                have_all_beaten &= self.heartbeats.renew(source.kind(), began);
            }
            if !have_all_beaten {
                self.appender.append(Body::Mark(Mark::Settled(began)));
            }
        } else {
            self.call_for_snapshot();
        }
        let barrier = self.appender.append(Body::Mark(Mark::Barrier));
        // Until it is durable, a crash could give its number to another entry.
        Some(barrier).filter(|&it| self.appender.wait_durable(it, BARRIER_WAIT))
    }

    pub(crate) fn status(&self) -> GroupStatus {
        self.review_problems();
        let (backups, problems) = self.view(None);
        let followers = self.followers.borrow();
        let open_cycles = followers.iter().flat_map(|known| known.open_cycles.clone());
        let mut open_cycles: Vec<_> = open_cycles.collect();
        // Each as it is on the backup where it is worst off.
        open_cycles.sort_by_key(|it| (it.id, it.state == CycleState::Open, it.applied_entries));
        open_cycles.dedup_by_key(|open| open.id);
        GroupStatus {
            open_cycles,
            name: self.settings.name.clone(),
            reader: self.journal.read_method(),
            journal_bytes: self.journal.extent().bytes,
            history: self.past.as_ref().map(|past| past.status()),
            last_entry: self.appender.written(),
            backups,
            problems,
        }
    }

    pub(crate) async fn wait(self: &Arc<Self>) {
        let barrier = self.settle().await;
        self.until_followers(|follower| has_caught_up(follower, barrier))
            .await;
        self.review_problems();
    }

    /// Names the present place in the journal. It first gives the backups a moment to mend their histories, and also
    /// returns those that could not.
    pub async fn mark(self: &Arc<Self>, name: &str) -> Result<(Position, Vec<String>), Error> {
        let unsettled = || {
            Error::Unavailable("capture has not caught up, so the present has no place in the journal yet; see `twinlog status`".into())
        };
        let barrier = tokio::time::timeout(MARK_TIMEOUT, self.settle())
            .await
            .map_err(|_| unsettled())?;
        let is_paused =
            |follower: &Follower| follower.problems().iter().any(|it| it.is(Code::Paused));
        let is_ready = |follower: &Follower| {
            !follower.is_connected() || is_paused(follower) || has_caught_up(follower, barrier)
        };
        let _ = tokio::time::timeout(MARK_TIMEOUT, self.until_followers(is_ready)).await;
        let late = self
            .followers
            .borrow()
            .iter()
            .filter(|it| !has_caught_up(it, barrier))
            .map(|it| it.name.clone())
            .collect();
        tokio::time::timeout(MARK_TIMEOUT, self.settle())
            .await
            .map_err(|_| unsettled())?;
        let sequence = block_in_place(|| {
            let entry = self.appender.append(Body::Label(name));
            Some(entry).filter(|&it| self.appender.wait_durable(it, MARK_TIMEOUT))
        });
        let sequence = sequence.ok_or_else(unsettled)?;
        Ok((
            Position {
                epoch: self.node.epoch.number,
                sequence,
            },
            late,
        ))
    }

    pub(crate) async fn stop(&self) -> Result<(), Error> {
        let stopped = block_in_place(|| self.seal());
        let durable = self.journal.extent().durable;
        let shipped = self.until_followers(|follower| !follower.awaits(durable));
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, shipped).await;
        self.sync_acks
            .iter()
            .for_each(|sync_acks| sync_acks.close());
        stopped.map(drop)
    }

    pub(crate) fn is_in_touch(&self) -> bool {
        self.followers.borrow().iter().all(Follower::is_connected)
    }

    async fn until_followers(&self, done: impl Fn(&Follower) -> bool) {
        let mut followers = self.followers.subscribe();
        let _ = followers.wait_for(|all| all.iter().all(&done)).await;
    }

    /// The backups and problems of the whole group, less those of the backup that asks.
    fn view(&self, asking: Option<&str>) -> (Vec<BackupStatus>, Vec<Problem>) {
        let mut backups = Vec::new();
        let mut problems = self.problems.list();
        for follower in self.followers.borrow().iter() {
            if Some(&*follower.name) != asking {
                backups.push(follower.status(self.appender.written(), &self.journal));
                problems.extend(follower.problems().iter().cloned());
            }
        }
        (backups, problems)
    }

    /// Where the backup that is furthest behind has got.
    fn slowest(&self, mark: fn(Watermarks) -> Sequence) -> Sequence {
        let followers = self.followers.borrow();
        let slowest = followers.iter().map(|known| mark(known.marks())).min();
        drop(followers);
        slowest.unwrap_or(self.journal.extent().durable)
    }

    /// Lets the journal delete what no backup needs, and then looks at the problems anew.
    fn release_entries(&self) {
        let needed_after = self.slowest(|marks| marks.needed_after);
        if let Err(error) = self.journal.release(needed_after) {
            tracing::warn!("group {}: {error}", self.settings.name);
        }
        self.review_problems();
    }

    fn review_problems(&self) {
        self.salvage.review();
        match self.appender.failure() {
            Some(reason) => self.unwritable.raise(format!(
                "changes are not being journaled: {reason}. The application is not held up; \
                 free space in {}, and the backups will resync",
                self.settings.directory.display()
            )),
            None => self.unwritable.clear(),
        }
        match self.capture_delay() {
            Some(message) => self.behind.raise(message),
            None => self.behind.clear(),
        }
        self.damage
            .note_applied(self.slowest(|marks| marks.applied));
        let first_kept = self.journal.extent().first;
        let written = self.appender.written();
        for follower in self.followers.borrow().iter() {
            follower.review_backlog(self.first_at_start, first_kept);
            follower.review_lag(written, &self.journal, self.settings.lag_limit);
        }
    }

    /// For capture that has stalled with no error, as behind a lock or a frozen process.
    fn capture_delay(&self) -> Option<String> {
        let causes = [
            Code::StoreDown,
            Code::CaptureFailed,
            Code::Syncing,
            Code::Unprotected,
        ];
        let is_explained = || {
            let problems = self.problems.list();
            problems.iter().any(|it| {
                it.severity > Severity::Notice && causes.into_iter().any(|code| it.is(code))
            })
        };
        let limit = self.settings.lag_limit;
        let delay = |source: &dyn Source| {
            let objects = source.kind().objects();
            let (silence, age) = self.heartbeats.silence_and_age(source.kind());
            if silence > LONGEST_SILENCE {
                Some(format!(
                    "capture of the {objects} has given no heartbeat for over {} s",
                    LONGEST_SILENCE.as_secs()
                ))
            } else {
                (age > limit.max(LONGEST_SILENCE)).then(|| {
                    format!(
                        "capture of the {objects} is more than {} s behind",
                        limit.as_secs_f64()
                    )
                })
            }
        };
        let is_capturing = self.settings.capture.journals_changes() && !self.cancel.is_stopping();
        let found = self.sources.iter().find_map(|source| delay(&**source));
        let found = found.filter(|_| is_capturing && !is_explained())?;
        Some(format!(
            "{found}, so their latest changes are on no backup; see whether the store is busy, locked or frozen"
        ))
    }

    fn report_damage(&self, damage: &Damage, through: Sequence) {
        let message =
            format!("{damage}. What follows it is given up, and backups that need it resync");
        self.damage.raise(through, message);
    }
}

fn has_caught_up(follower: &Follower, barrier: Sequence) -> bool {
    let marks = follower.marks();
    marks.is_consistent && marks.is_settled && marks.applied >= barrier
}

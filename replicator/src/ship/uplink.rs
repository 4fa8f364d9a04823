//! A backup's journal, and its link to the primary.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::block_in_place;
use twinlog_journal::{Damage, Frame, Journal, Sequence, Timestamp};

use super::DamageAlarm;
use crate::HEARTBEAT_EVERY;
use crate::epochs::{BACKUP_FILE, BackupState};
use crate::history::History;
use crate::lookahead::{Lookahead, StoreState};
use crate::status::{ApplyStatus, Blocked, Watermarks};
use crate::wire::{LinkError, Message, Purpose, Report};
use crate::{
    Alarm, BackupStatus, Code, Error, GroupSettings, GroupStatus, Node, OpenCycle, Peer, Problems,
    SyncStates, journal_directory, state_file,
};

const WAIT_RETRY: Duration = Duration::from_millis(100);

/// The stream from the primary.
#[derive(Clone, Default)]
pub(crate) struct Link {
    /// Present while connected.
    pub(crate) report: Option<Report>,
    pub(super) fed_by: Option<String>,
    /// Receiving has waited for room in the journal for too long to be flow control.
    pub(crate) journal_stuck: bool,
}

impl Link {
    pub(crate) fn is_flowing(&self) -> bool {
        self.report.is_some() && !self.journal_stuck
    }
}

pub struct Uplink {
    pub(crate) settings: GroupSettings,
    pub(crate) journal: Arc<Journal>,
    pub(crate) lookahead: Arc<Lookahead>,
    pub(crate) problems: Problems,
    pub(crate) damage: DamageAlarm,
    pub(crate) history: Option<Arc<History>>,
    /// A change of role waits for apply, so no base may be in its way.
    pub(crate) is_draining: AtomicBool,
    pub(crate) state: Mutex<BackupState>,
    pub(crate) link: watch::Sender<Link>,
    /// What is reported to the primary: each store's status and sync states, and a signal that the
    /// latter have changed.
    pub(crate) statuses: watch::Sender<Vec<ApplyStatus>>,
    pub(crate) states: Vec<Arc<SyncStates>>,
    pub(crate) state_changes: watch::Sender<()>,
    /// What each backup that this one feeds has received.
    pub(super) followers: Mutex<HashMap<String, Sequence>>,
    /// A moment here, and a time that the primary's clock had not passed by then. So the loss figure needs no
    /// agreement of the two clocks, and a slow link cannot make it too small.
    pub(super) primarys_clock: Mutex<Option<(Instant, Timestamp)>>,
    /// Other backups may lack the entries after this, and need them from here after a switch.
    pub(super) shipped: Mutex<Sequence>,
    /// For a takeover, nothing more is taken from the primary.
    pub(super) is_cut_off: watch::Sender<bool>,
    pub(crate) node: Arc<Node>,
}

impl Uplink {
    pub(crate) fn open(node: Arc<Node>, settings: GroupSettings) -> Result<Self, Error> {
        let directory = journal_directory(&settings.directory);
        let (journal, damage) = Journal::open(&directory, settings.journal_limit_bytes)?;
        let state = state_file::load(&settings.directory.join(BACKUP_FILE))?;
        let problems = Problems::new(&node.name, &settings.name);
        let followers = settings.followers.iter().cloned();
        let uplink = Self {
            damage: DamageAlarm::new(&problems),
            is_draining: AtomicBool::new(false),
            history: History::open(&settings, &journal, false, &problems),
            state: Mutex::new(state.unwrap_or_default()),
            link: watch::Sender::default(),
            statuses: watch::Sender::default(),
            states: Vec::new(),
            state_changes: watch::Sender::default(),
            followers: Mutex::new(followers.map(|name| (name, Sequence::NONE)).collect()),
            primarys_clock: Mutex::default(),
            lookahead: Arc::new(Lookahead::open(
                &journal,
                &settings.directory,
                settings.is_ordered,
                &problems,
            )?),
            shipped: Mutex::default(),
            is_cut_off: watch::Sender::default(),
            settings,
            journal,
            problems,
            node,
        };
        damage.inspect(|damage| uplink.report_damage(damage));
        Ok(uplink)
    }

    pub(crate) fn report_damage(&self, damage: &Damage) {
        let message = format!("{damage}. What follows it is fetched from the primary again");
        self.damage.raise(damage.first_lost, message);
    }

    pub(crate) fn status(&self) -> GroupStatus {
        let Link { report, fed_by, .. } = self.link.borrow().clone();
        let marks = self.watermarks();
        let written = report.as_ref().map(|r| r.written.max(marks.received));
        let now = self.primarys_time();
        let own = BackupStatus::measure(
            &self.node.name,
            fed_by,
            written,
            Some(marks),
            &self.journal,
            now,
        );
        let mut backups = vec![own];
        let mut problems = self.problems.list();
        if let Some(report) = report {
            let age = now.map(|now| now.since(report.time).as_secs_f64());
            backups.extend(report.other_backups.into_iter().map(|other| BackupStatus {
                failover_loss_seconds:
                    (other.failover_loss_seconds.zip(age)).map(|(loss, age)| loss + age),
                ..other
            }));
            problems.extend(report.problems);
        }
        GroupStatus {
            name: self.settings.name.clone(),
            reader: self.journal.read_method(),
            journal_bytes: self.journal.extent().bytes,
            last_entry: written.unwrap_or(marks.received),
            history: self.history.as_ref().map(|history| history.status()),
            open_cycles: self.open_cycles(),
            backups,
            problems,
        }
    }

    pub(crate) fn primarys_time(&self) -> Option<Timestamp> {
        self.primarys_clock
            .lock()
            .map(|(at, time)| time.after(at.elapsed()))
    }

    /// To be called as the link ends. An idle primary was there until then, unless its heartbeats had stopped sooner.
    pub(crate) fn note_heard(&self) {
        let marks = self.watermarks();
        if let (Some(history), Some(now), Some(as_of)) =
            (&self.history, self.primarys_time(), marks.prospect.as_of)
        {
            history.note_heard(marks.received, now.min(as_of.after(HEARTBEAT_EVERY * 4)));
        }
    }

    /// A failover to this backup keeps every change that is older than this.
    pub fn loss_seconds(&self) -> Option<f64> {
        self.watermarks()
            .prospect
            .loss_seconds(self.primarys_time())
    }

    pub fn is_connected(&self) -> bool {
        self.link.borrow().report.is_some()
    }

    /// Only the primary knows what has been written, so it does the waiting.
    pub(crate) async fn wait(&self) {
        loop {
            if let Ok((mut connection, ..)) = self.call(Purpose::Wait).await
                && let Ok(Message::Waited) = connection.receive().await
            {
                return;
            }
            tokio::time::sleep(WAIT_RETRY).await;
        }
    }

    pub(super) fn open_cycles(&self) -> Vec<OpenCycle> {
        let statuses = self.statuses.borrow();
        statuses
            .iter()
            .flat_map(|status| status.open_cycles.clone())
            .collect()
    }

    /// The last entry that this backup has, in its journal or in all its stores.
    pub fn received(&self) -> Sequence {
        self.watermarks().received
    }

    /// Has the lookahead read the journal, unless it has. It blocks.
    pub(crate) fn look_ahead(&self) {
        self.lookahead.catch_up(self.watermarks().needed_after);
    }

    /// Whether some of what has arrived waits for the tables to pass a removal of a file.
    pub fn awaits_tables(&self) -> bool {
        self.lookahead.is_holding()
    }

    /// Lets the journal drop what no store needs.
    pub(crate) fn release(&self) -> Result<(), Error> {
        let others = (self.settings.backups.len() > 1).then(|| *self.shipped.lock());
        if let Some(slowest) = self.followers.lock().values().copied().chain(others).min() {
            self.journal.keep_after(slowest);
        }
        // Such a copy may then have to begin again, which is better than that it never does.
        let is_stuck = self.link.borrow().journal_stuck;
        let received = self.journal.extent().durable;
        let needed_after = |status: &ApplyStatus| {
            if status.awaits_span && is_stuck {
                received
            } else {
                status.needed_after
            }
        };
        let least = self.statuses.borrow().iter().map(needed_after).min();
        Ok(self.journal.release(least.unwrap_or_default())?)
    }

    pub(crate) fn watermarks(&self) -> Watermarks {
        let statuses = self.statuses.borrow().clone();
        let least = |mark: fn(&ApplyStatus) -> Sequence| {
            statuses.iter().map(mark).min().unwrap_or_default()
        };
        let applied = least(|status| status.applied);
        let needed_after = least(|status| status.needed_after);
        let store = |(status, states): (&ApplyStatus, &Arc<SyncStates>)| StoreState {
            kind: states.store(),
            applied: status.applied,
            has_copy: status.has_copy,
            awaits_copy: matches!(status.blocked, Some(Blocked::Copying | Blocked::Guarded(_)))
                || states.store_resync().is_some(),
            is_copying: states.has_unfinished_copy(),
            is_whole: states.is_whole(),
            drops_changes: states.drops_changes(),
        };
        let stores: Vec<_> = statuses.iter().zip(&self.states).map(store).collect();
        Watermarks {
            prospect: (self.lookahead).prospect(&stores, &self.settings.name, &self.node.outlooks),
            received: self.journal.extent().durable.max(applied),
            is_consistent: statuses.iter().all(|status| status.is_consistent)
                && !self.states.iter().any(|states| states.is_copying_store()),
            copy: (self.states.iter())
                .filter_map(|states| states.copy_progress())
                .reduce(crate::CopyProgress::beside),
            entries_per_second: statuses
                .iter()
                .filter_map(|status| status.entries_per_second)
                .min(),
            // Read after the position: an object is held before apply gets past it.
            is_settled: self.states.iter().all(|states| states.is_settled())
                && !statuses.iter().any(|status| status.is_adopting)
                && !self
                    .history
                    .as_ref()
                    .is_some_and(|history| history.is_awaited()),
            applied,
            needed_after,
        }
    }

    pub(crate) fn remember(&self, change: impl FnOnce(&mut BackupState)) -> Result<(), Error> {
        let mut state = self.state.lock();
        let mut changed = state.clone();
        change(&mut changed);
        if changed != *state {
            state_file::save(&self.settings.directory.join(BACKUP_FILE), &changed)?;
            *state = changed;
        }
        Ok(())
    }

    /// Cutting the link off returns once nothing more can arrive from the primary.
    pub async fn set_cut_off(&self, is_cut_off: bool) {
        self.is_cut_off.send_replace(is_cut_off);
        let _ = self
            .link
            .subscribe()
            .wait_for(|link| !is_cut_off || link.report.is_none())
            .await;
    }

    /// Receives what another backup has past this one. Returns how far that one has got. The group
    /// must be cut off.
    pub async fn fetch_remainder(&self, peer: &Peer) -> Result<Sequence, Error> {
        block_in_place(|| self.look_ahead());
        let (mut connection, welcome) = self.dial(peer, self.hello(Purpose::Remainder)?).await?;
        let mut durable = self.journal.extent().durable;
        let mut history = Some(welcome.history);
        while let Message::Frame(bytes) = connection.receive().await? {
            if let Some(history) = history.take() {
                block_in_place(|| self.remember(|state| state.history = history))?;
            }
            let frame = Frame::parse(bytes).map_err(LinkError::BadFrame)?;
            let frames = [frame];
            let full = Alarm::unseen(Code::JournalLimit);
            let mut link = self.link.subscribe();
            durable = tokio::select! {
                stored = self.store(durable, &frames, &full) => stored?,
                _ = link.wait_for(|link| link.journal_stuck) => break,
            };
        }
        Ok(welcome.written)
    }
}

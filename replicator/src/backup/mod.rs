//! A group on a backup: one task receives the journal, and a thread for each store applies it.

mod applier;
mod cursor;
mod dial;
mod lane;
mod receiver;
mod relay;
mod resync;
mod schedule;
mod takeover;
mod turn;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::block_in_place;
use twinlog_journal::{Damage, Journal, Sequence, StoreKind};

pub use self::cursor::Backlog;
pub use self::lane::Lane;
use self::lane::LaneState;
pub use self::takeover::Shortfall;
use self::turn::Phase;
pub use self::turn::Turn;
use crate::halt::Wish;
use crate::history::History;
use crate::spill::RosterSettings;
use crate::status::Watermarks;
use crate::wire::{Message, Purpose, Report};
use crate::{
    Alarm, BackupStatus, Chronicle, Code, Error, GroupSettings, GroupStatus, Halt, Inlet, Node,
    Salvage,
};
use crate::{OpenCycle, Problems, Replica, Roster, journal_directory, state_file};

const WAIT_RETRY: Duration = Duration::from_millis(100);

/// What a backup remembers across restarts.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Remembered {
    /// The primary's, as last heard.
    pub(crate) history: History,
    pub(crate) paused: bool,
}

/// The stream from the primary.
#[derive(Clone, Default)]
struct Link {
    /// Present while connected.
    report: Option<Report>,
    fed_by: Option<String>,
    /// Receiving waits for room in the journal.
    journal_full: bool,
    /// It has done so for too long to be flow control.
    journal_stuck: bool,
}

impl Link {
    fn is_flowing(&self) -> bool {
        self.report.is_some() && !self.journal_stuck
    }
}

/// What one store's applier has published.
#[derive(Clone, Default, PartialEq)]
struct Published {
    applied: Sequence,
    needed_after: Sequence,
    is_whole: bool,
    /// A copy is adopted, and not yet in place.
    is_adopting: bool,
    entries_per_second: Option<u64>,
    open_cycles: Vec<OpenCycle>,
    /// The wish that it has got round to.
    obeyed: Wish,
}

pub struct Backup {
    pub(crate) settings: GroupSettings,
    pub(crate) journal: Arc<Journal>,
    remembered: Mutex<Remembered>,
    link: watch::Sender<Link>,
    lanes: Vec<LaneState>,
    published: watch::Sender<Vec<Published>>,
    /// Wakes when a roster has changed.
    roster_news: watch::Sender<()>,
    /// What each backup that this one feeds has received.
    followers: Mutex<HashMap<String, Sequence>>,
    chronicle: Chronicle,
    salvage: Arc<Salvage>,
    halt: Halt,
    problems: Problems,
    paused: Alarm,
    damaged: Alarm,
    /// The damage is mended once this entry is applied.
    first_lost: Mutex<Option<Sequence>>,
    /// When the link was last lost, and what a failover would have lost by then.
    parted: Mutex<Option<(Instant, f64)>>,
    /// Other backups may lack the entries after this, and need them from here after a switch.
    shipped: Mutex<Sequence>,
    /// Entries up to here are applied at once, whatever `apply_every` says.
    urgent: Mutex<Sequence>,
    /// For a takeover, nothing more is taken from the primary.
    is_cut_off: watch::Sender<bool>,
    node: Arc<Node>,
}

impl Backup {
    /// Opens the journal. Groups can share a store, so all are opened before any is started.
    pub fn open(node: Arc<Node>, settings: GroupSettings) -> Result<Self, Error> {
        let directory = journal_directory(&settings.directory);
        let (journal, damage) = Journal::open(&directory, settings.journal_limit_bytes)?;
        let remembered: Remembered = state_file::load(&state_path(&settings))?.unwrap_or_default();
        let problems = Problems::new(&node.name, &settings.name);
        let followers = settings
            .followers
            .iter()
            .map(|name| (name.clone(), Sequence::NONE));
        let backup = Self {
            remembered: Mutex::new(remembered),
            link: watch::Sender::default(),
            lanes: Vec::new(),
            published: watch::Sender::default(),
            roster_news: watch::Sender::default(),
            followers: Mutex::new(followers.collect()),
            chronicle: Chronicle::open(&settings.directory),
            salvage: Salvage::open(settings.salvage.clone(), &problems),
            paused: problems.alarm(Code::Paused),
            damaged: problems.alarm(Code::JournalDamaged),
            first_lost: None.into(),
            parted: None.into(),
            shipped: Mutex::default(),
            urgent: Mutex::default(),
            is_cut_off: watch::Sender::default(),
            halt: Halt::default(),
            settings,
            node,
            journal,
            problems,
        };
        if let Some(damage) = damage {
            backup.report_damage(&damage);
        }
        Ok(backup)
    }

    /// What a replica of that store is opened with.
    pub fn inlet(&self, store: StoreKind) -> Result<Inlet, Error> {
        let settings = RosterSettings {
            store,
            directory: self.settings.directory.clone(),
            limit_bytes: self.settings.spill_limit_bytes,
            segment_bytes: self.settings.spill_segment_bytes,
            auto_repair: self.settings.auto_repair,
        };
        let roster = Roster::open(
            settings,
            Arc::clone(&self.node),
            &self.problems,
            self.roster_news.clone(),
        )?;
        Ok(Inlet {
            roster: Arc::new(roster),
            salvage: Arc::clone(&self.salvage),
            halt: self.halt.clone(),
            problems: self.problems.clone(),
        })
    }

    pub fn add(&mut self, replica: Box<dyn Replica>, Inlet { roster, halt, .. }: Inlet) {
        let kind = replica.kind();
        let applied = replica.applied();
        let needed_after = replica.needed_after();
        self.node.note_applied(&self.settings.name, kind, applied);
        self.published.send_modify(|all| {
            all.push(Published {
                applied,
                needed_after,
                ..Published::default()
            })
        });
        let turn = Turn {
            phase: Phase::Recover,
            failure: None,
            is_disturbed: false,
            roster: Arc::clone(&roster),
            journal: Arc::clone(&self.journal),
            replica,
            halt,
        };
        self.lanes.push(LaneState {
            turn: Mutex::new(Some(turn)),
            hindrance: Mutex::default(),
            wake: Default::default(),
            wants_copy: Default::default(),
            is_forced: Default::default(),
            needs_primary: Default::default(),
            rounds: Default::default(),
            kind,
            roster,
        });
    }

    /// Starts to receive and apply. Must be called within a runtime.
    pub fn start(self) -> Arc<Self> {
        // Only now, since a pause would interrupt the opening of a store.
        self.show_paused(self.remembered.lock().paused);
        let backup = Arc::new(self);
        receiver::spawn(Arc::clone(&backup));
        backup.lanes().for_each(applier::spawn);
        backup
    }

    pub fn lanes(self: &Arc<Self>) -> impl Iterator<Item = Lane> {
        (0..self.lanes.len()).map(|index| Lane {
            backup: Arc::clone(self),
            index,
        })
    }

    pub fn problems(&self) -> &Problems {
        &self.problems
    }

    /// By the slowest of its stores.
    pub fn applied(&self) -> Sequence {
        self.watermarks().applied
    }

    /// Stops or continues apply, also across restarts. A pause returns once apply is at rest.
    pub async fn set_paused(&self, paused: bool) -> Result<(), Error> {
        block_in_place(|| self.remember(|remembered| remembered.paused = paused))?;
        self.show_paused(paused);
        tokio::select! {
            () = self.until_obeyed(Wish::Pause) => {}
            () = self.halt.until(|wish| wish != Wish::Pause) => {}
        }
        Ok(())
    }

    pub(crate) fn status(&self) -> GroupStatus {
        self.salvage.review();
        let Link { report, fed_by, .. } = self.link.borrow().clone();
        let marks = self.watermarks();
        let written = report.as_ref().map(|r| r.written.max(marks.received));
        let mut own =
            BackupStatus::measure(&self.node.name, fed_by, written, Some(marks), &self.journal);
        own.failover_loss_seconds = match &report {
            _ if !marks.is_whole => None,
            Some(report) if report.written <= marks.received => Some(report.uncaptured_seconds),
            Some(report) => report.loss_seconds,
            None => self
                .parted
                .lock()
                .map(|(at, seconds)| seconds + at.elapsed().as_secs_f64()),
        };
        let mut backups = vec![own];
        let mut problems = self.problems.list();
        if let Some(report) = report {
            backups.extend(report.other_backups);
            problems.extend(report.problems);
        }
        GroupStatus {
            name: self.settings.name.clone(),
            reader: self.journal.read_method(),
            journal_bytes: self.journal.extent().bytes,
            last_entry: written.unwrap_or(marks.received),
            open_cycles: self.open_cycles(),
            backups,
            problems,
        }
    }

    pub(crate) fn is_in_touch(&self) -> bool {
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

    pub(crate) async fn stop(&self) -> Result<(), Error> {
        self.halt.set(Wish::Stop);
        self.lanes.iter().for_each(|lane| lane.roster.close());
        self.until_obeyed(Wish::Stop).await;
        Ok(block_in_place(|| self.journal.sync_marks())?)
    }

    async fn until_obeyed(&self, wish: Wish) {
        let mut lanes = self.published.subscribe();
        let _ = lanes
            .wait_for(|all| all.iter().all(|lane| lane.obeyed == wish))
            .await;
    }

    fn publish(&self, index: usize, change: impl FnOnce(&mut Published)) {
        self.published.send_if_modified(|lanes| {
            let before = lanes[index].clone();
            change(&mut lanes[index]);
            lanes[index] != before
        });
    }

    fn open_cycles(&self) -> Vec<OpenCycle> {
        let lanes = self.published.borrow();
        lanes
            .iter()
            .flat_map(|lane| lane.open_cycles.clone())
            .collect()
    }

    /// Lets the journal drop what no store needs.
    fn release(&self) -> Result<(), Error> {
        let others = (self.settings.backups.len() > 1).then(|| *self.shipped.lock());
        if let Some(slowest) = self.followers.lock().values().copied().chain(others).min() {
            self.journal.keep_after(slowest);
        }
        Ok(self.journal.release(self.watermarks().needed_after)?)
    }

    fn watermarks(&self) -> Watermarks {
        let lanes = self.published.borrow();
        let least =
            |mark: fn(&Published) -> Sequence| lanes.iter().map(mark).min().unwrap_or_default();
        let applied = least(|lane| lane.applied);
        let needed_after = least(|lane| lane.needed_after);
        Watermarks {
            received: self.journal.extent().durable.max(applied),
            is_whole: lanes.iter().all(|lane| lane.is_whole),
            entries_per_second: lanes
                .iter()
                .filter_map(|lane| lane.entries_per_second)
                .min(),
            // Read after the position: an object is held before apply gets past it.
            is_settled: self.lanes.iter().all(|lane| lane.roster.is_settled())
                && !lanes.iter().any(|lane| lane.is_adopting),
            applied,
            needed_after,
        }
    }

    fn remember(&self, change: impl FnOnce(&mut Remembered)) -> Result<(), Error> {
        let mut remembered = self.remembered.lock();
        let mut changed = remembered.clone();
        change(&mut changed);
        if changed != *remembered {
            state_file::save(&state_path(&self.settings), &changed)?;
            *remembered = changed;
        }
        Ok(())
    }

    fn show_paused(&self, paused: bool) {
        if paused {
            let message = "apply is paused, and receiving goes on; run `twinlog resume` on";
            self.paused.raise(format!("{message} {}", self.node.name));
        } else {
            self.paused.clear();
        }
        self.halt.set(if paused { Wish::Pause } else { Wish::Run });
    }

    fn report_damage(&self, damage: &Damage) {
        *self.first_lost.lock() = Some(damage.first_lost);
        self.damaged.raise(format!(
            "{damage}. What follows it is fetched from the primary again; check this node's disk"
        ));
    }
}

fn state_path(settings: &GroupSettings) -> PathBuf {
    settings.directory.join(crate::lineage::BACKUP_FILE)
}

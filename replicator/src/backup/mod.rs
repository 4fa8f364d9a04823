//! A group on a backup: one task receives the journal, and a thread for each store applies it.

mod applier;
mod cursor;
mod receiver;
mod schedule;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::block_in_place;
use twinlog_journal::{Damage, Journal, Sequence};

pub use self::cursor::Backlog;
use crate::halt::Wish;
use crate::history::{History, Tip};
use crate::status::Watermarks;
use crate::wire::{Connection, Hello, LinkError, Message, Purpose, Refusal, Report, Welcome};
use crate::{Alarm, BackupStatus, Code, Error, GroupSettings, GroupStatus, Halt, Node};
use crate::{OpenCycle, Problems, Replica, journal_directory, state_file};

const WAIT_RETRY: Duration = Duration::from_millis(100);

/// What a backup remembers across restarts.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Remembered {
    /// The primary's, as last heard.
    history: History,
    paused: bool,
}

/// The stream from the primary.
#[derive(Clone, Default)]
struct Link {
    /// Present while connected.
    report: Option<Report>,
    /// Receiving waits for room in the journal.
    journal_full: bool,
    /// It has done so for too long to be flow control.
    journal_stuck: bool,
}

/// What one store's applier has published.
#[derive(Clone, Default, PartialEq)]
struct Lane {
    applied: Sequence,
    needed_after: Sequence,
    is_whole: bool,
    open_cycles: Vec<OpenCycle>,
    /// The wish that it has got round to.
    obeyed: Wish,
}

pub struct Backup {
    pub(crate) settings: GroupSettings,
    node: Arc<Node>,
    journal: Arc<Journal>,
    remembered: Mutex<Remembered>,
    link: watch::Sender<Link>,
    lanes: watch::Sender<Vec<Lane>>,
    halt: Halt,
    problems: Problems,
    paused: Alarm,
    damaged: Alarm,
    /// The damage is mended once this entry is applied.
    first_lost: Mutex<Option<Sequence>>,
}

impl Backup {
    /// Opens the journal and starts to receive and apply. Blocks, and must be called within a
    /// runtime.
    pub fn start(
        node: Arc<Node>,
        settings: GroupSettings,
        open_replicas: impl FnOnce(&Halt, &Problems) -> Result<Vec<Box<dyn Replica>>, Error>,
    ) -> Result<Arc<Self>, Error> {
        let directory = journal_directory(&settings.directory);
        let (journal, damage) = Journal::open(&directory, settings.journal_limit_bytes)?;
        let remembered: Remembered = state_file::load(&state_path(&settings))?.unwrap_or_default();
        let (halt, problems) = (Halt::default(), Problems::new(&node.name, &settings.name));
        let replicas = open_replicas(&halt, &problems)?;
        let lanes = replicas.iter().map(|replica| Lane {
            applied: replica.applied(),
            needed_after: replica.needed_after(),
            ..Lane::default()
        });
        let paused = remembered.paused;
        let backup = Arc::new(Self {
            remembered: Mutex::new(remembered),
            link: watch::Sender::default(),
            lanes: watch::Sender::new(lanes.collect()),
            paused: problems.alarm(Code::Paused),
            damaged: problems.alarm(Code::JournalDamaged),
            first_lost: None.into(),
            settings,
            node,
            journal,
            halt,
            problems,
        });
        backup.show_paused(paused);
        if let Some(damage) = damage {
            backup.report_damage(&damage);
        }
        receiver::spawn(Arc::clone(&backup));
        for (lane, replica) in replicas.into_iter().enumerate() {
            applier::spawn(Arc::clone(&backup), lane, replica);
        }
        Ok(backup)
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
        let report = self.link.borrow().report.clone();
        let marks = self.watermarks();
        let written = report.as_ref().map(|r| r.written.max(marks.received));
        let (name, connected) = (&self.node.name, report.is_some());
        let own = BackupStatus::measure(name, connected, written, Some(marks), &self.journal);
        let (mut backups, mut problems) = (vec![own], self.problems.list());
        if let Some(report) = report {
            backups.extend(report.other_backups);
            problems.extend(report.problems);
        }
        GroupStatus {
            name: self.settings.name.clone(),
            reader: self.journal.read_method(),
            journal_bytes: self.journal.extent().bytes,
            open_cycles: self.open_cycles(),
            backups,
            problems,
        }
    }

    /// Only the primary knows what has been written, so it does the waiting.
    pub(crate) async fn wait(&self) {
        loop {
            if let Ok((mut connection, _)) = self.call(Purpose::Wait).await
                && let Ok(Message::Waited) = connection.receive().await
            {
                return;
            }
            tokio::time::sleep(WAIT_RETRY).await;
        }
    }

    pub(crate) async fn stop(&self) -> Result<(), Error> {
        self.halt.set(Wish::Stop);
        self.until_obeyed(Wish::Stop).await;
        Ok(block_in_place(|| self.journal.sync_marks())?)
    }

    async fn until_obeyed(&self, wish: Wish) {
        let mut lanes = self.lanes.subscribe();
        let _ = lanes
            .wait_for(|all| all.iter().all(|lane| lane.obeyed == wish))
            .await;
    }

    fn update_lane(&self, index: usize, change: impl FnOnce(&mut Lane)) {
        self.lanes.send_if_modified(|lanes| {
            let before = lanes[index].clone();
            change(&mut lanes[index]);
            lanes[index] != before
        });
    }

    fn open_cycles(&self) -> Vec<OpenCycle> {
        let lanes = self.lanes.borrow();
        lanes
            .iter()
            .flat_map(|lane| lane.open_cycles.clone())
            .collect()
    }

    /// Lets the journal drop what no store needs.
    fn release(&self) -> Result<(), Error> {
        Ok(self.journal.release(self.watermarks().needed_after)?)
    }

    /// Dials the primary, which checks that this node is on its history.
    async fn call(&self, purpose: Purpose) -> Result<(Connection, Welcome), Error> {
        let mut connection = Connection::dial(&self.node.primary_address, &self.node.key).await?;
        let hello = Hello {
            node: self.node.name.clone(),
            group: self.settings.name.clone(),
            purpose,
            config_digest: self.node.config_digest,
            tip: self.tip()?,
        };
        connection.send(&Message::Hello(hello)).await?;
        match connection.receive().await? {
            Message::Welcome(welcome) => Ok((connection, welcome)),
            _ => Err(LinkError::Unexpected.into()),
        }
    }

    /// Entries of unknown origin cannot be shown to be the primary's.
    fn tip(&self) -> Result<Option<Tip>, Error> {
        let received = self.watermarks().received;
        match self.remembered.lock().history.tip(received) {
            None if received > Sequence::NONE => Err(LinkError::Refused(Refusal::Diverged).into()),
            tip => Ok(tip),
        }
    }

    fn watermarks(&self) -> Watermarks {
        let lanes = self.lanes.borrow();
        let least = |mark: fn(&Lane) -> Sequence| lanes.iter().map(mark).min().unwrap_or_default();
        let (applied, needed_after) = (least(|lane| lane.applied), least(|lane| lane.needed_after));
        Watermarks {
            received: self.journal.extent().durable.max(applied),
            is_whole: lanes.iter().all(|lane| lane.is_whole),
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
    settings.directory.join("backup.state")
}

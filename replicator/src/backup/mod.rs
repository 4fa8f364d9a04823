//! A group on a backup: one task receives the journal, and one thread applies it.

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
use crate::{Problems, Replica, journal_directory, state_file};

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
}

pub struct Backup {
    pub(crate) settings: GroupSettings,
    node: Arc<Node>,
    journal: Arc<Journal>,
    remembered: Mutex<Remembered>,
    link: watch::Sender<Link>,
    applied: watch::Sender<Sequence>,
    halt: Halt,
    /// The wish that the applier has got round to.
    obeyed: watch::Sender<Wish>,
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
        open_replica: impl FnOnce(&Halt, &Problems) -> Result<Box<dyn Replica>, Error>,
    ) -> Result<Arc<Self>, Error> {
        let directory = journal_directory(&settings.directory);
        let (journal, damage) = Journal::open(&directory, settings.journal_limit_bytes)?;
        let remembered: Remembered = state_file::load(&state_path(&settings))?.unwrap_or_default();
        let (halt, problems) = (Halt::default(), Problems::new(&node.name, &settings.name));
        let replica = open_replica(&halt, &problems)?;
        let paused = remembered.paused;
        let backup = Arc::new(Self {
            remembered: Mutex::new(remembered),
            link: watch::Sender::default(),
            applied: watch::Sender::new(replica.applied()),
            obeyed: watch::Sender::default(),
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
        applier::spawn(Arc::clone(&backup), replica);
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
        let _ = self.obeyed.subscribe().wait_for(|&now| now == wish).await;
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
        let applied = *self.applied.borrow();
        let received = self.journal.extent().durable.max(applied);
        Watermarks { received, applied }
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

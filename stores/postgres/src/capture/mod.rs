//! The primary's side: logical decoding, with open transactions streamed as they grow.
//!
//! A position is confirmed to the server only once the journal durably holds every commit before
//! it. So after any stop a commit may be journaled twice, which a backup notices by its stamp, and
//! is never missed. Where the slot cannot vouch for that, a gap mark has the backups copy anew.

mod dump;
mod pgoutput;
mod publish;
mod read_rows;
mod serve;
mod setup;
mod slot;
mod stream;
mod survey;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use twinlog_journal::{Appender, Stamp, StoreKind};
use twinlog_replicator::{Alarm, Channel, Code, CopySpan, Problems, Source};

use self::slot::Slot;
use self::survey::Survey;
use crate::client::{Connection, Interrupt, Purpose};
use crate::{Error, Target};

const RETRY: Duration = Duration::from_millis(250);
const FAILED_RETRY: Duration = Duration::from_secs(2);
const SURVEY_EVERY: Duration = Duration::from_secs(1);

pub struct CaptureSettings {
    pub target: Target,
    pub group: String,
    /// The group's own directory.
    pub state_directory: PathBuf,
    /// The operator's word that a database which was replaced is the one to replicate.
    pub accept_database: bool,
}

/// How far the stream has got.
#[derive(Default)]
struct Flow {
    is_streaming: bool,
    /// Every commit up to here is in the journal.
    reached: Stamp,
    /// Commits have been journaled since the last survey.
    has_news: bool,
    /// The survey has found that the set-up must be done again.
    is_stale: bool,
}

struct Shared {
    settings: CaptureSettings,
    appender: Arc<Appender>,
    stopping: Arc<AtomicBool>,
    flow: Mutex<Flow>,
    flowed: Condvar,
    survey: Mutex<Survey>,
    /// Held while the publication is being changed.
    publishing: Mutex<()>,
    /// Copies in a row that were given up because a table was truncated.
    overtaken_copies: AtomicU32,
}

pub struct Capture {
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Alarms {
    starting: Alarm,
    down: Alarm,
    failed: Alarm,
    gap: Alarm,
}

impl Capture {
    /// Fails if the server answers and is unfit. One that is down is waited for in the background.
    pub fn start(
        settings: CaptureSettings,
        appender: Arc<Appender>,
        problems: &Problems,
    ) -> Result<Self, Error> {
        let mut slot = Slot::load(&settings)?;
        let shared = Arc::new(Shared {
            stopping: Arc::default(),
            flow: Mutex::default(),
            flowed: Condvar::new(),
            survey: Mutex::new(Survey::new(problems)),
            publishing: Mutex::new(()),
            overtaken_copies: AtomicU32::new(0),
            settings,
            appender,
        });
        match setup::connect_and_check(&shared, &mut slot) {
            Err(error) if !error.is_transient() => return Err(error),
            _ => {}
        }
        let alarms = Alarms {
            starting: problems.alarm(Code::Syncing),
            down: problems.alarm(Code::StoreDown),
            failed: problems.alarm(Code::CaptureFailed),
            gap: problems.alarm(Code::Gap),
        };
        alarms
            .starting
            .update("table capture is starting; it waits for transactions that are open");
        let (streamer, surveyor) = (Arc::clone(&shared), Arc::clone(&shared));
        let threads = vec![
            std::thread::spawn(move || streamer.keep_streaming(slot, &alarms)),
            std::thread::spawn(move || surveyor.keep_surveying()),
        ];
        Ok(Self {
            shared,
            threads: threads.into(),
        })
    }
}

impl Shared {
    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    fn interrupt(&self) -> Interrupt {
        let stopping = Arc::clone(&self.stopping);
        Arc::new(move || stopping.load(Ordering::Relaxed))
    }

    fn connect(&self, purpose: Purpose) -> Result<Connection, Error> {
        Connection::open(&self.settings.target, purpose, &self.interrupt())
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
            let Err(error) = stream::run(self, &mut slot, alarms);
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
            if flow.is_streaming && std::mem::take(&mut flow.has_news) {
                drop(flow);
                if self.survey.lock().run(self).is_err() {
                    self.flow.lock().has_news = true;
                }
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
        let Ok(now) = shared.survey.lock().mark_now(shared) else {
            return false;
        };
        let mut flow = shared.flow.lock();
        shared
            .flowed
            .wait_while(&mut flow, |flow| flow.is_streaming && flow.reached < now);
        flow.reached >= now && !flow.is_stale
    }

    fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, twinlog_replicator::Error> {
        serve::serve_copy(&self.shared, channel)
    }

    /// The slot stays, so that the next start goes on from here.
    fn stop(&self) -> Result<(), twinlog_replicator::Error> {
        self.shared
            .update_flow(|_| self.shared.stopping.store(true, Ordering::Relaxed));
        for thread in self.threads.lock().drain(..) {
            let _ = thread.join();
        }
        Ok(())
    }
}

//! One group's tables on the primary, as the store contract has them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_replicator::{
    CaptureContext, Channel, Code, CopySpan, JournalingCommand, Listed, Pattern, Source,
    StoreCondition, StoreKind,
};

use crate::Error;
use crate::capture::namespace::Namespace;
use crate::capture::slot::Slot;
use crate::capture::state::Shared;
use crate::capture::{Alarms, CaptureSettings, publish, setup, standby};
use crate::client::Purpose;
use crate::error::code;
use crate::resync::primary::serve::serve_copy;
use crate::verify::serve::serve_comparison;

/// One group's part in a database.
pub(crate) struct Capture {
    shared: Arc<Shared>,
    /// With its neighbours'.
    all: Vec<Arc<Shared>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Capture {
    /// One for each group. Fails if the server answers and is unfit. One that is down is waited
    /// for in the background.
    pub(crate) fn start(
        settings: CaptureSettings,
        contexts: &[CaptureContext],
    ) -> Result<Vec<Self>, Error> {
        let all = Shared::open(settings, contexts)?;
        let mut slots = Vec::new();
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
        let start = |((shared, slot), CaptureContext { problems, .. }): (
            (&Arc<Shared>, Slot),
            &CaptureContext,
        )| {
            let alarms = Alarms {
                starting: problems.alarm(Code::Syncing),
                down: problems.alarm(Code::StoreDown),
                failed: problems.alarm(Code::CaptureFailed),
                gap: problems.alarm(Code::Gap),
            };
            alarms
                .starting
                .update("table capture is starting; it waits for transactions that are open");
            let streamer = Arc::clone(shared);
            let surveyor = Arc::clone(shared);
            let mut threads = vec![
                std::thread::spawn(move || streamer.keep_streaming(slot, &alarms)),
                std::thread::spawn(move || surveyor.keep_surveying()),
            ];
            if let Some(sync_acks) = shared.sync_acks.clone() {
                let shared = Arc::clone(shared);
                let alarm = problems.alarm(Code::SyncDegraded);
                threads.push(std::thread::spawn(move || {
                    standby::keep(&shared, &sync_acks, &alarm)
                }));
            }
            Self {
                shared: Arc::clone(shared),
                all: all.clone(),
                threads: threads.into(),
            }
        };
        Ok(all.iter().zip(slots).zip(contexts).map(start).collect())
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
                .sync_acks
                .as_ref()
                .is_none_or(|sync_acks| sync_acks.is_degraded());
        matches!(settled, Ok(true)) && !flow.is_stale && is_armed
    }

    fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, twinlog_replicator::Error> {
        serve_copy(&self.shared, channel)
    }

    fn serve_comparison(&self, channel: &mut Channel) -> Result<(), twinlog_replicator::Error> {
        Ok(serve_comparison(&self.shared, channel)?)
    }

    fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<Listed>, twinlog_replicator::Error> {
        self.shared.require_streaming()?;
        let namespace = Namespace::read(
            self.shared.rules(),
            &mut self.shared.connect(Purpose::Queries)?,
        )?;
        Ok(namespace.listed(pattern))
    }

    fn execute(&self, order: &JournalingCommand) -> Result<Vec<Listed>, twinlog_replicator::Error> {
        self.shared.require_streaming()?;
        let changed = publish::execute(&self.shared, order)?;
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
            .and_then(|mut connection| {
                shared.follow_fence(&mut connection)?;
                // Only now, so that the application does not wait for it.
                setup::unlog_own_tables(&mut connection)
            });
        // Each new connection tries again.
        Ok(followed.inspect_err(|_| shared.update_flow(|flow| flow.is_stale = true))?)
    }

    fn expect_restart(&self) {
        self.shared.flow.lock().awaits_restart = true;
    }

    /// The slot stays, so that the next start goes on from here.
    fn stop(&self) -> Result<(), twinlog_replicator::Error> {
        self.shared.begin_stop();
        if let Some(mut survey) = self.shared.survey.try_lock() {
            survey.wake_stream();
        }
        for thread in self.threads.lock().drain(..) {
            let _ = thread.join();
        }
        Ok(())
    }
}

//! One group's tables on the primary, as the store contract has them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use twinlog_replicator::{
    CaptureContext, Channel, CopySpan, JournalingCommand, Listed, Pattern, Source, StoreCondition,
    StoreKind, SyncAcks,
};

use crate::capture::namespace::Namespace;
use crate::capture::slot::Slot;
use crate::capture::state::Capture;
use crate::capture::{publish, setup};
use crate::client::Purpose;
use crate::error::code;
use crate::resync::primary::serve::serve_copy;
use crate::verify::serve::serve_comparison;
use crate::{Error, Result, StoreResult};

pub(crate) struct TableSource {
    capture: Arc<Capture>,
    /// Every group on the database, with this one.
    all: Vec<Arc<Capture>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl TableSource {
    /// One for each group. Fails if the server answers and is unfit. One that is down is waited
    /// for in the background.
    ///
    /// A node that `was_promoted` serves the application even if its server is unfit for capture.
    pub(crate) fn start(
        all: Vec<Arc<Capture>>,
        contexts: &[CaptureContext],
        was_promoted: bool,
    ) -> Result<Vec<Box<dyn Source>>> {
        let mut slots = Vec::new();
        for capture in &all {
            let mut slot = Slot::load(capture)?;
            match setup::connect(capture, &mut slot) {
                Ok((connection, _)) if was_promoted => {
                    *capture.fence_session.lock() = Some(connection)
                }
                Err(error) if !error.is_transient() && !was_promoted => return Err(error),
                _ => {}
            }
            slots.push(slot);
        }
        let mut sources = Vec::<Box<dyn Source>>::new();
        for ((capture, slot), context) in all.iter().zip(slots).zip(contexts) {
            sources.push(Box::new(Self {
                threads: capture.spawn(slot, &context.problems).into(),
                capture: Arc::clone(capture),
                all: all.clone(),
            }));
        }
        Ok(sources)
    }
}

impl Source for TableSource {
    fn kind(&self) -> StoreKind {
        StoreKind::Tables
    }

    fn settle(&self) -> bool {
        let capture = &*self.capture;
        if !capture.flow.lock().is_streaming {
            return false;
        }
        let settled = capture.poller.lock().settle(capture);
        let flow = capture.flow.lock();
        let is_armed = flow.is_standby
            || capture
                .sync_acks
                .as_deref()
                .is_none_or(SyncAcks::is_degraded);
        matches!(settled, Ok(true)) && !flow.is_stale && is_armed
    }

    fn serve_copy(&self, channel: &mut Channel) -> StoreResult<CopySpan> {
        serve_copy(&self.capture, channel)
    }

    fn serve_comparison(&self, channel: &mut Channel) -> StoreResult<()> {
        Ok(serve_comparison(&self.capture, channel)?)
    }

    fn objects(&self, pattern: Option<&Pattern>) -> StoreResult<Vec<Listed>> {
        self.capture.require_streaming()?;
        let mut connection = self.capture.connect(Purpose::Queries)?;
        Ok(Namespace::read(self.capture.rules(), &mut connection)?.listed(pattern))
    }

    fn execute(&self, order: &JournalingCommand) -> StoreResult<Vec<Listed>> {
        self.capture.require_streaming()?;
        let changed = publish::execute(&self.capture, order)?;
        if !order.dry_run && !changed.is_empty() {
            // The groups that have lost a table say so before the one that has gained it.
            for other in &self.all {
                if other.group != self.capture.group {
                    other.poll_catalog();
                }
            }
            self.capture.poll_catalog();
        }
        Ok(changed)
    }

    fn condition(&self) -> StoreCondition {
        use std::io::ErrorKind::{ConnectionRefused, NotFound};
        match self.capture.connect(Purpose::Queries) {
            Ok(mut connection) => {
                match setup::require_same_database(&self.capture, &mut connection) {
                    Ok(_) => StoreCondition::Working,
                    Err(_) => StoreCondition::Failed,
                }
            }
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

    fn set_fenced(&self, is_fenced: bool) -> StoreResult<()> {
        let capture = &*self.capture;
        let wanted = &capture.database.is_fenced;
        wanted.store(is_fenced, Ordering::Relaxed);
        if is_fenced {
            // A backup's fence does not stop `setval`, so a switchover states every sequence anew.
            capture.sequences.lock().restate();
        }
        let fence_session = capture.fence_session.lock().take();
        let followed = fence_session
            .map_or_else(|| capture.connect(Purpose::Queries), Ok)
            .and_then(|mut connection| {
                capture.follow_fence(&mut connection)?;
                // Only now, so that the application does not wait for it.
                setup::unlog_own_tables(&mut connection)
            });
        // Each new connection tries again.
        Ok(followed.inspect_err(|_| capture.update_flow(|flow| flow.is_stale = true))?)
    }

    fn expect_restart(&self) {
        self.capture.flow.lock().awaits_restart = true;
    }

    /// The slot stays, so that the next start goes on from here.
    fn stop(&self) -> StoreResult<()> {
        self.capture.begin_stop();
        if let Some(mut poller) = self.capture.poller.try_lock() {
            poller.wake_stream();
        }
        for thread in self.threads.lock().drain(..) {
            let _ = thread.join();
        }
        Ok(())
    }
}

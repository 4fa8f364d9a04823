//! One store's applier, as the other threads see it. All of these calls block.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use twinlog_journal::Sequence;

use super::Backlog;
use super::hold::{Hold, HoldRequest, When};
use crate::ship::Uplink;
use crate::status::{ApplyStatus, Blocked};
use crate::wire::{self, Changed, LinkError, Purpose};
use crate::{
    AfterCheckpoint, Cancel, CaptureMode, Channel, Error, EventLog, JournalingCommand, Listed,
    Node, Salvage, StoreKind, SyncStates,
};

/// How often a caller that waits looks whether that is still of use.
pub(super) const RECHECK: Duration = Duration::from_millis(100);
/// How long a command waits for a copy of the whole store, or for a daemon that is just starting.
const BUSY_TIMEOUT: Duration = Duration::from_secs(3);
/// The primary cannot say what it has written while a process bypasses its capture.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

/// All that an applier can be told.
pub(crate) enum Message {
    Hold(HoldRequest),
    /// It is to apply and record every entry up to here, whatever `apply_every` says.
    Hurry(Sequence),
    /// The sync states have work for it.
    Wake,
}

/// What an applier and the other threads both have.
pub(crate) struct Shared {
    pub(crate) kind: StoreKind,
    /// Its place among the group's statuses.
    pub(crate) index: usize,
    pub(crate) states: Arc<SyncStates>,
    pub(crate) salvage: Arc<Salvage>,
    pub(crate) event_log: Arc<EventLog>,
    pub(crate) cancel: Cancel,
    pub(crate) runtime: Handle,
    pub(crate) inbox: mpsc::UnboundedSender<Message>,
    pub(crate) uplink: Arc<Uplink>,
}

impl Shared {
    pub(super) fn status<T>(&self, look: impl FnOnce(&ApplyStatus) -> T) -> T {
        look(&self.uplink.statuses.borrow()[self.index])
    }

    pub(super) fn publish(&self, change: impl FnOnce(&mut ApplyStatus)) {
        self.uplink.statuses.send_if_modified(|all| {
            let before = all[self.index].clone();
            change(&mut all[self.index]);
            all[self.index] != before
        });
    }

    pub(super) fn backlog(&self) -> Backlog {
        Backlog::new(&self.uplink.journal, &self.uplink.lookahead, self.kind)
    }

    /// Gives up at a pause or a stop.
    pub(super) fn block_on<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.runtime.block_on(self.cancel.guard(work))
    }

    /// A resync counts from its request, though the applier may have yet to see that.
    pub(super) fn blocked(&self) -> Option<Blocked> {
        // Read before the status, which says `Copying` by the time that the request ends.
        let is_forced = self.states.is_store_resync_forced();
        let is_requested = self.states.store_resync().is_some();
        match self.status(|status| status.blocked.clone()) {
            Some(Blocked::Guarded(_)) if is_forced => Some(Blocked::Copying),
            None if is_requested => Some(Blocked::Copying),
            blocked => blocked,
        }
    }

    pub(super) fn require_flowing(&self) -> Result<(), Error> {
        self.cancel.check()?;
        match self.blocked() {
            Some(Blocked::Guarded(reason)) => Err(Error::Guarded(reason)),
            Some(Blocked::Failed(reason)) => Err(Error::Unavailable(reason)),
            _ if !self.uplink.is_connected() => Err(LinkError::Absent.into()),
            Some(Blocked::Copying) => Err(Error::Busy(format!(
                "all {} are being copied",
                self.kind.objects()
            ))),
            None if self.is_in_earlier_epoch() => Err(Error::Busy(
                "the last primary's entries are still being applied".into(),
            )),
            None => Ok(()),
        }
    }

    /// Its objects may then have other ids than the primary's.
    fn is_in_earlier_epoch(&self) -> bool {
        let start = self
            .uplink
            .state
            .lock()
            .history
            .start_of(self.uplink.node.epoch.number);
        start.is_some_and(|start| {
            start > Sequence(1) && self.status(|status| status.applied) < start
        })
    }
}

#[derive(Clone)]
pub struct StoreApplier(pub(crate) Arc<Shared>);

impl StoreApplier {
    pub fn kind(&self) -> StoreKind {
        self.0.kind
    }

    pub fn states(&self) -> &Arc<SyncStates> {
        &self.0.states
    }

    pub fn group(&self) -> &str {
        &self.0.uplink.settings.name
    }

    pub fn node(&self) -> &Node {
        &self.0.uplink.node
    }

    pub fn event_log(&self) -> &EventLog {
        &self.0.event_log
    }

    pub fn capture(&self) -> CaptureMode {
        self.0.uplink.settings.capture
    }

    pub fn is_throttled(&self) -> bool {
        self.0.uplink.settings.copy_bytes_per_second.is_some()
    }

    pub fn is_stopping(&self) -> bool {
        self.0.cancel.is_stopping()
    }

    pub fn is_consistent(&self) -> bool {
        self.0.status(|status| status.is_consistent)
    }

    /// Whether it has a copy, with no object left out of that.
    pub fn is_whole(&self) -> bool {
        self.is_consistent() && self.states().is_empty()
    }

    /// With `apply_every`, the number of rounds so far.
    pub fn rounds(&self) -> Option<u64> {
        let every = self.0.uplink.settings.apply_every;
        every.map(|_| self.0.status(|status| status.rounds))
    }

    /// Fails unless entries are arriving and being applied.
    pub fn require_flowing(&self) -> Result<(), Error> {
        self.0.require_flowing()
    }

    /// An applier that has stopped needs no message.
    pub(super) fn tell(&self, message: Message) {
        let _ = self.0.inbox.send(message);
    }

    /// Holds apply between two frames. It never waits for a copy of the whole store.
    pub fn hold(&self) -> Result<Hold, Error> {
        self.hold_after(Sequence::NONE)
    }

    /// As `hold`, once every entry up to `end` is applied, whatever `apply_every` says.
    pub fn hold_after(&self, end: Sequence) -> Result<Hold, Error> {
        self.require_flowing()?;
        self.request_hold(When::After(end), RECHECK)
    }

    /// As `hold`, but also while apply is paused, has failed, or waits for the primary.
    pub(super) fn hold_at_any_time(&self) -> Result<Hold, Error> {
        self.request_hold(When::AnyTime, BUSY_TIMEOUT)
    }

    /// It gives up if apply is not flowing at the end of an `interval`.
    pub(super) fn request_hold(&self, when: When, interval: Duration) -> Result<Hold, Error> {
        self.request_hold_while(when, interval, || self.require_flowing())
    }

    pub(super) fn request_hold_while(
        &self,
        when: When,
        interval: Duration,
        check: impl Fn() -> Result<(), Error>,
    ) -> Result<Hold, Error> {
        let (grant, mut granted) = oneshot::channel();
        self.tell(Message::Hold(HoldRequest { when, grant }));
        self.0.runtime.block_on(async {
            loop {
                match timeout(interval, &mut granted).await {
                    Ok(hold) => return hold.map_err(|_stopped| Error::Cancelled),
                    Err(_late) => check()?,
                }
            }
        })
    }

    fn call(&self, purpose: Purpose) -> Result<Channel, Error> {
        let (connection, ..) = self.0.block_on(self.0.uplink.call(purpose))?;
        let rate = self.0.uplink.settings.copy_bytes_per_second;
        Ok(Channel::new(connection, self.0.cancel.clone(), rate))
    }

    /// A line to [`Source::serve_comparison`](crate::Source::serve_comparison).
    pub fn compare(&self) -> Result<Channel, Error> {
        self.call(Purpose::Compare(self.kind()))
    }

    /// Has the primary change what is journaled.
    pub fn change_journaling(&self, command: &JournalingCommand) -> Result<Vec<Listed>, Error> {
        let mut channel = self.call(Purpose::Journaling(self.kind()))?;
        let mut changed = Vec::new();
        channel.send(command)?;
        loop {
            match channel.receive()? {
                Changed(part) if part.is_empty() => return Ok(changed),
                Changed(part) => changed.extend(part.into_owned()),
            }
        }
    }

    /// An entry that follows every change made before the call, as far as the primary can tell.
    pub(crate) fn settled(&self) -> Result<Sequence, Error> {
        let uplink = &self.0.uplink;
        let settling = async {
            match uplink.call(Purpose::Settle).await?.0.receive().await? {
                wire::Message::Settled(barrier) => Ok(barrier),
                _ => Err(Channel::unexpected()),
            }
        };
        let settled = self
            .0
            .runtime
            .block_on(async { timeout(SETTLE_TIMEOUT, settling).await });
        settled.unwrap_or(Ok(uplink.journal.extent().durable))
    }

    /// Applies every change that was made before the call.
    pub fn catch_up(&self) -> Result<(), Error> {
        self.0.cancel.check()?;
        let end = self.settled()?;
        self.retrying(|| {
            self.hold_after(end)?
                .checkpoint(AfterCheckpoint::MoreChanges)
        })
    }

    /// As `catch_up`, unless that would have a snapshot taken.
    pub fn catch_up_on_journal(&self) -> Result<(), Error> {
        match self.capture() {
            CaptureMode::Journal => self.catch_up(),
            CaptureMode::Snapshot { .. } => Ok(()),
        }
    }

    /// Repeats `work` while it is merely put off, as by a copy of the whole store.
    pub fn retrying<T>(&self, mut work: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        let mut unreachable_since = None;
        loop {
            match work() {
                Err(Error::Busy(_)) => unreachable_since = None,
                // It may be that a daemon is just starting.
                Err(error)
                    if error.is_unreachable()
                        && unreachable_since.get_or_insert_with(Instant::now).elapsed()
                            < BUSY_TIMEOUT => {}
                done => return done,
            }
            std::thread::sleep(RECHECK);
        }
    }
}

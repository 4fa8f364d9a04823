//! The applier while it copies the whole store, which is also the initial sync.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use twinlog_journal::{Error as JournalError, Timestamp};

use super::Shared;
use super::machine::{Applier, State, Wait};
use crate::status::Blocked;
use crate::wire::{Channel, LinkError, Message, Purpose};
use crate::{Alarm, Code, CopySpan, DeleteGuard, Error, EventKind};

/// How long the receiver may take to find that the journal has room again.
const ROOM_NOTICED: Duration = Duration::from_millis(500);
/// A copy that is refused has cost as much as one that is made, so the next waits this many times as long.
const WAIT_PER_REFUSAL: u32 = 10;

impl Applier {
    pub(super) fn begin_resync(&mut self, guard: DeleteGuard) {
        self.shared.states.note_store_resync(guard);
        self.state = State::Resyncing;
        self.resync_after = None;
        self.publish(|status| {
            status.blocked = Some(Blocked::Copying);
            status.is_adopting = false;
            status.is_gated = false;
        });
        if !self.is_routine_copy() {
            let node = &self.shared.uplink.node;
            self.syncing.raise(format!(
                "{} needs a copy of {} from {}; `twinlog wait` returns when it has that",
                node.name,
                self.shared.kind.objects(),
                node.primary.name
            ));
        }
    }

    /// A snapshot after the first is no news.
    fn is_routine_copy(&mut self) -> bool {
        !self.shared.uplink.settings.capture.journals_changes() && self.replica().is_consistent()
    }

    pub(super) fn resync(&mut self) -> Result<Wait, Error> {
        let needs_primary = !self.shared.uplink.is_connected();
        self.publish(|status| {
            status.open_cycles.clear();
            status.needs_primary = needs_primary;
        });
        if needs_primary {
            return Ok(Wait::Link);
        }
        let began = Instant::now();
        let is_routine = self.is_routine_copy();
        let copied = self.copy(is_routine);
        self.shared.states.hide_store_copy();
        self.is_down_for_copy = matches!(copied, Err(Error::Unavailable(_)));
        if !self.is_down_for_copy {
            self.down.clear();
        }
        match copied {
            Ok(true) => {
                if !is_routine && !self.shared.states.is_copying_store() {
                    self.record_store_copy(began.elapsed());
                }
                return Ok(Wait::Nothing);
            }
            Ok(false) => self.syncing.raise(
                "the journal was broken or full during a copy, so what changed is copied again; \
                 if this repeats, raise journal_limit"
                    .into(),
            ),
            Err(error @ Error::Link(LinkError::Failed(_))) => {
                (self.failed).raise(format!("the primary cannot serve a copy: {error}"));
            }
            // The receiver reports a lost link, and a store whatever keeps it busy.
            Err(Error::Link(_) | Error::Busy(_) | Error::Cancelled) => {}
            Err(error @ Error::Guarded(_)) => {
                self.publish(|status| status.is_adopting = false);
                self.retry = self.retry.max(began.elapsed() * WAIT_PER_REFUSAL);
                // This backup may have the only good copy, so a restart must leave it able to take over.
                self.shared.states.forget_stored_resync()?;
                return Err(error);
            }
            Err(error) => return Err(error),
        }
        Ok(self.back_off())
    }

    pub(super) fn record_store_copy(&self, took: Duration) {
        let objects = self.shared.kind.objects();
        let seconds = took.as_secs_f64();
        let summary = format!("copied all {objects} that differed, in {seconds:.1} s");
        self.shared.event_log.record(EventKind::Copy, summary, []);
    }

    /// A copy is adopted only once this node's own journal can make it exact. From then on the
    /// primary is not needed. False if the journal cannot.
    fn copy(&mut self, is_routine: bool) -> Result<bool, Error> {
        let fetched = self.fetch(is_routine);
        self.publish(|status| status.awaits_span = false);
        let (span, began) = match fetched {
            Err(Error::Journal(JournalError::Full)) => return Ok(false),
            fetched => fetched?,
        };
        let backlog = self.shared.backlog().up_to(span.end);
        if backlog.scan(span.as_of, |_, _| Ok(ControlFlow::Continue(())))? < span.end {
            return Ok(false);
        }
        self.publish(|status| status.is_adopting = true);
        self.replica().adopt(span.as_of)?;
        self.state = State::Recovering;
        self.publish(|status| status.blocked = Some(Blocked::Copying));
        self.shared.states.end_store_resync()?;
        let uplink = &self.shared.uplink;
        if !uplink.settings.capture.journals_changes() {
            uplink
                .lookahead
                .note_snapshot(self.shared.kind, span.as_of, began)?;
        }
        Ok(true)
    }

    /// Also returns when the primary began the copy.
    fn fetch(&mut self, is_routine: bool) -> Result<(CopySpan, Timestamp), Error> {
        let shared = &*self.shared;
        let uplink = &shared.uplink;
        // The copy will include all that has been received.
        let received = uplink.journal.extent().durable;
        shared.publish(|status| {
            status.needed_after = received;
            status.awaits_span = shared.kind.facts().copy_awaits_commits;
        });
        uplink.release()?;
        let mut link = uplink.link.subscribe();
        let (connection, welcome, _) = shared.block_on(async {
            tokio::select! {
                biased;
                called = uplink.call(Purpose::Copy(shared.kind)) => called,
                _ = link.wait_for(|link| link.report.is_none()) => Err(LinkError::Absent.into()),
            }
        })?;
        let mut channel = Channel::new(connection, shared.cancel.clone(), None);
        let guard = shared.states.store_resync().unwrap_or(DeleteGuard::On);
        let unseen = Alarm::unseen(Code::Syncing);
        let progress = if is_routine { &unseen } else { &self.syncing };
        let await_span = |span| await_span(shared, span);
        (self.host.replica()).fetch(&mut channel, progress, guard, &await_span)?;
        let mut connection = channel.into_connection();
        match shared.block_on(async { Ok(connection.receive().await?) })? {
            Message::Copied(span) => await_span(span).map(|()| (span, welcome.time)),
            _ => Err(Channel::unexpected()),
        }
    }
}

/// Lets the journal drop what the copy holds, to make room for the rest of its span. The copy has the span's
/// removals too, so it also waits for their consistency point.
fn await_span(shared: &Shared, span: CopySpan) -> Result<(), Error> {
    shared.publish(|status| {
        status.needed_after = span.as_of;
        status.awaits_span = false;
    });
    shared.uplink.release()?;
    let mut extent = shared.uplink.journal.subscribe();
    let mut link = shared.uplink.link.subscribe();
    let stalled = async {
        tokio::time::sleep(ROOM_NOTICED).await;
        match link.wait_for(|link| !link.is_flowing()).await {
            Ok(link) if link.journal_stuck => Error::from(JournalError::Full),
            _ => LinkError::Absent.into(),
        }
    };
    let arrived = async {
        let _ = extent.wait_for(|extent| extent.durable >= span.end).await;
        let lookahead = &shared.uplink.lookahead;
        if !shared.status(|status| status.has_copy) && lookahead.limit(shared.kind) < span.end {
            lookahead.give_way();
        }
        shared.publish(|status| status.is_gated = true);
        lookahead.until_allowed(shared.kind, span.end).await;
    };
    let awaited = shared.block_on(async {
        tokio::select! {
            biased;
            () = arrived => Ok(()),
            reason = stalled => Err(reason),
        }
    });
    shared.publish(|status| status.is_gated = false);
    awaited
}

//! The applier's part in a copy of the whole store.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use twinlog_journal::Error as JournalError;

use super::applier::Applier;
use super::turn::Phase;
use crate::wire::{Channel, LinkError, Message, Purpose};
use crate::{Alarm, Brake, Code, CopySpan, Error, EventKind};

/// How long the receiver may take to find that the journal has room again.
const ROOM_NOTICED: Duration = Duration::from_millis(500);

impl Applier {
    /// A copy is adopted only once this node's own journal can make it exact. From then on the
    /// primary is not needed. False if it must be tried again.
    pub(super) fn resync(&mut self) -> Result<bool, Error> {
        self.update(|published| published.open_cycles.clear());
        let began = Instant::now();
        let is_routine = self.lane.takes_snapshots() && self.lane.is_whole();
        match self.fetch(is_routine) {
            Ok(Some(span)) => {
                self.update(|published| published.is_adopting = true);
                let adopted = self.with_turn(|_, turn| {
                    turn.replica
                        .adopt(span.as_of)
                        .map(|()| turn.phase = Phase::Recover)
                });
                if let Err(Error::Braked(_)) = adopted {
                    self.update(|published| published.is_adopting = false);
                    self.put_off_retry(began.elapsed());
                }
                adopted?;
                self.lane.state().is_forced.store(false, Ordering::Relaxed);
                if !is_routine {
                    let objects = self.lane.kind().objects();
                    let seconds = began.elapsed().as_secs_f64();
                    let summary = format!("copied all {objects} that differed, in {seconds:.1} s");
                    self.lane.chronicle().record(EventKind::Copy, summary, []);
                }
                return Ok(true);
            }
            Ok(None) | Err(Error::Journal(JournalError::Full)) => self.syncing.raise(
                "the journal was broken or full during a copy, so what changed is copied again; \
                 if this repeats, raise journal_limit"
                    .into(),
            ),
            Err(error @ Error::Link(LinkError::Failed(_))) => self
                .failed
                .raise(format!("the primary cannot serve a copy: {error}")),
            // The receiver reports a lost link.
            Err(Error::Link(_) | Error::Halted) => {}
            Err(error @ Error::Braked(_)) => {
                self.put_off_retry(began.elapsed());
                return Err(error);
            }
            Err(error) => return Err(error),
        }
        Ok(false)
    }

    fn fetch(&mut self, is_routine: bool) -> Result<Option<CopySpan>, Error> {
        let backup = Arc::clone(&self.backup);
        let mut link = backup.link.subscribe();
        let needs_primary = &self.lane.state().needs_primary;
        needs_primary.store(true, Ordering::Relaxed);
        let linked =
            self.wait_for(async { drop(link.wait_for(|link| link.report.is_some()).await) });
        needs_primary.store(false, Ordering::Relaxed);
        linked?;
        // The copy will include all that has been received.
        let received = backup.journal.extent().durable;
        self.update(|published| published.needed_after = received);
        backup.release()?;

        let (connection, ..) = self.wait_for(backup.call(Purpose::Copy(self.lane.kind())))??;
        let mut channel = Channel::new(connection, backup.halt.clone(), None);
        let is_forced = self.lane.state().is_forced.load(Ordering::Relaxed);
        let brake = if is_forced { Brake::Off } else { self.brake };
        let unseen = Alarm::unseen(Code::Syncing);
        self.with_turn(|applier, turn| {
            let progress = if is_routine {
                &unseen
            } else {
                &applier.syncing
            };
            let await_span = |span| applier.await_span(span);
            turn.replica
                .fetch(&mut channel, progress, brake, &await_span)
        })?;
        let Message::Copied(span) = self.wait_for(channel.into_connection().receive())?? else {
            return Err(LinkError::Unexpected.into());
        };
        self.await_span(span)?;
        let backlog = self.backlog().up_to(span.end);
        let reached = backlog.scan(span.as_of, |_, _| Ok(ControlFlow::Continue(())))?;
        Ok((reached >= span.end).then_some(span))
    }

    /// Lets the journal drop what the copy holds, to make room for the rest of its span.
    fn await_span(&self, span: CopySpan) -> Result<(), Error> {
        let backup = &self.backup;
        self.update(|published| published.needed_after = span.as_of);
        backup.release()?;
        let mut extent = backup.journal.subscribe();
        let mut link = backup.link.subscribe();
        let stalled = async {
            tokio::time::sleep(ROOM_NOTICED).await;
            match link.wait_for(|link| !link.is_flowing()).await {
                Ok(link) if link.journal_stuck => Error::from(JournalError::Full),
                _ => LinkError::Absent.into(),
            }
        };
        self.wait_for(async {
            tokio::select! {
                biased;
                _ = extent.wait_for(|extent| extent.durable >= span.end) => Ok(()),
                reason = stalled => Err(reason),
            }
        })?
    }
}

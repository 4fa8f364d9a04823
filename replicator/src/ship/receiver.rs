//! Keeps a stream from the primary open, and stores its frames in this node's journal.

use std::convert::Infallible;
use std::mem::replace;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::block_in_place;
use twinlog_journal::{Error as JournalError, Frame, Sequence};

use super::{Link, Uplink};
use crate::settings::config_mismatch;
use crate::wire::{Incoming, LinkError, Message, Outgoing, Progress, Purpose, Refusal, Report};
use crate::{Alarm, Code, Error, Peer};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
const PROBE_EVERY: Duration = Duration::from_secs(2);
const ROOM_RETRY: Duration = Duration::from_millis(50);
/// A full journal is ordinary flow control until it has lasted this many retries.
const RETRIES_BEFORE_ALARM: u32 = 60;
/// Frames that have already arrived share one sync, up to this many bytes.
const BATCH_BYTES: usize = 8 << 20;

struct Receiver {
    uplink: Arc<Uplink>,
    lost: Alarm,
    mismatch: Alarm,
    diverged: Alarm,
    full: Alarm,
}

impl Uplink {
    /// Receives until the role ends.
    pub(crate) fn start_receiving(self: &Arc<Self>) {
        let primary = &self.node.primary.name;
        let about_primary = |code| self.problems.peer_alarm(code, primary);
        let receiver = Receiver {
            uplink: Arc::clone(self),
            lost: about_primary(Code::PeerLost),
            mismatch: about_primary(Code::ConfigMismatch),
            diverged: about_primary(Code::Diverged),
            full: self.problems.alarm(Code::JournalLimit),
        };
        let connecting = format!("the primary {primary} has not answered yet");
        receiver.lost.update(&connecting);
        self.node.spawn(receiver.run());
    }
}

impl Receiver {
    async fn run(self) {
        let mut retry = FIRST_RETRY;
        let mut is_cut_off = self.uplink.is_cut_off.subscribe();
        // A feeder that has met a hole would meet it again.
        let mut was_turned_away = false;
        loop {
            let _ = is_cut_off.wait_for(|&is_cut_off| !is_cut_off).await;
            let Err(reason) = tokio::select! {
                biased;
                _ = is_cut_off.wait_for(|&is_cut_off| is_cut_off) => Err(Error::Busy("this node is taking over".into())),
                ended = self.stream(was_turned_away) => ended,
            };
            was_turned_away = matches!(reason, Error::Link(LinkError::Failed(_)));
            let link = self.uplink.link.send_replace(Link::default());
            self.full.clear();
            if link.report.is_some() {
                block_in_place(|| self.uplink.note_heard());
            }
            // With a feeder there is another way to try, before anything is wrong.
            let has_other_way = self.uplink.settings.feeder.is_some() && link.report.is_some();
            if !has_other_way {
                self.explain(&reason);
            }
            retry = match link.report {
                Some(_) => FIRST_RETRY,
                None => LONGEST_RETRY.min(retry * 2),
            };
            tokio::time::sleep(retry).await;
        }
    }

    fn explain(&self, reason: &Error) {
        let node = &self.uplink.node;
        let primary = &node.primary.name;
        let address = &node.primary.address;
        match reason {
            Error::Link(LinkError::Refused(Refusal::Diverged)) => {
                self.lost.clear();
                self.diverged.raise(format!(
                    "this node holds changes that the primary {primary} does not know. Nothing \
                     here is overwritten; `twinlog rejoin` saves them, and makes it a backup again"
                ));
            }
            Error::Link(LinkError::Refused(refusal @ Refusal::Config(_))) => {
                self.lost.clear();
                self.mismatch
                    .raise(format!("refused by {primary}: {refusal}"));
            }
            Error::Link(_) => self.lost.raise(format!(
                "no link to the primary {primary} at {address}: {reason}. \
                 Run `twinlog status` there"
            )),
            _ => self
                .lost
                .raise(format!("cannot receive from {primary}: {reason}")),
        }
    }

    async fn stream(&self, skips_feeder: bool) -> Result<Infallible, Error> {
        let uplink = &*self.uplink;
        block_in_place(|| uplink.look_ahead());
        let durable = uplink.journal.extent().durable;
        let began = Instant::now();
        let (mut connection, welcome, feeder) = uplink
            .reach(uplink.hello(Purpose::Stream)?, skips_feeder)
            .await?;
        *uplink.primarys_clock.lock() = Some((began, welcome.time));
        // On disk before any entry that it explains.
        block_in_place(|| uplink.remember(|state| state.history = welcome.history))?;
        self.lost.clear();
        self.diverged.clear();
        if welcome.config_digest == uplink.node.config_digest {
            self.mismatch.clear()
        } else {
            self.mismatch
                .raise(config_mismatch(&uplink.node.primary.name))
        }
        uplink
            .link
            .send_modify(|link| link.fed_by = Some(feeder.name.clone()));
        self.set_report(Report {
            written: welcome.written,
            ..Report::default()
        });
        tokio::select! {
                biased;
            ended = self.send_progress(feeder, began, &connection.outgoing) => ended,
            () = self.until_feeder_is_back(feeder) => Err(Error::Busy("its feeder is back".into())),
            ended = self.take_frames(durable, began, &mut connection.incoming) => ended,
        }
    }

    fn set_report(&self, report: Report) {
        *self.uplink.shipped.lock() = report.shipped;
        let link = &self.uplink.link;
        link.send_modify(|link| link.report = Some(report));
    }

    async fn until_feeder_is_back(&self, fed_by: &Peer) {
        let uplink = &*self.uplink;
        let Some(feeder) = uplink
            .settings
            .feeder
            .as_ref()
            .filter(|feeder| feeder.name != fed_by.name)
        else {
            return std::future::pending().await;
        };
        loop {
            tokio::time::sleep(PROBE_EVERY).await;
            if let Ok(hello) = uplink.hello(Purpose::Probe)
                && uplink.dial(feeder, hello).await.is_ok()
            {
                return;
            }
        }
    }

    async fn send_progress(
        &self,
        fed_by: &Peer,
        began: Instant,
        outgoing: &Outgoing,
    ) -> Result<Infallible, Error> {
        let uplink = &*self.uplink;
        let mut arrivals = uplink.lookahead.subscribe();
        let mut statuses = uplink.statuses.subscribe();
        let mut states = uplink.state_changes.subscribe();
        let mut problems = uplink.problems.subscribe();
        loop {
            // The marks are read first, so they never run ahead of the problems that they ended.
            let progress = Progress {
                marks: uplink.watermarks(),
                sent_at: began.elapsed(),
                fed_by: fed_by.name.clone(),
                open_cycles: uplink.open_cycles(),
                problems: uplink.problems.list(),
            };
            outgoing.send(&Message::Progress(progress)).await?;
            tokio::select! {
                _ = arrivals.changed() => {}
                _ = statuses.changed() => {}
                _ = states.changed() => {}
                _ = problems.changed() => {}
            }
        }
    }

    async fn take_frames(
        &self,
        mut durable: Sequence,
        began: Instant,
        incoming: &mut Incoming,
    ) -> Result<Infallible, Error> {
        let mut extent = self.uplink.journal.subscribe();
        loop {
            let mut next = tokio::select! {
                message = incoming.receive() => Some(message),
                cut = extent.wait_for(|extent| extent.durable < durable) => {
                    let last = cut.map_or(Sequence::NONE, |extent| extent.durable);
                    return Err(JournalError::OutOfOrder { offered: durable.next(), last }.into());
                }
            };
            let mut frames = Vec::new();
            let mut bytes = 0;
            let mut ended = Ok(());
            while let Some(message) = next.take() {
                match self.unwrap_frame(message, began) {
                    Ok(frame) => {
                        bytes += frame.as_ref().map_or(0, |frame| frame.bytes().len());
                        frames.extend(frame);
                        next = (bytes < BATCH_BYTES).then(|| incoming.ready()).flatten();
                    }
                    Err(error) => ended = Err(error),
                }
            }
            // What arrived before the link failed may be the primary's last word.
            durable = self.uplink.store(durable, &frames, &self.full).await?;
            ended?;
            tokio::task::yield_now().await;
        }
    }

    fn unwrap_frame(
        &self,
        message: Result<Message, LinkError>,
        began: Instant,
    ) -> Result<Option<Frame>, LinkError> {
        match message? {
            Message::Frame(bytes) => Frame::parse(bytes).map(Some).map_err(LinkError::BadFrame),
            Message::Report(report) => {
                if let Some((sent_at, time)) = report.echo {
                    *self.uplink.primarys_clock.lock() =
                        Some((began + sent_at.min(began.elapsed()), time));
                }
                self.uplink.lookahead.note_heartbeats(&report.heartbeats);
                self.set_report(report);
                Ok(None)
            }
            _ => Err(LinkError::Unexpected),
        }
    }
}

impl Uplink {
    /// Waits for room rather than drop anything: the primary keeps the backlog meanwhile.
    pub(super) async fn store(
        &self,
        mut durable: Sequence,
        mut frames: &[Frame],
        full: &Alarm,
    ) -> Result<Sequence, Error> {
        let show = |retries| {
            let is_stuck = retries >= RETRIES_BEFORE_ALARM;
            self.link
                .send_if_modified(|link| replace(&mut link.journal_stuck, is_stuck) != is_stuck);
        };
        let mut retries = 0;
        while !frames.is_empty() {
            let receive = || {
                let count = self.journal.receive(durable, frames)?;
                self.lookahead.take(&frames[..count]);
                Ok(count)
            };
            match block_in_place(receive) {
                Ok(count) => {
                    durable = frames[count - 1].last();
                    frames = &frames[count..];
                    retries = 0;
                    show(retries);
                    full.clear();
                }
                Err(JournalError::Full) => {
                    // The consistency point that apply waits for could never arrive.
                    if self.statuses.borrow().iter().any(|status| status.is_gated) {
                        self.lookahead.give_way();
                    }
                    retries += 1;
                    show(retries);
                    if retries == RETRIES_BEFORE_ALARM {
                        full.raise(format!(
                            "receiving waits, because this backup's journal is full; \
                             let apply catch up, raise journal_limit, or free space in {}",
                            self.settings.directory.display()
                        ));
                    }
                    block_in_place(|| self.release())?;
                    tokio::time::sleep(ROOM_RETRY).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(durable)
    }
}

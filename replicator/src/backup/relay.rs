//! Feeds another backup from this node's journal, and passes all else between it and the primary.
//!
//! So the primary still knows how far that backup has got, and keeps what it lacks. Whenever this
//! node cannot serve it, it is turned away, and goes to the primary.

use std::convert::Infallible;

use tokio::task::block_in_place;
use twinlog_journal::Sequence;

use super::Backup;
use crate::Error;
use crate::wire::{Connection, Hello, Incoming, LinkError, Message, Outgoing, Purpose, Welcome};

fn unable(reason: &str) -> Error {
    Error::Unavailable(reason.into())
}

impl Backup {
    pub(crate) async fn relay(&self, hello: Hello, mut follower: Connection) {
        let Err(reason) = self.try_relay(hello, &mut follower).await;
        match reason {
            Error::Link(LinkError::Refused(refusal)) => {
                follower.finish(&Message::Refused(refusal)).await
            }
            Error::Link(LinkError::Failed(reason)) | Error::Unavailable(reason) => {
                follower.finish(&Message::Failed(reason)).await
            }
            _ => {}
        }
    }

    async fn try_relay(
        &self,
        hello: Hello,
        follower: &mut Connection,
    ) -> Result<Infallible, Error> {
        let name = hello.node.clone();
        let purpose = hello.purpose;
        // Fixed before the welcome, so that a copy which the follower then begins is covered.
        let extent = self.journal.extent();
        let received = hello.tip.map(|tip| tip.last);
        let wants_frames = matches!(purpose, Purpose::Stream | Purpose::Probe);
        let is_able = self.link.borrow().is_flowing()
            && received.is_none_or(|last| extent.first <= last.next());
        if wants_frames && !is_able {
            return Err(unable("it lacks the entries that are next"));
        }
        let onward = if purpose == Purpose::Stream {
            Purpose::Watch
        } else {
            purpose
        };
        let (mut primary, welcome, _) = self
            .pass_on(Hello {
                purpose: onward,
                ..hello
            })
            .await?;
        if wants_frames && welcome.history != self.remembered.lock().history {
            return Err(unable("it has yet to hear from the primary"));
        }
        follower.send(&Message::Welcome(welcome)).await?;
        let note_progress = |message: &Message| {
            if let Message::Progress(progress) = message {
                self.note_follower(&name, progress.marks.received);
            }
        };
        let frames = self.send_frames(received, extent.durable, &follower.outgoing);
        tokio::select! {
            ended = frames, if purpose == Purpose::Stream => ended,
            ended = pass(&mut primary.incoming, &follower.outgoing, |_| {}) => ended,
            ended = pass(&mut follower.incoming, &primary.outgoing, note_progress) => ended,
        }
    }

    /// A hole may be this node's alone, so none is passed on.
    async fn send_frames(
        &self,
        mut sent: Option<Sequence>,
        otherwise_after: Sequence,
        outgoing: &Outgoing,
    ) -> Result<Infallible, Error> {
        let mut reader = self.journal.reader(sent.unwrap_or(otherwise_after).next());
        let mut extent = self.journal.subscribe();
        let mut link = self.link.subscribe();
        loop {
            extent.mark_unchanged();
            match block_in_place(|| reader.next_frame())? {
                Some(frame) if sent.is_none_or(|sent| frame.first() <= sent.next()) => {
                    sent = Some(frame.last());
                    outgoing
                        .send(&Message::Frame(frame.bytes().clone()))
                        .await?;
                }
                Some(_) => return Err(unable("it lacks the entries that are next")),
                None => tokio::select! {
                    _ = extent.changed() => {}
                    _ = link.wait_for(|link| !link.is_flowing()) => return Err(unable("it is not receiving")),
                },
            }
        }
    }

    /// Sends what a backup that is taking over lacks, as far as this journal has it in an unbroken line.
    pub(crate) async fn serve_remainder(
        &self,
        hello: &Hello,
        connection: Connection,
    ) -> Result<(), Error> {
        let history = self.remembered.lock().history.clone();
        let written = self.journal.extent().durable;
        let mut sent = hello.tip.map_or(Sequence::NONE, |tip| tip.last);
        let is_ahead = hello.tip.is_none_or(|tip| history.includes(tip, written));
        let written = if is_ahead { written } else { Sequence::NONE };
        connection
            .send(&Message::Welcome(Welcome {
                config_digest: self.node.config_digest,
                history,
                written,
            }))
            .await?;
        let mut reader = self.journal.reader(sent.next());
        while sent < written
            && let Some(frame) =
                block_in_place(|| reader.next_frame())?.filter(|frame| frame.first() == sent.next())
        {
            sent = frame.last();
            connection
                .send(&Message::Frame(frame.bytes().clone()))
                .await?;
        }
        connection.finish(&Message::Waited).await;
        Ok(())
    }

    /// The journal keeps what followers lack, but only while it has room to spare.
    fn note_follower(&self, name: &str, received: Sequence) {
        let mut followers = self.followers.lock();
        if let Some(known) = followers.get_mut(name) {
            *known = received;
        }
    }
}

async fn pass(
    from: &mut Incoming,
    to: &Outgoing,
    note: impl Fn(&Message),
) -> Result<Infallible, Error> {
    loop {
        let message = from.receive().await?;
        note(&message);
        to.send(&message).await?;
    }
}

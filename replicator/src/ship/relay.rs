//! Feeds another backup from this node's journal, and passes all else between it and the primary.
//!
//! So the primary still knows how far that backup has got, and keeps what it lacks. Whenever this
//! node cannot serve it, it is turned away, and goes to the primary.

use std::convert::Infallible;

use twinlog_journal::{Sequence, Timestamp};

use super::{FrameSender, Holes, Uplink};
use crate::Error;
use crate::wire::{Connection, Hello, Incoming, LinkError, Message, Outgoing, Purpose, Welcome};

fn unable(reason: &str) -> Error {
    Error::Unavailable(reason.into())
}

impl Uplink {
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
        if wants_frames && welcome.history != self.state.lock().history {
            return Err(unable("it has yet to hear from the primary"));
        }
        follower.send(&Message::Welcome(welcome)).await?;
        let note_progress = |message: &Message| {
            if let Message::Progress(progress) = message {
                self.note_follower(&name, progress.marks.received);
            }
        };
        let frames = match received {
            Some(last) => FrameSender::after(&self.journal, last, Holes::Stop),
            None => FrameSender::after(&self.journal, extent.durable, Holes::PassFirst),
        };
        let frames = self.relay_frames(frames, &follower.outgoing);
        tokio::select! {
            ended = frames, if purpose == Purpose::Stream => ended,
            ended = pass(&mut primary.incoming, &follower.outgoing, |_| {}) => ended,
            ended = pass(&mut follower.incoming, &primary.outgoing, note_progress) => ended,
        }
    }

    /// Sends this journal's frames for as long as this node receives them in an unbroken line.
    async fn relay_frames(
        &self,
        mut frames: FrameSender,
        outgoing: &Outgoing,
    ) -> Result<Infallible, Error> {
        let mut extent = self.journal.subscribe();
        let mut link = self.link.subscribe();
        while frames.send_durable(outgoing).await? {
            tokio::select! {
                biased;
                _ = extent.changed() => {}
                _ = link.wait_for(|link| !link.is_flowing()) => return Err(unable("it is not receiving")),
            }
        }
        Err(unable("it lacks the entries that are next"))
    }

    /// Sends what a backup that is taking over lacks, as far as this journal has it in an unbroken line.
    pub(crate) async fn serve_remainder(
        &self,
        hello: &Hello,
        connection: Connection,
    ) -> Result<(), Error> {
        let history = self.state.lock().history.clone();
        let written = self.journal.extent().durable;
        let sent = hello.tip.map_or(Sequence::NONE, |tip| tip.last);
        let is_ahead = hello.tip.is_none_or(|tip| history.includes(tip, written));
        let written = if is_ahead { written } else { Sequence::NONE };
        connection
            .send(&Message::Welcome(Welcome {
                config_digest: self.node.config_digest,
                history,
                written,
                time: Timestamp::now(),
            }))
            .await?;
        if is_ahead {
            let mut frames = FrameSender::after(&self.journal, sent, Holes::Stop);
            frames.send_durable(&connection.outgoing).await?;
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

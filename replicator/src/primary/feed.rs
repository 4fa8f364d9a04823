//! Streams the journal to one backup, and takes in its progress.

use std::convert::Infallible;
use std::time::Instant;

use tokio::task::block_in_place;
use twinlog_journal::{Body, Error as JournalError, Mark, Sequence, Timestamp};

use super::Primary;
use super::follower::{Follower, Session};
use crate::ship::{FrameSender, Holes};
use crate::wire::{Connection, Hello, Incoming, LinkError, Message, Outgoing, Purpose, Report};
use crate::{Error, HEARTBEAT_EVERY};

impl Primary {
    pub(super) async fn feed(&self, hello: &Hello, from: Sequence, mut connection: Connection) {
        let name = &hello.node;
        let same_config = hello.config_digest == self.node.config_digest;
        let Some(session) =
            self.with_follower(name, |known| known.connect(&self.node.name, same_config))
        else {
            return;
        };
        let Err(reason) = tokio::select! {
            biased;
            ended = self.take_progress(name, session, &mut connection.incoming) => ended,
            ended = self.send_reports(name, &connection.outgoing) => ended,
            ended = self.send_frames(from, &connection.outgoing), if hello.purpose == Purpose::Stream => ended,
        };
        self.with_follower(name, |known| known.disconnect(session, &reason));
    }

    fn with_follower<T>(&self, name: &str, change: impl FnOnce(&mut Follower) -> T) -> Option<T> {
        let mut result = None;
        self.followers.send_modify(|all| {
            result = all.iter_mut().find(|known| known.name == name).map(change);
        });
        result
    }

    async fn take_progress(
        &self,
        name: &str,
        session: Session,
        incoming: &mut Incoming,
    ) -> Result<Infallible, Error> {
        let mut needed_after = Sequence::NONE;
        loop {
            let Message::Progress(progress) = incoming.receive().await? else {
                return Err(LinkError::Unexpected.into());
            };
            if let Some(sync_acks) = &self.sync_acks {
                let mut prospect = progress.marks.prospect;
                let is_better = |other: &Follower| other.name != name && other.keeps_all();
                if self.followers.borrow().iter().any(is_better) {
                    prospect.stored = prospect.kept;
                }
                sync_acks.advance(prospect, self.appender.written(), Instant::now());
            }
            let earlier = std::mem::replace(&mut needed_after, progress.marks.needed_after);
            self.with_follower(name, |known| known.advance(session, progress));
            if needed_after != earlier {
                block_in_place(|| self.release_entries());
            }
        }
    }

    async fn send_reports(&self, name: &str, outgoing: &Outgoing) -> Result<Infallible, Error> {
        let mut changes = self.problems.subscribe();
        let mut followers = self.followers.subscribe();
        loop {
            let time = Timestamp::now();
            let (other_backups, problems) = self.view(Some(name));
            let told = problems.clone();
            let echo = self
                .followers
                .borrow()
                .iter()
                .find(|known| known.name == name)
                .and_then(|known| known.echo);
            let report = Report {
                written: self.appender.written(),
                heartbeats: self.heartbeats.latest(),
                echo,
                shipped: self.slowest(|marks| marks.received),
                other_backups,
                time,
                problems,
            };
            outgoing.send(&Message::Report(report)).await?;
            let of_others = async {
                while followers.changed().await.is_ok() && self.view(Some(name)).1 == told {}
            };
            tokio::select! {
                _ = changes.changed() => {}
                () = of_others, if self.settings.backups.len() > 1 => {}
                () = tokio::time::sleep(HEARTBEAT_EVERY) => {}
            }
        }
    }

    /// Damage becomes a hole, which makes the backup resync.
    async fn send_frames(&self, from: Sequence, outgoing: &Outgoing) -> Result<Infallible, Error> {
        let mut frames = FrameSender::after(&self.journal, from.previous(), Holes::Pass);
        let mut extent = self.journal.subscribe();
        loop {
            match frames.send_durable(outgoing).await {
                Ok(_) => drop(extent.changed().await),
                Err(Error::Journal(JournalError::Damaged(damage))) => block_in_place(|| {
                    self.journal.drop_through(&damage)?;
                    // The hole may be at the journal's end, where only a new entry can show it.
                    let after = self.appender.append(Body::Mark(Mark::Resumed));
                    self.report_damage(&damage, after);
                    Ok::<_, Error>(())
                })?,
                Err(error) => return Err(error),
            }
        }
    }
}

//! Admits a backup, and serves what it has called for.

use std::sync::Arc;

use tokio::task::block_in_place;
use twinlog_journal::{Body, Mark, Timestamp};

use super::Primary;
use crate::settings::config_mismatch;
use crate::wire::{Changed, Channel, Connection, Hello, Message, Purpose, Refusal, Welcome};
use crate::{Error, Source, StoreKind};

/// Bounds one message of the answer to a journaling command.
const OBJECTS_AT_ONCE: usize = 1000;

impl Primary {
    /// Decides whether a caller is one of this group's backups.
    pub(crate) fn admit(&self, hello: &Hello) -> Result<(), Refusal> {
        let followers = self.followers.borrow();
        let Some(follower) = followers.iter().find(|known| known.name == hello.node) else {
            let node = &hello.node;
            let group = &hello.group;
            let reason = format!("{node:?} is not a backup of group {group}");
            return Err(Refusal::Config(reason));
        };
        let ours = |tip| {
            self.history.includes(tip, self.appender.written())
                || (hello.is_in_order && self.history.has_discarded(tip))
        };
        let diverged = !hello.tip.is_none_or(ours);
        follower.set_diverged(diverged);
        if diverged {
            Err(Refusal::Diverged)
        } else {
            Ok(())
        }
    }

    /// Serves an admitted backup until it has what it came for, or goes.
    pub(crate) async fn attend(
        self: &Arc<Self>,
        hello: Hello,
        mut connection: Connection,
    ) -> Result<(), Error> {
        // Fixed before the welcome, so that a copy which the backup then begins is covered.
        let from = hello.tip.map(|tip| tip.last);
        let from = from.unwrap_or(self.journal.extent().durable).next();
        if hello.tip.is_none() && matches!(hello.purpose, Purpose::Stream | Purpose::Watch) {
            // It has no position until an entry reaches it, and synchronous commits may be waiting for that.
            block_in_place(|| self.appender.append(Body::Mark(Mark::Barrier)));
        }
        let welcome = Welcome {
            config_digest: self.node.config_digest,
            history: self.history.clone(),
            written: self.appender.written(),
            time: Timestamp::now(),
        };
        connection.send(&Message::Welcome(welcome)).await?;
        match hello.purpose {
            Purpose::Stream | Purpose::Watch => self.feed(&hello, from, connection).await,
            Purpose::Probe | Purpose::Remainder => drop(connection.receive().await),
            Purpose::Wait => tokio::select! {
                () = self.wait() => connection.finish(&Message::Waited).await,
                _gone = connection.receive() => {}
            },
            Purpose::Settle => tokio::select! {
                barrier = self.settle() => connection.finish(&Message::Settled(barrier)).await,
                _gone = connection.receive() => {}
            },
            Purpose::Copy(kind) => {
                self.order.demand_point();
                let copy = |source: &dyn Source, channel: &mut Channel| {
                    source.serve_copy(channel).map(Message::Copied)
                };
                self.converse(kind, &hello, connection, copy).await;
            }
            Purpose::Compare(kind) => {
                let compare = |source: &dyn Source, channel: &mut Channel| {
                    source
                        .serve_comparison(channel)
                        .map(|()| Message::Heartbeat)
                };
                self.converse(kind, &hello, connection, compare).await;
            }
            Purpose::Journaling(kind) => {
                self.converse(kind, &hello, connection, serve_journaling)
                    .await
            }
        }
        Ok(())
    }

    /// Lets a store talk, and then sends its last word or its failure.
    async fn converse(
        &self,
        kind: StoreKind,
        hello: &Hello,
        connection: Connection,
        talk: impl FnOnce(&dyn Source, &mut Channel) -> Result<Message, Error>,
    ) {
        let rates = [
            self.settings.copy_bytes_per_second,
            hello.copy_bytes_per_second,
        ];
        let rate = rates.into_iter().flatten().filter(|&rate| rate > 0).min();
        let mut channel = Channel::new(connection, self.cancel.clone(), rate);
        let source = self.source(kind);
        let source = source.ok_or_else(|| Error::Refused(config_mismatch("the backup")));
        let outcome = match block_in_place(|| talk(source?, &mut channel)) {
            Ok(last) => last,
            Err(Error::Link(_) | Error::Cancelled) => return,
            Err(error) => {
                tracing::warn!(
                    "group {}: cannot serve {}: {error}",
                    self.settings.name,
                    hello.node
                );
                Message::Failed(error.to_string())
            }
        };
        channel.into_connection().finish(&outcome).await;
    }
}

fn serve_journaling(source: &dyn Source, channel: &mut Channel) -> Result<Message, Error> {
    let changed = source.execute(&channel.receive()?)?;
    for part in changed.chunks(OBJECTS_AT_ONCE).chain([&[][..]]) {
        channel.send(&Changed(part.into()))?;
    }
    Ok(Message::Heartbeat)
}

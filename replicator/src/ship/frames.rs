//! Sends a journal's frames to another node.

use std::sync::Arc;

use tokio::task::block_in_place;
use twinlog_journal::{Journal, Reader, Sequence};

use crate::Error;
use crate::wire::{Message, Outgoing};

/// What to do where the entries' numbers jump. Passing a hole on makes the receiver resync.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holes {
    /// For the primary, whose journal is the one that counts.
    Pass,
    /// For a receiver that has nothing yet, and so may begin anywhere.
    PassFirst,
    /// For a backup, whose hole may be its own alone.
    Stop,
}

pub(crate) struct FrameSender {
    journal: Arc<Journal>,
    reader: Reader,
    sent: Sequence,
    holes: Holes,
}

impl FrameSender {
    pub(crate) fn after(journal: &Arc<Journal>, sent: Sequence, holes: Holes) -> Self {
        Self {
            journal: Arc::clone(journal),
            reader: journal.reader(sent.next()),
            sent,
            holes,
        }
    }

    /// Sends all that is durable now. False if it has stopped at a hole.
    pub(crate) async fn send_durable(&mut self, outgoing: &Outgoing) -> Result<bool, Error> {
        let durable = self.journal.extent().durable;
        while self.sent < durable
            && let Some(frame) = block_in_place(|| self.reader.next_frame())?
        {
            match self.holes {
                Holes::Stop if frame.first() > self.sent.next() => return Ok(false),
                Holes::PassFirst => self.holes = Holes::Stop,
                Holes::Pass | Holes::Stop => {}
            }
            self.sent = frame.last();
            outgoing
                .send(&Message::Frame(frame.bytes().clone()))
                .await?;
        }
        Ok(true)
    }
}

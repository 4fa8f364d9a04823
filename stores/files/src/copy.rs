//! What the two sides of a resync say to each other.
//!
//! 1. The primary lists its catalog as of one entry, in batches of [`Listed`].
//! 2. The backup names the objects that it wants, in batches of ids.
//! 3. The primary sends them, in batches of [`Piece`].
//!
//! An empty batch ends each step.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, Error};

use crate::change::{Description, Kind, Link, Time};

const BATCH_BYTES: usize = 256 << 10;

/// An object with one of its names, so that a file with many names still fits in a batch.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(crate) id: ObjectId,
    pub(crate) kind: Kind,
    pub(crate) version: Sequence,
    pub(crate) mtime: Time,
    /// The root has none.
    pub(crate) link: Option<Link>,
}

/// An object that was deleted meanwhile is left out: the journal deletes it on the backup too.
#[derive(Serialize, Deserialize)]
pub(crate) enum Piece {
    Begin(ObjectId, Description),
    /// What lies between pieces of data is a hole.
    Data {
        offset: u64,
        data: ByteBuf,
    },
    /// Ends a regular file. It is `steady` if it stayed at the listed version throughout.
    End {
        size: u64,
        steady: bool,
    },
}

/// Sends one step's items.
pub(crate) struct Batches<'a, T> {
    channel: &'a mut Channel,
    items: Vec<T>,
    bytes: usize,
}

impl<'a, T: Serialize> Batches<'a, T> {
    pub(crate) fn new(channel: &'a mut Channel) -> Self {
        let (items, bytes) = (Vec::new(), 0);
        Self {
            channel,
            items,
            bytes,
        }
    }

    /// `bytes` is a rough size.
    pub(crate) fn push(&mut self, item: T, bytes: usize) -> Result<(), Error> {
        self.items.push(item);
        self.bytes += bytes;
        if self.bytes >= BATCH_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<(), Error> {
        if !self.items.is_empty() {
            self.flush()?;
        }
        self.flush()
    }

    fn flush(&mut self) -> Result<(), Error> {
        self.bytes = 0;
        self.channel.send(&std::mem::take(&mut self.items))
    }
}

/// Receives one step's items.
pub(crate) fn receive_each<T: DeserializeOwned>(
    channel: &mut Channel,
    mut take: impl FnMut(T) -> Result<(), Error>,
) -> Result<(), Error> {
    loop {
        let batch: Vec<T> = channel.receive()?;
        if batch.is_empty() {
            return Ok(());
        }
        batch.into_iter().try_for_each(&mut take)?;
    }
}

//! What the two sides of a resync or an audit say to each other.
//!
//! A copy of the whole tree begins with these, each in batches that an empty one ends:
//!
//! 1. The primary lists the group's catalog as of one entry, as [`Listed`]. Ahead of that it says whether
//!    the operator has accepted its directory, hears the backup's position, and sends what is [`Unexplained`].
//! 2. The backup names its objects that the list lacks, and the primary those that still exist.
//!
//! Then come rounds, which are all there is to work on single objects. The backup sends a
//! [`Round`], and the primary answers with batches of [`Piece`] and the span in which it read them.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, Error};

use crate::blocks::{Blocks, Holes};
use crate::change::{Description, Kind, Link, Time};

const BATCH_BYTES: usize = 256 << 10;

/// An object with one of its names, so that a file with many names still fits in a batch.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(crate) id: ObjectId,
    pub(crate) kind: Kind,
    pub(crate) version: Sequence,
    pub(crate) mtime: Time,
    pub(crate) is_carried: bool,
    /// The root has none.
    pub(crate) link: Option<Link>,
}

/// The objects in which a backup may differ from the primary with no journal entry to say why.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Unexplained {
    pub(crate) everything: bool,
    /// Those of which the backup has a later version than this.
    pub(crate) newer_than: Option<Sequence>,
    pub(crate) objects: BTreeSet<ObjectId>,
}

impl Unexplained {
    /// `version` is the backup's.
    pub(crate) fn covers(&self, id: ObjectId, version: Sequence) -> bool {
        self.everything
            || self.newer_than.is_some_and(|stored| version > stored)
            || self.objects.contains(&id)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Goal {
    Copy,
    /// The primary sends its digests and no data. So both nodes read at the same time.
    Audit,
    /// The backup sends its digests, and gets the data of the blocks that differ.
    CloseAudit,
}

impl Goal {
    pub(crate) fn holes(self) -> Holes {
        if self == Self::Copy {
            Holes::Distinct
        } else {
            Holes::AsZeros
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Want {
    pub(crate) id: ObjectId,
    pub(crate) version: Sequence,
    /// Of a file that the backup has to go on from.
    pub(crate) blocks: Option<Blocks>,
}

/// One with no wants is the last.
#[derive(Serialize, Deserialize)]
pub(crate) struct Round {
    pub(crate) goal: Goal,
    pub(crate) wants: Vec<Want>,
}

impl Round {
    const MOST_WANTS: usize = 4096;
    /// For a copy, the backup keeps each of these open.
    const MOST_WITH_BLOCKS: usize = 128;
    const MOST_BLOCKS: usize = 1 << 17;

    pub(crate) fn new(goal: Goal) -> Self {
        Self {
            goal,
            wants: Vec::new(),
        }
    }

    /// Takes wants from `next` until it is full, or there are no more.
    pub(crate) fn gather(
        goal: Goal,
        mut next: impl FnMut() -> Result<Option<Want>, Error>,
    ) -> Result<Self, Error> {
        let mut round = Self::new(goal);
        let mut files = 0;
        let mut blocks = 0;
        while round.wants.len() < Self::MOST_WANTS
            && (files < Self::MOST_WITH_BLOCKS || goal == Goal::Audit)
            && blocks < Self::MOST_BLOCKS
        {
            let Some(want) = next()? else { break };
            if let Some(more) = &want.blocks {
                files += 1;
                blocks += more.len();
            }
            round.wants.push(want);
        }
        Ok(round)
    }
}

/// An object that was deleted meanwhile is left out: the journal deletes it on the backup too.
#[derive(Serialize, Deserialize)]
pub(crate) enum Piece {
    Begin(ObjectId, Description),
    Digests(Blocks),
    /// The backup has this range already.
    Same(Range<u64>),
    /// What is neither the same nor data is a hole.
    Data {
        offset: u64,
        data: ByteBuf,
    },
    /// For an audit: some of the carried objects in a directory.
    Children(Vec<ObjectId>),
    /// It is `steady` if it stayed at the wanted version throughout.
    End {
        size: u64,
        steady: bool,
    },
    /// In place of the rest of an object that the primary cannot read.
    Failed(ObjectId, String),
}

/// Sends one step's items.
pub(crate) struct Batches<'a, T> {
    channel: &'a mut Channel,
    items: Vec<T>,
    bytes: usize,
}

impl<'a, T: Serialize> Batches<'a, T> {
    pub(crate) fn new(channel: &'a mut Channel) -> Self {
        let items = Vec::new();
        let bytes = 0;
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

    pub(crate) fn pace(&mut self, bytes: u64) -> Result<(), Error> {
        self.channel.require_open()?;
        self.channel.pace(bytes)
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

/// For items that hold at most one name.
pub(crate) fn send_all<T: Serialize>(
    channel: &mut Channel,
    items: impl IntoIterator<Item = T>,
) -> Result<(), Error> {
    let mut batches = Batches::new(channel);
    items
        .into_iter()
        .try_for_each(|item| batches.push(item, 128))?;
    batches.finish()
}

//! What the two sides of a resync or an audit say to each other. A message out of turn ends the dialogue.
//!
//! ```text
//! backup                           primary
//! Position                     ─►                             ┐
//! Compare                      ─►                  ┐ any      │
//!                              ◄─  Differing       ┘ number   │
//! List*, ListEnd               ─►                             │ only for a copy
//!                              ◄─  Listing*, ListingEnd       │ of the whole tree
//! Unlisted*, UnlistedEnd       ─►                             │
//!                              ◄─  Surviving*, SurvivingEnd   ┘
//! Measure                      ─►                             ┐ any number
//!                              ◄─  Sizes                      ┘ of times
//! Round                        ─►                             ┐ any number
//!                              ◄─  Pieces*, RoundEnd          ┘ of times
//! Done                         ─►
//! ```
//!
//! Audits and copies of single objects have only rounds, and end by closing the channel.

pub(crate) mod blocks;
pub(crate) mod listing;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, CopySpan, DialogueMessage, Error};

use self::blocks::{Blocks, Holes};
use self::listing::{IdRange, ListedName};
use crate::change::{Description, Link};

const BATCH_BYTES: usize = 256 << 10;
/// A rough size of one item of a batch, apart from any data.
pub(crate) const ITEM_BYTES: usize = 128;

/// Bounds a message that asks about each of its items.
pub(crate) const MOST_QUESTIONS: usize = 4096;

/// What a primary sends.
#[derive(Serialize, Deserialize)]
pub(crate) enum FromPrimary {
    /// For each range that was to be compared.
    Differing(Vec<bool>),
    /// Part of the group's catalog, as of one entry.
    Listing(Vec<ListedName>),
    ListingEnd {
        /// The operator has accepted the primary's directory, however much of it is gone.
        is_accepted: bool,
        unexplained: Unexplained,
    },
    /// Unlisted objects that still exist, and have only left the group.
    Surviving(Vec<ObjectId>),
    SurvivingEnd,
    /// For each file that was to be measured. One that is gone has 0.
    Sizes(Vec<u64>),
    Pieces(Vec<Piece>),
    /// The stretch of the journal in which the round's pieces were read.
    RoundEnd(CopySpan),
}

/// What a backup sends.
#[derive(Serialize, Deserialize)]
pub(crate) enum FromBackup<'a> {
    /// The entry that the backup's tree is at.
    Position(Sequence),
    /// Parts of the backup's catalog, each with its digest.
    Compare(Vec<(IdRange, u128)>),
    /// The parts of the primary's catalog that the backup needs.
    List(Vec<IdRange>),
    ListEnd,
    /// The backup's objects that the listing lacks, each with one of its names.
    Unlisted(Vec<(ObjectId, Link)>),
    UnlistedEnd,
    Measure(Vec<ObjectId>),
    /// The sender only lends it, since it holds the digests of many blocks.
    Round(Cow<'a, Round>),
    Done,
}

impl DialogueMessage for FromPrimary {}
impl DialogueMessage for FromBackup<'_> {}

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

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Want {
    pub(crate) id: ObjectId,
    pub(crate) version: Sequence,
    /// Of a file that the backup has to go on from.
    pub(crate) blocks: Option<Blocks>,
}

/// The objects that a backup asks for at once.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Round {
    pub(crate) goal: Goal,
    pub(crate) wants: Vec<Want>,
}

impl Round {
    const MOST_WANTS: usize = 4096;
    /// For a copy, the backup keeps each of these open.
    const MOST_WITH_BLOCKS: usize = 128;
    const MOST_BLOCKS: usize = 1 << 17;

    /// Takes wants from `next` until it is full. `None` if there are none left.
    pub(crate) fn gather(
        goal: Goal,
        mut next: impl FnMut() -> Result<Option<Want>, Error>,
    ) -> Result<Option<Self>, Error> {
        let mut wants = Vec::new();
        let mut files = 0;
        let mut blocks = 0;
        while wants.len() < Self::MOST_WANTS
            && (files < Self::MOST_WITH_BLOCKS || goal == Goal::Audit)
            && blocks < Self::MOST_BLOCKS
        {
            let Some(want) = next()? else { break };
            if let Some(more) = &want.blocks {
                files += 1;
                blocks += more.len();
            }
            wants.push(want);
        }
        Ok((!wants.is_empty()).then_some(Self { goal, wants }))
    }

    pub(crate) fn send(&self, channel: &mut Channel) -> Result<(), Error> {
        channel.send(&FromBackup::Round(Cow::Borrowed(self)))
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

/// Packs items into messages of bounded size.
pub(crate) struct Batches<'a, T, M> {
    channel: &'a mut Channel,
    message: fn(Vec<T>) -> M,
    items: Vec<T>,
    bytes: usize,
}

impl<'a, T, M: DialogueMessage + Serialize> Batches<'a, T, M> {
    pub(crate) fn new(channel: &'a mut Channel, message: fn(Vec<T>) -> M) -> Self {
        Self {
            channel,
            message,
            items: Vec::new(),
            bytes: 0,
        }
    }

    /// Sends items that hold at most one name each.
    pub(crate) fn send_all(mut self, items: impl IntoIterator<Item = T>) -> Result<(), Error> {
        for item in items {
            self.push(item, ITEM_BYTES)?;
        }
        self.flush()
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

    pub(crate) fn flush(&mut self) -> Result<(), Error> {
        if self.items.is_empty() {
            return Ok(());
        }
        self.bytes = 0;
        let batch = std::mem::take(&mut self.items);
        self.channel.send(&(self.message)(batch))
    }
}

/// Passes on each piece of the answer to a round. Returns the span in which the primary read them.
pub(crate) fn receive_pieces(
    channel: &mut Channel,
    mut take: impl FnMut(Piece) -> Result<(), Error>,
) -> Result<CopySpan, Error> {
    loop {
        match channel.receive()? {
            FromPrimary::Pieces(batch) => batch.into_iter().try_for_each(&mut take)?,
            FromPrimary::RoundEnd(span) => return Ok(span),
            _ => return Err(Channel::unexpected()),
        }
    }
}

//! The messages of the protocol. A change to any of them needs a new version.
//!
//! A backup dials the primary and says [`Hello`]. What follows the [`Welcome`] depends on its
//! [`Purpose`].

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use twinlog_journal::{Epoch, Sequence, Timestamp};

use super::{CopySpan, DialogueMessage, Refusal};
use crate::epochs::{TimelineHistory, Tip};
use crate::heartbeats::Heartbeat;
use crate::status::Watermarks;
use crate::{BackupStatus, JournalingCommand, Listed, OpenCycle, Problem, StoreKind};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Heartbeat,
    Hello(Hello),
    Welcome(Welcome),
    Refused(Refusal),
    Failed(String),
    Frame(Bytes),
    Report(Report),
    Progress(Progress),
    /// One store's half of a copy, talking to the other.
    Store(Bytes),
    Copied(CopySpan),
    Waited,
    Settled(Sequence),
    /// In place of a `Hello`: `Store` both ways follows, between a command and this node.
    Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// `Frame` and `Report` one way, `Progress` the other, for as long as both nodes run.
    Stream,
    /// `Store` both ways, then `Copied`.
    Copy(StoreKind),
    /// `Waited`, once every backup has caught up.
    Wait,
    /// `Settled`, with an entry that follows every change so far.
    Settle,
    /// `Store` both ways, until the backup goes.
    Compare(StoreKind),
    /// A journaling command one way, and the objects that it changed the other, as `Store`.
    Journaling(StoreKind),
    /// As `Stream`, but the frames come from the backup that passes this on.
    Watch,
    /// Nothing. The welcome shows that a stream would be served.
    Probe,
    /// To another backup, before a takeover: the `Frame`s that it has and the caller lacks, then `Waited`.
    Remainder,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) node: String,
    pub(crate) group: String,
    pub(crate) epoch: Epoch,
    pub(crate) purpose: Purpose,
    pub(crate) config_digest: [u8; 32],
    /// `None` from a backup that has nothing yet.
    pub(crate) tip: Option<Tip>,
    /// It has applied nothing that a consistency point does not cover.
    pub(crate) is_in_order: bool,
    pub(crate) copy_bytes_per_second: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub(crate) config_digest: [u8; 32],
    pub(crate) history: TimelineHistory,
    pub(crate) written: Sequence,
    pub(crate) time: Timestamp,
}

/// Some of the objects that a journaling command has changed. An empty part is the last.
#[derive(Serialize, Deserialize)]
pub(crate) struct Changed<'a>(pub(crate) Cow<'a, [Listed]>);

impl DialogueMessage for Changed<'_> {}
impl DialogueMessage for JournalingCommand {}

/// The primary's view, for the backup's `status`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) written: Sequence,
    pub(crate) heartbeats: Vec<Heartbeat>,
    /// The `sent_at` of the backup's last progress, and when that arrived.
    pub(crate) echo: Option<(Duration, Timestamp)>,
    /// Every backup has received the entries up to here.
    pub(crate) shipped: Sequence,
    pub(crate) other_backups: Vec<BackupStatus>,
    /// When their figures were true.
    pub(crate) time: Timestamp,
    pub(crate) problems: Vec<Problem>,
}

/// The backup's view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) marks: Watermarks,
    /// By a steady clock of its own.
    pub(crate) sent_at: Duration,
    pub(crate) fed_by: String,
    pub(crate) open_cycles: Vec<OpenCycle>,
    pub(crate) problems: Vec<Problem>,
}

//! How far each backup has got. A figure that this node cannot know is `None`.

use std::fmt;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Journal, ReadMethod, Sequence, Timestamp};

use crate::HistoryStatus;
use crate::lookahead::{Positions, Prospect};
use crate::{Problem, RunState, StoreKind};

/// Bytes are as the store counts its objects' sizes, and not what crosses the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyProgress {
    pub done_bytes: u64,
    pub total_bytes: u64,
    /// At the pace so far.
    pub remaining_seconds: Option<u64>,
}

impl CopyProgress {
    /// Of two copies that run side by side.
    pub(crate) fn beside(self, other: Self) -> Self {
        let both = self.remaining_seconds.zip(other.remaining_seconds);
        Self {
            done_bytes: self.done_bytes + other.done_bytes,
            total_bytes: self.total_bytes + other.total_bytes,
            remaining_seconds: both.map(|(one, other)| one.max(other)),
        }
    }
}

pub struct GroupStatus {
    pub name: String,
    pub reader: ReadMethod,
    pub journal_bytes: u64,
    /// This node's own, if it keeps one.
    pub history: Option<HistoryStatus>,
    /// The newest that this node knows of.
    pub last_entry: Sequence,
    pub backups: Vec<BackupStatus>,
    /// As this backup has read them, or on the primary as the connected backups have.
    pub open_cycles: Vec<OpenCycle>,
    /// This node's, and those that its connected peers report.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackupStatus {
    pub node: String,
    pub connected: bool,
    /// The node whose journal it is receiving.
    pub fed_by: Option<String>,
    /// Written on the primary, and not yet durable on the backup.
    pub unshipped_entries: Option<u64>,
    /// Durable on the backup, and not yet recorded as applied.
    pub unapplied_entries: Option<u64>,
    /// The age of the oldest entry that is not applied.
    pub lag_seconds: Option<f64>,
    /// A failover to it keeps every change that is older than this.
    pub failover_loss_seconds: Option<f64>,
    /// How long it would take to apply what it has received, at its recent pace.
    pub drain_seconds: Option<f64>,
    /// Present while objects are being copied to it.
    pub copy: Option<CopyProgress>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenCycle {
    pub id: u64,
    pub state: CycleState,
    pub entries: u64,
    pub applied_entries: u64,
    pub holder: Option<Holder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CycleState {
    Open,
    Deadlocked,
}

/// Who has a cycle open on the primary. It is stored in the journal: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pid: u32,
    user: String,
    application: String,
    client: String,
    /// When the transaction began, in RFC 3339.
    since: String,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            pid,
            user,
            application,
            client,
            since,
        } = self;
        write!(
            f,
            "pid {pid}, user {user:?}, application {application:?}, client {client}, since {since}"
        )
    }
}

/// Why an applier is not following the journal.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Blocked {
    /// The whole store is being resynced.
    Copying,
    /// The delete guard refuses that resync.
    Guarded(String),
    Failed(String),
}

/// All that other threads know of one store's applier. Only the applier changes it.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ApplyStatus {
    pub(crate) applied: Sequence,
    pub(crate) needed_after: Sequence,
    pub(crate) is_consistent: bool,
    /// The same, but also before its first recovery, as during a pause.
    pub(crate) has_copy: bool,
    /// It stands at the last entry that it may apply, though more have arrived.
    pub(crate) is_gated: bool,
    /// The primary has yet to say where its copy begins, and may be waiting for commits that wait for this backup.
    pub(crate) awaits_span: bool,
    /// A copy is adopted, and not yet in place.
    pub(crate) is_adopting: bool,
    pub(crate) blocked: Option<Blocked>,
    /// It waits for a copy, and has no link.
    pub(crate) needs_primary: bool,
    /// Where the stores stop for the last downtime that it has stopped at.
    pub(crate) downtime: Option<Positions>,
    /// Counts the rounds of `apply_every`.
    pub(crate) rounds: u64,
    pub(crate) entries_per_second: Option<u64>,
    pub(crate) open_cycles: Vec<OpenCycle>,
    /// The run state that it last acted on.
    pub(crate) run_state: RunState,
}

impl ApplyStatus {
    /// Whether it has applied all that comes before a downtime.
    pub(crate) fn is_before_downtime(&self, store: StoreKind) -> bool {
        self.downtime
            .is_some_and(|stop| stop.of(store) == self.applied)
    }
}

/// How far a backup has got, by the slowest of its stores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Watermarks {
    pub(crate) received: Sequence,
    pub(crate) applied: Sequence,
    /// It has no more use for the entries up to here.
    pub(crate) needed_after: Sequence,
    /// False while it knows that it needs a copy, or has not yet looked.
    pub(crate) is_consistent: bool,
    pub(crate) prospect: Prospect,
    /// Every object is active.
    pub(crate) is_settled: bool,
    /// Of its slowest store, while that was busy.
    pub(crate) entries_per_second: Option<u64>,
    pub(crate) copy: Option<CopyProgress>,
}

impl BackupStatus {
    /// `primarys_time` is no earlier than what the primary's clock says now.
    pub(crate) fn measure(
        node: &str,
        fed_by: Option<String>,
        written: Option<Sequence>,
        marks: Option<Watermarks>,
        journal: &Journal,
        primarys_time: Option<Timestamp>,
    ) -> Self {
        let both = written.zip(marks);
        // An entry that has no time yet is still on its way to this node's disk.
        let age_after = |last: Sequence, written| {
            let oldest = journal.time_of(last.next()).filter(|_| last < written);
            oldest.map_or(0.0, |time| Timestamp::now().since(time).as_secs_f64())
        };
        let drain = |marks: Watermarks| match marks.received.since(marks.applied) {
            _ if !marks.is_consistent => None,
            0 => Some(0.0),
            entries => Some(entries as f64 / marks.entries_per_second?.max(1) as f64),
        };
        Self {
            node: node.to_owned(),
            connected: fed_by.is_some(),
            fed_by,
            unshipped_entries: both.map(|(written, marks)| written.since(marks.received)),
            unapplied_entries: marks.map(|marks| marks.received.since(marks.applied)),
            lag_seconds: both.map(|(written, marks)| age_after(marks.applied, written)),
            failover_loss_seconds: marks.and_then(|it| it.prospect.loss_seconds(primarys_time)),
            drain_seconds: marks.and_then(drain),
            copy: marks.and_then(|marks| marks.copy),
        }
    }
}

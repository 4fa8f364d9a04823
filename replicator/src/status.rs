//! How far each backup has got. A figure that this node cannot know is `None`.

use twinlog_journal::{Journal, ReadMethod, Sequence, Timestamp};

use crate::Problem;

pub struct GroupStatus {
    pub name: String,
    pub reader: ReadMethod,
    pub journal_bytes: u64,
    pub backups: Vec<BackupStatus>,
    /// This node's, and those that its connected peers report.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct BackupStatus {
    pub node: String,
    pub connected: bool,
    /// Written on the primary, and not yet durable on the backup.
    pub unshipped_entries: Option<u64>,
    /// Durable on the backup, and not yet recorded as applied.
    pub unapplied_entries: Option<u64>,
    /// The age of the oldest entry that is not applied.
    pub lag_seconds: Option<f64>,
}

/// A backup's two watermarks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Watermarks {
    pub(crate) received: Sequence,
    pub(crate) applied: Sequence,
}

impl BackupStatus {
    pub(crate) fn measure(
        node: &str,
        connected: bool,
        written: Option<Sequence>,
        marks: Option<Watermarks>,
        journal: &Journal,
    ) -> Self {
        let both = written.zip(marks);
        let lag = |(written, marks): (Sequence, Watermarks)| {
            // An entry that has no time yet is still on its way to this node's disk.
            let oldest = journal.time_of(marks.applied.next());
            let oldest = oldest.filter(|_| marks.applied < written);
            oldest.map_or(0.0, |time| Timestamp::now().since(time).as_secs_f64())
        };
        Self {
            node: node.to_owned(),
            connected,
            unshipped_entries: both.map(|(written, marks)| written.since(marks.received)),
            unapplied_entries: marks.map(|marks| marks.received.since(marks.applied)),
            lag_seconds: both.map(lag),
        }
    }
}

//! What the primary knows of one backup.

use std::time::Duration;

use twinlog_journal::{Journal, Sequence, Timestamp};

use crate::settings::config_mismatch;
use crate::status::Watermarks;
use crate::wire::Progress;
use crate::{Alarm, BackupStatus, Code, Error, OpenCycle, Problem, Problems};

/// One stream connection. A backup that reconnects may do so before its old one is seen to end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Session(u64);

pub(super) struct Follower {
    pub(super) name: String,
    latest: Session,
    connected: bool,
    fed_by: String,
    /// `None` until it has reported since this daemon started.
    marks: Option<Watermarks>,
    /// When its last progress was sent, by its own clock, and when that arrived.
    pub(super) echo: Option<(Duration, Timestamp)>,
    problems: Vec<Problem>,
    pub(super) open_cycles: Vec<OpenCycle>,
    lost: Alarm,
    mismatch: Alarm,
    diverged: Alarm,
    dropped: Alarm,
    lagging: Alarm,
}

impl Follower {
    pub(super) fn new(name: &str, problems: &Problems) -> Self {
        let lost = problems.peer_alarm(Code::PeerLost, name);
        lost.update(&format!(
            "the backup {name} is not being fed yet; run `twinlog status` there"
        ));
        Self {
            name: name.to_owned(),
            latest: Session(0),
            connected: false,
            fed_by: String::new(),
            marks: None,
            echo: None,
            problems: Vec::new(),
            open_cycles: Vec::new(),
            lost,
            mismatch: problems.peer_alarm(Code::ConfigMismatch, name),
            diverged: problems.peer_alarm(Code::Diverged, name),
            dropped: problems.peer_alarm(Code::JournalLimit, name),
            lagging: problems.peer_alarm(Code::Lag, name),
        }
    }

    pub(super) fn connect(&mut self, primary: &str, same_config: bool) -> Session {
        primary.clone_into(&mut self.fed_by);
        self.latest = Session(self.latest.0 + 1);
        self.connected = true;
        self.echo = None;
        self.lost.clear();
        if same_config {
            self.mismatch.clear()
        } else {
            self.mismatch.raise(config_mismatch(&self.name))
        }
        self.latest
    }

    pub(super) fn advance(&mut self, session: Session, progress: Progress) {
        if session == self.latest {
            self.marks = Some(progress.marks);
            self.echo = Some((progress.sent_at, Timestamp::now()));
            self.problems = progress.problems;
            self.open_cycles = progress.open_cycles;
            self.fed_by = progress.fed_by;
        }
    }

    pub(super) fn disconnect(&mut self, session: Session, reason: &Error) {
        if session == self.latest {
            self.connected = false;
            self.problems.clear();
            self.open_cycles.clear();
            self.lost.raise(format!(
                "the backup {} is lost: {reason}. Changes are kept for it in the journal; \
                 run `twinlog status` there",
                self.name
            ));
        }
    }

    pub(super) fn set_diverged(&self, diverged: bool) {
        if !diverged {
            return self.diverged.clear();
        }
        self.diverged.raise(format!(
            "the backup {} holds changes that this primary does not know, so it is left as it is; \
             run `twinlog rejoin` there",
            self.name
        ));
    }

    /// Says so if the journal no longer reaches back to where this backup needs it.
    pub(super) fn review_backlog(&self, first_at_start: Sequence, first_kept: Sequence) {
        let behind = match self.marks {
            Some(marks) => marks.received > Sequence::NONE && marks.received.next() < first_kept,
            None => first_at_start < first_kept,
        };
        if behind {
            self.dropped.raise(format!(
                "the journal no longer holds all that the backup {} lacks, so that backup will \
                 resync; raise journal_limit or free disk space to keep a longer backlog",
                self.name
            ));
        } else {
            self.dropped.clear();
        }
    }

    /// A backup that takes a copy is `syncing` instead. The problem ends only at half the limit,
    /// so that a lag which hovers there is one problem.
    pub(super) fn review_lag(&self, written: Sequence, journal: &Journal, limit: Duration) {
        let lag_seconds = self.status(written, journal).lag_seconds;
        let bound = if self.lagging.is_raised() {
            limit / 2
        } else {
            limit
        };
        if self.marks().is_consistent && lag_seconds > Some(bound.as_secs_f64()) {
            self.lagging.raise(format!(
                "the backup {} has fallen more than {} s behind; run `twinlog status` to see \
                 whether it is the link or apply that is slow",
                self.name,
                limit.as_secs_f64()
            ));
        } else {
            self.lagging.clear();
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connected
    }

    /// Whether a failover to it would keep all that it has received.
    pub(super) fn keeps_all(&self) -> bool {
        let marks = self.marks();
        self.connected && marks.is_consistent && marks.prospect.kept >= marks.received
    }

    pub(super) fn marks(&self) -> Watermarks {
        self.marks.unwrap_or_default()
    }

    /// Whether entries up to `durable` are on their way to it.
    pub(super) fn awaits(&self, durable: Sequence) -> bool {
        self.connected && self.marks.unwrap_or_default().received < durable
    }

    pub(super) fn problems(&self) -> &[Problem] {
        &self.problems
    }

    pub(super) fn status(&self, written: Sequence, journal: &Journal) -> BackupStatus {
        let fed_by = self.connected.then(|| self.fed_by.clone());
        BackupStatus::measure(
            &self.name,
            fed_by,
            Some(written),
            self.marks,
            journal,
            Some(Timestamp::now()),
        )
    }
}

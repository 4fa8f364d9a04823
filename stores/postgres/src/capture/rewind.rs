//! Finds a place in the journal for a copy to begin at, while commits go on waiting for that copy.
//!
//! No snapshot sees a commit that waits, and a new slot would wait for it. So the stream is started again from
//! the position that the server was last told. Every commit after that is then journaled whole after the place,
//! which is the second time for some. Other backups know those by their commit LSNs.
//!
//! Where that comes to nothing, the copy makes a slot after all, and the commits in its way are let go.

use std::time::Duration;

use twinlog_journal::{Body, CommitLsn, Mark, Sequence};

use super::boundary::{Visible, until_journaled};
use super::state::Capture;
use crate::client::Connection;
use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(30);
/// To one position. A backup may fail each time to take what is journaled again, and commits must not wait for good.
const MOST_REWINDS: u32 = 6;

/// Each commit after `lsn` has all its entries after `as_of`.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) as_of: Sequence,
    pub(crate) lsn: CommitLsn,
    /// What the journal had taken in by then.
    intake_bytes: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) enum Rewind {
    #[default]
    Unwanted,
    Wanted,
    Done(Place),
}

/// Where a new stream is to begin. `confirmed` is the slot's position.
pub(super) fn start_position(capture: &Capture, confirmed: CommitLsn) -> CommitLsn {
    let mut flow = capture.flow.lock();
    if let Rewind::Wanted = flow.rewind {
        flow.reached = confirmed;
        flow.rewind = Rewind::Done(Place {
            as_of: capture.appender.append(Body::Mark(Mark::Barrier)),
            lsn: confirmed,
            intake_bytes: capture.appender.journal().intake().bytes,
        });
    }
    confirmed.max(flow.reached)
}

/// There must be only one call at a time. It returns once the stream runs again. `None` if it is of no use.
pub(crate) fn rewind(capture: &Capture) -> Result<Option<Place>> {
    let mut flow = capture.flow.lock();
    if flow.rewinds >= MOST_REWINDS {
        return Ok(None);
    }
    flow.rewinds += 1;
    flow.rewind = Rewind::Wanted;
    capture.flowed.wait_while_for(
        &mut flow,
        |flow| {
            let is_done = matches!(flow.rewind, Rewind::Done(_)) && flow.is_streaming;
            !is_done && !capture.is_stopping()
        },
        TIMEOUT,
    );
    match std::mem::take(&mut flow.rewind) {
        Rewind::Done(place) => Ok(Some(place)),
        _ => Err(Error::Failed("capture has not started again".into())),
    }
}

/// Leaves `exporter` in a transaction that sees every commit up to the place, and no later change to a
/// definition. False, and with no transaction, if its snapshot is not such a one, or the later commits crowd the journal.
pub(crate) fn begin_at(
    capture: &Capture,
    place: Place,
    exporter: &mut Connection,
    side: &mut Connection,
) -> Result<bool> {
    let _keeps_recent = capture.finding_boundary.read();
    let visible = Visible::read(exporter, "BEGIN ISOLATION LEVEL REPEATABLE READ;")?;
    until_journaled(capture, side, None)?;
    capture.sync_journal()?;
    let journal = capture.appender.journal();
    let fits = journal.intake().bytes - place.intake_bytes < journal.extent().budget_bytes / 2;
    let mut flow = capture.flow.lock();
    if !fits {
        flow.rewinds = MOST_REWINDS;
    }
    let is_right = fits
        && flow.last_special < place.as_of
        && visible.lacks_only(&flow.recent, Sequence::MAX, |it| it.entry > place.as_of);
    drop(flow);
    if !is_right {
        exporter.run("ROLLBACK")?;
    }
    Ok(is_right)
}

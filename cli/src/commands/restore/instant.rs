//! What the three commands share on the command line and in their results.

use std::str::FromStr;

use serde::Serialize;
use twinlog_journal::Timestamp;
use twinlog_problems::counted;
use twinlog_replicator::When;

use crate::commands::mark::check_name;
use crate::commands::moment::Moment;
use crate::output::{local_time, size};

#[derive(Clone)]
pub(super) struct At(pub(super) When);

impl FromStr for At {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(match text.parse() {
            Ok(Moment::Position(position)) => When::Entry(Some(position.epoch), position.sequence),
            Ok(Moment::Sequence(entry)) => When::Entry(None, entry),
            Ok(Moment::Time(time)) => When::Time(Timestamp::from(time)),
            Err(forms) => {
                When::Mark(check_name(text).map_err(|_| format!("{forms}, or the name of a mark"))?)
            }
        }))
    }
}

#[derive(clap::Args)]
pub(super) struct Instant {
    /// A mark's name, a time ("2030-01-31 14:05"), an age (10m) or a position (1:4200) [default: the present]
    #[arg(long, value_name = "WHEN")]
    pub(super) at: Option<At>,
    /// This group only
    #[arg(long, value_name = "NAME")]
    pub(super) group: Option<String>,
}

/// Its JSON fields are a promise to users' programs.
#[derive(Serialize)]
pub(super) struct Cloned {
    pub(super) position: String,
    pub(super) time: jiff::Timestamp,
    pub(super) objects: u64,
    pub(super) bytes: u64,
    /// The materialized views that were refreshed, since the history lacks their rows.
    pub(super) recomputed: Vec<String>,
    /// The tables that were not journaled then, other than those that are excluded.
    pub(super) unreplicated: Vec<String>,
}

impl Cloned {
    pub(super) fn words(&self) -> String {
        format!(
            "{} and {}, as of {} (position {})",
            counted(self.objects, "object", "objects"),
            size(self.bytes),
            local_time(self.time),
            self.position
        )
    }
}

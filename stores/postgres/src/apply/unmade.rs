//! The primary's objects that this backup's server has refused to make. They are named as `unprotected`, and
//! tried again now and then, while all else goes on.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use twinlog_replicator::state_file::{decode, encode};
use twinlog_replicator::{Alarm, Code, Problems, first_few, printable};

use crate::Result;
use crate::client::{Connection, json_literal};
use crate::schema::script::bytes_of;

const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Refusal {
    pub(crate) reason: String,
    /// If it was made and has come out otherwise, the digest of that difference. Another try would give the same.
    pub(crate) outcome: Option<u64>,
}

/// By the objects' names, which are raw.
pub(crate) type Refusals = BTreeMap<String, Refusal>;

pub(crate) struct Unmade {
    refusals: Refusals,
    alarm: Alarm,
    retry_at: Option<Instant>,
    interval: Duration,
}

impl Unmade {
    pub(super) fn new(problems: &Problems) -> Self {
        Self {
            refusals: Refusals::new(),
            alarm: problems.alarm(Code::Unprotected),
            retry_at: None,
            interval: FIRST_RETRY,
        }
    }

    /// As numbers, since the names may hold any bytes.
    pub(crate) fn store(connection: &mut Connection, refusals: &Refusals) -> Result<()> {
        let bytes = json_literal(&encode(refusals))?;
        connection.run(&format!("SELECT twinlog.note('unmade', '', {bytes})"))
    }

    pub(crate) fn stored(connection: &mut Connection) -> Result<Refusals> {
        let bytes: Option<Vec<u8>> = connection.json("SELECT twinlog.noted('unmade', '')")?;
        Ok(bytes.and_then(|bytes| decode(&bytes)).unwrap_or_default())
    }

    pub(crate) fn refusals(&self) -> &Refusals {
        &self.refusals
    }

    /// The first few. It is empty if there are none.
    pub(crate) fn in_words(&self) -> String {
        let words = |(object, refusal): (&String, &Refusal)| {
            format!("{} ({})", printable(&bytes_of(object)), refusal.reason)
        };
        first_few(self.refusals.iter().map(words))
    }

    pub(crate) fn show(&mut self, refusals: Refusals) {
        if refusals != self.refusals {
            self.interval = FIRST_RETRY;
        }
        self.refusals = refusals;
        match self.in_words() {
            all if all.is_empty() => self.alarm.clear(),
            all => self.alarm.raise(format!(
                "this backup cannot make these as the primary has them, and all else goes on: {all}. \
                 It tries again now and then, and at `twinlog audit --repair`" )), }
    }

    /// To be called after each repair of the definitions. `has_held` if some table still lacks its own.
    pub(crate) fn plan_retry(&mut self, has_held: bool) {
        if has_held || !self.refusals.is_empty() {
            self.retry_at = Some(Instant::now() + self.interval);
            self.interval = LONGEST_RETRY.min(self.interval * 2);
        } else {
            self.retry_at = None;
            self.interval = FIRST_RETRY;
        }
    }

    pub(crate) fn take_due_retry(&mut self) -> bool {
        self.retry_at.take_if(|at| *at <= Instant::now()).is_some()
    }
}

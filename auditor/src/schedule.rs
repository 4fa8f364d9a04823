//! The audits that nobody asks for: of flagged objects at once, and of all that is due at intervals.

use std::time::Duration;

use twinlog_journal::Timestamp;
use twinlog_replicator::{Alarm, Code, Error, Problems, first_few};

use crate::{Auditor, Report, Request};

const IDLE_POLL: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

impl Auditor {
    pub(crate) fn unasked(&self) -> Request {
        Request {
            repair: self.applier.states().repairs_unasked(),
            ..Request::default()
        }
    }

    pub(crate) fn keep_auditing_flagged(&self, problems: &Problems) {
        let has_flags = || self.applier.states().has_flags();
        self.repeat(problems, has_flags, || self.audit_flagged());
    }

    pub(crate) fn keep_schedule(&self, every: Duration, problems: &Problems) {
        if self.records.last_scheduled().is_none()
            && let Err(error) = self.records.note_scheduled()
        {
            tracing::warn!("{error}");
        }
        // An audit applies all that has arrived, so with `apply_every` it waits for a round.
        let mut round = self.applier.rounds();
        let is_due = || {
            let now = Timestamp::now();
            let last = self.records.last_scheduled().unwrap_or_default();
            let is_in_round =
                round.is_none() || std::mem::replace(&mut round, self.applier.rounds()) != round;
            is_in_round && (now < last || now.since(last) >= every)
        };
        self.repeat(problems, is_due, || {
            let report = self.audit_due("scheduled audit", &self.unasked(), &mut |_, _| Ok(()))?;
            self.records.note_scheduled().map(|()| report)
        });
    }

    fn repeat(
        &self,
        problems: &Problems,
        mut is_due: impl FnMut() -> bool,
        audit: impl Fn() -> Result<Report, Error>,
    ) {
        let (failed, mut retry): (Alarm, _) = (problems.alarm(Code::AuditFailed), FIRST_RETRY);
        while !self.applier.is_stopping() {
            if !is_due() {
                self.applier.states().wait(IDLE_POLL);
                continue;
            }
            if self.applier.require_flowing().is_err() {
                self.applier.states().rest(FIRST_RETRY);
                continue;
            }
            match audit() {
                Ok(Report {
                    failures, refusal, ..
                }) => match first_few(refusal.into_iter().chain(failures)) {
                    all if all.is_empty() => {
                        failed.clear();
                        retry = FIRST_RETRY;
                        continue;
                    }
                    all => failed.raise(all),
                },
                Err(Error::Busy(_)) => retry = retry.min(IDLE_POLL),
                Err(error) => {
                    if self.applier.require_flowing().is_ok() {
                        failed.raise(format!("an audit has failed, and is tried again: {error}"));
                    }
                }
            }
            self.applier.states().rest(retry);
            retry = LONGEST_RETRY.min(retry * 2);
        }
    }
}

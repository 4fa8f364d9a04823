//! One audit, from choosing its objects to repairing them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::{
    Action, DeleteGuard, Difference, DifferenceKind, Error, EventKind, Flag, FlagCause,
    JournalingCommand, ObjectName, ObjectState, Resync, ResyncCause, Waived, first_few,
};

use crate::totals::AuditTotals;
use crate::{Auditor, Finding, Progress, Report, Request, priority};

const POLL: Duration = Duration::from_millis(100);

fn resync_request((id, name): (ObjectId, String), reason: &str, guard: DeleteGuard) -> Resync {
    Resync::of_object(id, name, ResyncCause::Differs(reason.into())).guarded(guard)
}

impl Auditor {
    /// At the operator's word. It covers every change that was made before the call.
    pub fn audit(&self, request: &Request, progress: Progress<'_>) -> Result<Report, Error> {
        let applier = &self.applier;
        let states = applier.states();
        // A comparison brings the backup level with the primary.
        if request.dry_run && applier.rounds().is_some() {
            let subjects = applier.retrying(|| self.verifier.subjects(request.pattern.as_ref()))?;
            return Ok(Report {
                skipped: subjects.len() as u64,
                ..Report::default()
            });
        }
        let overruling = match applier.require_flowing() {
            Err(Error::Guarded(reason)) if request.force => {
                Some(self.overrule(request.pattern.as_ref(), &reason)?)
            }
            _ => None,
        };
        let waiver =
            (request.force && overruling.is_none()).then(|| states.waive_saving([Waived::Store]));
        applier.catch_up_on_journal()?;
        while states.awaits_verification() {
            progress(0, 0)?;
            applier.retrying(|| applier.require_flowing())?;
            states.wait(POLL);
        }
        applier.until_settled(&states.diverted(), |_, _| progress(0, 0))?;
        let why = if request.all { "full audit" } else { "audit" };
        let mut report = match self.audit_due(why, request, progress) {
            // The audit itself has shown the primary that most of its objects are gone.
            Err(Error::Guarded(_)) if waiver.is_some() => {
                drop(waiver);
                return self.audit(request, progress);
            }
            outcome => outcome?,
        };
        if request.repair {
            // A repair flags what it meets on its way. If this fails, the flags stay for their own thread.
            let _ = applier.retrying(|| progress(0, 0).and_then(|()| self.audit_flagged()));
        }
        if overruling.is_some() {
            report.findings.push(Finding {
                object: applier.kind().facts().everything.into(),
                kind: DifferenceKind::Existence,
                detail: "most of what the backup had is gone on the primary".into(),
                repaired: true,
            });
        }
        Ok(report)
    }

    /// At the operator's word. It only begins the copies, which the applier's `until_settled` awaits.
    pub fn resync(
        &self,
        objects: &[(ObjectId, ObjectName)],
        guard: DeleteGuard,
    ) -> Result<(), Error> {
        let applier = &self.applier;
        // Several objects are a subtree, which may have gained or lost names.
        let kind = match objects.len() {
            0 | 1 => DifferenceKind::Content,
            _ => DifferenceKind::Existence,
        };
        let named = || objects.iter().map(|(id, name)| (*id, name.to_string()));
        let difference = |(id, name)| Difference {
            id,
            name,
            kind,
            detail: String::new(),
        };
        let differences: Vec<_> = named().map(difference).collect();
        applier.retrying(|| self.verifier.prepare_repair(&differences, guard))?;
        let request = |object| resync_request(object, "`twinlog resync` was run", guard);
        applier.retrying(|| applier.resync(named().map(request)))
    }

    /// As `resync`, but what the operator has spilled stays as it is.
    fn repair(
        &self,
        objects: impl IntoIterator<Item = (ObjectId, String)>,
        reason: &str,
        guard: DeleteGuard,
    ) -> Result<(), Error> {
        let applier = &self.applier;
        let is_due = |(id, _): &(ObjectId, _)| !applier.states().stays_out(*id);
        let due = objects.into_iter().filter(is_due);
        applier.resync(due.map(|object| resync_request(object, reason, guard)))
    }

    pub(crate) fn audit_due(
        &self,
        why: &str,
        request: &Request,
        progress: Progress<'_>,
    ) -> Result<Report, Error> {
        let pattern = request.pattern.as_ref();
        let mut subjects = self.applier.retrying(|| self.verifier.subjects(pattern))?;
        if pattern.is_none() {
            self.records.keep_only(&subjects)?;
        }
        let states = self.applier.states();
        let flags = states.flags();
        for subject in &mut subjects {
            subject.is_suspect |= flags.contains_key(&subject.id) || states.diverts(subject.id);
        }
        let now = (!request.all && pattern.is_none()).then(Timestamp::now);
        let records = self.records.get(subjects.iter().map(|it| it.id))?;
        let subjects = priority::order(subjects.into_iter().zip(records), now);
        let mut totals = AuditTotals::of(self, &subjects, progress)?;
        let repairs = self.begin_repairs(request, &mut totals)?;
        self.await_repairs(repairs, &mut totals, progress)?;
        self.check_journaling(request, &mut totals.report, progress)?;
        Ok(self.conclude(why, totals))
    }

    /// A difference there is to be expected, and is no finding. The flags that remain call for an audit.
    fn verify(&self, flags: &mut BTreeMap<ObjectId, Flag>) -> Result<(), Error> {
        let states = self.applier.states();
        let mut outcome = Ok(());
        let due = flags.extract_if(.., |_, flag| flag.cause.calls_for_verification());
        for (id, flag) in due.collect::<Vec<_>>() {
            let verify = || {
                if let Some((_, name)) = self.verifier.describe(&[id])?.pop()
                    && (states.diverts(id) || self.verifier.differs(id)?)
                {
                    if flag.cause == FlagCause::Unverified && !states.repairs_unasked() {
                        flags.insert(id, flag);
                        return Ok(());
                    }
                    self.repair([(id, name)], &flag.reason, DeleteGuard::Off)?;
                }
                states.unflag(id);
                states.sync()
            };
            // The migration may still be going on.
            outcome = outcome.and(verify().map_err(|error| Error::Busy(error.to_string())));
        }
        outcome
    }

    pub(crate) fn audit_flagged(&self) -> Result<Report, Error> {
        let _alone = self.auditing_flags.lock();
        let states = self.applier.states();
        if !states.has_flags() {
            return Ok(Report::default());
        }
        let mut flags = states.begin_audit_of_flags();
        self.verify(&mut flags)?;
        let ids: Vec<_> = flags.keys().copied().collect();
        let described = self.verifier.describe(&ids)?.into_iter();
        let subjects: Vec<_> = described.map(|(subject, _)| subject).collect();
        let mut totals = AuditTotals::of(self, &subjects, &mut |_, _| Ok(()))?;
        // Each repair is recorded before its flag goes, so that no crash loses both.
        let repairs = self.begin_repairs(&self.unasked(), &mut totals)?;
        for &id in ids.iter().filter(|id| !totals.passed_over.contains(id)) {
            states.unflag(id);
        }
        states.sync()?;
        self.await_repairs(repairs, &mut totals, &mut |_, _| Ok(()))?;
        let reasons: BTreeSet<_> = flags.into_values().map(|flag| flag.reason).collect();
        let why = format!("audit of flagged objects ({})", first_few(reasons));
        Ok(self.conclude(&why, totals))
    }

    /// Returns the objects whose resyncs it has asked for, in the order of their ids.
    fn begin_repairs(
        &self,
        request: &Request,
        totals: &mut AuditTotals,
    ) -> Result<Vec<ObjectId>, Error> {
        let applier = &self.applier;
        let differences = &totals.differences;
        if !request.repair || differences.is_empty() {
            return Ok(Vec::new());
        }
        let guard = DeleteGuard::unless(request.force);
        match applier.retrying(|| self.verifier.prepare_repair(differences, guard)) {
            Err(Error::Guarded(reason)) => {
                totals.report.refusal = Some(reason);
                return Ok(Vec::new());
            }
            prepared => prepared?,
        }
        let mut ids: Vec<_> = differences.iter().map(|found| found.id).collect();
        ids.sort_unstable();
        ids.dedup();
        let objects = applier.retrying(|| self.verifier.describe(&ids))?;
        let named = || objects.iter().map(|(it, name)| (it.id, name.clone()));
        applier.retrying(|| self.repair(named(), "an audit found it different", guard))?;
        Ok(ids)
    }

    /// Turns the differences into findings, each of which says whether it is repaired.
    fn await_repairs(
        &self,
        mut ids: Vec<ObjectId>,
        totals: &mut AuditTotals,
        progress: Progress<'_>,
    ) -> Result<(), Error> {
        let report = &mut totals.report;
        if !ids.is_empty() {
            let failures = self.applier.until_settled(&ids, progress)?;
            ids.retain(|id| !failures.contains_key(id));
            for error in failures.into_values() {
                match error {
                    Error::Guarded(reason) => report.refusal = Some(reason),
                    error => report.failures.push(format!("cannot repair {error}")),
                }
            }
            self.records.note_repaired(ids.iter().copied())?;
        }
        for found in totals.differences.drain(..) {
            report.findings.push(Finding {
                object: found.name,
                kind: found.kind,
                detail: found.detail,
                repaired: ids.binary_search(&found.id).is_ok(),
            });
        }
        Ok(())
    }

    /// An object that only `start_journaling` names is no error, but a repair starts it too.
    fn check_journaling(
        &self,
        request: &Request,
        report: &mut Report,
        progress: Progress<'_>,
    ) -> Result<(), Error> {
        let applier = &self.applier;
        let repaired = request.repair;
        let command = JournalingCommand {
            action: Action::Repair,
            pattern: request.pattern.clone(),
            dry_run: !repaired,
        };
        let mut found = applier.retrying(|| applier.change_journaling(&command))?;
        found.retain(|listed| repaired || listed.standing.state == ObjectState::JournalingError);
        if repaired && !found.is_empty() {
            applier.catch_up()?;
            let ids: Vec<_> = found.iter().map(|listed| listed.id).collect();
            for error in applier.until_settled(&ids, progress)?.into_values() {
                report.failures.push(format!("cannot copy {error}"));
            }
        }
        for listed in found {
            report.findings.push(Finding {
                object: listed.name,
                kind: DifferenceKind::Journaling,
                detail: listed.standing.reason.unwrap_or_default(),
                repaired,
            });
        }
        Ok(())
    }

    fn conclude(&self, why: &str, totals: AuditTotals) -> Report {
        let applier = &self.applier;
        let mut report = totals.report;
        let findings = &mut report.findings;
        // An object that has been replaced is also extraneous in its directory.
        let mut seen = BTreeSet::new();
        findings.retain(|finding| seen.insert((finding.object.clone(), finding.kind)));
        let audited = report.audited;
        let found = findings.len();
        let objects = applier.kind().objects();
        let mut summary = format!("{why}: {audited} {objects} audited, {found} found different");
        if found > 0 {
            let repaired = findings.iter().filter(|finding| finding.repaired).count();
            let words = |it: &Finding| format!("{} ({})", it.object, it.detail.replace('\n', " "));
            let each = first_few(findings.iter().map(words));
            summary += &format!(", {repaired} repaired: {each}");
            tracing::warn!("group {}: {summary}", applier.group());
        }
        self.counters.lock().add(&report);
        if audited > 0 || found > 0 {
            (applier.event_log()).record(EventKind::Audit, summary, totals.names);
        }
        report
    }
}

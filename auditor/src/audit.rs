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

struct Audit<'a> {
    auditor: &'a Auditor,
    request: &'a Request,
    report: Report,
    differences: Vec<Difference>,
    /// Those that were not active, or could not be compared.
    passed_over: BTreeSet<ObjectId>,
    /// The first few, for the history.
    names: Vec<String>,
}

fn requests(
    objects: impl Iterator<Item = (ObjectId, String)>,
    reason: &str,
    guard: DeleteGuard,
) -> impl Iterator<Item = Resync> {
    objects.map(move |(id, name)| {
        Resync::of_object(id, name, ResyncCause::Differs(reason.into())).guarded(guard)
    })
}

impl Auditor {
    /// At the operator's word. It covers every change that was made before the call.
    pub fn audit(&self, request: &Request, progress: Progress<'_>) -> Result<Report, Error> {
        let applier = &self.applier;
        let _waiver = (request.force).then(|| applier.states().waive_saving([Waived::Store]));
        let is_forced =
            request.force && matches!(applier.require_flowing(), Err(Error::Guarded(_)));
        if is_forced {
            applier.resync_store("`twinlog audit --force` was run", DeleteGuard::Off);
        }
        if applier.capture().journals_changes() {
            applier.catch_up()?;
        }
        while applier.states().awaits_verification() {
            progress(0, 0).and_then(|()| applier.retrying(|| applier.require_flowing()))?;
            applier.states().wait(POLL);
        }
        applier.until_settled(&applier.states().diverted(), |_| progress(0, 0))?;
        let why = if request.all { "full audit" } else { "audit" };
        let outcome = self.audit_due(why, request, progress);
        if request.repair && outcome.is_ok() {
            // A repair flags what it meets on its way. If this fails, the flags stay for their own thread.
            let _ = applier.retrying(|| progress(0, 0).and_then(|()| self.audit_flagged()));
        }
        match outcome {
            // The audit itself has shown the primary that most of its files are gone.
            Err(Error::Guarded(_)) if request.force => self.audit(request, progress),
            Ok(mut report) if is_forced => {
                let object = applier.kind().facts().everything.into();
                let detail = "most of what the backup had is gone on the primary".into();
                report.findings.push(Finding {
                    object,
                    kind: DifferenceKind::Existence,
                    detail,
                    repaired: true,
                });
                Ok(report)
            }
            outcome => outcome,
        }
    }

    /// At the operator's word. It only begins the copies, which [`StoreApplier::until_settled`] awaits.
    ///
    /// [`StoreApplier::until_settled`]: twinlog_replicator::Applier::until_settled
    pub fn resync(
        &self,
        objects: &[(ObjectId, ObjectName)],
        guard: DeleteGuard,
    ) -> Result<(), Error> {
        // Several objects are a subtree, which may have gained or lost names.
        let kind = if objects.len() > 1 {
            DifferenceKind::Existence
        } else {
            DifferenceKind::Content
        };
        let named = || objects.iter().map(|(id, name)| (*id, name.to_string()));
        let differences: Vec<_> = named()
            .map(|(id, name)| Difference {
                id,
                name,
                kind,
                detail: String::new(),
            })
            .collect();
        self.applier
            .retrying(|| self.verifier.prepare_repair(&differences, guard))?;
        self.applier.retrying(|| {
            self.applier
                .resync(requests(named(), "`twinlog resync` was run", guard))
        })
    }

    /// As `resync`, but what the operator has spilled stays as it is.
    fn repair(
        &self,
        objects: impl IntoIterator<Item = (ObjectId, String)>,
        reason: &str,
        guard: DeleteGuard,
    ) -> Result<(), Error> {
        let is_due = |(id, _): &(ObjectId, _)| !self.applier.states().stays_out(*id);
        (self.applier).resync(requests(objects.into_iter().filter(is_due), reason, guard))
    }

    pub(crate) fn audit_due(
        &self,
        why: &str,
        request: &Request,
        progress: Progress<'_>,
    ) -> Result<Report, Error> {
        let mut subjects = self
            .applier
            .retrying(|| self.verifier.subjects(request.pattern.as_ref()))?;
        if request.pattern.is_none() {
            self.records.keep_only(&subjects)?;
        }
        let states = self.applier.states();
        let flags = self.applier.states().flags();
        for subject in &mut subjects {
            subject.is_suspect |= flags.contains_key(&subject.id) || states.diverts(subject.id);
        }
        let now = (!request.all && request.pattern.is_none()).then(Timestamp::now);
        let records = self
            .records
            .get(subjects.iter().map(|subject| subject.id))?;
        let subjects = priority::order(subjects.into_iter().zip(records), now);
        let mut audit = Audit::new(self, request, AuditTotals::of(self, &subjects, progress)?);
        audit.repair(progress)?;
        audit.check_journaling(progress)?;
        Ok(audit.conclude(why))
    }

    /// A difference there is to be expected, and is no finding. The flags that remain call for an audit.
    fn verify(&self, flags: &mut BTreeMap<ObjectId, Flag>) -> Result<(), Error> {
        let applier = &self.applier;
        let mut outcome = Ok(());
        let due: Vec<_> = flags
            .extract_if(.., |_, flag| flag.cause.calls_for_verification())
            .collect();
        for (id, flag) in due {
            let verify = || {
                if let Some((_, name)) = self.verifier.describe(&[id])?.pop()
                    && (applier.states().diverts(id) || self.verifier.differs(id)?)
                {
                    if flag.cause == FlagCause::Unverified && !applier.states().repairs_unasked() {
                        flags.insert(id, flag);
                        return Ok(());
                    }
                    self.repair([(id, name)], &flag.reason, DeleteGuard::Off)?;
                }
                applier.states().unflag(id);
                applier.states().sync()
            };
            // The migration may still be going on.
            outcome = outcome.and(verify().map_err(|error| Error::Busy(error.to_string())));
        }
        outcome
    }

    pub(crate) fn audit_flagged(&self) -> Result<Report, Error> {
        let _alone = self.auditing_flags.lock();
        let request = &self.unasked();
        if !self.applier.states().has_flags() {
            return Ok(Report::default());
        }
        let states = self.applier.states();
        let mut flags = self.applier.states().begin_audit_of_flags();
        self.verify(&mut flags)?;
        let ids: Vec<_> = flags.keys().copied().collect();
        let subjects: Vec<_> = self
            .verifier
            .describe(&ids)?
            .into_iter()
            .map(|(subject, _)| subject)
            .collect();
        let mut audit = Audit::new(
            self,
            request,
            AuditTotals::of(self, &subjects, &mut |_, _| Ok(()))?,
        );
        audit.hand_over()?;
        ids.iter()
            .filter(|id| !audit.passed_over.contains(id))
            .for_each(|&id| states.unflag(id));
        states.sync()?;
        audit.await_repairs(&mut |_, _| Ok(()))?;
        let reasons = BTreeSet::from_iter(flags.into_values().map(|flag| flag.reason));
        Ok(audit.conclude(&format!(
            "audit of flagged objects ({})",
            first_few(reasons)
        )))
    }
}

impl<'a> Audit<'a> {
    fn new(auditor: &'a Auditor, request: &'a Request, totals: AuditTotals) -> Self {
        Self {
            auditor,
            request,
            report: Report {
                audited: totals.audited,
                skipped: totals.skipped,
                failures: totals.failures,
                ..Report::default()
            },
            differences: totals.differences,
            passed_over: totals.passed_over,
            names: totals.names,
        }
    }

    fn repair(&mut self, progress: Progress<'_>) -> Result<(), Error> {
        self.hand_over()?;
        self.await_repairs(progress)
    }

    fn is_repairing(&self) -> bool {
        self.request.repair && !self.differences.is_empty() && self.report.refusal.is_none()
    }

    fn hand_over(&mut self) -> Result<(), Error> {
        if !self.is_repairing() {
            return Ok(());
        }
        let Auditor {
            applier, verifier, ..
        } = self.auditor;
        let guard = self.request.guard();
        match applier.retrying(|| verifier.prepare_repair(&self.differences, guard)) {
            Err(Error::Guarded(reason)) => self.report.refusal = Some(reason),
            prepared => {
                prepared?;
                let ids: Vec<_> =
                    BTreeSet::from_iter(self.differences.iter().map(|found| found.id))
                        .into_iter()
                        .collect();
                let objects = applier.retrying(|| verifier.describe(&ids))?;
                let objects = || {
                    objects
                        .iter()
                        .map(|(subject, name)| (subject.id, name.clone()))
                };
                applier.retrying(|| {
                    self.auditor
                        .repair(objects(), "an audit found it different", guard)
                })?;
            }
        }
        Ok(())
    }

    fn await_repairs(&mut self, progress: Progress<'_>) -> Result<(), Error> {
        let is_repairing = self.is_repairing();
        let mut repaired_ids = BTreeSet::new();
        if is_repairing {
            repaired_ids.extend(self.differences.iter().map(|found| found.id));
            let ids: Vec<_> = repaired_ids.iter().copied().collect();
            for (id, error) in self
                .auditor
                .applier
                .until_settled(&ids, |done| progress(done as u64, ids.len() as u64))?
            {
                repaired_ids.remove(&id);
                match error {
                    Error::Guarded(reason) => self.report.refusal = Some(reason),
                    error => self.report.failures.push(format!("cannot repair {error}")),
                }
            }
            self.auditor
                .records
                .note_repaired(repaired_ids.iter().copied())?;
        }
        let finding = |Difference {
                           id,
                           name,
                           kind,
                           detail,
                       }| Finding {
            object: name,
            kind,
            detail,
            repaired: repaired_ids.contains(&id),
        };
        self.report
            .findings
            .extend(self.differences.drain(..).map(finding));
        Ok(())
    }

    /// An object that only `start_journaling` names is no error, but a repair starts it too.
    fn check_journaling(&mut self, progress: Progress<'_>) -> Result<(), Error> {
        let applier = &self.auditor.applier;
        let repaired = self.request.repair;
        let order = JournalingCommand {
            action: Action::Repair,
            pattern: self.request.pattern.clone(),
            dry_run: !repaired,
        };
        let mut found = applier.retrying(|| applier.order(&order))?;
        found.retain(|listed| repaired || listed.standing.state == ObjectState::JournalingError);
        if repaired && !found.is_empty() {
            applier.catch_up()?;
            let ids: Vec<_> = found.iter().map(|listed| listed.id).collect();
            let failures =
                applier.until_settled(&ids, |done| progress(done as u64, ids.len() as u64))?;
            self.report.failures.extend(
                failures
                    .into_iter()
                    .map(|(_, error)| format!("cannot copy {error}")),
            );
        }
        self.report
            .findings
            .extend(found.into_iter().map(|listed| Finding {
                object: listed.name,
                kind: DifferenceKind::Journaling,
                detail: listed.standing.reason.unwrap_or_default(),
                repaired,
            }));
        Ok(())
    }

    fn conclude(self, why: &str) -> Report {
        let applier = &self.auditor.applier;
        let mut report = self.report;
        // An object that has been replaced is also extraneous in its directory.
        let mut seen = BTreeSet::new();
        report
            .findings
            .retain(|finding| seen.insert((finding.object.clone(), finding.kind)));
        self.auditor.totals.lock().add(&report);
        let found = report.findings.len();
        let objects = applier.kind().objects();
        let mut summary = format!(
            "{why}: {} {objects} audited, {found} found different",
            report.audited
        );
        if found > 0 {
            let repaired = report
                .findings
                .iter()
                .filter(|finding| finding.repaired)
                .count();
            let each = report.findings.iter().map(|finding| {
                format!("{} ({})", finding.object, finding.detail.replace('\n', " "))
            });
            summary += &format!(", {repaired} repaired: {}", first_few(each));
            tracing::warn!("group {}: {summary}", applier.group());
        }
        if report.audited > 0 || found > 0 {
            applier
                .event_log()
                .record(EventKind::Audit, summary, self.names);
        }
        report
    }
}
